"""What a collector has noted of its turns, and how that becomes a batch."""

import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from triga import bad_values
from triga.bad_values import Flaw
from triga.batch import ActionTable, Batch, DecisionTable, EpisodeTable, TokenTable
from triga.policy import Decisions
from triga.ragged import Columns, Ragged, concat, offsets_of, segment_sum, size, take, take_from_all, with_same_columns

_FORGOTTEN = -1
_EPISODE_COLUMNS = ("number", "group", "task", "seed", "end", "bootstrap", "flaw", "length", "success")
_NOT_MEASURES = (*_EPISODE_COLUMNS, "return", "slot", "turn", "key", "late_reward")


@dataclass
class TurnLog:
    """What has been collected so far: a table for each turn, and never an object for each step."""

    decisions: list[Columns] = field(default_factory=list)
    inputs: list[Columns] = field(default_factory=list)
    tokens: list[Columns] = field(default_factory=list)
    """The sampler's outputs, end to end, with those of actions that never ran."""
    episodes: list[Columns] = field(default_factory=list)
    unjudged: Columns = field(default_factory=dict)
    """The episodes that have ended, and await their `LateRewards`."""
    history: list[Columns] = field(default_factory=list)
    """The chunks that have run, from which an episode that is left open can be replayed."""
    count: int = 0
    """The number of decisions so far, without those of episodes that were lost."""
    final_observations: int = 0
    """How many of those only hold a truncated episode's last observation."""

    def forget(self, numbers: Tensor) -> None:
        """Strike out these episodes' decisions, by giving them a number that no episode has."""
        self.count -= sum(int(torch.isin(table["number"], numbers).sum()) for table in self.decisions)
        for table in filter(None, (*self.decisions, *self.history)):
            table["number"] = table["number"].masked_fill(torch.isin(table["number"], numbers), _FORGOTTEN)

    def add(self, outcomes: Columns, decisions: Decisions, *, train: bool) -> None:
        """Note a turn's decisions as they are. `assemble` cuts off what never ran, for all turns at once."""
        table = outcomes | {
            "version": torch.full_like(outcomes["number"], decisions.version),
            "tokens": decisions.lengths,
        }
        if "teacher_logprob" in decisions.tokens:
            divergences = decisions.tokens["logprob"] - decisions.tokens["teacher_logprob"]
            table["teacher_kl"] = segment_sum(divergences, offsets_of(decisions.lengths))
        if train:
            self.inputs.append(decisions.inputs)
            self.tokens.append(decisions.tokens)
            if decisions.tokens and isinstance(decisions.chunks, Tensor):
                table["chunk"] = decisions.chunks
        self.count += len(decisions.lengths)
        self.decisions.append(table)

    def add_final_observations(self, numbers: Tensor, decisions: Decisions) -> None:
        """Note one more decision for each of these episodes, of which no action runs."""
        rewards = self.decisions[-1]["rewards"]
        outcomes = {"rewards": rewards.new_zeros(len(numbers), rewards.shape[1]), "executed": torch.zeros_like(numbers)}
        if "excluded" in self.decisions[-1]:
            outcomes["excluded"] = torch.zeros_like(numbers, dtype=torch.bool)
        self.add({"number": numbers, **outcomes}, decisions, train=True)
        self.final_observations += len(numbers)

    def judge(self, ended: Columns, late: Columns, measures: Columns) -> Columns:
        """Hold episodes that have just ended, and return those that the columns of some `LateRewards` finish."""
        held = concat([self.unjudged, ended])
        if not size(late):
            self.unjudged = held
            return {}
        is_due = torch.isin(held["number"], late["number"])
        self.unjudged, due = take(held, ~is_due), take(held, is_due)
        due, reward = take(due, due["number"].argsort()), late["reward"].float()
        is_sound = due["flaw"] == Flaw.NONE
        flaw = due["flaw"].masked_fill(is_sound & ~reward.isfinite(), Flaw.REWARD)
        flaw = flaw.masked_fill(late["failed"] & (flaw != Flaw.POLICY), Flaw.FAILED)
        reward = reward.nan_to_num(0, 0, 0)
        judged = {"flaw": flaw, "late_reward": reward, "return": due["return"] + reward, "success": late["success"]}
        return due | judged | measures

    def remove(self, numbers: Tensor) -> "TurnLog":
        """Move these training episodes, which have ended, into a log of their own. Forgotten decisions are dropped."""
        removed, turns = TurnLog(), list(zip(self.decisions, self.inputs, self.tokens, strict=True))
        every_number = torch.cat([table["number"] for table in self.decisions])
        leaving = torch.isin(every_number, numbers)
        staying = ~leaving & (every_number != _FORGOTTEN)
        ends = list(itertools.accumulate(table["number"].shape[0] for table in self.decisions))
        self.decisions, self.inputs, self.tokens, self.count = [], [], [], 0
        for log, chosen in ((removed, leaving), (self, staying)):
            flags = chosen.tolist()
            for turn, (start, stop) in zip(turns, itertools.pairwise([0, *ends]), strict=True):
                if count := sum(flags[start:stop]):
                    log._add_rows(*turn, None if count == stop - start else chosen[start:stop])
                    log.count += count

        ended = concat(with_same_columns(self.episodes))
        is_removed = torch.isin(ended["number"], numbers)
        removed.episodes = [_with_known_measures(take(ended, is_removed))]
        self.episodes = [] if is_removed.all() else [_with_known_measures(take(ended, ~is_removed))]
        return removed

    def _add_rows(self, decisions: Columns, inputs: Columns, tokens: Columns, rows: Tensor | None) -> None:
        if rows is not None:
            tokens = take(tokens, rows.repeat_interleave(decisions["tokens"]))
            decisions, inputs = take(decisions, rows), take(inputs, rows)
        self.decisions.append(decisions)
        self.inputs.append(inputs)
        self.tokens.append(tokens)


