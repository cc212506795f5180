"""The one training loop: collect, update, publish; and now and then evaluate and save."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any

import torch

from triga import checkpoint, progress, rollout
from triga.algorithms.advantages import flat
from triga.config import Config
from triga.evaluation import evaluate
from triga.folder import RunFolder
from triga.runtime import Runtime, in_process
from triga.schedule import training_episodes
from triga.seeds import Stream
from triga.trackers import Tracker, trackers
from triga_envs.errors import Stopped

log = logging.getLogger(__name__)

Launcher = Callable[[Config], AbstractAsyncContextManager[Runtime]]


async def train(config: Config, folder: RunFolder, launch: Launcher = in_process) -> None:
    """Start or resume the run in `folder`, which the caller has claimed and checked."""
    latest = folder.latest()
    if latest != config.run.steps:
        with progress.display(latest or 0, config.run.steps) as display:
            display.doing("starting")
            async with launch(config) as runtime:
                folder.begin(config)
                resumed = "" if latest is None else f", from step {latest}"
                progress.say(f"Training in run.dir={folder.path}{resumed}")
                with trackers(config, folder) as track:
                    await _Runner(config, folder, runtime, display, track).run()
    progress.summarize(folder.metrics(), folder.path)


class _Runner:
    def __init__(
        self, config: Config, folder: RunFolder, runtime: Runtime, display: progress.Display, track: Tracker
    ) -> None:
        self._config, self._folder, self._runtime, self._display, self._track = config, folder, runtime, display, track
        self._issued = 0
        self._warned_flat = False

    async def run(self) -> None:
        run, latest = self._config.run, self._folder.latest()
        if latest is not None:
            self._issued = await checkpoint.restore(self._runtime, self._folder.checkpoint(latest))
        else:
            self._log(0, await self._warm_up() | await self._evaluate(0))
            if self._config.warmup.episodes or run.steps == 0:
                await self._save(0)
        self._display.start_clock()
        with _deferred_signals() as signals:
            for step in range((latest or 0) + 1, run.steps + 1):
                self._log(step, await self._step(step) | await self._evaluate(step))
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
        with _timed(metrics, "time/warmup"):
            self._display.doing("collecting demonstrations", announce=True)
            numbers = torch.arange(config.warmup.episodes)
            episodes = training_episodes(runtime.spec, config.run.seed, 1, numbers, Stream.WARMUP)
            demonstrations = await rollout.run_episodes(runtime, episodes, None)
            metrics["warmup/expert_success"] = demonstrations.metrics()["success"]
            self._display.doing("imitating them", announce=True)
            metrics |= await runtime.on_trainers(lambda trainer: trainer.warm_up(demonstrations.batch()))
            await runtime.publish(0)
        return metrics

    async def _step(self, step: int) -> dict[str, Any]:
        times: dict[str, Any] = {}
        with _timed(times, "time/step"):
            with _timed(times, "time/collect"):
                self._display.doing("collecting")
                collected, self._issued = await rollout.gather(self._config, self._runtime, self._issued)
            with _timed(times, "time/train"):
                self._display.doing("training")
                trained = await self._runtime.on_trainers(lambda trainer: trainer.update(collected.batch(), step))
            with _timed(times, "time/sync"):
                await self._runtime.publish(step)
        episodes = collected.episodes
        metrics = collected.metrics() | trained | {"lag": step - 1 - int(episodes["version"].min())}
        if self._config.algorithm.grouped:
            metrics["flat_groups"] = float(flat(episodes["return"], episodes["group"]).double().mean())
            if metrics["flat_groups"] == 1 and not self._warned_flat:
                self._warned_flat = True
                log.warning(f"step {step}: rewards were equal within every group, so they taught nothing.")
        return metrics | times

    async def _evaluate(self, step: int) -> dict[str, Any]:
        run = self._config.run
        if not run.eval_every or not self._runtime.spec.eval or (step % run.eval_every and step != run.steps):
            return {}
        times: dict[str, Any] = {}
        with _timed(times, "time/eval"):
            self._display.doing("evaluating", announce=step == 0)
            report = await evaluate(self._config, self._runtime, step, self._folder.recordings(f"step_{step}"))
            self._folder.write_evaluation(f"step_{step}", report)
        return {f"eval/{name}": mean for name, mean in report["means"].items()} | times

    async def _save(self, step: int) -> None:
        self._display.doing("saving")
        with self._folder.saving(step, self._config.run.keep_checkpoints) as path:
            await checkpoint.save(self._runtime, path, step, self._issued)

    def _log(self, step: int, metrics: dict[str, Any]) -> None:
        if metrics:
            line = {"step": step, **metrics}
            for write in (self._folder.log, self._track, self._display.show):
                write(line)


@contextmanager
def _timed(metrics: dict[str, Any], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[name] = round(time.perf_counter() - started, 4)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C, for the loop to act on between steps. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        # Not through sys.stderr, whose lock the interrupted code may hold.
        os.write(2, b"\nFinishing this step and saving it. Press Ctrl-C again to stop at once.\n")

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT) if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
