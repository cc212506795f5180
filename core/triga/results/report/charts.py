"""Line charts as inline SVG."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 200, 52, 14, 10, 24
MOST_POINTS = 300
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")


class Point(NamedTuple):
    """A point of a curve, with any range around it."""

    x: float
    """A step, or the environment steps or tokens that had been collected by then."""
    value: float
    low: float
    """The lower end of the point's interval. Without an interval, it is the value."""
    high: float

    def raised_to(self, floor: float) -> "Point":
        return Point(self.x, max(self.value, floor), max(self.low, floor), max(self.high, floor))


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """Round numbers that enclose the range, at least `least` apart."""
    span = high - low if high - low > 1e-6 * abs(high) else abs(high) or 1.0
    power = 10 ** math.floor(math.log10(span / 5))
    gap = max(least, next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= span / 5))
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


def _short(count: float) -> str:
    """Write a tick such as 2500000 as 2.5M."""
    size, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:g}{suffix}"


def chart(title: str, curves: Sequence[Sequence[Point]], *, share: bool = False) -> str:
    """Draw a chart with a curve for each experiment, or nothing if all are empty. A `share` lies between 0 and 1."""
    if not (points := [point for curve in curves for point in curve]):
        return ""
    xs = _ticks(0, max(point.x for point in points), least=1)
    ys = _ticks(0, 1) if share else _ticks(min(point.low for point in points), max(point.high for point in points))

    def x(at: float) -> float:
        return round(_LEFT + at / xs[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (ys[-1] - value) / (ys[-1] - ys[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def path(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x(at)},{y(value)}" for at, value in pairs)

    parts = [f'<text x="{x(at)}" y="{_HEIGHT - 6}" text-anchor="middle">{_short(at)}</text>' for at in xs]
    for at in ys:
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(at)}" y2="{y(at)}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(at) + 4}" text-anchor="end">{at:{".0%" if share else ".4g"}}</text>')
    for number, curve in enumerate(curves):
        colour = COLOURS[number % len(COLOURS)]
        band = [*((p.x, p.high) for p in curve), *((p.x, p.low) for p in reversed(curve))]
        if any(point.low < point.high for point in curve):
            parts.append(f'<polygon points="{path(band)}" fill="{colour}" opacity=".15"/>')
        parts.append(f'<polyline points="{path(p[:2] for p in curve)}" stroke="{colour}"/>')
        for point in curve if len(curve) <= 20 else ():
            label = f"<title>{point.x:,.0f}: {point.value:.4g}</title>"
            parts.append(f'<circle cx="{x(point.x)}" cy="{y(point.value)}" r="3" fill="{colour}">{label}</circle>')
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}</figure>"
