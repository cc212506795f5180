"""How episodes are cut into decisions and when they end, whichever simulator runs them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triga_envs.host.instructions import Instructions
from triga_envs.protocol import End, Spec

EARLY_ENDS = {"terminate": End.TERMINATED, "truncate": End.TRUNCATED, "never": End.OPEN}


@dataclass(frozen=True)
class Rules:
    """How episodes are cut into decisions, and when they end."""

    chunk: int = 1
    max_steps: int | None = None
    """A time limit that replaces each task's own."""
    train_max_steps: int | None = None
    early_end: str = "terminate"
    """What a task's report of success or failure does."""
    eval_early_end: str | None = None
    blank_images: bool = False
    instructions: Instructions | None = None
    video: str = "scene"
    """What a video shows: the `scene` as the simulator renders it for people, or the frames that the `policy` gets."""
    keeps_trajectories: bool = False
    """Whether an episode that is to be written out becomes a `Trajectory`, and not a video."""

    def limit(self, own: int | None, evaluation: bool) -> int | None:
        return (None if evaluation else self.train_max_steps) or self.max_steps or own

    def early(self, evaluation: bool) -> End:
        return EARLY_ENDS[self.eval_early_end if evaluation and self.eval_early_end else self.early_end]

    def spec(
        self,
        tasks: Sequence[str],
        limits: Sequence[int | None],
        trials: int,
        subsets: Sequence[tuple[str, ...]] = (),
        **offered: Any,
    ) -> Spec:
        """Return the environment's `Spec`. Every task is both trained and evaluated on, from different seeds."""
        trained = [self.limit(limit, False) or 0 for limit in limits]
        return Spec(
            tasks=list(tasks),
            train=range(len(tasks)),
            eval=range(len(tasks) if trials else 0),
            eval_episodes=trials * len(tasks),
            chunk=self.chunk,
            max_decisions=math.ceil(max(trained) / self.chunk) if all(trained) else None,
            horizons=[self.limit(limit, True) for limit in limits],
            subsets=subsets or ([(task,) for task in tasks] if len(tasks) > 1 else ()),
            **offered,
        )

    def shown(self, obs: Mapping[str, Any]) -> dict[str, Any]:
        """Return an observation as the policy gets it."""
        blanked = ("image", "depth") if self.blank_images else ()
        return {key: 0 * value if key.endswith(blanked) else value for key, value in obs.items()}
