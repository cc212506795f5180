"""The one training loop: collect, update, publish; and now and then evaluate and save.

However the loop ends, the steps that have finished are saved first.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from triga.algorithms.advantages import in_flat_group
from triga.bad_values import BadValueLog, Diverged, Flaw
from triga.batch import EpisodeTable
from triga.config import Config
from triga.rollout.schedule import training_episodes
from triga.run import progress, scores
from triga.run.files import DiskFull
from triga.run.folder import RunFolder
from triga.runner import collection, evaluation
from triga.runner.checkpoint import Position, Saver
from triga.runner.collection import Rollout
from triga.runner.outputs import Outputs
from triga.runner.pipeline import OrderedPipeline, Pipeline
from triga.runner.streaming import StreamingPipeline
from triga.runtime.stopping import Watchdog, protected_task
from triga.runtime.workers import Runtime
from triga.seeds import Stream
from triga.training.protocol import StepResult, Trainer
from triga.tuning import perf
from triga_envs.errors import RunError, first_line

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        runtime: Runtime,
        outputs: Outputs,
        meter: perf.Meter,
        watchdog: Watchdog,
    ) -> None:
        self._config, self._folder, self._runtime = config, folder, runtime
        self._outputs, self._meter, self._watchdog = outputs, meter, watchdog
        self._saver = Saver(folder, runtime)
        self._bad_values = BadValueLog(runtime.spec, config.run.max_bad_steps)
        self._finished: Position | None = None
        """The newest step whose work is in the trainer's weights."""
        self._unlogged: dict[str, Any] = {}
        """The metrics of the newest finished step, until they are written."""
        self._train_step: asyncio.Task[None] | None = None
        self._longest_update_s, self._flops = 0.0, 0.0
        self._warned_flat = False
        self._best = folder.best() if config.run.keep_best else None
        """Under `run.keep_best`, the score and the step of the best evaluation so far."""
        earlier = folder.metrics()
        self._totals = {name: sum(line.get(name, 0) for line in earlier) for name in ("env_steps", "tokens")}

    async def run(self, resumed: Position | None) -> None:
        """Train to the last step.

        `resumed` is where the checkpoint that the workers have loaded stands, if there is one.
        """
        self._watchdog.rescue = self._rescue
        with self._watchdog.deferring_signals():
            try:
                await self._run(resumed)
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

    async def _run(self, resumed: Position | None) -> None:
        run, watchdog = self._config.run, self._watchdog
        await self._runtime.monitor.busy()
        if resumed is None:
            await self._step_zero()
        elif self._folder.awaits_evaluation():
            self._outputs.amend({"step": resumed.step, **await self._evaluate(resumed.step)})
        start = resumed or Position(0)
        self._outputs.display.start_clock()
        watchdog.grace_s = run.stop_grace_s
        kind = StreamingPipeline if self._config.streams else OrderedPipeline
        pipeline: Pipeline = kind(self._config, self._folder, self._runtime, start.step, start.cursor)
        with closing(pipeline):
            for step in range(start.step + 1, run.steps + 1):
                if watchdog.signal:
                    raise watchdog.stopped()
                await self._step(step, pipeline)
                async with pipeline.lending_slots() if self._evaluates(step) else nullcontext():
                    await self._evaluate_and_log()
                self._bad_values.check(last_step=step == run.steps)
                if step == run.steps or (run.save_every and step % run.save_every == 0) or step == self._best_step:
                    await self._start_saving()
        await self._finish_saving(sound_version=run.steps)

    async def _step_zero(self) -> None:
        """Warm up, and evaluate the policy before any RL."""
        await self._start_critic()
        await self._runtime.publish(0)
        self._unlogged = await self._warm_up()
        worth_saving = bool(self._config.warmup.episodes) or self._config.run.steps == 0
        if worth_saving:
            self._finished = Position(0, evaluation_due=self._evaluates(0))
        await self._evaluate_and_log()
        if worth_saving or self._best_step == 0:
            self._finished = Position(0)
            await self._start_saving()
            await self._saver.finish()

    async def _start_critic(self) -> None:
        """Take the critic of `run.init_from`, which an export has no place for."""
        config, folder = self._config, self._folder.initial / "critic"
        has_critic = config.run.init_from and folder.exists()
        if has_critic and not await self._runtime.on_trainers(Trainer.load_critic, folder.resolve()):
            log.warning(f"the critic of {config.run.init_from} has other sizes than this run's, which starts afresh.")

    async def _warm_up(self) -> dict[str, Any]:
        config, runtime, display = self._config, self._runtime, self._outputs.display
        if not config.warmup.episodes:
            return {}
        metrics: dict[str, Any] = {}
        with self._timed(metrics, "warmup"):
            display.doing("collecting demonstrations", announce=True)
            numbers = torch.arange(config.warmup.episodes)
            episodes = training_episodes(runtime.spec, config.run.seed, 1, numbers, Stream.WARMUP)
            demonstrations = await collection.run_episodes(runtime, episodes, None)
            self._bad_values.note_episodes("warm-up", demonstrations.episodes)
            if not demonstrations.trainable().any():
                raise RunError("every demonstration held a bad value, so there is nothing to imitate.")
            metrics["warmup/expert_success"] = demonstrations.metrics(runtime.spec)["success"]
            display.doing("imitating them", announce=True)
            result = await runtime.on_batch(Trainer.warm_up, demonstrations.batch())
            metrics |= result.metrics
            demonstrations = demonstrations.with_outliers(result.outliers)
            self._bad_values.note_episodes("warm-up", demonstrations.episodes)
            self._bad_values.note_far_readings("warm-up", demonstrations.episodes, result.far_episodes)
            metrics |= {"warmup/far_episodes": len(result.far_episodes)} if result.far_episodes else {}
            metrics |= {"warmup/bad_episodes": demonstrations.bad_count} if demonstrations.bad_count else {}
            await runtime.publish(0)
        return metrics

    async def _step(self, step: int, pipeline: Pipeline) -> None:
        times: dict[str, Any] = {}
        await self._runtime.monitor.busy()
        with self._timed(times, "step"):
            with self._timed(times, "collect"):
                self._outputs.display.doing("collecting")
                collected, cursor = await pipeline.next()
            self._runtime.monitor.tracer.note_rollout(*collected.sizes)
            self._check_policy(collected.episodes, collected.oldest_version)
            await self._finish_saving(sound_version=collected.oldest_version)  # before the weights change
            with self._timed(times, "train"):
                self._outputs.display.doing("training")
                position = Position(step, cursor, collected.states, self._evaluates(step))
                # A task of its own, so that an update in another thread or process still counts if the loop ends.
                self._train_step = asyncio.create_task(self._train(collected, position))
                await asyncio.shield(self._train_step)
            with self._timed(times, "sync"):
                await self._runtime.publish(step)
        self._unlogged |= times | await self._runtime.monitor.busy()
        self._unlogged |= self._meter.step_metrics(self._unlogged, self._flops, *await self._runtime.usage())

    def _check_policy(self, episodes: EpisodeTable, version: int) -> None:
        """Raise `Diverged` if the policy's own outputs were not finite in most episodes.

        In float16 the same signs come from an overflow, which leaves the weights as good as they were.
        """
        broken = (episodes.flaw == Flaw.POLICY).double().mean() > 0.5
        if broken and version > 0 and self._config.trainer.precision != "float16":
            raise Diverged(version)

    async def _train(self, collected: Rollout, position: Position) -> None:
        step, started = position.step, time.monotonic()
        self._watchdog.busy_until = started + self._config.run.stop_grace_s + 2 * self._longest_update_s
        result = StepResult()
        if collected.trainable().any():
            result = await self._runtime.on_batch(Trainer.train_step, collected.batch(), step)
        self._watchdog.busy_until = 0.0
        self._longest_update_s = max(self._longest_update_s, time.monotonic() - started)
        self._finished, self._flops = position, result.model_flops
        collected = collected.with_outliers(result.outliers)
        self._bad_values.note_step(step, collected.episodes, result.skipped_share)
        self._bad_values.note_far_readings(f"step {step}", collected.episodes, result.far_episodes)
        self._unlogged = self._step_metrics(step, collected, result.metrics)
        if result.far_episodes:
            self._unlogged["far_episodes"] = len(result.far_episodes)

    def _step_metrics(self, step: int, collected: Rollout, trained: dict[str, float]) -> dict[str, Any]:
        episodes = collected.episodes
        metrics = collected.metrics(self._runtime.spec) | trained | {"lag": step - 1 - collected.oldest_version}
        if self._config.run.max_lag:
            metrics["mean_lag"] = step - 1 - collected.mean_version
        self._totals = {name: total + metrics[name] for name, total in self._totals.items()}
        metrics |= {f"total_{name}": total for name, total in self._totals.items()}
        if not self._config.env.rewarded:
            metrics = {name: value for name, value in metrics.items() if not name.startswith(("reward", "success"))}
        sound = episodes.flaw == Flaw.NONE
        if self._config.collecting.compares_groups and sound.any():
            metrics["flat_groups"] = float(
                in_flat_group(episodes.total_reward[sound], episodes.group[sound]).double().mean()
            )
            if metrics["flat_groups"] == 1 and not self._warned_flat:
                self._warned_flat = True
                log.warning(f"step {step}: rewards were equal within every group, so they taught nothing.")
        return metrics

    def _evaluates(self, step: int) -> bool:
        run = self._config.run
        has_evaluation = self._runtime.spec.eval or self._runtime.eval_sets
        return bool(run.eval_every and has_evaluation) and (step % run.eval_every == 0 or step == run.steps)

    async def _evaluate(self, step: int) -> dict[str, Any]:
        if not self._evaluates(step):
            return {}
        config, runtime, folder = self._config, self._runtime, self._folder
        metrics: dict[str, Any] = {}
        with self._timed(metrics, "eval"):
            self._outputs.display.doing("evaluating", announce=step == 0)
            for eval_set in evaluation.own_and_named(config, runtime):
                place = eval_set.place(f"step_{step}")
                report, episodes = await evaluation.evaluate(
                    eval_set, runtime, step, folder.recordings(place), self._bad_values
                )
                self._check_policy(episodes, step)
                folder.write_evaluation(place, report)
                metrics |= evaluation.metrics(eval_set.name, report)
            if config.collecting.expert_acts and runtime.spec.eval:
                metrics["eval/loss"] = await evaluation.held_out_loss(config, runtime)
        score = scores.score({"step": step, **metrics})
        if config.run.keep_best and score and (self._best is None or score > self._best[0]):
            self._best = score, step
        return metrics

    @property
    def _best_step(self) -> int | None:
        return self._best[1] if self._best else None

    async def _evaluate_and_log(self) -> None:
        self._unlogged |= await self._evaluate(self._finished.step if self._finished else 0)
        self._finished = self._finished and replace(self._finished, evaluation_due=False)
        self._log()

    def _log(self) -> None:
        if self._unlogged:
            self._outputs.log({"step": self._finished.step if self._finished else 0, **self._unlogged})
            self._unlogged = {}

    async def _start_saving(self) -> None:
        """Start a checkpoint, which is written while the next batch is collected."""
        assert self._finished
        self._outputs.display.doing("saving")
        await self._runtime.wake_trainers()
        await self._saver.start(self._finished)

    async def _finish_saving(self, sound_version: int) -> None:
        """Wait for any checkpoint, and remove old ones. The newest whose weights are known to work always stays."""
        await self._saver.finish()
        saved = self._folder.saved_steps()
        untried = sum(step > sound_version for step in saved)
        keep = max(self._config.run.keep_checkpoints, untried + 1)
        if set(saved[:-keep]) - {self._best_step} and not self._bad_values.spoiled_steps:
            await asyncio.to_thread(self._folder.remove_old_checkpoints, keep, self._best_step)

    async def _wind_up(self, error: BaseException) -> None:
        """Let the work that is under way end, and save the last finished step. Only the trainer need be alive."""
        self._outputs.display.doing("saving")
        async with self._runtime.monitor.watching("trainer"):
            if self._train_step:
                await asyncio.wait([self._train_step], timeout=max(0.0, self._watchdog.busy_until - time.monotonic()))
                if not self._train_step.done():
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
        finished, runtime = self._finished, self._runtime
        if finished is None or finished.step == self._folder.latest():
            return
        with suppress(RunError):  # The weights matter more than their line of metrics.
            self._log()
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

    @contextmanager
    def _timed(self, metrics: dict[str, Any], phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with self._runtime.monitor.tracer.span(phase):
            yield
        metrics[f"time/{phase}"] = round(time.perf_counter() - started, 4)


def _begun_step(trainer: Trainer) -> int:
    return trainer.begun_step
