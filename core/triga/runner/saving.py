"""When a run's checkpoints are written and removed, and how its last finished step is saved if it ends early."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from triga.bad_values import Diverged
from triga.config import Config
from triga.results import progress
from triga.results.files import DiskFull
from triga.results.folder import RunFolder
from triga.runner.checkpoint import Position, Saver
from triga.runner.step_log import StepLog
from triga.training.protocol import Trainer
from triga.workers.runtime import Runtime
from triga.workers.stopping import Watchdog, protected_task
from triga_envs.errors import RunError, first_line

log = logging.getLogger(__name__)


class Checkpoints:
    """The part of the runner that keeps a run's finished steps on disk."""

    def __init__(
        self, config: Config, folder: RunFolder, runtime: Runtime, step_log: StepLog, watchdog: Watchdog
    ) -> None:
        self._config, self._folder, self._runtime = config, folder, runtime
        self._step_log, self._watchdog = step_log, watchdog
        self._saver = Saver(folder, runtime)
        self.finished: Position | None = None
        """The newest step whose work is in the trainer's weights."""
        self._update: asyncio.Task[None] | None = None
        self._longest_update_s = 0.0

    def is_due(self, step: int) -> bool:
        run = self._config.run
        return step == run.steps or bool(run.save_every and step % run.save_every == 0)

    def note_evaluated(self) -> None:
        self.finished = self.finished and replace(self.finished, evaluation_due=False)

    async def start(self) -> None:
        """Start a checkpoint of the finished step, which is written while the next batch is collected."""
        assert self.finished
        self._step_log.display.doing("saving")
        await self._runtime.wake_trainers()
        await self._saver.start(self.finished)

    async def finish(self) -> None:
        await self._saver.finish()

    async def remove_old(self, sound_version: int, best_step: int | None) -> None:
        """Remove what `run.keep_checkpoints` does not keep. The newest whose weights are known to work always stays."""
        saved = self._folder.saved_steps()
        untried = sum(step > sound_version for step in saved)
        keep = max(self._config.run.keep_checkpoints, untried + 1)
        if set(saved[:-keep]) - {best_step}:
            await asyncio.to_thread(self._folder.remove_old_checkpoints, keep, best_step)

    async def to_its_end(self, update: Awaitable[None]) -> None:
        """Await a step's update. It goes on in another thread or process if the run ends, and then still counts."""

        async def with_a_deadline() -> None:
            started = time.monotonic()
            self._watchdog.busy_until = started + self._config.run.stop_grace_s + 2 * self._longest_update_s
            await update
            self._watchdog.busy_until = 0.0
            self._longest_update_s = max(self._longest_update_s, time.monotonic() - started)

        self._update = asyncio.create_task(with_a_deadline())
        await asyncio.shield(self._update)

    @asynccontextmanager
    async def saving_at_an_early_end(self) -> AsyncIterator[None]:
        """If a signal or an error ends the body, save the last finished step before it goes on."""
        self._watchdog.rescue = self._rescue
        with self._watchdog.deferring_signals():
            try:
                yield
            except BaseException as error:
                self._watchdog.wind_up()
                saving = protected_task(self._wind_up(error))
                while not saving.done():
                    with suppress(asyncio.CancelledError):  # A further fault must not cut the save short.
                        await asyncio.wait([saving])
                failure = None if saving.cancelled() else saving.exception()
                same_cause = str(failure) == str(error) or {type(failure), type(error)} == {DiskFull}
                if failure and not same_cause:
                    log.warning(f"the steps since the last checkpoint could not be saved: {first_line(failure)}.")
                raise

    async def _wind_up(self, error: BaseException) -> None:
        """Let the work that is under way end, and save the last finished step. Only the trainer need be alive."""
        self._step_log.display.doing("saving")
        async with self._runtime.monitor.watching("trainer"):
            if self._update:
                await asyncio.wait([self._update], timeout=max(0.0, self._watchdog.busy_until - time.monotonic()))
                if not self._update.done():
                    raise RunError("the trainer is in an update that takes far longer than those before it")
            with suppress(RunError):  # The save below tries again.
                await self._saver.finish()
            if isinstance(error, Diverged):
                sound = [step for step in self._folder.saved_steps() if step < error.version]
                self._folder.rewind(max(sound, default=None))
            else:
                await self._save_finished_step()

    async def _save_finished_step(self) -> None:
        """Save the last finished step, as a run ends early.

        No older checkpoint is removed, in case what ended the run has also harmed this one.
        """
        finished, runtime = self.finished, self._runtime
        if finished is None or finished.step == self._folder.latest():
            return
        with suppress(RunError):  # The weights matter more than their line of metrics.
            self._step_log.write(finished.step)
        try:
            async with asyncio.timeout(self._config.run.silence_s):
                if (begun := await runtime.on_trainers_without_waking(_begun_step)) > finished.step:
                    raise RunError(f"the weights hold a part of step {begun}")
                if not self._config.trainer.can_save_while_offloaded:
                    await runtime.wake_trainers()
        except TimeoutError:
            raise RunError("a rank of the trainer is waiting for a worker that has failed") from None
        await self._saver.start(finished)
        await self._saver.finish()

    def _rescue(self) -> str:
        """Save from the watchdog's thread, while the main one is stuck."""
        with suppress(Exception):
            asyncio.run(self._save_finished_step())
        return f"It could not be interrupted. {progress.resume_hint(self._folder)}"


def _begun_step(trainer: Trainer) -> int:
    return trainer.begun_step
