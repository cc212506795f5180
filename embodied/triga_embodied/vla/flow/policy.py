"""Sampling and scoring a chunk of actions under Flow-SDE and Flow-Noise, given a family's context and velocity."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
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
from triga_embodied.vla.robot import prompts
from triga_envs import Spec

Context = TypeVar("Context")


@dataclass(frozen=True)
class FlowInputs(VLAInputs):
    """The inputs of a flow policy. States and actions are padded to the network's own sizes."""

    chain: Tensor | None = None
    """[decisions, scored steps + 1, *noise_shape]: a sampled decision's noisy actions, around its scored steps."""
    first: Tensor | None = None
    """[decisions]: the index of the denoising step at which the `chain` begins."""
    actions: Tensor | None = None
    """[decisions, *noise_shape]: a demonstration's normalised actions."""
    prefix_cache: prompts.Padded | None = None
    """Rows of [tokens, ...]: what a frozen backbone gives for each token, such as keys and values, if it is cached."""
    prefix_mean: Tensor | None = None
    """[decisions, width]: that prefix's mean hidden state, for a critic that reads it."""
    steering: Tensor | None = None
    """[decisions, action dimensions]: the noise from which every action starts, if DSRL's actor has chosen it."""


class FlowPolicy(VLA[FlowInputs], Generic[Context]):
    """The base of the VLAs that denoise their actions.

    A backbone reads the frames and the prompt once, and gives a `context`. The velocity `field` reads that in every
    denoising step, and a `Denoiser` samples and scores with the field.
    """

    inputs_type = FlowInputs
    settings: FlowConfig
    noise_head: NoiseHead | None
    image_tokens: int
    """The number of tokens that all the cameras together put before the prompt."""
    imitated_dims: int = FLOW_DIMS
    """The number of leading dimensions that the fine-tuning loss averages over. openpi's counts the padding too."""

    def __init__(
        self, settings: FlowConfig, config: Config, spec: Spec, checkpoint: Checkpoint, dimensions: int = FLOW_DIMS
    ) -> None:
        super().__init__(settings, config, spec, checkpoint)
        state_dims = self.robot.state_dims if settings.uses_state else 0
        if max(self.robot.action_dims, state_dims) > dimensions:
            raise UserError(f"policy={settings.name} takes {dimensions} dimensions at most. See policy.state_dims.")
        self.steered_dims = self.robot.action_dims
        self.noise_shape = (self.horizon, dimensions)
        """The actions and the dimensions that are denoised, with any padding."""

    @abstractmethod
    def encode_images(self, frames: Tensor) -> Tensor:
        """Run the vision tower, and return the `image_features` that the backbone can take in place of the frames."""

    @abstractmethod
    def run_backbone(self, inputs: FlowInputs) -> Columns:
        """Return the `prefix_cache`, and any `prefix_mean`, that `context` can take in place of the backbone."""

    @abstractmethod
    def context(self, inputs: FlowInputs) -> tuple[Context, Tensor | None]:
        """Return all that the field reads, and what the critic reads if that is not the field's hidden states."""

    @abstractmethod
    def field(self, state: Tensor | None, context: Context) -> denoising.Field:
        """Return the velocity field for these observations."""

    def prompt_start(self) -> int:
        """Return the place in the prefix at which the prompt begins."""
        return self.image_tokens

    def build_noise_head(self, width: int) -> NoiseHead | None:
        settings = self.settings
        if settings.noise != "flow_noise":
            return None
        return NoiseHead(width, self.noise_shape[1], settings.min_std, settings.max_std)

    def pad_prompts(self, prompt: Ragged | prompts.Padded, device: torch.device) -> prompts.Padded:
        return prompts.pad(prompt, device, multiple=self.prompt_multiple)

    def pad_columns(self, inputs: Columns) -> Columns:
        dense = super().pad_columns(inputs)
        if (cache := inputs.get("prefix_cache")) is not None:
            dense["prefix_cache"] = prompts.pad(cache, inputs["frames"].device, multiple=self.prompt_multiple)
        return dense

    def imitation_columns(self, targets: Tensor) -> Columns:
        steps, dimensions = self.noise_shape
        return {"actions": pad(pad_dimensions(targets, dimensions), (0, 0, 0, steps - self.horizon))}

    def run_frozen_modules(self, inputs: FlowInputs) -> Columns:
        if self.settings.freeze == "vision":
            return {"image_features": self.encode_images(inputs.frames)}
        return self.run_backbone(inputs)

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
        """Return [decisions, count, *noise_shape] normal draws, and a uniform one for each decision."""
        return denoising.draw_noise(keys, count, *self.noise_shape)

    @property
    def denoiser(self) -> denoising.Denoiser:
        return denoising.Denoiser(self.settings.denoise_steps, self.settings.noise_level, self.noise_head)

    def decide(self, inputs: FlowInputs, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        context, prefix_mean = self.context(inputs)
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
        context, prefix_mean = self.context(inputs)
        noise, uniform = self.draw_noise(inputs.key, 1)
        field, time = self.field(inputs.state, context), denoising.training_time(uniform)
        errors, hidden = denoising.matching_errors(field, inputs.actions, noise[:, 0], time)
        tokens = {"logprob": -errors[:, : self.horizon, : self.imitated_dims].mean((1, 2), keepdim=True)}
        tokens |= {"entropy": torch.zeros_like(errors)} if entropy else {}
        return tokens | self._value(hidden[:, None], prefix_mean)

    def _score_chain(self, inputs: FlowInputs, temperature: float, entropy: bool) -> Columns:
        assert inputs.chain is not None and inputs.first is not None
        context, prefix_mean = self.context(inputs)
        state, count = inputs.state, self.denoiser.scored_steps
        if count > 1:
            context, state = tree_map_only(Tensor, lambda part: part.repeat_interleave(count, 0), (context, state))
        tokens, hidden = self.denoiser.score(
            self.field(state, context), inputs.chain, inputs.first, temperature, entropy
        )
        return tokens | self._value(hidden, prefix_mean)

    def _value(self, hidden: Tensor, prefix_mean: Tensor | None) -> Columns:
        """Return the critic's values.

        `hidden` is [decisions, steps, horizon, width], with every step for a sampler, and the scored ones for a
        trainer.
        """
        if self.value_head is None:
            return {}
        read = hidden.mean(2) if prefix_mean is None else prefix_mean[:, None]
        return {"value": self.value_head(read.detach()).mean(1, True)}  # as in RLinf, its errors leave the flow alone


def pad_dimensions(x: Tensor, dimensions: int = FLOW_DIMS) -> Tensor:
    return pad(x.float(), (0, dimensions - x.shape[-1]))
