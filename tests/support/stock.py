"""LIBERO and MetaWorld as their own users run them, with no Triga in between. Call these through `driving.apart`."""

import importlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np

_settings_folder = cache(tempfile.TemporaryDirectory)


def _libero_env(suite, number, seed, **options):
    """Returns the environment, its initial states and its instruction."""
    os.environ.update(MUJOCO_GL="egl", LIBERO_CONFIG_PATH=_settings_folder().name)
    import libero.libero
    from libero.libero import benchmark
    from libero.libero.envs.env_wrapper import ControlEnv

    if not Path(libero.libero.config_file).exists():  # Triga imported it first, and has removed its settings.
        importlib.reload(libero.libero)
    tasks = benchmark.get_benchmark(suite)()
    file, states = tasks.get_task_bddl_file_path(number), tasks.get_task_init_states(number)
    env = ControlEnv(bddl_file_name=file, **options)
    env.seed(seed)
    return env, states, tasks.get_task(number).language


def libero_episodes(suite, number, seed, settling, side, episodes):
    """As OpenVLA's and openpi's scripts do. `episodes` has each trial's actions.

    Returns the instruction, and for each trial, the observation after settling and after each action.
    """
    env, states, instruction = _libero_env(suite, number, seed, camera_heights=side, camera_widths=side)
    trials = {}
    for trial, actions in enumerate(episodes):
        env.reset()
        env.set_init_state(states[trial])
        seen = [env.step(list(map(float, action)))[0] for action in (*settling, *actions)]
        trials[trial] = seen[len(settling) - 1 :]
    env.close()
    return instruction, trials


def libero_states(suite, number, episodes):
    """The same with no cameras. Returns, for each trial, the positions and velocities after each action, and `done`."""
    env, states, _ = _libero_env(suite, number, 0, use_camera_obs=False, has_offscreen_renderer=False)
    trials = []
    for trial, actions in enumerate(episodes):
        env.reset()
        env.set_init_state(states[trial])
        steps = [(env.step(list(map(float, action)))[2], env.get_sim_state()[1:]) for action in actions]
        trials.append((np.array([state for _, state in steps]), [bool(done) for done, _ in steps]))
    env.close()
    return trials


def metaworld_env(task, seed, **options):
    """A new environment, given a goal by `set_task` as MT1, MT10 and MT50 do."""
    os.environ["MUJOCO_GL"] = "egl"
    import metaworld

    kind = metaworld.ALL_V3_ENVIRONMENTS[task]
    sampler = kind()
    sampler._freeze_rand_vec, sampler.seeded_rand_vec = False, True
    sampler.seed(seed)
    sampler.reset_model()
    env = kind(**options)
    goal = {"rand_vec": sampler._last_rand_vec, "env_cls": kind, "partially_observable": False}
    env.set_task(metaworld._encode_task(task, goal))
    return env


def metaworld_experts(starts):
    """For each (task, seed): whether the scripted expert succeeds, its steps, and its return."""
    warnings.simplefilter("ignore")
    records = []
    for task, seed in starts:
        env = metaworld_env(task, seed)
        from metaworld.policies import ENV_POLICY_MAP

        obs, rewards, done = env.reset()[0], [], False
        while not done:
            obs, reward, _, truncated, info = env.step(ENV_POLICY_MAP[task]().get_action(obs))
            rewards.append(np.float32(reward))
            done = truncated or info["success"]
        records.append((bool(info["success"]), len(rewards), sum(map(float, rewards))))
    return records


def metaworld_frame(task, seed, side):
    env = metaworld_env(task, seed, render_mode="rgb_array", camera_name="corner4", width=side, height=side)
    env.reset()
    frame = env.render().copy()
    env.close()
    return frame
