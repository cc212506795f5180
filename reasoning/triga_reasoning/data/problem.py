"""A problem, whatever it was read from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Message = Mapping[str, Any]
"""A `role` and a `content`, as a chat template takes them."""

IMAGE = "<image>"
"""The marker for an image's place in a text."""


@dataclass(frozen=True)
class Problem:
    """One row of a data set, as a prompt with its answer."""

    name: str
    """Where the problem came from, as file:line."""
    prompt: str | list[dict[str, Any]]
    """A plain question, with `<image>` for each image, or chat messages.

    With images, a message's content may be a list of `text` and `image` parts.
    """
    gold: str
    """What the grader compares with. Empty if only a reward function can judge this problem."""
    ground_truth: Any
    """What a reward function gets: the column of that name as it is, or else `gold`."""
    solution: str | None = None
    """A worked solution that ends in the gold answer, to imitate."""
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)
    images: tuple[bytes, ...] = ()
    """The contents of image files, in the order of the prompt's `image` parts."""
    source: str = ""
    """A short name for the file or data set that it came from, if its split has several."""
    system: str | None = None
    """The system prompt that goes before a plain question."""
    reply: dict[str, Any] | None = None
    """The assistant's message that the row holds for this prompt, to imitate as it is written."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """What the row gives the chat template beside its messages, such as its `tools`."""

    @property
    def asked(self) -> list[str]:
        """The texts of its prompt, less any system's."""
        return [as_text(message["content"]) for message in self.messages("") if message["role"] != "system"]

    @property
    def identity(self) -> tuple[str, tuple[bytes, ...]]:
        """What two rows share if they ask the same, whatever their letter case, spacing or system prompt."""
        return " ".join(" ".join(self.asked).casefold().split()), self.images

    def messages(self, instruction: str) -> list[dict[str, Any]]:
        """Return the prompt as chat messages. Only a plain question gets the instruction."""
        if not isinstance(self.prompt, str):
            return self.prompt
        question = f"{self.prompt}\n\n{instruction}" if instruction else self.prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": as_content(question) if self.images else question}]

    def each_reply(self) -> list["Problem"]:
        """Return a problem for each of the assistant's turns in a conversation, the last being this one."""
        messages, earlier = [] if isinstance(self.prompt, str) else self.prompt, []
        for at, message in enumerate(messages[:-1]):
            if at and message["role"] == "assistant":
                images = self.images[: sum(as_text(each["content"]).count(IMAGE) for each in messages[:at])]
                turn = replace(self, prompt=messages[:at], reply=message, gold="", solution=None, images=images)
                earlier.append(replace(turn, name=f"{self.name}, message {at + 1}"))
        return [*earlier, self]


def as_content(text: str) -> str | list[dict[str, str]]:
    """Return a message's content: parts if the text has places for images, or else the text."""
    if IMAGE not in text:
        return text
    pieces = filter(None, re.split(f"({IMAGE})", text))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def as_text(content: str | list[dict[str, str]]) -> str:
    """Turn a message's content back into one text, with a marker for each image."""
    return content if isinstance(content, str) else "".join(part.get("text", IMAGE) for part in content)
