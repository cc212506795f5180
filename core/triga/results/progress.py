"""What a person watching a run sees. All of it goes to stderr."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from triga.results import scores
from triga.results.folder import RunFolder

_MOST_ROWS = 150
_MOST_IN_A_SUMMARY = 20
_ROOM_FOR_NAMES = 100
"""The most characters that a step's line gives to the successes of single tasks and sets."""


def say(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


listeners: list[Callable[[str], None]] = [say]
"""Where announcements go. A Ray worker, whose stderr is a file, adds the way to the run's console."""


def announce(text: str) -> None:
    """Say something that the person must see, from whichever worker."""
    for listener in listeners:
        listener(text)


def resume_hint(folder: RunFolder) -> str:
    """Say what a run that ended early has saved, and how to go on."""
    if folder.latest() is None:
        return "No step is saved."
    return f"Saved step {folder.latest()}. To go on: triga train {shlex.quote(str(folder.config_file))}"


class Display:
    """A live line on a terminal. In a log file, a plain line for each step."""

    def __init__(self, bar: Progress, first: int, steps: int) -> None:
        self._bar, self._first, self._steps = bar, first, steps
        self._task = bar.add_task("", total=steps, completed=first, status="")
        self._started = time.monotonic()

    def doing(self, phase: str, *, announce: bool = False) -> None:
        self._bar.update(self._task, description=phase)
        if announce and self._bar.disable:
            say(f"{phase} ...")

    def start_clock(self) -> None:
        """Start the clock from which the time left is estimated.

        Time remaining is judged by the steps alone, not by what came before them.
        """
        self._started = time.monotonic()

    def show(self, metrics: dict[str, Any]) -> None:
        step, names = metrics["step"], _names_that_fit(metrics)
        formats = {
            "reward": ".3g",
            "success": ".0%",
            "cut_off": ".0%",
            "warmup/expert_success": ".0%",
            "eval/success": ".1%",
            "eval/failed_episodes": "d",
            "eval/return": ".3g",
            "eval/loss": ".3g",
            "teacher_kl": ".3g",
            "eval/teacher_kl": ".3g",
            **{f"eval/{name}/success": ".1%" for name in names},
            "bad_episodes": "d",
            "skipped_updates": "d",
        }
        learns_by_imitation = not metrics.keys() & {"logprob_gap", "alpha"}
        if learns_by_imitation:  # Only then does the loss show progress.
            formats["loss/policy"] = ".3g"
        parts = [f"{key} {metrics[key]:{form}}" for key, form in formats.items() if metrics.get(key) is not None]
        if unnamed := [metrics[f"eval/{name}/success"] for name in scores.named(metrics) if name not in names]:
            parts.append(f"by task {min(unnamed):.0%} to {max(unnamed):.0%}")
        if self._first < step < self._steps:
            left = (time.monotonic() - self._started) / (step - self._first) * (self._steps - step)
            parts.append(f"{timedelta(seconds=round(left))} left")
        self._bar.update(self._task, completed=step, status="  ".join(parts))
        if self._bar.disable or scores.evaluated(metrics):
            say("  ".join([f"step {step}/{self._steps}", *parts]))


def _names_that_fit(metrics: dict[str, Any]) -> list[str]:
    """Return all the named evaluations if a line has room for them, or else only `eval.sets`, or else none."""
    for names in (scores.named(metrics), scores.sets(metrics)):
        if sum(len(f"eval/{name}/success 100.0%  ") for name in names) <= _ROOM_FOR_NAMES:
            return names
    return []


@contextmanager
def display(first: int, steps: int) -> Iterator[Display]:
    console = Console(stderr=True)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description:<10}", markup=False),
        BarColumn(16),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4
    ) as bar:
        yield Display(bar, first, steps)


def show_evaluation(report: dict[str, Any]) -> None:
    def score(row: dict[str, Any]) -> str:
        low, high = row["interval"]
        return f"{row['success']:.1%} ({row['successes']}/{row['count']}, 95% interval {low:.1%} to {high:.1%})"

    rows = report["subsets"] or report["tasks"]
    for row in rows if 1 < len(rows) <= _MOST_ROWS else ():
        say(f"  {score(row):<48}{row.get('name') or row['task']}")
    say(f"Success: {score(report)}. Mean return: {report['means']['return']:.4g}.")
    if (samples := report["samples"]) > 1:
        names = [f"pass@{k}" for k in range(2, samples + 1) if k == samples or k.bit_count() == 1]
        passes = [f"{name}: {report['means'][name]:.1%}" for name in names if report["means"].get(name) is not None]
        say(f"That is avg@{samples}. {', '.join(passes)}.")
    name, differences = report["protocol"]["name"], report["protocol"]["departures"]
    say(f"Protocol: {name}, but with {'; '.join(differences)}." if differences else f"Protocol: {name}.")
    if errors := report["simulator_errors"]:
        say(f"Simulator errors: {errors}. Their episodes were redone, and none counts as a failure.")
    if bad := sum(episode.get("bad", False) for episode in report["episodes"]):
        say(f"Episodes ended by a value that is not a finite number: {bad}. Each counts as it stood then.")


def summarize(folder: RunFolder) -> None:
    """Print the success before and after a run, and where its files are."""
    lines = folder.metrics()
    evaluated = [line for line in lines if scores.evaluated(line)]
    figures = [("Training success", "success", ".1%"), ("Training return", "reward", ".3g")]
    if evaluated:
        figures = [(_label(folder, "success"), "eval/success", ".1%"), (_label(folder, "return"), "eval/return", ".3g")]
        figures.append(("Held-out loss", "eval/loss", ".3g"))
        figures.append(("Held-out KL to the teacher", "eval/teacher_kl", ".3g"))
        named = scores.named(evaluated[-1])
        if len(named) > _MOST_IN_A_SUMMARY:  # The report has each of the tasks.
            named = scores.sets(evaluated[-1])
        figures += [(_label(folder, f"success on {name}", name), f"eval/{name}/success", ".1%") for name in named]
    if failed := evaluated and sum(count for key, count in evaluated[-1].items() if key.endswith("/failed_episodes")):
        say(f"The last evaluation leaves out {failed} episodes, which could not be scored.")
    for label, key, form in figures:
        measured = [line for line in lines if line.get(key) is not None]
        if ends := measured[:1] + measured[1:][-1:]:
            say(f"{label}: " + ", ".join(f"{line[key]:{form}} at step {line['step']}" for line in ends) + ".")
    names = sorted(f"{path.name}/" if path.is_dir() else path.name for path in folder.path.glob("[!.]*"))
    say(f"Files are in {folder.path}: {', '.join(names)}")


def _label(folder: RunFolder, figure: str, name: str = "") -> str:
    if folder.is_held_out(name if name in folder.eval_sets() else ""):
        return f"Held-out {figure}"
    return f"Evaluated {figure}, from starts that training also sees"
