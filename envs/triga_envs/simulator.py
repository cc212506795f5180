"""What a simulator's adapter provides: plain synchronous code, for one episode at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from triga_envs.actions import ActionRange
from triga_envs.protocol import End


class Outcome(NamedTuple):
    """What came of one step of a simulator."""

    reward: float
    end: End
    """`TERMINATED` if the task is done or has failed. `Rules` says what comes of that, and applies time limits."""
    success: bool


class Simulator(ABC):
    """The base of every simulator: plain synchronous code that runs one episode at a time.

    Stepping and observing are apart, so that nothing is rendered inside a chunk.
    """

    action_shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    """How many values each dimension of an action can take, as in `Spec.choices`."""
    action_ranges: tuple[ActionRange, ...] = ()
    """See `Spec.action_ranges`. `triga serve` maps its actions by them, as `step` must."""
    saturation_limits: tuple[tuple[float, float], ...] = ()
    """The lowest and highest value to which `step` clips each dimension of an action, for `action/saturated`."""
    state_names: Sequence[str] = ()
    action_names: Sequence[str] = ()
    """What each dimension of an action is. An export and a recorded data set keep these names, and the state's."""
    step_info: Mapping[str, Any] = MappingProxyType({})
    """What the last `step` reported beside its reward, as Gymnasium's `info`. Each number is logged as `info/NAME`."""
    tasks: Sequence[str] = ("task",)
    subsets: Sequence[tuple[str, ...]] = ()
    """For each task, the names under which an evaluation also reports it. Without them, each task is reported alone."""
    task_without_expert: int = 0
    """See `Spec.task_without_expert`."""
    trials: int = 100
    """Episodes of each task in an evaluation. Their seeds count from 0. With none, there is no evaluation."""
    instruction: str = ""
    """What this episode asks for, as the caption of its video."""
    steps_a_second: float = 20
    steps_a_frame: int = 1
    """The environment steps between two frames of a video."""
    about: Mapping[str, Any] = MappingProxyType({})
    benchmark_differences: Sequence[str] = ()
    upside_down: bool = False
    """Whether its frames are turned by 180°. This, `about` and `benchmark_differences` are passed on to `Spec`."""
    replay_safe: bool = False
    """See `Spec.replay_safe`. It must stay false for a real robot."""

    @abstractmethod
    def reset(self, task: int, seed: int) -> None:
        """Begin an episode that depends on these two numbers, and on nothing that came before."""

    @abstractmethod
    def step(self, action: np.ndarray) -> Outcome: ...

    @abstractmethod
    def observe(self) -> Mapping[str, np.ndarray | str]:
        """Return any of `state` (a vector), `image` and `wrist_image` ([height, width, 3] uint8), and `instruction`.

        A camera may also give [height, width, 1] distances in metres, as `depth` or `wrist_depth`.
        """

    def time_limit(self, task: int) -> int | None:
        """Return the task's own time limit, in steps, if it has one."""
        return None

    def holds_out_starts(self) -> bool:
        """Return whether the evaluation's seeds give starts that training's never do."""
        return True

    def render(self) -> np.ndarray | None:
        """Return an upright [height, width, 3] uint8 frame for a video.

        Without a renderer, return None or raise a `UserError`.
        """
        return None

    def expert(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the expert's action to imitate, and the action to run, which may add noise to it."""
        raise NotImplementedError

    @property
    def has_expert(self) -> bool:
        return type(self).expert is not Simulator.expert

    def close(self) -> None:
        """Release whatever would outlast the process."""
        return


@cache
def versions(*distributions: str) -> dict[str, str]:
    """Return the versions of those packages that are installed. It is cached, since each search lists the whole
    venv."""
    return {name: found.version for name in distributions for found in metadata.distributions(name=name)}
