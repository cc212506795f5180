"""GR00T N1.7: half of a Qwen3-VL reads the frames and the prompt, and a diffusion transformer denoises the actions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from triga import UserError
from triga.config import Config
from triga.device import Compute
from triga.ragged import Columns
from triga_embodied.heads import denoising
from triga_embodied.vla.checkpoints import backbone, files
from triga_embodied.vla.checkpoints.checkpoint import Checkpoint
from triga_embodied.vla.export import in_shards
from triga_embodied.vla.flow.policy import FlowInputs, FlowPolicy, pad_dimensions
from triga_embodied.vla.groot import sizes
from triga_embodied.vla.groot.config import GrootConfig
from triga_embodied.vla.groot.files import LIBERO
from triga_embodied.vla.groot.frames import Geometry
from triga_embodied.vla.groot.head import EMBODIMENT_LAYERS, ActionHead, Observed
from triga_embodied.vla.groot.prompts import QwenPrompts
from triga_embodied.vla.groot.qwen import QwenVL
from triga_embodied.vla.robot import prompts
from triga_envs import Spec

_PUBLISHED_ROOTS = {"head.": "action_head.", "backbone.": "backbone.model.model."}
_EMBEDDINGS, _OUTPUT_LAYER = "backbone.language_model.embed_tokens.weight", "backbone.model.lm_head.weight"
"""They are tied, and a checkpoint may hold either or both."""
_TABLES = {
    f"head.{layer}.{own}": f"head.{layer}.{table}"
    for layer in EMBODIMENT_LAYERS
    for own, table in (("weight", "W"), ("bias", "b"))
}
"""For each tensor that is one embodiment's row of a table, that table. Its matrices are stored transposed."""


