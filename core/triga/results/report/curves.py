"""Which curves a report draws, and their points: one run's, or the mean and the range of several seeds'."""

import itertools
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from triga.results import scores
from triga.results.intervals import wilson
from triga.results.report.charts import MOST_POINTS, Point
from triga.results.report.runs import RunSummary

_MOST_CHARTS = 60
"""The most charts in one section."""


class Metric(NamedTuple):
    """A metric that the report draws, with its title and its scale."""

    key: str
    title: str
    share: bool = False
    """Whether it lies between 0 and 1."""
    floor: float = -math.inf
    """Lower values are drawn as this one, so that a few cannot flatten the curve."""


_RESULTS = [
    Metric("eval/success", "Held-out success", share=True),
    Metric("eval/return", "Held-out return"),
    Metric("eval/loss", "Held-out loss"),
    Metric("eval/teacher_kl", "Held-out KL to the teacher"),
    Metric("teacher_kl", "KL to the teacher"),
    Metric("success", "Training success", share=True),
    Metric("reward", "Reward"),
    Metric("length", "Length"),
    Metric("flat_groups", "Flat groups", share=True),
    Metric("cut_off", "Answers cut off", share=True),
    Metric("no_answer", "Completions with no answer", share=True),
]
_POLICY = [
    Metric("loss/policy", "Policy loss"),
    Metric("entropy", "Entropy"),
    Metric("actor/entropy", "The actor's entropy"),
    Metric("alpha", "Alpha, the weight of the entropy"),
    Metric("approx_kl", "Approximate KL"),
    Metric("clip_fraction", "Clipped tokens, as a share"),
    Metric("grad_norm", "Gradient norm"),
    Metric("action/std", "The actions' standard deviation"),
    Metric("action/saturated", "Saturated actions", share=True),
    Metric("logprob_gap", "Log-prob gap"),
    Metric("bad_episodes", "Episodes left out for a bad value"),
    Metric("skipped_updates", "Updates skipped"),
]
_CRITIC = [
    Metric("explained_variance", "Explained variance, from -1 up", floor=-1),
    Metric("loss/value", "Value loss"),
    Metric("loss/critic", "The critics' loss"),
    Metric("value/mean", "Mean value"),
    Metric("return/mean", "Mean return"),
    Metric("return/std", "The returns' standard deviation"),
    Metric("advantage/std", "The advantages' standard deviation"),
    Metric("replay/gb", "The replay buffer, in GB"),
]
_SPEED = [
    Metric("time/step", "Seconds a step"),
    Metric("perf/tokens_per_s", "Tokens a second"),
    Metric("perf/env_steps_per_s", "Environment steps a second"),
]
_DEVICE = [
    Metric("perf/mfu", "Model FLOPs utilisation in training"),
    Metric("perf/peak_gpu_gb", "Peak GPU memory, in GB"),
    Metric("perf/compilations", "New compiled graphs and captures"),
]
"""These are drawn only if they are not all zero, as they are for a plain run on a CPU."""


def sections(runs: Sequence[RunSummary]) -> Iterator[tuple[str, list[Metric]]]:
    """Yield each section's title, and those of its metrics that any of the runs has."""
    keys = dict.fromkeys(itertools.chain.from_iterable(line for run in runs for line in run.lines))
    held_out, trained = scores.named(keys), scores.named(keys, "task")
    sets = scores.sets(keys)
    by_set = [
        Metric(f"eval/{name}/{figure}", f"{name}: held-out {figure}", share=figure == "success")
        for name in sets
        for figure in ("success", "return")
    ]
    by_task = [
        Metric(f"eval/{name}/success", f"{name}: held-out success", True) for name in held_out if name not in sets
    ]
    in_training = [Metric(f"task/{name}/success", f"{name}: training success", True) for name in trained]
    on_device = [metric for metric in _DEVICE if any(any(run.values(metric.key)) for run in runs)]
    listed = {
        "Results": _RESULTS[:3] + by_set + _RESULTS[3:],
        "Held-out, by task or source": by_task,
        "Training, by task or source": in_training,
        "The policy": _POLICY,
        "Returns and the critic": _CRITIC,
        "From the environment": [Metric(key, key) for key in keys if key.startswith(("info/", "reward/"))],
        "Speed": _SPEED + on_device,
    }
    for title, metrics in listed.items():
        present = [metric for metric in metrics if metric.key in keys]
        if len(present) > _MOST_CHARTS:
            title += f": the first {_MOST_CHARTS} of {len(present)}"
        if present:
            yield title, present[:_MOST_CHARTS]


def points(seeds: Sequence[RunSummary], key: str) -> list[Point]:
    """Return an experiment's curve by step. A long one is thinned to the means of neighbours.

    One run's band is the interval of a success rate. That of several is their range, at the steps that all have.
    """
    if len(seeds) == 1:
        lines = [line for line in seeds[0].lines if line.get(key) is not None]
        steps, values = _thinned([line["step"] for line in lines]), _thinned([line[key] for line in lines])
        counts = _thinned(_episode_counts(seeds[0], key, lines))
        bands = (
            wilson(value * count, count) if count else (value, value)
            for value, count in zip(values, counts, strict=True)
        )
        return [Point(step, value, *band) for step, value, band in zip(steps, values, bands, strict=True)]
    by_seed = [{line["step"]: line[key] for line in run.lines if line.get(key) is not None} for run in seeds]
    by_seed = [each for each in by_seed if each]
    shared = sorted(set.intersection(*map(set, by_seed))) if by_seed else []
    columns = [_thinned([each[step] for step in shared]) for each in by_seed]
    return [Point(step, fmean(at), min(at), max(at)) for step, *at in zip(_thinned(shared), *columns, strict=True)]


def experience(seeds: Sequence[RunSummary], key: str) -> dict[int, float]:
    """Return the `env_steps` or `tokens` collected up to each step, as a mean over the seeds that got there."""
    totals: dict[int, list[float]] = {0: [0]}
    for run in seeds:
        running = itertools.accumulate(line.get(key, 0) for line in run.lines)
        for line, total in zip(run.lines, running, strict=True):
            totals.setdefault(line["step"], []).append(total)
    return {step: sum(each) / len(each) for step, each in totals.items()}


def _thinned(values: Sequence[float]) -> list[float]:
    size = math.ceil(len(values) / MOST_POINTS) or 1
    return [sum(near := values[at : at + size]) / len(near) for at in range(0, len(values), size)]


def _episode_counts(run: RunSummary, key: str, lines: Sequence[dict]) -> list[float]:
    """Return how many independent episodes each line's success rate is over, or zeros if that is not known."""
    if key == "success":
        return [max(1, line["episodes"] // run.settings["rollout.group_size"]) for line in lines]
    for report in reversed(run.evaluations):
        prefix = f"eval/{report['set']}/" if report["set"] else "eval/"
        rows = {"success": report} | {f"{row['name']}/success": row for row in report.get("subsets", [])}
        if key.startswith(prefix) and (row := rows.get(key.removeprefix(prefix))):
            return [row["count"] // report.get("samples", 1)] * len(lines)
    return [0] * len(lines)
