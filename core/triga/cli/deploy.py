"""`triga export` and `triga serve`: a policy without its trainer or its environment."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from triga import builders
from triga.builders import Address, ExportOptions
from triga.config import Config, recipes
from triga.config.overrides import typed_keys
from triga.run import exports, progress, resume
from triga.run.folder import RunFolder
from triga_envs import RunError, Spec, UserError
from triga_envs.errors import first_line

log = logging.getLogger(__name__)


def export(target: str, to: str, step: int | None, dtype: str, adapter: bool, overrides: Sequence[str]) -> None:
    folder = RunFolder(Path(target))
    with folder.holding(step) as step, resume.explaining_relative_paths(folder), exports.writing(Path(to)) as partial:
        config = resume.open_run(folder, overrides)
        from triga.training import store

        spec = _trained_spec(config, folder.checkpoint(step))
        tensors = store.JoinedTensors(store.load(folder.checkpoint(step), "policy"))
        settings = builders.policy(config).export(spec, tensors, partial, ExportOptions(dtype, adapter))
        stored_spec, temperature = exports.spec_to_json(spec), config.eval_temperature
        exports.write_card(partial, policy=settings, spec=stored_spec, temperature=temperature, step=step)
    progress.say(f"Exported step {step} to {to}")


def serve(target: str, overrides: Sequence[str], host: str, port: int, api_key: str | None) -> None:
    """Serve an export, a run's newest checkpoint, or a recipe's policy as it is built."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port {port} must be between 0 and 65535.")
    if api_key == "":
        raise UserError("--api-key is empty. Give a key, or leave the option out.")
    reading = ExitStack()
    config, find_spec, trained = _open(target, overrides, reading)

    def load() -> tuple[Spec, Any, Any]:
        from triga.device import Compute
        from triga.rollout.engine import HFEngine
        from triga.runtime.roles import build_engine_policy
        from triga.training import store

        spec, compute = find_spec(), Compute.detect(config.trainer.precision, gpu=True)
        policy = build_engine_policy(config, spec, compute)
        if trained:
            stored = store.load(trained, "policy")
            store.fill({name: p for name, p in policy.named_parameters() if name in stored} | policy.tensors(), stored)
        reading.close()
        return spec, policy, HFEngine(config.engine, policy, compute)

    with reading:
        builders.policy(config).serve(Address(host, port, api_key), load)


def _open(
    target: str, overrides: Sequence[str], reading: ExitStack | None = None
) -> tuple[Config, Callable[[], Spec], Path | None]:
    """Return a target's settings, a function that finds its `Spec`, and any folder with trained weights to load.

    A run's checkpoint is held until `reading` closes.
    """
    folder = RunFolder(Path(target))
    if card := exports.read_card(folder.path):
        config = recipes.load_export(card, overrides)
        typed = typed_keys(overrides)
        return (
            config,
            lambda: exports.spec_from_json(card["spec"]),
            builders.policy(config).open_export(folder.path, typed),
        )
    if folder.is_run():
        trained = folder.checkpoint((reading or ExitStack()).enter_context(folder.holding(None)))
        config = resume.open_run(folder, overrides)
        return config, lambda: _trained_spec(config, trained), trained
    if folder.path.is_dir() or (len(folder.path.parts) > 1 and not folder.path.exists()):
        raise UserError(
            f"{target} is neither an export nor a run. For a published checkpoint, name the recipe that has its "
            f"conventions: `triga serve RECIPE policy.path={target}`."
        )
    config = recipes.load(target, overrides)
    return config, lambda: builders.env(config).read_spec(), None


def _trained_spec(config: Config, trained: Path) -> Spec:
    from triga.runner import checkpoint

    spec = checkpoint.spec(trained) or builders.env(config).read_spec()
    if spec.action_ranges is not None:
        return spec
    if not config.env.scales_actions:
        return replace(spec, action_ranges=())
    try:  # Format 1 does not have them, but the environment still does.
        return replace(spec, action_ranges=builders.env(config).read_spec().action_ranges)
    except (UserError, RunError) as error:
        log.warning(f"the bounds of the actions could not be read from the environment: {first_line(error)}.")
        return spec
