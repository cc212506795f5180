"""An evaluation: a fixed list of held-out episodes, each run once."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from triga.bad_values import BadValueLog, Flaw
from triga.batch import EpisodeTable
from triga.config import Config, EvalProtocol
from triga.results.folder import EVALUATION_FORMAT
from triga.results.intervals import wilson
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import evaluation_episodes
from triga.runner import outcomes
from triga.runner.collection import Rollout, run_episodes
from triga.training.protocol import Trainer
from triga.truncation import Truncation
from triga.workers.runtime import EvalSet, Runtime
from triga_envs import RunError, Spec

_HELD_OUT_DECISIONS = 1024
"""The decisions that a held-out loss may hold in memory, unless a training step has more."""
_MOST_UNSCORED = 0.1


class Unscored(RunError):
    """The error for an evaluation that has lost too many episodes. Those may be just the ones that the policy broke."""

    def __init__(self, failed: int, count: int) -> None:
        super().__init__(
            f"the evaluation has no score, since {failed} of its {count} episodes could not be scored. Where a reply "
            "of the policy's makes your code raise, return a low reward instead."
        )
        self.failed = failed


def own_and_named(config: Config, runtime: Runtime) -> list[EvalSet]:
    """Return the run's own evaluation, if its environment has tasks to succeed at, and then each of `eval.sets`."""
    has_own = config.env.rewarded and runtime.spec.eval
    return [*([EvalSet("", config, runtime.spec)] if has_own else []), *runtime.eval_sets]


async def evaluate(
    eval_set: EvalSet, runtime: Runtime, step: int, recordings: Path, bad_value_log: BadValueLog
) -> tuple[dict[str, Any], EpisodeTable]:
    """Return the contents of an evaluation file, and the episodes. Videos or transcripts go into `recordings`.

    An episode that meets a bad value cannot be replaced, so it ends there, and counts with what it had earned. One
    that could not be scored does not count, and many such raise `Unscored`.
    """
    config, spec = eval_set.config, eval_set.spec
    count = config.eval.episodes or spec.eval_episodes
    episodes = evaluation_episodes(spec, count, samples := config.eval.samples)
    attempt = episodes["number"] % samples
    # One episode of each task before a second of any, and one attempt at each episode before a second at any.
    shown = (attempt * count + episodes["seed"]).argsort(stable=True).tolist()
    shown = shown if config.eval.record_all else shown[: config.eval.record]
    record = {number: str(recordings.resolve() / f"episode_{number}") for number in shown}
    acting = Acting(config.eval_temperature, train=False, truncation=config.eval_truncation)
    rollout = await run_episodes(runtime, episodes, acting, record, eval_set.collectors)
    bad_value_log.note_episodes(f"evaluating step {step}", rollout.episodes, spec)
    return {"format": EVALUATION_FORMAT, "step": step, **_report(config, spec, count, rollout)}, rollout.episodes


def metric_name(eval_set: str, key: str) -> str:
    return f"eval/{eval_set}/{key}" if eval_set else f"eval/{key}"


def metrics(name: str, report: dict[str, Any]) -> dict[str, Any]:
    """Return what `metrics.jsonl` keeps of an evaluation, whose name is empty if it is the run's own."""
    by_subset = {f"{row['name']}/{key}": row[key] for row in report["subsets"] for key in ("success", "return")}
    return {metric_name(name, key): mean for key, mean in (by_subset | report["means"]).items()}


