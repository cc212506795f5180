"""Running episodes, and moving their trajectories into a LeRobot data set."""

import logging
import os
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from triga.bad_values import BadValueLog, Flaw
from triga.policy import Decisions
from triga.ragged import Columns
from triga.rollout.collector import Collector
from triga.rollout.engine import Engine
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga.seeds import SeedStream
from triga_envs import Env
from triga_envs.adapters.demonstrations.lerobot_writer import LeRobotWriter
from triga_envs.host.trajectory import Trajectory

log = logging.getLogger("triga.record")

_META_BYTES, _META_BYTES_EACH = 2**18, 2**14


class _NoEngine:
    """Stands in for an engine while an expert decides, so that no policy need be loaded."""

    async def encode(self, obs: Columns, chunks: Tensor, keys: Tensor | None = None) -> Decisions:
        return Decisions(chunks, {}, torch.full((len(chunks),), chunks.shape[1]), {})


class Recorder:
    """What runs episodes for `triga record`, and writes those that it keeps.

    Episodes run as an evaluation's do, but never from its seeds. They are kept in the order of the schedule, so
    the data set does not depend on the number of slots. Trajectories pass through the folder `scratch`.
    """

    def __init__(self, folder: Path, scratch: Path, *, only_successes: bool) -> None:
        self._folder, self._scratch, self._only_successes = folder, scratch, only_successes
        self.attempts, self.successes, self.kept, self.frames = 0, 0, 0, 0

    def begin(self, env: Env, slots: int, engine: Engine | None, seed: int, temperature: float) -> None:
        """Take the environment, which keeps trajectories. Without an engine, its expert decides."""
        self._collector = Collector(env, engine or cast(Engine, _NoEngine()), range(slots), slots)
        self._slots, self._seed, self._temperature = slots, seed, temperature if engine else None
        if depths := [key for key in env.spec.shapes if key.endswith("depth")]:
            log.warning(f"the data set will have the cameras' colours, but not their {' or '.join(depths)}.")
        self._writer, self._bad_values = LeRobotWriter(self._folder, env.spec), BadValueLog(env.spec, 0)

    async def run_more(self, wanted: int) -> None:
        """Run an episode in each slot, and keep those that qualify until there are `wanted` in all."""
        self._reserve_room(wanted)
        count = self._slots if self._only_successes else min(self._slots, wanted - self.kept)
        numbers = self.attempts + torch.arange(count)
        schedule = training_episodes(self._collector.spec, self._seed, 1, numbers, SeedStream.RECORD)
        paths = {number: str(self._scratch / str(number)) for number in numbers.tolist()}
        episodes = (await self._collector.run(schedule, Acting(self._temperature, train=False), paths)).episodes
        self._bad_values.note_episodes("recording", episodes)
        for path, success, flaw in zip(paths.values(), episodes.success.tolist(), episodes.flaw, strict=True):
            if self.kept == wanted:
                break
            self.attempts, self.successes = self.attempts + 1, self.successes + success
            if flaw == Flaw.NONE and (success or not self._only_successes):
                self._writer.add(Trajectory.read(path))
                self.kept, self.frames = len(self._writer), self._writer.frames
        for file in self._scratch.glob("[0-9]*"):
            file.unlink()

    def _reserve_room(self, wanted: int) -> None:
        """Hold the room that `finish` needs, so that a full disk costs none of the finished episodes."""
        episodes = min(wanted, self.kept + self._slots)
        with (self._scratch / "reserve").open("ab") as reserve:
            reserve.write(os.urandom(max(0, _META_BYTES + episodes * _META_BYTES_EACH - reserve.tell())))

    def finish(self) -> None:
        self._writer.finish()
