"""Time the host's own work for a LIBERO decision at full size, in a batch of 64, with the GPU's share left out.

usage: .venv/bin/python benchmarks/host_work.py

Frames go from simulators' processes through the collector and the engine into a batch, as in a run. The simulator
only hands over a frame that it has, and what a GPU would compute is looked up. A copy stands in for each transfer.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from gpu import checkpoints, ours_vla
from gpu.job import Job
from gpu.still_libero import StillLibero

from triga import builders
from triga.device import Compute
from triga.rollout.collector import Collector
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga.workers import roles
from triga_embodied.vla.robot import adapter, images
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import Rules

SLOTS, PROCESSES, TURNS = 64, 2, 12
RECIPES = {
    "libero_ppo_pi0": checkpoints.pi0,
    "libero_ppo_openvla_oft": checkpoints.openvla,
    "libero_ppo_openvla": checkpoints.openvla,
}


def once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that always gives what this one gave first."""
    results = []

    def looked_up(*args: Any) -> Any:
        if not results:
            results.append(function(*args))
        return results[0]

    return looked_up


def processor_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


async def milliseconds(recipe: str, job: Job) -> float:
    config = ours_vla._load_config(job, recipe)
    cameras, chunk = config.policy.cameras, config.env.chunk
    make = partial(StillLibero, cameras)
    env = await ProcessEnv.start(make, Rules(chunk=chunk, max_steps=chunk * TURNS), SLOTS, PROCESSES)
    compute = Compute(torch.device("cpu"), torch.float32)
    policy = roles.build_engine_policy(config, env.spec, compute)
    policy.run_decide = once(policy.run_decide)
    pinned = once(torch.clone)
    with (
        patch.object(adapter, "upload", lambda frames, device: pinned(frames).copy_(frames)),
        patch.dict(images.RESIZES, {name: once(resize) for name, resize in images.RESIZES.items()}),
        patch.object(images, "crop", once(images.crop)),
    ):
        policy.robot._rotates &= bool(policy.robot.host_cameras)  # Other frames are turned on the GPU.
        collector = Collector(env, builders.engine(config).build(policy, compute), range(SLOTS), SLOTS)
        episodes = training_episodes(env.spec, 0, 1, torch.arange(SLOTS))
        await collector.run(episodes, Acting(1.0))
        began = processor_seconds()
        await collector.run(episodes, Acting(1.0))
        spent = processor_seconds() - began
    await env.close()
    return 1e3 * spent / (SLOTS * TURNS)


def main() -> None:
    torch.set_num_threads(1)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    print("| Recipe | Milliseconds of one core, a decision |\n|---|---|")
    for recipe, write in RECIPES.items():
        with tempfile.TemporaryDirectory(prefix="triga-benchmark-") as folder:
            job = Job(folder, folder, True, [], {})
            write(job)
            print(f"| `{recipe}` | {asyncio.run(milliseconds(recipe, job)):.2f} |", flush=True)


if __name__ == "__main__":
    main()
