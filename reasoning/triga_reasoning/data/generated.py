"""Problems that need no file."""

import random

from triga_reasoning.data.problem import Problem

SETS = ("generated:min/train", "generated:min/test")


def problems(source: str) -> list[Problem]:
    """Make problems that ask for the smaller of two two-digit numbers. 100 pairs are held out, each in both orders."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a + 1, 100)]
    random.Random(0).shuffle(pairs)
    chosen = pairs[:100] if source.endswith("test") else pairs[100:]
    return [
        Problem(f"min({a}, {b})", f"min({a}, {b}) = ", str(low), str(low), None, source, {"numbers": [a, b]})
        for low, high in chosen
        for a, b in ((low, high), (high, low))
    ]
