"""Plain warnings about a run, each with the key that helps."""

from collections.abc import Iterator
from statistics import fmean

from triga.run.report.runs import Run


def _late(values: list[float]) -> float:
    """Return the mean of the last quarter."""
    return fmean(values[-max(1, len(values) // 4) :]) if values else 0.0


def warnings(run: Run) -> Iterator[str]:
    settings = run.settings
    if (flat := _late(run.values("flat_groups"))) > 0.5:
        solved = _late(run.values("success")) > 0.5
        cause = "The tasks have become easy: add harder ones, or" if solved else "Raise rollout.temperature, or"
        yield (
            f"{flat:.0%} of recent groups are flat: their episodes all earn the same, and teach nothing. {cause} raise "
            "rollout.group_size, or replace flat groups with algorithm.resample_rounds."
        )
    if (cut := _late(run.values("cut_off"))) > 0.2 and settings.get("reward.answer") != "whole":
        limit = settings.get("rollout.max_new_tokens")
        yield f"{cut:.0%} of recent answers are cut off. Raise rollout.max_new_tokens, which is {limit}."
    gaps = run.values("logprob_gap")
    early, late = _late(gaps[::-1]), _late(gaps)
    if late > max(2 * early, 1e-3):
        fix = "Lower run.max_lag" if settings.get("run.max_lag") else "Try trainer.precision=float32"
        yield (
            f"The gap between the sampler's and the trainer's log-probs has grown from {early:.2g} to {late:.2g}. "
            f"{fix}, or correct for it with algorithm.importance_cap=2."
        )
    apart = settings.get("placement.name") == "disaggregated" or settings.get("placement.trainer")
    for role in ("trainer", "engine") if apart else ():  # roles that share a device are meant to wait for each other
        if (shares := run.values(f"perf/{role}_busy")) and (busy := _late(shares)) < 0.3:
            overlap = "" if settings.get("run.max_lag") else ", or overlap the phases with run.max_lag=1"
            yield f"The {role} is idle {1 - busy:.0%} of the time. Shrink placement.{role}{overlap}."
