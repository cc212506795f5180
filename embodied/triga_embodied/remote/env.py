"""The environment whose episodes are run by clients."""

import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from triga import UserError
from triga.builders import Address
from triga.ragged import Columns, Ragged
from triga.results import progress
from triga_embodied import openpi
from triga_embodied.remote.calls import Call, Episode, Lobby, Robot
from triga_embodied.remote.storage import Storage, Turn
from triga_embodied.request_format import RequestFormat
from triga_embodied.success.classifier import SuccessClassifier
from triga_envs import End, Packed, Spec, Starts, Step
from triga_envs.adapters.demonstrations.recording import chunks_from
from triga_envs.protocol import Array, Obs

log = logging.getLogger("triga.server")

_NOTICEABLE = 0.05
"""How far outside its bounds a command must lie to be worth a warning, as a share of their range."""


@dataclass(frozen=True)
class RemoteOptions:
    """How a `RemoteEnv` listens, and what it does with its episodes."""

    address: Address
    folder: Path
    fps: float
    max_steps: int
    reads_back: bool
    """Whether the algorithm can learn from a stored episode, which has no log-probs."""
    classifier: SuccessClassifier | None


@dataclass
class _Running:
    number: int
    calls: Episode
    waiting: Call
    """The call that awaits its actions."""
    is_stored: bool
    turns: list[Turn] = field(default_factory=list)
    steps: int = 0
    corrected_steps: int = 0
    success: bool = False


class RemoteEnv:
    """An `Env` whose `reset` waits for a robot to begin an episode, and whose `step` answers it and waits again.

    Each slot is a partition of its own, so no robot waits for another. An episode that a resumed run had stored but not
    yet trained on is read from disk, and no robot hears of it.
    """

    restarts = 0

    def __init__(self, spec: Spec, requests: RequestFormat, options: RemoteOptions) -> None:
        self.spec, self._requests, self._options = spec, requests, options
        self._storage = Storage(options.folder, spec, options.fps, reads_back=options.reads_back)
        self._lobby = Lobby()
        self._running: dict[int, _Running] = {}
        self._stack, self._is_listening = AsyncExitStack(), False
        self._warn_once = cache(log.warning)

    async def reset(self, slots: Array, starts: Starts) -> Obs:
        assert starts.number is not None
        await self._listen()
        (slot,), (number,) = slots.tolist(), starts.number.tolist()
        stored = await self._storage.read(number)
        calls = stored or await self._lobby.arrivals.get()
        first = calls.get_nowait()
        assert first
        self._running[slot] = _Running(number, calls, first, is_stored=stored is not None)
        return _as_arrays(first.obs)

    async def step(self, slots: Array, chunks: Array) -> Step:
        episode, (chunk,) = self._running[int(slots[0])], chunks
        try:
            episode.waiting.answer(sent := self._requests.commands(chunk))
        except UserError as error:
            episode.waiting.refuse(str(error))  # The episode ends with the policy's flaw, which the run then reports.
            return self._outcome(episode, chunk, Call({}, end=End.TERMINATED))
        if (call := await episode.calls.get()) is None:
            return self._outcome(episode, chunk, Call({}, end=End.LOST))

        executed = sent if call.executed is None else call.executed
        episode.steps += len(executed)
        episode.corrected_steps += len(executed) * call.intervened
        episode.success |= call.success
        is_overdue = call.end == End.OPEN and episode.steps >= self._options.max_steps
        call = replace(call, end=End.TRUNCATED) if is_overdue else call
        episode.turns.append(Turn(episode.waiting.obs, executed, call))
        episode.waiting = call
        if call.end != End.OPEN and not episode.is_stored:
            await self._storage.write(episode.number, episode.turns)
            if episode.success and not any(turn.outcome.reward for turn in episode.turns):
                self._warn_once("a robot has succeeded with no reward. `success` pays nothing, so send `reward` too.")
            if is_overdue:
                call.refuse(f"the episode has reached env.max_steps={self._options.max_steps}.")
            call.answer(sent[:0])
        return self._outcome(episode, chunk, call)

    async def supervise(self, slots: Array, chunks: Array, takes_over: Array) -> tuple[Array, Step]:
        """The expert is a person, who takes over when they choose to."""
        step = await self.step(slots, chunks)
        return step.ran, step

    async def demonstrate(self, slots: Array) -> tuple[Array, Step]:
        raise NotImplementedError("a robot's client has no expert to ask")

    async def close(self) -> None:
        self._lobby.unanswered.refuse_all("the run has stopped. If it starts again, begin a new episode.")
        await self._stack.aclose()
        self._storage.close()

    async def _listen(self) -> None:
        """Begin at the first reset, so that a client is not kept waiting while the policy loads."""
        if not self._is_listening:
            self._is_listening = True
            server = openpi.listening(self._options.address, self._requests.metadata, self._new_robot)
            progress.announce(f"Waiting for robots at {await self._stack.enter_async_context(server)}")

    def _new_robot(self) -> Robot:
        return Robot(self.spec, self._requests, self._lobby, self._options.classifier)

    def _nearest_actions(self, commands: np.ndarray) -> np.ndarray:
        """A policy can learn only actions within its bounds. The stored episode keeps the commands as they ran."""
        actions = self._requests.actions(commands)
        nearest = actions.clip(*np.array(self.spec.saturation_limits, np.float32).T)
        if abs(nearest - actions).max() > 2 * _NOTICEABLE:
            self._warn_once("a robot has executed commands outside the policy's bounds. It learns the nearest inside.")
        return nearest

    def _outcome(self, episode: _Running, chunk: np.ndarray, call: Call) -> Step:
        ran, count = chunk.copy(), len(chunk if call.executed is None else call.executed)
        if call.intervened:  # What the policy would have done next has nothing to do with what the person did.
            assert call.executed is not None
            ran = chunks_from(self._nearest_actions(call.executed), np.zeros(1, int), len(chunk))[0]
        elif call.executed is not None:
            ran[:count] = self._nearest_actions(call.executed)
        rewards = np.zeros((1, len(chunk)), np.float32)
        rewards[0, count - 1] = call.reward
        measures = {
            "intervened": episode.corrected_steps / max(1, episode.steps),
            "unaided_success": float(episode.success and not episode.corrected_steps),
        }
        return Step(
            obs=_as_arrays(call.obs) if call.end in (End.OPEN, End.TRUNCATED) else {},
            rewards=rewards,
            executed=np.array([count]),
            end=np.array([call.end], np.int64),
            success=np.array([episode.success]),
            measures={name: np.array([value]) for name, value in measures.items()},
            ran=ran[None],
            intervened=np.array([call.intervened]),
        )


def _as_arrays(obs: Columns) -> Obs:
    return {
        key: Packed(column.values.numpy(), column.lengths.numpy()) if isinstance(column, Ragged) else column.numpy()
        for key, column in obs.items()
    }
