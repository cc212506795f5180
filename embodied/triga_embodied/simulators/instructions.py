"""Reading the file that `env.instructions` names, in RLinf's or LeRobot's form."""

import json
from pathlib import Path
from typing import Any

from triga_envs import UserError
from triga_envs.errors import first_line
from triga_envs.host.instructions import Instructions

_FORMS = (
    "It must be JSON that maps each task to its text, by itself or under TASK_DESCRIPTIONS; or JSON lines or parquet "
    "whose rows have a `task`, and a `task_name` or a `task_index`."
)


def read_instructions(file: str) -> Instructions:
    path = Path(file).expanduser()
    try:
        contents = _parse(path)
    except (OSError, ValueError) as error:
        raise UserError(f"env.instructions={file} cannot be read: {first_line(error)}. {_FORMS}") from None
    named: Any = {}
    numbered = []
    if isinstance(contents, dict):
        named = contents.get("TASK_DESCRIPTIONS", contents)
    elif _all_have(contents, "task", "task_name"):
        named = {str(row["task_name"]): row["task"] for row in contents}
    elif _all_have(contents, "task", "task_index"):
        numbered = [row["task"] for row in sorted(contents, key=lambda row: row["task_index"])]
    texts = list(named.values()) + numbered if isinstance(named, dict) else []
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UserError(f"env.instructions={file} does not give a text for each task. {_FORMS}")
    return Instructions(file, named, numbered)


def _parse(path: Path) -> Any:
    if path.suffix == ".parquet":
        from pyarrow import parquet

        rows = parquet.read_table(path).to_pylist()
        return [{"task": row.get("__index_level_0__")} | row for row in rows]  # LeRobot's text is pandas's index.
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text)


def _all_have(rows: Any, *keys: str) -> bool:
    return isinstance(rows, list) and all(isinstance(row, dict) and row.keys() >= set(keys) for row in rows)
