"""Triga's side of the VLA rows: the shipped LIBERO recipes, from observations on the host to actions on the host."""

import asyncio

import torch

from gpu import workload
from gpu.frames_env import FramesEnv, libero_spec, observe
from gpu.job import Job
from gpu.timing import Timings, time_calls
from gpu.workload import Call
from triga import builders
from triga.batch import Batch
from triga.config import Config, recipes
from triga.device import Compute
from triga.ragged import Columns, Ragged
from triga.rollout.collector import Collector
from triga.rollout.engine import Engine
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga.workers import roles
from triga_envs import Packed, Spec

LORA = f"policy.lora_rank={workload.LORA_RANK}"
OFT = ("libero_ppo_openvla_oft", LORA, f"env.chunk={workload.OFT_CHUNK}")
OPENVLA = ("libero_ppo_openvla", LORA, "policy.resize=bicubic", "policy.crop=1.0")
"""Frames are only resized, as on the stock side. The recipe would also pass them through JPEG, and crop them."""
PI0 = ("libero_ppo_pi0",)


def oft_act(job: Job, rows: int) -> Timings:
    return _act(job, _load_config(job, *OFT), rows)


def openvla_act(job: Job, rows: int) -> Timings:
    return _act(job, _load_config(job, *OPENVLA), rows)


def pi0_act(job: Job, rows: int) -> Timings:
    return _act(job, _load_config(job, *PI0), rows)


def oft_update(job: Job, rows: int) -> Timings:
    return _update(job, OFT, rows, epochs=1)


def pi0_update(job: Job, rows: int, epochs: int) -> Timings:
    return _update(job, PI0, rows, epochs)


def oft_sleep(job: Job, rows: int) -> Timings:
    """Time a sleep and a wake together. The engine acts before each, and its first sleep is in the warm-up."""
    rows = job.size(rows, tiny=2)
    config = _load_config(job, *OFT)
    spec = libero_spec(config)
    engine = _build_engine(job, config, spec)
    with asyncio.Runner() as loop:

        def act(call: Call) -> None:
            loop.run(engine.act(*_request(spec, call, rows), config.rollout.temperature))

        def sleep_and_wake(_: None) -> int:
            loop.run(engine.sleep())
            loop.run(engine.wake())
            return 1

        return time_calls(workload.calls(job), act, sleep_and_wake)


def _act(job: Job, config: Config, rows: int) -> Timings:
    rows = job.size(rows, tiny=2)
    spec = libero_spec(config)
    engine = _build_engine(job, config, spec)
    with asyncio.Runner() as loop:

        def act(request: tuple[Columns, torch.Tensor]) -> int:
            loop.run(engine.act(*request, config.rollout.temperature))
            return rows

        return time_calls(workload.calls(job, timed=24), lambda call: _request(spec, call, rows), act)


def _update(job: Job, recipe: tuple[str, ...], rows: int, epochs: int) -> Timings:
    """Time whole PPO updates, each on a fresh batch. A decision counts once for each epoch."""
    rows = job.size(rows, tiny=4)
    sizes = [f"rollout.groups={rows}", f"optim.minibatch_decisions={rows}", f"optim.epochs={epochs}"]
    config = _load_config(job, *recipe, *sizes)
    spec = libero_spec(config)
    compute = Compute.detect(config.trainer.precision, gpu=not job.tiny)
    policy = roles.build_policy(config, spec, compute)
    engine = builders.engine(config).build(policy, compute)
    trainer = builders.trainer(config).build(policy, compute)
    trainer.memory_dry_run(spec)
    episodes = training_episodes(spec, config.run.seed, config.rollout.group_size, torch.arange(rows))

    def update(batch: Batch) -> int:
        # The engine labels every batch as version 0, which is on-policy only for step 1.
        trainer.train_step(batch, 1)
        return rows * config.optim.epochs

    with asyncio.Runner() as loop:

        def collect(call: Call) -> Batch:
            collector = Collector(FramesEnv(spec, call), engine, range(rows), rows)
            return loop.run(collector.run(episodes, Acting(config.rollout.temperature)))

        return time_calls(workload.calls(job), collect, update)


def _load_config(job: Job, recipe: str, *settings: str) -> Config:
    shared = [
        f"policy.path={job.model}",
        "policy.statistics=unit",
        "placement=single",
        "engine.batch_decisions=64",
        "trainer.max_logprob_gap=100",  # The limit is meant for trained weights.
    ]
    return recipes.load(recipe, [*shared, *settings, *job.overrides])


def _build_engine(job: Job, config: Config, spec: Spec) -> Engine:
    compute = Compute.detect(config.trainer.precision, gpu=not job.tiny)
    return builders.engine(config).build(roles.build_engine_policy(config, spec, compute), compute)


def _request(spec: Spec, call: Call, rows: int) -> tuple[Columns, torch.Tensor]:
    """Return a call's observations, and the keys that its actions are drawn from."""
    obs: Columns = {}
    for name, column in observe(spec, call, rows).items():
        if isinstance(column, Packed):
            obs[name] = Ragged.of(torch.from_numpy(column.values), torch.from_numpy(column.lengths))
        else:
            obs[name] = torch.from_numpy(column)
    return obs, call.number * rows + torch.arange(rows)
