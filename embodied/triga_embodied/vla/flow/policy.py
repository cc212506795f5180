"""Sampling and scoring a chunk of actions under Flow-SDE and Flow-Noise, given a family's prefix and velocity."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from triga import UserError
from triga.config import Config
from triga.device import upload
from triga.ragged import Columns, Ragged
from triga_embodied.heads import denoising
from triga_embodied.vla.base import VLA
from triga_embodied.vla.checkpoints.checkpoint import Checkpoint
from triga_embodied.vla.flow.config import FLOW_DIMS, FlowConfig
from triga_embodied.vla.flow.noise import NoiseHead
from triga_embodied.vla.inputs import VLAInputs
from triga_embodied.vla.nn.decoder import KVCache
from triga_embodied.vla.robot import prompts
from triga_envs import Spec


@dataclass(frozen=True)
class FlowInputs(VLAInputs):
    """The inputs of a flow policy. States and actions are padded to 32 dimensions."""

    chain: Tensor | None = None
    """[decisions, scored steps + 1, horizon, 32]: a sampled decision's noisy actions, around its scored steps."""
    first: Tensor | None = None
    """[decisions]: the index of the denoising step at which the `chain` begins."""
    actions: Tensor | None = None
    """[decisions, horizon, 32]: a demonstration's normalised actions."""
    prefix_cache: prompts.Padded | None = None
    """Rows of [tokens, layers, 2, kv heads, head size]: a frozen prefix's keys and values, if they are cached."""
    prefix_mean: Tensor | None = None
    """[decisions, width]: that prefix's mean hidden state, for a critic that reads it."""
    steering: Tensor | None = None
    """[decisions, action dimensions]: the noise from which every action starts, if DSRL's actor has chosen it."""


