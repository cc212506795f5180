"""From an instruction to token ids, as openpi and LeRobot do it for π0 and π0.5."""

import logging
import os
import urllib.request
from pathlib import Path

from torch import Tensor

from triga import UserError, pretrained
from triga_embodied.vla.checkpoints.lerobot import LeRobotFiles
from triga_embodied.vla.pi0.config import Pi0Config
from triga_embodied.vla.robot.prompts import open_tokenizer

log = logging.getLogger("triga.vla")

TOKENIZER_FILE = "paligemma_tokenizer.model"
_PUBLISHED = f"https://storage.googleapis.com/big_vision/{TOKENIZER_FILE}"
_GATED = "google/paligemma-3b-pt-224"
"""The hub name under which LeRobot gets the same tokenizer, which needs a login there."""


class GemmaPrompts:
    """The prompt templates of π0 and π0.5, with PaliGemma's tokenizer."""

    def __init__(self, settings: Pi0Config, folder: Path, vocabulary: int, lerobot: LeRobotFiles | None) -> None:
        given, key = settings.tokenizer, "policy.tokenizer"
        if lerobot and not given and not (folder / TOKENIZER_FILE).exists() and lerobot.tokenizer_name != _GATED:
            given, key = lerobot.tokenizer_name, f"policy.tokenizer is unset, and {folder}'s tokenizer_name"
        self.file = _find_paligemma(key, given, folder)
        self.longest = lerobot.max_prompt_tokens if lerobot else settings.max_prompt_tokens
        self._follows_openpi, self._warned = lerobot is None, False
        if (pieces := open_tokenizer(self.file).vocab_size()) > vocabulary:
            raise UserError(f"{self.file} has {pieces} pieces, and the model only {vocabulary}. Set policy.tokenizer.")

    def __call__(self, instruction: str, state: Tensor | None) -> list[int]:
        """Tokenise an instruction. A normalised `state`, if there is one, is written into the prompt."""
        text, tokenizer = instruction.strip().replace("_", " ").replace("\n", " "), open_tokenizer(self.file)
        if state is not None:
            bins = " ".join(map(str, ((state + 1) * 128).floor().clamp(-1, 255).long().tolist()))
            ids = tokenizer.encode(f"Task: {text}, State: {bins};\nAction: ", add_bos=True)
        elif self._follows_openpi:
            ids = tokenizer.encode(text, add_bos=True) + tokenizer.encode("\n")
        else:
            ids = tokenizer.encode(instruction.removesuffix("\n") + "\n", add_bos=True)
        if len(ids) > self.longest and not self._warned and log.isEnabledFor(logging.WARNING):
            self._warned = True
            log.warning(f"the prompt for {text[:40]!r} has {len(ids)} tokens. As in openpi, {self.longest} are read.")
        return ids[: self.longest]


def _find_paligemma(key: str, given: str | None, folder: Path) -> Path:
    """Find PaliGemma's tokenizer file.

    No published checkpoint holds it. An export does, and otherwise it is where openpi keeps it or gets it.
    """
    if given and Path(given).expanduser().is_file():
        return Path(given).expanduser()
    place = pretrained.fetch(key, given, ["*tokenizer.model"]) if given else folder
    for name in (TOKENIZER_FILE, f"big_vision/{TOKENIZER_FILE}", "tokenizer.model"):
        if (place / name).is_file():
            return place / name
    if given:
        raise UserError(f"{key}={given} holds no {TOKENIZER_FILE} and no tokenizer.model.")
    file = Path(os.environ.get("OPENPI_DATA_HOME") or "~/.cache/openpi", "big_vision", TOKENIZER_FILE).expanduser()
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
