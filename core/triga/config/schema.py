"""Constraints on single config values, declared beside them with `Annotated`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, get_type_hints

from triga_envs.errors import suggest


@dataclass(frozen=True)
class Rule:
    """A test that a setting's value must pass, with the words for its error and for the reference."""

    holds: Callable[[Any], bool]
    expected: Callable[[Any], str]
    """Ends the message for a value that breaks the rule."""
    allowed: str
    """The values that it allows, for the reference."""


def within(low: float, high: float = math.inf) -> Rule:
    wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    return Rule(lambda value: low <= value <= high and math.isfinite(value), lambda _: f"must be {wanted}.", wanted)


def above(low: float) -> Rule:
    return Rule(lambda value: low < value < math.inf, lambda _: f"must be more than {low}.", f"more than {low}")


def one_of(*choices: str) -> Rule:
    listed = ", ".join(f"`{choice}`" for choice in choices)
    return Rule(choices.__contains__, lambda value: f"is not a choice. {suggest(value, choices)}", listed)


def some_of(*choices: str) -> Rule:
    listed = ", ".join(f"`{choice}`" for choice in choices)
    wanted = f"must list some of: {', '.join(choices)}."
    return Rule(lambda values: set(values) <= set(choices), lambda _: wanted, f"a list of {listed}")


Count = Annotated[int, within(1)]
OptionalCount = Annotated[int | None, within(1)]
Natural = Annotated[int, within(0)]
Positive = Annotated[float, above(0)]
NonNegative = Annotated[float, within(0)]
Fraction = Annotated[float, within(0, 1)]


def validate_values(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield a message for each value, in a dataclass and those inside it, that breaks its rule. None breaks no rule."""
    hints = get_type_hints(type(section), include_extras=True)
    for name in (field.name for field in fields(section)):
        value = getattr(section, name)
        if is_dataclass(value):
            yield from validate_values(value, f"{prefix}{name}.")
        for rule in getattr(hints[name], "__metadata__", ()):
            if value is not None and not rule.holds(value):
                yield f"{prefix}{name}={value} {rule.expected(value)}"
