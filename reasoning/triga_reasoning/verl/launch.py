"""Which of verl's trainers a script starts, and with what settings."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import yaml

from triga.config.overrides import flatten, to_override
from triga_envs import UserError
from triga_envs.errors import first_line
from triga_reasoning.verl import script
from triga_reasoning.verl.unknown import is_known, shown, without_unset

SETTING = re.compile(r"[+~]{0,2}[A-Za-z_][\w.@/-]*=")
_DOTTED_SETTING = re.compile(r"\+*\w+(\.\w+)+=")
_TRAINERS = {
    "verl.trainer.main_ppo": "ppo",
    "*.transfer_queue.main_ppo": "ppo",
    "recipe.partial_rollout.main_ppo": "ppo",
    "recipe.dynamo.main_dynamo": "ppo",
    "*main_ppo_split": "ppo",
    "*main_dapo": "dapo",
    "*one_step_off_policy.main_ppo": "one_step_off",
    "*fully_async_policy.fully_async_main": "fully_async",
    "verl.trainer.fsdp_sft_trainer": "fsdp_sft",
    "verl.trainer.sft_trainer": "sft",
}
_STOCK_CONFIG = re.compile(r"(one_step_off_|fully_async_|transfer_queue_)?(ppo|dapo)(_megatron)?_trainer(\.yaml)?")
_ONLY_SHOW = ("echo", "printf", "cat")


class VerlLaunch(NamedTuple):
    """The verl trainer that a script starts, with its settings."""

    trainer: str
    """One of the values of `_TRAINERS`, or empty for settings that came with no script."""
    settings: list[str]
    megatron: bool = False
    unread: Sequence[str] = ()
    """The files of settings that it names, and that were not read."""


def of_script(file: Path, arguments: Sequence[str]) -> VerlLaunch:
    """Return the one training job of a script, to which `arguments` are given."""
    jobs = [
        words
        for words in script.commands(file, arguments)
        if words[0] not in _ONLY_SHOW and any(map(_DOTTED_SETTING.match, words))
    ]
    if not jobs:
        raise UserError(
            f"{file} starts nothing with verl's key=value settings. If it needs arguments, give them after its name. "
            "If it needs variables, export them."
        )
    if stray := next((words[0] for words in jobs if _DOTTED_SETTING.match(words[0])), None):
        raise UserError(f"{file} would run {shown(stray)} as a command. The line before it must end with a backslash.")
    known = [words for words in jobs if _trainer(words)]
    if not known:
        raise UserError(
            f"{file} starts {shown(_program(jobs[-1])[0])}, whose method Triga does not know. To take its settings as "
            "verl.trainer.main_ppo's all the same, give them as key=value in place of the script."
        )
    launches = [_launch(file, words) for words in known]
    if differing := {word for each in launches for word in set(each.settings) ^ set(launches[0].settings)}:
        raise UserError(
            f"{file} may start {len(launches)} jobs, which differ in {min(differing).partition('=')[0]}. Keep one of "
            "them in a copy of the script."
        )
    return launches[0]


def _program(words: list[str]) -> tuple[str, list[str]]:
    """Return the Python module that a command runs, and the words after it."""
    first_setting = next(at for at, word in enumerate(words) if _DOTTED_SETTING.match(word))
    for at in reversed(range(first_setting)):
        if words[at].endswith(".py") or (at and words[at - 1] == "-m"):
            module = words[at].removesuffix(".py").replace("/", ".")
            return re.sub(r".*\.(?=verl\.trainer\.)", "", module), words[at + 1 :]
    return words[0], words[1:]


def _trainer(words: list[str]) -> str | None:
    return next((kind for pattern, kind in _TRAINERS.items() if fnmatch(_program(words)[0], pattern)), None)


def _launch(file: Path, words: list[str]) -> VerlLaunch:
    settings, options, rest = [], {}, iter(_program(words)[1])
    for word in rest:
        option, equals, value = word.partition("=")
        if option in ("--config-name", "-cn", "--config-path", "-cp", "--config-dir"):
            options["name" if option in ("--config-name", "-cn") else "path"] = value if equals else next(rest, "")
        elif SETTING.match(word):
            settings.append(word)
        elif without_unset(word).strip():
            reason = "which is not a setting" if is_known(word) else "which may hold settings that only the shell knows"
            raise UserError(f"{file} gives its trainer {shown(word)!r}, {reason}. Write it out as key=value.")
    name = options.get("name", "ppo_trainer")
    launch = VerlLaunch(_trainer(words) or "", settings, "megatron" in name)
    if _STOCK_CONFIG.fullmatch(name):
        return launch
    own = Path(options.get("path", "."), f"{name.removesuffix('.yaml')}.yaml")
    return _under_config(launch, own) if own.is_file() else launch._replace(unread=[f"--config-name {shown(name)}"])


def _under_config(launch: VerlLaunch, file: Path) -> VerlLaunch:
    """Put a launch's settings over those of the user's own YAML file."""
    try:
        tree = dict(yaml.safe_load(file.read_bytes()))
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"{file} cannot be read as settings: {first_line(error)}") from None
    bases = [str(base) for base in tree.pop("defaults", None) or () if base != "_self_"]
    settings = [to_override(key, value) for key, value in flatten(tree).items() if not key.startswith("hydra.")]
    unread = [f"{base}, which {file.name} builds on" for base in bases if not _STOCK_CONFIG.fullmatch(base)]
    return VerlLaunch(launch.trainer, settings + launch.settings, any("megatron" in base for base in bases), unread)
