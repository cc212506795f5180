"""What every family's prompts need: a tokenizer, and padding."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triga import UserError
from triga.compilation.padding import round_up
from triga.device import upload
from triga.ragged import Ragged
from triga_embodied.vla.checkpoints import files


class Padded(NamedTuple):
    """Rows of one width, as a network takes them."""

    values: Tensor
    """[rows, width, ...], with zeros for padding."""
    valid: Tensor | None
    """[rows, width], false at padding. It is None if there is none, so that attention needs no mask."""


def pack(rows: Sequence[Sequence[int]]) -> Ragged:
    return Ragged.of(torch.tensor([id for row in rows for id in row]), torch.tensor([*map(len, rows)]))


def pad(
    rows: Ragged | Padded, device: torch.device, *, left: bool = False, multiple: int = 1, width: int | None = None
) -> Padded:
    """Pad to `width`, or else to a `multiple`. Without either, rows of one length need no mask."""
    if isinstance(rows, Padded):
        return rows
    shortest, longest = map(int, rows.lengths.aminmax())
    if width is None and multiple == 1 and shortest == longest:
        return Padded(upload(rows.values.unflatten(0, (len(rows), longest)), device), None)
    values, valid = rows.padded(width or round_up(longest, multiple), left=left)
    return Padded(upload(values, device), upload(valid, device))


@cache
def open_tokenizer(file: Path) -> Any:
    """Load a tokenizer. It is cached here, apart from the policy, which may be copied."""
    import sentencepiece
    import tokenizers

    path = str(files.readable(file))
    try:
        if file.suffix != ".json":
            return sentencepiece.SentencePieceProcessor(model_file=path)
        tokenizer = tokenizers.Tokenizer.from_file(path)
    except Exception as error:  # neither library has a class for it
        raise UserError(f"{file} is not a tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # an instruction's "</s>" stays text
    return tokenizer
