"""Writing the report: for one run as it goes, or for several to compare."""

import base64
import os
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from triga.config import ROLES
from triga.run import progress
from triga.run.files import write_atomically
from triga.run.folder import RunFolder
from triga.run.intervals import wilson
from triga.run.report import advice, charts
from triga.run.report.charts import Point
from triga.run.report.runs import Run
from triga_envs import RunError, UserError

_SHARES = {"eval/success": "Held-out success", "success": "Training success"}
_SHARES |= {"flat_groups": "Flat groups", "cut_off": "Answers cut off"}
_CURVES = {"reward": "Reward", "length": "Length", "loss/policy": "Policy loss", "loss/value": "Value loss"}
_CURVES |= {"entropy": "Entropy", "grad_norm": "Gradient norm", "clip_fraction": "Clipped tokens, as a share"}
_CURVES |= {"logprob_gap": "Log-prob gap", "time/step": "Seconds a step"}
_CURVES |= {"perf/tokens_per_s": "Tokens a second", "perf/env_steps_per_s": "Environment steps a second"}
_CURVES |= {"bad_episodes": "Episodes left out for a bad value", "skipped_updates": "Updates skipped"}
_TUNING = {"perf/mfu": "Model FLOPs utilisation in training", "perf/peak_gpu_gb": "Peak GPU memory, in GB"}
_TUNING |= {"perf/compilations": "New compiled graphs and captures"}
"""These are drawn only if they are not all zero, as they are for a plain run on a CPU."""
_MOST_SHOWN, _MOST_TASKS, _VIDEO_BYTES = 8, 200, 12 * 2**20


@cache
def _template() -> jinja2.Template:
    """Return the page's template, which escapes everything but the charts."""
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
    """Give as many of an evaluation's videos as fit in the report, each with its episode's record."""
    clips, room = [], _VIDEO_BYTES
    for path in run.recordings(report["step"], ".mp4")[:_MOST_SHOWN]:
        if (room := room - path.stat().st_size) >= 0:
            episode = report["episodes"][int(path.stem.removeprefix("episode_"))]
            clips.append((episode, base64.b64encode(path.read_bytes()).decode()))
    return clips


def write(runs: Sequence[Run], path: Path) -> None:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in ("defaults", "run.dir"))
    tuning = {key: title for key, title in _TUNING.items() if any(any(run.values(key)) for run in runs)}
    page = _template().render(
        runs=runs,
        charts=[
            charts.chart(title, [list(_points(run, key)) for run in runs], share=key in _SHARES)
            for key, title in (_SHARES | _CURVES | tuning).items()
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
    """Run `triga report`. Each run is named by the part of its path that the others do not share."""
    folders = [RunFolder(Path(target)) for target in targets]
    paths = [folder.path.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    runs = [Run.read(folder, str(path.relative_to(shared))) for folder, path in zip(folders, paths, strict=True)]
    file = Path(to).expanduser() if to else folders[0].report_file if len(runs) == 1 else Path("comparison.html")
    if file.suffix != ".html":
        raise UserError(f"--to {to} must name an .html file.")
    try:
        write(runs, file)
    except (OSError, ValueError, RunError) as error:
        raise UserError(f"{file} could not be made: {error}") from None
    for run in runs:
        for warning in advice.warnings(run):
            progress.say(f"{run.name}: {warning}")
    print(file)
