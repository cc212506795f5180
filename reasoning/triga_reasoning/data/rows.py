"""From a file's rows to problems."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from triga import UserError
from triga_reasoning.data import answers, prompts
from triga_reasoning.data.cells import structure
from triga_reasoning.data.columns import ANSWERS, STRUCTURED, VERL_ANSWER, BadRow, ReadOptions, Row, among
from triga_reasoning.data.formats import files
from triga_reasoning.data.problem import Problem, as_text
from triga_reasoning.grader import final_answer

log = logging.getLogger("triga.data")

MAX_ROW_BYTES = 32 * 2**20
"""The most bytes of text and images that a file may hold for one row."""
_FEWEST_WORDS = 6
_WORD = re.compile(r"[^\W\d_]{2,}")
_EXPLANATIONS = re.compile(
    "solution|answer|rationale|reason|explanation|response|generation|think|proof|hint|cot|source|license"
    "|note|comment|remark|title|topic|tag|author|url|path|file",
    re.IGNORECASE,
)
"""Columns with these in their names are not for the model to read."""


def problems(folder: Path, names: list[str], options: ReadOptions) -> list[Problem]:
    """Return the problems in these files of the folder. A bad row is an error that names it."""
    found: list[Problem] = []
    dropped = []
    for name in names:
        file = folder / name
        for place, columns in filled(file, options):
            if read := problem(file, name, place, columns, options, is_first=not found):
                found.append(read)
            else:
                dropped.append(f"{file}:{place}")
    if dropped:
        total = len(found) + len(dropped)
        log.warning(f"dropped {len(dropped)} of {total} rows, which have no single answer. The first is {dropped[0]}.")
    if not found:
        raise UserError(f"{folder / names[0]} has no rows.")
    return found


def problem(
    file: Path, name: str, place: str, columns: dict[str, Any], options: ReadOptions, *, is_first: bool
) -> Problem | None:
    """Return one row's problem, or None if it has no single answer. `name` is the file's, as problems carry it."""
    row = _decoded_row(columns, options)
    try:
        read = _problem(f"{name}:{place}", row, columns, options, file.parent)
    except answers.Undecided:
        return None
    except BadRow as fault:
        raise UserError(f"{file}:{place} {fault}") from None
    if is_first:
        _doubt_unused_text(f"{file}:{place}", row, read, options)
    return read


def raw_problem(name: str, columns: dict[str, Any], options: ReadOptions) -> Problem:
    """Return what tools and reward functions get of a row whose prompt the user's own environment writes."""
    row = _decoded_row(columns, options)
    try:
        chosen = row.chosen("answer_key", options.answer_key) if options.answer_key else {}
    except BadRow as fault:
        raise UserError(f"{name} {fault}") from None
    ground_truth = next(iter(chosen.values())) if chosen else row.get(VERL_ANSWER, "ground_truth", *ANSWERS)
    return Problem(name, [], "", ground_truth, data_source=_data_source(row), extra_info=_extra_info(row, columns))


def filled(file: Path, options: ReadOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows that are not empty, each with its line, and its position too if it shares that line."""
    previous = None
    for position, (line, columns) in enumerate(files.rows(file, options), 1):
        if not is_empty(columns):
            yield f"{line} (row {position})" if line == previous else str(line), columns
        previous = line


def is_empty(columns: dict[str, Any]) -> bool:
    return not any(value.strip() if isinstance(value, str) else value is not None for value in columns.values())


def _decoded_row(columns: dict[str, Any], options: ReadOptions) -> Row:
    return Row({column: _decoded(column, value, options) for column, value in columns.items()})


def _decoded(column: str, value: Any, options: ReadOptions) -> Any:
    """Return the JSON that a column holds as text. A question is taken for that only if it is a list of messages."""
    if options.is_question(column) or among(column, ("prompt", "messages", "completion")):
        held = structure(value)
        is_chat = held and isinstance(held, list) and all(isinstance(each, dict) and "role" in each for each in held)
        return held if is_chat else value
    return structure(value) if among(column, STRUCTURED) else value


def _problem(name: str, row: Row, stored: dict[str, Any], options: ReadOptions, folder: Path) -> Problem:
    """`stored` has the row's columns as the file holds them, which is how a reward function gets them."""
    if (size := _size(stored)) > MAX_ROW_BYTES:
        raise BadRow(f"holds {size / 2**20:.1f} MiB, and a row may hold {MAX_ROW_BYTES / 2**20:g} MiB.")
    prompt = prompts.read(row, options, folder)
    said = prompt.reply["content"] if prompt.reply else None
    calls_tool = options.imitated and prompt.reply and prompt.reply.get("tool_calls")
    answer = answers.read(
        row, replace(options, graded=False) if calls_tool else options, prompt.text, said, prompt.listed
    )
    written = answers.written_reply(row, options, said)
    reply = prompt.reply or ({"role": "assistant", "content": written} if written else None)
    images = prompts.image_columns(row, options)
    return Problem(
        name,
        prompt.value,
        *answer,
        _data_source(row),
        _extra_info(row, {key: value for key, value in stored.items() if key not in images}),
        prompt.images,
        system=prompt.system,
        reply=reply,
        template_options=prompts.template_options(row),
    )


def _data_source(row: Row) -> str:
    return str(row.get("data_source") or "")


def _extra_info(row: Row, otherwise: dict[str, Any]) -> dict[str, Any]:
    """Return the column of that name, if the row has it as verl's do."""
    extra_info = row.get("extra_info")
    return extra_info if isinstance(extra_info, dict) else otherwise


def _doubt_unused_text(place: str, row: Row, problem: Problem, options: ReadOptions) -> None:
    """Refuse a source whose first row says something that the model is not shown."""
    is_plain = isinstance(problem.prompt, str)
    shown = {word for message in problem.messages("") for word in _WORD.findall(as_text(message["content"]))}
    for name, value in row.columns.items() if is_plain and options.context_keys is None else ():
        words = _WORD.findall(value) if isinstance(value, str) and " " in value else []
        is_new_prose = len(words) > _FEWEST_WORDS and 2 * sum(word in shown for word in words) < len(words)
        has_a_use = options.is_question(name) or options.is_answer(name) or _EXPLANATIONS.search(name)
        if is_new_prose and not has_a_use:
            options.doubt(
                f"{place} has text under {name}, which the model is not shown. 'data.context_keys=[{name}]' puts it "
                "before the question, and 'data.context_keys=[]' leaves it out."
            )
    said = as_text(problem.reply["content"]) if problem.reply and not is_plain else ""
    if said and not options.imitated and not final_answer(said) and problem.gold not in said:
        options.doubt(
            f"{place} ends with a message by the assistant, which is not shown. If the model is to continue it, set "
            "data.prefill=true."
        )


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    try:
        return len(value.encode()) if isinstance(value, str) else len(value) if isinstance(value, bytes) else 8
    except UnicodeEncodeError as error:
        raise BadRow(f"has {value[error.start]!a}, which is half of a character.") from None
