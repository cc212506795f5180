"""Several ManiSkill tasks as one environment, with either physics. Every slot has an instance of each task.

The tasks' states are padded with zeros to the widest. Without cameras, the state ends with a one-hot vector of the
task, in the order of the tasks' names. With cameras the instruction tells the task, and is its name if it has none.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triga_envs.actions import numbered
from triga_envs.adapters.maniskill.batched import Batched
from triga_envs.errors import UserError
from triga_envs.host.episode import shapes_of
from triga_envs.host.rules import Rules
from triga_envs.host.video import Video
from triga_envs.protocol import End, Obs, Packed, Spec, Starts, Step
from triga_envs.simulator import Outcome, Simulator


class _SharedState:
    """The one `state` that all the tasks give. `shapes` are those of each task's own observations."""

    def __init__(
        self, tasks: Sequence[str], shapes: Sequence[Mapping[str, tuple]], robots: Sequence[Simulator | Spec]
    ) -> None:
        actions = [f"{robot.action_shape[0]} numbers for {robot.about['controller']}" for robot in robots]
        frames = [{key: shape for key, shape in each.items() if key.endswith(("image", "depth"))} for each in shapes]
        for task, own_frames, action in zip(tasks, frames, actions, strict=True):
            if action != actions[0]:
                raise UserError(
                    f"env.id: an action has {actions[0]} in {tasks[0]}, and {action} in {task}. Give "
                    "them one robot and controller, with env.kwargs.robot_uids and env.kwargs.control_mode."
                )
            if own_frames != frames[0]:
                raise UserError(
                    f"env.id: {tasks[0]} observes {frames[0]}, and {task} observes {own_frames}. Choose sensors that "
                    "they share, as in env.cameras=[base_camera], and one size with env.kwargs.sensor_configs.width "
                    "and .height."
                )
        self.has_cameras = bool(frames[0])
        self._widest = max(each["state"][0] for each in shapes)
        one_hot = [] if self.has_cameras else [f"task_is_{task}" for task in sorted(tasks)]
        self._places = [self._widest + sorted(tasks).index(task) for task in tasks]
        self.names = (*numbered("state", self._widest), *one_hot)

    def of(self, states: Tensor, task: int) -> Tensor:
        """Turn one task's [slots, its own width] states into shared ones."""
        shared = torch.nn.functional.pad(states, (0, len(self.names) - states.shape[1]))
        if not self.has_cameras:
            shared[:, self._places[task]] = 1
        return shared


class MultiTask(Simulator):
    """A simulator of several ManiSkill tasks, for one slot with CPU physics."""

    replay_safe = True

    def __init__(self, simulators: Sequence[Simulator]) -> None:
        self._simulators, first = simulators, simulators[0]
        self.tasks = [simulator.tasks[0] for simulator in simulators]
        for simulator in simulators:
            simulator.reset(0, 0)
        shapes = [shapes_of(simulator.observe()) for simulator in simulators]
        self._state = _SharedState(self.tasks, shapes, simulators)
        self.action_shape, self.saturation_limits = first.action_shape, first.saturation_limits
        self.state_names, self.action_names = self._state.names, first.action_names
        self.about, self.steps_a_second = first.about, first.steps_a_second

    def time_limit(self, task: int) -> int | None:
        return self._simulators[task].time_limit(0)

    def holds_out_starts(self) -> bool:
        return all(simulator.holds_out_starts() for simulator in self._simulators)

    def reset(self, task: int, seed: int) -> None:
        self._task, self._current = task, self._simulators[task]
        self._current.reset(0, seed)
        self.instruction = self._current.instruction or self.tasks[task]

    def step(self, action: np.ndarray) -> Outcome:
        outcome = self._current.step(action)
        self.step_info = self._current.step_info
        return outcome

    def observe(self) -> dict[str, Any]:
        obs = dict(self._current.observe())
        obs["state"] = self._state.of(torch.tensor(obs["state"])[None], self._task)[0].numpy()
        return obs | ({"instruction": self.instruction} if self._state.has_cameras else {})

    def render(self) -> np.ndarray | None:
        return self._current.render()

    @property
    def has_expert(self) -> bool:
        return all(simulator.has_expert for simulator in self._simulators)

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._current.expert(rng)


