"""From a verl script or command line to the text of a recipe that Triga takes."""

import re
from collections.abc import Sequence
from pathlib import Path

from triga import converting
from triga.converting import CHANGES, Converted
from triga_envs import UserError
from triga_reasoning.verl import launch, mapping
from triga_reasoning.verl.settings import Settings

_FILE_KEYS = ("data.train", "data.eval", "policy.path", "policy.tokenizer", "reward.function", "reward.model", "tools")


def convert(arguments: Sequence[str]) -> Converted:
    job = _job(arguments)
    verl = Settings(job.settings)
    ours = {"policy": "causal_lm", "env": "problems"} | mapping.convert(verl, job)
    notes = [*(f"{file}: {CHANGES}; its file was not read." for file in job.unread), *verl.notes()]
    comments = ["From verl, with its defaults."]
    if not (ours.get("reward.function") or ours.get("reward.model")) and ours["algorithm"] != "sft":
        comments.append(
            "The reward is Triga's grader, which pays 1 or 0. verl's may mark or pay some answers otherwise."
        )
    converted = converting.write("text", ours, comments, notes)
    converting.check(converted.text, mapping.VERLS_KEYS, _FILE_KEYS)
    return converted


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
