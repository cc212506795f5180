"""The rule for resuming: a run goes on from its stored settings, with only those changed that were typed.

Any may change, except the task, the model and the algorithm. `run.json` remembers the settings that the run last had,
the files that they named, and every change with its step.
"""

import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from triga.config import Config, recipes
from triga.config.overrides import flatten, parse, typed_keys
from triga.results import files, inputs, moves, progress
from triga.results.choices import RunChoices
from triga.results.folder import RunFolder
from triga.results.inputs import Change, Inputs, NamedFile
from triga_envs import UserError

_FIXED_GROUPS = ("policy", "env", "algorithm")
_UNREAD_BY_EVALUATION = ("algorithm.", "replay.", "teacher.", "optim.", "warmup.", "log.", "cluster.", "placement.")


def run_of_config(recipe: str) -> RunFolder | None:
    """Return the run whose `config.yaml` this recipe is, if any."""
    folder = RunFolder(Path(recipe).expanduser().parent)
    return folder if Path(recipe).name == folder.config_file.name and folder.is_run() else None


def load(recipe: str, overrides: Sequence[str], new_folder: Path, subfolder: str = "") -> Config:
    """Return the settings for `triga train`, unchecked. If they name a folder that holds a run, they are that run's.

    The folder is `subfolder` of `run.dir`, or else of `new_folder`.
    """
    holder = run_of_config(recipe)
    is_typed = "run.dir" in typed_keys(overrides)
    if holder and not is_typed:
        named: str | None = str(holder.path)
    else:
        named = recipes.run_dir(recipe, overrides, contents=holder.recipe() if holder else None)
    folder = RunFolder(Path(named or new_folder, subfolder))
    if folder.has_results():
        if not (holder and holder.path.samefile(folder.path)):
            if not is_typed:
                _refuse_unless_own(recipe, folder)
            _refuse_other_recipe(recipe, overrides, folder)
        config = stored_config(folder, _without_repeats(overrides, folder))
    else:
        config = _from_config_file(holder, overrides) if holder else recipes.build(recipe, overrides)
    config.run.dir = str(folder.path)
    return config


def refuse_run_config(recipe: str) -> None:
    """Refuse a run's `config.yaml` where a recipe stands for an untrained policy."""
    if holder := run_of_config(recipe):
        raise UserError(f"{recipe} has only the settings of a run, and not its weights. Name the run: {holder.path}")


def stored_config(folder: RunFolder, overrides: Sequence[str] = (), *, policy_only: bool = False) -> Config:
    """Return a run's settings with these overrides, unchecked. See `recipes.build` for `policy_only`."""
    config = _from_config_file(folder, overrides, policy_only=policy_only)
    config.run.allow = [*config.run.allow, *_allowed_to_this_run(config, folder)]
    return config


def _allowed_to_this_run(config: Config, folder: RunFolder) -> list[str]:
    """Return what a migration has allowed a run, and the user has not. It does not hold for other tasks or data."""
    known, settings = folder.identity(), flatten(config.as_written())
    typed_sources = config.given & config.task_keys()
    if any(inputs.differ(known["settings"].get(key), settings[key]) for key in typed_sources):
        return []
    return [word for word in known["allowed"] if word not in config.run.allow]


def _from_config_file(folder: RunFolder, overrides: Sequence[str] = (), *, policy_only: bool = False) -> Config:
    config = recipes.build(str(folder.config_file), overrides, contents=folder.recipe(), policy_only=policy_only)
    moves.find_moved_files(config, folder, typed_keys(overrides))
    config.run.dir = str(folder.path)
    return config


def open_run(
    folder: RunFolder,
    overrides: Sequence[str],
    validate: Callable[[Config], None] = recipes.validate,
    *,
    policy_only: bool = False,
) -> Config:
    """Load a run's settings to evaluate it, or with `policy_only`, to export or serve it.

    The files that this needs must be those that it was trained with. The settings are checked only if they are
    overridden, so that a run opens after its data has gone.
    """
    config, typed = stored_config(folder, overrides, policy_only=policy_only), typed_keys(overrides)
    if overrides:
        validate(config)
    before, now = _stored_inputs(folder), Inputs.of(config)
    _refuse_other_weights(folder, before, now)

    def is_read_as_stored(key: str) -> bool:
        is_read = key.startswith("policy.") if policy_only else not key.startswith(_UNREAD_BY_EVALUATION)
        return is_read and key not in typed

    for change in inputs.changed_settings(before, now, config):
        is_other_value = change.before == inputs.HIDDEN and not moves.only_moved(change, before, now, folder)
        if is_other_value and is_read_as_stored(change.key):
            raise UserError(
                f"{change.key}={change.after} has another value than {folder.path} was trained with. Set the variable "
                f"as it was, or type {change.key} to use another."
            )
    for label in inputs.edited(before, now):
        if is_read_as_stored(inputs.key_of(label)):
            place = now.files[label].place
            config.run.refuse_unless("edited_files", f"{label}: {place} has changed since the run was trained with it.")
    return config


