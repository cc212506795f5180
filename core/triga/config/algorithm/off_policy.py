"""The settings of the algorithms that learn from a replay buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from triga.config.algorithm.base import AlgorithmConfig, Collecting, Family
from triga.config.schema import Count, Fraction, Natural, NonNegative, Positive, one_of, within

REPLAY_MINIBATCH = 256
"""The decisions in an update, if `optim.minibatch_decisions` is unset."""


@dataclass
class OffPolicyConfig(AlgorithmConfig):
    """The settings that all algorithms with a replay buffer share."""

    updates_per_decision: Positive = 1.0
    """The update-to-data ratio: how many updates are made for each new decision. Each takes
    `optim.minibatch_decisions` from the replay buffer, or 256 if that is unset."""

    @property
    def replays(self) -> bool:
        return True


@dataclass
class DAggerConfig(OffPolicyConfig):
    """The settings of `algorithm=dagger`."""

    expert_share: Fraction = 0.5
    """DAgger's β: the share of the training decisions in which the expert or the teacher acts, and not the policy. It
    keeps episodes on course, so that the later parts of a task get labels too."""
    expert_decay: Fraction = 1.0
    """The factor by which `algorithm.expert_share` shrinks with each step."""
    min_expert_share: Fraction = 0.0
    """The share below which `algorithm.expert_decay` does not take it."""

    @property
    def family(self) -> Family:
        return "dagger"

    @property
    def implementation(self) -> str:
        return "triga.algorithms.dagger:DAgger"

    def collecting(self, has_teacher: bool) -> Collecting:
        labels: Literal["teacher", "expert"] = "teacher" if has_teacher else "expert"
        return Collecting(labels=labels, expert_share=self._share_after, corrections="labels")

    def _share_after(self, steps: int) -> float:
        return max(self.expert_share * self.expert_decay**steps, min(self.expert_share, self.min_expert_share))


@dataclass
class SACConfig(OffPolicyConfig):
    """The settings of `algorithm=sac`, `rlpd` and `dsrl`."""

    gamma: Fraction = 0.99
    """The discount for each environment step, also inside a chunk."""
    tau: Fraction = 0.005
    """How far the target networks move towards the critics at each update."""
    critics: Count = 2
    """The number of Q-networks."""
    target_critics: Count = 2
    """A target takes the lowest value of this many target networks, which are drawn anew for each update."""
    actor_value: Annotated[str, one_of("min", "mean")] = "min"
    """Whether the actor maximises the lowest of the critics' values, or their mean."""
    actor_every: Count = 1
    """The number of updates of the critics between two of the actor."""
    critic_width: Count = 256
    """The width of each critic's two hidden layers."""
    critic_layer_norm: bool = False
    """Whether the critics normalise their hidden layers, which bounds their values for actions that they never saw."""
    initial_alpha: Positive = 1.0
    """SAC's temperature, the weight of the entropy, at the start. It is then tuned to meet the target entropy."""
    target_entropy: Annotated[float, within(-10, 0.69)] = -1.0
    """The entropy that alpha is tuned to, for each dimension of a chunk. A uniform policy has 0.69."""
    entropy_in_targets: bool = True
    """Whether the critics learn the value of future entropy too. Where success ends an episode, that rewards the
    policy for putting success off."""
    correction_coef: NonNegative = 10.0
    """Under `env=remote`, the weight in the actor's loss of its squared distance from a person's corrections."""
    shift_pixels: Natural = 4
    """The most pixels by which each sampled frame is shifted at random, as in DrQ."""

    @property
    def family(self) -> Family:
        return "dsrl" if self.name == "dsrl" else "sac"

    @property
    def implementation(self) -> str:
        return "triga.algorithms.sac:SAC"

    def collecting(self, has_teacher: bool) -> Collecting:
        """DSRL's actions are noise, and none is known to lead to what a person did."""
        return Collecting(final_observations=True, corrections="left out" if self.family == "dsrl" else "stored")

    @property
    def shards_policy(self) -> bool:
        return False

    def validate(self) -> Iterator[str]:
        yield from super().validate()
        if self.target_critics > self.critics:
            yield f"algorithm.target_critics={self.target_critics} is more than algorithm.critics={self.critics}."
