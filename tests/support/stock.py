"""LIBERO and MetaWorld as their own users run them, with no Triga in between. Call these through `driving.apart`."""

import os
import tempfile
import warnings

import numpy as np


def libero_episodes(suite, number, seed, settling, side, episodes):
    """As OpenVLA's and openpi's scripts do. `episodes` has each trial's actions.

    Returns the instruction, and for each trial, the observation after settling and after each action.
    """
    with tempfile.TemporaryDirectory() as settings:
        os.environ.update(MUJOCO_GL="egl", LIBERO_CONFIG_PATH=settings)
        from libero.libero import benchmark
        from libero.libero.envs import OffScreenRenderEnv

        tasks = benchmark.get_benchmark(suite)()
        file, states = tasks.get_task_bddl_file_path(number), tasks.get_task_init_states(number)
    env = OffScreenRenderEnv(bddl_file_name=file, camera_heights=side, camera_widths=side)
    env.seed(seed)
    trials = {}
    for trial, actions in enumerate(episodes):
        env.reset()
        env.set_init_state(states[trial])
        seen = [env.step(list(map(float, action)))[0] for action in (*settling, *actions)]
        trials[trial] = seen[len(settling) - 1 :]
    env.close()
    return tasks.get_task(number).language, trials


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
