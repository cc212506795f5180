"""Laying prompts and completions out in rows for one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triga.compilation.padding import round_up
from triga.device import upload

Ids = tuple[int, ...]
_IN_PROMPT = -1


class Packing(NamedTuple):
    """Prompts and completions, laid out in padded rows for one forward pass."""

    ids: Tensor
    """The token ids, as [rows, width], padded on the right."""
    positions: Tensor | None
    mask: Tensor | None
    """[rows, 1, width, width]: who attends to whom. None, like `positions`, if each row is one plain sequence."""
    predictors: Tensor
    """[completion tokens], on the host: where, in the flattened rows, each token is predicted."""


class _Sequence(NamedTuple):
    """A prompt, and all of a completion but its last token, which predicts nothing. Equal texts have equal numbers."""

    prompt: int
    fed: int
    prompt_length: int
    fed_length: int


class _Place(NamedTuple):
    row: int
    prompt_start: int
    completion_start: int


def pack(
    prompts: Sequence[Ids],
    completions: Sequence[Ids],
    *,
    share: bool,
    device: torch.device,
    hidden_size: int = 1024,
    multiple: int = 1,
) -> Packing:
    """Lay prompts and their completions out in rows.

    With `share`, a row holds several sequences, and a prompt or a completion that repeats stands in it once.

    The width is the one that costs a model of `hidden_size` least, padded to a `multiple`.
    The prompt "P Q" with the completions "a b c" and "x y" becomes one row:

        ids                 P   Q   a   b   x
        positions           0   1   2   3   2
        prompt_starts       0   0   0   0   0
        completion_starts  -1  -1   2   2   4
        predictors          [1, 2, 3] for "a b c", and [1, 4] for "x y"

    A token attends to the earlier tokens of its own prompt and of its own completion, so x sees P and Q but not a.
    """
    numbers: dict[Ids, int] = {}
    sequences = []
    for prompt, completion in zip(prompts, completions, strict=True):
        fed = completion[:-1]
        prompt_number = numbers.setdefault(prompt, len(numbers))
        fed_number = numbers.setdefault(fed, len(numbers))
        sequences.append(_Sequence(prompt_number, fed_number, len(prompt), len(fed)))
    texts = [torch.tensor(ids, dtype=torch.int64) for ids in numbers]
    places, widths = _cheapest(sequences, hidden_size) if share else _arrange(sequences, 0)
    width = round_up(max(widths), multiple)

    planes = torch.zeros(4, len(widths), width, dtype=torch.int64)
    ids, positions, prompt_starts, completion_starts = planes
    for sequence, place in set(zip(sequences, places, strict=True)):
        prompt_cells = place.row, slice(place.prompt_start, place.prompt_start + sequence.prompt_length)
        fed_cells = place.row, slice(place.completion_start, place.completion_start + sequence.fed_length)
        ids[prompt_cells] = texts[sequence.prompt]
        ids[fed_cells] = texts[sequence.fed]
        positions[prompt_cells] = torch.arange(sequence.prompt_length)
        positions[fed_cells] = sequence.prompt_length + torch.arange(sequence.fed_length)
        prompt_starts[prompt_cells] = prompt_starts[fed_cells] = place.prompt_start
        completion_starts[prompt_cells] = _IN_PROMPT
        completion_starts[fed_cells] = place.completion_start

    predictors = []
    for sequence, place in zip(sequences, places, strict=True):
        last_of_prompt = place.row * width + place.prompt_start + sequence.prompt_length - 1
        first_of_completion = place.row * width + place.completion_start
        predictors += [last_of_prompt, *range(first_of_completion, first_of_completion + sequence.fed_length)]

    ids, positions, prompt_starts, completion_starts = upload(planes, device)
    if len(set(places)) == len(widths):  # Each row is one plain sequence.
        return Packing(ids, None, None, torch.tensor(predictors))
    # Padding comes last, so no real token sees it. It sees itself, so its softmax is defined.
    same_prompt = prompt_starts[:, :, None] == prompt_starts[:, None, :]
    key_in_prompt = completion_starts[:, None, :] == _IN_PROMPT
    same_completion = completion_starts[:, :, None] == completion_starts[:, None, :]
    mask = (same_prompt & (key_in_prompt | same_completion)).tril()
    return Packing(ids, positions, mask[:, None], torch.tensor(predictors))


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
    """Choose the cheapest way to divide the sequences into rows.

    Narrow rows repeat prompts, and uneven ones are padded. Wide ones cost attention the square of their width.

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
