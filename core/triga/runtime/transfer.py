"""What differs between the environment that a policy was trained on and another whose sizes fit it."""

import json
import logging
import re

from triga_envs import Spec

log = logging.getLogger("triga.policy")


def misread_actions(trained_on: Spec, offered: Spec) -> str | None:
    """Say why the offered environment would take the policy's actions to mean something else, if it would."""
    before, now = (spec.about.get("controller") for spec in (trained_on, offered))
    if before and now and before != now:
        return (
            f"the policy was trained for the controller {before}, and {offered.tasks[0]} uses {now}. "
            f"Set env.kwargs.control_mode={before}."
        )
    if trained_on.action_ranges != () or any(offered.choices) or trained_on.action_shape != offered.action_shape:
        return None
    bounds = [(each.low, each.high) for each in offered.action_ranges or ()]
    if all(None in pair or pair == (-1, 1) for pair in bounds):
        return None
    low, high = (json.dumps(ends, separators=(",", ":")) for ends in zip(*bounds, strict=True))
    return (
        f"the policy gives actions as they were recorded, but {offered.tasks[0]} would scale them from -1 and 1 to its "
        f"own bounds. Fine-tune it with 'env.action_low={low}' 'env.action_high={high}'."
    )


def warn_of_renamed_numbers(trained_on: Spec, offered: Spec) -> None:
    """Warn if a number of the state or of an action goes by another name than in training."""
    for what in ("state", "action"):
        before, now = trained_on.names(what), offered.names(what)
        pairs = zip(before, now, strict=True) if len(before) == len(now) else ()
        for index, (old, new) in enumerate(pairs):
            if old != new and not any(re.fullmatch(r"(.*\.)?(state|action)(_\d+)?", name) for name in (old, new)):
                log.warning(f"number {index} of the {what} was {old} in training, and is {new} in {offered.tasks[0]}.")
                break


def warn_of_differences(trained_on: Spec, offered: Spec) -> None:
    if reason := misread_actions(trained_on, offered):
        log.warning(reason)
    warn_of_renamed_numbers(trained_on, offered)
