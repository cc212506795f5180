"""The one training loop: collect, update, publish; and now and then evaluate and save."""

from contextlib import closing, nullcontext

from triga import perf
from triga.bad_values import BadValueLog, check_policy
from triga.config import Config
from triga.results.folder import RunFolder
from triga.runner import warm_up
from triga.runner.checkpoint import Position
from triga.runner.collection import Rollout
from triga.runner.evaluator import Evaluator
from triga.runner.outputs import Outputs
from triga.runner.pipeline import OrderedPipeline, Pipeline
from triga.runner.saving import Checkpoints
from triga.runner.step_log import StepLog
from triga.runner.streaming import StreamingPipeline
from triga.training.protocol import StepResult, Trainer
from triga.workers.runtime import Runtime
from triga.workers.stopping import Watchdog


class Runner:
    """The loop that takes a run from its first step, or from a checkpoint, to its last.

    If it ends early, it saves its last finished step where the trainer still holds that whole.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        runtime: Runtime,
        outputs: Outputs,
        meter: perf.Meter,
        watchdog: Watchdog,
    ) -> None:
        self._config, self._folder, self._runtime, self._watchdog = config, folder, runtime, watchdog
        self._bad_values = BadValueLog(runtime.spec, config.run.max_bad_steps)
        self._log = StepLog(config, folder, runtime, outputs, meter)
        self._evaluator = Evaluator(config, folder, runtime, self._log, self._bad_values)
        self._checkpoints = Checkpoints(config, folder, runtime, self._log, watchdog)

    async def run(self, resumed: Position | None) -> None:
        """`resumed` is where the checkpoint that the workers have loaded stands, if there is one."""
        run = self._config.run
        async with self._checkpoints.saving_at_an_early_end():
            with closing(await self._begin(resumed)) as pipeline:
                for step in range(resumed.step + 1 if resumed else 1, run.steps + 1):
                    await self._step(step, pipeline)
                    async with pipeline.lending_slots() if self._evaluator.is_due(step) else nullcontext():
                        await self._evaluate_and_log(step)
                    self._bad_values.check(last_step=step == run.steps)
                    if self._checkpoints.is_due(step) or step == self._evaluator.best_step:
                        await self._checkpoints.start()
            await self._finish_saving(sound_version=run.steps)

    async def _step(self, step: int, pipeline: Pipeline) -> None:
        if self._watchdog.signal:
            raise self._watchdog.stopped()
        async with self._log.timing_a_step() as phase:
            with phase("collect", "collecting"):
                collected, cursor = await pipeline.next()
            self._runtime.monitor.tracer.note_rollout(*collected.sizes)
            check_policy(collected.episodes, collected.oldest_version, self._config.trainer.precision)
            await self._finish_saving(sound_version=collected.oldest_version)  # before the weights change
            with phase("train", "training"):
                position = Position(step, cursor, collected.states, self._evaluator.is_due(step))
                await self._checkpoints.to_its_end(self._update(collected, position))
            with phase("sync"):
                await self._runtime.publish(step)

    async def _update(self, collected: Rollout, position: Position) -> None:
        step, result = position.step, StepResult()
        if collected.trainable().any():
            result = await self._runtime.on_batch(Trainer.train_step, collected.batch(), step)
        self._checkpoints.finished = position
        collected = collected.with_outliers(result.outliers)
        self._bad_values.note_step(step, collected.episodes, result.skipped_share)
        self._bad_values.note_far_readings(f"step {step}", collected.episodes, result.far_episodes)
        self._log.note_step(step, collected, result)

    async def _begin(self, resumed: Position | None) -> Pipeline:
        """Do what comes before the first step, and return where the steps' data will come from."""
        await self._runtime.monitor.busy()
        if resumed is None:
            await self._step_zero()
        elif self._folder.awaits_evaluation():
            self._log.amend(resumed.step, await self._evaluator.run(resumed.step))
        self._log.display.start_clock()
        if not self._config.env.calls_policy:  # Its clients may never finish the step in hand.
            self._watchdog.grace_s = self._config.run.stop_grace_s
        start = resumed or Position(0)
        kind = StreamingPipeline if self._config.streams else OrderedPipeline
        return kind(self._config, self._folder, self._runtime, start.step, start.cursor)

    async def _step_zero(self) -> None:
        """Warm up, and evaluate the policy before any RL."""
        config = self._config
        await warm_up.take_critic(config, self._folder, self._runtime)
        await self._runtime.publish(0)
        if config.warmup.episodes:
            self._log.add(await warm_up.imitate(config, self._runtime, self._log, self._bad_values))
        is_worth_saving = bool(config.warmup.episodes) or config.run.steps == 0
        if is_worth_saving:
            self._checkpoints.finished = Position(0, evaluation_due=self._evaluator.is_due(0))
        await self._evaluate_and_log(0)
        if is_worth_saving or self._evaluator.best_step == 0:
            self._checkpoints.finished = Position(0)
            await self._checkpoints.start()
            await self._checkpoints.finish()

    async def _evaluate_and_log(self, step: int) -> None:
        self._log.add(await self._evaluator.run(step))
        self._checkpoints.note_evaluated()
        self._log.write(step)

    async def _finish_saving(self, sound_version: int) -> None:
        await self._checkpoints.finish()
        if not self._bad_values.spoiled_steps:
            await self._checkpoints.remove_old(sound_version, self._evaluator.best_step)
