"""An evaluation: a fixed list of held-out episodes, each run once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triga.bad_values import BadValueLog, Flaw
from triga.batch import EpisodeTable
from triga.config import Config, EvalProtocol
from triga.rollout.schedule import evaluation_episodes
from triga.run.folder import EVALUATION_FORMAT
from triga.run.intervals import wilson
from triga.runner.collection import run_episodes
from triga.runtime.workers import Runtime
from triga_envs import Spec


async def evaluate(
    config: Config, runtime: Runtime, step: int, recordings: Path, bad_value_log: BadValueLog
) -> tuple[dict[str, Any], EpisodeTable]:
    """Return the contents of an evaluation file, and the episodes. Videos or transcripts go into `recordings`.

    An episode that meets a bad value cannot be replaced, so it ends there, and counts with what it had earned.
    """
    spec, count = runtime.spec, config.eval.episodes or runtime.spec.eval_episodes
    episodes = evaluation_episodes(spec, count, samples := config.eval.samples)
    attempt = episodes["number"] % samples
    # One episode of each task before a second of any, and one attempt at each episode before a second at any.
    shown = (attempt * count + episodes["seed"]).argsort(stable=True)[: config.eval.record].tolist()
    record = {number: str(recordings.resolve() / f"episode_{number}") for number in shown}
    rollout = await run_episodes(runtime, episodes, config.eval_temperature, train=False, record=record)
    outcomes, tasks = rollout.outcomes(flawed_too=True), rollout.episodes.task.tolist()
    bad_value_log.note_episodes(f"evaluating step {step}", rollout.episodes)
    if rollout.bad_count:
        outcomes["bad"] = rollout.episodes.flaw != Flaw.NONE
    columns = {
        "task": [spec.tasks[task] for task in tasks],
        "seed": rollout.episodes.seed.tolist(),
        **{name: column.tolist() for name, column in outcomes.items()},
    }
    by_task: dict[int, list[bool]] = {}
    for task, success in zip(tasks, columns["success"], strict=True):
        by_task.setdefault(task, []).append(success)
    means = {name: sum(columns[name]) / len(tasks) for name in outcomes}
    if samples > 1:
        solved = outcomes["success"].view(count, samples).any(1)
        means |= {f"avg@{samples}": means["success"], f"pass@{samples}": int(solved.sum()) / count}
    report = {
        "format": EVALUATION_FORMAT,
        "step": step,
        **_score(columns["success"], samples),
        "samples": samples,
        "temperature": config.eval_temperature,
        "protocol": _protocol(config, spec, count),
        "simulator": dict(spec.about),
        "simulator_errors": rollout.restarts,
        "means": means,
        "tasks": [
            {
                "task": spec.tasks[task],
                **_score(results, samples),
                "horizon": spec.horizons[task] if spec.horizons else None,
            }
            for task, results in by_task.items()
        ],
        "episodes": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
    }
    return report, rollout.episodes


def _score(results: Sequence[bool], samples: int) -> dict[str, Any]:
    """Return the success rate of some attempts, with its 95% interval.

    Attempts at one episode are not independent, so the interval counts them as one.
    """
    successes, count = sum(results), len(results)
    interval = wilson(successes / samples, count // samples)
    return {"success": successes / count, "successes": successes, "count": count, "interval": interval}


def _protocol(config: Config, spec: Spec, count: int) -> dict[str, Any]:
    """Return how this was measured, and each way in which that differs from what the protocol's name promises."""
    protocol = config.protocol or EvalProtocol("default")
    departures = [*config.env.departures(protocol), *spec.departures]
    if count != spec.eval_episodes:
        departures.append(f"eval.episodes={count} in place of {spec.eval_episodes}")
    if config.eval_temperature != protocol.temperature:
        departures.append(f"eval.temperature={config.eval_temperature}")
    return {"name": protocol.name, "departures": departures, "chunk": spec.chunk, **config.env_settings}
