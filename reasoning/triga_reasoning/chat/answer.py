"""The body of an answer to a chat request, whole or in chunks."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from triga_reasoning.model.tokens import Vocabulary
from triga_reasoning.model.tool_calls import Parsed

Json = dict[str, Any]


class Envelope:
    """What every chunk of one answer, and the whole of it, begins with."""

    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, choices: Sequence[Json], usage: Json) -> Json:
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}

    def chunk(self, choices: Sequence[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def usage(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def parsed_choice(index: int, parsed: Parsed, text: str, finish_reason: str | None, vocabulary: Vocabulary) -> Json:
    """Return a reply with its thoughts and calls apart. Calls that are cut off or unreadable stay as `text`."""
    content, calls = parsed.content, parsed.calls
    if calls and (finish_reason == "length" or any(call.arguments is None for call in calls)):
        content, calls = text.rpartition("</think>")[2], []
    message: Json = {"role": "assistant", "content": vocabulary.without_special_tokens(content)}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    if calls:
        functions = [
            {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)} for name, arguments in calls
        ]
        message["tool_calls"] = [
            {"id": uuid.uuid4().hex[:9], "type": "function", "function": each} for each in functions
        ]
        message["content"], finish_reason = message["content"] or None, "tool_calls"
    return {"index": index, "message": message, "finish_reason": finish_reason, "logprobs": None}


def as_delta(choice: Json) -> Json:
    """Return a whole choice as its one entry in a stream."""
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    return {key: value for key, value in choice.items() if key != "message"} | {"delta": delta}
