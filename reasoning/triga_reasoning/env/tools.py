"""Functions that the model may call between its turns."""

import asyncio
import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from triga import UserError
from triga.config import user_functions
from triga.config.references import redact
from triga_reasoning.config.text import TextRolloutConfig, is_verl_tool_config
from triga_reasoning.env import user_code, verl_tools
from triga_reasoning.env.tool_use import ToolUse
from triga_reasoning.model.tool_calls import Schema, ToolCall

_MOST_CALLS = 8
_GIVEN = ("state", "row")
"""The parameters that a tool gets from its episode, unless its docstring describes them to the model."""


class _Tool(NamedTuple):
    run: Callable[[dict[str, Any], ToolUse], Awaitable[Any]]
    """It takes the model's arguments, and the episode."""
    schema: Schema
    has_state: bool = False


class Tools:
    """The functions that a model may call between its turns. Whatever goes wrong in a call is the model's to read."""

    def __init__(self, settings: Sequence[str], limits: TextRolloutConfig) -> None:
        tools = [tool for setting in settings for tool in _load(setting)]
        self._tools = {tool.schema["function"]["name"]: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise UserError("tools: two of them have the same name.")
        self.schemas = [tool.schema for tool in tools]
        self._limits, self._places = limits, asyncio.Semaphore(limits.tool_concurrency)

    async def answer(self, calls: Sequence[ToolCall], use: ToolUse) -> list[str]:
        """Return a reply to each of a turn's calls. They run together, unless one may change the episode's state."""
        calls, refused = calls[:_MOST_CALLS], calls[_MOST_CALLS:]
        if any(self._tools[call.name].has_state for call in calls if call.name in self._tools):
            replies = [await self._answer(call, use) for call in calls]
        else:
            replies = await asyncio.gather(*(self._answer(call, use) for call in calls))
        use.counts.update({"tool/calls": len(refused), "tool/errors": len(refused)})
        return [*replies, *[f"error: a turn may make {_MOST_CALLS} calls."] * len(refused)]

    def measures(self, use: ToolUse) -> dict[str, float]:
        prefixes = ["tool", *(f"tool/{name}" for name in self._tools)] if self._tools else []
        return {key: float(use.counts[key]) for prefix in prefixes for key in (f"{prefix}/calls", f"{prefix}/errors")}

    async def _answer(self, call: ToolCall, use: ToolUse) -> str:
        reply, has_failed = await self._run(call, use)
        for prefix in ("tool", f"tool/{call.name}"):
            use.counts.update({f"{prefix}/calls": 1, f"{prefix}/errors": has_failed})
        reply, most = reply.encode(errors="replace").decode(), self._limits.tool_reply_chars
        reply = f"error: {reply}" if has_failed else reply
        return reply if len(reply) <= most else f"{reply[:most]} [cut]"

    async def _run(self, call: ToolCall, use: ToolUse) -> tuple[str, bool]:
        """Return the tool's result, or else what went wrong, and whether anything did."""
        if call.arguments is None:
            return "the call cannot be read.", True
        if not (tool := self._tools.get(call.name)):
            return f"there is no such tool. There are: {', '.join(self._tools)}.", True
        async with self._places:
            try:
                async with asyncio.timeout(seconds := self._limits.tool_timeout_s) as limit:
                    return str(await tool.run(copy.deepcopy(call.arguments), use)), False
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if user_code.is_our_cancellation(error):
                    raise
                if limit.expired():
                    return f"no reply after {seconds:g} s.", True
                return redact(f"{type(error).__name__}: {error}"), True


async def _call(function: Callable[..., Any], given: Sequence[str], arguments: dict[str, Any], use: ToolUse) -> Any:
    own = {name: use.state if name == "state" else copy.deepcopy(use.row) for name in given}
    return await user_code.call(function, **arguments | own)


def _load(setting: str) -> list[_Tool]:
    if is_verl_tool_config(setting):
        return [_Tool(run, schema) for run, schema in verl_tools.load(setting)]
    function = user_functions.load("tools", setting)
    try:
        signature, described = inspect.signature(function), inspect.getdoc(function) or ""
        given = [name for name in _GIVEN if name in signature.parameters]
        given = [name for name in given if not re.search(rf"(?m)^\s+{name}( \(.*\))?:", described)]
        # The model is told of a function that lacks those.
        shown: Any = wraps(function)(lambda: None)
        shown.__signature__ = signature.replace(
            parameters=[p for p in signature.parameters.values() if p.name not in given]
        )
        shown.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if name not in given}
        return [_Tool(partial(_call, function, given), get_json_schema(shown), "state" in given)]
    except Exception as error:  # transformers raises two classes of its own, with no common base
        raise UserError(f"tools: {setting} needs type hints, and a docstring with `Args:`. {error}") from None
