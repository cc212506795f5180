"""What the runner asks of an environment.

An environment is a row of slots, each holding one episode at a time. Every call names its slots in ascending
order, and every array in a call or a reply has a row for each of them unless it says otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from triga_envs.actions import ActionRange

Array = Any
"""A NumPy array; a torch tensor if `Spec.device` is not the CPU."""

HELD_OUT = 2**24
"""The first seed of training episodes. Seeds below it belong to evaluation."""


class Packed(NamedTuple):
    """Rows of unequal length, end to end: token ids, or the UTF-8 bytes of an instruction."""

    values: Array
    lengths: Array

    @classmethod
    def of(cls, rows: Sequence[Array]) -> "Packed":
        return cls(np.concatenate(rows), np.array([len(row) for row in rows], dtype=np.int64))

    def rows(self) -> list[Array]:
        return np.split(self.values, np.cumsum(self.lengths)[:-1])


Obs = dict[str, Array | Packed]


class End(IntEnum):
    """How an episode stands."""

    OPEN = 0
    """Still running. In a batch: cut by the batch's end, and continued in the next."""
    TERMINATED = 1
    """The episode is over, with nothing more to earn."""
    TRUNCATED = 2
    """Stopped by a time limit. The value of its final observation can stand in for the rest."""
    LOST = 3
    """Its simulator failed, and could not bring it back. The caller starts it again, and no batch holds it."""


@dataclass(frozen=True)
class Spec:
    """What an environment offers. A task is an index into `tasks`."""

    tasks: Sequence[str]
    train: range
    eval: range
    eval_episodes: int
    """The length of an evaluation when `eval.episodes` is unset."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of one row of each observation; `()` for a packed one."""
    action_shape: tuple[int, ...] = ()
    chunk: int = 1
    """The number of actions that run for each decision."""
    expert: bool = False
    """Whether `demonstrate` works."""
    task_without_expert: int = field(default=0, kw_only=True)
    """When `expert` is false, the index of a task that has no expert, which error messages name."""
    device: str = "cpu"
    longest: Mapping[str, int] = field(default_factory=dict)
    """The most entries in a row of each packed observation, where that is known."""
    max_decisions: int | None = None
    """The most decisions in an episode, if that is known."""
    choices: tuple[int, ...] = ()
    """How many values each dimension of an action can take, from 0; 0 for a real number. Empty if all are real."""
    lockstep: bool = False
    """Whether a reset may come only when no episode is open. Slots that finish early then wait for the others."""
    horizons: Sequence[int | None] = ()
    """Each task's time limit in an evaluation, in steps."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """The simulator's versions and its renderer, for an evaluation's report."""
    benchmark_differences: Sequence[str] = ()
    """What is known to make this simulator differ from the one behind published figures."""
    held_out: bool = field(default=True, kw_only=True)
    """Whether training keeps away from the evaluation's starts."""
    replay_safe: bool = field(default=True, kw_only=True)
    """Whether an open episode may be brought back by running its actions again."""
    upside_down: bool = False
    """Whether its frames are turned by 180° from how data sets, pretrained policies and clients have them."""
    action_ranges: tuple[ActionRange, ...] | None = ()
    """For each dimension of an action, if the environment maps actions by an `ActionScale` before it runs them. Empty
    if it runs them as they are. None if a stored run or export does not say."""
    saturation_limits: tuple[tuple[float, float], ...] = ()
    """For each dimension of an action, the lowest and highest of a policy's numbers that the environment tells apart.
    They are infinite where it clips nothing. Empty if that is not known."""
    state_names: tuple[str, ...] = ()
    """What each number of `state` is. Empty if the environment does not say."""
    action_names: tuple[str, ...] = ()
    """What each dimension of an action is. Empty if the environment does not say."""
    subsets: Sequence[tuple[str, ...]] = ()
    """For each task, the names under which its results are also reported, such as its data file. Empty for none."""
    repeats: Mapping[int, int] = field(default_factory=dict)
    """Each held-out task that only repeats an earlier one, with that one. Its episodes are further attempts at it."""
    partitions: Sequence[range] = ()
    """Runs of slots that can each be called while a call on another is under way. Empty if calls must take turns."""
    steps_apart: bool = field(default=False, kw_only=True)
    """Whether one of its `partitions` may be unable to go on until another has, so that they never step together."""
    mixture: Sequence[tuple[range, float]] = field(default=(), kw_only=True)
    """Parts of `train`, each with how often it is drawn from, relative to the others. Empty if all tasks are alike."""

    def names(self, what: str) -> list[str]:
        """Return a name for each number of the `state` or of an `action`. Those that have none are numbered."""
        shape = self.action_shape if what == "action" else self.shapes.get("state", ())
        given = self.action_names if what == "action" else self.state_names
        count = shape[0] if shape else 0
        return list(given) if len(given) == count else [f"{what}_{index}" for index in range(count)]


