"""A collector drives one environment against an engine, and turns what happens into a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triga import bad_values, seeds
from triga.bad_values import Flaw
from triga.batch import ActionTable, Batch, DecisionTable, EpisodeTable, TokenTable
from triga.policy import Decisions
from triga.ragged import Column, Columns, Ragged, concat, move, offsets_of, segment_sum, size, take, with_same_columns
from triga.rollout.engine import Engine
from triga.truncation import Truncation
from triga_envs import End, Env, Packed, Spec, Starts, Step

Schedule = Callable[[Tensor], Columns]
"""A function from episode numbers to their rows of `triga.rollout.schedule`."""

State = tuple[Columns, Columns]
"""The episodes in flight, as two tables that concatenate across collectors: slots, and their chunks so far."""

_FORGOTTEN = -1
_EPISODE_COLUMNS = ("number", "group", "task", "seed", "end", "bootstrap", "flaw", "length", "success")
_NOT_MEASURES = (*_EPISODE_COLUMNS, "return", "slot", "turn", "key")


class Sample(NamedTuple):
    """A request to keep some training episodes as videos or transcripts."""

    episodes: int
    folder: Path

    def paths(self, numbers: Tensor) -> dict[int, str]:
        """Return where the first of these episodes are to be written."""
        return {number: str(self.folder / f"episode_{number}") for number in numbers[: self.episodes].tolist()}


@dataclass
class _Log:
    """What has been collected so far: a table for each turn, and never an object for each step."""

    decisions: list[Columns] = field(default_factory=list)
    inputs: list[Columns] = field(default_factory=list)
    tokens: list[Columns] = field(default_factory=list)
    """The sampler's outputs, end to end, with those of actions that never ran."""
    episodes: list[Columns] = field(default_factory=list)
    history: list[Columns] = field(default_factory=list)
    """The chunks that have run, from which an episode that is left open can be replayed."""
    count: int = 0
    """The number of decisions so far, without those of episodes that were lost."""

    def forget(self, numbers: Tensor) -> None:
        """Strike out these episodes' decisions, by giving them a number that no episode has."""
        self.count -= sum(int(torch.isin(table["number"], numbers).sum()) for table in self.decisions)
        for table in filter(None, (*self.decisions, *self.history)):
            table["number"] = table["number"].masked_fill(torch.isin(table["number"], numbers), _FORGOTTEN)


