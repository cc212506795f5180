"""From an instruction to token ids, as a user's turn in the backbone's own chat template."""

from functools import cache
from pathlib import Path
from typing import Any

from triga import UserError, pretrained

_TEXT = "\0"
"""What stands for the instruction while the template is rendered."""
_IMAGE = "<|image_pad|>"
_LONGEST = 512


class QwenPrompts:
    """GR00T's prompt: the template's opening, with a place for each camera, and then the instruction and its end."""

    def __init__(self, folder: Path, cameras: int, strips_punctuation: bool) -> None:
        self._folder, self._strips_punctuation = folder, strips_punctuation
        tokenizer = _open(folder)
        content = [*[{"type": "image"}] * cameras, {"type": "text", "text": _TEXT}]
        turn = [{"role": "user", "content": content}]
        rendered = tokenizer.apply_chat_template(turn, tokenize=False) if tokenizer.chat_template else ""
        opening, found, ending = rendered.partition(_TEXT)
        if not found or opening.count(_IMAGE) != cameras:
            raise UserError(f"{folder} has no chat template of Qwen3-VL's. Set policy.tokenizer to GR00T's backbone.")
        self.opening = [tokenizer.encode(part, add_special_tokens=False) for part in opening.split(_IMAGE)]
        """The ids before the first camera's tokens, between each two cameras', and after the last one's."""
        self._ending = tokenizer.encode(ending, add_special_tokens=False)

    def __call__(self, instruction: str) -> list[int]:
        """Return the ids that follow the opening."""
        text = instruction or "Perform the task."
        if self._strips_punctuation:
            text = "".join(each for each in text.lower() if each.isalnum() or each.isspace() or each == "_")
        ids = _open(self._folder).encode(text, add_special_tokens=False, split_special_tokens=True)
        if len(ids) > _LONGEST:
            raise UserError(f"the instruction {instruction[:40]!r}... has over {_LONGEST} tokens.")
        return ids + self._ending


@cache
def _open(folder: Path) -> Any:
    """It is cached here, apart from the policy, which may be copied."""
    from transformers import AutoTokenizer

    return pretrained.load(AutoTokenizer, "policy.tokenizer", str(folder))
