"""The core's commands. They import torch as late as they can, so that a mistake is reported quickly."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from triga import builders
from triga.cluster import estimate, multinode
from triga.config import Config, TorchTrainerConfig, recipes
from triga.config.overrides import sweep, typed_keys
from triga.run import exports, files, progress, resume
from triga.run.folder import RunFolder, new_path
from triga.runtime.session import Session, session
from triga.runtime.stopping import Watchdog
from triga_envs.errors import RunError, UserError, suggest

log = logging.getLogger(__name__)


def train(recipe: str, overrides: Sequence[str], multirun: bool = False) -> None:
    """Train a recipe. A sweep checks all its runs first, and gives each a numbered folder inside `run.dir`."""
    variants = sweep(overrides) if multirun else [list(overrides)]
    try:
        configs = [resume.load(recipe, variant) for variant in variants]
    except UserError as error:
        multinode.abandon(error)
        raise
    fallback = new_path(recipe)
    with session(configs[0].cluster.wait_s) as cluster:
        if cluster is None:
            return
        plans = [cluster.plan(config) for config in configs]
        for number, (plan, config, variant) in enumerate(zip(plans, configs, variants, strict=True)):
            path = Path(config.run.dir) if config.run.dir else fallback
            folder = RunFolder(path / str(number) if multirun else path)
            config.run.dir = str(folder.path)
            if config.run.epochs:
                config.run.steps = _steps_for_epochs(config, "run.steps" in typed_keys(variant))
            with folder.claim():
                changes = resume.check(config, folder)
                for message in (*config.unused_keys(), *config.env.warnings(config)):
                    log.warning(message)
                if multirun:
                    progress.say(f"Run {number + 1} of {len(configs)}: {' '.join(variant)}")
                if folder.latest() != config.run.steps or folder.awaits_evaluation():
                    launch = cluster.launcher(plan, folder)
                    from triga.runner import supervisor

                    supervisor.train(config, folder, launch)
                elif changes:
                    log.warning(
                        f"the run has finished, so {changes[0].key} changes nothing. To go on, raise run.steps."
                    )
                progress.summarize(folder.metrics(), folder.path)


def _steps_for_epochs(config: Config, limited: bool) -> int:
    """Return the steps that `run.epochs` takes. `run.steps` limits them if it was typed, or under `smoke`."""
    tasks, groups = len(builders.env(config).read_spec().train), config.rollout.groups
    if tasks < groups:
        raise UserError(f"run.epochs: the {tasks} training tasks do not fill one step of rollout.groups={groups}.")
    steps = (config.run.epochs or 0) * (tasks // groups)
    return min(steps, config.run.steps) if limited or config.smoke else steps


def show_plan(recipe: str, overrides: Sequence[str]) -> None:
    config = recipes.load(recipe, overrides)
    with ExitStack() as stack:
        plan = Session(stack).plan(config, hypothetical=True)
    print(estimate.describe(config, plan))


def evaluate(target: str, overrides: Sequence[str]) -> None:
    """Evaluate a run's newest checkpoint, or a recipe's policy as it is built. Prints a summary as JSON."""
    folder = RunFolder(Path(target))
    if folder.path.is_dir():
        if card := exports.read_card(folder.path):
            fix = f"RECIPE policy.path={target}" if card["policy"].get("path") == "." else "RUN"
            raise UserError(f"{target} is an export, with no task. Use `triga eval {fix}`.")
        with folder.holding(None) as step, resume.explaining_relative_paths(folder):
            # A name of its own, so that the evaluations made in training stay as they are.
            name = f"step_{step}_{hashlib.sha256(os.fsencode(' '.join(overrides))).hexdigest()[:8]}"
            _evaluate(resume.open_run(folder, overrides), folder, step, name, overrides)
    elif len(folder.path.parts) > 1 and not folder.path.exists():
        runs = [str(path.parent) for path in folder.path.parent.glob("*/run.json")]
        raise UserError(f"there is no run folder or recipe file {target}. {suggest(target, runs)}".strip())
    else:
        config = recipes.load(target, overrides)
        folder = RunFolder(Path(config.run.dir) if config.run.dir else new_path(target))
        if folder.is_run():
            raise UserError(f"{folder.path} holds a run. To evaluate that, use `triga eval {folder.path}`.")
        with folder.claim():
            _evaluate(config, folder, None, "step_0", overrides)


def _evaluate(config: Config, folder: RunFolder, step: int | None, name: str, overrides: Sequence[str]) -> None:
    """Run one evaluation, and print its summary. It takes one device, unless the overrides place it."""
    if not config.env.rewarded:
        raise UserError(
            f"env={config.env.name} has no task. Export the run, and use `triga eval RECIPE policy.path=DIR`."
        )
    recipes.restrict_to_one_device(config, typed_keys(overrides))
    config.run.max_lag = 0
    for message in config.env.warnings(config):
        log.warning(message)
    config.trainer = TorchTrainerConfig(precision=config.trainer.precision)  # none is built, so none need be installed
    with session(config.cluster.wait_s) as cluster:
        if cluster is None:
            return
        launch = cluster.launcher(cluster.plan(config).without_trainer(), folder)
        from triga import bad_values
        from triga.runner import checkpoint, evaluation

        async def run() -> dict[str, Any]:
            with Watchdog(config.run):
                async with launch(config) as runtime:
                    if not runtime.spec.eval:
                        raise UserError("the environment has no held-out tasks to evaluate on.")
                    if step is not None:
                        await checkpoint.restore_engines(runtime, folder.checkpoint(step))
                    bad_value_log = bad_values.BadValueLog(runtime.spec, 0)
                    report, _ = await evaluation.evaluate(
                        config, runtime, step or 0, folder.recordings(name), bad_value_log
                    )
                    return report

        report = asyncio.run(run())
    progress.show_evaluation(report)
    summary = report | {"tasks": len(report["tasks"]), "episodes": report["count"], "file": None}
    try:
        summary["file"] = str(folder.write_evaluation(name, {"overrides": list(overrides)} | report))
    finally:  # The result is printed even if the folder cannot take it.
        print(files.to_json(summary))
    if report["means"].get("bad") == 1:
        raise RunError("every episode met a bad value, so these figures say nothing of the policy.")


def list_recipes() -> None:
    shipped = recipes.shipped().values()
    width = max(len(recipe.name) for recipe in shipped)
    for recipe in shipped:
        print(f"{recipe.name:<{width}}  {recipe.summary} Needs {recipe.needs}.")
