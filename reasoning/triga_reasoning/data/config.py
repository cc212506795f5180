"""The `data` section of a recipe."""

import bisect
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from triga import UserError
from triga.config.schema import Count, OptionalCount
from triga_reasoning.data import generated, rows
from triga_reasoning.data.columns import ReadOptions
from triga_reasoning.data.formats.files import SUFFIXES
from triga_reasoning.data.mapped import DataFile, MappedProblems
from triga_reasoning.data.problem import Problem
from triga_reasoning.data.sources import HELD_OUT, TRAIN, Source

NamedRows = list[tuple[str, dict[str, Any]]]


@dataclass
class DataConfig:
    """The `data` section: where the problems come from, and how their rows are read."""

    train: Any = MISSING  # OmegaConf has no type for `str | list[str]`
    """The training problems: a file, a folder, a hub's `owner/name`, `modelscope:owner/name`, a `generated:` set, or a
    list of those. A folder or a name stands for its train split, unless it ends in `:SUBSET`, `:SPLIT` or
    `:SUBSET/SPLIT`. Under `env=text` and `env=agent` it is optional, and its rows are the tasks."""
    weights: list[float] | None = None
    """How often each entry of `data.train` is drawn from, relative to the others. The two may then change on resume.
    Unset, every row comes once in each pass."""
    eval: Any = None
    """The held-out problems, in any form that `data.train` takes. A folder or a name stands for its test split, or else
    its validation split. Unset, those splits of `data.train` are used, if it has any."""
    question_key: str | None = None
    """The column that holds the questions or messages. Unset, one with a usual name is found."""
    answer_key: str | None = None
    """The column that holds the answers, where `a.b` is the key `b` inside the column `a`. Unset, one with a usual name
    is found."""
    image_key: str | None = None
    """The column that holds the images. Unset, one with a usual name is found."""
    context_keys: list[str] | None = None
    """The columns whose text goes before a plain question. Unset, those with usual names do, such as `context`."""
    list_choices: bool = True
    """Whether a row's `choices` are listed in a plain question, with a letter as the answer. Otherwise the model must
    give the right choice without seeing them."""
    prefill: bool = False
    """Whether the model continues a last message by the assistant. Otherwise that is a worked solution, and is not
    shown."""
    decimal_comma: bool | None = None
    """Whether a comma in a CSV file's answers is a decimal mark, so that 2,5 is 2.5. Unset, commas are kept as they
    are, and a file in which that is doubtful is refused."""
    drop_unanswered: bool = False
    """Whether rows that have no answer, or one that the grader could never mark right, are counted and dropped.
    Otherwise they are an error."""
    chat: bool = True
    """Whether the tokenizer's chat template is applied. Otherwise the model continues the bare text."""
    instruction: str = "Reason step by step, and put your final answer in \\boxed{}."
    """A text that is added to each plain question. Rows that hold messages are left as they are."""
    max_prompt_tokens: Count = 1024
    """The most tokens that a prompt may have. Longer training prompts are counted and dropped. A longer held-out one
    is an error."""
    max_loaded_rows: OptionalCount = 50_000
    """A training set with more rows than this is memory-mapped, and each row is tokenised when it is drawn. With
    `null`, every row is tokenised at the start."""

    def paths(self) -> dict[str, str | None]:
        return {source.key: source.place for source in self._sources("train") + self._sources("eval")}

    def validate(self) -> Iterator[str]:
        """Yield what can be told without a network and without reading a row."""
        for name, splits in (("train", TRAIN), ("eval", HELD_OUT)):
            for source in self._sources(name):
                try:
                    source.check(splits)
                except UserError as error:
                    yield str(error)
        if (weights := self.weights) is not None:
            count = len(self._sources("train"))
            if len(weights) != count or min(weights, default=0) < 0 or not 0 < sum(weights) < math.inf:
                yield f"data.weights={weights} must be {count} numbers, one for each of data.train, and none below 0."

    def mixture(self, names: Sequence[str]) -> list[tuple[range, float]]:
        """Return `Spec.mixture`, for training tasks with these names, which are in the order of their sources."""
        if not (names and self.weights and self.weights[1:]):
            return []
        bounds = [bisect.bisect_left(names, index, key=_source_of) for index in range(len(self.weights) + 1)]
        parts = list(zip(map(range, bounds, bounds[1:]), self.weights, strict=True))
        for index, (tasks, weight) in enumerate(parts):
            if weight and not tasks:
                raise UserError(f"data.train[{index}] has no row left to train on. Give it a weight of 0.")
        return parts

    def load(
        self, *, graded: bool, imitated: bool = False, held_out_only: bool = False, allow: Sequence[str] = ()
    ) -> dict[str, list[Problem]]:
        """Read the problems under `data.train`, and any under `data.eval`. Only `graded` ones need an answer,
        and for those that are `imitated`, a reply will do. `allow` is `run.allow`."""
        options = self._options(graded, imitated, allow)
        train, named = self._sources("train", allow), self._sources("eval", allow)
        loaded = {}
        if not held_out_only:
            loaded["data.train"] = _joined(train, [source.read(TRAIN, options) for source in train])
        if self.eval is None:
            held_out = _joined(train, [source.held_out(options) for source in train])
        else:
            held_out = _joined(named, [source.read(HELD_OUT, options) for source in named])
        return loaded | ({"data.eval": held_out} if held_out else {})

    def map(self, *, graded: bool, imitated: bool = False, allow: Sequence[str] = ()) -> MappedProblems | None:
        """Map the training set into memory, if it has over `max_loaded_rows`. Otherwise it is for `load` to read."""
        sources = self._sources("train", allow)
        if self.max_loaded_rows is None or any(source.text in generated.SETS for source in sources):
            return None
        from triga_reasoning.data.formats.cache import estimate_rows  # Arrow is slow to import.

        files = _files(sources, [source.files(TRAIN) for source in sources])
        if sum(estimate_rows(file.path) for file in files) <= self.max_loaded_rows:
            return None
        mapped = MappedProblems(files, self._options(graded, imitated, allow))
        return mapped if len(mapped) > self.max_loaded_rows else None

    def raw_rows(self, *, held_out_only: bool, allow: Sequence[str] = ()) -> tuple[NamedRows, NamedRows]:
        """Return the training rows and the held-out ones as they are, for an environment that reads them itself."""
        train, named = self._sources("train", allow), self._sources("eval", allow)
        options = self._raw_options(allow)

        def read(files: list[DataFile]) -> NamedRows:
            found = [
                (f"{file.prefix}:{place}", row) for file in files for place, row in rows.filled(file.path, options)
            ]
            if files and not found:
                raise UserError(f"{files[0].path} has no rows.")
            return found

        if generating := next((source for source in train + named if source.text in generated.SETS), None):
            raise UserError(f"{generating} is a set of problems, for env=problems.")
        training = [] if held_out_only else read(_files(train, [source.files(TRAIN) for source in train]))
        if self.eval is None:
            return training, read(_files(train, [source.held_out_files() for source in train]))
        return training, read(_files(named, [source.files(HELD_OUT) for source in named]))

    def raw_problem(self, name: str, row: dict[str, Any]) -> Problem:
        """Return one of `raw_rows` as a problem that has no prompt yet."""
        return rows.raw_problem(name, row, self._raw_options(allow=()))

    def _raw_options(self, allow: Sequence[str]) -> ReadOptions:
        return replace(self._options(graded=False, imitated=False, allow=allow), is_raw=True)

    def _options(self, graded: bool, imitated: bool, allow: Sequence[str]) -> ReadOptions:
        return ReadOptions(
            graded=graded,
            question_key=self.question_key,
            answer_key=self.answer_key,
            image_key=self.image_key,
            decimal_comma=self.decimal_comma,
            drop_unanswered=self.drop_unanswered,
            context_keys=None if self.context_keys is None else tuple(self.context_keys),
            list_choices=self.list_choices,
            prefill=self.prefill,
            imitated=imitated,
            allow=tuple(allow),
        )

    def _sources(self, name: str, allow: Sequence[str] = ()) -> list[Source]:
        if isinstance(value := getattr(self, name), list):
            return [Source(f"data.{name}[{index}]", str(text), tuple(allow)) for index, text in enumerate(value)]
        return [Source(f"data.{name}", str(value), tuple(allow))] if value else []


