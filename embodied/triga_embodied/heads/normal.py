"""The normal distribution, element by element."""

import math

from torch import Tensor

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def logprob(deviations: Tensor, log_std: Tensor) -> Tensor:
    return -(deviations / log_std.exp()).square() / 2 - log_std - _LOG_SQRT_2PI


def entropy(log_std: Tensor) -> Tensor:
    return log_std + _LOG_SQRT_2PI + 0.5
