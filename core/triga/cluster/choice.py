"""Choosing a placement: the candidates for a cluster, which of them fit in memory, and which is the fastest."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from triga import builders
from triga.cluster import estimate
from triga.cluster.costs import Costs, StepTime, predict, turns
from triga.cluster.placement import Cluster, Plan, place, spans
from triga.config import ROLES, Config, PlacementConfig, eval_sets
from triga_envs.errors import UserError, counted

_MOST_SHARES = 16
"""A large cluster is divided among the roles in this many equal parts."""
_ROWS_SHOWN = 6


class Candidate(NamedTuple):
    """A placement that `placement=auto` considers, with its plan and the memory that it needs."""

    placement: PlacementConfig
    plan: Plan
    gpu_gb: float
    """What its fullest GPU is estimated to hold. It is 0 if the policy's size is not known."""

    @property
    def settings(self) -> str:
        """The overrides that choose it."""
        given = [f"placement.{role}={place}" for role in ROLES if (place := getattr(self.placement, role))]
        return " ".join([f"placement={self.placement.name}", *given])


def candidates(config: Config, cluster: Cluster) -> list[Candidate]:
    """Return the placements that are valid, and that fit in `cluster.gpu_gb` if that is set. The simplest is first."""
    size, valid, refusals = builders.policy(config).footprint(), [], []
    for placement in _placements(config, cluster):
        placed = replace(config, placement=placement)
        try:
            plan = place(placed, cluster)
        except UserError as refusal:
            refusals.append(refusal)
        else:
            valid.append(Candidate(placement, plan, estimate.peak(placed, plan, size).gpu / 1e9 if size else 0))
    if not valid:
        raise refusals[0]
    limit = config.cluster.gpu_gb
    if fitting := [each for each in valid if limit is None or each.gpu_gb <= limit]:
        return fitting
    least = min(valid, key=lambda each: each.gpu_gb)
    raise UserError(
        f"no placement fits in cluster.gpu_gb={limit:g}. The smallest is {least.settings}, which is estimated to need "
        f"{least.gpu_gb:.1f} GB. Use more GPUs, offloading or LoRA, or give those settings to try it all the same."
    )


def rank(config: Config, options: Sequence[Candidate], costs: Costs) -> list[tuple[Candidate, StepTime]]:
    """Return each candidate with its predicted times, the fastest first."""
    return sorted(((each, predict(config, each.plan, costs)) for each in options), key=lambda pair: pair[1].step)


def explain(config: Config, costs: Costs, ranked: Sequence[tuple[Candidate, StepTime]]) -> str:
    """Say what was measured, what is predicted for the best placements, and what limits the first of them."""
    measured = [("role", "time a call", "plus, for each decision")]
    for role, cost in zip(ROLES, (costs.trainer, costs.engine, costs.env), strict=True):
        measured.append((role, _duration(cost.fixed_s), _duration(cost.row_s)))
    shown = [*ranked[:_ROWS_SHOWN], *(pair for pair in ranked[_ROWS_SHOWN:] if pair[0].placement.name == "collocated")]
    predicted: list[Sequence[str]] = [("step", "collect", "train", "sync and switch", "GB a GPU", "settings")]
    for each, times in shown:
        predicted.append((*map(_duration, times), f"{each.gpu_gb:.1f}" if each.gpu_gb else "-", each.settings))
    (best, times), limit = ranked[0], config.cluster.gpu_gb
    memory = f"that fit in {limit:.0f} GB" if limit else "(set cluster.gpu_gb to leave out those that would not fit)"
    if best.plan.overlaps(config):
        slower = "training" if times.train > times.collect else "collecting"
        why = f"collecting and training overlap, and {slower} sets the pace"
    else:
        why = "the roles take turns" + ("" if config.run.max_lag else ". With run.max_lag=1 they could overlap")
    sections = [
        [
            f"A step collects {costs.collected:,.0f} decisions in {turns(config, costs):,.0f} turns.",
            *estimate.table(measured),
        ],
        [f"The fastest of {counted(len(ranked), 'placement')} {memory}:", *estimate.table(predicted)],
        [f"The best is {best.settings}, at {_duration(times.step)} a step. There {why}."],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _placements(config: Config, cluster: Cluster) -> Iterator[PlacementConfig]:
    """Yield the trainer on every GPU, or on the last few, with the engines and simulators together or apart."""
    yield PlacementConfig("collocated")
    total, width = cluster.gpus, config.engine.tensor_parallel
    share = width * max(1, total // (width * _MOST_SHARES))
    cuts, env_on_gpu = range(share, total, share), eval_sets.any_env_uses_gpu(config)

    def gpus(start: int, stop: int) -> str:
        return spans(range(start, stop))

    for cut in cuts:
        yield PlacementConfig("disaggregated", gpus(cut, total), gpus(0, cut), gpus(0, cut) if env_on_gpu else None)
    if env_on_gpu:
        for cut in cuts:
            yield PlacementConfig("hybrid", gpus(0, total), gpus(0, cut), gpus(cut, total))
        for first, second in itertools.combinations(cuts, 2):
            yield PlacementConfig("disaggregated", gpus(second, total), gpus(0, first), gpus(first, second))


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"
