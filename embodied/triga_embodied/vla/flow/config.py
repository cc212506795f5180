"""The settings that every flow-matching VLA has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from triga.config import Config
from triga.config.algorithm import Family
from triga.config.schema import Count, Positive, one_of
from triga_embodied.steering import STEERING_KEYS, SteerableConfig
from triga_embodied.vla.config import Cameras, Freeze, Normalize, VLAConfig

FLOW_DIMS = 32
"""π0 and SmolVLA pad the state and the actions to this many dimensions."""


@dataclass
class FlowConfig(SteerableConfig, VLAConfig):
    """The settings that every flow-matching VLA has."""

    freeze: Freeze = "backbone"
    cameras: Cameras = 2
    normalize: Normalize = "std"
    tokenizer: str | None = None
    """The prompt's tokenizer, as a file, a folder or a hub name. Unset, it is the checkpoint's own or the one
    that it names. For π0 and π0.5 the last resort is PaliGemma's, as openpi finds it."""
    horizon: Count = 50
    """The number of actions that one pass predicts, of which the first `env.chunk` run."""
    denoise_steps: Count = 10
    """The number of denoising steps that turn noise into a chunk of actions. Left at its default, it is
    the checkpoint's own number, if LeRobot's or GR00T's files give one."""
    noise: Annotated[str, one_of("flow_sde", "flow_noise")] = "flow_sde"
    """How RL explores: `flow_sde` adds noise of a fixed level in one denoising step, and `flow_noise` adds learned
    noise in every step. `rollout.temperature` scales either."""
    noise_level: Positive = 0.5
    """The level of the noise that `policy.noise=flow_sde` adds."""
    min_std: Positive = 0.08
    """The least standard deviation of the noise that `policy.noise=flow_noise` learns, unless the checkpoint has its
    own bounds."""
    max_std: Positive = 0.16
    """The greatest standard deviation of the noise that `policy.noise=flow_noise` learns, unless the checkpoint has its
    own bounds."""

    own_builder = VLAConfig.builder
    trained_by: ClassVar[tuple[Family, ...]] = (*VLAConfig.trained_by, "recap", "dsrl")
    sampling_keys = ("denoise_steps", "noise", "noise_level")
    exported_keys: ClassVar[tuple[str, ...]] = (*VLAConfig.exported_keys, "horizon")
    pads_actions: ClassVar[bool] = True
    max_prompt_tokens: ClassVar[int] = 48
    """The most tokens in a prompt, unless the checkpoint has a limit of its own."""

    @property
    def scored_steps(self) -> int:
        """The number of denoising steps that are scored for each decision."""
        return self.denoise_steps if self.noise == "flow_noise" else 1

    @property
    def uses_state(self) -> bool:
        return True

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return (*super().inherited_keys, *STEERING_KEYS)

    def frozen(self) -> FlowConfig:
        return replace(self, lora_rank=0, noise="flow_sde")

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        yield from self.validate_steering(config)
        if self.min_std > self.max_std:
            yield f"policy.min_std={self.min_std} is more than policy.max_std={self.max_std}."

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().unused_keys(config)
        yield from self.unused_steering_keys(config)
        if self.steers(config):
            unused = ("lora_rank", "freeze", "noise", "noise_level", "min_std", "max_std")
            yield from ((f"policy.{key}", "algorithm=dsrl") for key in unused)
            return
        learned = ("policy.min_std", "policy.max_std", "algorithm.entropy_coef")
        for key in learned if self.noise == "flow_sde" else ("policy.noise_level",):
            yield key, f"policy.noise={self.noise}"

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"policy.tokenizer": self.tokenizer}
