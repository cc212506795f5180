"""Checking the body of a chat request. An option that would be ignored is refused."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from triga import UserError

if TYPE_CHECKING:
    from triga_reasoning.model.tool_calls import Parsed

_REAL_RANGES = {"temperature": (0, 100), "top_p": (1e-9, 1), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
_WHOLE_RANGES = {
    "top_k": (-1, 2**31),
    "max_tokens": (1, 2**31),
    "max_completion_tokens": (1, 2**31),
    "seed": (-(2**63), 2**63),
    "n": (1, 16),
    "top_logprobs": (0, 20),
}
_FLAGS = ("stream", "logprobs", "enable_thinking", "parallel_tool_calls")
_OTHERS = ("model", "messages", "user", "stop", "stream_options", "chat_template_kwargs")
_TOOLS = ("tools", "tool_choice")
OPTIONS = (*_REAL_RANGES, *_WHOLE_RANGES, *_FLAGS, *_OTHERS, *_TOOLS)
_ONLY_FOR_RECORDS = ("metadata", "store", "prompt_cache_key", "safety_identifier", "service_tier")
_MOST_STOPS, _LONGEST_STOP = 16, 256


@dataclass(frozen=True)
class ChatRequest:
    """The checked body of a request to the chat API."""

    messages: list[dict[str, Any]]
    """Each one's content is a text, and the arguments of its calls are dictionaries."""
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
    parallel_tool_calls: bool = True
    """Without it, a reply keeps only its first call."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    given: frozenset[str] = frozenset()
    """The options that the body has."""

    @property
    def template_options(self) -> dict[str, Any]:
        options = {"enable_thinking": self.enable_thinking, "tools": self.tools or None}
        return {name: value for name, value in options.items() if value is not None}

    def before_stop(self, text: str) -> str:
        """Return a reply up to its first stop string."""
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]

    def allowed(self, parsed: "Parsed") -> "Parsed":
        """Return a reply with no more calls than were asked for."""
        return parsed if self.parallel_tool_calls else parsed._replace(calls=parsed.calls[:1])


def checked(body: Any) -> ChatRequest:
    if not isinstance(body, dict):
        raise UserError("the body must be a JSON object.")
    options = {key: value for key, value in body.items() if value is not None}
    if options.get("response_format") == {"type": "text"}:
        del options["response_format"]
    if unknown := [key for key, value in options.items() if value and key not in (*OPTIONS, *_ONLY_FOR_RECORDS)]:
        raise UserError(f"{unknown[0]!s:.60} is not supported.")
    options |= _inner(options, "chat_template_kwargs", "enable_thinking")
    fields = {key: _number(key, options[key]) for key in (*_REAL_RANGES, *_WHOLE_RANGES) if key in options}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    for key in (key for key in _FLAGS if key in options):
        if not isinstance(options[key], bool):
            raise UserError(f"{key} must be true or false.")
        fields[key] = options[key]
    stream_options = _inner(options, "stream_options", "include_usage", ignored=("include_obfuscation",))
    include_usage = bool(stream_options.get("include_usage"))
    fields |= {"tools": _tools(options), "given": frozenset(options)}
    messages = template_messages(options.get("messages"))
    try:
        json.dumps([messages, fields["tools"]], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the messages hold {error.object[error.start]!a}, which is half of a character.") from None
    return ChatRequest(messages, _stops(options.get("stop", [])), include_usage, **fields)


def _inner(options: dict[str, Any], key: str, only: str, ignored: tuple[str, ...] = ()) -> dict[str, Any]:
    inner = options.get(key, {})
    if not isinstance(inner, dict) or inner.keys() - {only, *ignored}:
        raise UserError(f"{key} takes only {only}.")
    return {only: inner[only]} if inner.get(only) is not None else {}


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


def _tools(options: dict[str, Any]) -> list[dict[str, Any]]:
    tools, choice = options.get("tools", []), options.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise UserError("tool_choice must be auto or none, since nothing forces the model to call a tool.")
    functions = (
        [tool.get("function") if isinstance(tool, dict) else None for tool in tools]
        if isinstance(tools, list)
        else [None]
    )
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise UserError("tools must be a list in which each has a `function` with a `name`.")
    return tools if choice == "auto" else []


def template_messages(given: Any) -> list[dict[str, Any]]:
    """Return the API's messages as a chat template takes them."""
    if not (given and isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        raise UserError("messages must be a list in which each has a role, and text as its content.")
    return list(map(_message, given))


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    role = _text(message.get("role"))
    message |= {"role": role, "content": _text(message.get("content", "" if role == "assistant" else None))}
    message |= {"name": str(message["name"])} if "name" in message else {}
    try:
        calls = list(map(_call, given.get("tool_calls") or ()))
    except (TypeError, KeyError, ValueError, RecursionError):
        raise UserError("each of `tool_calls` needs a `function` with a `name`, and `arguments` in JSON.") from None
    return message | {"tool_calls": calls} if calls else message


def _call(given: dict[str, Any]) -> dict[str, Any]:
    name, arguments = given["function"]["name"], given["function"]["arguments"]
    arguments = dict(json.loads(arguments or "{}") if isinstance(arguments, str) else arguments)
    return {"id": given.get("id", ""), "type": "function", "function": {"name": str(name), "arguments": arguments}}


def _text(content: Any) -> str:
    """Return a text, or several `text` parts as lines."""
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = [part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("messages must be a list in which each has a role, and text as its content.")
    return "\n".join(map(str, texts))
