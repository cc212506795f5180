"""The rule for bad values: they are kept out of the statistics and the weights, counted, and named once.

An episode that holds one is left out of its batch, and an update whose gradient is not finite is skipped. A run stops
only if that persists.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from enum import IntEnum

import torch
from torch import Tensor

from triga.batch import EpisodeTable
from triga.ragged import Columns
from triga_envs import RunError, Spec

log = logging.getLogger(__name__)

_FAR_RATIO = 100
_STILL = 1e-4
"""A feature whose usual distance from its median is below this only jitters, and has no scale to lose."""


class Flaw(IntEnum):
    """What is wrong with an episode."""

    NONE = 0
    OBSERVATION = 1
    REWARD = 2
    POLICY = 3
    OUTLIER = 4
    FAILED = 5


_DESCRIPTIONS = {
    Flaw.OBSERVATION: "had an observation that is not all finite numbers",
    Flaw.REWARD: "had a reward that is not a finite number",
    Flaw.POLICY: "got an action, a log-prob or a value from the policy that is not a finite number",
    Flaw.OUTLIER: "had an observation over run.outlier_ratio times as far out as is usual",
    Flaw.FAILED: "could not be scored, or another of its group could not",
}


class Diverged(RunError):
    """The error for weights that give no finite outputs. They cannot recover, and are not worth saving."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"the policy has diverged: its outputs after step {version} are not finite numbers, so those weights are "
            "not kept. Try a lower optim.lr."
        )
        self.version = version


def float_columns(table: Columns) -> list[Tensor]:
    return [column for column in table.values() if isinstance(column, Tensor) and column.is_floating_point()]


def seem_finite(tensors: Iterable[Tensor]) -> bool:
    """Test quickly, with one read of the device, that all the numbers are finite. A sum that overflows fails too."""
    return math.isfinite(sum(tensor.sum() for tensor in tensors))


def nonfinite_rows(tensors: Iterable[Tensor], rows: int, device: torch.device) -> Tensor:
    """Return [rows], true where any of the tensors has a NaN or an infinity in that row."""
    found = torch.zeros(rows, dtype=torch.bool, device=device)
    for tensor in tensors if rows else ():
        found |= ~tensor.reshape(rows, -1).isfinite().all(1)
    return found


def _distances(measurements: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's median, each reading's distance from it, and the distance that 90% of them stay within."""
    rows = measurements.detach().reshape(len(measurements), -1).float()
    median = rows.median(0).values
    distances = (rows - median).abs()
    return median, distances, distances.kthvalue(max(1, int(0.9 * len(rows))), dim=0).values


def outliers(measurements: Tensor, ratio: float) -> Tensor:
    """Return [rows], true where a row of [rows, features] has a reading that is too far out to be real.

    A usual distance counts as at least 1, so that a sensor which is mostly still, such as a contact force, has none.
    """
    _, distances, usual = _distances(measurements)
    return (distances > ratio * usual.clamp(min=1)).any(1)


def without_far_readings(measurements: Tensor) -> tuple[Tensor, Tensor]:
    """Put its feature's median in place of each reading that would swamp a running variance. Also say in which rows.

    Such a reading may well be real, so its episode is still trained on.
    """
    median, distances, usual = _distances(measurements)
    far = (distances > _FAR_RATIO * usual) & (usual > _STILL)
    shape = measurements.shape[1:]
    return torch.where(far.view_as(measurements), median.view(shape).to(measurements), measurements), far.any(1)


def check_policy(episodes: EpisodeTable, version: int, precision: str) -> None:
    """Raise `Diverged` if the policy's own outputs were not finite in most episodes.

    In float16 the same signs come from an overflow, which leaves the weights as good as they were.
    """
    broken = (episodes.flaw == Flaw.POLICY).double().mean() > 0.5
    if broken and version > 0 and precision != "float16":
        raise Diverged(version)


class BadValueLog:
    """A log that names the first bad value of each kind, and counts the steps in a row that bad values have spoiled."""

    def __init__(self, spec: Spec, max_bad_steps: int) -> None:
        self._spec, self._max_bad_steps = spec, max_bad_steps
        self._named: set[Flaw | str] = set()
        self._cause, self._steps = "", 0
        self.spoiled_steps = 0

    def note_episodes(self, when: str, episodes: EpisodeTable, spec: Spec | None = None) -> str:
        """Name the first episode of each flaw, and return what was said of the last, if there is any.

        `spec` is that of their environment, if it is not the run's own.
        """
        cause = ""
        for flaw in map(Flaw, episodes.flaw[episodes.flaw != Flaw.NONE].unique().tolist()):
            first = int((episodes.flaw == flaw).nonzero()[0])
            cause = f"{_describe(spec or self._spec, episodes, first)} {_DESCRIPTIONS[flaw]}."
            self._name_once(flaw, f"{when}: {cause} Such episodes are counted, and never trained on.")
        return cause

    def note_far_readings(self, when: str, episodes: EpisodeTable, numbers: Sequence[int]) -> None:
        if numbers:
            episode = _describe(self._spec, episodes, int((episodes.number == numbers[0]).nonzero()[0]))
            self._name_once(
                "far",
                f"{when}: {episode} had an observation over {_FAR_RATIO} times as far out as is usual. Such readings "
                "are kept out of the running statistics, and their episodes counted as far_episodes.",
            )

    def note_step(self, step: int, episodes: EpisodeTable, skipped_share: float) -> None:
        """Name a step's bad values, and count it if they have spoiled it.

        A step is spoiled if over half of its episodes were left out, or over half of its updates skipped.
        """
        self._cause = self.note_episodes(f"step {step}", episodes)
        if skipped_share:
            self._cause = "the gradient is not finite. Try a lower optim.lr, or trainer.precision=float32."
            skipped = "an update's gradient was not finite. Such updates are skipped, and counted as skipped_updates."
            self._name_once("gradient", f"step {step}: {skipped}")
        bad_share = float((episodes.flaw != Flaw.NONE).double().mean())
        self._steps += 1
        self.spoiled_steps = self.spoiled_steps + 1 if max(bad_share, skipped_share) > 0.5 else 0

    def check(self, *, last_step: bool) -> None:
        """Raise if bad values persist. A run that is too short for that must not end as if it had trained."""
        never_trained = last_step and 0 < self.spoiled_steps == self._steps
        if self._max_bad_steps and (self.spoiled_steps >= self._max_bad_steps or never_trained):
            limit = f"the last {self.spoiled_steps} steps (run.max_bad_steps={self._max_bad_steps})"
            raise RunError(f"bad values have spoiled {'every step' if never_trained else limit}: {self._cause}")

    def _name_once(self, kind: Flaw | str, message: str) -> None:
        if kind not in self._named:
            self._named.add(kind)
            log.warning(message)


def _describe(spec: Spec, episodes: EpisodeTable, row: int) -> str:
    return f"{spec.tasks[int(episodes.task[row])]}, with seed {int(episodes.seed[row])},"
