"""The settings of the algorithms that train on each batch once: policy gradients, imitation and distillation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from triga.config import user_functions
from triga.config.algorithm.base import AlgorithmConfig, Collecting, Family
from triga.config.schema import Fraction, Natural, NonNegative, Positive, above, one_of

_FINE_TO_COARSE = ("token", "action", "decision")
Level = Annotated[str, one_of(*_FINE_TO_COARSE)]


@dataclass
class OnPolicyConfig(AlgorithmConfig):
    """The settings of the policy gradients, of fine-tuning and of distillation, which are all presets of it."""

    advantage: Annotated[str, one_of("gae", "return", "group", "leave_one_out", "teacher", "imitate")] = "gae"
    """How advantages are estimated. `gae` adds a critic, `return` takes discounted returns, and `group` and
    `leave_one_out` compare a group's episodes. `teacher` takes each token's log-prob under `teacher.path`, less its
    own. `imitate` has no advantage, and maximises the likelihood of demonstrations."""
    credit: Level = "action"
    """The unit that gets one advantage and is discounted once, when `algorithm.advantage` is `gae` or `return`."""
    gamma: Fraction = 0.99
    """The discount for each unit of `algorithm.credit`."""
    gae_lambda: Fraction = 0.95
    """GAE's λ. A lower value relies more on the critic, which gives less variance and more bias."""
    at_time_limit: Annotated[str, one_of("auto", "bootstrap", "zero")] = "auto"
    """What the state at an episode's time limit is worth: the critic's value for `bootstrap`, or `zero`. `auto` is zero
    in a batch where success alone pays and ends the episode. A cut by `rollout.horizon` always bootstraps."""
    group_std: bool = True
    """Whether a `group` advantage is divided by the standard deviation of its group's returns."""
    min_group_return: float | None = None
    """A group whose mean return is below this gets no advantages, as under RLinf's filter. Unset, none is too low."""
    max_group_return: float | None = None
    """A group whose mean return is above this gets no advantages. Unset, none is too high."""
    normalize: bool = False
    """Whether advantages are whitened to mean 0 and variance 1 over the batch."""
    resample_rounds: Natural = 0
    """The most further rounds of collection that replace groups whose returns are all equal, as in DAPO's dynamic
    sampling. At 0 such groups are kept."""

    ratio: Level = "token"
    """The unit for which one probability ratio is formed and clipped."""
    ratio_per_token: bool = False
    """Whether the ratio of each unit of `algorithm.ratio` is the geometric mean of its tokens' ratios, as in GSPO.
    Otherwise it is their product."""
    surrogate: Annotated[str, one_of("ppo", "cispo", "gmpo", "sapo")] = "ppo"
    """What holds a ratio near 1. Under `ppo` a clipped token loses its gradient, and under `cispo` only the weight of
    that gradient is capped. `gmpo` clips each token's log-ratio, before its unit's ratio is formed. `sapo` has a
    sigmoid in place of a clip."""
    sapo_tau_positive: Positive = 1.0
    """How steep `algorithm.surrogate=sapo`'s sigmoid is where the advantage is positive."""
    sapo_tau_negative: Positive = 1.05
    """How steep `algorithm.surrogate=sapo`'s sigmoid is where the advantage is negative."""
    clip_low: Fraction = 0.2
    """The ratio is clipped below at 1 - `algorithm.clip_low`."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 + `algorithm.clip_high`."""
    dual_clip: Annotated[float | None, above(1)] = None
    """Where the advantage is negative, a ratio above this gives no gradient. Unset, there is no such clip."""
    importance_cap: Annotated[float | None, above(0)] = None
    """The cap on truncated importance sampling. If it is set, ratios are formed against the trainer's own log-probs,
    and weighted by how those differ from the sampler's."""
    importance_by_episode: bool = False
    """Whether the weight of `algorithm.importance_cap` is the product over a whole episode, and not one unit's."""
    keep_ratios: list[float] | None = None
    """An episode is left out of the loss unless the ratio of the trainer's probabilities to the sampler's lies between
    these two numbers. Ratios are then formed against the trainer's own log-probs. Unset, none is rejected."""
    keep_ratios_per_token: bool = True
    """Whether `algorithm.keep_ratios` bounds the geometric mean of an episode's token ratios, and not their product."""
    mask_cut_off: bool = False
    """Whether an episode that ran out of tokens is left out of the loss, as in DAPO. Its reward still counts in its
    group's baseline."""
    target_kl: Annotated[float | None, above(0)] = None
    """A step's updates end after the first whose `approx_kl` is above this. Unset, a step makes all its updates."""
    aggregation: Annotated[str, one_of("mean", "episode_mean", "constant")] = "mean"
    """How the loss is averaged: `mean` is over all units of `algorithm.ratio`, `episode_mean` is within each episode
    first, for the critic's loss too, and `constant` divides by the most tokens that there could be."""

    loss: str | None = None
    """A function of your own, as `FILE.py:NAME`, that replaces the clipped surrogate loss. See examples/own_loss.py."""

    kl_coef: NonNegative = 0.0
    """The weight of the KL penalty for leaving the reference policy. At 0 no reference is kept."""
    kl_in: Annotated[str, one_of("loss", "reward")] = "loss"
    """Whether the KL penalty is a term of the loss, or is taken out of each token's reward."""
    kl_estimator: Annotated[str, one_of("k1", "k2", "k3")] = "k3"
    """Which of Schulman's three estimators gives the KL penalty."""
    entropy_coef: NonNegative = 0.0
    """The weight of the bonus for each token's entropy."""
    value_coef: NonNegative = 1.0
    """The weight of the critic's loss."""
    value_clip: Annotated[float | None, above(0)] = 0.2
    """The critic gains nothing by moving a value further than this from the one that it gave while sampling. Unset,
    values are not clipped."""
    huber_delta: Positive = 10.0
    """The critic's loss grows linearly, and not quadratically, with errors beyond this."""

    @property
    def family(self) -> Family:
        families: dict[str, Family] = {"imitate": "imitation", "teacher": "distillation"}
        return families.get(self.advantage, "policy gradient")

    @property
    def implementation(self) -> str:
        if self.imitates:
            return "triga.algorithms.on_policy:Imitation"
        return "triga.algorithms.on_policy:PolicyGradient"

    def collecting(self, has_teacher: bool) -> Collecting:
        return Collecting(
            expert_acts=self.imitates,
            teacher_scores=self.advantage == "teacher",
            compares_groups=self.grouped,
            resample_rounds=self.resample_rounds if self.grouped else 0,
        )

    @property
    def critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def grouped(self) -> bool:
        return self.advantage in ("group", "leave_one_out")

    @property
    def group_returns(self) -> tuple[float, float]:
        """The least and the greatest mean return of a group that gets advantages."""
        low, high = self.min_group_return, self.max_group_return
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def corrects_for_sampler(self) -> bool:
        """Whether it compares the sampler's log-probs with the trainer's own."""
        return self.importance_cap is not None or self.keep_ratios is not None

    @property
    def keeps_reference(self) -> bool:
        return self.kl_coef > 0

    def paths(self) -> dict[str, str | None]:
        return super().paths() | ({"algorithm.loss": self.loss.rpartition(":")[0]} if self.loss else {})

    def validate(self) -> Iterator[str]:
        yield from super().validate()
        if self.advantage == "teacher" and self.ratio != "token":
            yield f"algorithm={self.name} gives each token an advantage of its own. Set algorithm.ratio=token."
        if self.advantage in ("gae", "return") and _FINE_TO_COARSE.index(self.credit) < _FINE_TO_COARSE.index(
            self.ratio
        ):
            yield (
                f"algorithm.ratio={self.ratio} needs one advantage for each {self.ratio}, but algorithm.credit="
                f"{self.credit} gives several. Set algorithm.credit={self.ratio}."
            )
        if self.group_returns[0] > self.group_returns[1]:
            yield "algorithm.min_group_return is more than algorithm.max_group_return, so no group would be left."
        if (bounds := self.keep_ratios) is not None and not (len(bounds) == 2 and 0 <= bounds[0] < 1 < bounds[1]):
            yield f"algorithm.keep_ratios={bounds} must be one number below 1 and one above it, such as [0.99, 1.01]."
        if self.loss and self.imitates:
            yield f"algorithm.loss needs ratios and advantages, which algorithm={self.name} lacks."
        elif self.loss:
            yield from user_functions.validate("algorithm.loss", self.loss)
        if self.advantage in ("imitate", "teacher") and self.kl_coef and self.kl_in == "reward":
            yield f"algorithm={self.name} uses no reward to put a KL penalty in. Set algorithm.kl_in=loss."

    def unused_keys(self) -> Iterator[str]:
        if not self.critic:
            yield from ("gae_lambda", "at_time_limit", "value_coef", "value_clip", "huber_delta")
        if self.advantage not in ("gae", "return"):
            yield from ("credit", "gamma")
        if self.advantage != "group":
            yield "group_std"
        if not self.grouped:
            yield from ("resample_rounds", "min_group_return", "max_group_return")
        if not self.kl_coef:
            yield from ("kl_in", "kl_estimator")
        if self.importance_cap is None:
            yield "importance_by_episode"
        if self.keep_ratios is None:
            yield "keep_ratios_per_token"
        if self.imitates:
            yield from ("keep_ratios", "mask_cut_off")
            yield from ("normalize", "ratio", "clip_low", "clip_high", "dual_clip", "importance_cap", "target_kl")
        elif self.loss or self.surrogate == "sapo":
            yield from ("clip_low", "clip_high", "dual_clip")
        elif self.surrogate != "ppo":
            yield "dual_clip"
        if self.imitates or self.loss or self.surrogate != "sapo":
            yield from ("sapo_tau_positive", "sapo_tau_negative")
        if self.imitates or self.loss:
            yield "surrogate"
        if self.imitates or self.ratio == "token":
            yield "ratio_per_token"
