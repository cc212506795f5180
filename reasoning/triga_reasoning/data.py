"""Problems from a user's files, or generated."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from triga.schema import Count
from triga_envs.errors import UserError, suggest
from triga_reasoning.grader import final_answer
from triga_reasoning.textfile import json_rows

_SUFFIXES = (".jsonl", ".json", ".parquet")
_QUESTIONS = ("prompt", "messages", "question", "problem")
_ANSWERS = ("ground_truth", "answer", "gold", "solution")
_GENERATED = ("generated:min/train", "generated:min/test")


@dataclass(frozen=True)
class Problem:
    name: str
    """Where it came from, as file:line."""
    prompt: str | list[dict[str, Any]]
    """A plain question, or chat messages. With images, a content may be a list of `text` and `image` parts."""
    gold: str
    """What the grader compares with. Empty if only a reward function can judge this problem."""
    ground_truth: Any
    """What a reward function gets: the column of that name as it is, or else `gold`."""
    solution: str | None = None
    """A worked solution that ends in the gold answer, to imitate."""
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)
    images: tuple[bytes, ...] = ()
    """The contents of image files, in the order of the prompt's `image` parts."""


@dataclass
class DataConfig:
    train: str = MISSING
    """A JSON Lines, JSON or parquet file, a folder that holds `train.*`, or a `generated:` set."""
    eval: str | None = None
    """The same, with `test.*` in a folder. Unset, the `test.*` in the folder `train`, if there is one."""
    chat: bool = True
    """Apply the tokenizer's chat template. Otherwise the model continues the bare text."""
    instruction: str = "Reason step by step, and put your final answer in \\boxed{}."
    """Added to each plain question. Rows that hold messages are left as they are."""
    max_prompt_tokens: Count = 1024
    """Longer prompts are counted and dropped."""

    def paths(self) -> dict[str, str | None]:
        return {"data.train": self.train, "data.eval": self.eval}

    def faults(self) -> Iterator[str]:
        """What can be told without reading a row."""
        for key, source, split in (("data.train", self.train, "train"), ("data.eval", self.eval, "test")):
            try:
                source and locate(key, source, split)
            except UserError as error:
                yield str(error)

    def load(self, *, graded: bool) -> dict[str, list[Problem]]:
        """The problems under `data.train`, and any under `data.eval`. Only `graded` ones need an answer."""
        sources = {"data.train": locate("data.train", self.train, "train")}
        if held_out := self.eval or in_folder(self.train, "test"):
            sources["data.eval"] = locate("data.eval", held_out, "test")
        return {key: read(source, graded=graded) for key, source in sources.items()}


def locate(key: str, source: str, split: str) -> str:
    """The file or generated set that a setting names. A folder stands for its file called `split`."""
    if source.startswith("generated:"):
        if source not in _GENERATED:
            raise UserError(f"{key}={source} is not a generated set. {suggest(source, _GENERATED)}")
        return source
    path = Path(source).expanduser()
    if path.is_dir():
        if found := in_folder(source, split):
            return found
        raise UserError(f"{key}={source} holds no {' or '.join(split + suffix for suffix in _SUFFIXES)}. Name a file.")
    if not path.exists():
        beside = [str(path.with_name(other.name)) for other in path.parent.glob("*") if other.suffix in _SUFFIXES]
        raise UserError(f"{key}={source}: there is no such local file. {suggest(str(path), beside)}".strip())
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{key}={source} is not a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file.")
    return str(path)


def in_folder(source: str, split: str) -> str | None:
    files = (Path(source).expanduser() / f"{split}{suffix}" for suffix in _SUFFIXES)
    return next((str(file) for file in files if file.is_file()), None)


def read(source: str, *, graded: bool = True) -> list[Problem]:
    """Every row of a located source. A bad row is an error that names it. Only `graded` rows need an answer."""
    if source in _GENERATED:
        return _minimum(source)
    rows = _parquet_rows(source) if source.lower().endswith(".parquet") else json_rows(source)
    if problems := [_problem(source, number, row, graded) for number, row in rows]:
        return problems
    raise UserError(f"{source} has no rows.")


def answer_text(value: Any) -> str | None:
    """A gold answer as text, whether a file holds it as text or as a number."""
    if isinstance(value, str):
        return value.strip() or None
    is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
    return str(value) if is_number else None


def _minimum(source: str) -> list[Problem]:
    """The smaller of two two-digit numbers. 100 pairs are held out, each in both orders."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a + 1, 100)]
    random.Random(0).shuffle(pairs)
    chosen = pairs[:100] if source.endswith("test") else pairs[100:]
    return [
        Problem(f"min({a}, {b})", f"min({a}, {b}) = ", str(low), str(low), None, source, {"numbers": [a, b]})
        for low, high in chosen
        for a, b in ((low, high), (high, low))
    ]


def _parquet_rows(source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return enumerate(pq.read_table(source).to_pylist(), 1)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{source} cannot be read as parquet: {error}") from None


def _problem(source: str, number: int, original: dict[str, Any], graded: bool) -> Problem:
    row = {key.strip().lower(): value for key, value in original.items()}
    if isinstance(row.get("reward_model"), dict):  # verl's and ChatLearn's layout
        row["ground_truth"] = row["reward_model"].get("ground_truth")

    def lacking(what: str, keys: Iterable[str]) -> UserError:
        return UserError(
            f"{source}:{number} has no {what} under {', '.join(keys)}. Its keys are: {', '.join(original)}."
        )

    prompt = next((row[key] for key in _QUESTIONS if _is_prompt(row.get(key))), None)
    if prompt is None:
        raise lacking("question, as text or as messages with a role and text content,", _QUESTIONS)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        raise UserError(f"{source}:{number}: the messages end with the assistant's, which would give the answer away.")
    answers = {key: text for key in _ANSWERS if (text := answer_text(row.get(key))) is not None}
    if graded and not answers:
        raise lacking("answer", _ANSWERS)
    key, answer = next(iter(answers.items()), ("", ""))
    gold = final_answer(answer) or answer
    if graded and key == "solution" and gold == answer and len(answer.split()) > 8:
        raise UserError(f"{source}:{number} has only a solution, with no \\boxed{{}} or #### to mark its answer.")
    solution = next((text for text in answers.values() if final_answer(text) == gold), None)
    extra_info = row["extra_info"] if isinstance(row.get("extra_info"), dict) else original
    name, truth = f"{Path(source).name}:{number}", row.get("ground_truth", gold)
    return Problem(name, prompt, gold, truth, solution, row.get("data_source") or "", extra_info)


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in value
        )
    return isinstance(value, str) and bool(value.strip())
