"""Simulators, one for each slot, run a chunk at a time."""

import logging
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from triga_envs.errors import UserError
from triga_envs.host.rules import Rules
from triga_envs.host.video import Video
from triga_envs.protocol import End, Obs, Packed, Starts, Step
from triga_envs.simulator import Simulator

log = logging.getLogger("triga.envs")

_LONG, _ENDLESS = 2_000, 100_000
"""Steps after which an episode with no time limit gets a warning, and is taken to have no end."""


class Start(NamedTuple):
    """How one episode begins: a row of `Starts`."""

    task: int
    seed: int
    video: str | None
    evaluation: bool

    @classmethod
    def each(cls, slots: np.ndarray, starts: Starts) -> dict[int, "Start"]:
        rows = zip(slots.tolist(), starts.task.tolist(), starts.seed.tolist(), strict=True)
        return {slot: cls(task, seed, starts.record.get(slot), starts.evaluation) for slot, task, seed in rows}


class _Episode:
    """One episode in one simulator. If `own_instruction` is given, it replaces the simulator's."""

    def __init__(
        self,
        simulator: Simulator,
        rules: Rules,
        start: Start,
        heartbeat: Callable[[], None],
        own_instruction: str | None,
    ) -> None:
        self._simulator, self._rules, self._start, self._heartbeat = simulator, rules, start, heartbeat
        self._own_instruction = own_instruction
        self._limit = rules.limit(simulator.time_limit(start.task), start.evaluation)
        self.task = simulator.tasks[start.task]
        self._rng = np.random.default_rng(start.seed)
        self._steps, self._return = 0, 0.0
        self.end, self.success, self.success_at_end, self.digest = End.OPEN, False, False, 0
        heartbeat()
        simulator.reset(start.task, start.seed)
        caption = own_instruction or simulator.instruction or self.task
        fps = simulator.steps_a_second / simulator.steps_a_frame
        self.video = Video(start.video, caption, fps) if start.video else None
        self._record_frame()

    def __str__(self) -> str:
        return f"{self.task}, with seed {self._start.seed} at step {self._steps},"

    def run(self, chunk: np.ndarray, expert: bool) -> list[float]:
        """Run a chunk, and return the rewards of the actions that ran.

        With `expert`, its actions are written into `chunk` instead.
        """
        rewards = []
        for index, action in enumerate(chunk):
            if self.end != End.OPEN:
                break
            self._heartbeat()
            if expert:
                chunk[index:], action = self._simulator.expert(self._rng)  # the last one fills a chunk that ends early
            rewards.append(self._step(action))
        return rewards

    def _step(self, action: np.ndarray) -> float:
        reward, end, success = self._simulator.step(action)
        self._steps, self._return = self._steps + 1, self._return + float(reward)
        self.success, self.success_at_end = self.success or bool(success), bool(success)
        self.end = self._rules.early(self._start.evaluation) if end == End.TERMINATED else End(end)
        if self.end == End.OPEN and self._steps == self._limit:
            self.end = End.TRUNCATED
        if self.end == End.OPEN and self._limit is None and self._steps in (_LONG, _ENDLESS):
            endless = f"an episode of {self.task} has not ended after {self._steps:,} steps. Set env.max_steps."
            if self._steps == _ENDLESS:
                raise UserError(endless)
            log.warning(endless)
        if self.end == End.OPEN and not math.isfinite(self._return):
            self.end = End.TERMINATED  # The caller sets the episode aside, so the rest of its chunk need not run.
        if self.end != End.OPEN or self._steps % self._simulator.steps_a_frame == 0:
            self._record_frame()
        return reward

    def observe(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        self._heartbeat()
        obs = _with_instruction(self._simulator.observe(), self._own_instruction)
        if _shapes(obs) != shapes:
            raise UserError(f"{self} observed {_shapes(obs)}, but every observation must be as the first: {shapes}.")
        self.digest = zlib.crc32(repr(self._return).encode())
        for value in obs.values():
            raw = value.encode() if isinstance(value, str) else np.asarray(value).tobytes()
            self.digest = zlib.crc32(raw, self.digest)
        return self._rules.shown(obs)

    def _record_frame(self) -> None:
        if self.video is None:
            return
        self._heartbeat()
        try:
            frame = self._simulator.render()
            if frame is not None:
                _check_frame(f"{self.task} rendered", frame)
        except Exception as error:
            log.warning(f"there will be no videos: {error if isinstance(error, UserError) else repr(error)}")
            frame = None
        if frame is None:
            self.video = None
        else:
            self.video.add(frame, self._steps, self.success)


class Slots:
    """A blocking implementation of `Env`'s methods, with one simulator for each slot.

    `heartbeat` is called with a slot's number before each call to its simulator.
    """

    def __init__(
        self, simulators: Mapping[int, Simulator], rules: Rules, heartbeat: Callable[[int], None] = lambda slot: None
    ) -> None:
        self._simulators, self._rules, self._heartbeat = simulators, rules, heartbeat
        self._episodes: dict[int, _Episode] = {}
        self.videos: list[Video] = []
        """The videos of the episodes that have ended, for the caller to take."""
        # A first observation gives the shapes, and shows a missing renderer before any model loads.
        first = next(iter(simulators.values()))
        self._own_instructions = dict(enumerate(rules.instructions.of(first.tasks))) if rules.instructions else {}
        first.reset(0, 0)
        obs = _with_instruction(first.observe(), self._own_instructions.get(0))
        for key in (key for key in obs if key.endswith("image")):
            _check_frame(f"{first.tasks[0]} observed as its {key}", obs[key])
        self.spec = rules.spec(
            first.tasks,
            [first.time_limit(task) for task in range(len(first.tasks))],
            first.trials,
            shapes=_shapes(obs),
            action_shape=tuple(first.action_shape),
            choices=tuple(first.choices),
            expert=first.has_expert,
            about=dict(first.about),
            departures=list(first.departures),
            upside_down=first.upside_down,
            action_ranges=tuple(first.action_ranges),
        )

    def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        return self._observe([self._begin(slot, start) for slot, start in Start.each(slots, starts).items()])

    def step(self, slots: np.ndarray, chunks: np.ndarray) -> Step:
        return self._run(slots, chunks, expert=False)

    def demonstrate(self, slots: np.ndarray) -> tuple[np.ndarray, Step]:
        labels = self._blank_chunks(len(slots))
        return labels, self._run(slots, labels, expert=True)

    def digests(self, slots: np.ndarray) -> list[int]:
        """Return checksums of each episode's return and last observation."""
        return [self._episodes[slot].digest for slot in slots]

    def replay(self, slot: int, start: Start, chunks: Sequence[np.ndarray | None], digest: int) -> None:
        """Bring an episode back, rendering only its last observation. None is a chunk of the expert's.

        If that leads anywhere but to `digest`, the slot's next step reports the episode as lost.
        """
        episode = self._begin(slot, start)
        for chunk in chunks:
            episode.run(self._blank_chunks(1)[0] if chunk is None else chunk, expert=chunk is None)
        if episode.end == End.OPEN:
            episode.observe(self.spec.shapes)
        if episode.end != End.OPEN or episode.digest != digest:
            episode.end, episode.video = End.LOST, None

    def close(self) -> None:
        for simulator in self._simulators.values():
            simulator.close()

    def _begin(self, slot: int, start: Start) -> _Episode:
        own_instruction = self._own_instructions.get(start.task)
        self._episodes[slot] = _Episode(
            self._simulators[slot], self._rules, start, lambda: self._heartbeat(slot), own_instruction
        )
        return self._episodes[slot]

    def _blank_chunks(self, count: int) -> np.ndarray:
        return np.zeros((count, self.spec.chunk, *self.spec.action_shape), dtype=np.float32)

    def _run(self, slots: np.ndarray, chunks: np.ndarray, *, expert: bool) -> Step:
        episodes = [self._episodes[slot] for slot in slots]
        rewards = np.zeros(chunks.shape[:2], dtype=np.float32)
        executed = np.zeros(len(slots), dtype=np.int64)
        for row, episode in enumerate(episodes):
            earned = episode.run(chunks[row], expert)
            executed[row], rewards[row, : len(earned)] = len(earned), earned
            if episode.end != End.OPEN and episode.video:
                self.videos.append(episode.video)
                episode.video = None
        return Step(
            obs=self._observe([episode for episode in episodes if episode.end in (End.OPEN, End.TRUNCATED)]),
            rewards=rewards,
            executed=executed,
            end=np.array([episode.end for episode in episodes], dtype=np.int64),
            success=np.array([episode.success for episode in episodes]),
            measures={"success_at_end": np.array([episode.success_at_end for episode in episodes])},
        )

    def _observe(self, episodes: Sequence[_Episode]) -> Obs:
        rows = [episode.observe(self.spec.shapes) for episode in episodes]
        return {key: _column([row[key] for row in rows]) for key in (rows[0] if rows else ())}


def _with_instruction(obs: Mapping[str, Any], own_instruction: str | None) -> Mapping[str, Any]:
    return obs if own_instruction is None else {**obs, "instruction": own_instruction}


def _shapes(obs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: () if isinstance(value, str) else np.shape(value) for key, value in obs.items()}


def _check_frame(origin: str, frame: Any) -> None:
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
        raise UserError(f"{origin} a {list(frame.shape)} {frame.dtype}, but a frame is [height, width, 3] uint8.")


def _column(rows: list) -> np.ndarray | Packed:
    if isinstance(rows[0], str):
        return Packed.of([np.frombuffer(row.encode(), dtype=np.uint8) for row in rows])
    return np.stack(rows)