def check(config: Config, folder: RunFolder) -> list[Change]:
    """Return how the run in `folder` is about to change. Refuse if `config` is another run's. Nothing is written."""
    if not folder.is_run():
        folder.check_vacant()
        return []
    folder.identity()
    if not folder.has_results():
        return []
    before, now = _stored_inputs(folder), Inputs.of(config)
    changes = inputs.changed_settings(before, now, config)
    substantial = [change for change in changes if not moves.only_moved(change, before, now, folder)]
    if refused := [change for change in substantial if change.key in config.identity_keys()]:
        _refuse_different_run(folder, refused)
    config.check_changes([change.key for change in substantial])
    _refuse_other_weights(folder, before, now)
    _refuse_lost_checkpoints(config, folder)
    if (folder.latest() or 0) > config.run.steps:
        raise UserError(f"{folder.path} is already at step {folder.latest()}, past run.steps={config.run.steps}.")
    edits = []
    for label in inputs.edited(before, now):
        old, new = before.files[label], now.files[label]
        edits.append(Change(f"contents of {label}", old.fingerprint, f"{new.fingerprint} in {new.place}"))
    if folder.is_finished(config.run.steps) and (idle := [c for c in substantial + edits if c.key != "run.steps"]):
        raise UserError(
            f"{folder.path} has finished, so nothing would be trained under these changes:{_listed(idle)}\n"
            "To go on under them, raise run.steps. To start again, choose another run.dir."
        )
    return changes + edits


def earlier_choices(config: Config, folder: RunFolder, changes: Sequence[Change]) -> RunChoices:
    """Return those of a run's earlier choices that still hold under these changes."""
    choices = RunChoices(schedule_steps=config.run.steps)
    if not folder.has_results() or not folder.latest():
        return choices
    stored = folder.identity()["choices"]
    begins_to_decay = any(change.key == "optim.decay" and change.before == "constant" for change in changes)
    if not begins_to_decay:
        choices = replace(choices, schedule_steps=stored["schedule_steps"])
    if any(change.key.startswith(("trainer.", "engine.", "placement.", "cluster.")) for change in changes):
        return choices
    fallbacks = ("microbatch_tokens", "gradient_checkpointing", "batch_decisions")
    return replace(choices, **{key: stored.get(key) for key in fallbacks})


def begin(config: Config, folder: RunFolder, recipe: str, changes: Sequence[Change], choices: RunChoices) -> None:
    """Record the run's settings and their changes, and set aside whatever came after its last checkpoint."""
    known, step = folder.identity() if folder.is_run() else {}, folder.latest() or 0
    earlier = [change | {"step": min(change["step"], step)} for change in known.get("changes", [])]
    recorded = earlier + [{"step": step, **change._asdict()} for change in changes]
    is_own_config = (holder := run_of_config(recipe)) and holder.path.samefile(folder.path)
    allowed = [word for word in known.get("allowed", ()) if word in config.run.allow]
    now = Inputs.of(config)
    for_copies = replace(config, run=replace(config.run, allow=[w for w in config.run.allow if w not in allowed]))
    if known:  # First, since an earlier format's config would be misread beside this format's run.json.
        files.write_atomically(folder.config_file, recipes.dump(for_copies))
    folder.write_identity(
        id=known["id"] if known and not moves.is_copy(folder) else uuid.uuid4().hex,
        cwd=str(Path.cwd()),
        folder=str(folder.path),
        recipe=known["recipe"] if is_own_config else {"file": _way_to(recipe, folder), **recipes.as_written(recipe)},
        changes=[inputs.without_secrets(change, config) for change in recorded],
        choices=asdict(choices),
        allowed=allowed,
        files={label: named._asdict() for label, named in now.files.items()},
        digests=now.digests,
        settings=now.settings,
    )
    if not known:  # Last, since only a folder with a run.json is known to be Triga's.
        files.write_atomically(folder.config_file, recipes.dump(for_copies))
    folder.rewind(folder.latest())
    if changes:
        progress.say(f"Changed after step {step}: {'; '.join(map(str, changes))}.")


def _way_to(recipe: str, folder: RunFolder) -> str:
    """Return a recipe's path as seen from a run's folder, which stays the same when both are moved."""
    return os.path.relpath(Path(recipe).expanduser().resolve(), folder.path.resolve())


def _refuse_unless_own(recipe: str, folder: RunFolder) -> None:
    """Refuse a recipe whose `run.dir` holds a run, unless the run has it down as the file that it was trained from."""
    if (folder.identity()["recipe"] or {}).get("file") != _way_to(recipe, folder):
        raise UserError(
            f"{recipe} has the run.dir {folder.path}, which holds a run. To start another, add run.dir=NEW. To resume "
            f"that one, use `triga train {folder.config_file}`."
        )


