"""What the runner asks of a trainer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from triga.batch import Batch
from triga.weights import Bucket
from triga_envs import Spec


class Trainer(Protocol):
    """One rank. Every rank gets every call with the same arguments, and returns the same metrics."""

    def rehearse(self, spec: Spec) -> None:
        """Try the largest micro-batch, and change nothing."""
        ...

    def warm_up(self, demonstrations: Batch) -> dict[str, float]:
        """Imitate, before any RL."""
        ...

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Make weight version `step` from version `step - 1`."""
        ...

    def weights(self) -> Iterator[Bucket]:
        """What training changes, in bounded buckets, under Hugging Face names."""
        ...

    def release(self) -> None:
        """Give back what the last update used beyond the weights and the optimiser, so that an engine can wake."""
        ...

    def sleep(self) -> None:
        """Leave the device's memory to another role."""
        ...

    def wake(self) -> None: ...

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path, *, resume: bool) -> None:
        """Load the policy's weights; with `resume`, also all else that further training needs."""
        ...
