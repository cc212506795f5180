"""Ways in which a policy and its robot do not fit: a camera that is never read, or a layer of another size."""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path

from triga.config import RunConfig
from triga.results.folder import RunFolder
from triga_envs import Spec, UserError

_warn_once = cache(logging.getLogger("triga.policy").warning)
"""One process may build a policy for its trainer and another for its engine."""


def warn_of_unread_cameras(policy_name: str, spec: Spec, reads: Collection[str]) -> None:
    if unread := [key for key in spec.shapes if key.endswith(("image", "depth")) and key not in reads]:
        _warn_once(
            f"policy={policy_name} reads only {', '.join(reads)}, and never looks at the {' or '.join(unread)} that "
            f"{spec.tasks[0]} gives."
        )


def warn_of_absent_cameras(path: str, names: Collection[str]) -> None:
    if names:
        _warn_once(f"{path} can also read {' and '.join(names)}, which it will run without, as LeRobot would.")


def check_squashable(spec: Spec) -> None:
    if any(spec.choices):
        raise UserError(
            f"SAC and policy.squash need actions that are real numbers, and {spec.tasks[0]} takes choices. Use "
            "algorithm=ppo."
        )


def check_squashed_range(spec: Spec, run: RunConfig) -> None:
    if wider := next(((low, high) for low, high in spec.saturation_limits if low < -1.001 or high > 1.001), None):
        run.refuse_unless(
            "squash",
            f"a squashed policy acts between -1 and 1, and {spec.tasks[0]} takes actions from {wider[0]:g} to "
            f"{wider[1]:g}. Give its action space finite bounds, to which they are then scaled.",
        )


def warn_of_new_squash(run: RunConfig) -> None:
    if not run.dir or RunFolder(Path(run.dir)).latest() is None:
        _warn_once(
            "the weights to start from were not squashed, so tanh now shrinks their larger actions: 1 becomes 0.76. To "
            "avoid that, train them with policy.squash=true."
        )


def warn_of_fresh_layers(run: RunConfig, layers: Collection[str]) -> None:
    """Name the layers that could not be taken from `run.init_from`, unless the run has trained them since."""
    if layers and (not run.dir or RunFolder(Path(run.dir)).latest() is None):
        _warn_once(
            f"these layers of {run.init_from or 'policy.weights'} were made for observations or actions of another "
            f"size, and start afresh: {', '.join(layers)}."
        )
