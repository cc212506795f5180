"""How each family of models writes a tool call, as a response template for transformers' parser."""

from typing import Any

Template = dict[str, Any]

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}
"""A call that is not JSON stays text, so that the calls beside it still run."""
_TEXT = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_THOUGHTS = {"open": "<think>", "close": "</think>", **_TEXT}
_HARMONY_END = r"<\|end\|>(?:<\|start\|>assistant)?"
_QWEN_ARGUMENTS = r"(?:\s*<parameter=[^>\n]+>(?:(?!</?parameter[=>]).)*+</parameter>)*+\s*</function>"
_GLM_ARGUMENTS = r"(?:\s*<arg_key>[^<]*</arg_key>\s*<arg_value>(?:(?!</arg_value>|<arg_key>).)*+</arg_value>)*+"


def _template(calls: Template | None, thoughts: Template = _THOUGHTS, content: Template = _TEXT) -> Template:
    fields = {"thinking": thoughts, "content": content} | ({"tool_calls": calls | {"repeats": True}} if calls else {})
    return {"start_anchor_pattern": "^", "fields": fields}


def _opening(name: str, arguments: str) -> str:
    """Return the pattern that opens a call, and captures its `name` only if well-formed `arguments` follow.

    transformers' parser skips a tag that it cannot match, so the tool would run without that argument. Here the name is
    then empty, which makes the call unreadable. `(?|` lets both branches capture under one name.
    """
    return rf"<tool_call>(?|\s*{name}(?={arguments}\s*(?:</tool_call>|\Z))|(?P<name>))"


def _tags(pattern: str) -> Template:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "transform": _NAMED}


WITHOUT_CALLS = _template(None)
FORMATS = {
    "Hermes and Qwen3": _template({"open": "<tool_call>", "close": "</tool_call>", **_JSON, "transform": _WHOLE}),
    "Qwen3.5": _template(
        {
            "open_pattern": _opening(r"<function=(?P<name>[^<>\n]*)>", _QWEN_ARGUMENTS),
            "close": "</tool_call>",
            **_tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>"),
        }
    ),
    "GLM": _template(
        {
            "open_pattern": _opening(r"(?P<name>[\w.:/-]+)", _GLM_ARGUMENTS),
            "close": "</tool_call>",
            **_tags(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"),
        }
    ),
    "Llama 3": _template(
        {
            "open_pattern": r'^\s*(?:<\|python_tag\|>)?\s*(?=\{.*"parameters"\s*:)',
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "{content.name}", "arguments": "{content.parameters}"},
            },
        }
    ),
    "DeepSeek V3": _template(
        {
            "open_pattern": "(?:<\uff5ctool▁calls▁begin\uff5c>)?<\uff5ctool▁call▁begin\uff5c>"
            "(?:function<\uff5ctool▁sep\uff5c>)?(?P<name>[^\\s<]*)(?:<\uff5ctool▁sep\uff5c>|\\s*```json)?",
            "close_pattern": "(?:```\\s*)?<\uff5ctool▁call▁end\uff5c>(?:<\uff5ctool▁calls▁end\uff5c>)?",
            **_JSON,
            "transform": _NAMED,
        }
    ),
    "gpt-oss": _template(
        {
            "open_pattern": r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+).*?<\|message\|>",
            "close_pattern": _HARMONY_END,
            **_JSON,
            "transform": _NAMED,
        },
        thoughts={"open": "<|channel|>analysis<|message|>", "close_pattern": _HARMONY_END, **_TEXT},
        content={
            "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
            "close_pattern": _HARMONY_END,
            **_TEXT,
        },
    ),
}
