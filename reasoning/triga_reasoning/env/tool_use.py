"""What one episode keeps of its tools."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ToolUse:
    """What the tools of one episode share, and how their calls have gone."""

    row: Mapping[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """By the names of their metrics."""
