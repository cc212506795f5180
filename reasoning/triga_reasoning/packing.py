"""Laying prompts and completions out in rows for one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triga.device import upload

Ids = tuple[int, ...]


class Packing(NamedTuple):
    ids: Tensor
    """[rows, width], padded on the right."""
    positions: Tensor | None
    mask: Tensor | None
    """[rows, 1, width, width]: who attends to whom. None, like `positions`, if each row is one plain sequence."""
    predictors: Tensor
    """[completion tokens], on the host: where, in the flattened rows, each token is predicted."""


class _Sequence(NamedTuple):
    """A prompt, and all of a completion but its last token. Equal ones have equal numbers."""

    prompt: int
    fed: int
    prompt_length: int
    fed_length: int


class _Place(NamedTuple):
    row: int
    root: int
    """Where the prompt begins."""
    branch: int
    """Where the completion does."""


def pack(
    prompts: Sequence[Ids],
    completions: Sequence[Ids],
    *,
    share: bool,
    device: torch.device,
    hidden_size: int = 1024,
    multiple: int = 1,
) -> Packing:
    """With `share`, a row holds several sequences, and a prompt or a completion that repeats stands in it once.

    The width is the one that costs a model of `hidden_size` least, padded to a `multiple`.
    """
    numbers: dict[Ids, int] = {}

    def number(ids: Ids) -> int:
        return numbers.setdefault(ids, len(numbers))

    sequences = [
        _Sequence(number(prompt), number(fed), len(prompt), len(fed))
        for prompt, fed in zip(prompts, (completion[:-1] for completion in completions), strict=True)
    ]
    places, widths = _cheapest(sequences, hidden_size) if share else _arrange(sequences, 0)
    width, tokens = max(widths) + -max(widths) % multiple, [torch.tensor(ids, dtype=torch.int64) for ids in numbers]
    cells = torch.zeros(4, len(widths), width, dtype=torch.int64)
    for sequence, (row, root, branch) in set(zip(sequences, places, strict=True)):
        parts = (sequence.prompt, root, 0, -1), (sequence.fed, branch, sequence.prompt_length, branch)
        for part, start, position, path in parts:
            span = cells[:, row, start : start + len(tokens[part])]
            span[0], span[1], span[2], span[3] = tokens[part], torch.arange(span.shape[1]) + position, root, path
    predictors = []
    for sequence, (row, root, branch) in zip(sequences, places, strict=True):
        first = row * width + branch
        predictors += [row * width + root + sequence.prompt_length - 1, *range(first, first + sequence.fed_length)]

    ids, positions, roots, paths = upload(cells, device)
    if len(set(places)) == len(widths):
        return Packing(ids, None, None, torch.tensor(predictors))
    # Padding comes last, so no real token sees it; it sees itself, so its softmax is defined.
    same_prompt = roots[:, :, None] == roots[:, None, :]
    on_my_path = (paths[:, None, :] == -1) | (paths[:, :, None] == paths[:, None, :])
    return Packing(ids, positions, (same_prompt & on_my_path).tril()[:, None], torch.tensor(predictors))


def _arrange(sequences: Sequence[_Sequence], limit: float) -> tuple[list[_Place], list[int]]:
    """Fill rows in order, each up to `limit` unless one sequence is longer. Also gives the rows' widths."""
    places, widths = [], [0]
    starts: dict[object, int] = {}
    for sequence in sequences:
        needs = {sequence.prompt: sequence.prompt_length, sequence: sequence.fed_length}
        if widths[-1] and widths[-1] + sum(size for part, size in needs.items() if part not in starts) > limit:
            widths.append(0)
            starts.clear()
        for part, size in needs.items():
            if part not in starts:
                starts[part], widths[-1] = widths[-1], widths[-1] + size
        places.append(_Place(len(widths) - 1, starts[sequence.prompt], starts[sequence]))
    return places, widths


def _cheapest(sequences: Sequence[_Sequence], hidden_size: int) -> tuple[list[_Place], list[int]]:
    """Narrow rows repeat prompts, and uneven ones are padded. Wide ones cost attention the square of their width.

    Under a mask, attention costs a token about as much as the rest of a layer at a width of four times the hidden
    size. With none, the causal kernel skips half of it.
    """

    def cost(arrangement: tuple[list[_Place], list[int]]) -> float:
        places, widths = arrangement
        masked = len(set(places)) > len(widths)
        return len(widths) * max(widths) * (1 + max(widths) / (hidden_size * (4 if masked else 8)))

    limit = float(max(sequence.prompt_length + sequence.fed_length for sequence in sequences))
    tried = [_arrange(sequences, limit)]
    while len(tried[-1][1]) > 1:
        limit *= 1.05
        tried.append(_arrange(sequences, limit))
    return min(reversed(tried), key=cost)
