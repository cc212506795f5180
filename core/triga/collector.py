"""A collector drives one environment against an engine, and turns what happens into a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from triga import seeds
from triga.batch import Batch
from triga.engine import Engine
from triga.policy import Decisions
from triga.ragged import Column, Columns, Ragged, concat, move, offsets_of, size, take
from triga_envs import End, Env, Packed, RunError, Starts, Step

Schedule = Callable[[Tensor], Columns]
"""From episode numbers to their rows of `triga.schedule`."""

State = tuple[Columns, Columns]
"""The episodes in flight, as two tables that concatenate across collectors: slots, and their chunks so far."""

_FORGOTTEN = -1


@dataclass
class _Log:
    """What has been collected so far: a table for each turn, and never an object for each step."""

    decisions: list[Columns] = field(default_factory=list)
    inputs: list[Columns] = field(default_factory=list)
    tokens: list[Columns] = field(default_factory=list)
    episodes: list[Columns] = field(default_factory=list)
    trail: list[Columns] = field(default_factory=list)
    """The chunks that ran, if episodes may be left open."""
    count: int = 0
    """Of the decisions that stand."""

    def forget(self, numbers: Tensor) -> None:
        """Strike out these episodes' decisions, by giving them a number that no episode has."""
        self.count -= sum(int(torch.isin(table["number"], numbers).sum()) for table in self.decisions)
        for table in filter(None, (*self.decisions, *self.trail)):
            table["number"] = table["number"].masked_fill(torch.isin(table["number"], numbers), _FORGOTTEN)


