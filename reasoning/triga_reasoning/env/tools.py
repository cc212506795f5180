"""Functions that the model may call between its turns, in the `<tool_call>` format of Qwen and Hermes."""

import asyncio
import inspect
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers.utils import get_json_schema

from triga import UserError
from triga.config import user_functions
from triga_reasoning.env.protocol import Reply, Response

_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_MOST_CALLS, _MOST_CHARACTERS = 8, 2000


class Tools:
    """The functions that a model may call between its turns."""

    def __init__(self, settings: Sequence[str]) -> None:
        self._functions, self.schemas = {}, list[dict[str, Any]]()
        self._threads = ThreadPoolExecutor(thread_name_prefix="tool")  # At exit, asyncio would wait for a hung tool.
        for setting in settings:
            function = user_functions.load("tools", setting)
            try:
                self.schemas.append(get_json_schema(function))
            except Exception as error:  # transformers raises two classes of its own, with no common base
                raise UserError(f"tools: {setting} needs type hints, and a docstring with `Args:`. {error}") from None
            self._functions[function.__name__] = function

    async def step(self, reply: Reply) -> Response:
        """Respond as a `TextEnv` does. The episode is done at the first reply that calls no tool, or may call none."""
        results = [] if reply.cut_off or reply.is_last else await self.answer(reply)
        return Response([{"role": "tool", "content": result} for result in results], 0.0, done=not results)

    async def answer(self, completion: str) -> list[str]:
        """Return a reply to each call outside <think>. What goes wrong is the model's to read."""
        spoken = completion.rpartition("</think>")[2].partition("<think>")[0]
        return await asyncio.gather(*map(self._call, _CALL.findall(spoken)[:_MOST_CALLS]))

    async def _call(self, text: str) -> str:
        try:
            call = json.loads(text)
            if call["name"] not in self._functions:
                return f"error: there is no such tool. There are: {', '.join(self._functions)}."
            result = await asyncio.wrap_future(
                self._threads.submit(self._functions[call["name"]], **call.get("arguments", {}))
            )
            reply = str(await result if inspect.isawaitable(result) else result)
        except (Exception, SystemExit) as error:
            reply = f"error: {type(error).__name__}: {error}"
        return reply if len(reply) <= _MOST_CHARACTERS else f"{reply[:_MOST_CHARACTERS]} [cut]"
