"""Plain synchronous simulators, one for each slot, run a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from triga_envs.protocol import End, Obs, Packed, Spec, Starts, Step
from triga_envs.video import write_video


class Outcome(NamedTuple):
    reward: float
    end: End
    success: bool


class Simulator(ABC):
    """One episode at a time. Stepping and observing are apart, so that nothing is rendered inside a chunk."""

    spec: Spec
    fps: int = 20

    @abstractmethod
    def reset(self, task: int, seed: int) -> None: ...

    @abstractmethod
    def step(self, action: np.ndarray) -> Outcome: ...

    @abstractmethod
    def observe(self) -> Mapping[str, np.ndarray | str]: ...

    def render(self) -> np.ndarray | None:
        """A [height, width, 3] uint8 frame for a video, if there is a camera."""
        return None

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The action to imitate and the action to run, which may add noise. Needed if `spec.expert`."""
        raise NotImplementedError


@dataclass
class _Episode:
    simulator: Simulator
    rng: np.random.Generator
    video: str | None
    frames: list[np.ndarray]
    end: End = End.OPEN
    success: bool = False

    def step(self, action: np.ndarray) -> float:
        reward, self.end, success = self.simulator.step(action)
        self.success |= success
        self.film()
        return reward

    def film(self) -> None:
        if self.video is None or (frame := self.simulator.render()) is None:
            return
        self.frames.append(frame)
        if self.end != End.OPEN:
            write_video(f"{self.video}.mp4", self.frames, self.simulator.fps)


class Slots:
    """The `Env` calls, blocking, over simulators keyed by slot."""

    def __init__(self, simulators: Mapping[int, Simulator]) -> None:
        self._simulators = simulators
        self._episodes: dict[int, _Episode] = {}
        self.spec = next(iter(simulators.values())).spec

    def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        for slot, task, seed in zip(slots.tolist(), starts.task.tolist(), starts.seed.tolist(), strict=True):
            simulator = self._simulators[slot]
            simulator.reset(task, seed)
            self._episodes[slot] = _Episode(simulator, np.random.default_rng(seed), starts.record.get(slot), [])
            self._episodes[slot].film()
        return _observe([self._episodes[slot] for slot in slots])

    def step(self, slots: np.ndarray, chunks: np.ndarray) -> Step:
        return self._run(slots, chunks, expert=False)

    def demonstrate(self, slots: np.ndarray) -> tuple[np.ndarray, Step]:
        labels = np.zeros((len(slots), self.spec.chunk, *self.spec.action_shape), dtype=np.float32)
        return labels, self._run(slots, labels, expert=True)

    def _run(self, slots: np.ndarray, chunks: np.ndarray, *, expert: bool) -> Step:
        """Run each slot's chunk. With `expert`, write the expert's actions into `chunks` instead."""
        episodes = [self._episodes[slot] for slot in slots]
        rewards = np.zeros(chunks.shape[:2], dtype=np.float32)
        executed = np.zeros(len(slots), dtype=np.int64)
        for row, episode in enumerate(episodes):
            for index, action in enumerate(chunks[row]):
                if expert:
                    chunks[row, index], action = episode.simulator.expert(episode.rng)
                rewards[row, index] = episode.step(action)
                executed[row] += 1
                if episode.end != End.OPEN:
                    break
        return Step(
            obs=_observe([episode for episode in episodes if episode.end != End.TERMINATED]),
            rewards=rewards,
            executed=executed,
            end=np.array([episode.end for episode in episodes], dtype=np.int64),
            success=np.array([episode.success for episode in episodes]),
            measures={},
        )


def _observe(episodes: Sequence[_Episode]) -> Obs:
    rows = [episode.simulator.observe() for episode in episodes]
    return {key: _column([row[key] for row in rows]) for key in (rows[0] if rows else ())}


def _column(rows: list) -> np.ndarray | Packed:
    if isinstance(rows[0], str):
        return Packed.of([np.frombuffer(row.encode(), dtype=np.uint8) for row in rows])
    return np.stack(rows)
