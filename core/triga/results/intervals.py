"""How far a measured rate can be trusted."""

import math


def wilson(successes: float, count: float, z: float = 1.959964) -> tuple[float, float]:
    """Return a 95% interval for a success rate."""
    centre = (successes + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(successes * (count - successes) / count + z**2 / 4) / (count + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)
