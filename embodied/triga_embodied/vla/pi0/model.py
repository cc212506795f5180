"""π0 and π0.5: a small Gemma, the expert, attends to the prefix and turns noise into a chunk."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from triga import UserError
from triga.config import Config
from triga.device import Compute
from triga.ragged import Columns, Ragged
from triga_embodied.vla.checkpoints import files, statistics
from triga_embodied.vla.checkpoints.checkpoint import Checkpoint
from triga_embodied.vla.checkpoints.lerobot import LeRobotFiles
from triga_embodied.vla.flow import lerobot_export
from triga_embodied.vla.flow.config import FLOW_DIMS
from triga_embodied.vla.flow.noise import embed_time
from triga_embodied.vla.flow.policy import FlowInputs, pad_dimensions
from triga_embodied.vla.flow.prefix import PrefixFlowPolicy
from triga_embodied.vla.nn.decoder import Decoder, KVCache
from triga_embodied.vla.nn.linear import Float32Linear, container
from triga_embodied.vla.pi0 import sizes
from triga_embodied.vla.pi0.config import Pi0Config, Pi05Config
from triga_embodied.vla.pi0.paligemma import PaliGemma
from triga_embodied.vla.pi0.prompts import TOKENIZER_FILE, GemmaPrompts
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.sizes import PATCHES
from triga_envs import Spec

_OUTPUT_LAYER = "paligemma_with_expert.paligemma.lm_head.weight"
_EMBEDDINGS = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"


class Pi0(PrefixFlowPolicy):
    """The flow policy of π0 and π0.5.

    π0 reads the state and the time as tokens. π0.5 has the time in its norms, and any state in its prompt.
    """

    low_precision_modules = ("paligemma_with_expert",)
    settings: Pi0Config

    def __init__(
        self, settings: Pi0Config, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute
    ) -> None:
        super().__init__(settings, config, spec, checkpoint)
        self._lerobot = LeRobotFiles.read(checkpoint.folder)
        if self._lerobot:
            size = sizes.from_shapes({name: like.shape for name, like in checkpoint.like.items()})
            self.imitated_dims = self.robot.action_dims
            if isinstance(settings, Pi05Config):  # LeRobot also takes these under π0's names.
                checkpoint.rename(lambda name: name.replace("action_time_mlp", "time_mlp"))
        else:
            size = sizes.read(files.read_json(checkpoint.folder / "config.json", optional=True))
        self._adaptive, self._width = isinstance(settings, Pi05Config), size.expert.width
        self.image_tokens = PATCHES * len(self.robot.cameras)
        self.prompt = GemmaPrompts(settings, checkpoint.folder, size.vocabulary, self._lerobot)
        width, from_prefix = self._width, config.algorithm.critic and settings.value_from != "expert"
        padded_to = self.prompt.longest if from_prefix and settings.value_from == "padded_prefix" else None
        if padded_to and len(self.robot.cameras) > PaliGemma.image_slots:
            raise UserError(
                f"policy.value_from=padded_prefix has room for {PaliGemma.image_slots} cameras, and "
                f"{len(self.robot.cameras)} are read. Set policy.value_from=prefix."
            )
        with torch.device("meta"):
            decoder = Decoder(size.expert, "adaptive" if self._adaptive else "gemma")
            expert = container(model=decoder, lm_head=container(weight=torch.empty(size.vocabulary, width)))
            self.paligemma_with_expert: Any = container(
                paligemma=PaliGemma(size, output=from_prefix, padded_to=padded_to), gemma_expert=expert
            )
            self.unused = ["paligemma_with_expert.gemma_expert.lm_head"]
            self.action_in_proj, self.action_out_proj = Float32Linear(FLOW_DIMS, width), Float32Linear(width, FLOW_DIMS)
            if self._adaptive:
                self.time_mlp_in, self.time_mlp_out = Float32Linear(width, width), Float32Linear(width, width)
            else:
                self.state_proj = Float32Linear(FLOW_DIMS, width)
                self.action_time_mlp_in = Float32Linear(2 * width, width)
                self.action_time_mlp_out = Float32Linear(width, width)
        self.noise_head = self.build_noise_head(width)
        if config.algorithm.critic:
            widths = [size.prefix.width, 1024, 512, 256, 1] if from_prefix else [width, 512, 256, 128, 1]
            self.value_head = self.build_value_head(widths, nn.ReLU, last_bias=True)
        self.load(compute)

    @property
    def prefix(self) -> PaliGemma:
        return self.paligemma_with_expert.paligemma

    def frozen_modules(self) -> Sequence[nn.Module]:
        by_setting = {"nothing": [], "vision": [self.prefix.model.vision_tower], "backbone": [self.prefix]}
        return by_setting[self.settings.freeze]

    def cost(self, inputs: Columns) -> Tensor:
        return inputs["prompt"].lengths + self.image_tokens + self.settings.scored_steps * (self.horizon + 1)

    def observe(self, obs: Columns) -> Columns:
        texts = self.robot.instructions(obs)
        state = self.robot.state(obs) if self.settings.uses_state else None
        written: Any = state.cpu() if state is not None and self._adaptive else [None] * len(texts)
        ids = prompts.pack(list(map(self.prompt, texts, written)))
        inputs = {"frames": self.robot.frames(obs, self.device), "prompt": ids}
        return inputs if state is None or self._adaptive else inputs | {"state": pad_dimensions(state)}

    def pad_prompts(self, prompt: Ragged | prompts.Padded, device: torch.device) -> prompts.Padded:
        return prompts.pad(prompt, device, multiple=self.prompt_multiple, width=self.prefix.padded_to)

    def prompt_start(self) -> int:
        return self.prefix.image_slots * PATCHES if self.prefix.padded_to else self.image_tokens

    def tokens_by_module(self, inputs: Columns) -> Iterator[tuple[nn.Module, Tensor | int]]:
        prefix_tokens = self.image_tokens + inputs["prompt"].lengths.cpu()
        yield self.prefix.model.vision_tower, self.image_tokens
        yield self.prefix.model.language_model, prefix_tokens
        yield self.paligemma_with_expert.gemma_expert.model, self.cost(inputs).cpu() - prefix_tokens

    def encode_images(self, frames: Tensor) -> Tensor:
        return self.prefix.encode_images(frames)

    def run_prefix(self, inputs: FlowInputs) -> tuple[KVCache, Tensor | None]:
        prompt = self.pad_prompts(inputs.prompt, inputs.frames.device)
        return self.prefix(inputs.frames, prompt, inputs.image_features)

    def expert(self, state: Tensor | None, context: KVCache, x: Tensor, time: Tensor) -> Tensor:
        tokens, time_embedding = self.action_in_proj(x), embed_time(time, self._width)
        decoder = self.paligemma_with_expert.gemma_expert.model
        if self._adaptive:
            return decoder(
                tokens, past=context, condition=silu(self.time_mlp_out(silu(self.time_mlp_in(time_embedding))))
            )[0]
        tokens = torch.cat([tokens, time_embedding[:, None].expand_as(tokens)], -1)
        tokens = self.action_time_mlp_out(silu(self.action_time_mlp_in(tokens)))
        is_action = torch.arange(1 + self.horizon, device=x.device) > 0
        tokens = torch.cat([self.state_proj(state)[:, None], tokens], 1)
        return decoder(tokens, attention_mask=is_action[:, None] | ~is_action, past=context)[0][:, 1:]

    def write_files(self, folder: Path) -> None:
        """Write LeRobot's files if the checkpoint was LeRobot's, and otherwise openpi's."""
        shutil.copyfile(self.prompt.file, folder / TOKENIZER_FILE)
        if self._lerobot:
            lerobot_export.write(self._lerobot, self.settings, self.robot, folder)
            return
        config = files.read_json(self.checkpoint.folder / "config.json", optional=True)
        files.write_json(folder / "config.json", config | {"action_horizon": self.horizon})
        statistics.write_openpi(folder, self.robot.key, self.robot.statistics)

    def weight_files(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, dict[str, str]]:
        if not self._lerobot:
            return super().weight_files(tensors, folder)
        names = {name: name for name in tensors} | {_EMBEDDINGS: _OUTPUT_LAYER}  # LeRobot stores the tied pair twice.
        return {"model.safetensors": {f"model.{theirs}": ours for theirs, ours in names.items()}}
