"""`triga data`."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from triga import UserError
from triga.config.schema import validate_values
from triga_reasoning.data.config import DataConfig

log = logging.getLogger("triga.data")


@dataclass
class _Reward:
    function: str | None = None
    """The user's reward function. With one, as in training, rows need no answer."""


@dataclass
class _Run:
    allow: list[str] = field(default_factory=list)


@dataclass
class _Settings:
    data: DataConfig
    reward: _Reward = field(default_factory=_Reward)
    run: _Run = field(default_factory=_Run)


def add_command(commands: Any) -> None:
    parser = commands.add_parser("data", help="print maths problems as training will read them, or convert them")
    parser.add_argument("source", metavar="SOURCE", help="what data.train takes: a file, a folder or a dataset's name")
    parser.add_argument("--to", metavar="DIR", help="write parquet in verl's schema to a new folder, and print nothing")
    parser.add_argument("overrides", nargs="*", default=[], metavar="data.KEY=value")
    parser.set_defaults(run=data)


def data(source: str, to: str | None = None, overrides: Sequence[str] = ()) -> None:
    """Print the rows to train on, or write those and the held-out ones. A bad row stops it before any output."""
    settings = _settings(source, overrides)
    loaded = settings.data.load(graded=not settings.reward.function, allow=settings.run.allow)
    instruction = settings.data.instruction
    if to is None:
        for problem in loaded["data.train"]:
            row = {"messages": problem.messages(instruction), "answer": problem.gold, **problem.template_options}
            print(json.dumps(row, ensure_ascii=not sys.stdout.isatty(), default=str))
        return

    from triga.results import claims
    from triga_reasoning.data.formats import parquet

    files = dict(zip(("train.parquet", "test.parquet"), loaded.values(), strict=False))
    with claims.new_folder(Path(to)) as folder:
        for name, problems in files.items():
            parquet.write(problems, instruction, folder / name)
    for name, problems in files.items():
        print(f"Wrote {len(problems)} rows to {Path(to, name)}.", file=sys.stderr)


def _settings(source: str, overrides: Sequence[str]) -> _Settings:
    from triga.config.overrides import assign, instantiate, literal, parse

    parsed = {override.key_or_group: override for override in map(parse, overrides)}
    if "data.train" in parsed:
        raise UserError("SOURCE is data.train. Give several as a list: '[a.jsonl,b.csv]'.")
    if several := next((override for override in parsed.values() if override.is_sweep_override()), None):
        raise UserError(f"{several.input_line} has several values. Quote it: key=\"'a,b'\".")
    for key in sorted({"data.chat", "data.max_prompt_tokens"} & set(parsed)):
        log.warning(f"{key} has no effect here, where there is no tokenizer.")
    is_list = source.startswith("[") and source.endswith("]")
    train = parse(f"data.train={source}").value() if is_list else source
    if not train:
        raise UserError("SOURCE names no source.")
    tree = OmegaConf.structured(_Settings(DataConfig(literal(train))))
    problems = list(assign(tree, parsed))
    settings = instantiate(tree)
    if problems := problems or list(validate_values(settings)) or list(settings.data.validate()):
        raise UserError("\n".join(problems))
    return settings
