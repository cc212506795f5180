"""Reading `replay.demonstrations` as the episodes that the run's own simulator would have given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from triga import UserError, pretrained
from triga.batch import INTERVENED, ActionTable, Batch, DecisionTable, EpisodeTable
from triga.config import RunConfig
from triga.ragged import Column, Columns, Ragged
from triga_envs import End, Spec
from triga_envs.adapters import demonstrations
from triga_envs.adapters.demonstrations.recording import Recording, chunks_from

_KEY = "replay.demonstrations"

Outcomes = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""A function like `Recording.outcomes`."""


def episodes(path: str, spec: Spec, early_end: str, run: RunConfig) -> Iterator[Batch]:
    folder = pretrained.fetch(_KEY, path, kind="dataset", allow=run.allow)
    has_frames = any(name.endswith("image") for name in spec.shapes)
    try:
        recording = demonstrations.read(str(folder), (), has_frames)
        if any(recording.lengths) and (shape := recording.numbers(0)[0].shape[1:]) != spec.action_shape:
            raise UserError(f"its actions have {shape[0]} numbers, and {spec.tasks[0]}'s {spec.action_shape[0]}.")
        recording = demonstrations.read(str(folder), (), has_frames, spec.action_ranges or ())
        if recording.task and recording.task not in spec.tasks:
            run.refuse_unless("other_task", f"it shows {recording.task}, and this run trains on {spec.tasks[0]}.")
        if (own := spec.about.get("controller")) and recording.controller not in (None, own):
            run.refuse_unless("other_task", f"it was recorded with the controller {recording.controller}, not {own}.")
        yield from batches(recording, range(len(recording.lengths)), spec, early_end)
    except UserError as error:
        raise UserError(f"{_KEY}={path}: {str(error).removeprefix(f'env.id={folder} ')}") from None


def batches(
    recording: Recording, numbers: Iterable[int], spec: Spec, early_end: str, outcomes: Outcomes | None = None
) -> Iterator[Batch]:
    """With `outcomes`, the recording's own are not read."""
    judge = outcomes or recording.outcomes
    found = filter(None, (_episode(recording, number, spec, early_end, judge) for number in numbers))
    if (first := next(found, None)) is None:
        raise UserError("the data set has no episode with a whole step.")
    yield first
    yield from found


def _episode(recording: Recording, number: int, spec: Spec, early_end: str, outcomes: Outcomes) -> Batch | None:
    """Cut an episode into chunks, and end it as `env.early_end` would have.

    A data set has no observation after its last action. So unless the task terminated, that action is left out, and the
    observation before it is the final one.
    """
    actions, states = recording.executed_actions(number), recording.numbers(number)[1]
    actions = actions.clip(*np.array(spec.saturation_limits, np.float32).T) if spec.saturation_limits else actions
    rewards, is_over = outcomes(number)
    ends_early = early_end != "never" and is_over.any()
    terminates = ends_early and early_end == "terminate"
    steps = int(is_over.argmax()) + 1 if ends_early else len(actions)
    observed = recording.observed_steps(number)
    steps = steps if terminates else min(steps, observed[-1]) if len(observed) else 0
    if not steps:
        return None
    starts = np.arange(0, steps, spec.chunk) if len(observed) == len(actions) else observed[observed < steps]
    executed = torch.from_numpy(np.diff([*starts, steps] + [steps] * (not terminates)))
    if executed.max() > spec.chunk:
        raise UserError(f"it has an observation only every {int(executed.max())} steps. Set env.chunk to that.")
    starts = starts if terminates else np.append(starts, steps)
    inputs = observations(recording, number, starts, states, spec)
    inputs["chunk"] = torch.from_numpy(chunks_from(actions, starts, spec.chunk))
    inputs[INTERVENED] = torch.from_numpy(recording.interventions(number)[np.minimum(starts, len(actions) - 1)])
    table = EpisodeTable.blank(torch.tensor([len(starts)]), torch.tensor([number]))
    end = torch.tensor([End.TERMINATED if terminates else End.TRUNCATED])
    return Batch(
        replace(table, end=end, length=torch.tensor([steps])),
        DecisionTable(executed, torch.zeros_like(executed)),
        ActionTable(torch.ones(steps, dtype=torch.int64), torch.from_numpy(rewards[:steps])),
        None,
        inputs,
    )


def observations(recording: Recording, number: int, steps: np.ndarray, states: np.ndarray, spec: Spec) -> Columns:
    """Return some steps of an episode, as the simulator of `spec` would have given them."""
    looks = [recording.look(number, int(step)) for step in steps] if spec.shapes.keys() - {"state"} else []

    def column(name: str) -> Column:
        if name != "state" and name not in looks[0]:
            raise UserError(f"it has no `{name}`, which {spec.tasks[0]} gives. Record it with the run's own env.*.")
        if name == "instruction":
            texts = [look[name].encode() for look in looks]
            return Ragged.of(torch.tensor([*b"".join(texts)], dtype=torch.uint8), torch.tensor([*map(len, texts)]))
        rows = torch.from_numpy(states[steps] if name == "state" else np.stack([look[name] for look in looks]))
        if rows.shape[1:] != spec.shapes[name]:
            raise UserError(
                f"its `{name}` is {list(rows.shape[1:])}, and {spec.tasks[0]} gives {list(spec.shapes[name])}. Record "
                "it with the run's own env.*."
            )
        return rows.flip(1, 2) if name != "state" and recording.upside_down != spec.upside_down else rows

    return {name: column(name) for name in spec.shapes}
