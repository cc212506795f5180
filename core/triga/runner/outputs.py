"""Where a step's metrics go. Only `metrics.jsonl` is essential: no tracker, report, trace or display can end a run."""

import time
from contextlib import ExitStack
from typing import Any, Self

from triga.config import Config
from triga.results import progress, trackers
from triga.results.folder import RunFolder
from triga.results.progress import Display
from triga.results.report import advice, page
from triga.results.report.runs import RunSummary
from triga.workers.monitor import Monitor
from triga_envs.output import Nonessential

_REPORT_SHARE = 0.004
"""The most of a run's time that goes into keeping its report current. With its last writing, that stays under 1%."""
_ADVICE_STEPS = frozenset(20 * 2**doublings for doublings in range(32))


class Outputs:
    """The places that get a step's metrics: their file, the trackers, the console, the trace and the report."""

    def __init__(self, config: Config, folder: RunFolder, monitor: Monitor, display: Display) -> None:
        self._config, self._folder, self._monitor, self.display = config, folder, monitor, display
        self._trackers: list[trackers.Tracker] = []
        self._stack = ExitStack()
        self._showing = Nonessential("the progress could not be shown")
        self._tracing = Nonessential(f"{folder.trace_file} could not be written")
        self._reporting = Nonessential(f"{folder.report_file} could not be written")
        self._report_due = 0.0
        self._advising = Nonessential("no advice could be given")
        self._advised: set[str] = set()

    def __enter__(self) -> Self:
        self._trackers = [self._stack.enter_context(each) for each in trackers.chosen(self._config, self._folder)]
        return self

    def __exit__(self, *ending: Any) -> None:
        self._write_report()
        self._write_trace()
        self._stack.__exit__(*ending)

    def log(self, line: dict[str, Any]) -> None:
        self._folder.log(line)
        self._show(line)

    def amend(self, line: dict[str, Any]) -> None:
        """Add to a step that an earlier command has logged."""
        self._folder.amend(line)
        self._show(line)

    def _show(self, line: dict[str, Any]) -> None:
        for track in self._trackers:
            track(line)
        with self._showing.attempt():
            self.display.show(line)
        self._write_trace()
        if time.monotonic() >= self._report_due:
            self._write_report()
        if line["step"] in _ADVICE_STEPS and line["step"] < self._config.run.steps:
            self._advise()

    def _advise(self) -> None:
        """Say each kind of advice once while the run goes on. Its last lines say what still holds."""
        with self._advising.attempt(), self._monitor.tracer.span("report"):
            for kind, text in advice.by_kind(RunSummary.read(self._folder)).items():
                if kind not in self._advised:
                    self._advised.add(kind)
                    progress.say(f"advice: {text}")

    def _write_trace(self) -> None:
        with self._tracing.attempt():
            self._monitor.write_trace(self._folder.trace_file)

    def _write_report(self) -> None:
        started = time.monotonic()
        with self._reporting.attempt(), self._monitor.tracer.span("report"):
            page.write([RunSummary.read(self._folder)], self._folder.report_file)
        self._report_due = started + (time.monotonic() - started) / _REPORT_SHARE
