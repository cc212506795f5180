"""What a new run does to its policy before any RL: taking over a critic, and imitating an expert."""

import logging

import torch

from triga.bad_values import BadValueLog
from triga.config import Config
from triga.results.folder import RunFolder
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga.runner import collection
from triga.runner.step_log import Metrics, StepLog
from triga.seeds import SeedStream
from triga.training.protocol import Trainer
from triga.workers.runtime import Runtime
from triga_envs import RunError

log = logging.getLogger(__name__)


async def take_critic(config: Config, folder: RunFolder, runtime: Runtime) -> None:
    """Take the critic of `run.init_from`, which an export has no place for."""
    stored = folder.initial / "critic"
    has_critic = config.run.init_from and stored.exists()
    if has_critic and not await runtime.on_trainers(Trainer.load_critic, stored.resolve()):
        log.warning(f"the critic of {config.run.init_from} has other sizes than this run's, which starts afresh.")


async def imitate(config: Config, runtime: Runtime, step_log: StepLog, bad_values: BadValueLog) -> Metrics:
    """Collect `warmup.episodes` from the environment's expert, train on them, and publish the weights as version 0."""
    metrics: Metrics = {}
    with step_log.timed(metrics, "warmup"):
        step_log.display.doing("collecting demonstrations", announce=True)
        numbers = torch.arange(config.warmup.episodes)
        episodes = training_episodes(runtime.spec, config.run.seed, 1, numbers, SeedStream.WARMUP)
        demonstrations = await collection.run_episodes(runtime, episodes, Acting(temperature=None))
        bad_values.note_episodes("warm-up", demonstrations.episodes)
        if not demonstrations.trainable().any():
            raise RunError("every demonstration held a bad value, so there is nothing to imitate.")
        metrics["warmup/expert_success"] = demonstrations.metrics(runtime.spec)["success"]

        step_log.display.doing("imitating them", announce=True)
        result = await runtime.on_batch(Trainer.warm_up, demonstrations.batch())
        metrics |= result.metrics
        demonstrations = demonstrations.with_outliers(result.outliers)
        bad_values.note_episodes("warm-up", demonstrations.episodes)
        bad_values.note_far_readings("warm-up", demonstrations.episodes, result.far_episodes)
        if result.far_episodes:
            metrics["warmup/far_episodes"] = len(result.far_episodes)
        if demonstrations.bad_count:
            metrics["warmup/bad_episodes"] = demonstrations.bad_count
        await runtime.publish(0)
    return metrics
