"""What an environment may know of the run that it serves."""

from dataclasses import dataclass

from triga.rollout.teacher import Teacher


@dataclass
class RunLink:
    """An environment that has one of these as its `link` has it kept up to date by its collector."""

    teacher: Teacher | None = None
    """The run's second model, which may be a reward model."""
    version: int = 0
    """The number of steps that had trained the weights behind the newest decisions."""
