"""Driving an `Env` by hand."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np

from triga_envs import End, Packed, Starts
from triga_envs.host.process_env import ProcessEnv


class Driver:
    """Blocking calls, with each reply split into a dictionary for each slot."""

    def __init__(self, env, loop):
        self.env, self.run = env, loop.run

    def reset(self, starts, *, evaluation=False, record=()):
        """`starts` maps slots to (task, seed)."""
        tasks, seeds = np.array(list(starts.values())).T
        obs = self.run(self.env.reset(np.array(list(starts)), Starts(tasks, seeds, dict(record), evaluation)))
        return dict(zip(starts, rows(obs), strict=True))

    def step(self, chunks):
        """`chunks` maps slots to actions."""
        step = self.run(self.env.step(np.array(list(chunks)), np.array(list(chunks.values()), dtype=np.float32)))
        seen, replies = iter(rows(step.obs)), {}
        for row, slot in enumerate(chunks):
            end = End(int(step.end[row]))
            replies[slot] = {
                "obs": next(seen) if end in (End.OPEN, End.TRUNCATED) else None,
                "rewards": step.rewards[row, : step.executed[row]].tolist(),
                "end": end,
                "success": bool(step.success[row]),
            }
        assert next(seen, None) is None
        return replies

    def play(self, start, actions, chunk, slot=0, **options):
        """An episode's first observation, and its replies up to its end or to the last action."""
        first, replies = self.reset({slot: start}, **options)[slot], []
        for index in range(0, len(actions), chunk):
            replies.append(self.step({slot: actions[index : index + chunk]})[slot])
            if replies[-1]["end"] != End.OPEN:
                break
        return first, replies


def rows(obs):
    def split(column):
        if isinstance(column, Packed):
            return [bytes(row).decode() for row in Packed(*map(host, column)).rows()]
        return host(column)

    return [dict(zip(obs, row, strict=True)) for row in zip(*map(split, obs.values()), strict=True)]


def host(array):
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def same(first, second):
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return False
    return True


@contextmanager
def driving(starting):
    with asyncio.Runner() as loop:
        env = loop.run(starting)
        try:
            yield Driver(env, loop)
        finally:
            loop.run(env.close())


def hosted(make, rules, slots=1, processes=1, launch=None):
    return driving(ProcessEnv.start(make, rules, slots, processes, launch))


def apart(function, *args):
    """Call a function in a new process. MuJoCo's renderer and SAPIEN's cannot share one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
