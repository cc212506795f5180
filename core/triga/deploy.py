"""`triga export` and `triga serve`: a policy without its trainer or its environment."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from triga import exports, progress, recipes
from triga.config import Address, Config, ExportOptions
from triga.folder import RunFolder
from triga.overrides import parse
from triga_envs import Spec, UserError


def export(target: str, to: str, step: int | None, dtype: str, adapter: bool, overrides: Sequence[str]) -> None:
    folder = RunFolder(Path(target))
    step = folder.choose(step)
    config = recipes.load(str(folder.config_file), overrides, stored=True)
    with exports.writing(Path(to)) as partial, folder.blaming_paths():
        from triga.training import store

        spec = _trained_spec(config, folder.checkpoint(step))
        tensors = store.Whole(store.load(folder.checkpoint(step), "policy"))
        settings = config.policy.export(config, spec, tensors, partial, ExportOptions(dtype, adapter))
        outline, temperature = exports.outline(spec), config.eval_temperature
        exports.write_card(partial, policy=settings, spec=outline, temperature=temperature, step=step)
    progress.say(f"Exported step {step} to {to}")


def serve(target: str, overrides: Sequence[str], host: str, port: int, api_key: str | None) -> None:
    """Serve an export, a run's newest checkpoint, or a recipe's policy as it is built."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port {port} must be between 0 and 65535.")
    if api_key == "":
        raise UserError("--api-key is empty. Give a key, or leave the option out.")
    config, find_spec, trained = _open(target, overrides)

    def load() -> tuple[Spec, Any, Any]:
        from triga.device import Compute
        from triga.engine import HFEngine
        from triga.scheduler.roles import build_policy
        from triga.training import store

        spec, compute = find_spec(), Compute.detect(config.trainer.precision, gpu=True)
        policy = build_policy(config, spec, compute)
        if trained:
            stored = store.load(trained, "policy")
            store.fill({name: p for name, p in policy.named_parameters() if name in stored} | policy.tensors(), stored)
        return spec, policy, HFEngine(config.engine, policy, compute)

    config.policy.serve(config, Address(host, port, api_key), load)


def _open(target: str, overrides: Sequence[str]) -> tuple[Config, Callable[[], Spec], Path | None]:
    """The settings, the environment's outline, and the folder with the tensors that replace the policy's own."""
    folder = RunFolder(Path(target))
    if card := exports.read_card(folder.path):
        config = recipes.load_export(card, overrides)
        typed = {parse(override).key_or_group for override in overrides}
        return config, lambda: exports.spec_of(card["spec"]), config.policy.reopen(folder.path, typed)
    if folder.is_run():
        trained = folder.checkpoint(folder.choose(None))
        config = recipes.load(str(folder.config_file), overrides, stored=True)
        return config, lambda: _trained_spec(config, trained), trained
    if folder.path.is_dir() or (len(folder.path.parts) > 1 and not folder.path.exists()):
        raise UserError(
            f"{target} is neither an export nor a run. For a published checkpoint, name the recipe that has its "
            f"conventions: `triga serve RECIPE policy.path={target}`."
        )
    config = recipes.load(target, overrides)
    return config, lambda: config.env.peek(config), None


def _trained_spec(config: Config, trained: Path) -> Spec:
    from triga import checkpoint

    return checkpoint.spec(trained) or config.env.peek(config)
