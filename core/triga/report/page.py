"""Writing the report: for one run as it goes, or for several to compare."""

import base64
import logging
import os
import time
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from triga import progress
from triga.config import ROLES
from triga.folder import RunFolder, write_atomically
from triga.intervals import wilson
from triga.report import advice, charts
from triga.report.charts import Point
from triga.report.runs import Run
from triga_envs import UserError

log = logging.getLogger(__name__)

_SHARES = {"eval/success": "Held-out success", "success": "Training success"}
_SHARES |= {"flat_groups": "Flat groups", "cut_off": "Answers cut off"}
_CURVES = {"reward": "Reward", "length": "Length", "loss/policy": "Policy loss", "loss/value": "Value loss"}
_CURVES |= {"entropy": "Entropy", "grad_norm": "Gradient norm", "clip_fraction": "Clipped tokens, as a share"}
_CURVES |= {"logprob_gap": "Log-prob gap", "time/step": "Seconds a step"}
_MOST_SHOWN, _MOST_TASKS, _VIDEO_BYTES = 8, 200, 12 * 2**20


@cache
def _template() -> jinja2.Template:
    """Everything but the charts is escaped."""
    return jinja2.Template((resources.files(__package__) / "page.html").read_text("utf-8"), autoescape=True)


def _points(run: Run, key: str) -> Iterator[Point]:
    for line in (line for line in run.lines if line.get(key) is not None):
        value, count = line[key], 0
        if key == "success":
            count = max(1, line["episodes"] // run.settings["rollout.group_size"])
        elif key == "eval/success" and run.evaluations:
            count = run.evaluations[-1]["count"] // run.evaluations[-1].get("samples", 1)
        yield Point(line["step"], value, *(wilson(value * count, count) if count else (value, value)))


def _videos(run: Run, report: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each with its episode's record, for as many as fit."""
    clips, room = [], _VIDEO_BYTES
    for path in run.recordings(report["step"], ".mp4")[:_MOST_SHOWN]:
        if (room := room - path.stat().st_size) >= 0:
            episode = report["episodes"][int(path.stem.removeprefix("episode_"))]
            clips.append((episode, base64.b64encode(path.read_bytes()).decode()))
    return clips


def write(runs: Sequence[Run], path: Path) -> None:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in ("defaults", "run.dir"))
    page = _template().render(
        runs=runs,
        charts=[
            charts.chart(title, [list(_points(run, key)) for run in runs], share=key in _SHARES)
            for key, title in (_SHARES | _CURVES).items()
        ],
        differences=[key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)],
        phases=("warmup", "collect", "train", "sync", "eval"),
        roles=ROLES,
        colours=charts.COLOURS,
        warnings=advice.warnings,
        videos=_videos,
        most_shown=_MOST_SHOWN,
        most_tasks=_MOST_TASKS,
    )
    write_atomically(path, page.encode(errors="replace").decode())


def command(targets: Sequence[str], to: str | None) -> None:
    """`triga report`. Runs are named by what their paths do not share."""
    folders = [RunFolder(Path(target)) for target in targets]
    paths = [folder.path.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    runs = [Run.read(folder, str(path.relative_to(shared))) for folder, path in zip(folders, paths, strict=True)]
    file = Path(to).expanduser() if to else folders[0].report_file if len(runs) == 1 else Path("comparison.html")
    if file.suffix != ".html":
        raise UserError(f"--to {to} must name an .html file.")
    try:
        write(runs, file)
    except (OSError, ValueError) as error:
        raise UserError(f"{file} could not be made: {error}") from None
    for run in runs:
        for warning in advice.warnings(run):
            progress.say(f"{run.name}: {warning}")
    print(file)


class Refresher:
    """Keeps a run's own report current, in at most a hundredth of its time. A failure never stops the run."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._due, self._warned = folder, 0.0, False

    def __call__(self, *, now: bool = False) -> None:
        if not now and time.monotonic() < self._due:
            return
        started = time.monotonic()
        try:
            write([Run.read(self._folder, self._folder.path.resolve().name)], self._folder.report_file)
        except Exception as error:
            if not self._warned:
                log.warning(f"{self._folder.report_file} could not be written: {error!r}")
            self._warned = True
        self._due = time.monotonic() + 100 * (time.monotonic() - started)