def _refuse_other_recipe(recipe: str, overrides: Sequence[str], folder: RunFolder) -> None:
    """Refuse a recipe that asks for something else than the run's own did, since a resume would not apply it."""
    known, typed = folder.identity(), typed_keys(overrides)
    then, now, settings = known["recipe"], recipes.as_written(recipe), known["settings"]
    if settings["smoke"] and "smoke" not in typed and not now.get("smoke"):
        _refuse_other_size(folder)
    if then is None:  # The run did not note its recipe, so each key that the file sets must be as the run has it.
        offered = recipes.build(recipe, overrides)
        before, wanted = _stored_inputs(folder), Inputs.of(offered)
        changes = inputs.changed_settings(before, wanted, offered)
        changes = [change for change in changes if not moves.only_moved(change, before, wanted, folder)]
        keys = offered.identity_keys() - ({f"policy.{offered.policy.weights_key}"} if offered.run.init_from else set())
        if refused := [change for change in changes if change.key in keys]:
            _refuse_different_run(folder, refused)
        edited = [change for change in changes if change.key in now.keys() - typed - offered.identity_keys()]
    elif then["defaults"] != now["defaults"]:
        bases = (", ".join(each["defaults"]) for each in (then, now))
        _refuse_different_run(folder, [Change("the recipe", *bases)])
    else:
        edited = [
            Change(key, settings.get(key), now.get(key, "not in it"))
            for key in sorted((then.keys() | now.keys()) - typed - {"run.dir", "file"})
            if inputs.differ(then.get(key), now.get(key)) and inputs.differ(settings.get(key), now.get(key))
        ]
    if edited:
        raise UserError(
            f"{recipe} differs from the recipe that {folder.path} was trained from:{_listed(edited)}\n"
            "A resume applies only what is typed, so give each on the command line. To go on as before, use "
            f"`triga train {folder.config_file}`."
        )


def _without_repeats(overrides: Sequence[str], folder: RunFolder) -> list[str]:
    """Leave out the choices and the `smoke` that the run has already. They would reset the keys under them."""
    settings, kept = folder.identity()["settings"], []
    for override in map(parse, overrides):
        key = override.key_or_group
        stored = settings["smoke"] if key == "smoke" else settings.get(f"{key}.name")
        if stored is None or stored != override.value():
            if key == "smoke":
                _refuse_other_size(folder)
            if key in _FIXED_GROUPS:
                _refuse_different_run(folder, [Change(f"{key}.name", stored, override.value())])
            kept.append(str(override.input_line))
    return kept


def _refuse_other_size(folder: RunFolder) -> NoReturn:
    is_smoke = folder.identity()["settings"]["smoke"]
    raise UserError(
        f"{folder.path} holds {'a' if is_smoke else 'no'} smoke run, and a run keeps its sizes. Choose another "
        f"run.dir, or {'add' if is_smoke else 'leave out'} smoke=true."
    )


def _refuse_different_run(folder: RunFolder, changes: Sequence[Change]) -> NoReturn:
    raise UserError(
        f"{folder.path} holds a different run, with another task, model or algorithm:{_listed(changes)}\n"
        f"Choose another run.dir. To resume that run, use `triga train {folder.config_file}`."
    )


def _listed(changes: Sequence[Change]) -> str:
    return "".join(f"\n  {change}" for change in changes[:8])


def _stored_inputs(folder: RunFolder) -> Inputs:
    """Return the settings and files that a stored run last had.

    Keys that are newer than the run get their defaults. If it has no fingerprints, today's stand in.
    """
    known = folder.identity()
    stored = recipes.build(str(folder.config_file), contents=folder.recipe(), policy_only=True)
    stored.run.allow = [*stored.run.allow, *known["allowed"]]
    current = flatten(stored.as_written())
    written = flatten(folder.recipe(migrated=False))
    settings = {key: value for key, value in current.items() if key not in written} | known["settings"]
    if known["files"] is None:
        return Inputs(current, Inputs.of(stored).files, {})
    return Inputs(settings, {label: NamedFile(**each) for label, each in known["files"].items()}, known["digests"])


def _refuse_other_weights(folder: RunFolder, before: Inputs, now: Inputs) -> None:
    for label in inputs.edited(before, now):
        if inputs.key_of(label) == inputs.WEIGHTS and not label.endswith(inputs.BESIDE_WEIGHTS):
            raise UserError(
                f"{label}: the weights in {now.files[label].place} are not those that {folder.path} was trained from, "
                "so its checkpoints would give another model. Set policy.path to the original weights. To use these "
                f"all the same, remove that entry under `files` in {folder.path / 'run.json'}."
            )


def _refuse_lost_checkpoints(config: Config, folder: RunFolder) -> None:
    """Refuse to start a run again if its checkpoints have been deleted.

    A run that was killed before its first save may start again. One whose checkpoints were deleted may not.
    """
    reached = max((line["step"] for line in folder.metrics()), default=0)
    first_save = min(config.run.save_every or config.run.steps, folder.identity()["choices"]["schedule_steps"] or 1)
    if not folder.checkpoints.exists() and reached >= max(1, first_save):
        raise UserError(
            f"{folder.path} has results up to step {reached}, but {folder.checkpoints} is gone, so it cannot go on. "
            "Put that folder back, or choose another run.dir to start again."
        )
