"""One LIBERO episode through Triga's process host, against stock LIBERO as OpenVLA's script drives it.

usage: python benchmarks/libero_episode.py [--rounds N]

Both render two 256 px cameras with every core, and run the same 220 actions after 10 settle steps. They take turns.
Building the scene is left out, and the reset is timed apart. It fails unless the frames are bit-identical.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from triga_envs import Starts, machine
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks
from triga_envs.host.child import Launch
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import Rules

TASK, STEPS, CHUNK = "libero_spatial/0", 220, 8
Episode = tuple[float, float, np.ndarray]
"""Seconds for the reset and for the steps, and the frames that a policy would see."""


def actions() -> np.ndarray:
    """[chunks, 8, 7]: a smooth wander. The time limit cuts the last chunk."""
    moves = np.random.default_rng(0).uniform(-0.4, 0.4, (-(-STEPS // CHUNK), 1, 7))
    return moves.repeat(CHUNK, 1).astype(np.float32)


def stock() -> Episode:
    with tempfile.TemporaryDirectory() as settings:
        os.environ.update(MUJOCO_GL="egl", LIBERO_CONFIG_PATH=settings)
        os.dup2(2, 1)
        from libero.libero.envs import OffScreenRenderEnv
    (task,) = tasks.select(TASK)
    env = OffScreenRenderEnv(bddl_file_name=str(task.definition), camera_heights=256, camera_widths=256)
    env.step([0] * 7)  # compiles robosuite's controller
    env.seed(0)
    started = time.perf_counter()
    env.reset()
    env.set_init_state(task.initial_states()[0])
    seen = [env.step([0, 0, 0, 0, 0, 0, -1])[0] for _ in range(10)][-1:]
    settled = time.perf_counter()
    for step, action in enumerate(actions().reshape(-1, 7)[:STEPS], 1):
        obs = env.step(action.tolist())[0]
        seen += [obs] if step % CHUNK == 0 or step == STEPS else []
    ended = time.perf_counter()
    env.close()
    frames = [(obs["agentview_image"], obs["robot0_eye_in_hand_image"]) for obs in seen]
    return settled - started, ended - settled, np.array(frames)


async def triga() -> Episode:
    launch = Launch(gpu=machine.gpu_count() > 0, threads=machine.cpu_count())
    env = await ProcessEnv.start(partial(libero.make, TASK), Rules(CHUNK), 1, 1, launch)
    slot, started = np.zeros(1, dtype=np.int64), time.perf_counter()
    seen = [await env.reset(slot, Starts(slot, slot, {}))]
    settled = time.perf_counter()
    for chunk in actions():
        seen.append((await env.step(slot, chunk[None])).obs)
    ended = time.perf_counter()
    await env.close()
    return settled - started, ended - settled, np.array([(obs["image"][0], obs["wrist_image"][0]) for obs in seen])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    ratios: dict[str, list[float]] = {"the 220 steps": [], "the episode with its reset": []}
    for number in range(1, parser.parse_args().rounds + 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            theirs = pool.submit(stock).result()
        ours = asyncio.run(triga())
        if not np.array_equal(ours[2], theirs[2]) or len(np.unique(ours[2], axis=0)) < len(ours[2]):
            raise SystemExit("The frames differ from stock LIBERO's, or do not move.")
        times = (
            f"{name} {reset:.1f} + {steps:.1f} s" for name, (reset, steps, _) in [("stock", theirs), ("Triga", ours)]
        )
        print(f"Round {number}, reset + steps: {', '.join(times)}. All {2 * len(ours[2])} frames are bit-identical.")
        ratios["the 220 steps"].append(theirs[1] / ours[1])
        ratios["the episode with its reset"].append(sum(theirs[:2]) / sum(ours[:2]))
    for name, values in ratios.items():
        print(f"Triga runs {name} {statistics.median(values):.1f}x as fast ({min(values):.1f} to {max(values):.1f}).")


if __name__ == "__main__":
    main()
