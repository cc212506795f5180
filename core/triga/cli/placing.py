"""`placement=auto`, and the same advice from a finished run."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from triga.cluster import choice
from triga.cluster.costs import Costs
from triga.config import ALL_ROLES, Config, PlacementConfig, recipes
from triga.results import progress, resume
from triga.results.folder import RunFolder
from triga.workers.measured_costs import Trace
from triga.workers.session import Session
from triga_envs.errors import UserError
from triga_envs.machine import gpu_bytes

_FREE_SETTINGS = ("cluster.", "run.max_lag")
"""The settings that may differ from a run's, without changing what its calls cost."""


def check(config: Config, typed: Collection[str]) -> None:
    if config.placement.name == "auto":
        for key in (*ALL_ROLES, "take_turns"):
            if f"placement.{key}" in typed:
                raise UserError(
                    f"placement=auto places every role itself. Leave out placement.{key}, or placement=auto."
                )


def choose(config: Config, session: Session, folder: RunFolder) -> PlacementConfig:
    """Return the placement that is predicted to be the fastest."""
    cluster, config = session.cluster(config), _with_gpu_memory(config)
    options = choice.candidates(config, cluster)
    if len(options) == 1:
        progress.say(f"placement=auto: there is only {options[0].settings} to choose.")
        return options[0].placement
    costs = _costs_so_far(folder) or _costs_from_trial(config, options[0], session, folder)
    ranked = choice.rank(config, options, costs)
    progress.say(choice.explain(config, costs, ranked))
    return ranked[0][0].placement


def advise(folder: RunFolder, overrides: Sequence[str]) -> str:
    """Return the advice that a run's trace gives, for its own cluster or for the one that `overrides` describe."""
    if others := [override for override in overrides if not override.startswith(_FREE_SETTINGS)]:
        raise UserError(
            f"{others[0]} could change what the run's calls cost. With a run's folder, only cluster.* and run.max_lag "
            f"may be given. To plan other settings, name {folder.config_file}."
        )
    trace = Trace(folder.trace_file)
    costs = trace.costs(resume.stored_config(folder, policy_only=True))
    config = _with_gpu_memory(resume.stored_config(folder, overrides, policy_only=True))
    recipes.validate_ranges(config)
    cluster = trace.cluster.resized(config)
    options = choice.candidates(config, cluster)
    advice = choice.explain(config, costs, choice.rank(config, options, costs))
    if cluster.gpus and not trace.cluster.gpus:
        advice += "\nThe run had no GPU, so these are a CPU's costs. Expect others on GPUs."
    return advice


def _with_gpu_memory(config: Config) -> Config:
    return replace(config, cluster=replace(config.cluster, gpu_gb=config.cluster.gpu_gb or gpu_bytes() / 1e9 or None))


def _costs_so_far(folder: RunFolder) -> Costs | None:
    """Return the costs that a resumed run's own trace shows, if it shows any."""
    if folder.latest() is None:
        return None
    try:
        return Trace(folder.trace_file).costs(resume.stored_config(folder, policy_only=True))
    except UserError:
        return None


def _costs_from_trial(config: Config, candidate: choice.Candidate, session: Session, folder: RunFolder) -> Costs:
    from triga.runner import trial

    progress.say(f"placement=auto: timing a trial of two small steps and two whole ones, with {candidate.settings}.")
    tried = trial.settings(replace(config, placement=candidate.placement))
    with TemporaryDirectory(prefix="triga_trial_") as scratch:
        trial.write_trace(tried, session.launcher(session.plan(tried), folder), path := Path(scratch, "trace.json"))
        return Trace(path).costs(tried)
