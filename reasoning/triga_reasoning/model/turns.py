"""Joining the turns of a conversation into one sequence, so that training reads each of its tokens once."""

from typing import NamedTuple

import torch
from torch import Tensor

from triga.capabilities import SharedPrefixes
from triga.ragged import Columns, Ragged, offsets_of
from triga_reasoning.model.packing import Ids


class Sequences(NamedTuple):
    """Some decisions, with each run of turns that extend one another as one prompt and one completion.

    The prompt `a b` with the completion `c`, and then the prompt `a b c d` with the completion `e f`, become:

        prompts         [a b]
        completions     [c d e f]
        own_tokens      0, 2, 3
        last_decisions  1
    """

    prompts: list[Ids]
    completions: list[Ids]
    own_tokens: Tensor
    """Where the model's own tokens lie among those of all the completions. The others are the environment's."""
    last_decisions: list[int]
    """For each sequence, the index of the decision that is its last turn."""


def tokens(inputs: Columns) -> Tensor:
    return inputs["prompt"].lengths + inputs["completion"].lengths


def shared_prompts(inputs: Columns) -> SharedPrefixes:
    numbers: dict[Ids, int] = {}
    ids = [numbers.setdefault(prompt, len(numbers)) for prompt in inputs["prompt"].tuples()]
    return SharedPrefixes(torch.tensor(ids), inputs["prompt"].lengths.cpu())


def continues(inputs: Columns) -> Tensor:
    """Return [decisions], true where the prompt begins with the prompt and the completion of the decision before."""
    prompts, completions = inputs["prompt"], inputs["completion"]
    is_long_enough = prompts.lengths[1:] >= (prompts.lengths + completions.lengths)[:-1]
    result = torch.zeros(len(prompts), dtype=torch.bool)
    for before in is_long_enough.nonzero().flatten().tolist():
        so_far = torch.cat([_row(prompts, before), _row(completions, before)])
        same_images = "images" not in inputs or _row(inputs["images"], before).equal(_row(inputs["images"], before + 1))
        result[before + 1] = same_images and _row(prompts, before + 1)[: len(so_far)].equal(so_far)
    return result


def merge(inputs: Columns) -> Sequences:
    prompts, completions = inputs["prompt"].tuples(), inputs["completion"].tuples()
    merged = Sequences([], [], torch.arange(0), [])
    starts, tokens_before = [], 0
    for decision, is_later_turn in enumerate(continues(inputs).tolist()):
        if is_later_turn:
            tokens_before -= len(merged.completions.pop())
            merged.last_decisions.pop()
        else:
            merged.prompts.append(prompts[decision])
        between = prompts[decision][len(merged.prompts[-1]) :]
        starts.append(tokens_before + len(between))
        merged.completions.append(between + completions[decision])
        merged.last_decisions.append(decision)
        tokens_before += len(merged.completions[-1])
    lengths = inputs["completion"].lengths.cpu()
    shift = torch.tensor(starts) - offsets_of(lengths)[:-1]
    return merged._replace(own_tokens=shift.repeat_interleave(lengths) + torch.arange(int(lengths.sum())))


def _row(column: Ragged, index: int) -> Tensor:
    return column.values[column.offsets[index] : column.offsets[index + 1]]
