"""A client's requests, sorted into episodes."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from triga import UserError
from triga.ragged import Columns
from triga.rollout.calls import ClientCall, Unanswered
from triga_embodied.request_format import RequestFormat, as_array, finite_numbers
from triga_embodied.success.classifier import SuccessClassifier, upright
from triga_envs import End, Spec


@dataclass(frozen=True)
class Call(ClientCall[np.ndarray]):
    """One request: an observation, and what has come of the actions before it."""

    obs: Columns
    reward: float = 0.0
    end: End = End.OPEN
    success: bool = False
    executed: np.ndarray | None = None
    """[steps, dimensions]: the commands that ran. It is None if the whole chunk ran as it was sent."""
    intervened: bool = False


Episode = asyncio.Queue[Call | None]
"""An episode's calls as they come. None says that its client has left it."""


class Lobby:
    """Where the connections leave their episodes for the environment, and the calls that wait for an answer."""

    def __init__(self) -> None:
        self.arrivals: asyncio.Queue[Episode] = asyncio.Queue()
        self.unanswered = Unanswered()


class Robot:
    """The server's side of one robot's connection, which puts each episode that it begins into the `lobby`."""

    def __init__(self, spec: Spec, requests: RequestFormat, lobby: Lobby, classifier: SuccessClassifier | None) -> None:
        self._spec, self._requests, self._lobby, self._classifier = spec, requests, lobby, classifier
        self._episode: Episode | None = None
        self._has_succeeded = False

    async def answer(self, request: Any) -> dict[str, Any]:
        call, is_success = self._read(request), False
        if _flag(request, "episode_start") or self._episode is None:
            self._check_start(request, call)
            self.close()
            self._episode, self._has_succeeded = Episode(), False
            self._lobby.arrivals.put_nowait(self._episode)
        elif is_success := await self._shows_success(request, call):
            is_paid = self._has_succeeded or (call.success and call.reward > 0)
            call = replace(call, success=True, reward=call.reward + (not is_paid))
        self._has_succeeded |= call.success
        self._episode.put_nowait(call)
        if call.end != End.OPEN:
            self._episode = None
        reply = {"actions": await self._lobby.unanswered.wait_for(call)}
        return {**reply, "success": is_success} if self._classifier else reply

    def close(self) -> None:
        if self._episode:
            self._episode.put_nowait(None)
        self._episode = None

    async def _shows_success(self, request: Mapping[str, Any], call: Call) -> bool:
        """A client that ends its episode as a failure overrules the classifier."""
        is_overruled = call.end == End.TERMINATED and request.get("success") is not None and not call.success
        if not self._classifier or is_overruled:
            return False
        frames = upright({camera: call.obs[camera] for camera in self._classifier.cameras}, self._spec.upside_down)
        return bool(await asyncio.to_thread(self._classifier.shows_success, frames))

    def _read(self, request: Any) -> Call:
        obs, executed = self._requests.read(request), request.get("executed")
        for name, key in self._requests.keys.items():
            if key.endswith("image") and obs[key].shape[1:] != self._spec.shapes[key]:
                raise UserError(f"{name} must be {list(self._spec.shapes[key])}, as env.observations has it.")
        reward = float(finite_numbers("reward", 0.0 if request.get("reward") is None else request["reward"], ()))
        intervened, success = _flag(request, "intervened"), _flag(request, "success")
        if intervened and executed is None:
            raise UserError("`intervened` needs `executed`: the actions that really ran.")
        end = End.TRUNCATED if _flag(request, "truncated") else End.TERMINATED if _flag(request, "done") else End.OPEN
        return Call(obs, reward, end, success, None if executed is None else self._commands(executed), intervened)

    def _commands(self, executed: Any) -> np.ndarray:
        commands, chunk = np.atleast_2d(as_array(executed)), self._spec.chunk
        if not 1 <= len(commands) <= chunk:
            raise UserError(f"executed has {len(commands)} actions. It takes from 1 to the {chunk} of a chunk.")
        return finite_numbers("executed", commands, (len(commands), *self._spec.action_shape))

    def _check_start(self, request: Mapping[str, Any], call: Call) -> None:
        """A client that goes on after a restart must not have the rest of its episode taken for a whole one."""
        if _flag(request, "episode_start"):
            if call.end != End.OPEN:
                raise UserError("a request cannot both start an episode and end one. Send `done` first.")
        elif "episode_start" in request or call.reward or call.executed is not None or call.end != End.OPEN:
            raise UserError("no episode is open, as after a restart. Begin a new one, with episode_start=True.")


def _flag(request: Mapping[str, Any], name: str) -> bool:
    value = as_array(False if request.get(name) is None else request[name])
    if value.size != 1 or value.dtype.kind not in "biuf" or value.item() not in (0, 1):
        raise UserError(f"{name} must be True or False.")
    return bool(value.item())
