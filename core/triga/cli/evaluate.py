"""`triga eval`: a checkpoint's evaluations, or those of a recipe's policy as it is built."""

import asyncio
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from triga import peers
from triga.cli import branching
from triga.config import Config, TorchTrainerConfig, recipes
from triga.config.overrides import typed_keys
from triga.results import exports, files, moves, progress, resume
from triga.results.folder import RunFolder, Step, new_path
from triga.results.report import page
from triga.results.report.runs import RunSummary
from triga.workers.session import session
from triga.workers.stopping import Watchdog
from triga_envs.errors import RunError, UserError, suggest
from triga_envs.output import Nonessential

Command = dict[str, Any]
"""What an evaluation's file says of how it was asked for: its `overrides`, and any `recipe`."""

_UNTRAINED = "step_0"


def evaluate(target: str, overrides: Sequence[str], step: Step = None) -> None:
    """Evaluate a run's checkpoint, or a recipe's policy as it is built. Prints a summary as JSON."""
    folder = RunFolder(Path(target))
    if peers.rlinf_weights(folder.path):
        raise UserError(
            f"{target} is a checkpoint of RLinf's, with no task. Use `triga eval RECIPE run.init_from={target}`. "
            "`triga from-rlinf` gives the recipe of the config that trained it."
        )
    if folder.path.is_dir():
        if exports.read_card(folder.path):
            raise UserError(f"{target} is an export, with no task. Use `triga eval RECIPE run.init_from={target}`.")
        with folder.holding(step) as step, moves.explaining_relative_paths(folder):
            # A name of its own, so that the evaluations made in training stay as they are.
            name = f"step_{step}_{hashlib.sha256(os.fsencode(' '.join(overrides))).hexdigest()[:8]}"
            _evaluate(resume.open_run(folder, overrides), folder, step, name, {"overrides": list(overrides)})
        with Nonessential(f"{folder.report_file} could not be written").attempt():
            page.write([RunSummary.read(folder)], folder.report_file)
    elif len(folder.path.parts) > 1 and not folder.path.exists():
        runs = [str(path) for path in RunFolder(folder.path.parent).inner_runs()]
        raise UserError(f"there is no run folder or recipe file {target}. {suggest(target, runs)}".strip())
    elif step is not None:
        raise UserError(f"--step chooses among a run's checkpoints, and {target} is not a run.")
    else:
        resume.refuse_run_config(target)
        config, typed = recipes.build(target, overrides), typed_keys(overrides)
        branching.look_at_source(config, None, typed)
        recipes.validate(config)
        folder = RunFolder(Path(config.run.dir) if config.run.dir else new_path(target))
        if folder.is_run():
            raise UserError(f"{folder.path} holds a run. To evaluate that, use `triga eval {folder.path}`.")
        with folder.claim():
            command = {"recipe": target, "overrides": list(overrides)}
            _check_vacant(config, folder, command)
            branching.take_weights(config, folder, typed)
            _evaluate(config, folder, None, _UNTRAINED, command)


def _check_vacant(config: Config, folder: RunFolder, command: Command) -> None:
    """Refuse to replace anything but what this very command has written before."""
    for place in (Path(name, _UNTRAINED) for name in ("", *config.eval.sets)):
        file = f"eval/{place}.json"
        with suppress(OSError, ValueError, AttributeError):
            if command.items() <= json.loads((folder.path / file).read_bytes()).items():
                continue
        folder.check_vacant([file, f"episodes/{place}"])


def _evaluate(config: Config, folder: RunFolder, step: int | None, name: str, command: Command) -> None:
    """Run the evaluations, and print their summary. They take one device, unless the overrides place them."""
    if not config.env.rewarded and not config.eval.sets:
        raise UserError(
            f"env={config.env.name} has no task. Name a simulator, as in `eval.sets.sim.env=libero "
            "eval.sets.sim.env.id=libero_goal`."
        )
    recipes.restrict_to_one_device(config, typed_keys(command["overrides"]))
    trainer = TorchTrainerConfig(precision=config.trainer.precision)  # None is built, so none need be installed.
    config = replace(config, run=replace(config.run, max_lag=0), trainer=trainer, trains=False)
    reports: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        # Those that have finished are kept even if a later one fails. That comes after the session, which takes stdout.
        stack.callback(_keep_and_show, reports, folder, name, command)
        cluster = stack.enter_context(session(config.cluster.wait_s))
        if cluster is None:
            return
        launch = cluster.launcher(cluster.plan(config).without_trainer(), folder)
        from triga import bad_values
        from triga.runner import checkpoint, evaluation
        from triga.workers import transfer

        trained_on = transfer.source_spec(config) if step is None else checkpoint.spec(folder.checkpoint(step))

        async def run() -> None:
            with Watchdog(config.run):
                async with launch(config) as runtime:
                    if not (eval_sets := evaluation.own_and_named(config, runtime)):
                        raise UserError("the environment has no held-out tasks to evaluate on.")
                    if step is not None:
                        await checkpoint.restore_engines(runtime, folder.checkpoint(step))
                    if trained_on:
                        transfer.check(trained_on, runtime.spec, config)
                    bad_value_log = bad_values.BadValueLog(runtime.spec, 0)
                    for each in eval_sets:
                        recordings = folder.recordings(each.place(name))
                        reports[each.name], _ = await evaluation.evaluate(
                            each, runtime, step or 0, recordings, bad_value_log
                        )

        asyncio.run(run())
    if any(report["means"].get("bad") == 1 for report in reports.values()):
        raise RunError("every episode met a bad value, so these figures say nothing of the policy.")


def _keep_and_show(reports: dict[str, dict[str, Any]], folder: RunFolder, stem: str, command: Command) -> None:
    """Write each report, and print one summary: that of the run's own evaluation, with the others under `sets`."""
    if not reports:
        return
    summaries = {}
    for name, report in reports.items():
        if name:
            progress.say(f"On {name}:")
        progress.show_evaluation(report)
        summaries[name] = report | {"tasks": len(report["tasks"]), "episodes": report["count"], "file": None}
    try:
        for name, report in reports.items():
            file = folder.write_evaluation(str(Path(name, stem)), command | report)
            summaries[name]["file"] = str(file)
    finally:  # The result is printed even if the folder cannot take it.
        own = summaries.pop("", None) or {"step": report["step"]}
        print(files.to_json(own | {"sets": summaries} if summaries else own))