class FlowPolicy(VLA[FlowInputs]):
    """The base of the VLAs that denoise their actions.

    A prefix reads the frames and the prompt once. An action expert attends to it in every denoising step.

    A family gives `encode_images`, `run_prefix` and `expert`, and `action_out_proj` turns the expert's states into the
    velocity. A `Denoiser` samples and scores with that.
    """

    inputs_type = FlowInputs
    settings: FlowConfig
    action_out_proj: nn.Module
    noise_head: NoiseHead | None
    image_tokens: int
    """The number of tokens that all the cameras together put at the start of the prefix."""
    imitated_dims: int = FLOW_DIMS
    """The number of leading dimensions that the fine-tuning loss averages over. openpi's counts the padding too."""

    def __init__(self, settings: FlowConfig, config: Config, spec: Spec, checkpoint: Checkpoint) -> None:
        super().__init__(settings, config, spec, checkpoint)
        state_dims = self.robot.state_dims if settings.uses_state else 0
        if max(self.robot.action_dims, state_dims) > FLOW_DIMS:
            raise UserError(f"policy={settings.name} takes {FLOW_DIMS} dimensions at most. See policy.state_dims.")
        self.steered_dims = self.robot.action_dims

    @abstractmethod
    def encode_images(self, frames: Tensor) -> Tensor:
        """Run the vision tower, and return the `image_features` that `run_prefix` can take in place of the frames."""

    @abstractmethod
    def run_prefix(self, inputs: FlowInputs) -> tuple[KVCache, Tensor | None]:
        """Return the prefix's keys and values, and its mean hidden state if the critic reads that."""

    @abstractmethod
    def expert(self, state: Tensor | None, context: KVCache, x: Tensor, time: Tensor) -> Tensor:
        """Run the action expert on the noisy actions `x`, and return their [decisions, horizon, width] states."""

    def extend_prefix(self, prefix: KVCache, inputs: FlowInputs) -> KVCache:
        """Add any tokens to the prefix that cannot be cached, because they depend on weights that train."""
        return prefix

    def prompt_start(self) -> int:
        """Return the place in the prefix at which the prompt begins."""
        return self.image_tokens

    def build_noise_head(self, width: int) -> NoiseHead | None:
        settings = self.settings
        return NoiseHead(width, settings.min_std, settings.max_std) if settings.noise == "flow_noise" else None

    def pad_prompts(self, prompt: Ragged | prompts.Padded, device: torch.device) -> prompts.Padded:
        return prompts.pad(prompt, device, multiple=self.prompt_multiple)

    def pad_columns(self, inputs: Columns) -> Columns:
        dense = super().pad_columns(inputs)
        if (cache := inputs.get("prefix_cache")) is not None:
            dense["prefix_cache"] = prompts.pad(cache, inputs["frames"].device, multiple=self.prompt_multiple)
        return dense

    def imitation_columns(self, targets: Tensor) -> Columns:
        return {"actions": pad_dimensions(targets)}

    def run_frozen_modules(self, inputs: FlowInputs) -> Columns:
        if self.settings.freeze == "vision":
            return {"image_features": self.encode_images(inputs.frames)}
        context, prefix_mean = self.run_prefix(inputs)
        layers = torch.stack(list(context.layers), 2)
        return {"prefix_cache": layers} | ({} if prefix_mean is None else {"prefix_mean": prefix_mean})

    def frozen_features(self, inputs: Columns) -> Columns:
        """Keep only the prefix's valid tokens. They are worked out again on the host, where that does not wait."""
        features = super().frozen_features(inputs)
        if (layers := features.get("prefix_cache")) is None:
            return features
        prompt_lengths = inputs["prompt"].lengths.cpu()[:, None]
        text_start = self.prompt_start()
        places = torch.arange(layers.shape[1])
        valid = (places < self.image_tokens) | ((places >= text_start) & (places < text_start + prompt_lengths))
        rows, tokens = upload(valid.nonzero().T, layers.device)
        return features | {"prefix_cache": Ragged.of(layers[rows, tokens], valid.sum(1))}

    def draw_noise(self, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return [decisions, count, horizon, 32] normal draws, and a uniform one for each decision."""
        return denoising.draw_noise(keys, count, self.horizon, FLOW_DIMS)

    @property
    def denoiser(self) -> denoising.Denoiser:
        return denoising.Denoiser(self.settings.denoise_steps, self.settings.noise_level, self.noise_head)

    def field(self, state: Tensor | None, context: KVCache) -> denoising.Field:
        def velocity_and_hidden(x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self.expert(state, context, x, time)
            return self.action_out_proj(hidden), hidden

        return velocity_and_hidden

    def decide(self, inputs: FlowInputs, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        context, prefix_mean = self._context(inputs)
        noise, uniform = self.draw_noise(keys, self.denoiser.draws(temperature))
        if inputs.steering is not None:
            noise[:, 0, :, : self.steered_dims] = inputs.steering[:, None]
        denoised = self.denoiser.sample(self.field(inputs.state, context), noise, uniform, temperature)
        return denoised.actions, denoised.kept, denoised.tokens | self._value(denoised.hidden, prefix_mean)

    def denoise(self, obs: Columns, steering: Tensor, keys: Tensor) -> Tensor:
        actions, _, _ = self.run_decide(self.observe(obs) | {"steering": steering}, keys, 0.0)
        return self.robot.commands(actions, obs)

    def log_probs(self, inputs: FlowInputs, temperature: float, entropy: bool) -> Columns:
        if inputs.are_demonstrations:
            return self._score_demonstrations(inputs, entropy)
        return self._score_chain(inputs, temperature, entropy)

    def _score_demonstrations(self, inputs: FlowInputs, entropy: bool) -> Columns:
        """The flow-matching loss, negated, stands in for a demonstration's log-prob."""
        assert inputs.key is not None and inputs.actions is not None
        context, prefix_mean = self._context(inputs)
        noise, uniform = self.draw_noise(inputs.key, 1)
        field, time = self.field(inputs.state, context), denoising.training_time(uniform)
        errors, hidden = denoising.matching_errors(field, inputs.actions, noise[:, 0], time)
        tokens = {"logprob": -errors[..., : self.imitated_dims].mean((1, 2), keepdim=True)}
        tokens |= {"entropy": torch.zeros_like(errors)} if entropy else {}
        return tokens | self._value(hidden[:, None], prefix_mean)

    def _score_chain(self, inputs: FlowInputs, temperature: float, entropy: bool) -> Columns:
        assert inputs.chain is not None and inputs.first is not None
        context, prefix_mean = self._context(inputs)
        state, count = inputs.state, self.denoiser.scored_steps
        if count > 1:
            context, state = tree_map_only(Tensor, lambda part: part.repeat_interleave(count, 0), (context, state))
        tokens, hidden = self.denoiser.score(
            self.field(state, context), inputs.chain, inputs.first, temperature, entropy
        )
        return tokens | self._value(hidden, prefix_mean)

    def _context(self, inputs: FlowInputs) -> tuple[KVCache, Tensor | None]:
        """Return all that the expert attends to, and the prefix's mean. The prefix comes from the cache, if any."""
        if inputs.prefix_cache is None:
            prefix, prefix_mean = self.run_prefix(inputs)
        else:
            cache, valid = inputs.prefix_cache
            prefix, prefix_mean = KVCache(valid, cache.unbind(2)), inputs.prefix_mean
        return self.extend_prefix(prefix, inputs), prefix_mean

    def _value(self, hidden: Tensor, prefix_mean: Tensor | None) -> Columns:
        """Return the critic's values.

        `hidden` is [decisions, steps, horizon, width], with every step for a sampler, and the scored ones for a
        trainer.
        """
        if self.value_head is None:
            return {}
        read = hidden.mean(2) if prefix_mean is None else prefix_mean[:, None]
        return {"value": self.value_head(read.detach()).mean(1, True)}  # as in RLinf, its errors leave the flow alone


def pad_dimensions(x: Tensor) -> Tensor:
    return pad(x.float(), (0, FLOW_DIMS - x.shape[-1]))
