"""A row's question or messages, and their images."""

import base64
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from triga_reasoning.data import choices
from triga_reasoning.data.cells import structure
from triga_reasoning.data.columns import (
    CONTEXTS,
    IMAGES,
    QUESTIONS,
    SYSTEM_PROMPTS,
    VAGUE_QUESTIONS,
    VERL_ANSWER,
    BadRow,
    ReadOptions,
    Row,
    ambiguous,
)
from triga_reasoning.data.problem import IMAGE, as_content

_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp)\W*$", re.IGNORECASE)
_LABEL = re.compile(r"[\w.-]+", re.ASCII)
"""One word is no system prompt: under `system`, Geometry3K has "linux"."""


class Prompt(NamedTuple):
    """A row's question or messages, with their images, before any chat template."""

    value: str | list[dict[str, Any]]
    """The question or the messages, in the form of `Problem.prompt`."""
    images: tuple[bytes, ...]
    text: str
    """All the text of the prompt's messages, joined."""
    reply: dict[str, Any] | None
    """A last message by the assistant, which the model must not be shown."""
    system: str | None
    listed: choices.Choices | None
    """The choices that have been added to the question."""


def read(row: Row, options: ReadOptions, folder: Path) -> Prompt:
    """Read a row's prompt and its images. Images that are given by a relative path are looked for in `folder`."""
    if options.question_key:
        columns = row.chosen("question_key", options.question_key)
    else:
        columns = row.find(*QUESTIONS) or row.find(*VAGUE_QUESTIONS)
    # In Alpaca's layout, `input` is what the `instruction` is about.
    follows = row.find("input") if row.get("instruction") and "input" not in (options.question_key or "") else {}
    follows = follows if row.find("instruction").keys() <= columns.keys() else {}
    value = _question(row, {name: held for name, held in columns.items() if name not in follows})
    plain = isinstance(value, str)
    if options.imitated and not plain and not any(map(options.is_answer, _column_names(row))):
        value = _up_to_last_reply(value)
        columns = {"messages": value}
    listed = choices.unlisted(row, value, are_needed=True) if plain and options.list_choices else None
    if plain:
        parts = [*_contexts(row, options, value), value, *_texts(follows), *([listed.listed()] if listed else [])]
        value = "\n\n".join(parts)
    system = next((text for text in _texts(row.find(*SYSTEM_PROMPTS)) if not _LABEL.fullmatch(text)), None)
    if system and not plain and value[0].get("role") != "system":
        value = [{"role": "system", "content": system}, *value]
    inline: list[Any] = []
    given = [{"role": "user", "content": unicodedata.normalize("NFC", value)}] if plain else value
    asked = given[:-1] if _replied(given) else given
    if not asked or _replied(asked):
        raise BadRow("has no message for the assistant to answer.")
    messages = [_message(message, inline) for message in (given if options.prefill else asked)]
    chats = [*([] if options.prefill else columns.values()), row.get("completion")]
    reply = next((_message(chat[-1], []) for chat in chats if _is_chat(chat) and _replied(chat)), None)

    column: Any = next(filter(None, image_columns(row, options).values()), [])
    entries = inline or (column if isinstance(column, list) else [column])
    images = tuple(_image(entry, folder) for entry in entries)
    text = "\n".join(message["content"] for message in messages)
    is_only_text = IMAGE in text and not images and not _may_have_images(row, options, given)
    if (places := 0 if is_only_text else text.count(IMAGE)) and places != len(images):
        hint = "" if images else " Name their column with data.image_key."
        raise BadRow(f"has {places} {IMAGE} in its question, but {len(images)} images.{hint}")
    if images and not places:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = IMAGE * len(images) + first["content"]
    if plain:
        return Prompt(messages[0]["content"], images, text, reply, system, listed)
    if images:
        messages = [message | {"content": as_content(message["content"])} for message in messages]
    return Prompt(messages, images, text, reply, None, None)


def _column_names(row: Row) -> list[str]:
    return [*row.columns, *row.find(VERL_ANSWER)]


def _up_to_last_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out what follows the assistant's last message, such as a user's thanks, since none of it is imitated."""
    replies = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    return messages[: replies[-1] + 1] if replies else messages


def _texts(columns: dict[str, Any]) -> list[str]:
    return [value.strip() for value in columns.values() if isinstance(value, str) and value.strip()]


def _contexts(row: Row, options: ReadOptions, question: str) -> list[str]:
    """Return the texts that go before a question, but for any that it already holds."""
    if options.context_keys is None:
        columns = row.find(*CONTEXTS)
    else:
        columns = {
            name: value for key in options.context_keys for name, value in row.chosen("context_keys", key).items()
        }
    return [text for text in _texts(columns) if text not in question]


def _may_have_images(row: Row, options: ReadOptions, messages: list[dict[str, Any]]) -> bool:
    """Return whether a row has any place for an image. Otherwise `<image>` in its text is only a word."""
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    holds_files = any(isinstance(value, bytes) or _IMAGE_FILE.search(str(value)[-16:]) for value in row.values())
    return bool(image_columns(row, options)) or holds_files or any(_part(part, []) == IMAGE for part in parts)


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
    if calls := structure(message.pop("tool_calls", None)):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    content = message.setdefault("content", "") if message.get("tool_calls") else message.get("content")
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise BadRow(f"has a message without a role and a content. Its keys are: {', '.join(message)}.")
    if isinstance(content, list):
        message["content"] = "".join(_part(part, inline) for part in content)
    return message


def _call(given: Any) -> dict[str, Any]:
    """Return a call of a tool with its arguments as a dictionary, as chat templates take them."""
    if not isinstance(given, dict):
        raise BadRow(f"has a call of a tool that is not a JSON object: {given!r:.60}")
    if isinstance(given.get("function"), dict):
        return given | {"function": _call(given["function"])}
    arguments = given.get("arguments")
    return given | {"arguments": {} if arguments in (None, "", "{}") else structure(arguments)}


def template_options(row: Row) -> dict[str, Any]:
    """Return what a row gives the chat template beside its messages: its tools, and whether the model thinks."""
    given = own if isinstance(own := row.get("chat_template_kwargs"), dict) else {}
    options = {key: given.get(key, row.columns.get(key)) for key in ("enable_thinking", "reasoning_effort")}
    tools = list(map(structure, listed)) if isinstance(listed := row.get("tools"), list) else []
    if tools and all(isinstance(tool, dict) for tool in tools):
        options["tools"] = list(map(_tool, tools))
    return {key: value for key, value in options.items() if value is not None}


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(given.get("function"), dict):
        return given | {"function": _tool(given["function"])}
    return given | {key: structure(given[key]) for key in ("parameters",) if key in given}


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
