"""Holding the compiled path to the plain one, the first time that a model meets a card and a version of torch.

The gap between a sampler's log-probs and a trainer's cannot show a fault that both have.
"""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from triga import capabilities, seeds
from triga.compilation.compiler import Compiler
from triga.compilation.graphs import can_capture
from triga.compilation.training_graphs import TrainingGraphs
from triga.device import Compute
from triga.policy import Decisions, Policy
from triga.ragged import Columns, device_of, size
from triga.results import files
from triga.training import ranks, sharding
from triga.training.memory import dummy_inputs
from triga_envs import RunError, Spec, UserError
from triga_envs.machine import cache_folder

log = logging.getLogger(__name__)

_DECISIONS = 3
_TOKENS = 24
"""The length of a made-up text input, and the most that is sampled of a completion."""
_GRADIENT_SAMPLE = 4096
"""The most numbers that are kept of each parameter's gradient, since a second whole gradient might not fit."""
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}
_CAPTURE_FAILED = "capturing failed"

Gaps = dict[str, float]
"""The mean distance of log-probs from the plain path's, in nats, and the relative distance of anything else."""
Backward = Callable[[Columns, TrainingGraphs | None], Tensor]
"""Scores some inputs, with these graphs if any, adds a gradient, and returns the log-probs."""


class _Scored(NamedTuple):
    logprobs: Tensor
    gradient: Tensor


class CheckResult(NamedTuple):
    """What the self-check found for one role."""

    role: str
    compute: str
    gaps: Gaps
    tolerance: float
    failure: str = ""
    """For a report, whether compiling or capturing has failed, in the check or after it."""

    @property
    def faults(self) -> list[str]:
        return [f"{name}, by {gap:.2g}" for name, gap in self.gaps.items() if not gap <= self.tolerance]


class _Inconclusive(Exception):
    """The plain path's own numbers are not finite, so nothing can be held to them."""


_report: list[tuple[CheckResult, Compiler]] | None = None


def begin_report(worker: object = None) -> None:
    """Have this process measure even what it remembers, and keep the verdicts. It has the form of a worker's call."""
    global _report
    _report = []


def end_report(worker: object = None) -> list[CheckResult]:
    global _report
    entries, _report = _report or [], None
    verdicts = []
    for verdict, compiler in entries:
        if not compiler.captures:
            verdict = verdict._replace(failure=_CAPTURE_FAILED if compiler.enabled else "on the plain path")
        verdicts.append(verdict)
    return verdicts


def acting(policy: Policy, obs: Columns, compute: Compute) -> None:
    """Check two calls to `act` on a few of these. The first is compiled and captured, and the second replays that."""
    first, last = 0, size(obs) - 1
    calls = {"compiled decisions": [first, first, last], "replayed decisions": [last, last, first]}

    def gap(rows: list[int], seed: int) -> float:
        chosen = _rows(obs, rows)
        if seed:  # All may be of one group, and a replay must be seen to read its own frames.
            chosen |= {name: column.flip(1) for name, column in chosen.items() if name.endswith("image")}
        keys = seeds.key(seed, torch.arange(len(rows))).to(compute.device)
        return _acting_gap(policy, policy.to_device(chosen, compute.device), keys)

    @torch.no_grad()
    def measure() -> Gaps:
        try:
            with compute.autocast(), _short_completions(policy):
                return {name: gap(rows, seed) for seed, (name, rows) in enumerate(calls.items())}
        finally:
            capabilities.free_graphs(policy)

    _judge("engine", policy, compute, measure, any_rank=bool)


def training(policy: Policy, spec: Spec, compute: Compute, backward: Backward, *, tries_graphs: bool) -> bool:
    """Check log-probs and their gradient, and return whether CUDA graphs were seen to give them too.

    Every rank must call it.
    """
    may_capture = tries_graphs and can_capture(policy.compiler, compute.device)
    graphs = TrainingGraphs(policy.parameters(), compute, math.inf) if may_capture else None

    def scored(inputs: Columns, graphs: TrainingGraphs | None = None) -> _Scored:
        logprobs = backward(inputs, graphs).detach()
        trained = (weight for weight in policy.parameters() if weight.requires_grad)
        samples = [_gradient_sample(weight).to(logprobs.device) for weight in trained]
        policy.zero_grad()
        return _Scored(logprobs, torch.cat(samples))

    def measure() -> Gaps:
        with compute.autocast(), torch.no_grad():
            inputs = dummy_inputs.short_inputs(spec, policy, compute.device, _DECISIONS, _TOKENS)
        with _plain(policy):
            expected = scored(inputs)
        gaps = _training_gaps(scored(inputs, graphs), expected)
        if graphs and graphs.is_used and policy.compiler.enabled:
            scored(_in_reverse(inputs), graphs)  # The capture has other inputs, so a replay must read its own.
            replayed = _training_gaps(scored(inputs, graphs), expected)
            gaps |= {f"replayed {name}": gap for name, gap in replayed.items() if graphs.replays == 2}
        return gaps

    gaps = _judge("trainer", policy, compute, measure, lambda flag: bool(ranks.all_reduce_max(flag)), graphs)
    return may_capture and policy.compiler.captures and "replayed gradient" in gaps


def _training_gaps(scored: _Scored, expected: _Scored) -> Gaps:
    squares = [(scored.gradient - expected.gradient).square().sum(), expected.gradient.square().sum()]
    error, length = ranks.all_reduce_sum(torch.stack(squares).cpu()).sqrt().tolist()
    if ranks.all_reduce_max(not (math.isfinite(length) and expected.logprobs.isfinite().all())):
        raise _Inconclusive
    return {"log-probs": _logprob_gap(scored.logprobs, expected.logprobs), "gradient": error / max(length, 1e-20)}


