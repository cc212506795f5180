"""From a verl script or command line to the text of a recipe that Triga takes."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import yaml

from triga.cluster.placement import Cluster, place
from triga.config import recipes
from triga.config.schema import validate_values
from triga_envs import UserError
from triga_reasoning.verl import launch, mapping
from triga_reasoning.verl.settings import CHANGES, Settings

log = logging.getLogger("triga.verl")

_NAMES_A_FILE = re.compile(r"data\.(train|eval)|policy\.(path|tokenizer)|reward\.function")


def convert(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Return the recipe, and a line for each key that it could not carry over."""
    job = _job(arguments)
    verl = Settings(job.settings)
    ours = {key: value for key, value in mapping.convert(verl, job).items() if value is not None}
    notes = [*(f"{file}: {CHANGES}; its file was not read." for file in job.unread), *verl.notes()]
    comments = ["From verl, with its defaults."]
    if "reward.function" not in ours and ours["algorithm"] != "sft":
        comments.append(
            "The reward is Triga's grader, which pays 1 or 0. verl's may mark or pay some answers otherwise."
        )
    if notes:
        comments += ["Not carried over:", *(f"  {note}" for note in notes)]
    text = "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments) + _written(ours)
    _check(text)
    return text, notes


def _job(arguments: Sequence[str]) -> launch.VerlLaunch:
    if several := [word for word in arguments if re.search(r"\s\+*\w+(\.\w+)+=", word)]:
        raise UserError(f"{several[0][:60]!r} holds several settings. Give them without the quotes around them all.")
    script = Path(arguments[0]).expanduser()
    if not script.is_file():
        if stray := next((word for word in arguments if not launch.SETTING.match(word)), None):
            raise UserError(f"there is no script {stray}. Give a file, or verl's key=value settings.")
        return launch.VerlLaunch("", list(arguments))
    job = launch.of_script(script, [word for word in arguments[1:] if not launch.SETTING.match(word)])
    return job._replace(settings=[*job.settings, *filter(launch.SETTING.match, arguments[1:])])


def _written(ours: mapping.Ours) -> str:
    tree: dict[str, Any] = {}
    for key, value in sorted(ours.items()):
        *sections, name = key.split(".")
        if sections:
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            branch[name] = value
    overrides = "".join(f", override {group}: {ours[group]}" for group in ("engine", "trainer") if group in ours)
    choices = f"text, policy: causal_lm, env: problems, algorithm: {ours['algorithm']}, _self_{overrides}"
    return f"defaults: [{choices}]\n{yaml.safe_dump(tree, allow_unicode=True)}"


def _check(text: str) -> None:
    """Raise if Triga would refuse the recipe. A file that is not on this machine gets only a warning."""
    with NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            config = recipes.build(file.name, policy_only=True)
            faults = list(validate_values(config)) or list(config.validate())
            if refusals := [fault for fault in faults if not _NAMES_A_FILE.match(fault)]:
                raise UserError("\n".join(refusals))
            if config.cluster.gpus_per_node:
                place(config, Cluster(config.cluster.nodes or 1, config.cluster.gpus_per_node))
        except UserError as error:
            reason = str(error).replace(file.name, "the recipe")
            keys = [key for mine, key in mapping.VERLS_KEYS.items() if mine in reason]
            hint = f"\nAdd {' or '.join(f'{key}=VALUE' for key in keys)} to the command." if keys else ""
            raise UserError(f"Triga would refuse this job: {reason}{hint}") from None
    for fault in faults:
        log.warning(fault)
