"""From a batch to a loss, for the on-policy algorithms.

`loss_inputs` reduces the batch to a table with a row for each token. `normalize_weights` divides by a mini-batch's
totals. After that the loss is a plain sum over tokens, so any split into micro-batches and ranks gives one gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from triga.algorithms import advantages, losses
from triga.batch import Batch
from triga.config import user_functions
from triga.config.algorithm import OnPolicyConfig
from triga.ragged import segment_ids, segment_sum
from triga.table import Table
from triga.training.loader import Scores
from triga_envs import End, UserError


@dataclass(frozen=True)
class PolicyGradientInputs(Table):
    """The targets and weights of a policy gradient's loss.

    Every column is [tokens]. A unit is what `algorithm.ratio` names: a token, an action or a decision.
    """

    advantages: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor
    """What ratios are formed against: the sampler's log-probs, or the trainer's own before the step's updates."""
    starts_unit: Tensor
    """Whether the token is the first of its unit."""
    kl_penalties: Tensor | None
    """What `algorithm.kl_in=reward` has taken out of the rewards, before its coefficient. It is only logged."""


@dataclass(frozen=True)
class CriticInputs(Table):
    """The targets and weights of the critic's loss.

    Every column is [tokens], and repeats over the tokens of a unit of `algorithm.credit`.
    """

    returns: Tensor
    old_values: Tensor
    weights: Tensor
    """Each token's weight in the value loss, which is zero but for the first token of each unit."""


@dataclass(frozen=True)
class LossInputs(Table):
    """All that the loss needs beside the `Scores`. Every column is [tokens]."""

    policy_weights: Tensor
    """Each token's weight in the policy's loss."""
    token_weights: Tensor
    """Each token's weight in the KL and entropy terms."""
    reference_logprobs: Tensor | None
    """The reference policy's log-probs. They are None without a KL penalty."""
    policy_gradient: PolicyGradientInputs | None = None
    """What the surrogate loss needs. It is None for imitation."""
    critic: CriticInputs | None = None
    """What the value loss needs. It is None without a critic."""


def imitation_inputs(config: OnPolicyConfig, batch: Batch, reference_logprobs: Tensor | None) -> LossInputs:
    weights = _weights(config, batch, "token")
    return LossInputs(weights, weights, reference_logprobs)


def loss_inputs(
    config: OnPolicyConfig, batch: Batch, old_logprobs: Tensor | None, reference_logprobs: Tensor | None
) -> LossInputs:
    """Compute the advantages and the weights. Without `old_logprobs`, ratios are formed against the sampler's."""
    assert batch.tokens is not None
    sampler_logprobs = batch.tokens.logprob
    old_logprobs = sampler_logprobs if old_logprobs is None else old_logprobs
    last_tokens = batch.offsets("action")[1:] - 1
    rewards = torch.zeros_like(sampler_logprobs).index_put((last_tokens,), batch.actions.reward)
    kl_penalties = None
    if reference_logprobs is not None and config.kl_in == "reward":
        kl_penalties = losses.kl(old_logprobs, reference_logprobs, config.kl_estimator)
        rewards = rewards - config.kl_coef * kl_penalties

    if config.advantage == "teacher":
        advantage, critic = _teacher_advantages(config, batch, old_logprobs), None
    else:
        advantage, critic = _advantages(config, batch, rewards)
    starts_unit = _starts_unit(batch, config.ratio)
    drift = old_logprobs - sampler_logprobs
    if config.importance_cap is not None:
        if config.importance_by_episode:
            log_weights = segment_sum(drift, batch.offsets("episode"))[segment_ids(batch.offsets("episode"))]
        else:
            log_weights = _unit_log_ratios(config, drift, starts_unit)
        advantage = advantage * losses.ratio(log_weights).clamp(max=config.importance_cap)
    policy_gradient = PolicyGradientInputs(advantage, sampler_logprobs, old_logprobs, starts_unit, kl_penalties)
    policy_weights, token_weights = _weights(config, batch, config.ratio), _weights(config, batch, "token")
    for level, is_left_out in _left_out(config, batch, drift):
        counts = ~is_left_out[segment_ids(batch.offsets(level))]
        policy_weights, token_weights = policy_weights * counts, token_weights * counts
    return LossInputs(policy_weights, token_weights, reference_logprobs, policy_gradient, critic)


