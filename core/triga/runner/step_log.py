"""A step's line of metrics, from its first phase until it is written."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from triga import perf
from triga.algorithms.advantages import in_flat_group
from triga.bad_values import Flaw
from triga.batch import EpisodeTable
from triga.config import Config
from triga.results.folder import RunFolder
from triga.runner.collection import Rollout
from triga.runner.outputs import Outputs
from triga.training.protocol import StepResult
from triga.workers.runtime import Runtime

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
"""Numbers by their names in `metrics.jsonl`. One that could not be measured is None."""


class StepLog:
    """The part of the runner that gathers the newest finished step's metrics, and hands them to the outputs."""

    def __init__(
        self, config: Config, folder: RunFolder, runtime: Runtime, outputs: Outputs, meter: perf.Meter
    ) -> None:
        self._config, self._runtime, self._outputs, self._meter = config, runtime, outputs, meter
        self.display = outputs.display
        self._unwritten: Metrics = {}
        self._flops = 0.0
        self._has_warned_of_flat_groups = False
        earlier = folder.metrics()
        self._totals = {name: sum(line.get(name, 0) for line in earlier) for name in ("env_steps", "tokens")}

    def add(self, metrics: Metrics) -> None:
        self._unwritten |= metrics

    def write(self, step: int) -> None:
        if self._unwritten:
            self._outputs.log({"step": step, **self._unwritten})
            self._unwritten = {}

    def amend(self, step: int, metrics: Metrics) -> None:
        """Add to a step that an earlier command has written."""
        self._outputs.amend({"step": step, **metrics})

    @contextmanager
    def timed(self, metrics: Metrics, phase: str, activity: str = "") -> Iterator[None]:
        """Put the body's seconds into `metrics` and the trace. The console shows the `activity` meanwhile."""
        if activity:
            self.display.doing(activity)
        started = time.perf_counter()
        with self._runtime.monitor.tracer.span(phase):
            yield
        metrics[f"time/{phase}"] = round(time.perf_counter() - started, 4)

    @asynccontextmanager
    async def timing_a_step(self) -> AsyncIterator[Callable[..., AbstractContextManager[None]]]:
        """Add the body's times, and what the workers have used in it. It gives `timed`, for the step's phases."""
        times: Metrics = {}
        await self._runtime.monitor.busy()
        with self.timed(times, "step"):
            yield partial(self.timed, times)
        self.add(times | await self._runtime.monitor.busy())
        self.add(self._meter.step_metrics(self._unwritten, self._flops, *await self._runtime.usage()))

    def note_step(self, step: int, collected: Rollout, result: StepResult) -> None:
        """Begin a step's line, with what it has collected and how its updates went."""
        metrics = collected.metrics(self._runtime.spec) | result.metrics
        metrics["lag"] = step - 1 - collected.oldest_version
        if self._config.run.max_lag or self._config.streams:
            metrics["mean_lag"] = step - 1 - collected.mean_version
        self._totals = {name: total + metrics[name] for name, total in self._totals.items()}
        metrics |= {f"total_{name}": total for name, total in self._totals.items()}
        if not self._config.env.rewarded:
            metrics = {name: value for name, value in metrics.items() if not name.startswith(("reward", "success"))}
        if self._config.collecting.compares_groups:
            metrics |= self._flat_groups(step, collected.episodes)
        if result.far_episodes:
            metrics["far_episodes"] = len(result.far_episodes)
        self._unwritten, self._flops = metrics, result.model_flops

    def _flat_groups(self, step: int, episodes: EpisodeTable) -> Metrics:
        sound = episodes.flaw == Flaw.NONE
        if not sound.any():
            return {}
        share = float(in_flat_group(episodes.total_reward[sound], episodes.group[sound]).double().mean())
        if share == 1 and not self._has_warned_of_flat_groups:
            self._has_warned_of_flat_groups = True
            log.warning(f"step {step}: rewards were equal within every group, so they taught nothing.")
        return {"flat_groups": share}
