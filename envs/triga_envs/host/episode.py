"""One episode in one simulator: its time limit, its figures, and any video or trajectory of it."""

import logging
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from triga_envs.errors import UserError
from triga_envs.host.rules import Rules
from triga_envs.host.trajectory import Trajectory
from triga_envs.host.video import Video, side_by_side
from triga_envs.protocol import End, Starts
from triga_envs.simulator import Simulator

log = logging.getLogger("triga.envs")

_LONG, _ENDLESS = 2_000, 100_000
"""Steps after which an episode with no time limit gets a warning, and is taken to have no end."""
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class Start(NamedTuple):
    """How one episode begins: a row of `Starts`."""

    task: int
    seed: int
    path: str | None
    """Where the episode is to be written out, if anywhere."""
    evaluation: bool

    @classmethod
    def each(cls, slots: np.ndarray, starts: Starts) -> dict[int, "Start"]:
        rows = zip(slots.tolist(), starts.task.tolist(), starts.seed.tolist(), strict=True)
        return {slot: cls(task, seed, starts.record.get(slot), starts.evaluation) for slot, task, seed in rows}


class Episode:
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
        self._terminated = False
        """Whether the simulator called its last step the end, whatever the rules made of that."""
        self._info_sums: dict[str, float] = {}
        self._info_counts: dict[str, int] = {}
        self._observed: Mapping[str, Any] | None = None
        """The observation that has been made since the last step, if any."""
        heartbeat()
        simulator.reset(start.task, start.seed)
        caption = own_instruction or simulator.instruction or self.task
        self._steps_a_frame = simulator.steps_a_frame
        if rules.video == "policy":  # It sees a frame only as it decides.
            self._steps_a_frame = math.ceil(simulator.steps_a_frame / rules.chunk) * rules.chunk
        self.video: Video | None = None
        self.trajectory: Trajectory | None = None
        if start.path and rules.keeps_trajectories:
            self.trajectory = Trajectory(start.path, caption, simulator.steps_a_second)
        elif start.path:
            self.video = Video(start.path, caption, simulator.steps_a_second / self._steps_a_frame)
        self._record_frame()

    def __str__(self) -> str:
        return f"{self.task}, with seed {self._start.seed} at step {self._steps},"

    def run(self, chunk: np.ndarray) -> list[float]:
        """Run a chunk, and return the rewards of the actions that ran."""
        return self._run(chunk, chunk.__getitem__)

    def demonstrate(self, labels: np.ndarray) -> list[float]:
        """Let the expert act for a chunk, and write the actions to imitate into `labels`."""
        return self._run(labels, lambda index: self._ask_expert(labels, index))

    def supervise(self, chunk: np.ndarray, labels: np.ndarray) -> list[float]:
        """Run a chunk, and before each action write the expert's own into `labels`, which may be the chunk itself."""

        def action_at(index: int) -> np.ndarray:
            self._ask_expert(labels, index)
            return chunk[index]

        return self._run(chunk, action_at)

    def _ask_expert(self, labels: np.ndarray, index: int) -> np.ndarray:
        """Write the expert's label, which also fills a chunk that ends early. Return the action that it would run."""
        labels[index:], action = self._simulator.expert(self._rng)
        return action

    def _run(self, chunk: np.ndarray, action_at: Callable[[int], np.ndarray]) -> list[float]:
        """Run the action that `action_at` gives for each place in the chunk.

        That may be the chunk's own with an expert's noise added, so a trajectory keeps both.
        """
        rewards = []
        for index in range(len(chunk)):
            if self.end != End.OPEN:
                break
            self._heartbeat()
            action = action_at(index)
            seen = self._copy_observation() if self.trajectory else {}
            executed = np.array(action) if self.trajectory else None
            rewards.append(self._step(action))
            if self.trajectory:
                outcome = {"reward": float(rewards[-1]), "success": self.success_at_end, "terminated": self._terminated}
                self.trajectory.add({**seen, "action": chunk[index].copy(), "executed_action": executed, **outcome})
        return rewards

    def info_means(self) -> dict[str, float]:
        """Return the mean of each number in the simulator's `step_info`, over the steps that had it."""
        return {name: total / self._info_counts[name] for name, total in self._info_sums.items()}

    def _copy_observation(self) -> dict[str, np.ndarray]:
        obs = self._observed or self._rules.shown(self._simulator.observe())
        if self.trajectory and self._steps == 0:
            self.trajectory.instruction = obs.get("instruction", self.trajectory.instruction)
        return {key: np.array(value) for key, value in obs.items() if not isinstance(value, str)}

    def _add_info(self) -> None:
        for name, value in self._simulator.step_info.items():
            if isinstance(value, _NUMBERS) and math.isfinite(value):
                self._info_sums[name] = self._info_sums.get(name, 0.0) + float(value)
                self._info_counts[name] = self._info_counts.get(name, 0) + 1

    def _step(self, action: np.ndarray) -> float:
        reward, end, success = self._simulator.step(action)
        self._observed, self._terminated = None, end == End.TERMINATED
        self._add_info()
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
        if self.end != End.OPEN or self._steps % self._steps_a_frame == 0:
            self._record_frame()
        return reward

    def observe(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        self._heartbeat()
        obs = with_instruction(self._simulator.observe(), self._own_instruction)
        if shapes_of(obs) != shapes:
            raise UserError(f"{self} observed {shapes_of(obs)}, but every observation must be as the first: {shapes}.")
        self.digest = zlib.crc32(repr(self._return).encode())
        for value in obs.values():
            raw = value.encode() if isinstance(value, str) else np.asarray(value).tobytes()
            self.digest = zlib.crc32(raw, self.digest)
        self._observed = self._rules.shown(obs)
        return self._observed

    def _record_frame(self) -> None:
        if self.video is None:
            return
        self._heartbeat()
        try:
            frame = self._frame()
            if frame is not None:
                check_frame(f"{self.task} rendered", frame)
        except Exception as error:
            log.warning(f"there will be no videos: {error if isinstance(error, UserError) else repr(error)}")
            frame = None
        if frame is None:
            self.video = None
        else:
            self.video.add(frame, self._steps, self.success)

    def _frame(self) -> np.ndarray | None:
        if self._rules.video == "policy":
            return side_by_side(self._rules.shown(self._simulator.observe()), self._simulator.upside_down)
        return self._simulator.render()


def with_instruction(obs: Mapping[str, Any], own_instruction: str | None) -> Mapping[str, Any]:
    return obs if own_instruction is None else {**obs, "instruction": own_instruction}


def shapes_of(obs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: () if isinstance(value, str) else np.shape(value) for key, value in obs.items()}


def check_frame(origin: str, frame: Any) -> None:
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
        raise UserError(f"{origin} a {list(frame.shape)} {frame.dtype}, but a frame is [height, width, 3] uint8.")
