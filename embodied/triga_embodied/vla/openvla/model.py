"""OpenVLA: two vision towers and a Llama, which spells out an action a token at a time."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from triga import UserError, seeds
from triga.config import Config
from triga.device import Compute
from triga.ragged import Columns, Ragged
from triga_embodied.heads import bins
from triga_embodied.vla.base import VLA
from triga_embodied.vla.checkpoints import files, statistics
from triga_embodied.vla.checkpoints.checkpoint import Checkpoint
from triga_embodied.vla.export import in_shards
from triga_embodied.vla.inputs import VLAInputs
from triga_embodied.vla.nn.decoder import Decoder
from triga_embodied.vla.nn.linear import Float32Linear, Projector, container
from triga_embodied.vla.nn.vision import TimmTower
from triga_embodied.vla.openvla import sizes
from triga_embodied.vla.openvla.config import PrismaticConfig
from triga_embodied.vla.openvla.prompts import LLAMA_START, LlamaPrompts
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.sizes import PATCHES
from triga_envs import Spec


@dataclass(frozen=True)
class OpenVLAInputs(VLAInputs):
    """The inputs of OpenVLA and OFT. An action has a token for each of its dimensions."""

    bins: Tensor | None = None
    """[decisions, tokens]: the bin of each action token, once it is chosen. OFT's L1 head has none."""
    actions: Tensor | None = None
    """[decisions, horizon, dimensions]: the normalised actions of OFT's L1 head, once they are chosen."""
    hidden: Tensor | None = None
    """[decisions, tokens, width]: the backbone's state for each action token, if that is already known."""


