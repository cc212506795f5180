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

from triga import seeds
from triga.device import Compute
from triga.policy import Decisions, Policy
from triga.ragged import Columns
from triga.run import files
from triga.training import ranks, sharding
from triga.training.memory import dummy_inputs
from triga_envs import RunError, Spec, UserError
from triga_envs.machine import cache_folder

log = logging.getLogger(__name__)

_DECISIONS = 3
_TOKENS = 24
"""The length of a made-up prompt, instruction or completion."""
_GRADIENT_SAMPLE = 4096
"""The most numbers that are kept of each parameter's gradient, since a second whole gradient might not fit."""
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}

Gaps = dict[str, float]
"""The mean distance of log-probs from the plain path's, in nats, and the relative distance of anything else."""


class Verdict(NamedTuple):
    role: str
    compute: str
    gaps: Gaps
    tolerance: float

    @property
    def faults(self) -> list[str]:
        return [f"{name}, by {gap:.2g}" for name, gap in self.gaps.items() if not gap <= self.tolerance]


_verdicts: list[Verdict] = []


def take_verdicts(worker: object = None) -> list[Verdict]:
    """Return this process's verdicts since the last call. It has the form of a call to a worker."""
    taken, _verdicts[:] = list(_verdicts), []
    return taken


def acting(policy: Policy, spec: Spec, compute: Compute) -> None:
    """Check two calls to `act`. The first is compiled and captured, and the second replays that on other inputs."""

    @torch.no_grad()
    def measure() -> Gaps:
        try:
            with compute.autocast(), _short_completions(policy, spec):
                calls = enumerate(("compiled decisions", "replayed decisions"))
                return {name: _acting_gap(policy, spec, compute.device, seed) for seed, name in calls}
        finally:
            policy.free_graphs()

    _judge("engine", policy, compute, measure, any_rank=bool)


def training(policy: Policy, spec: Spec, compute: Compute, backward: Callable[[Columns], Tensor]) -> None:
    """Check log-probs and their gradient. `backward` scores some inputs, adds a gradient, and returns the log-probs.

    Every rank must call it.
    """

    def scored(inputs: Columns) -> tuple[Tensor, Tensor]:
        logprobs = backward(inputs).detach()
        trained = (weight for weight in policy.parameters() if weight.requires_grad)
        samples = [_gradient_sample(weight).to(logprobs.device) for weight in trained]
        policy.zero_grad()
        return logprobs, torch.cat(samples)

    def measure() -> Gaps:
        with compute.autocast(), torch.no_grad():
            inputs = dummy_inputs.short_inputs(spec, policy, compute.device, _DECISIONS, _TOKENS)
        with _plain(policy):
            expected_logprobs, expected_gradient = scored(inputs)
        logprobs, gradient = scored(inputs)
        squares = torch.stack([(gradient - expected_gradient).square().sum(), expected_gradient.square().sum()])
        error, size = ranks.all_reduce_sum(squares.cpu()).sqrt().tolist()
        return {"log-probs": _logprob_gap(logprobs, expected_logprobs), "gradient": error / max(size, 1e-20)}

    _judge("trainer", policy, compute, measure, any_rank=lambda flag: bool(ranks.all_reduce_max(flag)))


def _judge(
    role: str, policy: Policy, compute: Compute, measure: Callable[[], Gaps], any_rank: Callable[[bool], bool]
) -> None:
    """Measure, unless the gaps are remembered. If one is too large, leave the compiled path."""
    compiler = policy.compiler
    if any_rank(not compiler.enabled):
        return
    file = _verdict_file(role, policy, compute)
    gaps = json.loads(file.read_bytes()) if file.exists() else None
    if any_rank(gaps is None):
        gaps = measure()
        if any_rank(not compiler.enabled):  # Compiling has failed, and has said so.
            return
        with suppress(RunError):
            files.write_atomically(file, json.dumps(gaps))
    assert gaps is not None
    verdict = Verdict(role, f"{compute.name}, {compute.dtype}", gaps, _TOLERANCES[compute.dtype])
    _verdicts.append(verdict)
    if any_rank(bool(verdict.faults)):
        compiler.enabled = compiler.captures = False
    if verdict.faults:
        log.warning(
            f"the compiled {role} disagrees with the plain one ({'; '.join(verdict.faults)}), so the run takes the "
            f"plain path, more slowly. `triga doctor --benchmark` gives a report. To check again, remove {file}."
        )


def _verdict_file(role: str, policy: Policy, compute: Compute) -> Path:
    machine = [compute.name, compute.dtype, torch.__version__, version("transformers"), version("triga")]
    weights = [(name, each.shape, each.dtype, each.requires_grad) for name, each in policy.named_parameters()]
    described = repr([role, ranks.count(), machine, type(policy), weights])
    return cache_folder() / "self_check" / f"{hashlib.sha256(described.encode()).hexdigest()[:16]}.json"


def _acting_gap(policy: Policy, spec: Spec, device: torch.device, seed: int) -> float:
    """Score the decisions again on the plain path, since rounding may have made its own draws differ.

    Where the policy has no log-probs to give, compare the actions themselves.
    """
    obs = policy.to_device(dummy_inputs.observations(spec, _DECISIONS, _TOKENS, seed), device)
    keys = seeds.key(seed, torch.arange(_DECISIONS)).to(device)
    with suppress(UserError, NotImplementedError):
        sampled = policy.act(obs, keys, 1.0)
        with _plain(policy):
            return _logprob_gap(sampled.tokens["logprob"], _scored_again(policy, sampled, device))
    chunks = policy.act(obs, keys, 0.0).chunks
    with _plain(policy):
        expected = policy.act(obs, keys, 0.0).chunks
    assert isinstance(chunks, Tensor) and isinstance(expected, Tensor)
    # The median passes over a gripper that rounding has flipped.
    return float((chunks - expected).abs().median() / expected.abs().mean().clamp(min=1e-6))


def _scored_again(policy: Policy, sampled: Decisions, device: torch.device) -> Tensor:
    inputs = policy.to_device(sampled.inputs, torch.device("cpu") if policy.scores_from_host else device)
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
def _short_completions(policy: Policy, spec: Spec) -> Iterator[None]:
    most = policy.max_tokens
    policy.max_tokens = most if spec.action_shape else min(most, _TOKENS)
    try:
        yield
    finally:
        policy.max_tokens = most
