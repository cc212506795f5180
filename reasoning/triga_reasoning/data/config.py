"""The `data` section of a recipe."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import MISSING

from triga import UserError
from triga.schema import Count
from triga_reasoning.data.columns import Reading
from triga_reasoning.data.problem import Problem
from triga_reasoning.data.sources import HELD_OUT, TRAIN, Source


@dataclass
class DataConfig:
    train: Any = MISSING  # OmegaConf has no type for `str | list[str]`
    """A file, a folder, a hub's `owner/name`, `modelscope:owner/name` or a `generated:` set, or a list of them.

    A folder or a name stands for its train split, unless it ends in `:SUBSET`, `:SPLIT` or `:SUBSET/SPLIT`.
    """
    eval: Any = None
    """The same, standing for the test or else the validation split. Unset, those splits of `train`, if it has any."""
    question_key: str | None = None
    """The column of questions or messages. Unset, one with a usual name."""
    answer_key: str | None = None
    """The same for answers. `a.b` is the key `b` inside the column `a`."""
    image_key: str | None = None
    """The same for images."""
    decimal_comma: bool | None = None
    """Whether the answer 2,5 in a table is 2.5. Unset, it is not, and a table that leaves it in doubt says so."""
    drop_unanswered: bool = False
    """Count and drop the rows that have no answer, which are otherwise an error."""
    chat: bool = True
    """Apply the tokenizer's chat template. Otherwise the model continues the bare text."""
    instruction: str = "Reason step by step, and put your final answer in \\boxed{}."
    """Added to each plain question. Rows that hold messages are left as they are."""
    max_prompt_tokens: Count = 1024
    """Longer prompts are counted and dropped."""

    def paths(self) -> dict[str, str | None]:
        return {source.key: source.place for source in self._sources("train") + self._sources("eval")}

    def faults(self) -> Iterator[str]:
        """What can be told without a network and without reading a row."""
        if not self._sources("train"):
            yield "data.train names no source."
        for name, splits in (("train", TRAIN), ("eval", HELD_OUT)):
            for source in self._sources(name):
                try:
                    source.check(splits)
                except UserError as error:
                    yield str(error)

    def load(self, *, graded: bool) -> dict[str, list[Problem]]:
        """The problems under `data.train`, and any under `data.eval`. Only `graded` ones need an answer."""
        keys = (self.question_key, self.answer_key, self.image_key)
        reading = Reading(graded, *keys, self.decimal_comma, self.drop_unanswered)
        train = self._sources("train")
        loaded = {"data.train": _joined([source.read(TRAIN, reading) for source in train])}
        if self.eval is None:
            held_out = _joined([source.held_out(reading) for source in train])
        else:
            held_out = _joined([source.read(HELD_OUT, reading) for source in self._sources("eval")])
        return loaded | ({"data.eval": held_out} if held_out else {})

    def _sources(self, name: str) -> list[Source]:
        if isinstance(value := getattr(self, name), list):
            return [Source(f"data.{name}[{index}]", str(text)) for index, text in enumerate(value)]
        return [Source(f"data.{name}", str(value))] if value else []


def _joined(parts: list[list[Problem]]) -> list[Problem]:
    """Among several sources, a name begins with its source's position, since their files may be called the same."""
    if len(parts) == 1:
        return parts[0]
    return [
        replace(problem, name=f"[{index}]{problem.name}")
        for index, problems in enumerate(parts)
        for problem in problems
    ]
