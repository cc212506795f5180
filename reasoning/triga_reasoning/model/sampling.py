"""What narrows sampling: the strings that end a completion, and an evaluation's top-k and top-p."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triga.truncation import Truncation


class StopStrings:
    """The strings of `rollout.stop`, which end a completion.

    A completion ends with the first token that completes one of these strings. It keeps that token whole.
    """

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer, self.strings = tokenizer, list(strings)
        # A token has at least one byte. Some tokenizers drop the space at the start of what they decode.
        self._window = 1 + max((len(string.encode()) for string in strings), default=0)

    def __bool__(self) -> bool:
        return bool(self.strings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StopStrings":
        return self

    def found(self, ids: Sequence[int], new_tokens: int = 1) -> bool:
        """Return whether a completion holds a stop string, given that it had none before its last `new_tokens`."""
        text = self._tokenizer.decode(ids[-new_tokens - self._window :]) if self.strings else ""
        return any(string in text for string in self.strings)

    def length(self, ids: Sequence[int], checked: int) -> int | None:
        """Return where a completion should have ended, if anywhere. Its first `checked` tokens hold no stop."""
        if len(ids) <= checked or not self.found(ids, len(ids) - checked):
            return None
        return next((length for length in range(checked + 1, len(ids) + 1) if self.found(ids[:length])), None)


def truncate(logprobs: Tensor, truncation: Truncation | None) -> Tensor:
    """Keep each row's `top_k` likeliest tokens, and of those the fewest that hold `top_p` of the probability."""
    if truncation is None:
        return logprobs
    vocabulary = logprobs.shape[1]
    likeliest = logprobs.topk(min(truncation.top_k or vocabulary, vocabulary)).values
    probabilities = likeliest.softmax(1)
    mass_before = probabilities.cumsum(1) - probabilities
    is_kept = mass_before < truncation.top_p
    threshold = torch.where(is_kept, likeliest, torch.inf).amin(1, keepdim=True)
    return logprobs.masked_fill(logprobs < threshold, -torch.inf).log_softmax(1)
