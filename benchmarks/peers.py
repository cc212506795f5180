"""TRL, `generate`, Stable-Baselines3 and the bare simulator, each at its fastest settings. It runs in .venv-peers."""

import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
import work
from work import Trial


def _dtype(trial: Trial) -> torch.dtype:
    return torch.bfloat16 if trial.device == "cuda" else torch.float32


def _trl(trial: Trial, rows: list, reward: Callable, done: Callable, **settings: Any) -> list[float]:
    """Each step's seconds, until `done(model, tokenizer, step)`, whose own time is left out."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            torch.cuda.synchronize() if trial.device == "cuda" else None
            seconds.append(time.perf_counter() - self.started)
            control.should_training_stop = done(trainer.model, trainer.processing_class, state.global_step)
            self.started = time.perf_counter()

    config = GRPOConfig(
        tempfile.mkdtemp(dir=trial.data),
        use_cpu=trial.device == "cpu",
        bf16=trial.device == "cuda",
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        lr_scheduler_type="constant",
        num_generations=work.GROUP_SIZE,
        loss_type="grpo",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        seed=trial.seed,
        **settings,
    )
    trainer = GRPOTrainer(work.MODEL, reward, config, Dataset.from_list(rows), callbacks=[Clock()])
    trainer.train()
    return seconds


def grpo_step(trial: Trial) -> float:
    """A group at a time, which is both TRL's fastest micro-batch here and its smallest in memory."""
    seconds = _trl(
        trial,
        [{"prompt": row["messages"]} for row in trial.rows("gsm8k")],
        lambda completions, **_: [work.reward(completion[0]["content"]) for completion in completions],
        lambda model, tokenizer, step: False,
        max_steps=work.GRPO_STEPS,
        per_device_train_batch_size=work.GROUP_SIZE,
        gradient_accumulation_steps=work.GROUPS,
        max_completion_length=work.NEW_TOKENS,
        shuffle_dataset=False,
    )
    return float(np.mean(seconds[1:]))


def arithmetic(trial: Trial) -> float:
    held_out, reached = trial.rows("min_test"), []

    def done(model: Any, tokenizer: Any, step: int) -> bool:
        if step % work.ARITHMETIC_EVERY == 0:
            prompts = tokenizer([row["prompt"] for row in held_out], return_tensors="pt").to(model.device)
            said = tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=2, do_sample=False)[:, -2:])
            reached.append(np.mean(reward(said, [row["gold"] for row in held_out])) >= work.ARITHMETIC_TARGET)
        return any(reached)

    def reward(completions: list[str], gold: list[str], **_: Any) -> list[float]:
        return [float(said.strip() == answer) for said, answer in zip(completions, gold, strict=True)]

    settings = {"per_device_train_batch_size": 64, "max_completion_length": 2, "learning_rate": 4e-6, "max_steps": 150}
    seconds = _trl(trial, trial.rows("min_train"), reward, done, **settings)
    return sum(seconds) if any(reached) else math.inf


