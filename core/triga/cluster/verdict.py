"""Whether a plan fits in the memory of its GPUs and its nodes, and if it does not, the smallest change that would."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from triga import builders
from triga.cluster import estimate
from triga.cluster.estimate import Memory
from triga.cluster.placement import Plan, place
from triga.config import Config
from triga_envs import machine
from triga_envs.errors import UserError

_FAR_OVER = 1.5
"""The estimate is rough, so only a plan that needs this many times the memory is refused."""
_MEMORIES = {"A GPU": "cluster.gpu_gb", "A node's host memory": "cluster.host_gb"}
_CHANGES_THE_RESULT = ("policy.lora_rank", "rollout.groups", "replay.limit_gb")
_COST_OF_ANOTHER_RESULT = 3
"""A setting that changes the result counts as this many of those that only cost speed."""

Changes = Mapping[str, Any]


class _Limits(NamedTuple):
    """The bytes of a GPU and of a node's host memory. Either is 0 if it is not known."""

    gpu: float
    host: float

    def load(self, needs: Memory) -> float:
        """Return the largest share of a known limit that these needs take."""
        return max((need / limit for need, limit in zip(needs, self, strict=True) if limit), default=0)


def describe(config: Config, plan: Plan) -> str:
    """Return a line each for the GPUs and for the host's memory, and last the verdict."""
    needs, limits = _needs(config, plan), _limits(config, plan)
    if needs is None:
        return "Whether it fits cannot be told without that size."
    lines, unknown = [], []
    for (what, key), need, limit in zip(_MEMORIES.items(), needs, limits, strict=True):
        if need:
            lines.append(f"{what} needs about {need / 1e9:,.1f} GB" + (f", of {limit / 1e9:,.0f}." if limit else "."))
            unknown += [key] * (not limit)
    if limits.load(needs) > 1:
        verdict = f"It does not fit. {_advice(config, plan, limits)}"
    else:
        verdict = (
            f"It fits only if there is that much. To check, set {' and '.join(unknown)}." if unknown else "It fits."
        )
    return "\n".join([*lines, verdict])


def refuse_if_far_over(config: Config, plan: Plan) -> None:
    needs = _needs(config, plan)
    if needs and _limits(config, plan).load(needs) > _FAR_OVER:
        config.run.refuse_unless("too_large", f"this run would run out of memory.\n{describe(config, plan)}")


def _needs(config: Config, plan: Plan) -> Memory | None:
    size = builders.policy(config).footprint()
    return estimate.peak(config, plan, size) if size else None


def _limits(config: Config, plan: Plan) -> _Limits:
    gpu_gb, host_gb, is_here = config.cluster.gpu_gb, config.cluster.host_gb, plan.cluster.is_this_machine
    gpu = gpu_gb * 1e9 if gpu_gb else machine.gpu_bytes() * bool(plan.cluster.gpus)
    return _Limits(gpu, host_gb * 1e9 if host_gb else machine.host_bytes() * is_here)


def _advice(config: Config, plan: Plan, limits: _Limits) -> str:
    def fits(changes: Changes) -> bool:
        changed = _changed(config, changes)
        try:
            needs = None if any(changed.trainer.validate(changed)) else _needs(changed, place(changed, plan.cluster))
        except UserError:
            return False
        return needs is not None and limits.load(needs) <= 1

    changing = (*_CHANGES_THE_RESULT, *["env.num_envs"] * bool(config.rollout.horizon))  # It then sets the batch.
    ladders = {key: values for key, values in _ladders(config) if values}
    for keys in _smallest_first(list(ladders), changing):
        changes = {key: ladders[key][-1] for key in keys}
        if fits(changes):
            for key in reversed(keys):
                changes[key] = next(value for value in ladders[key] if fits(changes | {key: value}))
            typed = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
            altering = " and ".join(key for key in keys if key in changing)
            return f"It would with {typed}. " + (
                f"The result changes with {altering}." if altering else "That costs only speed."
            )
    return "No setting would mend that. Use more GPUs or nodes, or a smaller policy."


def _ladders(config: Config) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each setting that may save memory, with its values from the gentlest to the most drastic."""
    yield "trainer.microbatch_tokens", _halves(config.trainer.planned_tokens, least=256)
    yield "engine.batch_decisions", _halves(min(config.engine.batch_decisions, config.slots), least=1)
    yield "trainer.frozen_cache_gb", [0] if getattr(config.trainer, "frozen_cache_gb", 0) else []
    yield "env.num_envs", _halves(config.slots, least=max(config.slots // 16, config.rollout.group_size))
    if hasattr(config.env, "processes"):
        yield "env.processes", _halves(config.env.processes or min(config.slots, 8), least=1)
    yield "trainer.cpu_offload", [True] if getattr(config.trainer, "cpu_offload", None) is False else []
    yield "policy.lora_rank", [32] if getattr(config.policy, "lora_rank", None) == 0 else []
    if config.algorithm.replays:
        yield "replay.limit_gb", _halves(int(config.replay.limit_gb), least=1)
    if not config.rollout.horizon:
        yield "rollout.groups", _halves(config.rollout.groups, least=max(1, config.rollout.groups // 16))


def _halves(value: int, least: int) -> list[int]:
    return [half for shift in range(1, value.bit_length()) if (half := value >> shift) >= least]


def _smallest_first(keys: Sequence[str], changing: Sequence[str]) -> list[tuple[str, ...]]:
    subsets = (subset for count in range(1, len(keys) + 1) for subset in itertools.combinations(keys, count))
    return sorted(subsets, key=lambda own: sum(_COST_OF_ANOTHER_RESULT if key in changing else 1 for key in own))


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
    return config
