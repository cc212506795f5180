"""The warning for a camera that a policy never reads."""

import logging
from collections.abc import Collection
from functools import cache

from triga_envs import Spec

_warn_once = cache(logging.getLogger("triga.policy").warning)
"""One process may build a policy for its trainer and another for its engine."""


def warn_of_unread_cameras(policy_name: str, spec: Spec, reads: Collection[str]) -> None:
    if unread := [key for key in spec.shapes if key.endswith("image") and key not in reads]:
        _warn_once(
            f"policy={policy_name} reads only {', '.join(reads)}, and never looks at the {' or '.join(unread)} that "
            f"{spec.tasks[0]} gives."
        )