class OpenVLA(VLA[OpenVLAInputs]):
    """The VLA in which a Llama reads two vision towers, and spells out an action a token at a time."""

    inputs_type = OpenVLAInputs
    low_precision_modules = ("vision_backbone", "projector", "language_model")
    pixel_statistics: Tensor
    """What each vision tower normalises its pixels with, as [towers, mean and standard deviation, channels]."""

    def __init__(
        self, settings: PrismaticConfig, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute
    ) -> None:
        super().__init__(settings, config, spec, checkpoint)
        size = sizes.read(files.read_json(checkpoint.folder / "config.json"))
        self.width, self.action_ids = size.llama.width, size.action_ids
        self.bins, joined = size.action_ids.stop - size.action_ids.start, size.dino.width + size.siglip.width
        self._top_k = settings.top_k
        self.prompt = LlamaPrompts(checkpoint.folder)
        self.register_buffer(
            "pixel_statistics", _pixel_statistics(checkpoint.folder / "preprocessor_config.json"), persistent=False
        )
        with torch.device("meta"):
            self.vision_backbone: Any = container(
                featurizer=TimmTower(size.dino, dino=True), fused_featurizer=TimmTower(size.siglip, dino=False)
            )
            self.projector = Projector(joined, 4 * joined, self.width, self.width)
            llama, head = Decoder(size.llama, "llama"), Float32Linear(self.width, size.vocabulary, bias=False)
            llama.embed_tokens = container(weight=torch.empty(size.vocabulary, self.width))
            self.language_model: Any = container(model=llama, lm_head=head)
        self.add_heads(config)
        if config.algorithm.critic:
            self.value_head = self.build_value_head([self.width, 512, 128, self.horizon], nn.GELU, last_bias=False)
            if (values := self.value_head.mlp[-1].out_features) not in (1, self.horizon):
                raise UserError(f"policy.path has a value head for {values} actions, and a chunk has {self.horizon}.")
        self.load(compute)

    def add_heads(self, config: Config) -> None:
        return

    def frozen_modules(self) -> Sequence[nn.Module]:
        backbone = [self.vision_backbone, self.projector, self.language_model.model]
        return {"nothing": [], "vision": backbone[:1], "backbone": backbone}[self.settings.freeze]

    def cost(self, inputs: Columns) -> Tensor:
        patches, action_tokens = PATCHES * len(self.robot.cameras), self.horizon * self.robot.action_dims
        return inputs["prompt"].lengths + patches + action_tokens

    def observe(self, obs: Columns) -> Columns:
        ids = prompts.pack([self.prompt(text) for text in self.robot.instructions(obs)])
        return {"frames": self.robot.frames(obs, self.device), "prompt": ids}

    def pad_prompts(self, prompt: Ragged | prompts.Padded, device: torch.device) -> prompts.Padded:
        return prompts.pad(prompt, device, left=True, multiple=self.prompt_multiple)

    def tokens_by_module(self, inputs: Columns) -> Iterator[tuple[nn.Module, Tensor | int]]:
        yield self.vision_backbone, PATCHES * len(self.robot.cameras)
        yield self.language_model.model, self.cost(inputs).cpu()

    def imitation_columns(self, targets: Tensor) -> Columns:
        return {"bins": bins.to_bins(targets, self.bins).flatten(1)}

    def run_frozen_modules(self, inputs: OpenVLAInputs) -> Columns:
        if self.settings.freeze == "backbone":
            return {"hidden": self.action_hidden_states(inputs)}
        return {"image_features": self.encode_images(inputs.frames)}

    def decide(self, inputs: OpenVLAInputs, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        llama = self.language_model.model
        x, valid = self.embed(inputs)
        draws = seeds.uniform(keys, self.max_tokens)
        hidden, context = llama(x, valid, causal=True, keep=True, last_tokens=1)
        context = context.with_room(self.max_tokens - 1)
        states, chosen = [], []
        for number, draw in enumerate(draws.split(1, 1)):
            states.append(hidden)
            chosen.append(self.sample_bins(hidden, draw, temperature))
            if number < self.max_tokens - 1:
                hidden = llama.step(self.embed_tokens(chosen[-1] + self.action_ids.start), context, x.shape[1] + number)
        every = torch.cat(chosen, 1)
        tokens = {}
        if temperature:
            tokens = self.log_probs(replace(inputs, bins=every, hidden=torch.cat(states, 1)), temperature, False)
        return bins.from_bins(every, self.bins)[:, None], {"bins": every}, tokens

    def log_probs(self, inputs: OpenVLAInputs, temperature: float, entropy: bool) -> Columns:
        hidden = self.action_hidden_states(inputs) if inputs.hidden is None else inputs.hidden
        tokens = self.head_log_probs(hidden, inputs, temperature, entropy)
        tokens = {name: column.unflatten(1, (self.horizon, -1)) for name, column in tokens.items()}
        return tokens | ({"value": self.value_head(hidden[:, 0])[..., None]} if self.value_head else {})

    def head_log_probs(self, hidden: Tensor, inputs: OpenVLAInputs, temperature: float, entropy: bool) -> Columns:
        """Return each action token's log-prob and, if asked, its entropy, as [decisions, tokens].

        RL draws from the action ids alone. Imitation also teaches that no other id is right, since the authors' decoder
        looks at them all.
        """
        assert inputs.bins is not None
        if inputs.are_demonstrations:
            logits = self.language_model.lm_head(hidden, slice(0, None))
            return bins.log_probs(logits, inputs.bins + self.action_ids.start, temperature, entropy)
        return bins.log_probs(self._bin_logits(hidden, inputs.bins), inputs.bins, temperature, entropy)

    def sample_bins(self, hidden: Tensor, draws: Tensor, temperature: float) -> Tensor:
        return bins.sample(self._bin_logits(hidden), draws, temperature)

    def _bin_logits(self, hidden: Tensor, chosen: Tensor | None = None) -> Tensor:
        return bins.among_likeliest(self.language_model.lm_head(hidden, self.action_ids), self._top_k, chosen)

    def encode_images(self, frames: Tensor) -> Tensor:
        """Run both vision towers, and join their features as [decisions, cameras x patches, features]."""
        pixels, towers = frames.flatten(0, 1) / 255, self.vision_backbone.children()
        features = [
            tower((pixels - mean) / std) for tower, (mean, std) in zip(towers, self.pixel_statistics, strict=True)
        ]
        return torch.cat(features, -1).unflatten(0, frames.shape[:2]).flatten(1, 2)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.language_model.model.embed_tokens.weight)

    def embed_observations(self, inputs: OpenVLAInputs) -> list[Tensor]:
        """Return the tokens between the start of the prompt and its text."""
        features = self.encode_images(inputs.frames) if inputs.image_features is None else inputs.image_features
        return [self.projector(features)]

    def embed(self, inputs: OpenVLAInputs, *after: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the [decisions, tokens, width] input embeddings, and their mask, which is None without padding.

        The order is the start token, the observations, any padding, the text, and then `after`. So all rows end
        together.
        """
        ids, valid = self.pad_prompts(inputs.prompt, inputs.frames.device)
        before = [self.embed_tokens(torch.full_like(ids[:, :1], LLAMA_START)), *self.embed_observations(inputs)]
        x = torch.cat([part.float() for part in (*before, self.embed_tokens(ids[:, 1:]), *after)], 1)
        if valid is None:
            return x, None
        is_text = valid & (valid.cumsum(1) > 1)  # the prompt's own start has gone before the frames
        sides = [sum(part.shape[1] for part in side) for side in (before, after)]
        return x, nn.functional.pad(is_text[:, 1:], sides, value=True)

    def action_hidden_states(self, inputs: OpenVLAInputs) -> Tensor:
        """Return the hidden state that predicts each action token, as [decisions, tokens, width]."""
        assert inputs.bins is not None
        x, valid = self.embed(inputs, self.embed_tokens(inputs.bins[:, :-1] + self.action_ids.start))
        return self.language_model.model(x, valid, causal=True, last_tokens=self.max_tokens)[0]

    def write_files(self, folder: Path) -> None:
        for pattern in ("*.json", "*.model", "*.py"):
            for file in self.checkpoint.folder.glob(pattern):
                if not file.name.startswith("adapter_"):  # transformers would look for its weights
                    shutil.copyfile(file, folder / file.name)
        statistics.write_openvla(folder, self.robot.key, self.robot.statistics)

    def weight_files(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, dict[str, str]]:
        return in_shards({name: name for name in tensors}, tensors, folder)


def _pixel_statistics(file: Path) -> Tensor:
    """Read the mean and the standard deviation that each vision tower normalises its pixels with.

    The file's `means` and `stds` are ImageNet's. The ones applied, here, were rounded to bfloat16.
    """
    try:
        return torch.tensor([[tower["mean"], tower["std"]] for tower in files.read_json(file)["tvf_normalize_params"]])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{file} has no tvf_normalize_params for the two towers.") from None
