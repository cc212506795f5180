"""Stable-Baselines3's SAC, at the settings of one of Triga's recipes. It prints a line of JSON for each evaluation.

usage: python benchmarks/sb3_sac.py RECIPE [KEY=VALUE ...]

It keeps its own habit of updating after every step of its environments, and has its observations normalised as
Triga's are. Its environments run in its own process, and evaluations are left out of its time.
"""

import json
import sys
import time

import gymnasium
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from triga import builders
from triga.config import Config, recipes
from triga_envs.protocol import HELD_OUT


class AsGymnasium(gymnasium.Env):
    """The recipe's own simulator. No episode of these tasks ends before its time limit."""

    def __init__(self, config: Config) -> None:
        self.simulator = builders.env(config).factory()()
        self._limit = config.env.max_steps or self.simulator.time_limit(0)
        self.simulator.reset(0, 0)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.simulator.observe()["state"].shape)
        self.action_space = gymnasium.spaces.Box(-1, 1, self.simulator.action_shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.simulator.reset(0, options["episode"] if options else int(self.np_random.integers(HELD_OUT, 2**31)))
        self._steps = 0
        return self.simulator.observe()["state"], {}

    def step(self, action):
        outcome, self._steps = self.simulator.step(action), self._steps + 1
        info = {"success": outcome.success}
        return self.simulator.observe()["state"], outcome.reward, False, self._steps == self._limit, info


def evaluate(model: SAC, env: AsGymnasium, episodes: int) -> dict[str, float]:
    """Run the episodes that Triga's evaluation does."""
    returns, successes = np.zeros(episodes), np.zeros(episodes, bool)
    for episode in range(episodes):
        (state, _), is_over = env.reset(options={"episode": episode}), False
        while not is_over:
            action, _ = model.predict(model.get_vec_normalize_env().normalize_obs(state), deterministic=True)
            state, reward, _, is_over, info = env.step(action)
            returns[episode] += reward
            successes[episode] |= info["success"]
    return {"eval/return": returns.mean(), "eval/success": successes.mean()}


def main(config: Config) -> None:
    settings, slots = config.algorithm, config.slots
    model = SAC(
        "MlpPolicy",
        VecNormalize(DummyVecEnv([lambda: AsGymnasium(config)] * slots), norm_reward=False),
        learning_rate=config.optim.lr,
        learning_starts=config.replay.start_decisions,
        batch_size=config.optim.minibatch_decisions,
        tau=settings.tau,
        gamma=settings.gamma,
        gradient_steps=round(slots * settings.updates_per_decision),
        policy_kwargs={"net_arch": {"pi": [config.policy.width] * 2, "qf": [settings.critic_width] * 2}},
        seed=config.run.seed,
        device="cpu",
    )
    held_out = AsGymnasium(config)
    for _ in range(config.run.steps // config.run.eval_every):
        started = time.perf_counter()
        model.learn(config.run.eval_every * slots * config.rollout.horizon, reset_num_timesteps=False)
        line = {"total_env_steps": model.num_timesteps, "time/step": time.perf_counter() - started}
        print(json.dumps(line | evaluate(model, held_out, config.eval.episodes)), flush=True)


if __name__ == "__main__":
    main(recipes.load(sys.argv[1], sys.argv[2:])) if sys.argv[1:] else sys.exit(__doc__)
