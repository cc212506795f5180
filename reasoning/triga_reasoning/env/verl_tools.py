"""The tools of a verl `tool_config_path`, which are classes of verl's own kind."""

import copy
import importlib
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from triga import UserError
from triga.config import references, user_functions
from triga_reasoning.env.tool_use import ToolUse
from triga_reasoning.model.tool_calls import Schema


def load(path: str) -> list[tuple[Callable[..., Any], Schema]]:
    """Return each tool as a function of the model's arguments and the episode, with its schema."""
    try:
        written = OmegaConf.load(Path(path).expanduser())
        references.note_secrets({"tools": OmegaConf.to_container(written)})
        contents: Any = OmegaConf.to_container(written, resolve=True)
        if any(entry["config"]["type"] != "native" for entry in contents["tools"]):
            raise UserError(f"tools: {path} has a tool that is not `native`. Call an MCP server from env=agent.")
        schema_type = importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema
        tools = []
        for entry in contents["tools"]:
            schema = entry.get("tool_schema") and schema_type.model_validate(entry["tool_schema"])
            tools.append(pkgutil.resolve_name(entry["class_name"])(config=entry["config"], tool_schema=schema))
    except UserError:
        raise
    except ModuleNotFoundError as error:
        raise UserError(f"tools: {path} {user_functions.lacking(error)}") from None
    except Exception as error:
        raise UserError(f"tools: {path} cannot be read as verl's tools: {type(error).__name__}: {error}") from None
    return [(partial(_run, tool), tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)) for tool in tools]


async def _run(tool: Any, arguments: dict[str, Any], use: ToolUse) -> str:
    """As in verl, each call has an instance of its own, and the reward that it gives is not trained on."""
    own = copy.deepcopy((use.row.get("tools_kwargs") or {}).get(tool.name) or {})
    instance, _ = await tool.create(create_kwargs=own.get("create_kwargs") or {})
    try:
        response, *_ = await tool.execute(instance, arguments)
    finally:
        await tool.release(instance)
    if response.image or response.video:
        raise TypeError("its reply has an image or a video, and a tool may reply only with text.")
    return response.text or ""
