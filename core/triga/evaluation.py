"""An evaluation: a fixed list of held-out episodes, each run once."""

import math
from pathlib import Path
from typing import Any

from triga.config import Config
from triga.rollout import run_episodes
from triga.runtime import Runtime
from triga.schedule import evaluation_episodes

FORMAT = 1


def wilson(successes: int, count: int, z: float = 1.959964) -> tuple[float, float]:
    """A 95% interval for a success rate."""
    centre = (successes + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(successes * (count - successes) / count + z**2 / 4) / (count + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


async def evaluate(config: Config, runtime: Runtime, step: int, recordings: Path) -> dict[str, Any]:
    """The contents of an evaluation file. Videos or transcripts go into the folder `recordings`."""
    spec, settings = runtime.spec, config.eval
    count = settings.episodes or spec.eval_episodes
    record = {number: str(recordings.resolve() / f"episode_{number}") for number in range(min(count, settings.record))}
    rollout = await run_episodes(
        runtime, evaluation_episodes(spec, count), settings.temperature, train=False, record=record
    )
    outcomes = rollout.outcomes()
    columns = {
        "task": [spec.tasks[task] for task in rollout.episodes["task"].tolist()],
        "seed": rollout.episodes["seed"].tolist(),
        **{name: column.tolist() for name, column in outcomes.items()},
    }
    return {
        "format": FORMAT,
        "step": step,
        "success": sum(columns["success"]) / count,
        "interval": wilson(sum(columns["success"]), count),
        "temperature": settings.temperature,
        "means": {name: sum(columns[name]) / count for name in outcomes},
        "episodes": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
    }
