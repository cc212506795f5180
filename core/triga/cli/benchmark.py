"""`triga doctor --benchmark`: a recipe's compiled path against its plain one, as Markdown for a report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from triga.cli import branching, commands
from triga.config import Config
from triga.config.overrides import to_override, typed_keys
from triga.results import progress
from triga.results.folder import RunFolder
from triga.runner import trial
from triga.workers.session import session
from triga_envs import RunError, UserError


def benchmark(recipe: str, overrides: Sequence[str]) -> None:
    if taken := sorted({"policy.compile", "run.dir"} & {*typed_keys(overrides)}):
        raise UserError(f"the benchmark tries both paths, and keeps nothing. Leave out {taken[0]}.")
    with TemporaryDirectory(prefix="triga_benchmark_") as scratch:
        folder = RunFolder(Path(scratch))
        config = commands.load(recipe, [*overrides, to_override("run.dir", scratch)], folder.path)
        branching.take_weights(config, folder, typed_keys(overrides))
        with session(config.cluster.wait_s) as cluster:
            if cluster is None:
                return
            timings = []
            for is_compiled in (True, False):
                progress.say(f"Timing the {'compiled' if is_compiled else 'plain'} path.")
                tried = trial.settings(replace(config, policy=replace(config.policy, compile=is_compiled)))
                timings.append(trial.time_step(tried, cluster.launcher(cluster.plan(tried), folder)))
    compiled, plain = timings
    print("\n".join(_report(recipe, config, compiled, plain)))
    if any(verdict.faults or verdict.failure for verdict in compiled.verdicts):
        raise RunError("the compiled path failed here, so runs are slower. Please report the lines above.")


def _report(recipe: str, config: Config, compiled: trial.Timing, plain: trial.Timing) -> Iterator[str]:
    """The overrides are left out, since one may hold a secret."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("triga", "torch", "transformers"))
    yield f"{Path(recipe).name}, policy={config.policy.name}: {versions}."
    yield "\n| Self-check | On | Gap | Limit | Verdict |\n|---|---|---|---|---|"
    for verdict in compiled.verdicts:
        for name, gap in verdict.gaps.items():
            outcome = "ok" if gap <= verdict.tolerance else "WRONG"
            yield f"| The {verdict.role}'s {name} | {verdict.compute} | {gap:.1e} | {verdict.tolerance} | {outcome} |"
        if verdict.failure:
            yield f"| The {verdict.role} at the end | {verdict.compute} | | | {verdict.failure} |"
    if not compiled.verdicts:
        yield "| Nothing was checked | | | | |"
    yield f"\n| A step of {plain.decisions} decisions | Compiled | Plain | Compiled over plain |\n|---|---|---|---|"
    for title, figure in (
        ("Start and first two steps, seconds", "start_s"),
        ("Collecting, decisions a second", "collecting_rate"),
        ("Training, decisions a second", "training_rate"),
        ("Peak GPU memory, GB", "peak_gb"),
    ):
        ours, theirs = getattr(compiled, figure), getattr(plain, figure)
        if theirs:
            yield f"| {title} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} |"
