"""Training a success classifier on a data set's labelled episodes, and measuring it on the others."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from triga import UserError, pretrained
from triga.algorithms import critics
from triga.ragged import Columns, concat, take
from triga.results import claims, progress
from triga_embodied.success.classifier import HeldOut, SuccessClassifier
from triga_envs.adapters import demonstrations
from triga_envs.adapters.demonstrations.recording import Recording

_HELD_OUT_EVERY = 4
_SPREAD_FRAMES, _FRAMES_BEFORE_SUCCESS = 24, 8
"""An episode teaches some frames from all its length, and the last before its success, which are the hardest."""
_EARLY_SHARE = 0.1
"""A report of success is still right if it comes too early by up to this share of the steps that success took."""
_MINIBATCH, _LEARNING_RATE, _SHIFT = 64, 2e-3, 2


def fit_success(data: str, to: str, updates: int, overrides: Sequence[str]) -> None:
    if updates < 1:
        raise UserError(f"--updates {updates} must be at least 1.")
    folder = pretrained.fetch("the data set", data, kind="dataset")
    recording = demonstrations.read(str(folder), _columns(overrides))
    if not recording.has_frames:
        raise UserError(f"{data} has no pictures. Record it with a camera.")
    numbers = [number for number, length in enumerate(recording.lengths) if length]
    successes = [number for number in numbers if recording.successes(number).any()]
    failures = sorted({*numbers} - {*successes})
    if min(len(successes), len(failures)) < _HELD_OUT_EVERY:
        raise UserError(
            f"{data} has {len(successes)} successes and {len(failures)} failures. To measure a classifier takes at "
            f"least {_HELD_OUT_EVERY} of each, and to train a good one some dozens."
        )
    looks = [recording.look(number, 0) for number in numbers]
    if len({look.get("instruction") for look in looks}) > 1:
        raise UserError(f"{data} has several instructions, and a classifier reads none. Give it one task's episodes.")
    held_out = [number for kind in (successes, failures) for number in kind[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]]
    with claims.new_folder(Path(to)) as partial:
        torch.manual_seed(0)
        classifier = SuccessClassifier([key for key in looks[0] if key.endswith("image")])
        _train(classifier, concat(_examples(classifier, recording, n) for n in numbers if n not in held_out), updates)
        classifier.save(partial, measured := _measure(classifier, recording, held_out))
    progress.say(f"Wrote a classifier to {to}: {measured}.")


def _columns(overrides: Sequence[str]) -> demonstrations.ColumnNames:
    columns = {}
    for override in overrides:
        if not (found := re.fullmatch(r"env\.columns\.(\w+)=(.+)", override)):
            raise UserError(f"{override} does not apply here. Only env.columns.KEY=NAME does.")
        columns[found[1]] = found[2]
    return demonstrations.hashable(columns)


def _labels(recording: Recording, episode: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that have a picture of their own, and whether each shows success.

    A step's picture is from before its action. If an episode ends at its success, its last picture stands in.
    A label that marks one step alone says nothing of the pictures after that step's, so they are left out.
    """
    steps, after = recording.observed_steps(episode), recording.successes(episode)
    labels = np.append(False, after)[steps]
    labels[-1] |= after[-1]
    stop = labels.argmax() + 1 if after.sum() == labels.sum() == 1 else len(steps)
    return steps[:stop], labels[:stop]


def _examples(classifier: SuccessClassifier, recording: Recording, episode: int) -> Columns:
    steps, labels = _labels(recording, episode)
    first = int(labels.argmax())
    spread = np.linspace(0, len(steps) - 1, _SPREAD_FRAMES).round().astype(int)
    rows = np.union1d(spread, np.arange(max(0, first - _FRAMES_BEFORE_SUCCESS), first + 1))
    return classifier.frames_of(recording, episode, steps[rows]) | {"label": torch.from_numpy(labels[rows])}


def _train(classifier: SuccessClassifier, examples: Columns, updates: int) -> None:
    """A quarter of each mini-batch shows success, however rare that is. Frames move as if a camera were nudged."""
    labels = examples.pop("label")
    chances = torch.where(labels, 1 / labels.sum(), 3 / (~labels).sum())
    adam = torch.optim.AdamW(classifier.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, updates)
    for rows in chances.multinomial(updates * _MINIBATCH, replacement=True).split(_MINIBATCH):
        nudges = torch.randint(-_SHIFT, _SHIFT + 1, (2, len(rows))).T
        frames = {camera: critics.shifted(each, nudges) for camera, each in take(examples, rows).items()}
        binary_cross_entropy_with_logits(classifier(frames), labels[rows].float()).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()


def _measure(classifier: SuccessClassifier, recording: Recording, episodes: Sequence[int]) -> HeldOut:
    """Judge every picture of each episode, since one false report is enough to pay for a failure."""
    successes = reported = right = 0
    for episode in episodes:
        steps, labels = _labels(recording, episode)
        seen = classifier.shows_success(classifier.frames_of(recording, episode, steps)).numpy()
        is_in_time = seen.argmax() >= (1 - _EARLY_SHARE) * labels.argmax()
        successes += bool(labels.any())
        reported += bool(seen.any())
        right += bool(labels.any() and seen.any() and is_in_time)
    return HeldOut(len(episodes), successes, reported, right)