def _left_out(config: OnPolicyConfig, batch: Batch, drift: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield each mask of what the policy is not to be trained on, with the level of the batch that it is over."""
    if batch.decisions.excluded is not None:
        yield "decision", batch.decisions.excluded
    if config.mask_cut_off and "cut_off" in batch.episodes.measures:
        yield "episode", batch.episodes.measures["cut_off"].bool()
    if config.keep_ratios:
        yield "episode", rejected(config, batch, drift)


def rejected(config: OnPolicyConfig, batch: Batch, drift: Tensor) -> Tensor:
    """Return [episodes], true outside `algorithm.keep_ratios`. `drift` has each token's log-ratio."""
    assert config.keep_ratios
    (low, high), offsets = config.keep_ratios, batch.offsets("episode")
    ratios = (segment_sum(drift, offsets) / (offsets.diff() if config.keep_ratios_per_token else 1)).exp()
    return (ratios < low) | (ratios > high)


def _teacher_advantages(config: OnPolicyConfig, batch: Batch, old_logprobs: Tensor) -> Tensor:
    """Return each token's negated k1 estimate of KL(policy, teacher). The policy gradient then lowers that KL."""
    assert batch.tokens is not None and batch.tokens.teacher_logprob is not None
    advantage = batch.tokens.teacher_logprob - old_logprobs
    return advantages.whiten(advantage) if config.normalize else advantage


def _advantages(config: OnPolicyConfig, batch: Batch, token_rewards: Tensor) -> tuple[Tensor, CriticInputs | None]:
    """Estimate an advantage for each unit of credit, and give it to all of that unit's tokens."""
    level = "episode" if config.grouped else config.credit
    unit_offsets = batch.offsets(level)
    episode_offsets = batch.offsets("episode", level)
    rewards = segment_sum(token_rewards, unit_offsets)
    unit_of_token = segment_ids(unit_offsets)
    critic = None
    if config.advantage == "group":
        advantage = advantages.group_advantages(rewards, batch.episodes.group, scale=config.group_std)
    elif config.advantage == "leave_one_out":
        advantage = advantages.leave_one_out(rewards, batch.episodes.group)
    elif config.advantage == "return":
        advantage = advantages.discounted_sums(rewards, config.gamma, episode_offsets)
    else:
        assert batch.tokens is not None and batch.tokens.value is not None
        values = batch.tokens.value[unit_offsets[:-1]]
        bootstrap = final_values(config, batch)
        advantage = advantages.gae(rewards, values, bootstrap, episode_offsets, config.gamma, config.gae_lambda)
        weights = _unit_weights(config, batch, level)[unit_of_token] * _starts_unit(batch, level)
        critic = CriticInputs((advantage + values)[unit_of_token], values[unit_of_token], weights)
    if config.grouped:
        advantage = advantage.where(
            advantages.in_group_between(rewards, batch.episodes.group, *config.group_returns), 0
        )
    if lacks_reward(config, batch):  # All else is the critic's error, which whitening would blow up.
        advantage = torch.zeros_like(advantage)
    elif config.normalize:
        advantage = advantages.whiten(advantage)
    return advantage[unit_of_token], critic


def lacks_reward(config: OnPolicyConfig, batch: Batch) -> bool:
    """Return whether the algorithm learns from rewards, and this batch has none."""
    return config.family == "policy gradient" and not batch.actions.reward.any()


def final_values(config: OnPolicyConfig, batch: Batch) -> Tensor:
    """Return what the state after each episode's last action is worth, by `algorithm.at_time_limit`."""
    episodes = batch.episodes
    if config.at_time_limit == "zero" or (config.at_time_limit == "auto" and _success_alone_pays(batch)):
        return episodes.bootstrap.masked_fill(episodes.end == End.TRUNCATED, 0)
    return episodes.bootstrap


def _success_alone_pays(batch: Batch) -> bool:
    """Return whether every reward is a gain that ended its episode. A time-out is then a failure, like any other."""
    rewards = batch.actions.reward
    last_actions = batch.offsets("episode", "action")[1:] - 1
    final_rewards = rewards[last_actions[batch.episodes.end == End.TERMINATED]]
    return bool(rewards.count_nonzero() == (final_rewards > 0).sum())


def _starts_unit(batch: Batch, level: str) -> Tensor:
    offsets = batch.offsets(level)
    return torch.zeros_like(segment_ids(offsets), dtype=torch.bool).index_fill(0, offsets[:-1], True)


def _weights(config: OnPolicyConfig, batch: Batch, level: str) -> Tensor:
    """Return [tokens] weights that sum to 1 over each unit, or for `episode_mean` over each episode.

    An episode has two units, of 2 tokens and of 1. They weigh 1/2, 1/2, 1, or for `episode_mean` 1/4, 1/4, 1/2.
    """
    unit_offsets = batch.offsets(level)
    return (_unit_weights(config, batch, level) / unit_offsets.diff())[segment_ids(unit_offsets)]


def _unit_weights(config: OnPolicyConfig, batch: Batch, level: str) -> Tensor:
    """Return a weight of 1 for each unit, or for `episode_mean` weights that sum to 1 over each episode."""
    episode_offsets = batch.offsets("episode", level)
    units = episode_offsets.diff().to(batch.actions.reward.dtype)[segment_ids(episode_offsets)]
    return 1 / units if config.aggregation == "episode_mean" else torch.ones_like(units)


def _unit_log_ratios(config: OnPolicyConfig, log_ratios: Tensor, starts_unit: Tensor) -> Tensor:
    """Give each token the log-ratio of its whole unit.

    With starts_unit [1, 0, 1], the log-ratios [a, b, c] become [a + b, a + b, c]. `ratio_per_token` takes their means.
    """
    if config.ratio == "token":
        return log_ratios
    unit_of_token = starts_unit.cumsum(0) - 1
    zeros = torch.zeros_like(log_ratios)
    sums = zeros.index_add(0, unit_of_token, log_ratios)[unit_of_token]
    if not config.ratio_per_token:
        return sums
    return sums / zeros.index_add(0, unit_of_token, torch.ones_like(zeros))[unit_of_token]


def normalize_weights(config: OnPolicyConfig, inputs: LossInputs, max_tokens: int) -> LossInputs:
    """Make a mini-batch's weights sum to 1. `max_tokens` is the most that its decisions could have had."""

    def normalized(weights: Tensor) -> Tensor:
        return weights / (max_tokens if config.aggregation == "constant" else weights.sum() or 1)

    critic = inputs.critic
    if critic is not None:
        critic = replace(critic, weights=critic.weights / critic.weights.sum())
    policy_weights, token_weights = normalized(inputs.policy_weights), normalized(inputs.token_weights)
    return replace(inputs, policy_weights=policy_weights, token_weights=token_weights, critic=critic)


def has_gradient(config: OnPolicyConfig, inputs: LossInputs) -> Tensor:
    """Return [tokens], false where the gradient is exactly zero whatever the policy, as in a flat group."""
    if _trains_every_token(config):
        return torch.ones_like(inputs.policy_weights, dtype=torch.bool)
    assert inputs.policy_gradient is not None
    return inputs.policy_gradient.advantages != 0


def in_flat_groups(config: OnPolicyConfig, batch: Batch) -> Tensor | None:
    """Return [decisions], true where the rewards alone show that there is no gradient, if they can show that."""
    if _trains_every_token(config) or not config.grouped or config.normalize or config.kl_coef:
        return None
    returns = segment_sum(batch.actions.reward, batch.offsets("episode", "action"))
    return advantages.in_flat_group(returns, batch.episodes.group).repeat_interleave(batch.episodes.num_decisions)


def _trains_every_token(config: OnPolicyConfig) -> bool:
    return config.imitates or config.critic or has_terms_beside_advantages(config)


def has_terms_beside_advantages(config: OnPolicyConfig) -> bool:
    """Return whether the policy can have a gradient where its advantages are zero."""
    return bool(config.loss or config.entropy_coef or (config.kl_coef and config.kl_in == "loss"))


@cache
def own_loss(setting: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    function = user_functions.load("algorithm.loss", setting)

    def checked(ratio: Tensor, advantage: Tensor, logprob: Tensor) -> Tensor:
        try:
            result = function(ratio=ratio, advantage=advantage, logprob=logprob)
        except TypeError as error:
            raise UserError(f"algorithm.loss={setting} is called with ratio, advantage and logprob: {error}") from None
        if not isinstance(result, Tensor) or result.shape != logprob.shape or not result.requires_grad:
            gave = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UserError(
                f"algorithm.loss={setting} must give a tensor with a gradient, and an entry for each token. "
                f"For {len(logprob)} tokens it gave {gave}."
            )
        return result

    return checked


@dataclass(frozen=True)
class Loss:
    """The loss of some whole decisions of a mini-batch. Every field adds up across micro-batches."""

    total: Tensor
    terms: dict[str, Tensor]
    """The detached parts of the total, before their coefficients, by the names of their metrics."""
    clipped_tokens: Tensor | None
    """How many tokens lost their gradient to a clip. It is None if the loss has no clip."""
    kl_to_old: Tensor | None = None
    """The sum, over the tokens, of the k3 estimate of how far their units have moved. It is None for imitation."""


def loss(config: OnPolicyConfig, scores: Scores, inputs: LossInputs, *, ratio_is_one: bool = False) -> Loss:
    """Compute a micro-batch's loss from the policy's scores.

    With `ratio_is_one`, these very scores are the old log-probs. That suits a step's only update.
    """
    clipped = kl_to_old = None
    if inputs.policy_gradient is None:
        per_token = -scores.logprob
    else:
        old_logprobs = scores.logprob.detach() if ratio_is_one else inputs.policy_gradient.old_logprobs
        log_ratios = scores.logprob - old_logprobs
        ratios = losses.ratio(_unit_log_ratios(config, log_ratios, inputs.policy_gradient.starts_unit))
        per_token, clipped = _surrogate(config, inputs.policy_gradient, log_ratios, ratios, scores.logprob)
        kl_to_old = (ratios.detach() - 1 - ratios.detach().log()).sum()
    terms = {"loss/policy": (inputs.policy_weights * per_token).sum()}
    total = terms["loss/policy"]
    if inputs.critic is not None:
        assert scores.value is not None
        old_values, returns = inputs.critic.old_values, inputs.critic.returns
        errors = losses.value_loss(scores.value, old_values, returns, config.value_clip, config.huber_delta)
        terms["loss/value"] = (inputs.critic.weights * errors).sum()
        total = total + config.value_coef * terms["loss/value"]
    if config.kl_coef and config.kl_in == "loss":
        assert inputs.reference_logprobs is not None
        divergences = losses.kl(scores.logprob, inputs.reference_logprobs, config.kl_estimator)
        terms["loss/kl"] = (inputs.token_weights * divergences).sum()
        total = total + config.kl_coef * terms["loss/kl"]
    if config.entropy_coef:
        assert scores.entropy is not None
        terms["loss/entropy"] = -(inputs.token_weights * scores.entropy).sum()
        total = total + config.entropy_coef * terms["loss/entropy"]
    clipped_tokens = None if clipped is None else clipped.sum()
    return Loss(total, {name: term.detach() for name, term in terms.items()}, clipped_tokens, kl_to_old)


def _surrogate(
    config: OnPolicyConfig, inputs: PolicyGradientInputs, log_ratios: Tensor, ratios: Tensor, logprobs: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return each token's policy-gradient loss, and whether a clip removed its gradient, or in CISPO capped it.

    `log_ratios` are the tokens' own, and `ratios` are those of their units.
    """
    advantage, low, high = inputs.advantages, config.clip_low, config.clip_high
    if config.loss:
        return own_loss(config.loss)(ratios, advantage, logprobs), None
    match config.surrogate:
        case "cispo":
            return losses.cispo(ratios, advantage, low, high)
        case "sapo":
            return losses.sapo(ratios, advantage, config.sapo_tau_positive, config.sapo_tau_negative), None
        case "gmpo":
            held = losses.clip_log_ratios(log_ratios, advantage, low, high)
            return -advantage * losses.ratio(_unit_log_ratios(config, held, inputs.starts_unit)), held != log_ratios
    return losses.clipped_surrogate(ratios, advantage, low, high, config.dual_clip)
