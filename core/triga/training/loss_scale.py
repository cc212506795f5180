"""Loss scaling, which keeps float16's small gradients from rounding to zero."""

import torch
from torch import Tensor

_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-8, 2.0**24
_GROWTH_INTERVAL = 200
"""Updates in a row without an overflow, after which the scale doubles."""


class LossScale:
    """The factor on a float16 loss, which keeps small gradients from rounding to zero.

    Unlike torch's `GradScaler`, it computes an update that overflows again, at half the scale.

    An RL step often has a single update, and skipping that would throw away the whole batch.
    """

    def __init__(self) -> None:
        self._scale = torch.tensor(_FIRST)
        self._clean_updates = torch.tensor(0)
        self._halvings = 0

    @property
    def value(self) -> float:
        return float(self._scale)

    def state(self) -> dict[str, Tensor]:
        return {"scale": self._scale, "clean_updates": self._clean_updates}

    def after_overflow(self) -> bool:
        """Return whether to try again. If no scale helps, the scale was not the cause, and goes back to what it was."""
        self._clean_updates.zero_()
        if self.value <= _LEAST:
            self._scale *= 2**self._halvings
            self._halvings = 0
            return False
        self._scale /= 2
        self._halvings += 1
        return True

    def after_update(self) -> None:
        self._halvings = 0
        self._clean_updates += 1
        if self._clean_updates >= _GROWTH_INTERVAL:
            self._scale.mul_(2).clamp_(max=_MOST)
            self._clean_updates.zero_()
