"""Reading what each role's work costs from a trace."""

import bisect
import itertools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from triga import builders
from triga.cluster.costs import CallCost, Costs, device_of, predict, turns
from triga.cluster.placement import Cluster, Plan, place
from triga.config import Config
from triga.results import migrations
from triga.workers.trace import COLLECTED, LONGEST_EPISODE, MOST_SPANS
from triga_envs.errors import UserError

SMALL_STEP = "small step"
"""A trial's step on part of a batch. Its calls count towards the roles' costs, but it is not a step's size."""

_CALLS = {
    "env": ("step", "demonstrate", "supervise"),
    "engine": ("act", "encode"),
    "trainer": ("train_step",),
}
_SWITCHES = ("sleep", "wake", "release")
_HOST_BYTES_A_SECOND = 2e10
"""How fast a role leaves its GPU or returns, where no trace shows it. PCIe 4 reaches this with pinned memory."""


class _Call(NamedTuple):
    start: float
    end: float
    name: str
    rows: int


class Trace:
    """The calls of a run's last start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._calls: dict[str, list[_Call]] = defaultdict(list)
        try:
            events = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read as a trace: {error}") from None
        starts = [at for at, event in enumerate(events) if "cluster" in event.get("args", ())]
        if not starts:
            raise UserError(f"{path} is from an earlier release, and lacks the sizes of calls. Run a few more steps.")
        self.cluster = Cluster(**events[starts[-1]]["args"]["cluster"])
        names = {
            event["pid"]: event["args"]["name"] for event in events[starts[-1] :] if event["name"] == "process_name"
        }
        for event in events[starts[-1] :]:
            if event["ph"] == "X":
                start, rows = event["ts"] / 1e6, event.get("args", {}).get("rows", 0)
                name = migrations.span_name(event["name"])
                self._calls[names[event["pid"]]].append(_Call(start, start + event["dur"] / 1e6, name, rows))

    def costs(self, config: Config) -> Costs:
        """Fit the costs. `config` must be the one that ran."""
        plan, steps = place(config, self.cluster), self._steps()
        fits = {role: self._fit(plan, role, [*steps, *self._named("runner", [SMALL_STEP])]) for role in _CALLS}
        collected = self._rows_a_step("runner", COLLECTED, steps)
        if config.streams:  # Its slots were refilled. Without lag, they would have waited for the longest episode.
            occupancy = min(1.0, collected / config.slots / self._rows_a_step("runner", LONGEST_EPISODE, steps))
        else:
            rows = [call.rows for placed in plan.by_role["env"] for call in self._work(placed.name, steps)]
            occupancy = statistics.fmean(rows) * len(plan.env_shards) / config.slots
        costs = Costs(
            env=fits["env"],
            engine=fits["engine"],
            trainer=fits["trainer"],
            collected=collected,
            trained=self._rows_a_step("trainer 0", "train_step", steps),
            occupancy=occupancy,
            sync_s=self._seconds_in(["load"], steps),
            switch_s=self._seconds_in(_SWITCHES, steps) or _estimated_switch_s(config, plan),
        )
        if plan.overlaps(config):
            return costs
        unexplained_s = statistics.fmean(map(_length, steps)) - predict(config, plan, costs).step
        return replace(costs, turn_s=max(0.0, unexplained_s) / turns(config, costs))

    def _steps(self) -> list[_Call]:
        """Return the steps of which the trace has every call, without the first, which warms up."""
        full_at = [
            calls[MOST_SPANS - 1].end
            for worker in self._calls
            for name in _CALLS.get(worker.split()[0], ())
            if len(calls := self._named(worker, [name])) >= MOST_SPANS
        ]
        steps = [step for step in self._named("runner", ["step"]) if all(step.end <= end for end in full_at)]
        if not steps:
            raise UserError(f"{self._path} holds no whole step since the run last started. Use placement=auto.")
        return steps[1:] or steps

    def _fit(self, plan: Plan, role: str, steps: Sequence[_Call]) -> CallCost:
        """Fit each call's time to the rows of all the calls that its device had open.

        Calls that had to wait for new weights are left out.
        """
        workers = plan.by_role[role]
        on_device = Counter(map(device_of, workers))
        rows, seconds = [], []
        for placed in workers:
            calls = self._work(placed.name, steps)
            share = 1 / len(workers) if role == "trainer" else on_device[device_of(placed)]
            loads = self._named(placed.name, ["load"])
            sized = list(zip(calls, _open_rows(calls), strict=True))
            for call, open_rows in [pair for pair in sized if not _overlaps_any(pair[0], loads)] or sized:
                rows.append(open_rows * share)
                seconds.append(_length(call))
        if not rows:
            raise UserError(f"{self._path} holds no work of the {role}'s, so its cost is not known.")
        return CallCost.fit(rows, seconds)

    def _named(self, worker: str, names: Sequence[str]) -> list[_Call]:
        return [call for call in self._calls.get(worker, ()) if call.name in names]

    def _work(self, worker: str, steps: Sequence[_Call]) -> list[_Call]:
        return [call for call in _within(self._named(worker, _CALLS[worker.split()[0]]), steps) if call.rows]

    def _rows_a_step(self, worker: str, name: str, steps: Sequence[_Call]) -> float:
        return sum(call.rows for call in _within(self._named(worker, [name]), steps)) / len(steps)

    def _seconds_in(self, names: Sequence[str], steps: Sequence[_Call]) -> float:
        """Return the seconds of an average step in which any worker was in one of these calls."""
        total, reached = 0.0, 0.0
        for call in sorted(call for worker in self._calls for call in _within(self._named(worker, names), steps)):
            total += max(0.0, call.end - max(call.start, reached))
            reached = max(reached, call.end)
        return total / len(steps)


def _length(call: _Call) -> float:
    return call.end - call.start


def _overlaps_any(call: _Call, others: Iterable[_Call]) -> bool:
    return any(call.start < other.end and other.start < call.end for other in others)


def _within(calls: Iterable[_Call], steps: Sequence[_Call]) -> Iterator[_Call]:
    """Yield the calls that end in one of these steps."""
    bounds = sorted(bound for step in steps for bound in (step.start, step.end))
    return (call for call in calls if bisect.bisect(bounds, call.end) % 2)


def _open_rows(calls: Sequence[_Call]) -> list[int]:
    """Return, for each call, the rows of all that were open at its middle."""
    changes = sorted([*((call.start, call.rows) for call in calls), *((call.end, -call.rows) for call in calls)])
    times, totals = [time for time, _ in changes], list(itertools.accumulate(rows for _, rows in changes))
    return [max(call.rows, totals[bisect.bisect(times, (call.start + call.end) / 2) - 1]) for call in calls]


def _estimated_switch_s(config: Config, plan: Plan) -> float:
    """Estimate the time for the trainer's state and an engine's 16-bit weights to leave a GPU and return."""
    if (size := builders.policy(config).footprint()) is None:
        return 0.0
    trainer = builders.trainer(config).rank_memory(size, len(plan.by_role["trainer"]), 2).device
    return 2 * (trainer + 2 * (size.trainable + size.frozen)) / _HOST_BYTES_A_SECOND