def _with_known_measures(episodes: Columns) -> Columns:
    """Drop the logged columns, such as `info/NAME`, that are NaN in all of these episodes."""
    return {name: column for name, column in episodes.items() if name in _NOT_MEASURES or not column.isnan().all()}


def assemble(log: TurnLog) -> Batch:
    """Reorder the log from turn by turn to episode by episode."""
    episodes, decisions = concat(with_same_columns(log.episodes)), concat(log.decisions)
    episodes = take(episodes, episodes["number"].argsort())
    sampled = {name: Ragged.of(column, decisions["tokens"]) for name, column in concat(log.tokens).items()}
    order = decisions["number"].argsort(stable=True)
    order = order[len(order) - log.count :]  # Forgotten decisions sort first.
    decisions = take(decisions, order)
    executed, tokens_per_action = decisions["executed"], decisions["tokens"] // decisions["rewards"].shape[1]
    tokens = {name: column[order].head(tokens_per_action * executed).values for name, column in sampled.items()}
    rewards = Ragged.from_padded(decisions["rewards"], executed).values
    actions = Ragged.from_padded(decisions["chunk"], executed).values if "chunk" in decisions else None
    num_decisions = decisions["number"].unique_consecutive(return_counts=True)[1]
    if "late_reward" in episodes:
        last_actions = offsets_of(executed)[num_decisions.cumsum(0)] - 1
        rewards = rewards.index_add(0, last_actions, episodes["late_reward"].nan_to_num())
        has_failed = torch.isin(episodes["group"], episodes["group"][episodes["flaw"] == Flaw.FAILED])
        episodes["flaw"] = episodes["flaw"].masked_fill(has_failed & (episodes["flaw"] == Flaw.NONE), Flaw.FAILED)
    measures = {name: column for name, column in episodes.items() if name not in _NOT_MEASURES}
    if "teacher_kl" in decisions:
        sums, counts = (segment_sum(decisions[name], offsets_of(num_decisions)) for name in ("teacher_kl", "tokens"))
        measures["teacher_kl"] = sums / counts
    batch = Batch(
        episodes=EpisodeTable(
            num_decisions=num_decisions,
            total_reward=episodes["return"],
            **{name: episodes[name] for name in _EPISODE_COLUMNS},
            measures=measures,
        ),
        decisions=DecisionTable(executed, decisions["version"], decisions.get("excluded")),
        actions=ActionTable(tokens_per_action.repeat_interleave(executed), rewards, actions),
        tokens=_token_table(tokens) if tokens else None,
        inputs=take_from_all(log.inputs, order),
    )
    return _with_policy_flaws(batch, list(tokens.values()))


def _token_table(tokens: Columns) -> TokenTable:
    return TokenTable(tokens["logprob"], tokens.get("value"), tokens.get("version"), tokens.get("teacher_logprob"))


def _with_policy_flaws(batch: Batch, token_outputs: list[Tensor]) -> Batch:
    """Mark the episodes in which the policy gave a log-prob or a value that is not finite.

    The policy saw only finite numbers, so an output that is not finite is its own flaw, whatever followed.
    """
    bootstrap = batch.episodes.bootstrap
    if bad_values.seem_finite([bootstrap, *token_outputs]):
        return batch
    offsets = batch.offsets("episode")
    bad_tokens = bad_values.nonfinite_rows(token_outputs, int(offsets[-1]), bootstrap.device)
    flawed = (segment_sum(bad_tokens.long(), offsets) > 0) | ~bootstrap.isfinite()
    episodes = replace(batch.episodes, flaw=batch.episodes.flaw.masked_fill(flawed, Flaw.POLICY))
    return replace(batch, episodes=episodes)
