"""The tools of a verl `tool_config_path`, which are classes of verl's own kind."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from triga import UserError
from triga.config import user_functions
from triga_reasoning.model.tool_calls import Schema


def load(path: str) -> list[tuple[Callable[..., Any], Schema]]:
    """Return each tool as a function of the model's arguments and the `row`, with its schema."""
    try:
        contents: Any = OmegaConf.to_container(OmegaConf.load(Path(path).expanduser()), resolve=True)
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
    return [(_as_function(tool), tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)) for tool in tools]


def _as_function(tool: Any) -> Callable[..., Any]:
    async def run(row: Mapping[str, Any], **arguments: Any) -> str:
        """As in verl, each call has an instance of its own, and the reward that it gives is not trained on."""
        own = (row.get("tools_kwargs") or {}).get(tool.name) or {}
        instance, _ = await tool.create(create_kwargs=own.get("create_kwargs") or {})
        try:
            response, *_ = await tool.execute(instance, arguments)
        finally:
            await tool.release(instance)
        return response.text or ""

    return run