class BatchedMultiTask:
    """All slots with GPU physics, as one batched scene for each task. A scene steps while any slot is in it."""

    def __init__(self, tasks: Sequence[Any], rules: Rules, batched: Callable[[Any, Rules], Batched]) -> None:
        names = [task.name for task in tasks]
        own_rules = [rules] * len(tasks)
        if instructions := rules.instructions:
            each = (replace(instructions, numbered=[text]) for text in instructions.of(names))
            own_rules = [replace(rules, instructions=one) for one in each]
        self._scenes = [batched(task, own) for task, own in zip(tasks, own_rules, strict=True)]
        specs = [scene.spec for scene in self._scenes]
        self._state = _SharedState(names, [spec.shapes for spec in specs], specs)
        first = specs[0]
        instruction: dict[str, tuple] = {"instruction": ()} if self._state.has_cameras else {}
        self.spec = rules.spec(
            names,
            [task.time_limit for task in tasks],
            first.eval_episodes,
            shapes={**first.shapes, "state": (len(self._state.names),), **instruction},
            lockstep=any(spec.lockstep for spec in specs),
            state_names=self._state.names,
            **{key: getattr(first, key) for key in ("action_shape", "action_names", "saturation_limits")},
            device=first.device,
            about=first.about,
            held_out=all(spec.held_out for spec in specs),
        )
        self._task_of_slot = torch.zeros(tasks[0].env.num_envs, dtype=torch.int64, device=first.device)
        self.videos: list[Video] = []

    def reset(self, slots: Any, starts: Starts) -> Obs:
        slots, tasks, seeds = map(self._tensor, (slots, starts.task, starts.seed))
        self._task_of_slot[slots] = tasks
        observed = []
        for task in tasks.unique().tolist():
            own = tasks == task
            record = {slot: path for slot, path in starts.record.items() if self._task_of_slot[slot] == task}
            obs = self._scenes[task].reset(slots[own], Starts(tasks[own], seeds[own], record, starts.evaluation))
            observed.append((slots[own], self._shared(obs, task)))
        return _in_slot_order(observed)

    def step(self, slots: Any, chunks: Any) -> Step:
        slots, chunks = self._tensor(slots), self._tensor(chunks)
        tasks = self._task_of_slot[slots]
        observed, outcomes, measures = [], [], []
        for task in tasks.unique().tolist():
            scene, own = self._scenes[task], slots[tasks == task]
            step = scene.step(own, chunks[tasks == task])
            outcomes.append((own, {key: getattr(step, key) for key in ("rewards", "executed", "end", "success")}))
            measures.append((own, step.measures))
            if step.obs:
                observed.append((own[step.end != End.TERMINATED], self._shared(step.obs, task)))
            self.videos += scene.videos
            scene.videos = []
        return Step(obs=_in_slot_order(observed), measures=_in_slot_order(measures), **_in_slot_order(outcomes))

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.spec.device)

    def _shared(self, obs: dict[str, Any], task: int) -> Obs:
        obs = obs | {"state": self._state.of(obs["state"], task)}
        if self._state.has_cameras and "instruction" not in obs:
            name, count = self._tensor(list(self.spec.tasks[task].encode())).byte(), len(obs["state"])
            obs["instruction"] = Packed(name.repeat(count), self._tensor([len(name)] * count))
        return obs


def _in_slot_order(parts: Sequence[tuple[Tensor, Mapping[str, Any]]]) -> dict[str, Any]:
    """Join tables, each given with the slots of its rows. A column that one of them lacks is NaN there."""
    if not parts:
        return {}
    order = torch.cat([slots for slots, _ in parts]).argsort()
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(key for _, table in parts for key in table):
        columns = [table[key] if key in table else slots * torch.nan for slots, table in parts]
        if isinstance(columns[0], Packed):
            values, lengths = (torch.cat(each) for each in zip(*columns, strict=True))
            new_row_of_byte = order.argsort().repeat_interleave(lengths)
            joined[key] = Packed(values[new_row_of_byte.argsort(stable=True)], lengths[order])
        else:
            joined[key] = torch.cat(columns)[order]
    return joined
