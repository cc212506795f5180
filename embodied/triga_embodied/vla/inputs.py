"""What every VLA reads to make a decision, or to score one."""

from dataclasses import dataclass

from torch import Tensor

from triga.ragged import Ragged
from triga_embodied.vla.robot.prompts import Padded


@dataclass(frozen=True)
class VLAInputs:
    """What a VLA reads to make a decision, or to score one.

    Each field has a row for each decision, and is a column of the batch. A family adds fields for its actions.
    """

    frames: Tensor
    """[decisions, cameras, height, width, 3] bytes, as `Robot.frames` gives them."""
    prompt: Ragged | Padded
    """The prompt's token ids. They are padded on their way into the network."""
    state: Tensor | None = None
    """[decisions, dimensions]: the robot's normalised state, for a network that reads it as a token."""
    image_features: Tensor | None = None
    """[decisions, cameras x patches, features]: the output of frozen vision towers, if a trainer has cached it."""
    key: Tensor | None = None
    """[decisions]: the seeds of any noise that the imitation loss draws. Only demonstrations have them."""

    @property
    def are_demonstrations(self) -> bool:
        """Whether an expert chose these actions, so that they are scored by the imitation loss."""
        return self.key is not None
