"""Starting a run's workers and its runner, and starting them again after a fault."""

import asyncio
import gc
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from triga import perf
from triga.config import Config
from triga.results import progress, resume
from triga.results.choices import RunChoices
from triga.results.folder import RunFolder
from triga.results.inputs import Change
from triga.runner import checkpoint
from triga.runner.loop import Runner
from triga.runner.outputs import Outputs
from triga.training.memory.fit import MemoryFit
from triga.training.protocol import Trainer
from triga.weights import ShapeMismatch
from triga.workers import transfer
from triga.workers.runtime import Launcher, Runtime
from triga.workers.stopping import Watchdog
from triga_envs.errors import EngineOutOfMemory, Fault, OutOfMemory, RunError, Stopped, UserError

log = logging.getLogger(__name__)


def train(config: Config, recipe: str, choices: RunChoices, folder: RunFolder, launch: Launcher) -> None:
    """Start or resume the run in `folder`, which the caller has claimed. An early end says how to go on."""
    supervisor = _Supervisor(config, recipe, choices, folder, launch)
    try:
        supervisor.run()
    except (RunError, UserError, Stopped) as error:
        if supervisor.began:
            error.args = (f"{error}\n{progress.resume_hint(folder)}",)
        raise
    except Exception as error:
        if supervisor.began:
            error.add_note(progress.resume_hint(folder))
        raise


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """Free any earlier attempt's model, which reference cycles hold, and exempt what is left from garbage collection.

    Otherwise Python's garbage collector now and then walks all that torch has imported, which stalls a step for 0.15 s.
    """
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Supervisor:
    def __init__(self, config: Config, recipe: str, choices: RunChoices, folder: RunFolder, launch: Launcher) -> None:
        self._settings, self._recipe, self._choices = config, recipe, choices
        self._folder, self._launch = folder, launch
        self._fit: MemoryFit | None = None
        """What the last start-up trial has chosen."""
        self.began = False

    @property
    def _config(self) -> Config:
        return self._choices.applied_to(self._settings)

    def run(self) -> None:
        """Train, and restart after each fault until `run.max_restarts` are spent.

        The restarts are renewed whenever the run has got further since its last fault.
        """
        run, restarts, reached = self._config.run, 0, self._folder.latest()
        while True:
            watchdog = Watchdog(run)
            try:
                with _heap_frozen(), closing(watchdog):
                    asyncio.run(self._attempt(watchdog))
                return
            except Fault as fault:
                if watchdog.signal:
                    raise Stopped(f"{watchdog.stopped()} Meanwhile, {fault}", watchdog.signal) from None
                latest = self._folder.latest()
                restarts, reached = restarts + 1 if latest == reached else 1, latest
                if restarts > run.max_restarts:
                    raise RunError(f"{fault}\nThe run.max_restarts={run.max_restarts} restarts are spent.") from None
                plan = "the beginning" if latest is None else f"step {latest}"
                if isinstance(fault, OutOfMemory):
                    self._use_less_memory(fault.fitting_tokens)
                    plan += f", with trainer.microbatch_tokens={self._config.trainer.microbatch_tokens}"
                if isinstance(fault, EngineOutOfMemory):
                    largest = min(self._config.engine.batch_decisions, self._config.slots)
                    self._choices = replace(self._choices, batch_decisions=max(1, largest // 2))
                    plan += f", with engine.batch_decisions={self._choices.batch_decisions}"
                log.warning(f"{fault}\nRestart {restarts} of {run.max_restarts}, from {plan}.")

    def _use_less_memory(self, fitting_tokens: int | None) -> None:
        if fitting_tokens and self._config.trainer.microbatch_tokens is None:
            self._choices = replace(self._choices, microbatch_tokens=fitting_tokens)
            return
        trainer, fit = self._config.trainer, self._fit
        tokens = fit.microbatch_tokens if fit and trainer.microbatch_tokens is None else trainer.planned_tokens
        self._choices = replace(self._choices, microbatch_tokens=max(1, tokens // 2))
        if fit and fit.recomputed_layers:  # Otherwise the next trial would spend what was saved on activations.
            self._choices = replace(self._choices, gradient_checkpointing=True)

    async def _attempt(self, watchdog: Watchdog) -> None:
        config, folder, latest = self._config, self._folder, self._folder.latest()
        with watchdog, progress.display(latest or 0, config.run.steps) as display:
            display.doing("starting")
            async with self._launch(config) as runtime:
                trainers, engines = await runtime.usage()
                await self._fit_memory(runtime)
                # Only now is a model from a hub sure to be here. The folder is not changed until its checkpoint fits.
                changes = await asyncio.to_thread(resume.check, self._settings, folder)
                resumed = None if latest is None else await self._restore(runtime, latest, changes)
                self._check_fit(runtime, latest)
                progress.say(f"Training in run.dir={folder.path}{'' if latest is None else f', from step {latest}'}")
                await asyncio.to_thread(resume.begin, self._settings, folder, self._recipe, changes, self._choices)
                self.began = True
                if config.env.calls_policy:  # A walk through all that has loaded since would keep its clients waiting.
                    gc.collect()
                    gc.freeze()
                with Outputs(config, folder, runtime.monitor, display) as outputs:
                    meter = perf.Meter([*trainers, *engines])
                    await Runner(config, folder, runtime, outputs, meter, watchdog).run(resumed)

    def _check_fit(self, runtime: Runtime, latest: int | None) -> None:
        """Refuse an environment that means other things by its numbers than the one that the weights come from."""
        saved = None if latest is None else self._folder.checkpoint(latest)
        trained_on = checkpoint.spec(saved) if saved else transfer.source_spec(self._settings)
        if trained_on:
            transfer.check(trained_on, runtime.spec, self._settings)

    async def _fit_memory(self, runtime: Runtime) -> None:
        # After a restart with smaller micro-batches, what they save must stay free.
        shrunk = self._choices.microbatch_tokens is not None
        fit = await runtime.on_trainers(
            Trainer.memory_dry_run, runtime.spec, runtime.reserved_bytes, uses_spare=not shrunk
        )
        self._fit = fit
        if fit.measured:
            progress.say(
                f"Micro-batches hold up to {fit.microbatch_tokens} tokens, and {fit.recomputed_layers} layers are "
                "recomputed."
            )

    async def _restore(self, runtime: Runtime, step: int, changes: list[Change]) -> checkpoint.Position:
        try:
            return await checkpoint.restore(runtime, self._folder.checkpoint(step), self._config.slots)
        except ShapeMismatch as mismatch:
            if not changes:
                raise
            listed = "".join(f"\n  {change}" for change in changes[:8])
            raise UserError(
                f"{self._folder.path} holds a different run: {mismatch} What has changed:{listed}\n"
                "Leave those out, or choose another run.dir."
            ) from None
