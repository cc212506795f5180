"""Finding the few rows of a large table that stand for all the others, so that a bad row shows at the start.

A row gets a signature from all that could make it bad: which values it has, and what those say that are read for more
than their text, such as answers and roles. Rows with one signature get one verdict, so only the first of each is read.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from triga_reasoning.data.columns import CHOICES, IMAGES, STRUCTURED, ReadOptions, among, choice_columns
from triga_reasoning.data.problem import IMAGE

_MIX = np.uint64(0x9E3779B97F4A7C15)
_LONG_BYTES = 2**20
"""A row with a value of this size is always read, since it may be over the limit."""
_KEYS_READ_WHOLE = ("role", "type", "image", "image_url", "url", "path", "arguments")


class Screen:
    """What picks the few rows of a large table that stand for all the others.

    `questions` are texts that mark a row as one to read, whatever its signature.
    """

    def __init__(self, options: ReadOptions, questions: Collection[str]) -> None:
        self._options, self._questions = options, pa.array(sorted(questions), pa.string())
        self._seen: set[int] = set()

    def rows_to_read(self, table: pa.StructArray) -> np.ndarray:
        """Return the indices of the rows that no earlier one stands for."""
        options, names = self._options, [field.name for field in table.type]
        paths = [f"{f.name}.{inner.name}" for f in table.type if pa.types.is_struct(f.type) for inner in f.type]
        self._has_choices = any(among(name, CHOICES) for name in names) or bool(choice_columns(names))
        self._is_only_answer = sum(map(options.is_answer, names + paths)) == 1 and not self._has_choices
        self._is_only_question = sum(map(options.is_question, names + paths)) == 1 and not self._has_choices
        signatures, marked = self._signatures(table, "", read_whole=False)
        distinct, firsts = np.unique(signatures, return_index=True)
        marked[
            [row for signature, row in zip(distinct.tolist(), firsts, strict=True) if signature not in self._seen]
        ] = True
        self._seen.update(distinct.tolist())
        return np.flatnonzero(marked)

    def _signatures(self, values: Any, path: str, *, read_whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's signature, and whether it marks its row as one to read."""
        kind, signatures = values.type, _numpy(values.is_valid()).astype(np.uint64)
        marked = np.zeros(len(values), bool)
        if pa.types.is_struct(kind):
            for field, inner in zip(kind, values.flatten(), strict=True):
                name = f"{path}.{field.name}".removeprefix(".")
                own, marks = self._signatures(inner, name, read_whole=read_whole or self._is_read_whole(name, values))
                signatures, marked = _mixed(signatures, own + np.uint64(hash(name) % 2**63)), marked | marks
        elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
            own, marks = self._signatures(values.flatten(), path, read_whole=read_whole)
            rows = np.repeat(np.arange(len(values)), _numpy(values.value_lengths().fill_null(0)))
            places = (np.arange(len(rows)) - np.searchsorted(rows, rows)).astype(np.uint64)
            np.add.at(signatures, rows, _mixed(places + np.uint64(1), own))
            marked[rows[marks]] = True
        elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return self._of_texts(values, path, read_whole=read_whole)
        elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
            sizes = _numpy(pc.binary_length(values).fill_null(0))
            signatures, marked = signatures + (sizes > 0).astype(np.uint64), sizes > _LONG_BYTES
        elif pa.types.is_floating(kind) and self._is_only_answer:
            signatures += _numpy(pc.is_finite(values.cast(pa.float64())).fill_null(False)).astype(np.uint64)
        elif not (pa.types.is_primitive(kind) or pa.types.is_null(kind)) or (read_whole and not self._is_only_answer):
            signatures = _hashes(values.to_pylist())
        return signatures, marked

    def _is_read_whole(self, path: str, siblings: pa.StructArray) -> bool:
        options, key = self._options, path.rpartition(".")[2]
        if options.is_answer(path) or among(path, (*CHOICES, *IMAGES, options.image_key or "")):
            return True
        if key == "content" and options.graded and not options.imitated:  # An assistant's may hold the answer.
            roles = siblings.field("role").unique().to_pylist() if siblings.type.get_field_index("role") >= 0 else ()
            return "assistant" in roles
        if options.is_question(path):
            return not self._is_only_question
        return self._has_choices or (key in _KEYS_READ_WHOLE and options.is_question(path.partition(".")[0]))

    def _of_texts(self, texts: Any, path: str, *, read_whole: bool) -> tuple[np.ndarray, np.ndarray]:
        trimmed = pc.utf8_trim_whitespace(texts)
        sizes = _numpy(pc.binary_length(trimmed).fill_null(-1))
        marked = sizes > _LONG_BYTES
        column = path.partition(".")[0]
        if self._options.is_question(column) or self._options.is_question(path):
            marked |= _numpy(pc.match_substring_regex(texts, IMAGE).fill_null(False))
            marked |= _numpy(pc.starts_with(trimmed, "[{").fill_null(False))
            marked |= _numpy(pc.is_in(trimmed, self._questions)) if len(self._questions) else False
        elif among(path, STRUCTURED):
            read_whole = True
        if not read_whole:
            return np.sign(sizes).astype(np.uint64), marked
        if self._is_only_answer and self._options.is_answer(path):  # One whole number is as good as another.
            trimmed = pc.if_else(pc.match_substring_regex(trimmed, r"^-?[0-9]{1,30}$"), "0", trimmed)
        encoded = trimmed.dictionary_encode(null_encoding="encode")
        return _hashes(encoded.dictionary.to_pylist())[_numpy(encoded.indices)], marked


def _numpy(values: Any) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def _hashes(values: list[Any]) -> np.ndarray:
    return np.array([hash(repr(value)) for value in values], np.int64).view(np.uint64)


def _mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Combine two columns of signatures. Unsigned numbers wrap around."""
    product = (first * _MIX + second) * _MIX
    return product ^ (product >> np.uint64(29))