async def held_out_loss(config: Config, runtime: Runtime) -> float | None:
    """Return the imitation loss on the expert's held-out episodes, or None if all of them met a bad value."""
    spec = runtime.spec
    fitting = max(config.rollout.groups * config.rollout.group_size, _HELD_OUT_DECISIONS // (spec.max_decisions or 256))
    episodes = evaluation_episodes(spec, min(config.eval.episodes or spec.eval_episodes, fitting))
    demonstrations = await run_episodes(runtime, episodes, Acting(None, augment=False))
    if not demonstrations.trainable().any():
        return None
    return await runtime.on_batch(Trainer.imitation_loss, demonstrations.batch())


def _report(config: Config, spec: Spec, count: int, rollout: Rollout) -> dict[str, Any]:
    episodes = rollout.episodes[rollout.episodes.flaw != Flaw.FAILED]
    failed = len(rollout.episodes) - len(episodes)
    if not len(episodes) or failed > max(1, _MOST_UNSCORED * len(rollout.episodes)):
        raise Unscored(failed, len(rollout.episodes))
    results, tasks = outcomes.columns(episodes), episodes.task.tolist()
    if episodes.flaw.any():
        results["bad"] = episodes.flaw != Flaw.NONE
    columns = {
        "task": [spec.tasks[task] for task in tasks],
        "seed": episodes.seed.tolist(),
        **{name: column.tolist() for name, column in results.items()},
    }
    attempts = _attempts(spec, episodes)
    by_task: dict[int, list[list[bool]]] = {}
    for (task, _), successes in attempts.items():
        by_task.setdefault(task, []).append(successes)
    means = outcomes.means(results)
    counts = set(map(len, attempts.values()))
    samples = counts.pop() if len(counts) == 1 else config.eval.samples
    if samples > 1:
        means[f"avg@{samples}"] = means["success"]
        whole = [own for own in attempts.values() if len(own) >= samples]  # Each k is of the same episodes.
        means |= {f"pass@{k}": pass_at(k, whole) for k in range(1, samples + 1)}
    protocol = _protocol(config, spec, count)
    if failed:
        means["failed_episodes"] = failed
        protocol["departures"].append(f"{failed} episodes left out, which could not be scored")
    return {
        **_score(attempts.values()),
        "samples": samples,
        "temperature": config.eval_temperature,
        "protocol": protocol,
        "simulator": dict(spec.about),
        "simulator_errors": rollout.restarts,
        "means": means,
        "subsets": [
            {"name": name, **_score(_attempts(spec, own).values()), "return": float(own.total_reward.mean())}
            for name, own in outcomes.by_subset(spec, episodes).items()
        ],
        "tasks": [
            {
                "task": spec.tasks[task],
                **_score(own),
                "horizon": spec.horizons[task] if spec.horizons else None,
            }
            for task, own in by_task.items()
        ],
        "episodes": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
    }


def _attempts(spec: Spec, episodes: EpisodeTable) -> dict[tuple[int, int], list[bool]]:
    """Return the successes of all attempts at each task and seed. A task that repeats another counts as that one."""
    attempts: dict[tuple[int, int], list[bool]] = {}
    for task, seed, success in zip(
        episodes.task.tolist(), episodes.seed.tolist(), episodes.success.tolist(), strict=True
    ):
        attempts.setdefault((spec.repeats.get(task, task), seed), []).append(success)
    return attempts


def pass_at(k: int, attempts: Collection[Sequence[bool]]) -> float | None:
    """Return the chance that any of k attempts succeeds, by Chen and others' unbiased estimate (2021)."""
    counts = [(len(own), sum(own)) for own in attempts if len(own) >= k]
    chances = [1 - math.comb(made - successes, k) / math.comb(made, k) for made, successes in counts]
    return math.fsum(chances) / len(chances) if chances else None


def _score(attempts: Collection[Sequence[bool]]) -> dict[str, Any]:
    """Return the success rate of the attempts at some episodes, with its 95% interval.

    Attempts at one episode are not independent, so the interval counts them as one.
    """
    successes, count = sum(map(sum, attempts)), sum(map(len, attempts))
    interval = wilson(successes * len(attempts) / count, len(attempts))
    return {"success": successes / count, "successes": successes, "count": count, "interval": interval}


def _protocol(config: Config, spec: Spec, count: int) -> dict[str, Any]:
    """Return how this was measured, and each way in which that differs from what the protocol's name promises."""
    protocol = config.protocol or EvalProtocol("default")
    differences = [*config.env.benchmark_differences(protocol), *spec.benchmark_differences]
    if count != spec.eval_episodes:
        differences.append(f"eval.episodes={count} in place of {spec.eval_episodes}")
    if config.eval_temperature != protocol.temperature:
        differences.append(f"eval.temperature={config.eval_temperature}")
    if truncation := config.eval_truncation:
        changed = {key: value for key, value in vars(truncation).items() if value != getattr(Truncation(), key)}
        differences += [f"eval.{key}={value}" for key, value in changed.items()]
    if not spec.held_out:
        differences.append("starts that training also sees, so it is not held out")
    settings = {"held_out": spec.held_out, "chunk": spec.chunk, **config.env_settings}
    return {"name": protocol.name, "departures": differences, **settings}
