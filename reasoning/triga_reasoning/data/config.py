"""The `data` section of a recipe."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import MISSING

from triga import UserError
from triga.config.schema import Count
from triga_reasoning.data.columns import ReadOptions
from triga_reasoning.data.formats.files import SUFFIXES
from triga_reasoning.data.problem import Problem
from triga_reasoning.data.sources import HELD_OUT, TRAIN, Source


@dataclass
class DataConfig:
    train: Any = MISSING  # OmegaConf has no type for `str | list[str]`
    """The training problems: a file, a folder, a hub's `owner/name`, `modelscope:owner/name`, a `generated:` set, or a
    list of those. A folder or a name stands for its train split, unless it ends in `:SUBSET`, `:SPLIT` or
    `:SUBSET/SPLIT`."""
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
    are, and a file in which that is doubtful gets a message."""
    drop_unanswered: bool = False
    """Whether rows that have no answer are counted and dropped. Otherwise they are an error."""
    chat: bool = True
    """Whether the tokenizer's chat template is applied. Otherwise the model continues the bare text."""
    instruction: str = "Reason step by step, and put your final answer in \\boxed{}."
    """A text that is added to each plain question. Rows that hold messages are left as they are."""
    max_prompt_tokens: Count = 1024
    """The most tokens that a prompt may have. Longer prompts are counted and dropped."""

    def paths(self) -> dict[str, str | None]:
        return {source.key: source.place for source in self._sources("train") + self._sources("eval")}

    def validate(self) -> Iterator[str]:
        """Yield what can be told without a network and without reading a row."""
        if not self._sources("train"):
            yield "data.train names no source."
        for name, splits in (("train", TRAIN), ("eval", HELD_OUT)):
            for source in self._sources(name):
                try:
                    source.check(splits)
                except UserError as error:
                    yield str(error)

    def load(self, *, graded: bool, imitated: bool = False, held_out_only: bool = False) -> dict[str, list[Problem]]:
        """Read the problems under `data.train`, and any under `data.eval`. Only `graded` ones need an answer,
        and for those that are `imitated`, a reply will do."""
        keys = (self.question_key, self.answer_key, self.image_key)
        context_keys = None if self.context_keys is None else tuple(self.context_keys)
        options = ReadOptions(
            graded,
            *keys,
            self.decimal_comma,
            self.drop_unanswered,
            context_keys,
            self.list_choices,
            self.prefill,
            imitated,
        )
        train, named = self._sources("train"), self._sources("eval")
        loaded = {}
        if not held_out_only:
            loaded["data.train"] = _joined(train, [source.read(TRAIN, options) for source in train])
        if self.eval is None:
            held_out = _joined(train, [source.held_out(options) for source in train])
        else:
            held_out = _joined(named, [source.read(HELD_OUT, options) for source in named])
        return loaded | ({"data.eval": held_out} if held_out else {})

    def _sources(self, name: str) -> list[Source]:
        if isinstance(value := getattr(self, name), list):
            return [Source(f"data.{name}[{index}]", str(text)) for index, text in enumerate(value)]
        return [Source(f"data.{name}", str(value))] if value else []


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
