"""A row's question or messages, and their images."""

import base64
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from triga_reasoning.data.columns import IMAGES, QUESTIONS, VAGUE_QUESTIONS, BadRow, ReadOptions, Row, ambiguous
from triga_reasoning.data.problem import IMAGE, as_content


class Prompt(NamedTuple):
    value: str | list[dict[str, Any]]
    """The question or the messages, in the form of `Problem.prompt`."""
    images: tuple[bytes, ...]
    text: str
    """All the text of the prompt's messages, joined."""
    reply: str | None
    """A last message by the assistant, which the model must not be shown."""


def read(row: Row, options: ReadOptions, folder: Path) -> Prompt:
    """Read a row's prompt and its images. Images that are given by a relative path are looked for in `folder`."""
    if options.question_key:
        columns = row.chosen("question_key", options.question_key)
    else:
        columns = row.find(*QUESTIONS) or row.find(*VAGUE_QUESTIONS)
    value = _question(row, columns)
    plain = isinstance(value, str)
    inline: list[Any] = []
    given = [{"role": "user", "content": unicodedata.normalize("NFC", value)}] if plain else value
    messages = [_message(message, inline) for message in (given[:-1] if _replied(given) else given)]
    replies = (_message(chat[-1], [])["content"] for chat in columns.values() if _is_chat(chat) and _replied(chat))
    reply = next(replies, None)
    if not messages or _replied(messages):
        raise BadRow("has no message for the assistant to answer.")

    listed: Any = next(filter(None, image_columns(row, options).values()), [])
    entries = inline or (listed if isinstance(listed, list) else [listed])
    images = tuple(_image(entry, folder) for entry in entries)
    text = "\n".join(message["content"] for message in messages)
    if (places := text.count(IMAGE)) and places != len(images):
        hint = "" if images else " Name their column with data.image_key."
        raise BadRow(f"has {places} {IMAGE} in its question, but {len(images)} images.{hint}")
    if images and not places:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = IMAGE * len(images) + first["content"]
    if plain:
        return Prompt(messages[0]["content"], images, text, reply)
    return Prompt([message | {"content": as_content(message["content"])} for message in messages], images, text, reply)


def image_columns(row: Row, options: ReadOptions) -> dict[str, Any]:
    return row.chosen("image_key", options.image_key) if options.image_key else row.find(*IMAGES)


def _question(row: Row, columns: dict[str, Any]) -> Any:
    """Choose the column that holds the question.

    Messages that wait for a reply were made for training, so they win over the text that they were made from.
    """
    texts = {name: value for name, value in columns.items() if isinstance(value, str) and value.strip()}
    chats = {name: value for name, value in columns.items() if _is_chat(value)}
    rivals = {name: chat for name, chat in chats.items() if not _replied(chat)} or texts or chats
    if not rivals:
        raise row.lacks("question", columns)
    first, *others = (value.split() if isinstance(value, str) else value for value in rivals.values())
    if any(other != first for other in others):
        raise ambiguous("question", rivals)
    return next(iter(rivals.values()))


def _is_chat(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _replied(messages: list[dict[str, Any]]) -> bool:
    return messages[-1].get("role") == "assistant"


def _message(given: dict[str, Any], inline: list[Any]) -> dict[str, Any]:
    """Return a message whose content is text, without the nulls that parquet pads it with.

    Its images go to `inline`.
    """
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content")
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise BadRow(f"has a message without a role and a content. Its keys are: {', '.join(message)}.")
    if isinstance(content, list):
        message["content"] = "".join(_part(part, inline) for part in content)
    return message


def _part(part: Any, inline: list[Any]) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "image_url"}:
            inline.extend([held] if (held := _inside(part)) else [])
            return IMAGE
    raise BadRow(f"has a message with a part that is neither text nor an image: {part!r:.60}")


def _inside(image: dict[str, Any]) -> Any:
    return next(filter(None, map(image.get, ("bytes", "image", "image_url", "url", "path"))), None)


def _image(entry: Any, folder: Path) -> bytes:
    match entry:
        case bytes():
            return entry
        case dict():
            return _image(_inside(entry), folder)
        case str() if entry.startswith(("http://", "https://")):
            raise BadRow(f"has the image {entry}, and Triga downloads none. Save it, and give its path.")
        case str() if entry.startswith("data:"):
            try:
                return base64.b64decode("".join(entry.partition(",")[2].split()), validate=True)
            except ValueError:
                raise BadRow("has an image that is not valid base64.") from None
        case str():
            path = folder / Path(entry.removeprefix("file://")).expanduser()
            try:
                return path.read_bytes()
            except (OSError, ValueError):
                raise BadRow(f"has the image {path!s:.200}, which cannot be read.") from None
    raise BadRow(f"has an image that is neither bytes, a path nor a data: URL, but {entry!r:.60}.")
