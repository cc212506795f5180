"""From a batch to a loss, for every algorithm and every trainer.

`targets` reduces the batch to a table with a row for each token. `weigh` divides by a mini-batch's totals. After
that the loss is a plain sum over tokens, so any split into micro-batches and ranks gives the same gradient.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from triga import UserError, functions
from triga.algorithms import advantages, losses
from triga.algorithms.config import AlgorithmConfig
from triga.batch import Batch
from triga.ragged import Columns, owners, segment_sum


def targets(config: AlgorithmConfig, batch: Batch, old: Tensor | None, reference: Tensor | None) -> Columns:
    """old: the trainer's log-probs before any update; None takes the sampler's. reference: the reference's."""
    level = "token" if config.imitates else config.ratio
    table: Columns = {"share": _shares(config, batch, level), "token_share": _shares(config, batch, "token")}
    if reference is not None:
        table["reference"] = reference
    if config.imitates:
        return table

    sampled = batch.tokens["logprob"]
    table |= {"sampled": sampled, "old": sampled if old is None else old, "opens_unit": _firsts(batch, level)}
    rewards = torch.zeros_like(sampled).index_put((batch.offsets("action")[1:] - 1,), batch.actions["reward"])
    if reference is not None and config.kl_in == "reward":
        table["penalty"] = losses.kl(table["old"], reference, config.kl_estimator)
        rewards = rewards - config.kl_coef * table["penalty"]
    table |= _credit(config, batch, rewards)
    if config.importance_cap is not None:
        drift = _over_unit(config, table["old"] - sampled, table["opens_unit"])
        table["advantage"] = table["advantage"] * losses.ratio(drift).clamp(max=config.importance_cap)
    return table


def _credit(config: AlgorithmConfig, batch: Batch, token_rewards: Tensor) -> Columns:
    level = "episode" if config.grouped else config.credit
    units, episodes = batch.offsets(level), batch.offsets("episode", level)
    rewards, unit = segment_sum(token_rewards, units), owners(units)
    table = {}
    if config.advantage == "group":
        advantage = advantages.group_advantages(rewards, batch.episodes["group"], scale=config.group_std)
    elif config.advantage == "leave_one_out":
        advantage = advantages.leave_one_out(rewards, batch.episodes["group"])
    elif config.advantage == "return":
        advantage = advantages.discounted_sums(rewards, config.gamma, episodes)
    else:
        values, bootstrap = batch.tokens["value"][units[:-1]], batch.episodes["bootstrap"]
        advantage = advantages.gae(rewards, values, bootstrap, episodes, config.gamma, config.gae_lambda)
        table = {"return": (advantage + values)[unit], "value": values[unit], "value_share": _firsts(batch, level)}
    return table | {"advantage": (advantages.whiten(advantage) if config.normalize else advantage)[unit]}


def _firsts(batch: Batch, level: str) -> Tensor:
    """[tokens]: whether each is the first of its unit."""
    offsets = batch.offsets(level)
    return torch.zeros_like(owners(offsets), dtype=torch.bool).index_fill(0, offsets[:-1], True)


def _shares(config: AlgorithmConfig, batch: Batch, level: str) -> Tensor:
    """[tokens]: weights that sum to 1 over each unit, or over each episode for `episode_mean`."""
    units = batch.offsets(level)
    shares = 1 / units.diff().to(batch.actions["reward"].dtype)
    if config.aggregation == "episode_mean":
        episodes = batch.offsets("episode", level)
        shares = shares / episodes.diff()[owners(episodes)]
    return shares[owners(units)]


def _over_unit(config: AlgorithmConfig, log_ratios: Tensor, opens_unit: Tensor) -> Tensor:
    """[tokens]: the log-ratio of each token's unit."""
    if config.ratio == "token":
        return log_ratios
    unit = opens_unit.cumsum(0) - 1
    zeros = torch.zeros_like(log_ratios)
    sums = zeros.index_add(0, unit, log_ratios)[unit]
    return sums / zeros.index_add(0, unit, torch.ones_like(zeros))[unit] if config.ratio_per_token else sums


def weigh(config: AlgorithmConfig, table: Columns, capacity: int) -> Columns:
    """Normalise a mini-batch's shares. capacity: the most tokens that its decisions could have had."""
    weighed = dict(table)
    for name in ("share", "token_share"):
        weighed[name] = table[name] / (capacity if config.aggregation == "constant" else table[name].sum())
    if config.critic:
        weighed["value_share"] = table["value_share"].to(table["share"].dtype) / table["value_share"].sum()
    return weighed


def teaches(config: AlgorithmConfig, table: Columns) -> Tensor:
    """[tokens]: false where the gradient is exactly zero, whatever the policy."""
    penalised = config.entropy_coef or (config.kl_coef and config.kl_in == "loss")
    if config.imitates or config.critic or config.loss or penalised:
        return torch.ones_like(table["share"], dtype=torch.bool)
    return table["advantage"] != 0


@cache
def own_loss(setting: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    function = functions.load("algorithm.loss", setting)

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


def loss(config: AlgorithmConfig, scores: Columns, table: Columns) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of some whole decisions of a weighed mini-batch, and its terms. Both add up across micro-batches.

    scores: the policy's [tokens] columns. `clipped` is a count of tokens. A table without `old` gives ratios of 1.
    """
    logprob = scores["logprob"]
    terms = {}
    if config.imitates:
        surrogate = -logprob
    else:
        ratios = losses.ratio(_over_unit(config, logprob - table.get("old", logprob.detach()), table["opens_unit"]))
        if config.loss:
            surrogate = own_loss(config.loss)(ratios, table["advantage"], logprob)
        else:
            surrogate, clipped = losses.clipped_surrogate(
                ratios, table["advantage"], config.clip_low, config.clip_high, config.dual_clip
            )
            terms["clipped"] = clipped.sum()
    total = terms["loss/policy"] = (table["share"] * surrogate).sum()
    if config.critic:
        errors = losses.value_loss(
            scores["value"], table["value"], table["return"], config.value_clip, config.huber_delta
        )
        terms["loss/value"] = (table["value_share"] * errors).sum()
        total = total + config.value_coef * terms["loss/value"]
    if config.kl_coef and config.kl_in == "loss":
        terms["loss/kl"] = (table["token_share"] * losses.kl(logprob, table["reference"], config.kl_estimator)).sum()
        total = total + config.kl_coef * terms["loss/kl"]
    if config.entropy_coef:
        terms["loss/entropy"] = -(table["token_share"] * scores["entropy"]).sum()
        total = total + config.entropy_coef * terms["loss/entropy"]
    return total, {name: term.detach() for name, term in terms.items()}
