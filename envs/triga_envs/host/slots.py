"""Simulators, one for each slot, run a chunk at a time."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from triga_envs.actions import ActionScale
from triga_envs.host.episode import Episode, Start, check_frame, shapes_of, with_instruction
from triga_envs.host.rules import Rules
from triga_envs.host.trajectory import Trajectory
from triga_envs.host.video import Video
from triga_envs.protocol import End, Obs, Packed, Starts, Step
from triga_envs.simulator import Simulator


class Slots:
    """A blocking implementation of `Env`'s methods, with one simulator for each slot.

    `heartbeat` is called with a slot's number before each call to its simulator.
    """

    def __init__(
        self, simulators: Mapping[int, Simulator], rules: Rules, heartbeat: Callable[[int], None] = lambda slot: None
    ) -> None:
        self._simulators, self._rules, self._heartbeat = simulators, rules, heartbeat
        self._episodes: dict[int, Episode] = {}
        self.videos: list[Video] = []
        """The videos of the episodes that have ended, for the caller to take."""
        self.trajectories: list[Trajectory] = []
        """Their trajectories, likewise."""
        # A first observation gives the shapes, and shows a missing renderer before any model loads.
        first = next(iter(simulators.values()))
        self._own_instructions = dict(enumerate(rules.instructions.of(first.tasks))) if rules.instructions else {}
        held_out = first.holds_out_starts()
        first.reset(0, 0)
        obs = with_instruction(first.observe(), self._own_instructions.get(0))
        for key in (key for key in obs if key.endswith("image")):
            check_frame(f"{first.tasks[0]} observed as its {key}", obs[key])
        self.spec = rules.spec(
            first.tasks,
            [first.time_limit(task) for task in range(len(first.tasks))],
            first.trials,
            subsets=list(first.subsets),
            shapes=shapes_of(obs),
            action_shape=tuple(first.action_shape),
            choices=tuple(first.choices),
            expert=first.has_expert,
            task_without_expert=first.task_without_expert,
            about=dict(first.about),
            benchmark_differences=list(first.benchmark_differences),
            held_out=held_out,
            replay_safe=first.replay_safe,
            upside_down=first.upside_down,
            action_ranges=tuple(first.action_ranges),
            saturation_limits=_saturation_limits(first),
            state_names=tuple(first.state_names),
            action_names=tuple(first.action_names),
        )

    def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        return self._observe([self._begin(slot, start) for slot, start in Start.each(slots, starts).items()])

    def step(self, slots: np.ndarray, chunks: np.ndarray) -> Step:
        return self._run(slots, chunks.shape[1], lambda row, episode: episode.run(chunks[row]))

    def demonstrate(self, slots: np.ndarray) -> tuple[np.ndarray, Step]:
        labels = self._blank_chunks(len(slots))
        return labels, self._run(slots, self.spec.chunk, lambda row, episode: episode.demonstrate(labels[row]))

    def supervise(self, slots: np.ndarray, chunks: np.ndarray, takes_over: np.ndarray) -> tuple[np.ndarray, Step]:
        labels = self._blank_chunks(len(slots))

        def run(row: int, episode: Episode) -> list[float]:
            return episode.supervise(labels[row] if takes_over[row] else chunks[row], labels[row])

        return labels, self._run(slots, self.spec.chunk, run)

    def digests(self, slots: np.ndarray) -> list[int]:
        """Return checksums of each episode's return and last observation."""
        return [self._episodes[slot].digest for slot in slots]

    def replay(self, slot: int, start: Start, chunks: Sequence[np.ndarray | None], digest: int) -> None:
        """Bring an episode back, rendering only its last observation. None is a chunk of the expert's.

        If the simulator does not say that this is safe, no action is run. Then, or if the actions lead anywhere but to
        `digest`, the slot's next step reports the episode as lost.
        """
        episode, is_safe = self._begin(slot, start), self._simulators[slot].replay_safe
        for chunk in chunks if is_safe else ():
            if chunk is None:
                episode.demonstrate(self._blank_chunks(1)[0])
            else:
                episode.run(chunk)
        if is_safe and episode.end == End.OPEN:
            episode.observe(self.spec.shapes)
        if not is_safe or episode.end != End.OPEN or episode.digest != digest:
            episode.end, episode.video, episode.trajectory = End.LOST, None, None

    def close(self) -> None:
        for simulator in self._simulators.values():
            simulator.close()

    def _begin(self, slot: int, start: Start) -> Episode:
        own_instruction = self._own_instructions.get(start.task)
        self._episodes[slot] = Episode(
            self._simulators[slot], self._rules, start, lambda: self._heartbeat(slot), own_instruction
        )
        return self._episodes[slot]

    def _blank_chunks(self, count: int) -> np.ndarray:
        return np.zeros((count, self.spec.chunk, *self.spec.action_shape), dtype=np.float32)

    def _run(self, slots: np.ndarray, chunk: int, run: Callable[[int, Episode], list[float]]) -> Step:
        """`run` takes a row's number and its episode, runs up to `chunk` actions, and returns the rewards."""
        episodes = [self._episodes[slot] for slot in slots]
        rewards = np.zeros((len(slots), chunk), dtype=np.float32)
        executed = np.zeros(len(slots), dtype=np.int64)
        for row, episode in enumerate(episodes):
            earned = run(row, episode)
            executed[row], rewards[row, : len(earned)] = len(earned), earned
            if episode.end != End.OPEN and episode.video:
                self.videos.append(episode.video)
                episode.video = None
            if episode.end != End.OPEN and episode.trajectory:
                self.trajectories.append(episode.trajectory)
                episode.trajectory = None
        success_at_end = np.array([episode.success_at_end for episode in episodes])
        return Step(
            obs=self._observe([episode for episode in episodes if episode.end in (End.OPEN, End.TRUNCATED)]),
            rewards=rewards,
            executed=executed,
            end=np.array([episode.end for episode in episodes], dtype=np.int64),
            success=np.array([episode.success for episode in episodes]),
            measures={"success_at_end": success_at_end, **_info_measures(episodes)},
        )

    def _observe(self, episodes: Sequence[Episode]) -> Obs:
        rows = [episode.observe(self.spec.shapes) for episode in episodes]
        return {key: _column([row[key] for row in rows]) for key in (rows[0] if rows else ())}


def _saturation_limits(simulator: Simulator) -> tuple[tuple[float, float], ...]:
    if simulator.action_ranges:
        return ActionScale(simulator.action_ranges, simulator.choices).saturation_limits()
    return tuple(simulator.saturation_limits)


def _info_measures(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """Return the `info/NAME` measures of the episodes that have ended."""
    means = [{} if episode.end == End.OPEN else episode.info_means() for episode in episodes]
    names = dict.fromkeys(name for each in means for name in each)
    return {f"info/{name}": np.array([each.get(name, np.nan) for each in means]) for name in names}


def _column(rows: list) -> np.ndarray | Packed:
    if isinstance(rows[0], str):
        return Packed.of([np.frombuffer(row.encode(), dtype=np.uint8) for row in rows])
    return np.stack(rows)
