"""An environment and a policy that do no work but sleep, and a random π0.

`python -m synthetic` is the `triga` command with them.
"""

import asyncio
import fcntl
import io
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from triga.builders import EnvBuilder, EnvResources
from triga.config import EnvConfig, recipes
from triga_embodied.builders import MLPBuilder
from triga_embodied.config import MLPConfig
from triga_envs import End, Packed, Spec, Starts, Step

TASKS = 3


def occupy_gpu(seconds: float) -> None:
    """Sleep. Workers on one declared GPU do so in turn, as they would compute in turn on a real one."""
    if not (gpu := os.environ.get("CUDA_VISIBLE_DEVICES")):
        time.sleep(seconds)
        return
    with Path(tempfile.gettempdir(), f"triga_synthetic_gpu_{gpu}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        time.sleep(seconds)


@dataclass
class SyntheticConfig(EnvConfig):
    name: str = "synthetic"
    steps: int = 5
    step_s: float = 0.0
    """A step of task 0 takes this long, of task 1 twice, and of task 2 three times."""
    image_size: int = 0
    gpu_call_s: float = 0.0
    gpu_row_s: float = 0.0
    """With these it stands for a simulator on a GPU."""

    builder = "synthetic:SyntheticBuilder"

    @property
    def uses_gpu(self) -> bool:
        return bool(self.gpu_call_s or self.gpu_row_s)


class SyntheticBuilder(EnvBuilder):
    async def start(self, resources: EnvResources) -> Any:
        return Synthetic(self.settings, resources.slots)


class Synthetic:
    restarts = 0

    def __init__(self, config: SyntheticConfig, slots: int) -> None:
        self._config, self._steps, self._tasks = config, np.zeros(slots, int), np.zeros(slots, int)
        frames = dict.fromkeys(("image", "wrist_image"), (config.image_size, config.image_size, 3))
        shapes = {"state": (8,)} | (frames | {"instruction": ()} if config.image_size else {})
        tasks = range(TASKS)
        self.spec = Spec(list(map(str, tasks)), tasks, tasks, 1, shapes, (7,), max_decisions=config.steps)

    async def reset(self, slots: np.ndarray, starts: Starts) -> dict[str, Any]:
        self._steps[slots], self._tasks[slots] = 0, starts.task
        return self._observe(len(slots))

    async def step(self, slots: np.ndarray, chunks: np.ndarray) -> Step:
        await asyncio.sleep(self._config.step_s * (1 + self._tasks[slots].max()))
        if self._config.uses_gpu:
            await asyncio.to_thread(occupy_gpu, self._config.gpu_call_s + self._config.gpu_row_s * len(slots))
        self._steps[slots] += 1
        over = self._steps[slots] == self._config.steps
        end, ones = np.where(over, End.TERMINATED, End.OPEN), np.ones(len(slots), int)
        return Step(self._observe(int((~over).sum())), chunks[..., 0], ones, end, over, {})

    async def close(self) -> None:
        pass

    def _observe(self, rows: int) -> dict[str, Any]:
        obs = {name: np.ones((rows, *shape), np.uint8) for name, shape in self.spec.shapes.items() if shape}
        said = Packed(np.frombuffer(b"push the cube" * rows, np.uint8).copy(), np.full(rows, 13))
        return obs | {"state": obs["state"].astype(np.float32)} | ({"instruction": said} if "image" in obs else {})


@dataclass
class SleeperConfig(MLPConfig):
    name: str = "sleeper"
    act_s: float = 0.0
    act_row_s: float = 0.0
    score_s: float = 0.0
    score_row_s: float = 0.0

    builder = "synthetic:SleeperBuilder"


class SleeperBuilder(MLPBuilder):
    def build(self, spec: Spec, compute: Any) -> Any:
        import torch

        from triga_embodied.policies.mlp import MLP

        class Sleeper(MLP):
            def prepare(_, obs: dict) -> dict:
                """It keeps the frames, as a VLA would."""
                return {name: column for name, column in obs.items() if name != "instruction"}

            def predict(_, inputs: dict) -> Any:
                times, rows = self.settings, len(inputs["state"])
                if torch.is_grad_enabled():
                    occupy_gpu(times.score_s + times.score_row_s * rows)
                else:
                    occupy_gpu(times.act_s + times.act_row_s * rows)
                return super().predict(inputs)

        return Sleeper(self.settings, spec, critic=self.config.algorithm.critic)


def write_pi0(folder: Path) -> Path:
    """The published proportions, at an eighth of the width and a third of the depth, with random weights."""
    import sentencepiece
    import torch
    from safetensors.torch import save_file

    from triga_embodied.vla.pi0.model import Pi0

    gemma = {"depth": 6, "num_heads": 8, "num_kv_heads": 1, "head_dim": 32}
    vision = {"hidden_size": 144, "num_hidden_layers": 9, "num_attention_heads": 4, "intermediate_size": 538}
    parts = {
        "paligemma": gemma | {"width": 256, "mlp_dim": 2048},
        "action_expert": gemma | {"width": 128, "mlp_dim": 512},
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"dimensions": parts | {"vision": vision, "vocab_size": 64}}))
    train, tokenizer = sentencepiece.SentencePieceTrainer.train, io.BytesIO()
    train(sentence_iterator=iter(["push the cube"]), model_writer=tokenizer, model_type="char", minloglevel=2)
    (folder / "tokenizer.model").write_bytes(tokenizer.getvalue())

    class Outline(Pi0):
        def load(self, compute: Any) -> None:
            pass

    choices = [
        "policy=pi0",
        f"policy.path={folder}",
        "policy.statistics=unit",
        "algorithm=grpo",
        "rollout.group_size=2",
    ]
    config = recipes.load(str(Path(__file__).with_suffix(".yaml")), [*choices, "env.image_size=224"])
    outline = Outline(config.policy, config, Synthetic(config.env, 1).spec, SimpleNamespace(folder=folder), None)
    shapes = {name: tensor.shape for name, tensor in outline.state_dict().items() if not name.startswith("robot.")}
    save_file({name: 0.02 * torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


recipes.register("env", SyntheticConfig)
recipes.register("policy", SleeperConfig)

if __name__ == "__main__":
    import synthetic  # noqa: F401  registers the classes under a name that workers can import

    from triga.cli import main

    raise SystemExit(main())