class Groot(FlowPolicy[Observed]):
    """The flow policy of GR00T N1.7.

    It always denoises 40 actions of 132 dimensions. The first `policy.horizon` of them have been trained.
    """

    low_precision_modules = ("backbone", "head")
    settings: GrootConfig

    def __init__(
        self, settings: GrootConfig, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute
    ) -> None:
        stored = self._files = settings.read_files(checkpoint.folder)
        size = sizes.of_head(stored.config)
        super().__init__(settings, config, spec, checkpoint, dimensions=min(size.action_dims, size.state_dims))
        if self.horizon > size.horizon:
            raise UserError(f"policy.horizon={self.horizon} is more than the {size.horizon} that GR00T can predict.")
        self._size, self.noise_shape = size, (size.horizon, size.action_dims)
        self.imitated_dims = self.robot.action_dims

        named = stored.config.get("model_name", sizes.USUAL_BACKBONE)
        self._backbone_folder = backbone.find(checkpoint.folder, named, settings.tokenizer)
        qwen = sizes.of_backbone(stored.config, files.read_json(self._backbone_folder / "config.json"))
        self.prompt = QwenPrompts(self._backbone_folder, len(self.robot.cameras), stored.strips_punctuation)
        qwen_processor = files.read_json(self._backbone_folder / "preprocessor_config.json")
        resize = self.robot.resize_on_host = Geometry.read(stored.processor, qwen_processor, qwen.patch * qwen.merge)
        with torch.device("meta"):
            self.backbone = QwenVL(qwen, self.prompt.opening)
            self.head = ActionHead(size, qwen.language.width)
        blank = resize(torch.zeros(1, *spec.shapes[self.robot.cameras[0]], dtype=torch.uint8))
        camera_tokens = len(self.robot.cameras) * math.prod(self.backbone.token_grid(blank))
        self._patches = camera_tokens * qwen.merge**2
        self.image_tokens = camera_tokens + len(self.backbone.opening_ids)

        self._read_as_built()
        self.noise_head = self.build_noise_head(size.output)
        if config.algorithm.critic:
            widths = [qwen.language.width + size.dit.width, 1024, 512, 256, 1]
            self.value_head = self.build_value_head(widths, nn.ReLU, last_bias=True)
        self.load(compute)

    def _read_as_built(self) -> None:
        """Give the checkpoint this module's names, one of the tied tensors, and one embodiment's layers."""
        checkpoint, row = self.checkpoint, self._files.embodiment_id
        checkpoint.rename(_own_name)
        if checkpoint.has(_EMBEDDINGS):
            checkpoint.forget(_OUTPUT_LAYER)
        else:
            checkpoint.rename(lambda name: _EMBEDDINGS if name == _OUTPUT_LAYER else name)
        for name, table in _TABLES.items():
            if checkpoint.has(table):
                if row >= len(checkpoint.like[table]):
                    raise UserError(f"{checkpoint.path} has no layers for policy.embodiment={self._files.embodiment}.")
                checkpoint.take_row(table, row, name)

    def frozen_modules(self) -> Sequence[nn.Module]:
        frozen: dict[str, nn.Module] = {"vision": self.backbone.visual, "backbone": self.backbone}
        return [frozen[self.settings.freeze]] if self.settings.freeze in frozen else []

    def cost(self, inputs: Columns) -> Tensor:
        return inputs["prompt"].lengths + self.image_tokens + self._action_tokens

    def tokens_by_module(self, inputs: Columns) -> Iterator[tuple[nn.Module, Tensor | int]]:
        prefix_tokens = self.image_tokens + inputs["prompt"].lengths.cpu()
        yield self.backbone.visual, self._patches
        yield self.backbone.language_model, prefix_tokens
        yield self.head.vl_self_attention, prefix_tokens
        yield self.head.model, self._action_tokens

    @property
    def _action_tokens(self) -> int:
        return self.settings.scored_steps * (1 + self._size.horizon)

    def observe(self, obs: Columns) -> Columns:
        ids = prompts.pack([self.prompt(text) for text in self.robot.instructions(obs)])
        state = pad_dimensions(self.robot.state(obs), self._size.state_dims)
        return {"frames": self.robot.frames(obs, self.device), "prompt": ids, "state": state}

    def encode_images(self, frames: Tensor) -> Tensor:
        return self.backbone.encode_images(frames)

    def run_backbone(self, inputs: FlowInputs) -> Columns:
        return {"prefix_cache": self._backbone_states(inputs).values}

    def context(self, inputs: FlowInputs) -> tuple[Observed, Tensor]:
        assert inputs.state is not None
        states = self._backbone_states(inputs) if inputs.prefix_cache is None else inputs.prefix_cache
        camera_tokens = inputs.frames.shape[1] * math.prod(self.backbone.token_grid(inputs.frames))
        return self.head.observe(states, camera_tokens, inputs.state)

    def field(self, state: Tensor | None, context: Observed) -> denoising.Field:
        def velocity_and_hidden(x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
            velocity, hidden = self.head(context, x, 1 - time)  # GR00T's time runs the other way.
            return -velocity, hidden

        return velocity_and_hidden

    def _backbone_states(self, inputs: FlowInputs) -> prompts.Padded:
        prompt = self.pad_prompts(inputs.prompt, inputs.frames.device)
        return self.backbone(inputs.frames, prompt, inputs.image_features)

    def write_files(self, folder: Path) -> None:
        gripper = "libero" if self._files.embodiment == LIBERO else "none"
        needs = self.robot.unapplied_by_others({"gripper": gripper, "delta_dims": 0})
        self._files.write(folder, self.robot.statistics, self.robot.cameras, asdict(self.settings), needs)
        backbone.copy(self._backbone_folder, folder)

    def as_stored(self, name: str, read: Callable[[], Tensor]) -> tuple[torch.Size, Callable[[], Tensor]]:
        """An embodiment's layer goes back into its table, beside the other embodiments' as they came."""
        if name not in _TABLES:
            return super().as_stored(name, read)

        def table() -> Tensor:
            row = read().t()
            whole = self.checkpoint[_TABLES[name]].to(row.dtype, copy=True)
            whole[self._files.embodiment_id] = row
            return whole

        return self.checkpoint.shape_of(_TABLES[name]), table

    def weight_files(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, dict[str, str]]:
        """They are always shards with an index, since LeRobot takes a model.safetensors for its own layout."""
        names = {_published_name(_TABLES.get(name, name)): name for name in tensors} | {_OUTPUT_LAYER: _EMBEDDINGS}
        return in_shards(names, tensors, folder)


def _own_name(name: str) -> str:
    """RLinf keeps its critic inside the action head."""
    name = name.replace("action_head.value_head.", "value_head.")
    renamed = (own + name.removeprefix(root) for own, root in _PUBLISHED_ROOTS.items() if name.startswith(root))
    return next(renamed, name)


def _published_name(name: str) -> str:
    return next(root + name.removeprefix(own) for own, root in _PUBLISHED_ROOTS.items() if name.startswith(own))
