"""SmolVLA: the first layers of a SmolVLM2 are the prefix, and a narrow Llama is the action expert."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from triga import UserError
from triga.config import Config
from triga.device import Compute
from triga.ragged import Columns
from triga_embodied.vla.base import root
from triga_embodied.vla.checkpoints import backbone
from triga_embodied.vla.checkpoints.checkpoint import Checkpoint
from triga_embodied.vla.checkpoints.lerobot import LeRobotFiles
from triga_embodied.vla.flow import lerobot_export
from triga_embodied.vla.flow.config import FLOW_DIMS
from triga_embodied.vla.flow.noise import embed_time
from triga_embodied.vla.flow.policy import FlowInputs, pad_dimensions
from triga_embodied.vla.flow.prefix import PrefixFlowPolicy
from triga_embodied.vla.nn.decoder import KVCache
from triga_embodied.vla.nn.linear import Float32Linear
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.smolvla import sizes
from triga_embodied.vla.smolvla.backbone import Backbone, new_lerobot_files
from triga_embodied.vla.smolvla.config import SmolVLAConfig
from triga_embodied.vla.smolvla.expert import ActionExpert
from triga_embodied.vla.smolvla.smolvlm import SmolVLM
from triga_envs import Spec

_TRANSFORMERS = ("vlm", "lm_expert")
"""LeRobot stores these under `vlm_with_expert`."""
_ADDED_TO_SMOLVLM = (
    *("lm_expert", "state_proj", "action_in_proj", "action_out_proj"),
    *("action_time_mlp_in", "action_time_mlp_out"),
)


class SmolVLA(PrefixFlowPolicy):
    """The flow policy whose prefix is the first layers of a SmolVLM2.

    No action attends to a later one, so only the `env.chunk` actions that will run are ever computed.
    """

    low_precision_modules = _TRANSFORMERS
    settings: SmolVLAConfig

    def __init__(
        self, settings: SmolVLAConfig, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute
    ) -> None:
        super().__init__(settings, config, spec, checkpoint)
        self.horizon, self.imitated_dims = spec.chunk, self.robot.action_dims
        self.noise_shape = (spec.chunk, FLOW_DIMS)
        stored = LeRobotFiles.read(checkpoint.folder)
        named = stored and str(stored.config.get("vlm_model_name"))
        folder = backbone.find(checkpoint.folder, named, settings.tokenizer) if named else checkpoint.folder
        self._backbone = Backbone(folder)
        self._lerobot = stored or new_lerobot_files(settings, checkpoint.folder, self._backbone)
        size = self._size = sizes.read(self._lerobot.config, self._backbone.config)
        self.image_tokens = size.tokens_per_camera * len(self.robot.cameras)
        if stored:
            checkpoint.rename(lambda name: name.removeprefix("vlm_with_expert."))
        else:
            self._start_from_plain_backbone(config)

        width = size.expert.width
        with torch.device("meta"):
            self.vlm = SmolVLM(size)
        self.robot.letterbox = self.vlm.letterbox
        with torch.device("meta") if stored else nullcontext():
            self.lm_expert = ActionExpert(size)
            self.state_proj = Float32Linear(FLOW_DIMS, size.language.width)
            self.action_in_proj = Float32Linear(FLOW_DIMS, width)
            self.action_out_proj = Float32Linear(width, FLOW_DIMS)
            self.action_time_mlp_in = Float32Linear(2 * width, width)
            self.action_time_mlp_out = Float32Linear(width, width)
        self.noise_head = self.build_noise_head(width)
        if config.algorithm.critic:
            self.value_head = self.build_value_head([width, 512, 256, 128, 1], nn.ReLU, last_bias=True)
        self.load(compute, () if stored else _ADDED_TO_SMOLVLM)

    def _start_from_plain_backbone(self, config: Config) -> None:
        """Read the checkpoint as the `vlm` of a SmolVLA, without the layers that are not kept."""
        if self.settings.steers(config):
            raise UserError(
                f"policy.path={self.settings.path} is a plain SmolVLM2, with no trained action expert for "
                "algorithm=dsrl to steer. Fine-tune it first, as libero_sft_smolvla does."
            )
        for layer in range(self._size.language.depth, self._backbone.config["text_config"]["num_hidden_layers"]):
            self.checkpoint.forget(f"model.text_model.layers.{layer}")
        self.checkpoint.rename(lambda name: f"vlm.{name}")

    def frozen_modules(self) -> Sequence[nn.Module]:
        by_setting = {"nothing": [], "vision": [self.vlm.model.vision_model], "backbone": [self.vlm]}
        return by_setting[self.settings.freeze]

    def cost(self, inputs: Columns) -> Tensor:
        return inputs["prompt"].lengths + self.image_tokens + 1 + self.settings.scored_steps * self.horizon

    def tokens_by_module(self, inputs: Columns) -> Iterator[tuple[nn.Module, Tensor | int]]:
        yield self.vlm.model.vision_model, self._size.patches * len(self.robot.cameras)
        yield self.vlm.model.text_model, self.image_tokens + inputs["prompt"].lengths.cpu() + 1
        yield self.lm_expert, self.settings.scored_steps * self.horizon

    def observe(self, obs: Columns) -> Columns:
        longest = self._lerobot.max_prompt_tokens
        ids = prompts.pack([self._backbone.tokenize(text, longest) for text in self.robot.instructions(obs)])
        state = pad_dimensions(self.robot.state(obs))
        return {"frames": self.robot.frames(obs, self.device), "prompt": ids, "state": state}

    def encode_images(self, frames: Tensor) -> Tensor:
        return self.vlm.encode_images(frames)

    def run_prefix(self, inputs: FlowInputs) -> tuple[KVCache, None]:
        prompt = self.pad_prompts(inputs.prompt, inputs.frames.device)
        return self.vlm(inputs.frames, prompt, inputs.image_features), None

    def extend_prefix(self, prefix: KVCache, inputs: FlowInputs) -> KVCache:
        """Add the state's token. Its projection trains even when the backbone is frozen, as in LeRobot."""
        return self.vlm.append(prefix, self.state_proj(inputs.state))

    def expert(self, state: Tensor | None, context: KVCache, x: Tensor, time: Tensor) -> Tensor:
        actions = self.action_in_proj(x)
        times = embed_time(time, self._size.expert.width)[:, None].expand_as(actions)
        tokens = self.action_time_mlp_out(silu(self.action_time_mlp_in(torch.cat([actions, times], -1))))
        return self.lm_expert(tokens, context)

    def write_files(self, folder: Path) -> None:
        lerobot_export.write(self._lerobot, self.settings, self.robot, folder)
        backbone.copy(self._backbone.folder, folder)

    def weight_files(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, dict[str, str]]:
        def in_lerobot(name: str) -> str:
            return f"model.vlm_with_expert.{name}" if root(name) in _TRANSFORMERS else f"model.{name}"

        return {"model.safetensors": {in_lerobot(name): name for name in tensors}}
