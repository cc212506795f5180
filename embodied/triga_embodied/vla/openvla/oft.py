"""OpenVLA-OFT: OpenVLA's network, attending both ways, gives a whole chunk in one pass."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from triga import UserError, seeds
from triga.config import Config
from triga.ragged import Columns
from triga_embodied.heads import normal
from triga_embodied.heads.bins import from_bins
from triga_embodied.vla.nn.linear import Float32Linear, Projector, container
from triga_embodied.vla.openvla.config import OFTConfig
from triga_embodied.vla.openvla.model import OpenVLA, OpenVLAInputs

log = logging.getLogger("triga.vla")

_STOP = 2


class Regression(nn.Module):
    """OFT's L1 head, which maps the hidden states of one action's tokens, side by side, to the action."""

    def __init__(self, width: int, dimensions: int) -> None:
        super().__init__()
        blocks = (
            container(ffn=nn.Sequential(nn.LayerNorm(width), Float32Linear(width, width), nn.ReLU())) for _ in range(2)
        )
        self.model: Any = container(
            layer_norm1=nn.LayerNorm(dimensions * width),
            fc1=Float32Linear(dimensions * width, width),
            mlp_resnet_blocks=nn.ModuleList(blocks),
            layer_norm2=nn.LayerNorm(width),
            fc2=Float32Linear(width, dimensions),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.model.fc1(self.model.layer_norm1(x)).relu()
        for block in self.model.mlp_resnet_blocks:
            x = x + block.ffn(x)
        return self.model.fc2(self.model.layer_norm2(x))


class OFT(OpenVLA):
    """OpenVLA-OFT, which gives a whole chunk in one pass.

    The L1 head defines no distribution. For RL it gives the mean of a Gaussian, whose `log_std` is learned.
    """

    settings: OFTConfig

    def add_heads(self, config: Config) -> None:
        settings, self._regresses = self.settings, self.settings.head == "l1"
        imitates = config.algorithm.fits_labels or config.warmup.episodes > 0
        for module, used, key in (
            ("action_head", self._regresses, "policy.head=l1"),
            ("proprio_projector", settings.proprio, "policy.proprio=true"),
        ):
            if used and not self.checkpoint.has(module) and not imitates:
                raise UserError(
                    f"{key}, but {self.checkpoint.path} has no {module} file. Only imitation can start one."
                )
            if not used and self.checkpoint.has(module):
                log.warning(f"{self.checkpoint.path} has its own {module}, which is used only with {key}.")
        if settings.proprio:
            if settings.freeze == "backbone" and not self.checkpoint.has("proprio_projector"):
                raise UserError(
                    "policy.proprio=true starts a new projector, which policy.freeze=backbone would freeze."
                )
            self.proprio_projector = Projector(self.robot.state_dims, self.width, self.width)
        if self._regresses:
            self.action_head = Regression(self.width, self.robot.action_dims)
            self.language_model.unused = ["lm_head"]
            if not config.algorithm.imitates:
                self.log_std = nn.Parameter(torch.full((self.robot.action_dims,), settings.log_std))

    def frozen_modules(self) -> Sequence[nn.Module]:
        inside = self.settings.proprio and self.settings.freeze == "backbone"
        return [*super().frozen_modules(), *([self.proprio_projector] if inside else [])]

    def observe(self, obs: Columns) -> Columns:
        state = {"state": self.robot.state(obs).clamp(-1, 1).float()} if self.settings.proprio else {}
        return super().observe(obs) | state

    def imitation_columns(self, targets: Tensor) -> Columns:
        return {"actions": targets.clamp(-1, 1).float()} if self._regresses else super().imitation_columns(targets)

    def decide(self, inputs: OpenVLAInputs, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        hidden = self.action_hidden_states(inputs)
        chosen: Columns
        if self._regresses:
            actions = self._means(hidden)
            if temperature:
                actions = actions + self._std(temperature) * seeds.normal(keys, hidden.shape[1]).view_as(actions)
            chosen = {"actions": actions}
        else:
            chosen = {"bins": self.sample_bins(hidden, seeds.uniform(keys, hidden.shape[1]), temperature)}
            actions = from_bins(chosen["bins"], self.bins).unflatten(1, (self.horizon, -1))
        tokens = self.log_probs(replace(inputs, hidden=hidden, **chosen), temperature, False) if temperature else {}
        return actions, chosen, tokens

    def head_log_probs(self, hidden: Tensor, inputs: OpenVLAInputs, temperature: float, entropy: bool) -> Columns:
        if not self._regresses:
            return super().head_log_probs(hidden, inputs, temperature, entropy)
        assert inputs.actions is not None
        errors = inputs.actions - self._means(hidden)
        if inputs.are_demonstrations:
            tokens = {"logprob": -errors.abs(), "entropy": torch.zeros_like(errors)}
        else:
            std = self._std(temperature).expand_as(errors)
            tokens = {"logprob": normal.logprob(errors, std.log()), "entropy": normal.entropy(std.log())}
        return {name: column.flatten(1) for name, column in tokens.items() if entropy or name != "entropy"}

    def embed_observations(self, inputs: OpenVLAInputs) -> list[Tensor]:
        state = [self.proprio_projector(inputs.state)[:, None]] if self.settings.proprio else []
        return super().embed_observations(inputs) + state

    def action_hidden_states(self, inputs: OpenVLAInputs) -> Tensor:
        """Return the hidden states of a whole chunk, from one pass.

        Each action token's input is a zero vector. Its output is read one place earlier, as in a causal model.
        """
        frames, count = inputs.frames, self.horizon * self.robot.action_dims
        placeholders = torch.zeros(len(frames), count, self.width, device=frames.device)
        stop = self.embed_tokens(torch.full((len(frames), int(self.settings.stop_token)), _STOP, device=frames.device))
        x, valid = self.embed(inputs, placeholders, stop)
        hidden, _ = self.language_model.model(x, valid, last_tokens=1 + count + stop.shape[1])
        return hidden[:, :count]

    def _means(self, hidden: Tensor) -> Tensor:
        return self.action_head(hidden.reshape(len(hidden), self.horizon, -1))

    def _std(self, temperature: float) -> Tensor:
        if not hasattr(self, "log_std"):
            raise UserError("algorithm=sft learns no noise for policy.head=l1 to sample with. Set eval.temperature=0.")
        return temperature * self.log_std.exp()
