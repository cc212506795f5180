"""The text that fine-tuning teaches for a reply: what the chat template writes for it, after its own prompt."""

import re
from typing import Any

from triga import UserError
from triga_reasoning.data.problem import as_text

_OPENING = re.compile(r"<think>\s*(?P<closed></think>\s*)?$")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


def after_prompt(name: str, reply: dict[str, Any], prompt: str, conversation: str) -> str:
    """Return what follows `prompt` in `conversation`, which is the template's text for the prompt and the reply.

    Where a template's prompt opens the thoughts, they are opened once and always closed. Where it drops a reply's
    thoughts, as R1's does, they are put back.

    prompt      the reply's content        taught
    a:<think>   <think>count</think>7      count</think>7
    a:<think>   7                          </think>7
    """
    opening = _OPENING.search(prompt)
    before_thoughts = prompt[: opening.start()] if opening else prompt
    if conversation.startswith(before_thoughts):
        text = conversation.removeprefix(before_thoughts)
    elif reply.get("tool_calls"):
        raise UserError(f"{name} calls a tool, and the chat template does not write that after its prompt.")
    else:
        text = as_text(reply["content"])

    thoughts = _thoughts(reply)
    words = re.sub("</?think>", "", thoughts).strip()
    has_thoughts, answer = bool(words), as_text(reply["content"]).rpartition("</think>")[2]
    if has_thoughts and text.count(words) <= answer.count(words):
        text = thoughts + re.sub(r"^\s*<think>\s*</think>", "", text)
    if not opening:
        return text
    if text.startswith(opening[0]):
        return text.removeprefix(opening[0])
    if opening["closed"] and has_thoughts:
        raise UserError(f"{name} has thoughts, but the chat template's prompt closes them. Set policy.thinking=true.")
    if opening["closed"]:
        return re.sub(r"^\s*<think>\s*</think>\s*", "", text)
    if "</think>" in text:
        return re.sub(r"^\s*<think>\s*", "", text)
    return f"\n</think>\n\n{text}" if prompt.endswith("\n") else f"</think>{text}"


def _thoughts(reply: dict[str, Any]) -> str:
    """Return a reply's thoughts with their tags, from its content or from a key of their own."""
    inside, end, _ = as_text(reply["content"]).rpartition("</think>")
    apart = next((text for key in _THOUGHT_KEYS if isinstance(text := reply.get(key), str) and text.strip()), None)
    return inside + end or (f"<think>\n{apart.strip()}\n</think>\n\n" if apart else "")
