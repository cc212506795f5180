"""`triga export`, `triga serve` and `triga.load_policy`: a policy without its trainer or its environment."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from triga import builders
from triga.builders import KEY_VARIABLE, Address, ExportOptions
from triga.config import Config, recipes, references
from triga.config.overrides import typed_keys
from triga.results import claims, exports, moves, progress, resume
from triga.results.folder import RunFolder, Step, is_checkpoint, read_state
from triga_envs import RunError, Spec, UserError
from triga_envs.errors import first_line


def export(target: str, to: str, step: Step, dtype: str, adapter: bool, overrides: Sequence[str]) -> None:
    folder = RunFolder(Path(target))
    with folder.holding(step) as step, moves.explaining_relative_paths(folder), claims.new_folder(Path(to)) as partial:
        config = resume.open_run(folder, overrides, _validate_policy, policy_only=True)
        write_export(config, folder.checkpoint(step), partial, ExportOptions(dtype, adapter))
    progress.say(f"Exported step {step} to {to}")


def _validate_policy(config: Config) -> None:
    """Check what a policy needs without its environment or its trainer."""
    recipes.validate_ranges(config)
    if faults := [*config.policy.validate(config), *config.engine.validate(config)]:
        raise UserError("\n".join(faults))


def write_export(config: Config, checkpoint: Path, folder: Path, options: ExportOptions) -> None:
    from triga.training.dither import WeightsAsRun

    spec = _trained_spec(config, checkpoint)
    settings = builders.policy(config).export(spec, WeightsAsRun(checkpoint), folder, options)
    if "kwargs" in settings:
        settings["kwargs"] = references.unresolved(settings["kwargs"], config.references, ("policy", "kwargs"))
    stored_spec, step = exports.spec_to_json(spec), read_state(checkpoint)["step"]
    exports.write_card(folder, policy=settings, spec=stored_spec, temperature=config.eval_temperature, step=step)


def serve(target: str, overrides: Sequence[str], host: str, port: int, api_key: str | None, step: Step = None) -> None:
    """Serve an export, a run's checkpoint, or a recipe's policy as it is built."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port {port} must be between 0 and 65535.")
    api_key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    if api_key == "":
        raise UserError(f"the key is empty. Give one in {KEY_VARIABLE}, or unset that and leave --api-key out.")
    with ExitStack() as reading:
        config, find_spec, trained = _open(target, overrides, reading, step)

        def load() -> tuple[Spec, Any, Any]:
            with reading:
                return (spec := find_spec()), *load_engine(config, spec, trained)

        builders.policy(config).serve(Address(host, port, api_key), load)


def load_policy(target: str, overrides: Sequence[str], step: Step) -> Any:
    """Return the policy of an export or a run, to be called in this process."""
    if not Path(target).expanduser().is_dir():
        raise UserError(f"there is no export or run at {target}.")
    with ExitStack() as reading:
        config, find_spec, trained = _open(target, overrides, reading, step)

        def load() -> tuple[Spec, Any, Any]:
            return (spec := find_spec()), *load_engine(config, spec, trained)

        def as_export() -> Path:
            if trained is None or not RunFolder(Path(target)).is_run():
                return Path(target).expanduser()
            folder = Path(reading.enter_context(TemporaryDirectory(prefix="triga_export_")))
            write_export(config, trained, folder, ExportOptions())
            return folder

        return builders.policy(config).for_inference(load, as_export)


def load_engine(config: Config, spec: Spec, trained: Path | None) -> tuple[Any, Any]:
    """Build the policy on one device, with the weights in `trained`, if any. Return it, and an engine around it."""
    from triga.device import Compute
    from triga.rollout.engine import HFEngine
    from triga.workers.roles import build_engine_policy, load_trained

    compute = Compute.detect(config.trainer.precision, gpu=True)
    policy = build_engine_policy(config, spec, compute)
    if trained:
        load_trained(policy, trained)
    return policy, HFEngine(config.engine, policy, compute)


def load_recipe(
    recipe: str, overrides: Sequence[str], step: Step, validate: Callable[[Config], None] = recipes.validate
) -> Config:
    """Load a recipe whose policy is to be used as it is built."""
    if step is not None:
        raise UserError(f"--step chooses among a run's checkpoints, and {recipe} is not a run.")
    resume.refuse_run_config(recipe)
    config = recipes.build(recipe, overrides)
    if config.run.init_from:
        raise UserError(f"leave out run.init_from, and name {config.run.init_from} in place of {recipe}.")
    validate(config)
    return config


def _open(
    target: str, overrides: Sequence[str], reading: ExitStack | None = None, step: Step = None
) -> tuple[Config, Callable[[], Spec], Path | None]:
    """Return a target's settings, a function that finds its `Spec`, and any folder with trained weights to load.

    A run's checkpoint is held until `reading` closes.
    """
    folder = RunFolder(Path(target))
    if card := exports.read_card(folder.path):
        if step is not None:
            raise UserError(f"--step chooses among a run's checkpoints, and {target} is an export.")
        config = recipes.load_export(card, overrides)
        typed = typed_keys(overrides)
        return (
            config,
            lambda: exports.spec_from_json(card["spec"]),
            builders.policy(config).open_export(folder.path, typed),
        )
    if folder.is_run():
        trained = folder.checkpoint((reading or ExitStack()).enter_context(folder.holding(step)))
        config = resume.open_run(folder, overrides, _validate_policy, policy_only=True)
        return config, lambda: _trained_spec(config, trained), trained
    if is_checkpoint(folder.path):
        raise UserError(f"{target} is one checkpoint. Name its run, and choose the checkpoint by its step.")
    if inner := folder.suggest_inner_run():
        raise UserError(f"{target} is neither an export nor a run. {inner}")
    if folder.path.is_dir() or (len(folder.path.parts) > 1 and not folder.path.exists()):
        raise UserError(
            f"{target} is neither an export nor a run. For a published checkpoint, name the recipe that has its "
            f"conventions: `triga serve RECIPE policy.path={target}`."
        )
    config = load_recipe(target, overrides, step)
    return config, lambda: builders.env(config).read_spec(), None


def _trained_spec(config: Config, trained: Path) -> Spec:
    from triga.runner import checkpoint

    spec = checkpoint.spec(trained) or builders.env(config).read_spec()
    if spec.action_ranges is not None:
        return spec
    if not config.env.scales_actions:
        return replace(spec, action_ranges=())
    try:
        return replace(spec, action_ranges=builders.env(config).read_spec().action_ranges)
    except (UserError, RunError) as error:
        raise UserError(
            f"{trained} lacks the bounds of its actions, and its environment could not give them: {first_line(error)}."
        ) from None
