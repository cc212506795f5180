"""From an instruction to token ids, as OpenVLA's authors do it."""

from pathlib import Path

from triga import UserError
from triga_embodied.vla.robot.prompts import open_tokenizer

LLAMA_START = 1
_LLAMA_SPACE, _LLAMA_LONGEST = 29871, 512


class LlamaPrompts:
    """OpenVLA's prompt template, with its tokenizer."""

    def __init__(self, folder: Path) -> None:
        fast = folder / "tokenizer.json"
        self._file = fast if fast.exists() else folder / "tokenizer.model"
        self("")

    def __call__(self, instruction: str) -> list[int]:
        text = f"In: What action should the robot take to {instruction.lower()}?\nOut:"
        tokenizer = open_tokenizer(self._file)
        ids = (
            tokenizer.encode(text, add_special_tokens=False).ids
            if self._file.suffix == ".json"
            else tokenizer.encode(text)
        )
        if len(ids) > _LLAMA_LONGEST:
            raise UserError(f"the instruction {instruction[:40]!r}... makes a prompt of over {_LLAMA_LONGEST} tokens.")
        return [LLAMA_START, *ids, _LLAMA_SPACE]
