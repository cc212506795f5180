"""From an instruction to token ids, as each family's authors do it."""

import logging
import os
import urllib.request
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triga import UserError, pretrained
from triga.device import upload
from triga.ragged import Ragged
from triga.tuning.padding import round_up
from triga_embodied.vla.checkpoints import files

log = logging.getLogger("triga.vla")

PALIGEMMA = "paligemma_tokenizer.model"
_PUBLISHED = f"https://storage.googleapis.com/big_vision/{PALIGEMMA}"
LLAMA_START = 1
_LLAMA_SPACE, _LLAMA_LONGEST = 29871, 512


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
    """Pad to `width` if it is given. Otherwise rows of one length stay as they are, and others go to a `multiple`."""
    if isinstance(rows, Padded):
        return rows
    shortest, longest = map(int, rows.lengths.aminmax())
    if width is None and shortest == longest:
        return Padded(upload(rows.values.unflatten(0, (len(rows), longest)), device), None)
    values, valid = rows.padded(width or round_up(longest, multiple), left=left)
    return Padded(upload(values, device), upload(valid, device))


class LlamaPrompts:
    def __init__(self, folder: Path) -> None:
        fast = folder / "tokenizer.json"
        self._file = fast if fast.exists() else folder / "tokenizer.model"
        self("")

    def __call__(self, instruction: str) -> list[int]:
        text, tokenizer = f"In: What action should the robot take to {instruction.lower()}?\nOut:", _open(self._file)
        ids = (
            tokenizer.encode(text, add_special_tokens=False).ids
            if self._file.suffix == ".json"
            else tokenizer.encode(text)
        )
        if len(ids) > _LLAMA_LONGEST:
            raise UserError(f"the instruction {instruction[:40]!r}... makes a prompt of over {_LLAMA_LONGEST} tokens.")
        return [LLAMA_START, *ids, _LLAMA_SPACE]


class GemmaPrompts:
    def __init__(self, given: str | None, folder: Path, longest: int, vocabulary: int) -> None:
        self.file, self._longest, self._warned = _find_paligemma(given, folder), longest, False
        if (pieces := _open(self.file).vocab_size()) > vocabulary:
            raise UserError(f"{self.file} has {pieces} pieces, and the model only {vocabulary}. Set policy.tokenizer.")

    def __call__(self, instruction: str, state: Tensor | None) -> list[int]:
        """Tokenise an instruction. A normalised `state`, if there is one, is written into the prompt."""
        text, tokenizer = instruction.strip().replace("_", " ").replace("\n", " "), _open(self.file)
        if state is None:
            ids = tokenizer.encode(text, add_bos=True) + tokenizer.encode("\n")
        else:
            bins = " ".join(map(str, ((state + 1) * 128).floor().clamp(-1, 255).long().tolist()))
            ids = tokenizer.encode(f"Task: {text}, State: {bins};\nAction: ", add_bos=True)
        if len(ids) > self._longest and not self._warned:
            self._warned = True
            log.warning(f"the prompt for {text[:40]!r} has {len(ids)} tokens. As in openpi, {self._longest} are read.")
        return ids[: self._longest]


@cache
def _open(file: Path) -> Any:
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


def _find_paligemma(given: str | None, folder: Path) -> Path:
    """Find PaliGemma's tokenizer file.

    No published checkpoint holds it. An export does, and otherwise it is where openpi keeps it or gets it.
    """
    if given and Path(given).expanduser().is_file():
        return Path(given).expanduser()
    place = pretrained.fetch("policy.tokenizer", given, ["*tokenizer.model"]) if given else folder
    for name in (PALIGEMMA, f"big_vision/{PALIGEMMA}", "tokenizer.model"):
        if (place / name).is_file():
            return place / name
    if given:
        raise UserError(f"policy.tokenizer={given} holds no {PALIGEMMA} and no tokenizer.model.")
    file = Path(os.environ.get("OPENPI_DATA_HOME") or "~/.cache/openpi", "big_vision", PALIGEMMA).expanduser()
    if not file.is_file():
        try:
            with urllib.request.urlopen(_PUBLISHED, timeout=60) as reply:
                contents = reply.read()
            file.parent.mkdir(parents=True, exist_ok=True)
            (partial := file.with_suffix(f".{os.getpid()}")).write_bytes(contents)
            partial.replace(file)
        except OSError as error:
            raise UserError(
                f"PaliGemma's tokenizer is not in {folder} or at {file}, and could not be fetched from {_PUBLISHED} "
                f"({error}). Set policy.tokenizer to the file, or to the hub's RLinf/openpi_tokenizer."
            ) from None
    return file
