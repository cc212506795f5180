"""The one training loop: collect, update, publish; and now and then evaluate and save."""

import asyncio
import gc
import itertools
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from operator import methodcaller
from typing import Any

import torch

from triga import checkpoint, progress, rollout
from triga.algorithms.advantages import flat
from triga.collector import State
from triga.config import Config
from triga.evaluation import evaluate
from triga.folder import RunFolder
from triga.pipeline import Pipeline
from triga.report.page import Refresher
from triga.runtime import Launcher, Parcel, Runtime
from triga.schedule import training_episodes
from triga.seeds import Stream
from triga.trackers import Tracker, trackers
from triga_envs.errors import Fault, OutOfMemory, RunError, Stopped

log = logging.getLogger(__name__)


def train(config: Config, folder: RunFolder, launch: Launcher) -> None:
    """Start or resume the run in `folder`, which the caller has claimed and checked. After a fault, resume it."""
    signals: list[int] = []
    for restart in itertools.count(1):
        gc.collect()  # an earlier attempt's model is held by reference cycles
        try:
            asyncio.run(_attempt(config, folder, launch, signals))
            break
        except Fault as fault:
            if signals:
                raise Stopped(f"Could not save this step: {fault}", signals[0]) from None
            if restart > config.run.max_restarts:
                raise RunError(f"{fault}\nThe run.max_restarts={config.run.max_restarts} restarts are spent.") from None
            plan = "the beginning" if folder.latest() is None else f"step {folder.latest()}"
            if isinstance(fault, OutOfMemory):
                config.trainer.microbatch_tokens = max(1, config.trainer.microbatch_tokens // 2)
                plan += f", with trainer.microbatch_tokens={config.trainer.microbatch_tokens}"
            log.warning(f"{fault}\nRestart {restart} of {config.run.max_restarts}, from {plan}.")


async def _attempt(config: Config, folder: RunFolder, launch: Launcher, signals: list[int]) -> None:
    latest = folder.latest()
    with progress.display(latest or 0, config.run.steps) as display:
        display.doing("starting")
        async with launch(config) as runtime:
            await runtime.on_trainers(methodcaller("rehearse", runtime.spec))
            folder.begin(config)
            progress.say(f"Training in run.dir={folder.path}{'' if latest is None else f', from step {latest}'}")
            with trackers(config, folder) as track:
                refresh = Refresher(folder)
                try:
                    await _Runner(config, folder, runtime, display, track, refresh).run(signals)
                finally:
                    refresh(now=True)
                    runtime.monitor.write_trace(folder.trace_file)


class _Runner:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        runtime: Runtime,
        display: progress.Display,
        track: Tracker,
        refresh: Refresher,
    ) -> None:
        self._config, self._folder, self._runtime, self._display, self._track = config, folder, runtime, display, track
        self._refresh, self._issued = refresh, 0
        self._states: Sequence[Parcel[State]] = ()
        self._warned_flat = False

    async def run(self, signals: list[int]) -> None:
        run, latest = self._config.run, self._folder.latest()
        await self._runtime.monitor.busy()
        if latest is not None:
            self._issued = await checkpoint.restore(self._runtime, self._folder.checkpoint(latest))
        else:
            await self._runtime.publish(0)
            self._log(0, await self._warm_up() | await self._evaluate(0))
            if self._config.warmup.episodes or run.steps == 0:
                await self._save(0)
        self._display.start_clock()
        with _deferred(signals), closing(Pipeline(self._config, self._runtime, latest or 0, self._issued)) as pipeline:
            for step in range((latest or 0) + 1, run.steps + 1):
                self._log(step, await self._step(step, pipeline) | await self._evaluate(step))
                self._runtime.monitor.write_trace(self._folder.trace_file)
                stop = signals[:1]  # read once: one that arrives after this waits for the next step's checkpoint
                if stop or step == run.steps or (run.save_every and step % run.save_every == 0):
                    await self._save(step)
                if stop and step < run.steps:
                    raise Stopped(f"Saved step {step}. To go on, repeat with run.dir={self._folder.path}", stop[0])

    async def _warm_up(self) -> dict[str, Any]:
        config, runtime = self._config, self._runtime
        if not config.warmup.episodes:
            return {}
        metrics: dict[str, Any] = {}
        with self._timed(metrics, "warmup"):
            self._display.doing("collecting demonstrations", announce=True)
            numbers = torch.arange(config.warmup.episodes)
            episodes = training_episodes(runtime.spec, config.run.seed, 1, numbers, Stream.WARMUP)
            demonstrations = await rollout.run_episodes(runtime, episodes, None)
            metrics["warmup/expert_success"] = demonstrations.metrics()["success"]
            self._display.doing("imitating them", announce=True)
            metrics |= await runtime.on_trainers(lambda trainer: trainer.warm_up(demonstrations.batch()))
            await runtime.publish(0)
        return metrics

    async def _step(self, step: int, pipeline: Pipeline) -> dict[str, Any]:
        times: dict[str, Any] = {}
        await self._runtime.monitor.busy()
        with self._timed(times, "step"):
            with self._timed(times, "collect"):
                self._display.doing("collecting")
                collected, self._issued = await pipeline.next()
                self._states = collected.states
            with self._timed(times, "train"):
                self._display.doing("training")
                trained = await self._runtime.on_trainers(lambda trainer: trainer.update(collected.batch(), step))
            with self._timed(times, "sync"):
                await self._runtime.publish(step)
        episodes = collected.episodes
        metrics = collected.metrics() | trained | {"lag": step - 1 - int(episodes["version"].min())}
        if not self._config.env.rewarded:
            metrics = {name: value for name, value in metrics.items() if not name.startswith(("reward", "success"))}
        if self._config.algorithm.grouped:
            metrics["flat_groups"] = float(flat(episodes["return"], episodes["group"]).double().mean())
            if metrics["flat_groups"] == 1 and not self._warned_flat:
                self._warned_flat = True
                log.warning(f"step {step}: rewards were equal within every group, so they taught nothing.")
        return metrics | times | await self._runtime.monitor.busy()

    async def _evaluate(self, step: int) -> dict[str, Any]:
        run = self._config.run
        if not run.eval_every or not self._runtime.spec.eval or (step % run.eval_every and step != run.steps):
            return {}
        times: dict[str, Any] = {}
        with self._timed(times, "eval"):
            self._display.doing("evaluating", announce=step == 0)
            report = await evaluate(self._config, self._runtime, step, self._folder.recordings(f"step_{step}"))
            self._folder.write_evaluation(f"step_{step}", report)
        return {f"eval/{name}": mean for name, mean in report["means"].items()} | times

    async def _save(self, step: int) -> None:
        self._display.doing("saving")
        with self._timed({}, "save"), self._folder.saving(step, self._config.run.keep_checkpoints) as path:
            await checkpoint.save(self._runtime, path, step, self._issued, self._states)

    def _log(self, step: int, metrics: dict[str, Any]) -> None:
        if metrics:
            line = {"step": step, **metrics}
            for write in (self._folder.log, self._track, self._display.show):
                write(line)
            self._refresh(now="eval/success" in line)

    @contextmanager
    def _timed(self, metrics: dict[str, Any], phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with self._runtime.monitor.tracer.span(phase):
            yield
        metrics[f"time/{phase}"] = round(time.perf_counter() - started, 4)


@contextmanager
def _deferred(received: list[int]) -> Iterator[None]:
    """Note SIGTERM and Ctrl-C, for the loop to act on between steps. A second Ctrl-C acts at once."""

    def note(number: int, frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        # Not through sys.stderr, whose lock the interrupted code may hold.
        os.write(2, b"\nFinishing this step and saving it. Press Ctrl-C again to stop at once.\n")

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT) if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
