"""`triga train`, `plan` and `recipes`. They import torch as late as they can, so that a mistake is reported quickly."""

import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from triga import builders
from triga.cli import branching, placing
from triga.cluster import estimate, multinode, verdict
from triga.config import Config, recipes
from triga.config.overrides import sweep, typed_keys
from triga.results import progress, resume
from triga.results.folder import RunFolder, new_path
from triga.results.report import advice, page
from triga.results.report.runs import RunSummary
from triga.workers.session import Session, session
from triga_envs.errors import UserError
from triga_envs.output import Nonessential

log = logging.getLogger(__name__)


def train(recipe: str, overrides: Sequence[str], multirun: bool = False) -> None:
    """Train a recipe. A sweep checks all its runs first, and gives each a numbered folder inside `run.dir`."""
    variants = sweep(overrides) if multirun else [list(overrides)]
    fallback = new_path(recipe)
    try:
        configs = [
            load(recipe, variant, fallback, str(number) if multirun else "") for number, variant in enumerate(variants)
        ]
    except UserError as error:
        multinode.abandon(error)
        raise
    folders = [RunFolder(Path(str(config.run.dir))) for config in configs]
    with session(configs[0].cluster.wait_s) as cluster:
        if cluster is None:
            return
        for config, folder in zip(configs, folders, strict=True):
            plan = cluster.plan(config)  # A run that cannot be placed is refused before any starts.
            if config.placement.name != "auto" and not folder.has_results():
                verdict.refuse_if_far_over(config, plan)
        for number, (config, variant, folder) in enumerate(zip(configs, variants, folders, strict=True)):
            with folder.claim():
                if multirun:
                    progress.say(f"Run {number + 1} of {len(configs)}: {' '.join(variant)}")
                _train_one(config, recipe, typed_keys(variant), folder, cluster)
                _conclude(folder)
    if len(parents := {folder.path.parent for folder in folders}) == 1 and len(folders) > 1:
        with Nonessential("the sweep's report could not be written").attempt():
            progress.say(f"The sweep's report is {page.write_for([str(parents.pop())])[0]}")


def _train_one(config: Config, recipe: str, typed: Collection[str], folder: RunFolder, cluster: Session) -> None:
    """Train in a folder that the caller has claimed, unless the run in it has finished."""
    if not folder.is_run():
        folder.check_vacant()
    branching.take_weights(config, folder, typed)
    if config.run.epochs and not _keeps_its_length(config, folder):
        config = replace(config, run=replace(config.run, steps=_steps_for_epochs(config, "run.steps" in typed)))
    changes = resume.check(config, folder)
    for message in config.unused_keys():
        log.warning(message)
    if folder.is_finished(config.run.steps):
        progress.say(f"The run in {folder.path} has already finished.")
        return
    choices = resume.earlier_choices(config, folder, changes)
    if config.placement.name == "auto":
        choices = replace(choices, placement=placing.choose(config, cluster, folder))
    launch = cluster.launcher(cluster.plan(choices.applied_to(config)), folder)
    from triga.runner import supervisor

    supervisor.train(config, recipe, choices, folder, launch)


def _keeps_its_length(config: Config, folder: RunFolder) -> bool:
    """Whether a stored run goes on with the epochs and the steps that it had."""
    stored = folder.identity()["settings"] if folder.has_results() else {}
    return (stored.get("run.epochs"), stored.get("run.steps")) == (config.run.epochs, config.run.steps)


def load(recipe: str, overrides: Sequence[str], fallback: Path, subfolder: str = "") -> Config:
    """Load and check one run's settings. Its folder is `subfolder` of `run.dir`, or else of `fallback`."""
    config, typed = resume.load(recipe, overrides, fallback, subfolder), typed_keys(overrides)
    if implied := branching.implied_overrides(config, RunFolder(Path(str(config.run.dir)))):
        config = resume.load(recipe, [*implied, *overrides], fallback, subfolder)
    placing.check(config, typed)
    branching.look_at_source(config, RunFolder(Path(str(config.run.dir))), typed)
    recipes.validate(config)
    return config


def _conclude(folder: RunFolder) -> None:
    progress.summarize(folder)
    with Nonessential("no advice could be given").attempt():
        for text in advice.warnings(RunSummary.read(folder)):
            progress.say(f"advice: {text}")


def _steps_for_epochs(config: Config, limited: bool) -> int:
    """Return the steps that `run.epochs` takes. `run.steps` limits them if it was typed, or under `smoke`."""
    tasks, groups = len(builders.env(config).read_spec().train), config.rollout.groups
    if tasks < groups:
        raise UserError(f"run.epochs: the {tasks} training tasks do not fill one step of rollout.groups={groups}.")
    steps = (config.run.epochs or 0) * (tasks // groups)
    return min(steps, config.run.steps) if limited or config.smoke else steps


def show_plan(recipe: str, overrides: Sequence[str]) -> None:
    """Print a recipe's plan, or for a run's folder, the placements that its trace recommends."""
    if recipe not in recipes.shipped() and (folder := RunFolder(Path(recipe).expanduser())).is_run():
        print(placing.advise(folder, overrides))
        return
    config = load(recipe, overrides, new_path(recipe))
    with ExitStack() as stack:
        plan = Session(stack).plan(config, hypothetical=True)
    print(estimate.describe(config, plan))
    if config.placement.name == "auto":
        print("\nplacement=auto chooses after a trial, when the run starts. This is the plan of placement=collocated.")
    print(f"\n{verdict.describe(config, plan)}".rstrip())


def list_recipes() -> None:
    shipped = recipes.shipped().values()
    width = max(len(recipe.name) for recipe in shipped)
    for recipe in shipped:
        print(f"{recipe.name:<{width}}  {recipe.summary} Needs {recipe.needs}.")