def _in_reverse(inputs: Columns) -> Columns:
    return _rows(inputs, list(reversed(range(size(inputs)))))


def _rows(columns: Columns, rows: list[int]) -> Columns:
    return {name: column[torch.tensor(rows, device=device_of(column))] for name, column in columns.items()}


def _judge(
    role: str,
    policy: Policy,
    compute: Compute,
    measure: Callable[[], Gaps],
    any_rank: Callable[[bool], bool],
    graphs: TrainingGraphs | None = None,
) -> Gaps:
    """Return the gaps, as they are remembered or else measured. If one is too large, leave the compiled path."""
    compiler = policy.compiler
    if any_rank(not compiler.enabled):
        return {}
    # A small policy is quick to check, and its weights' shapes say little of its code.
    file = (
        _verdict_file(f"{role} with graphs" if graphs else role, policy, compute)
        if capabilities.autocast_weights(policy)
        else None
    )
    gaps, could_capture = _remembered(file), compiler.captures
    if any_rank(gaps is None):
        try:
            gaps = measure()
        except _Inconclusive:
            return {}
        if any_rank(not compiler.enabled):  # Compiling has failed, and has said so.
            gaps = {}
        elif file and compiler.captures == could_capture and not (graphs and graphs.has_failed):
            with suppress(RunError):
                files.write_atomically(file, json.dumps(gaps))
    verdict = CheckResult(role, f"{compute.name}, {compute.dtype}", gaps or {}, _TOLERANCES[compute.dtype])
    if _report is not None:
        _report.append((verdict._replace(failure=_CAPTURE_FAILED if graphs and graphs.has_failed else ""), compiler))
    if any_rank(bool(verdict.faults)):
        compiler.enabled = compiler.captures = False
    if verdict.faults:
        log.warning(
            f"the compiled {role} disagrees with the plain one ({'; '.join(verdict.faults)}), so the run takes the "
            "plain path, more slowly. `triga doctor --benchmark` checks again, and gives a report."
        )
    return verdict.gaps


def _remembered(file: Path | None) -> Gaps | None:
    if file and _report is None:
        with suppress(OSError, ValueError):
            return json.loads(file.read_bytes())
    return None


def _verdict_file(role: str, policy: Policy, compute: Compute) -> Path:
    machine = [compute.name, compute.dtype, torch.__version__, version("transformers"), version("triga")]
    weights = [(name, each.shape, each.dtype, each.requires_grad) for name, each in policy.named_parameters()]
    described = repr([role, ranks.count(), machine, type(policy), weights])
    return cache_folder() / "self_check" / f"{hashlib.sha256(described.encode()).hexdigest()[:16]}.json"


def _acting_gap(policy: Policy, obs: Columns, keys: Tensor) -> float:
    """Score sampled decisions again on the plain path, whose own draws may differ by a rounding.

    Compare the likeliest actions too if there are no log-probs, or if the policy is small. An untrained one's actions
    are so near zero that its log-probs would hide a fault.
    """
    gap = 0.0
    with suppress(UserError, NotImplementedError):
        sampled = policy.act(obs, keys, 1.0)
        with _plain(policy):
            expected = _scored_again(policy, sampled, keys.device)
        if sampled.tokens["logprob"].isnan().any() and expected.isnan().any():
            return _nan_gap(policy, obs, keys)
        gap = _logprob_gap(sampled.tokens["logprob"], expected)
        if capabilities.autocast_weights(policy):
            return gap
    chunks = policy.act(obs, keys, 0.0).chunks
    with _plain(policy):
        likeliest = policy.act(obs, keys, 0.0).chunks
    if not (isinstance(chunks, Tensor) and isinstance(likeliest, Tensor)):
        return gap
    if not likeliest.isfinite().all():
        raise _Inconclusive
    # The median passes over a gripper that rounding has flipped.
    distance = (chunks - likeliest).abs().median() / likeliest.abs().float().mean().clamp(min=1e-6)
    return max(float(distance.nan_to_num(math.inf)), gap)


def _nan_gap(policy: Policy, obs: Columns, keys: Tensor) -> float:
    """Judge sampled NaNs, which are the compiled path's fault only if the plain one samples none."""
    with _plain(policy):
        if policy.act(obs, keys, 1.0).tokens["logprob"].isnan().any():
            raise _Inconclusive
    return math.inf


def _scored_again(policy: Policy, sampled: Decisions, device: torch.device) -> Tensor:
    inputs = policy.to_device(sampled.inputs, policy.scoring_device(device))
    return policy.score(inputs, 1.0, False)["logprob"].values


def _logprob_gap(logprobs: Tensor, expected: Tensor) -> float:
    """A made-up action can be very unlikely, and then its rounding is as much larger."""
    gap = float((logprobs - expected).abs().mean())
    return gap / max(1.0, float(expected.abs().mean()) / 20) if math.isfinite(gap) else math.inf


def _gradient_sample(weight: Tensor) -> Tensor:
    step = max(1, weight.numel() // _GRADIENT_SAMPLE) | 1  # An odd step comes to every column of a usual matrix.
    if weight.grad is None:
        return torch.zeros(math.ceil(sharding.local(weight).numel() / step))
    return sharding.local(weight.grad).flatten()[::step].to(torch.float32, copy=True)


@contextmanager
def _plain(policy: Policy) -> Iterator[None]:
    was_enabled, policy.compiler.enabled = policy.compiler.enabled, False
    try:
        yield
    finally:
        policy.compiler.enabled = was_enabled


@contextmanager
def _short_completions(policy: Policy) -> Iterator[None]:
    most = policy.max_tokens
    policy.max_tokens = min(most, _TOKENS) if capabilities.packs_prefixes(policy) else most
    try:
        yield
    finally:
        policy.max_tokens = most
