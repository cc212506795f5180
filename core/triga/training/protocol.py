"""What the runner asks of a trainer."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from triga.batch import Batch
from triga.training.memory.fit import MemoryFit
from triga.weights import Bucket
from triga_envs import Spec


@dataclass(frozen=True)
class StepResult:
    """What came of a step's updates, or of the warm-up's."""

    metrics: dict[str, float] = field(default_factory=dict)
    outliers: Sequence[int] = ()
    """The numbers of the episodes that were left out, because an observation in them was absurdly far out."""
    far_episodes: Sequence[int] = ()
    """The numbers of the episodes that were trained on, but had a reading kept out of the running statistics."""
    skipped_share: float = 0.0
    """The share of the updates that were skipped, because their gradient was not finite."""
    model_flops: float = 0.0
    """The floating-point operations that the updates needed, or 0 if the policy does not count them."""


class Trainer(Protocol):
    """One rank of the trainer. Every rank gets every call with the same arguments, and returns the same metrics."""

    saving: Future[None]
    """It is done once the files of the last `start_saving` are on disk."""
    begun_step: int
    """The newest step that has begun to change what a checkpoint would hold."""

    def memory_dry_run(self, spec: Spec, reserved_bytes: float = 0, *, uses_spare: bool = True) -> MemoryFit:
        """Choose the largest micro-batch, leaving `reserved_bytes` of a GPU free, and try it. No weight changes.

        If it `uses_spare` memory, it keeps CUDA graphs and the frozen layers' outputs there.
        """
        ...

    def warm_up(self, demonstrations: Batch) -> StepResult:
        """Imitate, before any RL."""
        ...

    def train_step(self, batch: Batch, step: int) -> StepResult:
        """Make weight version `step` from version `step - 1`."""
        ...

    def imitation_loss(self, demonstrations: Batch) -> float:
        """Return the imitation loss of held-out demonstrations. Any noise is the same in each call."""
        ...

    def load_critic(self, folder: Path) -> bool:
        """Take the `critic.safetensors` in this folder if it fits, and return whether it does, or none is needed."""
        ...

    def weights(self) -> Iterator[Bucket]:
        """Yield what training changes, in bounded buckets, under Hugging Face names, in the types that engines hold."""
        ...

    def release(self) -> None:
        """Give back what the last update used beyond the weights and the optimiser, so that an engine can wake."""
        ...

    def sleep(self) -> None:
        """Leave the device's memory to another role."""
        ...

    def wake(self) -> None: ...

    def save(self, folder: Path) -> None: ...

    def start_saving(self, folder: Path) -> None:
        """Save in the background, if the trainer can. It may sleep meanwhile, and its next update waits."""
        ...

    def restore(self, folder: Path, *, resume: bool) -> None:
        """Load the policy's weights; with `resume`, also all else that further training needs."""
        ...
