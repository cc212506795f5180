"""One LIBERO episode in Triga, against stock LIBERO as OpenVLA's script drives it, with frames and without.

usage: python benchmarks/libero_episode.py [--rounds N]

Both run the same 220 actions after 10 settle steps, and they take turns. With frames, both render two 256 px cameras
with every core, and Triga runs in its process host. Without, neither has a camera, as if a GPU made frames free.
Building the scene is left out, and the reset is timed apart. It fails unless both see the same first frames and states.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from triga_envs import Starts, machine
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks
from triga_envs.host.child import ProcessOptions
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import Rules

TASK, STEPS, CHUNK = "libero_spatial/0", 220, 8
COMPARED = 4
"""How many of the policy's observations are compared. Later, contacts can make rounding errors grow."""


class Episode(NamedTuple):
    reset_seconds: float
    step_seconds: float
    seen: np.ndarray
    """For each decision, its frames or else the simulator's positions."""


def actions() -> np.ndarray:
    """[chunks, 8, 7]: a smooth wander. The time limit cuts the last chunk."""
    moves = np.random.default_rng(0).uniform(-0.4, 0.4, (-(-STEPS // CHUNK), 1, 7))
    return moves.repeat(CHUNK, 1).astype(np.float32)


def stock(frames: bool) -> Episode:
    with tempfile.TemporaryDirectory() as settings:
        os.environ.update(MUJOCO_GL="egl", LIBERO_CONFIG_PATH=settings)
        os.dup2(2, 1)
        from libero.libero.envs.env_wrapper import ControlEnv
    (task,) = tasks.select(TASK)
    cameras = {"use_camera_obs": frames, "has_offscreen_renderer": frames, "camera_heights": 256, "camera_widths": 256}
    env = ControlEnv(bddl_file_name=str(task.definition), **cameras)
    env.step([0] * 7)  # compiles robosuite's controller
    env.seed(0)

    def look(obs: dict) -> np.ndarray:
        return np.array([obs["agentview_image"], obs["robot0_eye_in_hand_image"]] if frames else env.sim.data.qpos)

    started = time.perf_counter()
    env.reset()
    env.set_init_state(task.initial_states()[0])
    seen = [look([env.step([0, 0, 0, 0, 0, 0, -1])[0] for _ in range(10)][-1])]
    settled = time.perf_counter()
    for step, action in enumerate(actions().reshape(-1, 7)[:STEPS], 1):
        obs = env.step(action.tolist())[0]
        seen += [look(obs)] if step % CHUNK == 0 or step == STEPS else []
    ended = time.perf_counter()
    env.close()
    return Episode(settled - started, ended - settled, np.array(seen))


async def hosted() -> Episode:
    launch = ProcessOptions(gpu=machine.gpu_count() > 0, threads=machine.cpu_count())
    env = await ProcessEnv.start(partial(libero.make, TASK), Rules(CHUNK), 1, 1, launch)
    slot, started = np.zeros(1, dtype=np.int64), time.perf_counter()
    seen = [await env.reset(slot, Starts(slot, slot, {}))]
    settled = time.perf_counter()
    for chunk in actions():
        seen.append((await env.step(slot, chunk[None])).obs)
    ended = time.perf_counter()
    await env.close()
    frames = np.array([(obs["image"][0], obs["wrist_image"][0]) for obs in seen])
    return Episode(settled - started, ended - settled, frames)


def triga(frames: bool) -> Episode:
    if frames:
        return asyncio.run(hosted())
    simulator = libero.make(TASK)
    simulator.reset(0, 1)  # builds the scene, and loads the compiled step
    started = time.perf_counter()
    simulator.reset(0, 0)
    seen = [simulator.state.qpos]
    settled = time.perf_counter()
    for step, action in enumerate(actions().reshape(-1, 7)[:STEPS], 1):
        simulator.step(action)
        seen += [simulator.state.qpos] if step % CHUNK == 0 or step == STEPS else []
    return Episode(settled - started, time.perf_counter() - settled, np.array(seen))


def apart(side: Callable[[bool], Episode], frames: bool) -> Episode:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(side, frames).result()


def compare(frames: bool, rounds: int) -> None:
    print("With frames:" if frames else "With frames left out:")
    ratios: dict[str, list[float]] = {"the 220 steps": [], "the episode with its reset": []}
    for number in range(1, rounds + 1):
        theirs, ours = apart(stock, frames), apart(triga, frames)
        error = np.abs(ours.seen[:COMPARED].astype(float) - theirs.seen[:COMPARED]).mean()
        if error > (0.01 if frames else 1e-9) or len(np.unique(ours.seen, axis=0)) < len(ours.seen):
            raise SystemExit(f"What Triga sees differs from stock LIBERO's by {error:.2g}, or does not move.")
        sides = {"stock": theirs, "Triga": ours}.items()
        times = (f"{name} {side.reset_seconds:.2f} + {side.step_seconds:.2f} s" for name, side in sides)
        print(f"Round {number}, reset + steps: {', '.join(times)}. The mean difference is {error:.1g}.")
        ratios["the 220 steps"].append(theirs.step_seconds / ours.step_seconds)
        ratios["the episode with its reset"].append(sum(theirs[:2]) / sum(ours[:2]))
    for name, values in ratios.items():
        print(f"Triga runs {name} {statistics.median(values):.1f}x as fast ({min(values):.1f} to {max(values):.1f}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compare(frames=False, rounds=rounds)
    compare(frames=True, rounds=rounds)
