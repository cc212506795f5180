"""A network that says whether a robot's pictures show its task done, and its folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triga import UserError
from triga.config import RunConfig
from triga.ragged import Columns
from triga.results import files
from triga.results.intervals import wilson
from triga.training import store
from triga_embodied.encoder import SIDE, encoder_of, shrunk
from triga_envs.adapters.demonstrations.recording import Recording

FORMAT = 1
_CARD, _WEIGHTS = "classifier.json", "classifier.safetensors"
_SURE = 0.9
"""The probability above which it reports success. A false success is paid for, so it costs more than a missed one."""
_LEAST_PRECISION = 0.8


class HeldOut(NamedTuple):
    """How a classifier has judged episodes that it was not trained on."""

    episodes: int
    successes: int
    reported: int
    """The episodes in which it has reported success."""
    right: int
    """Those of them that had succeeded by then, or were about to."""

    @property
    def precision(self) -> float:
        return self.right / max(1, self.reported)

    def __str__(self) -> str:
        if not self.reported:
            return f"it reported success in none of {self.episodes} held-out episodes"
        low, high = wilson(self.right, self.reported)
        return (
            f"on {self.episodes} held-out episodes, its precision is {self.precision:.0%} ({self.right}/{self.reported}"
            f", 95% interval {low:.0%} to {high:.0%}), and it finds {self.right} of the {self.successes} successes"
        )


class SuccessClassifier(nn.Module):
    """The network that judges the upright frames of some `cameras`, each of any size."""

    def __init__(self, cameras: Sequence[str]) -> None:
        super().__init__()
        self.cameras = list(cameras)
        self.encoder = encoder_of(dict.fromkeys(cameras, (SIDE, SIDE, 3)), None)
        self.head = nn.Linear(self.encoder.features, 1)

    def forward(self, frames: Columns) -> Tensor:
        return self.head(self.encoder(frames))[:, 0]

    @torch.no_grad()
    def shows_success(self, frames: Columns) -> Tensor:
        return self(frames).sigmoid() > _SURE

    def frames_of(self, recording: Recording, episode: int, steps: np.ndarray) -> Columns:
        looks = [self._small(recording.look(episode, int(step))) for step in steps]
        frames = {camera: torch.cat([look[camera] for look in looks]) for camera in self.cameras}
        return upright(frames, recording.upside_down)

    def outcomes(self, recording: Recording, episode: int) -> tuple[np.ndarray, np.ndarray]:
        """Stand in for `Recording.outcomes`. The step before the first picture of success earns 1, and ends it."""
        steps, is_over = recording.observed_steps(episode), np.zeros(recording.lengths[episode], bool)
        if len(steps) and (seen := self.shows_success(self.frames_of(recording, episode, steps))).any():
            is_over[max(0, steps[seen.numpy().argmax()] - 1)] = True
        return is_over.astype(np.float32), is_over

    def save(self, folder: Path, held_out: HeldOut) -> None:
        store.write(folder / _WEIGHTS, self.state_dict())
        card = {"format": FORMAT, "cameras": self.cameras, "held_out": held_out._asdict()}
        files.write_atomically(folder / _CARD, files.to_json(card, indent=1) + "\n")

    def _small(self, look: Mapping[str, np.ndarray]) -> Columns:
        if missing := [camera for camera in self.cameras if camera not in look]:
            raise UserError(f"env.success_classifier reads `{missing[0]}`, which the data set lacks. Set env.columns.")
        return {camera: shrunk(torch.tensor(look[camera].copy())[None], (SIDE, SIDE)) for camera in self.cameras}


def upright(frames: Columns, upside_down: bool) -> Columns:
    return {camera: each.flip(1, 2) for camera, each in frames.items()} if upside_down else frames


def load(path: str, run: RunConfig) -> SuccessClassifier:
    """Open the folder of `env.success_classifier`. One that would often pay for a failure is refused."""
    folder = Path(path).expanduser()
    if not (folder / _CARD).is_file():
        raise UserError(f"env.success_classifier={path} has no {_CARD}. `triga fit-success` writes such a folder.")
    card = files.read_versioned(folder / _CARD, FORMAT)
    if (held_out := HeldOut(**card["held_out"])).precision < _LEAST_PRECISION:
        run.refuse_unless("doubtful_data", f"env.success_classifier={path} is too unsure to be a reward: {held_out}.")
    with torch.random.fork_rng(devices=()):
        classifier = SuccessClassifier(card["cameras"])
    classifier.load_state_dict(store.read(folder / _WEIGHTS))
    return classifier
