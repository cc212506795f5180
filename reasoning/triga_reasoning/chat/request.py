"""Checking the body of a chat request. An option that would be ignored is refused."""

from dataclasses import dataclass
from typing import Any

from triga import UserError

_REAL_RANGES = {"temperature": (0, 100), "top_p": (1e-9, 1), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
_WHOLE_RANGES = {
    "top_k": (-1, 2**31),
    "max_tokens": (1, 2**31),
    "max_completion_tokens": (1, 2**31),
    "seed": (-(2**63), 2**63),
    "n": (1, 16),
    "top_logprobs": (0, 20),
}
_FLAGS = ("stream", "logprobs", "enable_thinking")
_OTHERS = ("model", "messages", "user", "stop", "stream_options", "chat_template_kwargs")
OPTIONS = (*_REAL_RANGES, *_WHOLE_RANGES, *_FLAGS, *_OTHERS)
_MOST_STOPS, _LONGEST_STOP = 16, 256


@dataclass(frozen=True)
class ChatRequest:
    """The checked body of a request to the chat API."""

    messages: list[dict[str, Any]]
    """Each one's content is a text."""
    stop: list[str]
    include_usage: bool
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    n: int = 1
    stream: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    enable_thinking: bool | None = None


def checked(body: Any) -> ChatRequest:
    if not isinstance(body, dict):
        raise UserError("the body must be a JSON object.")
    options = {key: value for key, value in body.items() if value is not None}
    if unknown := [key for key, value in options.items() if value and key not in OPTIONS]:
        raise UserError(f"{unknown[0]!s:.60} is not supported without vLLM or SGLang.")
    options |= _inner(options, "chat_template_kwargs", "enable_thinking")
    fields = {key: _number(key, options[key]) for key in (*_REAL_RANGES, *_WHOLE_RANGES) if key in options}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    for key in (key for key in _FLAGS if key in options):
        if not isinstance(options[key], bool):
            raise UserError(f"{key} must be true or false.")
        fields[key] = options[key]
    include_usage = bool(_inner(options, "stream_options", "include_usage").get("include_usage"))
    return ChatRequest(_messages(options.get("messages")), _stops(options.get("stop", [])), include_usage, **fields)


def _inner(options: dict[str, Any], key: str, only: str) -> dict[str, Any]:
    inner = options.get(key, {})
    if not isinstance(inner, dict) or inner.keys() - {only}:
        raise UserError(f"{key} takes only {only} without vLLM or SGLang.")
    return {name: value for name, value in inner.items() if value is not None}


def _number(key: str, value: Any) -> Any:
    low, high = (_REAL_RANGES | _WHOLE_RANGES)[key]
    if not (isinstance(value, int | float) and low <= value <= high):
        raise UserError(f"{key} must be a number from {low} to {high}.")
    return int(value) if key in _WHOLE_RANGES else float(value)


def _stops(given: Any) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    fit = isinstance(stops, list) and all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)
    if not fit or len(stops) > _MOST_STOPS:
        raise UserError(f"stop must be a text, or a list of up to {_MOST_STOPS}, of 1 to {_LONGEST_STOP} characters.")
    return stops


def _messages(given: Any) -> list[dict[str, Any]]:
    if not (given and isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        raise UserError("messages must be a list in which each has a role, and text as its content.")
    return [
        message | {"role": _text(message.get("role")), "content": _text(message.get("content"))} for message in given
    ]


def _text(content: Any) -> str:
    """Return a text, or several `text` parts as lines."""
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = [part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("messages must be a list in which each has a role, and text as its content.")
    return "\n".join(map(str, texts))
