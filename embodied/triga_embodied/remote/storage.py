"""A run's robot episodes on disk, as a LeRobot data set that grows, and back again as the calls that made them."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from triga.ragged import Columns, take
from triga.results import files
from triga_embodied.remote.calls import Call, Episode
from triga_embodied.simulators.recorded import observations
from triga_envs import End, Spec, machine
from triga_envs.adapters.demonstrations.lerobot import INTERVENED, OBSERVED, LeRobot
from triga_envs.adapters.demonstrations.lerobot_writer import GrowingDataSet
from triga_envs.host.trajectory import Trajectory

_NUMBER = "episode_number"


class Turn(NamedTuple):
    """One decision of an episode."""

    obs: Columns
    commands: np.ndarray
    """[steps, dimensions]: those that ran."""
    outcome: Call


class Storage:
    """The data set in `folder`. It is written and read in a thread of its own, so that no answer waits for it."""

    def __init__(self, folder: Path, spec: Spec, fps: float, *, reads_back: bool) -> None:
        self._folder, self._spec, self._fps = folder, spec, fps
        self._thread = ThreadPoolExecutor(1, "episodes", machine.lower_priority)
        self._data_set = GrowingDataSet(folder, spec)
        earlier = len(self._data_set) if reads_back else 0
        self._earlier = LeRobot(folder, {}, None, scene_state=False) if earlier else None
        self._place_of: dict[int, int] = {}
        """Where each episode that an earlier start of the run has stored lies, by its number in the run's schedule."""
        for place in range(earlier):
            assert self._earlier
            self._place_of[int(self._earlier.column(place, _NUMBER)[0])] = place

    async def write(self, number: int, turns: Sequence[Turn]) -> None:
        await asyncio.wrap_future(self._thread.submit(self._write, number, turns))

    async def read(self, number: int) -> Episode | None:
        """Return a stored episode's calls, whose answers go nowhere. Each episode is given only once."""
        if (place := self._place_of.pop(number, None)) is None:
            return None
        calls = await asyncio.wrap_future(self._thread.submit(self._read, place))
        episode = Episode()
        for call in calls:
            episode.put_nowait(call())
        return episode if calls[1:] else None

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, number: int, turns: Sequence[Turn]) -> None:
        """A data set has a row for each step. All of a chunk's get its one observation, and the last its reward."""
        counts = np.array([len(turn.commands) for turn in turns])
        last, first = np.zeros((2, counts.sum()), bool)
        last[counts.cumsum() - 1], first[counts.cumsum() - counts] = True, True

        def by_step(values: Sequence) -> np.ndarray:
            return np.repeat(np.stack(values), counts, axis=0)

        outcomes = [turn.outcome for turn in turns]
        columns = {
            key: by_step([turn.obs[key][0] for turn in turns]) for key in self._spec.shapes if key != "instruction"
        }
        commands = np.concatenate([turn.commands for turn in turns]).astype(np.float32)
        columns["action"] = columns["executed_action"] = commands
        columns["reward"] = by_step([call.reward for call in outcomes]) * last
        columns["success"] = np.maximum.accumulate(by_step([call.success for call in outcomes]) & last)
        columns["terminated"] = by_step([call.end == End.TERMINATED for call in outcomes]) & last
        notes = {INTERVENED: by_step([call.intervened for call in outcomes]), OBSERVED: first}
        notes[_NUMBER] = np.full(len(first), number)
        notes["action"] = notes["executed_action"] = commands  # As columns, they would be scaled and clipped.
        texts = turns[0].obs.get("instruction")
        instruction = bytes(texts.tuples()[0]).decode() if texts is not None else self._spec.tasks[0]
        with files.writing(self._folder):
            self._data_set.append(Trajectory("", instruction, self._fps, columns, notes))

    def _read(self, place: int) -> list[partial[Call]]:
        """No observation is stored after the last action. So unless the task terminated, the last decision is lost."""
        stored = self._earlier
        assert stored
        actions, (rewards, terminated) = stored.recorded_numbers(place)[0], stored.outcomes(place)
        successes, intervened = stored.successes(place), stored.interventions(place)
        starts = stored.observed_steps(place)
        seen = observations(stored, place, starts, stored.numbers(place)[1], self._spec)
        obs = [take(seen, slice(row, row + 1)) for row in range(len(starts))]
        bounds = [*starts, len(actions)] if terminated[-1] else list(starts)
        calls = [partial(Call, obs[0])]
        for row, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
            end = End.OPEN if stop != bounds[-1] else End.TERMINATED if terminated[-1] else End.TRUNCATED
            outcome = (float(rewards[start:stop].sum()), end, bool(successes[stop - 1]))
            calls.append(
                partial(Call, obs[min(row, len(obs) - 1)], *outcome, actions[start:stop], bool(intervened[start]))
            )
        return calls
