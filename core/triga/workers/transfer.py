"""Whether an environment means by its numbers what the one did that a policy was trained on."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from triga.config import Config
from triga.results import exports
from triga.rollout.engine import Engine
from triga_envs import Spec, UserError


def source_spec(config: Config) -> Spec | None:
    """Return the outline of the environment behind the weights that the policy starts from, if they are an export."""
    weights = getattr(config.policy, config.policy.weights_key, None)
    return exports.read_spec(Path(weights).expanduser()) if weights else None


def reads(engine: Engine) -> Sequence[str] | None:
    """Return the observations that an engine's policy reads, if it says."""
    return engine.reads


def check_sizes(trained_on: Spec, offered: Spec, read: Sequence[str] | None) -> None:
    """Refuse an environment in which the policy cannot act as it was trained."""
    for key in read or [key for key in trained_on.shapes if key in offered.shapes]:
        if key not in offered.shapes:
            raise UserError(f"the policy reads `{key}`, but {offered.tasks[0]} gives only {list(offered.shapes)}.")
        if not key.endswith("image") and offered.shapes[key] != trained_on.shapes[key]:
            sizes = f"{list(trained_on.shapes[key])}, but {offered.tasks[0]} gives {list(offered.shapes[key])}"
            raise UserError(f"the policy reads a `{key}` of {sizes}.")
    given, taken = ([spec.chunk, *spec.action_shape] for spec in (trained_on, offered))
    if given != taken:
        raise UserError(f"the policy gives chunks of {given}, but {offered.tasks[0]} takes {taken}.")
    if any(trained_on.choices + offered.choices) and trained_on.choices != offered.choices:
        raise UserError(
            f"the policy's actions are not the choices, {list(offered.choices)}, that {offered.tasks[0]} has."
        )


def check(trained_on: Spec, offered: Spec, config: Config) -> None:
    """Refuse an environment that has the policy's sizes, but other units, or other things in their places."""
    rescaled = None if config.policy.gives_commands else _rescaled_actions(trained_on, offered)
    if reason := _other_controller(trained_on, offered) or rescaled:
        config.run.refuse_unless("units", reason)
    if reason := _renamed_numbers(trained_on, offered) or _swapped_cameras(trained_on, offered):
        config.run.refuse_unless("names", reason)


def _other_controller(trained_on: Spec, offered: Spec) -> str | None:
    before, now = (spec.about.get("controller") for spec in (trained_on, offered))
    if not (before and now and before != now):
        return None
    return (
        f"the policy was trained for the controller {before}, and {offered.tasks[0]} uses {now}. "
        f"Set env.kwargs.control_mode={before}."
    )


def _rescaled_actions(trained_on: Spec, offered: Spec) -> str | None:
    is_comparable = trained_on.action_ranges is not None and trained_on.action_shape == offered.action_shape
    if not is_comparable or any(offered.choices) or (before := _spans(trained_on)) == (now := _spans(offered)):
        return None
    if trained_on.action_ranges:
        index = next(index for index, spans in enumerate(zip(before, now, strict=True)) if spans[0] != spans[1])
        (old_low, old_high), (low, high) = before[index], now[index]
        return (
            f"number {index} of the policy's actions was scaled to run from {old_low:g} to {old_high:g} in training, "
            f"and would run from {low:g} to {high:g} in {offered.tasks[0]}."
        )
    bounds = [(each.low, each.high) for each in offered.action_ranges or ()]
    lows, highs = (json.dumps(ends, separators=(",", ":")) for ends in zip(*bounds, strict=True))
    return (
        f"the policy gives actions as they were recorded, but {offered.tasks[0]} would scale them from -1 and 1 to its "
        f"own bounds. Fine-tune it with 'env.action_low={lows}' 'env.action_high={highs}'."
    )


def _spans(spec: Spec) -> list[tuple[float, float]]:
    """Return the commands that an action's -1 and 1 become, in each dimension and to float32's precision."""
    if not spec.action_ranges:
        return [(-1.0, 1.0)] * (spec.action_shape[0] if spec.action_shape else 0)
    return [(float(f"{low:.5g}"), float(f"{high:.5g}")) for low, high in (each.span for each in spec.action_ranges)]


def _renamed_numbers(trained_on: Spec, offered: Spec) -> str | None:
    for what in ("state", "action"):
        before, now = trained_on.names(what), offered.names(what)
        for index, (old, new) in enumerate(zip(before, now, strict=True) if len(before) == len(now) else ()):
            if old != new and not any(re.fullmatch(r"(.*\.)?(state|action)s?(_\d+)?", name) for name in (old, new)):
                return f"number {index} of the {what} was {old} in training, and is {new} in {offered.tasks[0]}."
    return None


def _swapped_cameras(trained_on: Spec, offered: Spec) -> str | None:
    before, now = (spec.about.get("cameras", {}) for spec in (trained_on, offered))
    for key, old in before.items():
        if old != now.get(key, old) and old in now.values():
            return f"`{key}` was the camera {old} in training, and is {now[key]} in {offered.tasks[0]}."
    return None
