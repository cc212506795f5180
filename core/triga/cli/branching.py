"""`run.init_from`: a new run starts from its own export of a run, a checkpoint or an export.

So the source may then go on training, or be deleted, and may have trained other tensors than the new run does.
"""

import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from triga import peers
from triga.builders import ExportOptions
from triga.cli import deploy
from triga.config import Config, recipes
from triga.config.overrides import to_override
from triga.results import exports, moves, progress, resume
from triga.results.folder import RunFolder, is_checkpoint
from triga_envs import UserError


def look_at_source(config: Config, folder: RunFolder | None, typed: Collection[str]) -> None:
    """Check `run.init_from`, and point the policy at weights like those that it will get. Nothing is written.

    If the run has begun in `folder`, it needs its source no more, and keeps what it inherited.
    """
    policy = config.policy
    if not config.run.init_from:
        return
    config.run.init_from = str(Path(config.run.init_from))
    if _is_rlinfs(config):
        policy.continue_rlinf(config.run.init_from)
        return
    if (key := f"policy.{policy.weights_key}") in typed:
        raise UserError(f"run.init_from and {key} both say which weights to start from. Leave one out.")
    if folder and folder.has_results():
        if folder.initial.exists():  # Otherwise it is refused as a different run.
            policy.start_from(str(folder.initial))
        return
    path = Path(config.run.init_from).expanduser()
    if card := exports.read_card(path):
        _check_policy(config, card["policy"].get("name"))
        if (path / "adapter_config.json").exists():
            raise UserError(f"run.init_from={path} is only an adapter. Name its run, or an export without --adapter.")
        setattr(policy, policy.weights_key, str(path))
        return
    with _checkpoint(config) as (source, _):
        _check_policy(config, source.policy.name)
        setattr(policy, policy.weights_key, getattr(source.policy, policy.weights_key))


def implied_overrides(config: Config, folder: RunFolder) -> list[str]:
    """Return the policy and the chunk of `run.init_from`, for a new run whose environment leaves those open."""
    if not (config.env.calls_policy and config.run.init_from) or folder.has_results() or _is_rlinfs(config):
        return []
    if card := exports.read_card(Path(config.run.init_from).expanduser()):
        implied = {"policy": card["policy"].get("name"), "env.chunk": card["spec"]["chunk"]}
    else:
        with _checkpoint(config) as (source, _):
            implied = {"policy": source.policy.name, "env.chunk": getattr(source.env, "chunk", 1)}
    return [f"{key}={value}" for key, value in implied.items() if key not in config.given]


def take_weights(config: Config, folder: RunFolder, typed: Collection[str]) -> None:
    """Export `run.init_from` into a new run's folder, which the caller has claimed, and start the policy from that."""
    if not config.run.init_from or folder.has_results() or _is_rlinfs(config):
        return
    path = Path(config.run.init_from).expanduser()
    if path.resolve().is_relative_to(folder.initial.resolve()) or folder.path.resolve().is_relative_to(path.resolve()):
        raise UserError(f"run.dir={folder.path} would overlap run.init_from={path}. Choose another run.dir.")
    with folder.writing_initial() as partial:
        if exports.read_card(path):
            progress.say(f"Starting from {path}")
            shutil.copytree(path, partial, dirs_exist_ok=True)
        else:
            with _checkpoint(config) as (source, checkpoint):
                progress.say(f"Starting from {checkpoint}")
                try:
                    deploy.write_export(source, checkpoint, partial, ExportOptions())
                except UserError as error:
                    raise UserError(
                        f"run.init_from={path} cannot be loaded with its own settings: {error}\nIf its files have "
                        "moved, give `triga export` their new paths, and start from that export."
                    ) from None
                _write_critic(checkpoint, partial / "critic")
    card = exports.read_card(folder.initial)
    assert card
    if changed := _inherit(config, folder, card["policy"], typed):
        progress.say(f"To fit its weights, this run takes {', '.join(changed)}.")
    recipes.validate(config)


def _is_rlinfs(config: Config) -> bool:
    """Such a checkpoint is read where it lies, as a published one is."""
    return peers.rlinf_weights(Path(str(config.run.init_from))) is not None


def _inherit(config: Config, folder: RunFolder, settings: Mapping[str, Any], typed: Collection[str]) -> list[str]:
    """Point the policy at the run's export, with the settings that go with it. Return those that have changed."""
    policy, changed = config.policy, []
    for key in policy.inherited_keys:
        if key in settings and f"policy.{key}" not in typed and settings[key] != getattr(policy, key):
            setattr(policy, key, settings[key])
            changed.append(f"policy.{key}={settings[key]}")
    policy.start_from(str(folder.initial))
    return changed


@contextmanager
def _checkpoint(config: Config) -> Iterator[tuple[Config, Path]]:
    """Give the settings and the folder of the checkpoint that `run.init_from` names, and keep it from being removed."""
    path = Path(str(config.run.init_from)).expanduser()
    named = re.fullmatch(r"step_(\d+)|best", path.name) if path.absolute().parent.name == "checkpoints" else None
    run = RunFolder(path.absolute().parent.parent if named else path)
    if run.is_run():
        with run.holding(None if not named else int(named[1]) if named[1] else "best") as step:
            with moves.explaining_relative_paths(run):
                source = resume.open_run(run, _with_this_runs_code(config, run), lambda _: None, policy_only=True)
            yield source, run.checkpoint(step)
    elif is_checkpoint(path):  # It has been copied out of its run, so this run's settings must fit it.
        yield deepcopy(config), path
    else:
        is_published = (path / "config.json").exists()
        hint = "A published checkpoint goes in policy.path." if is_published else run.suggest_inner_run()
        raise UserError(f"run.init_from={path} is neither a run, a run's checkpoint nor an export. {hint}".strip())


def _with_this_runs_code(config: Config, source: RunFolder) -> list[str]:
    """Return the overrides that build the source's policy with the code that this run names, and none of its own."""
    stored = source.recipe()
    keys = [key for key in ("id", "trust_remote_code") if key in stored["policy"] and hasattr(config.policy, key)]
    allowed = sorted({*config.run.allow, *stored["run"].get("allow", ())})
    return [to_override("run.allow", allowed), *(to_override(f"policy.{k}", getattr(config.policy, k)) for k in keys)]


def _check_policy(config: Config, name: str | None) -> None:
    if name != config.policy.name:
        raise UserError(
            f"run.init_from={config.run.init_from} is of policy={name}, and this run has policy={config.policy.name}."
        )


def _write_critic(checkpoint: Path, folder: Path) -> None:
    from triga.policy import is_critic
    from triga.training import store

    stored = store.JoinedTensors(store.load(checkpoint, "policy"))
    if critic := {name: stored[name] for name in stored if is_critic(name)}:
        folder.mkdir()
        store.write(folder / "critic.safetensors", critic)
