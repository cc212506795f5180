"""What a step's returns, values and advantages look like, before its updates."""

from torch import Tensor

from triga.algorithms.objective import LossInputs, final_values, rejected
from triga.batch import Batch
from triga.config.algorithm import OnPolicyConfig
from triga.ragged import segment_sum
from triga_envs import End


def of_targets(config: OnPolicyConfig, batch: Batch, inputs: LossInputs) -> dict[str, float]:
    """Return the metrics of a batch that a policy sampled.

    With a critic they are over the units of `algorithm.credit`, and advantages are taken before any whitening.
    Without one, the returns are the episodes', and the advantages are those of the loss.
    """
    sampled = inputs.policy_gradient
    if sampled is None:
        return {}
    metrics = {} if sampled.kl_penalties is None else {"kl": float(sampled.kl_penalties.mean())}
    metrics["entropy"] = -float(sampled.sampler_logprobs.mean())
    if config.keep_ratios:
        drift = sampled.old_logprobs - sampled.sampler_logprobs
        metrics["rejected"] = float(rejected(config, batch, drift).double().mean())
    if inputs.critic is None:
        returns = segment_sum(batch.actions.reward, batch.offsets("episode", "action"))
        return metrics | _moments("return", returns) | _moments("advantage", sampled.advantages[sampled.starts_unit])
    starts_unit = inputs.critic.weights.bool()
    returns, values = inputs.critic.returns[starts_unit], inputs.critic.old_values[starts_unit]
    metrics |= _moments("return", returns) | _moments("value", values) | _moments("advantage", returns - values)
    if (timed_out := batch.episodes.end == End.TRUNCATED).any():
        metrics["value/at_time_limit"] = float(final_values(config, batch)[timed_out].mean())
    if metrics["return/std"]:
        metrics["explained_variance"] = 1 - (metrics["advantage/std"] / metrics["return/std"]) ** 2
    return metrics


def _moments(name: str, values: Tensor) -> dict[str, float]:
    return {f"{name}/mean": float(values.double().mean()), f"{name}/std": float(values.double().std(correction=0))}