def generation(trial: Trial) -> float:
    """Tokens up to and including each sequence's stop token."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(trial.seed)
    tokenizer = AutoTokenizer.from_pretrained(work.MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=_dtype(trial)).to(trial.device)
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": work.NEW_TOKENS,
        "num_return_sequences": work.GROUP_SIZE,
    }
    chats, tokens, seconds = [row["messages"] for row in trial.rows("gsm8k")], [], []
    for step in range(work.GRPO_STEPS):
        asked = chats[step * work.GROUPS : (step + 1) * work.GROUPS]
        prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
        started = time.perf_counter()
        with torch.inference_mode():
            new = model.generate(**prompts.to(trial.device), **sampling)[:, prompts["input_ids"].shape[1] :].cpu()
        seconds.append(time.perf_counter() - started)
        tokens.append(int(((new != tokenizer.eos_token_id).sum(1) + 1).clamp(max=new.shape[1]).sum()))
    return sum(tokens[1:]) / sum(seconds[1:])


class _Push(gymnasium.Env):
    """The stock task, without ManiSkill's wrappers and in inference mode, which is its fastest.

    With `short`, it has the episodes of Triga's recipe: 20 steps, or until success. Otherwise it never ends early.
    """

    def __init__(self, short: bool = False) -> None:
        import mani_skill.envs  # noqa: F401

        self._short = short
        torch.set_num_threads(1)
        with torch.inference_mode():
            options = {"obs_mode": "state", "control_mode": work.CONTROL, "render_backend": "cpu"}
            self._env = gymnasium.make(work.TASK, sim_backend="physx_cpu", **options).unwrapped
        self.observation_space, self.action_space = self._env.single_observation_space, self._env.single_action_space

    @torch.inference_mode()
    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        self._steps = 0
        return self._env.reset(seed=seed)[0][0].numpy(), {}

    @torch.inference_mode()
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        state, reward, _, _, info = self._env.step(torch.from_numpy(action[None]))
        self._steps += 1
        success = bool(info["success"])
        over = (success or self._steps == 20) if self._short else self._steps == work.EPISODE
        return state[0].numpy(), float(reward), False, over, {"success": success}


def _ppo(trial: Trial, short: bool = False, width: int = work.WIDTH, **settings: Any) -> Any:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    torch.set_num_threads(1)
    envs = VecNormalize(SubprocVecEnv([partial(_Push, short)] * work.ENVS), gamma=0.8)
    network = {"log_std_init": -0.5, "net_arch": [width] * 2, "optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    sizes = {"n_steps": work.HORIZON, "batch_size": work.MINIBATCH, "n_epochs": work.EPOCHS, "policy_kwargs": network}
    rates = {"learning_rate": 1e-3, "gamma": 0.8, "gae_lambda": 0.9}
    return PPO("MlpPolicy", envs, device=trial.device, seed=trial.seed, **sizes | rates | settings)


def _learn(model: Any, steps: int) -> float:
    started = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - started


def ppo_rate(trial: Trial) -> float:
    model, batch = _ppo(trial), work.ENVS * work.HORIZON
    _learn(model, batch)
    return (work.PPO_STEPS - 1) * batch / _learn(model, (work.PPO_STEPS - 1) * batch)


def push_cube(trial: Trial) -> float:
    return _seconds_to_push(_ppo(trial, target_kl=0.1))


def push_cube_alike(trial: Trial) -> float:
    """With the episodes, batch, network and epochs of Triga's recipe."""
    return _seconds_to_push(_ppo(trial, short=True, width=128, n_steps=1000 // work.ENVS, n_epochs=8))


def _seconds_to_push(model: Any) -> float:
    env, seconds = _Push(), 0.0

    def succeeds(seed: int) -> bool:
        state, _ = env.reset(seed=seed)
        for _ in range(work.EPISODE):
            state, *_, info = env.step(model.predict(model.env.normalize_obs(state), deterministic=True)[0])
            if info["success"]:
                return True
        return False

    for _ in range(40):
        seconds += _learn(model, work.PUSH_EVERY)
        if np.mean([succeeds(10**6 + episode) for episode in range(work.PUSH_EPISODES)]) >= work.PUSH_TARGET:
            return seconds
    return math.inf


def _bare(together: Any, episodes: int) -> tuple[float, float]:
    env, rng = _Push(), np.random.default_rng(0)
    actions = rng.normal(0, math.exp(-0.5), (episodes, work.EPISODE, *env.action_space.shape)).astype(np.float32)
    together.wait()
    started = time.monotonic()
    for seed, episode in enumerate(actions):
        env.reset(seed=seed)
        for action in episode:
            env.step(action)
    return started, time.monotonic()


def simulator_rate(trial: Trial) -> float:
    """A process for each core, each stepping one environment with no policy and no one to wait for."""
    cores, episodes, context = len(os.sched_getaffinity(0)), 60, multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        starts, ends = zip(*pool.map(partial(_bare, manager.Barrier(cores)), [episodes] * cores, 1), strict=True)
    return cores * episodes * work.EPISODE / (max(ends) - min(starts))


if __name__ == "__main__":
    work.answer(
        {
            f.__name__: f
            for f in (grpo_step, arithmetic, generation, ppo_rate, push_cube, push_cube_alike, simulator_rate)
        }
    )
