"""From the command's target to a finished data set."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from triga import builders
from triga.builders import EnvResources
from triga.cli import branching, deploy
from triga.config import Config, recipes
from triga.config.overrides import typed_keys
from triga.results import claims, exports, files, moves, progress, resume
from triga.results.folder import RunFolder, Step
from triga.workers.stopping import handling_signals, stop_at_once
from triga_embodied.simulators.base import SimulatorConfig
from triga_envs import RunError, UserError
from triga_envs.errors import not_installed
from triga_envs.machine import cpu_count, gpu_count

if TYPE_CHECKING:
    from triga_embodied.record.recorder import Recorder

_ATTEMPTS_FOR_EACH = 20
"""With `--successes`, it gives up after this many times as many episodes as were asked for."""


def record(
    target: str, to: str, episodes: int, expert: bool, successes: bool, overrides: Sequence[str], step: Step = None
) -> None:
    """Record a run's checkpoint, or a recipe's policy as it is built. An early end keeps the episodes so far."""
    if episodes < 1:
        raise UserError(f"--episodes {episodes} must be at least 1.")
    with ExitStack() as stack:
        stack.enter_context(handling_signals(stop_at_once))
        config, trained = _open(target, overrides, step, expert, stack)
        if not (isinstance(config.env, SimulatorConfig) and config.env.rewarded):
            hint = f" To record a fine-tuned policy, use `triga record RECIPE run.init_from={target}`."
            raise UserError(
                f"triga record needs a robot's simulator, and {target} has env={config.env.name}."
                + (hint if trained and isinstance(config.env, SimulatorConfig) else "")
            )
        try:
            from triga_embodied.record.recorder import Recorder
        except ModuleNotFoundError as error:
            raise not_installed(f"{error.name}, which writes data sets,", str(error.name)) from None
        ending: BaseException | None = None
        with claims.new_folder(Path(to), irreplaceable=True) as folder:
            with TemporaryDirectory(dir=folder) as scratch:
                recorder = Recorder(folder, Path(scratch), only_successes=successes)
                try:
                    with files.writing(Path(to)):
                        asyncio.run(_run(config, trained, recorder, episodes, expert))
                except (Exception, KeyboardInterrupt) as error:
                    if not recorder.kept:
                        raise
                    ending = error
            if not recorder.kept:
                lack = "succeeded" if successes and not recorder.successes else "was free of bad values"
                raise RunError(f"none of {recorder.attempts} episodes {lack}, so nothing was written.")
            recorder.finish()
    progress.say(
        f"Recorded {recorder.kept} episodes, of {recorder.frames} frames, in {to}. "
        f"{recorder.successes} of the {recorder.attempts} that ran succeeded."
    )
    if ending:
        raise ending
    if recorder.kept < episodes:
        raise RunError(f"that is fewer than --episodes {episodes}: too few episodes succeed.")


def _open(
    target: str, overrides: Sequence[str], step: Step, expert: bool, stack: ExitStack
) -> tuple[Config, Path | None]:
    """Return the settings, and the checkpoint to load, if any. `stack` keeps that from being removed."""
    folder = RunFolder(Path(target))
    if exports.read_card(folder.path):
        raise UserError(f"{target} is an export, with no task. Use `triga record RECIPE run.init_from={target}`.")
    validate = recipes.validate_environment if expert else recipes.validate
    if not folder.path.is_dir():
        resume.refuse_run_config(target)
        config, typed = recipes.build(target, overrides), typed_keys(overrides)
        if config.run.init_from and step is None:
            branching.look_at_source(config, None, typed)
            branching.take_weights(config, RunFolder(Path(stack.enter_context(TemporaryDirectory()))), typed)
            return config, None
        return deploy.load_recipe(target, overrides, step, validate), None
    checkpoint = folder.checkpoint(stack.enter_context(folder.holding(step)))
    with moves.explaining_relative_paths(folder):
        return resume.open_run(folder, overrides, validate), None if expert else checkpoint


async def _run(config: Config, trained: Path | None, recorder: "Recorder", episodes: int, expert: bool) -> None:
    from triga.runner import checkpoint
    from triga.workers import transfer

    slots = min(config.slots, episodes)
    gpu = config.env.uses_gpu and gpu_count() > 0
    env = await builders.env(config).start(EnvResources(slots, cores=cpu_count(), gpu=gpu, keeps_trajectories=True))
    try:
        if expert and not env.spec.expert:
            raise UserError(f"--expert: {env.spec.tasks[env.spec.task_without_expert]} has no scripted expert.")
        trained_on = checkpoint.spec(trained) if trained else transfer.source_spec(config)
        if trained_on and not expert:
            transfer.check(trained_on, env.spec, config)
        engine = None if expert else deploy.load_engine(config, env.spec, trained)[1]
        recorder.begin(env, slots, engine, config.run.seed, config.eval_temperature)
        while recorder.kept < episodes and recorder.attempts < _ATTEMPTS_FOR_EACH * episodes:
            await recorder.run_more(episodes)
            progress.say(f"episode {recorder.kept}/{episodes}")
    finally:
        await env.close()