class Collector:
    """Runs episodes in one environment, which holds the `slots` of a run's `total_slots`."""

    def __init__(self, env: Env, engine: Engine, slots: range, total_slots: int) -> None:
        self._env, self._engine, self._slots, self._total_slots = env, engine, slots, total_slots
        self._device = torch.device(env.spec.device)
        # A row for each running episode, in slot order, and its observation.
        self._live: Columns = {}
        self._obs: Columns = {}
        # For `advance`: each slot's current episode, and the chunks it has run so far (number, turn, chunk).
        self._numbers = torch.arange(slots.start, slots.stop, device=self._device)
        self._history: Columns = {}
        self._to_record: dict[int, str] = {}
        self._needs_replay = False
        self._has_new_flaws = False

    @property
    def spec(self) -> Spec:
        return self._env.spec

    @property
    def restarts(self) -> int:
        return self._env.restarts

    async def run(
        self,
        episodes: Columns,
        temperature: float | None,
        *,
        train: bool = True,
        augment: bool = True,
        record: Mapping[int, str] | None = None,
        truncation: Truncation | None = None,
    ) -> Batch:
        """Run each of `episodes` to its end. A temperature of None lets the environment's expert decide.

        Without `train` this is an evaluation, and nothing is kept to learn from.
        Without `augment`, the policy leaves the expert's observations as they are.
        `record` maps episode numbers to paths (see `Starts`).
        """
        self._live, self._obs, self._needs_replay = {}, {}, True
        episodes, log = move(episodes, self._device), _Log()
        waiting = self._arange(size(episodes))
        while len(waiting) or size(self._live):
            slots = self._free_slots()[: len(waiting)]
            await self._start(slots, take(episodes, waiting[: len(slots)]), record or {}, evaluation=not train)
            waiting, lost = waiting[len(slots) :], await self._turn(temperature, log, train, augment, truncation)
            if len(lost):
                waiting = torch.cat([torch.isin(episodes["number"], lost).nonzero().flatten(), waiting])
        return _assemble(log)

    async def advance(
        self, schedule: Schedule, turns: int, temperature: float | None, sample: Sample | None = None
    ) -> Batch:
        """Take `turns` decisions for each slot. Episodes left open are bootstrapped, and go on in the next call.

        Slot s of a run's n runs episodes s, s + n, s + 2n and so on. With 2 slots and 4 turns:

            slot 0    0 0 0 2 | 2 2 4 4
            slot 1    1 1 1 1 | 1 3 3 3

        The first batch has all of episode 0, and the first parts of 1 and 2. The second has their other parts.
        """
        if sample:
            self._to_record = sample.paths(self._next_to_start())
        if self._needs_replay:
            await self._replay(schedule)
        log = _Log(history=[self._history])
        while log.count < turns * len(self._slots):
            if size(self._live) < len(self._slots) and len(free := self._free_slots()):
                await self._start(free, schedule(self._numbers[free]), self._to_record)
            stepped = self._live["slot"]
            lost = await self._turn(temperature, log, train=True)
            if size(self._live) < len(stepped):
                unfinished = torch.cat([self._live["number"], lost])  # A lost episode starts again.
                finished = stepped[~torch.isin(self._numbers[stepped], unfinished)]
                self._numbers[finished] += self._total_slots
        if size(self._live):
            bootstrap = await self._value(self._obs, log, temperature)
            log.episodes.append(self._live | {"bootstrap": bootstrap})
        self._history = self._still_open(concat(log.history))
        return _assemble(log)

    def state(self) -> State:
        return {"number": self._numbers.cpu().clone()}, move(self._history, "cpu")

    def restore(self, slots: Columns, history: Columns) -> None:
        """Take this collector's share of the states of all of them."""
        self._numbers = slots["number"][self._slots.start : self._slots.stop].to(self._device, copy=True)
        self._history = self._still_open(move(history, self._device))
        self._needs_replay = True

    def _next_to_start(self) -> Tensor:
        """Return, for each slot, the number of the episode that it will next run from its beginning."""
        if self._needs_replay or not self._live:
            return self._numbers
        return self._numbers + self._total_slots * torch.isin(self._numbers, self._live["number"])

    async def _replay(self, schedule: Schedule) -> None:
        """Bring the open episodes back, by their seeds and chunks.

        They are aligned to finish together, because a lockstep simulator cannot leave a slot waiting. One that
        ends early, as it can if the simulator is not deterministic, starts again.
        """
        self._live, self._obs, self._needs_replay = {}, {}, False
        if not size(self._history):
            return
        owner = self._history["number"] % self._total_slots - self._slots.start
        chunks = self._history["chunk"][owner.argsort(stable=True)]
        turns = owner.bincount(minlength=len(self._slots))
        first = offsets_of(turns)
        for remaining in range(int(turns.max()), 0, -1):
            slots = (turns == remaining).nonzero().flatten()
            if len(slots):
                await self._start(slots, schedule(self._numbers[slots]), self._to_record)
            if size(self._live):
                due = chunks[first[self._live["slot"]] + self._live["turn"]]
                self._apply_step(await self._env.step(self._to_env(self._live["slot"]), self._to_env(due)))
        self._history = take(self._history, torch.isin(self._history["number"], self._live["number"]))

    async def _start(
        self, slots: Tensor, episodes: Columns, record: Mapping[int, str], evaluation: bool = False
    ) -> None:
        if not len(slots):
            return
        paths = {int(slot): path for number, path in record.items() for slot in slots[episodes["number"] == number]}
        starts = Starts(self._to_env(episodes["task"]), self._to_env(episodes["seed"]), paths, evaluation)
        obs = self._from_env(await self._env.reset(self._to_env(slots), starts))
        zeros = torch.zeros_like(slots)
        fresh = episodes | {"slot": slots, "turn": zeros, "length": zeros, "return": zeros.double(), "flaw": zeros}
        if not bad_values.seem_finite(numbers := bad_values.float_columns(obs)):
            # Such an episode takes one decision on zeros, and then ends as any other with a flaw does.
            fresh["flaw"] = Flaw.OBSERVATION * bad_values.nonfinite_rows(numbers, len(slots), self._device)
            obs = {name: _zeroed(column) for name, column in obs.items()}
            self._has_new_flaws = True
        live = concat([{name: self._live[name] for name in fresh} if self._live else {}, fresh])
        order = live["slot"].argsort()
        self._live, self._obs = take(live, order), take(concat([self._obs, obs]), order)

    async def _turn(
        self,
        temperature: float | None,
        log: _Log,
        train: bool,
        augment: bool = True,
        truncation: Truncation | None = None,
    ) -> Tensor:
        """Take one decision in every live slot. Return the numbers of the episodes that were lost, to be started
        again."""
        number, turn, slots = self._live["number"], self._live["turn"], self._to_env(self._live["slot"])
        keys = seeds.key(self._live["key"], turn)
        if temperature is None:
            chunks, step = await self._env.demonstrate(slots)
            decisions = await self._engine.encode(self._obs, self._from_env(chunks), keys if augment else None)
        else:
            decisions = await self._engine.act(
                self._obs, keys, temperature, batch_invariant=not train, truncation=truncation
            )
            step = await self._env.step(slots, self._to_env(decisions.chunks))
            if not train:
                self._mark_broken_decisions(decisions)
        outcomes, ended, final_obs = self._apply_step(step)
        self._log_decisions(log, {"number": number, **outcomes}, decisions, train)
        if log.history:
            log.history.append({"number": number, "turn": turn, "chunk": decisions.chunks})
        if not ended:
            return number[:0]
        lost = ended["number"][ended["end"] == End.LOST]
        if len(lost):
            log.forget(lost)
            ended = take(ended, ended["end"] != End.LOST)
        if size(ended):
            bootstrap = torch.zeros(size(ended), device=self._device)
            if size(final_obs):
                bootstrap[ended["end"] == End.TRUNCATED] = await self._value(final_obs, log, temperature)
            log.episodes.append(ended | {"bootstrap": bootstrap})
        return lost

    def _mark_broken_decisions(self, decisions: Decisions) -> None:
        """In an evaluation, mark the episodes whose policy gave a number that is not finite.

        An evaluation keeps no tokens to check later. A chunk of ids cannot be a NaN, so its log-probs tell.
        """
        outputs = bad_values.float_columns({"chunks": decisions.chunks})
        if isinstance(decisions.chunks, Ragged):
            outputs = bad_values.float_columns(decisions.tokens)
        if bad_values.seem_finite(outputs):
            return
        broken = bad_values.nonfinite_rows(outputs, len(outputs[0]), self._device)
        if isinstance(decisions.chunks, Ragged):
            broken = segment_sum(broken.long(), offsets_of(decisions.lengths)) > 0
        self._live = self._live | {"flaw": self._live["flaw"].masked_fill(broken, Flaw.POLICY)}
        self._has_new_flaws = True

    def _apply_step(self, step: Step) -> tuple[Columns, Columns, Columns]:
        """Move the live episodes on.

        Return each decision's `rewards` and count of `executed` actions, the episodes that ended, and the truncated
        ones' observations.
        """
        end, executed, obs = self._from_env(step.end), self._from_env(step.executed), self._from_env(step.obs)
        padded = self._from_env(step.rewards).float()
        padded = padded.where(self._arange(padded.shape[1]) < executed[:, None], 0)
        if self._has_new_flaws or not bad_values.seem_finite([padded, *bad_values.float_columns(obs)]):
            end, obs = self._end_flawed(end, padded, obs)
            padded = _zeroed(padded)
        live = self._live | {
            "turn": self._live["turn"] + 1,
            "length": self._live["length"] + executed,
            "return": self._live["return"] + padded.sum(1),
            "end": end,
            "success": self._from_env(step.success),
            **self._from_env(step.measures),
        }
        outcomes = {"rewards": padded, "executed": executed.clone()}
        if not end.any():  # all are still open, as on most turns
            self._live, self._obs = live, take(obs, end == End.OPEN)  # a copy, for the arrays may be reused
            return outcomes, {}, {}
        observed = end[(end == End.OPEN) | (end == End.TRUNCATED)]
        self._live, self._obs = take(live, end == End.OPEN), take(obs, observed == End.OPEN)
        return outcomes, take(live, end != End.OPEN), take(obs, observed == End.TRUNCATED)

    def _end_flawed(self, end: Tensor, rewards: Tensor, obs: Columns) -> tuple[Tensor, Columns]:
        """Mark and end the episodes that have a value which is not finite. Returns the ends and the others' obs."""
        self._has_new_flaws = False
        observed = ((end == End.OPEN) | (end == End.TRUNCATED)).nonzero().flatten()
        unusable = bad_values.nonfinite_rows(bad_values.float_columns(obs), len(observed), self._device)
        flaw = self._live["flaw"].masked_fill(~rewards.isfinite().all(1), Flaw.REWARD)
        flaw[observed[unusable]] = Flaw.OBSERVATION
        flaw = torch.where(self._live["flaw"] == Flaw.POLICY, self._live["flaw"], flaw)  # It caused the others.
        self._live = self._live | {"flaw": flaw}
        end = end.masked_fill((flaw != Flaw.NONE) & (end != End.LOST), End.TERMINATED)
        return end, take(obs, flaw[observed] == Flaw.NONE)

    def _log_decisions(self, log: _Log, outcomes: Columns, decisions: Decisions, train: bool) -> None:
        """Note a turn's decisions as they are. `_assemble` cuts off what never ran, for all turns at once."""
        table = outcomes | {
            "version": torch.full_like(outcomes["number"], decisions.version),
            "tokens": decisions.lengths,
        }
        if train:
            log.inputs.append(decisions.inputs)
            log.tokens.append(decisions.tokens)
            if decisions.tokens and isinstance(decisions.chunks, Tensor):
                table["chunk"] = decisions.chunks
        log.count += len(decisions.lengths)
        log.decisions.append(table)

    async def _value(self, obs: Columns, log: _Log, temperature: float | None) -> Tensor:
        """Return the critic's value for each observation, or zeros if there is no critic."""
        if temperature is None or not log.tokens or "value" not in log.tokens[0]:
            return torch.zeros(size(obs), device=self._device)
        decisions = await self._engine.act(obs, self._arange(size(obs)), temperature)
        return decisions.tokens["value"][offsets_of(decisions.lengths)[:-1]]

    def _free_slots(self) -> Tensor:
        slots = self._arange(0 if self._env.spec.together and size(self._live) else len(self._slots))
        return slots[~torch.isin(slots, self._live["slot"])] if self._live else slots

    def _still_open(self, history: Columns) -> Columns:
        return take(history, torch.isin(history["number"], self._numbers)) if history else {}

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def _to_env(self, column: Column) -> Any:
        if isinstance(column, Ragged):
            return Packed(self._to_env(column.values), self._to_env(column.lengths))
        return column.numpy() if self._device.type == "cpu" else column

    def _from_env(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._from_env(column) for name, column in value.items()}
        if isinstance(value, Packed):
            return Ragged.of(self._from_env(value.values), self._from_env(value.lengths))
        return torch.as_tensor(value, device=self._device)


def _zeroed(column: Any) -> Any:
    """Put zeros in place of the numbers that are not finite."""
    return column.nan_to_num(0, 0, 0) if isinstance(column, Tensor) and column.is_floating_point() else column


def _assemble(log: _Log) -> Batch:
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
    batch = Batch(
        episodes=EpisodeTable(
            num_decisions=num_decisions,
            total_reward=episodes["return"],
            **{name: episodes[name] for name in _EPISODE_COLUMNS},
            measures={name: column for name, column in episodes.items() if name not in _NOT_MEASURES},
        ),
        decisions=DecisionTable(executed, decisions["version"]),
        actions=ActionTable(tokens_per_action.repeat_interleave(executed), rewards, actions),
        tokens=TokenTable(tokens["logprob"], tokens.get("value")) if tokens else None,
        inputs=take(concat(log.inputs), order),
    )
    return _with_policy_flaws(batch, list(tokens.values()))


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
