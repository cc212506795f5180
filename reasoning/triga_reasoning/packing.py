"""Laying prompts and completions out in rows for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

Ids = tuple[int, ...]

_MIN_WIDTH = 512
"""Rows are kept short because attention under a mask costs the square of their length."""


class Packing(NamedTuple):
    ids: Tensor
    """[rows, width], padded on the right."""
    positions: Tensor | None
    mask: Tensor | None
    """[rows, 1, width, width]: who attends to whom. None, like `positions`, if each row is one plain sequence."""
    predictors: Tensor
    """[completion tokens]: where, in the flattened rows, each token is predicted."""


@dataclass
class _Row:
    """Tokens with their positions, and where the prompt and the completion that they belong to begin."""

    cells: list[tuple[int, int, int, int]] = field(default_factory=list)
    prompts: dict[Ids, int] = field(default_factory=dict)
    completions: dict[tuple[Ids, Ids], int] = field(default_factory=dict)

    def room_for(self, prompt: Ids, fed: Ids) -> int:
        return (prompt not in self.prompts) * len(prompt) + ((prompt, fed) not in self.completions) * len(fed)

    def add(self, prompt: Ids, fed: Ids) -> list[int]:
        """Returns the cells that predict the completion: the prompt's last, then each of `fed`."""
        if prompt not in self.prompts:
            root = self.prompts[prompt] = len(self.cells)
            self.cells += [(token, position, root, -1) for position, token in enumerate(prompt)]
        root = self.prompts[prompt]
        if (prompt, fed) not in self.completions:
            branch = self.completions[prompt, fed] = len(self.cells)
            self.cells += [(token, position, root, branch) for position, token in enumerate(fed, len(prompt))]
        branch = self.completions[prompt, fed]
        return [root + len(prompt) - 1, *range(branch, branch + len(fed))]


def pack(
    prompts: Sequence[Ids], completions: Sequence[Ids], *, share: bool, device: torch.device, multiple: int = 1
) -> Packing:
    """With `share`, a row holds several sequences, and a prompt or a completion that repeats stands in it once.

    The width is padded to a `multiple`.
    """
    pairs = [(prompt, completion[:-1]) for prompt, completion in zip(prompts, completions, strict=True)]
    limit = max(_MIN_WIDTH, *(2 * len(prompt) + len(fed) for prompt, fed in pairs)) if share else 0
    rows: list[_Row] = []
    places = []
    for prompt, fed in pairs:
        if not rows or len(rows[-1].cells) + rows[-1].room_for(prompt, fed) > limit:
            rows.append(_Row())
        places.append((len(rows) - 1, rows[-1].add(prompt, fed)))

    cells = pad_sequence([torch.tensor(row.cells) for row in rows], batch_first=True)
    cells = pad(cells, (0, 0, 0, -cells.shape[1] % multiple)).to(device)
    ids, positions, root, branch = cells.unbind(2)
    width = ids.shape[1]
    predictors = torch.tensor([row * width + cell for row, found in places for cell in found])
    if all(len(row.completions) == 1 for row in rows):
        return Packing(ids, None, None, predictors)
    # Padding comes last, so no real token sees it; it sees itself, so its softmax is defined.
    same_prompt = root[:, :, None] == root[:, None, :]
    on_my_path = (branch[:, None, :] == -1) | (branch[:, :, None] == branch[:, None, :])
    return Packing(ids, positions, (same_prompt & on_my_path).tril()[:, None], predictors)
