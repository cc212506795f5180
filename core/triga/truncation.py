"""Sampling from only the likeliest tokens. It would bias a gradient, so only evaluations do it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Truncation:
    """A limit on sampling to the likeliest tokens.

    Of the `top_k` likeliest tokens, the fewest are kept that hold `top_p` of those tokens' probability.
    """

    top_p: float = 1.0
    top_k: int | None = None
