"""Reading the tool calls in a reply, in whichever format the model's own chat template writes them."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from triga import UserError
from triga_reasoning.data.problem import Message
from triga_reasoning.model.tokens import Vocabulary
from triga_reasoning.model.tool_formats import FORMATS, WITHOUT_CALLS, Template

Schema = dict[str, Any]
Render = Callable[..., str]
"""A chat template's text for some messages and `tools`. With `is_whole`, it has no opening for a further reply."""


class ToolCall(NamedTuple):
    """One call that a model has written."""

    name: str
    arguments: dict[str, Any] | None
    """They are None if the call cannot be read."""

    def as_written(self, number: int) -> dict[str, Any]:
        """Return its entry in a message's `tool_calls`. Some templates insist on an id of nine characters."""
        function = {"name": self.name, "arguments": self.arguments or {}}
        return {"id": f"call{number:05}", "type": "function", "function": function}


class Parsed(NamedTuple):
    """A reply, taken apart."""

    content: str
    reasoning: str
    calls: list[ToolCall]


_PROBE = ToolCall("find_page", {"title": "7", "number": 3})
_PROBE_PARAMETERS = {
    "title": {"type": "string", "description": "The book."},
    "number": {"type": "integer", "description": "The page."},
}
_PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "Finds a page.",
        "parameters": {"type": "object", "properties": _PROBE_PARAMETERS, "required": [*_PROBE_PARAMETERS]},
    },
}


class ToolFormat:
    """The way in which one model writes its thoughts and its calls."""

    def __init__(self, template: Template = WITHOUT_CALLS, *, arguments_as_text: bool = False) -> None:
        self._template, self._arguments_as_text = load_response_template(template), arguments_as_text

    @classmethod
    def of(cls, vocabulary: Vocabulary, template_text: Any, render: Render) -> "ToolFormat":
        """Have the chat template write a call, and return the format that reads it back as it was."""
        if "tools" not in str(template_text):
            raise UserError("the model cannot use tools: its chat template never reads `tools`.")
        question = {"role": "user", "content": "?"}
        call = {"role": "assistant", "content": "", "tool_calls": [_PROBE.as_written(0)]}
        own = getattr(vocabulary.tokenizer, "response_template", None)
        written = ""
        for as_text in (False, True):
            with suppress(TemplateError, TypeError):
                prompt = render([question], tools=[_PROBE_SCHEMA])
                whole = render(
                    cls(arguments_as_text=as_text).for_template([question, call]), is_whole=True, tools=[_PROBE_SCHEMA]
                )
                shared = re.sub("<[^<>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071  not paths
                written = vocabulary.stop_pattern.split(whole.removeprefix(shared))[0]
                for template in (*FORMATS.values(), *filter(None, [own])):
                    found = cls(template, arguments_as_text=as_text)
                    if found.parse(written, [_PROBE_SCHEMA]).calls == [_PROBE]:
                        return found
        shown = f"writes a call as {written.strip()[:200]!r}" if _PROBE.name in written else "writes no `tool_calls`"
        raise UserError(f"the model cannot use tools: its chat template {shown}. Known are: {', '.join(FORMATS)}.")

    def parse(self, text: str, schemas: Sequence[Schema] = ()) -> Parsed:
        """Take apart a reply that has its special tokens, but no stop token. Arguments get their schemas' types."""
        try:
            fields = parse_response(text, self._template, prefix="", tools=[*schemas])
        except (ValueError, KeyError, RecursionError):
            return Parsed("", "", [ToolCall("", None)])
        reasoning = fields.get("thinking") or fields.get("reasoning_content", "")
        calls = [_call(entry.get("function")) for entry in fields.get("tool_calls", ())]
        content = fields.get("content", "")
        return Parsed(content if content == text else content.strip(), reasoning.strip(), calls)

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        """Return messages whose calls have dictionaries for arguments, in the form that the chat template takes."""

        def as_text(call: Message) -> Message:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            return {**call, "function": {**call["function"], "arguments": arguments}}

        if not self._arguments_as_text:
            return [*messages]
        return [
            {**each, "tool_calls": [*map(as_text, each["tool_calls"])]} if "tool_calls" in each else each
            for each in messages
        ]


def _call(function: Any) -> ToolCall:
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
        return ToolCall("", None)
    has_misplaced_arguments = "arguments" not in function and function.keys() - {"name", "id", "type"}
    arguments = None if has_misplaced_arguments else function.get("arguments", {})
    return ToolCall(name, arguments if isinstance(arguments, dict) else None)
