"""The settings of the algorithms. Each named one is a preset of its family's options."""

from dataclasses import replace

from triga.config.algorithm.base import AlgorithmConfig, Collecting, Family
from triga.config.algorithm.off_policy import DAggerConfig, OffPolicyConfig, SACConfig
from triga.config.algorithm.on_policy import OnPolicyConfig
from triga.config.algorithm.recap import RecapConfig

__all__ = [
    "PRESETS",
    "AlgorithmConfig",
    "Collecting",
    "Family",
    "OffPolicyConfig",
    "OnPolicyConfig",
    "RecapConfig",
    "SACConfig",
]

_GRPO = OnPolicyConfig("grpo", advantage="group", aggregation="episode_mean")
_RLPD = SACConfig(
    "rlpd",
    updates_per_decision=20.0,
    actor_every=20,
    critics=10,
    actor_value="mean",
    critic_layer_norm=True,
    target_entropy=-0.5,
    entropy_in_targets=False,
)
PRESETS: dict[str, AlgorithmConfig] = {
    preset.name: preset
    for preset in (
        OnPolicyConfig("ppo", advantage="gae", normalize=True),
        _GRPO,
        replace(_GRPO, name="dr_grpo", group_std=False, aggregation="constant"),
        replace(_GRPO, name="dapo", clip_high=0.28, dual_clip=10.0, aggregation="mean", resample_rounds=8),
        replace(_GRPO, name="gspo", ratio="decision", ratio_per_token=True, clip_low=3e-4, clip_high=4e-4),
        replace(_GRPO, name="cispo", surrogate="cispo", clip_low=1.0, aggregation="mean"),
        OnPolicyConfig("rloo", advantage="leave_one_out", ratio="decision"),
        OnPolicyConfig(
            "reinforce_pp",
            advantage="return",
            credit="token",
            gamma=1.0,
            normalize=True,
            kl_in="reward",
            kl_estimator="k1",
        ),
        OnPolicyConfig("sft", advantage="imitate"),
        OnPolicyConfig("distill", advantage="teacher"),
        DAggerConfig("dagger", updates_per_decision=0.25),
        RecapConfig("recap"),
        SACConfig("sac"),
        _RLPD,
        replace(_RLPD, name="dsrl", actor_every=1),
    )
}