def _source_of(name: str) -> int:
    return int(name[1 : name.index("]")])


def _files(sources: list[Source], found: list[tuple[Path, list[str]]]) -> list[DataFile]:
    """List the files of several sources, named as `_joined` names their problems."""
    is_alone = len(sources) == 1
    short = [""] if is_alone else short_names([source.text for source in sources])
    return [
        DataFile(folder / name, name if is_alone else f"[{index}]{name}", short[index])
        for index, (folder, names) in enumerate(found)
        for name in names
    ]


def _joined(sources: list[Source], parts: list[list[Problem]]) -> list[Problem]:
    """Join the problems of several sources.

    Among several sources, a name begins with its source's position, since their files may be called the same.
    """
    if len(parts) == 1:
        return parts[0]
    names = short_names([source.text for source in sources])
    return [
        replace(problem, name=f"[{index}]{problem.name}", source=names[index])
        for index, problems in enumerate(parts)
        for problem in problems
    ]


def short_names(sources: list[str]) -> list[str]:
    """Name each source by what sets it apart: data/easy/test.jsonl and data/hard/test.jsonl are `easy` and `hard`."""
    stems = (next((text.removesuffix(end) for end in SUFFIXES if text.endswith(end)), text) for text in sources)
    parts = [re.split("[/:]", stem) for stem in stems]
    leading = len(os.path.commonprefix(parts))  # noqa: RUF071  It compares lists of words, and not paths.
    trailing = len(os.path.commonprefix([each[leading:][::-1] for each in parts]))  # noqa: RUF071
    names = ["/".join(each[leading : len(each) - trailing]) for each in parts]
    return names if all(names) else sources
