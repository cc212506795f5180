"""Starting the environments of `eval.sets`. They live beside the run's own, in each env worker, for the whole run."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack

from triga import builders
from triga.builders import EnvResources
from triga.config import Config, eval_sets
from triga.rollout.collector import Collector
from triga.rollout.engine import Engine
from triga.rollout.rotated import Rotated
from triga.workers import transfer
from triga.workers.handle import Worker
from triga.workers.runtime import EvalSet
from triga_envs import Env, Spec, UserError

Start = Callable[[str, Config], Awaitable[tuple[Spec, Sequence[Worker[Collector]]]]]
"""Takes a set's name and settings, and starts a collector for it in each env worker."""


async def start_all(config: Config, spec: Spec, engine: Worker[Engine], start: Start) -> list[EvalSet]:
    """Start each set that needs an environment of its own, and check that the policy can act in it."""
    started = []
    for name, own in eval_sets.configs(config).items():
        try:
            if any(name in names for names in spec.subsets):
                raise UserError(f"a task or a data source has that name, and eval/{name}/ is its own. Choose another.")
            shared = eval_sets.shares_environment(config, own)
            eval_set = EvalSet(name, own, spec) if shared else EvalSet(name, own, *await start(name, own))
            if not eval_set.spec.eval:
                raise UserError("its environment has no held-out tasks.")
            transfer.check_sizes(spec, eval_set.spec, await engine.call(transfer.reads))
            transfer.check(spec, eval_set.spec, config)
        except UserError as error:
            raise UserError(f"eval.sets.{name}: {error}") from None
        started.append(eval_set)
    return started


async def start_env(
    config: Config, trained_on: Spec, workers: int, cores: int, gpu: bool, stack: AsyncExitStack
) -> tuple[Env, int]:
    """Start one worker's environment for a set, and return it with its number of slots. `stack` closes it."""
    episodes = config.eval.episodes and config.eval.episodes * config.eval.samples
    slots = math.ceil(min(config.slots, episodes or config.slots) / workers)
    resources = EnvResources(slots, cores=cores, gpu=gpu and config.env.uses_gpu, evaluation_only=True)
    env = await builders.env(config).start(resources)
    stack.push_async_callback(env.close)
    return (env if env.spec.upside_down == trained_on.upside_down else Rotated(env)), slots
