"""Writing the report: for one run as it goes, or for several to compare."""

import base64
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from itertools import chain, count, cycle
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import jinja2

from triga.config import ALL_ROLES
from triga.results import progress, scores
from triga.results.files import write_atomically
from triga.results.folder import TRAINING_SAMPLES
from triga.results.report import advice, charts, curves
from triga.results.report.runs import Evaluation, RunSummary, by_experiment, read_all
from triga_envs import RunError, UserError

_MOST_SHOWN, _MOST_TASKS, _VIDEO_BYTES = 8, 200, 12 * 2**20
_OPENING = re.compile(r'<!doctype html>\n<html lang="en">\n(<.*\n)*?<title>.* · Triga</title>'.encode())


class Section(NamedTuple):
    """A titled group of the report's charts."""

    title: str
    by_step: list[str]
    by_experience: list[str]
    """The same charts, over environment steps or tokens."""


@cache
def _template() -> jinja2.Template:
    """Return the page's template, which escapes everything but the charts."""
    return jinja2.Template((resources.files(__package__) / "page.html").read_text("utf-8"), autoescape=True)


def _labelled(title: str, runs: Sequence[RunSummary]) -> str:
    """Call an evaluation held out only if all of these runs' are."""
    if all(report["protocol"].get("held_out", True) for run in runs for report in run.evaluations):
        return title
    return title.replace("Held-out", "Evaluated").replace("held-out", "evaluated")


def _sections(experiments: Sequence[Sequence[RunSummary]], experience_key: str) -> Iterator[Section]:
    totals = [curves.experience(seeds, experience_key) for seeds in experiments]
    runs = [run for seeds in experiments for run in seeds]
    for title, metrics in curves.sections(runs):
        section = Section(_labelled(title, runs), [], [])
        for metric in metrics:
            by_step = [
                [point.raised_to(metric.floor) for point in curves.points(seeds, metric.key)] for seeds in experiments
            ]
            by_experience = [
                [point._replace(x=total.get(round(point.x), 0)) for point in curve]
                for curve, total in zip(by_step, totals, strict=True)
            ]
            label = _labelled(metric.title, runs)
            section.by_step.append(charts.chart(label, by_step, share=metric.share))
            section.by_experience.append(charts.chart(label, by_experience, share=metric.share))
        yield section


def _over_seeds(seeds: Sequence[RunSummary]) -> Iterator[tuple[str, int, str]]:
    """Yield the label, the step and the figures of each evaluation, at the last step at which all seeds had one."""
    by_seed = [{line["step"]: line for line in run.lines if scores.evaluated(line)} for run in seeds]
    if (step := max(set.intersection(*map(set, by_seed)), default=None)) is None:
        return
    lines = [each[step] for each in by_seed]
    keys = {"Success": "eval/success", "Return": "eval/return", "Loss": "eval/loss"}
    keys |= {f"Success on {name}": f"eval/{name}/success" for name in scores.named(lines[0])[:_MOST_SHOWN]}
    for label, key in keys.items():
        if all(line.get(key) is not None for line in lines):
            values, form = [line[key] for line in lines], ".1%" if key.endswith("success") else ".4g"
            spread = f" ± {stdev(values):{form}} ({min(values):{form}} to {max(values):{form}})" if values[1:] else ""
            yield label, step, f"{fmean(values):{form}}{spread}"


def _videos(run: RunSummary, place: str, report: Evaluation | None = None) -> list[tuple[dict[str, Any] | None, str]]:
    """Give as many of a folder's videos as fit in the report, each with its record if it is an evaluation's."""
    clips, room = [], _VIDEO_BYTES
    for path in run.recordings(place, ".mp4")[:_MOST_SHOWN]:
        if (room := room - path.stat().st_size) >= 0:
            episode = report["episodes"][int(path.stem.removeprefix("episode_"))] if report else None
            clips.append((episode, base64.b64encode(path.read_bytes()).decode()))
    return clips


def _training_samples(run: RunSummary) -> dict[int, str]:
    """Return the places of the first and the last sample of training episodes, by step."""
    steps = list(run.folder.training_samples())
    return {step: f"{TRAINING_SAMPLES}/step_{step}" for step in steps[:1] + steps[-1:]}


def _is_vacant(path: Path) -> bool:
    """Whether a report may be written here: there is nothing, or an earlier report."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return bool(_OPENING.match(file.read(2**16)))


def write(runs: Sequence[RunSummary], path: Path) -> None:
    if not _is_vacant(path):
        raise UserError(f"{path} is there already, and is not a report of Triga's. Name another file with --to.")
    experiments = by_experiment(runs)
    tried = [seeds[0].experiment for seeds in experiments]
    keys = dict.fromkeys(key for settings in tried for key in settings)
    counts_tokens = all(run.is_text for run in runs)
    page = _template().render(
        runs=runs,
        experiments=experiments,
        held_out=_labelled("Held-out", runs),
        over_seeds=_over_seeds,
        sections=_sections(experiments, "tokens" if counts_tokens else "env_steps"),
        experience="tokens" if counts_tokens else "environment steps",
        differences=[key for key in keys if any(settings.get(key) != tried[0].get(key) for settings in tried)],
        phases=("warmup", "collect", "train", "sync", "eval"),
        roles=ALL_ROLES,
        colours={run.name: colour for seeds, colour in zip(experiments, cycle(charts.COLOURS)) for run in seeds},
        warnings=advice.warnings,
        videos=_videos,
        training_samples=_training_samples,
        most_shown=_MOST_SHOWN,
        most_tasks=_MOST_TASKS,
    )
    write_atomically(path, page.encode(errors="replace").decode())


def write_for(targets: Sequence[str], to: str | None = None) -> tuple[Path, list[RunSummary]]:
    """Write the report of some runs or sweeps. Return its file, and the runs."""
    runs = read_all(targets)
    usual = Path(targets[0], "report.html") if len(targets) == 1 else Path("comparison.html")
    numbered = (usual.with_stem(f"{usual.stem}_{number}") for number in count(2))
    file = Path(to or next(filter(_is_vacant, chain([usual.expanduser()], numbered)))).expanduser()
    if file.suffix != ".html":
        raise UserError(f"--to {to} must name an .html file.")
    try:
        write(runs, file)
    except (OSError, ValueError, RunError) as error:
        raise UserError(f"{file} could not be made: {error}") from None
    return file, runs


def command(targets: Sequence[str], to: str | None) -> None:
    """Run `triga report`."""
    file, runs = write_for(targets, to)
    for seeds in (seeds for seeds in by_experiment(runs) if len(seeds) > 1):
        for label, step, figures in _over_seeds(seeds):
            progress.say(f"Runs {', '.join(run.name for run in seeds)}: {label} at step {step}: {figures}")
    for run in runs:
        for warning in advice.warnings(run):
            progress.say(f"{run.name}: {warning}")
    print(file)
