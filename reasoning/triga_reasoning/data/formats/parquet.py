"""Writing problems in verl's schema."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from triga_reasoning.data.problem import Problem, as_text


def write(problems: list[Problem], instruction: str, file: Path) -> None:
    """Read back, they differ only in their names, and in that each prompt is its `messages(instruction)`."""
    rows = [_row(problem, instruction) for problem in problems]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    if not any(columns["images"]):  # verl takes the column to mean that every row has some
        del columns["images"]
    if not any(columns["tools"]):
        del columns["tools"]
    pq.write_table(pa.table({name: _array(values) for name, values in columns.items()}), file)


def _row(problem: Problem, instruction: str) -> dict[str, Any]:
    return {
        "data_source": problem.data_source,
        "prompt": [message | {"content": as_text(message["content"])} for message in problem.messages(instruction)],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": problem.ground_truth},
        "extra_info": problem.extra_info,
        "images": [{"bytes": image} for image in problem.images],
        "tools": json.dumps(tools) if (tools := problem.template_options.get("tools")) else None,
        "answer": problem.gold,
        "solution": problem.solution,
    }


def _array(values: list[Any]) -> Any:
    """Make a column. It has parquet's JSON type if no other keeps the values, as when rows differ in their keys."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        if array.to_pylist() == values and "struct<>" not in str(array.type):  # parquet has no empty struct
            return array
    return pa.array([json.dumps(value, default=str) for value in values], pa.json_())
