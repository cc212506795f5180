"""An algorithm is a setting of these options. The named ones are presets, not code."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from triga import functions
from triga.schema import Fraction, Natural, NonNegative, Positive, above, one_of

_FINE_TO_COARSE = ("token", "action", "decision")
Level = Annotated[str, one_of(*_FINE_TO_COARSE)]


@dataclass
class AlgorithmConfig:
    name: str
    advantage: Annotated[str, one_of("gae", "return", "group", "leave_one_out", "imitate")]
    """The estimator. `gae` adds a critic. `imitate` has none: it maximises the likelihood of demonstrations."""
    credit: Level = "action"
    """For `gae` and `return`: the unit that gets an advantage, and that is discounted once."""
    gamma: Fraction = 0.99
    """The discount for each unit of `credit`."""
    gae_lambda: Fraction = 0.95
    """GAE's trade of bias for variance."""
    group_std: bool = True
    """For `group`: divide by the group's standard deviation."""
    normalize: bool = False
    """Whiten advantages over the batch."""
    resample_rounds: Natural = 0
    """Replace groups of equal returns, in at most this many further rounds of collection. 0 keeps them."""

    ratio: Level = "token"
    """The unit whose probability ratio is clipped."""
    ratio_per_token: bool = False
    """Take the geometric mean of a unit's token ratios, not their product."""
    clip_low: Fraction = 0.2
    """The ratio is clipped at 1 less this."""
    clip_high: NonNegative = 0.2
    """And at 1 more this."""
    dual_clip: Annotated[float | None, above(1)] = None
    """With a negative advantage, ratios beyond this give no gradient."""
    importance_cap: Annotated[float | None, above(0)] = None
    """Form ratios against the trainer's own log-probs, and weight by their ratio to the sampler's, up to this."""
    aggregation: Annotated[str, one_of("mean", "episode_mean", "constant")] = "mean"
    """Average over ratio units; or within each episode first; or divide by the most tokens there could be."""

    loss: str | None = None
    """`FILE.py:NAME` of a function that replaces the clipped surrogate: see examples/own_loss.py."""

    kl_coef: NonNegative = 0.0
    """Of a penalty for leaving the reference. 0 keeps no reference."""
    kl_in: Annotated[str, one_of("loss", "reward")] = "loss"
    """`loss` or `reward`."""
    kl_estimator: Annotated[str, one_of("k1", "k2", "k3")] = "k3"
    """`k1`, `k2` or `k3`."""
    entropy_coef: NonNegative = 0.0
    """Of a bonus for each token's entropy."""
    value_coef: NonNegative = 1.0
    """Of the critic's loss."""
    value_clip: Annotated[float | None, above(0)] = 0.2
    """A value that moves further than this from the sampler's earns nothing more."""
    huber_delta: Positive = 10.0
    """Beyond this, the critic's error counts linearly."""

    @property
    def critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def grouped(self) -> bool:
        return self.advantage in ("group", "leave_one_out")

    @property
    def resamples(self) -> bool:
        return self.grouped and self.resample_rounds > 0

    @property
    def imitates(self) -> bool:
        return self.advantage == "imitate"

    def conflicts(self) -> Iterator[str]:
        if self.advantage in ("gae", "return") and _FINE_TO_COARSE.index(self.credit) < _FINE_TO_COARSE.index(
            self.ratio
        ):
            yield (
                f"algorithm.ratio={self.ratio} needs one advantage for each {self.ratio}, but algorithm.credit="
                f"{self.credit} gives several. Set algorithm.credit={self.ratio}."
            )
        if self.loss and self.imitates:
            yield f"algorithm.loss needs ratios and advantages, which algorithm={self.name} lacks."
        elif self.loss:
            yield from functions.faults("algorithm.loss", self.loss)
        if self.imitates and self.kl_coef and self.kl_in == "reward":
            yield f"algorithm={self.name} uses no reward to put a KL penalty in. Set algorithm.kl_in=loss."

    def idle(self) -> Iterator[str]:
        """The options that have no effect, given the others."""
        if not self.critic:
            yield from ("gae_lambda", "value_coef", "value_clip", "huber_delta")
        if self.advantage not in ("gae", "return"):
            yield from ("credit", "gamma")
        if self.advantage != "group":
            yield "group_std"
        if not self.grouped:
            yield "resample_rounds"
        if not self.kl_coef:
            yield from ("kl_in", "kl_estimator")
        if self.imitates:
            yield from ("normalize", "ratio", "clip_low", "clip_high", "dual_clip", "importance_cap")
        elif self.loss:
            yield from ("clip_low", "clip_high", "dual_clip")
        if self.imitates or self.ratio == "token":
            yield "ratio_per_token"


_GRPO = AlgorithmConfig("grpo", "group", aggregation="episode_mean")
PRESETS = {
    preset.name: preset
    for preset in (
        AlgorithmConfig("ppo", "gae", normalize=True),
        _GRPO,
        replace(_GRPO, name="dr_grpo", group_std=False, aggregation="constant"),
        replace(_GRPO, name="dapo", clip_high=0.28, dual_clip=10.0, aggregation="mean", resample_rounds=8),
        replace(_GRPO, name="gspo", ratio="decision", ratio_per_token=True, clip_low=3e-4, clip_high=4e-4),
        AlgorithmConfig("rloo", "leave_one_out", ratio="decision"),
        AlgorithmConfig(
            "reinforce_pp", "return", credit="token", gamma=1.0, normalize=True, kl_in="reward", kl_estimator="k1"
        ),
        AlgorithmConfig("sft", "imitate"),
    )
}