class Starts(NamedTuple):
    """Episodes to begin. The same task and seed give the same start, in any slot and after any history."""

    task: Array
    seed: Array
    record: Mapping[int, str]
    """Slots whose episode is to be written out, each with a path that lacks its suffix."""
    evaluation: bool = False
    number: Array | None = None
    """Each episode's place in the run's schedule, which stays the same when a resumed run starts it again."""


class LateRewards(NamedTuple):
    """The last reward of some episodes, which have ended in this step or an earlier one. They are in rising order."""

    number: Array
    """Each one's `Starts.number`."""
    reward: Array
    """It is added to the reward of the episode's last action."""
    success: Array
    failed: Array
    """Whether it could not be scored. Its group is then left out."""
    measures: dict[str, Array]


class Step(NamedTuple):
    """What came of one chunk of actions in each slot."""

    obs: Obs
    """A row for each slot that is open or truncated. After a truncation, the final observation."""
    rewards: Array
    """Each action's reward, as [slots, chunk]. Entries past `executed` mean nothing."""
    executed: Array
    """Actions that ran: fewer than the chunk if the episode ended inside it, or if a robot asked again early."""
    end: Array
    success: Array
    """Whether the episode has succeeded so far."""
    measures: dict[str, Array]
    """Further figures about each episode so far. Their final values are logged.

    A figure that only some episodes have is NaN in the others, and its key may be absent from a step."""
    ran: Array | None = None
    """[slots, chunk, dimensions]: the actions that really ran, from an environment that may run others than it gets."""
    intervened: Array | None = None
    """With `ran`, whether a person chose them."""
    late: LateRewards | None = None
    """From an environment that judges episodes after their end. An episode is then finished only once it is here."""


class Env(Protocol):
    """Some slots of an environment, each of which runs one episode at a time.

    Episodes in slots. No call blocks the event loop, and the caller owns resets.
    """

    @property
    def spec(self) -> Spec: ...

    @property
    def restarts(self) -> int:
        """How many times a failed simulator has been replaced."""
        ...

    async def reset(self, slots: Array, starts: Starts) -> Obs: ...

    async def step(self, slots: Array, chunks: Array | Packed) -> Step: ...

    async def demonstrate(self, slots: Array) -> tuple[Array | Packed, Step]:
        """Let the environment's expert take one decision. Returns the chunks to imitate, and what followed."""
        ...

    async def close(self) -> None: ...


class SupervisedEnv(Env, Protocol):
    """An environment whose expert can label what a policy does, for DAgger."""

    async def supervise(self, slots: Array, chunks: Array, takes_over: Array) -> tuple[Array, Step]:
        """Run these chunks as `step` does. Also return, for each action, what the expert would have done instead.

        In the slots where `takes_over` is true, those labels are run, and not the chunk.
        """
        ...


def one_slot_each(slots: int) -> list[range]:
    """Return the `Spec.partitions` with which every slot goes on at its own pace."""
    return [range(slot, slot + 1) for slot in range(slots)]