class Collector:
    """Holds the slots `slots` of a run's `total_slots`."""

    def __init__(self, env: Env, engine: Engine, slots: range, total_slots: int) -> None:
        self._env, self._engine, self._slots, self._total_slots = env, engine, slots, total_slots
        self._device = torch.device(env.spec.device)
        # A row for each running episode, in slot order, and its observation.
        self._live: Columns = {}
        self._obs: Columns = {}
        # For `advance`: each slot's current episode, and the chunks it has run so far (number, turn, chunk).
        self._numbers = torch.arange(slots.start, slots.stop, device=self._device)
        self._trail: Columns = {}
        self._displaced = False

    @property
    def restarts(self) -> int:
        return self._env.restarts

    async def run(
        self,
        episodes: Columns,
        temperature: float | None,
        *,
        train: bool = True,
        record: Mapping[int, str] | None = None,
    ) -> Batch:
        """Run each of `episodes` to its end. A temperature of None lets the environment's expert decide.

        Without `train` this is an evaluation, and nothing is kept to learn from.
        `record` maps episode numbers to paths (see `Starts`).
        """
        self._live, self._obs, self._displaced = {}, {}, True
        episodes, log = move(episodes, self._device), _Log()
        waiting = self._arange(size(episodes))
        while len(waiting) or size(self._live):
            slots = self._free_slots()[: len(waiting)]
            await self._start(slots, take(episodes, waiting[: len(slots)]), record or {}, evaluation=not train)
            waiting, lost = waiting[len(slots) :], await self._turn(temperature, log, train)
            if len(lost):
                waiting = torch.cat([torch.isin(episodes["number"], lost).nonzero().flatten(), waiting])
        return _assemble(log)

    async def advance(self, schedule: Schedule, turns: int, temperature: float | None) -> Batch:
        """Take `turns` decisions for each slot. Episodes left open are bootstrapped, and go on in the next call."""
        if self._displaced:
            await self._replay(schedule)
        log = _Log(trail=[self._trail])
        while log.count < turns * len(self._slots):
            if size(self._live) < len(self._slots) and len(slots := self._free_slots()):
                await self._start(slots, schedule(self._numbers[slots]), {})
            ran = self._live["slot"]
            lost = await self._turn(temperature, log, train=True)
            if size(self._live) < len(ran):
                over = ran[~torch.isin(self._numbers[ran], torch.cat([self._live["number"], lost]))]
                self._numbers[over] += self._total_slots
        if size(self._live):
            log.episodes.append(self._live | {"bootstrap": await self._value(self._obs, log, temperature)})
        self._trail = self._still_open(concat(log.trail))
        return _assemble(log)

    def state(self) -> State:
        return {"number": self._numbers.cpu().clone()}, move(self._trail, "cpu")

    def restore(self, slots: Columns, trail: Columns) -> None:
        """Take this collector's share of the states of all of them."""
        self._numbers = slots["number"][self._slots.start : self._slots.stop].to(self._device, copy=True)
        self._trail = self._still_open(move(trail, self._device))
        self._displaced = True

    async def _replay(self, schedule: Schedule) -> None:
        """Bring the open episodes back, by their seeds and chunks.

        They are aligned to finish together, because a lockstep simulator cannot leave a slot waiting. One that
        ends early, as it can if the simulator is not deterministic, starts again.
        """
        self._live, self._obs, self._displaced = {}, {}, False
        if not size(self._trail):
            return
        owner = self._trail["number"] % self._total_slots - self._slots.start
        chunks = self._trail["chunk"][owner.argsort(stable=True)]
        turns = owner.bincount(minlength=len(self._slots))
        first = offsets_of(turns)
        for remaining in range(int(turns.max()), 0, -1):
            slots = (turns == remaining).nonzero().flatten()
            if len(slots):
                await self._start(slots, schedule(self._numbers[slots]), {})
            if size(self._live):
                due = chunks[first[self._live["slot"]] + self._live["turn"]]
                self._absorb(await self._env.step(self._export(self._live["slot"]), self._export(due)))
        self._trail = take(self._trail, torch.isin(self._trail["number"], self._live["number"]))

    async def _start(
        self, slots: Tensor, episodes: Columns, record: Mapping[int, str], evaluation: bool = False
    ) -> None:
        if not len(slots):
            return
        paths = {int(slot): path for number, path in record.items() for slot in slots[episodes["number"] == number]}
        starts = Starts(self._export(episodes["task"]), self._export(episodes["seed"]), paths, evaluation)
        obs = self._import(await self._env.reset(self._export(slots), starts))
        zeros = torch.zeros_like(slots)
        fresh = episodes | {"slot": slots, "turn": zeros, "length": zeros, "return": zeros.double()}
        live = concat([{name: self._live[name] for name in fresh} if self._live else {}, fresh])
        order = live["slot"].argsort()
        self._live, self._obs = take(live, order), take(concat([self._obs, obs]), order)

    async def _turn(self, temperature: float | None, log: _Log, train: bool) -> Tensor:
        """One decision in every live slot. Returns the numbers of the episodes that were lost, to be started again."""
        number, turn, slots = self._live["number"], self._live["turn"], self._export(self._live["slot"])
        if temperature is None:
            chunks, step = await self._env.demonstrate(slots)
            decisions = await self._engine.encode(self._obs, self._import(chunks))
        else:
            keys = seeds.key(self._live["key"], turn)
            decisions = await self._engine.act(self._obs, keys, temperature, alone=not train)
            step = await self._env.step(slots, self._export(decisions.chunks))
        rewards, ended, final_obs = self._absorb(step)
        self._log_decisions(log, number, decisions, rewards, train)
        if log.trail:
            log.trail.append({"number": number, "turn": turn, "chunk": decisions.chunks})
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

    def _absorb(self, step: Step) -> tuple[Ragged, Columns, Columns]:
        """Move the live episodes on. Returns the rewards, the episodes that ended, and the truncated ones' obs."""
        end, executed, obs = self._import(step.end), self._import(step.executed), self._import(step.obs)
        padded = self._import(step.rewards).float()
        padded = padded.where(self._arange(padded.shape[1]) < executed[:, None], 0)
        if not padded.isfinite().all():
            raise RunError("the environment gave a reward that is not a finite number.")
        live = self._live | {
            "turn": self._live["turn"] + 1,
            "length": self._live["length"] + executed,
            "return": self._live["return"] + padded.sum(1),
            "end": end,
            "success": self._import(step.success),
            **self._import(step.measures),
        }
        if not end.any():  # all are still open, as on most turns
            self._live, self._obs = live, take(obs, end == End.OPEN)  # a copy, for the arrays may be reused
            return Ragged.from_padded(padded, executed), {}, {}
        observed = end[(end == End.OPEN) | (end == End.TRUNCATED)]
        self._live, self._obs = take(live, end == End.OPEN), take(obs, observed == End.OPEN)
        return Ragged.from_padded(padded, executed), take(live, end != End.OPEN), take(obs, observed == End.TRUNCATED)

    def _log_decisions(self, log: _Log, number: Tensor, decisions: Decisions, rewards: Ragged, train: bool) -> None:
        per_action = decisions.lengths // self._env.spec.chunk
        version = torch.full_like(number, decisions.version)
        log.count += len(number)
        log.decisions.append({"number": number, "version": version, "reward": rewards, "per_action": per_action})
        if train:
            ran = per_action * rewards.lengths
            log.inputs.append(decisions.inputs)
            log.tokens.append({k: Ragged.of(v, decisions.lengths).head(ran) for k, v in decisions.tokens.items()})

    async def _value(self, obs: Columns, log: _Log, temperature: float | None) -> Tensor:
        """The critic's estimate for each observation; zeros if the decisions being logged have no values."""
        if temperature is None or not log.tokens or "value" not in log.tokens[0]:
            return torch.zeros(size(obs), device=self._device)
        decisions = await self._engine.act(obs, self._arange(size(obs)), temperature)
        return decisions.tokens["value"][offsets_of(decisions.lengths)[:-1]]

    def _free_slots(self) -> Tensor:
        slots = self._arange(0 if self._env.spec.together and size(self._live) else len(self._slots))
        return slots[~torch.isin(slots, self._live["slot"])] if self._live else slots

    def _still_open(self, trail: Columns) -> Columns:
        return take(trail, torch.isin(trail["number"], self._numbers)) if trail else {}

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def _export(self, column: Column) -> Any:
        if isinstance(column, Ragged):
            return Packed(self._export(column.values), self._export(column.lengths))
        return column.numpy() if self._device.type == "cpu" else column

    def _import(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._import(column) for name, column in value.items()}
        if isinstance(value, Packed):
            return Ragged.of(self._import(value.values), self._import(value.lengths))
        return torch.as_tensor(value, device=self._device)


def _assemble(log: _Log) -> Batch:
    """Reorder from turn by turn to episode by episode."""
    episodes, decisions = concat(log.episodes), concat(log.decisions)
    episodes = take(episodes, episodes["number"].argsort())
    order = decisions["number"].argsort(stable=True)
    order = order[len(order) - log.count :]
    decisions = take(decisions, order)
    rewards = decisions["reward"]
    return Batch(
        episodes={name: column for name, column in episodes.items() if name not in ("slot", "turn", "key")}
        | {"size": decisions["number"].unique_consecutive(return_counts=True)[1]},
        decisions={"size": rewards.lengths, "version": decisions["version"]},
        actions={"size": decisions["per_action"].repeat_interleave(rewards.lengths), "reward": rewards.values},
        tokens={name: column.values for name, column in take(concat(log.tokens), order).items()},
        inputs=take(concat(log.inputs), order),
    )
