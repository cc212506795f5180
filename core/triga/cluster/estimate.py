"""What `triga plan` prints: a plan's workers, its batch sizes, and the memory that each role needs in each phase."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from triga import builders, teacher
from triga.builders import Footprint
from triga.cluster.placement import Plan, spans
from triga.config import Config
from triga.config.algorithm import RecapConfig
from triga.config.algorithm.off_policy import REPLAY_MINIBATCH, OffPolicyConfig
from triga_envs import Spec
from triga_envs.errors import counted
from triga_envs.machine import cpu_count

PHASES = ("collect", "train", "sync")

_PROCESS = 0.4e9
_CUDA_CONTEXT = 0.6e9
_LENGTH_PADDING = 1.5
"""The largest factor by which the compiled path pads the length of a KV cache."""
_CORES_A_WORKER = 8
"""The cores that an env worker is assumed to have, unless it is on this machine."""
_SHARE_AFTER_FIRST_SCENE = 0.6
"""The share of a simulator's GPU memory that it takes only as it comes to further tasks."""


class Memory(NamedTuple):
    """The bytes that one worker needs."""

    gpu: float
    host: float


class _Needs(NamedTuple):
    """The bytes of one worker's tensors, in one phase."""

    held: float
    """What stays on its device between calls, unless it sleeps: its weights, and any optimiser."""
    working: float
    """The bytes that the phase adds on the worker's device."""
    host: float = 0


def memory(config: Config, plan: Plan, size: Footprint, role: str, phase: str) -> Memory:
    """Estimate the memory of one worker of a role, in one of the `PHASES`."""
    on_gpu = bool(plan.by_role[role][0].gpus)
    if role == "env":
        slots = math.ceil(config.slots / len(plan.by_role[role]))
        cores = max(1, cpu_count() // len(plan.by_role[role])) if plan.cluster.is_this_machine else _CORES_A_WORKER
        simulators = builders.env(config).host_bytes(slots, cores, on_gpu)
        collected = _collector_bytes(config, plan, size, phase)
        scenes = builders.env(config).gpu_bytes(slots, cores)
        return Memory(_CUDA_CONTEXT + scenes if on_gpu else 0, _PROCESS + simulators + collected)

    precision = config.trainer.precision
    bytes_per_element = 2 if precision.endswith("16") or (precision == "auto" and on_gpu) else 4
    if role == "engine":
        needs = _engine_needs(config, plan, size, phase, bytes_per_element)
        asleep = phase == "train" and role in plan.sleepers
    elif role == "teacher":
        needs = _teacher_needs(config, plan, size, phase, bytes_per_element)
        asleep = phase != "collect" and role in plan.sleepers and not plan.in_process
    else:
        needs = _trainer_needs(config, plan, size, phase, bytes_per_element)
        asleep = phase == "collect" and role in plan.sleepers and not plan.in_process
    device = needs.working if asleep else needs.held + needs.working
    host = needs.host
    if role in plan.sleepers and not plan.in_process:
        host += needs.held  # The memory that it sleeps in is kept while it is awake.
    has_own_process = role == "trainer" or not plan.in_process
    process, context = (_PROCESS, _CUDA_CONTEXT) if has_own_process else (0, 0)
    return Memory(context + device, process + host) if on_gpu else Memory(0, process + device + host)


def _engine_needs(config: Config, plan: Plan, size: Footprint, phase: str, bytes_per_element: int) -> _Needs:
    shares_weights = plan.in_process and not plan.overlaps(config)
    if shares_weights:  # Under mixed precision, it has a 16-bit copy of the weights that train.
        weights: float = bytes_per_element * size.trainable if bytes_per_element < 4 else 0
    else:
        weights = bytes_per_element * (size.trainable + size.frozen) / config.engine.tensor_parallel
    if not plan.in_process:
        weights += bytes_per_element * size.engine_only
    # A standalone engine pages its cache, and needs room for only one decision.
    decisions = 1 / config.engine.tensor_parallel if config.engine.standalone else _decisions_at_once(config, plan)
    cache = bytes_per_element * size.cache_per_decision * decisions
    if phase == "collect":
        return _Needs(weights, cache)
    compiled = bool(plan.by_role["engine"][0].gpus) if config.policy.compile is None else config.policy.compile
    working = cache if plan.in_process and compiled else 0  # CUDA graphs hold their memory until the engine sleeps.
    if phase == "sync" and not shares_weights:
        working += 2 * _bucket_bytes(config, size)  # It also converts what it gets.
    return _Needs(weights, working)


def _teacher_needs(config: Config, plan: Plan, size: Footprint, phase: str, bytes_per_element: int) -> _Needs:
    """`size` is the teacher's own. It keeps no activations, so a pass needs about what a decision's cache does."""
    weights = bytes_per_element * (size.trainable + size.frozen + size.engine_only)
    decisions = _decisions_at_once(config, plan)
    if config.collecting.teacher_scores:
        decisions = min(decisions, max(1, config.teacher.microbatch_tokens // size.tokens))
    return _Needs(weights, bytes_per_element * size.cache_per_decision * decisions if phase == "collect" else 0)


def _teacher_size(config: Config) -> Footprint | None:
    return builders.policy(teacher.settings(config).config).footprint()


def _trainer_needs(config: Config, plan: Plan, size: Footprint, phase: str, bytes_per_element: int) -> _Needs:
    rank = builders.trainer(config).rank_memory(size, len(plan.by_role["trainer"]), bytes_per_element)
    if plan.in_process:  # It then holds those too, for the engine.
        rank = replace(rank, device=rank.device + bytes_per_element * size.engine_only)
    if config.algorithm.replays:
        rank = replace(rank, host=rank.host + config.replay.limit_gb * 1e9)
    if phase == "train":
        # A rank holds its share of the batch twice while it joins the collectors' parts.
        share = 2 * size.batch_bytes / len(plan.by_role["trainer"])
        return _Needs(rank.device, rank.device_update, rank.host + rank.host_update + share)
    sends_weights = phase == "sync" and not plan.in_process
    return _Needs(rank.device, _bucket_bytes(config, size) if sends_weights else 0, rank.host)


def _collector_bytes(config: Config, plan: Plan, size: Footprint, phase: str) -> float:
    """Return the frames and tokens that an env worker holds outside the object store.

    Its share of a batch is there three times while it is put in order. Under lag, later steps' episodes wait beside it.
    """
    copies = 3 * (phase == "collect") + (config.run.max_lag if config.streams or plan.in_process else 0)
    return copies * size.batch_bytes / len(plan.by_role["env"])


def object_store_bytes(config: Config, plan: Plan, size: Footprint) -> dict[int, float]:
    """Return what Ray's object store holds on each node: its collectors' share of the batches that are in use.

    The last step's may not yet have been freed, and under a horizon `run.max_lag` more are collected ahead.
    """
    ahead = config.run.max_lag if plan.overlaps(config) and not config.streams else 0
    each = 0 if plan.in_process else (2 + ahead) * size.batch_bytes / len(plan.by_role["env"])
    return {node: each * count for node, count in Counter(placed.node for placed in plan.by_role["env"]).items()}


def _bucket_bytes(config: Config, size: Footprint) -> float:
    """Return what weight sync adds to a worker. A bucket is held twice, and a larger tensor goes alone."""
    return max(min(config.trainer.bucket_mb * 2**20, 8 * size.trainable), 4 * size.largest_tensor)


def _decisions_at_once(config: Config, plan: Plan) -> int:
    """Return the most decisions in an engine's call. Under lag it merges those of all its collectors."""
    by_engine: Counter[int] = Counter()
    for shard in plan.env_shards:
        so_far, slots = by_engine[shard.engine], len(shard.slots)
        by_engine[shard.engine] = so_far + slots if config.streams else max(so_far, slots)
    return min(config.engine.batch_decisions, max(by_engine.values()))


def reserved_bytes(config: Config, plan: Plan, spec: Spec) -> float:
    """Estimate what others will come to take on a trainer's GPU, after it has measured the memory that is free."""
    envs = plan.by_role["env"]
    cores = cpu_count() if plan.in_process else _CORES_A_WORKER
    scenes = builders.env(config).gpu_bytes(math.ceil(config.slots / len(envs)), cores)
    neighbours = (sum(bool({*env.devices} & {*rank.devices}) for env in envs) for rank in plan.by_role["trainer"])
    later_scenes = max(neighbours, default=0) * scenes * _SHARE_AFTER_FIRST_SCENE
    return later_scenes + (_collecting_bytes(config, plan, spec) if plan.in_process else 0)


def _collecting_bytes(config: Config, plan: Plan, spec: Spec) -> float:
    """Estimate the GPU memory that collecting keeps in the trainer's process, beyond the engine's weights."""
    size = builders.policy(config).footprint()
    if size is None:
        return 0
    padded_rows = 1 << (_decisions_at_once(config, plan) - 1).bit_length()
    cache = (
        (4 if config.trainer.precision == "float32" else 2) * size.cache_per_decision * padded_rows * _LENGTH_PADDING
    )
    batch = 0 if spec.device == "cpu" else 2 * size.batch_bytes  # It is held twice while it is put in order.
    return cache + batch


def describe(config: Config, plan: Plan) -> str:
    cluster, trainer = plan.cluster, config.trainer
    size = builders.policy(config).footprint()
    gpus = counted(cluster.gpus_per_node, "GPU") if cluster.gpus else "no GPU"
    if cluster.gpus and cluster.nodes > 1:
        gpus += " each"
    runtime = "in one process" if plan.in_process else "on Ray"
    title = f"placement={config.placement.name} on {counted(cluster.nodes, 'node')} with {gpus}, {runtime}."
    sections = [[title], table(_placement_rows(plan)), list(_timing(config, plan)), table(_batches(config, plan))]
    if size is None:
        sections.append([f"Memory is not estimated: the size of policy={config.policy.name} could not be read."])
    else:
        frozen = size.frozen + size.engine_only
        parameters = f"{size.trainable / 1e6:,.2f} M trainable and {frozen / 1e6:,.0f} M frozen parameters"
        sections.append([f"Estimated GB a worker, for about {parameters}:", *table(_memories(config, plan, size))])
        sections[-1] += _notes_on_memory(config)
        if config.engine.standalone:
            sections[-1].append("The engine's is the least. It fills engine.memory_fraction of a GPU with its cache.")
        measures = None in (trainer.microbatch_tokens, trainer.gradient_checkpointing)
        if plan.by_role["trainer"][0].gpus and measures and config.algorithm.shards_policy:
            recomputed = ", with every layer recomputed" if trainer.may_recompute else ""
            sections[-1].append(
                f"This assumes micro-batches of {trainer.planned_tokens} tokens{recomputed}. "
                "The trainer measures its GPU at start-up, and uses the rest to go faster."
            )
    return "\n\n".join("\n".join(lines) for lines in sections)


def _notes_on_memory(config: Config) -> Iterator[str]:
    if config.algorithm.replays:
        yield f"Each trainer rank is counted with a full replay buffer: replay.limit_gb={config.replay.limit_gb:g}."
    second = "reward model" if config.reward_model else "teacher"
    if config.has_teacher_role and (size := _teacher_size(config)):
        yield f"The {second} has about {(size.trainable + size.frozen + size.engine_only) / 1e6:,.2f} M parameters."
    elif config.has_teacher_role:
        yield f"The {second} is not counted, because its size could not be read."


def _placement_rows(plan: Plan) -> Iterator[Sequence[str]]:
    """Yield a row for each role and run of nodes that look alike."""
    yield "role", "ranks", "nodes", "GPUs in each node", "workers a node"
    for role in plan.by_role:
        nodes = [list(workers) for _, workers in itertools.groupby(plan.by_role[role], lambda placed: placed.node)]
        for pattern, alike in itertools.groupby(nodes, lambda workers: [placed.gpus for placed in workers]):
            workers = [placed for node in alike for placed in node]
            listed = " ".join(spans(gpus) for gpus in pattern) if any(pattern) else "cpu"
            yield (
                role,
                spans([s.rank for s in workers]),
                spans(sorted({s.node for s in workers})),
                listed,
                str(len(pattern)),
            )


def _timing(config: Config, plan: Plan) -> Iterator[str]:
    behind = f"at most {counted(config.run.max_lag, 'version')} behind"
    if config.env.calls_policy:
        yield "Clients are answered while the trainer works. A step takes all the episodes that have ended."
    elif plan.overlaps(config):
        yield f"Collection overlaps training, {behind}."
    elif config.streams:
        yield f"Collection and training take turns. Open episodes pause for the trainer, and are {behind}."
    elif plan.sleepers and not plan.in_process:
        yield f"Collection and training take turns. Asleep in the other's phase: {', '.join(plan.sleepers)}."
    else:
        hint = "" if plan.sleepers or plan.in_process else " Setting run.max_lag=1 would overlap them."
        yield f"Collection and training take turns, and nothing sleeps.{hint}"
    if plan.in_process:
        rounded = bool(plan.by_role["engine"][0].gpus) and config.trainer.precision != "float32"
        copy = ", and keeps a 16-bit copy of those that train" if rounded and config.policy.compile is not False else ""
        yield f"The engine {'copies' if plan.overlaps(config) else 'shares'} the trainer's weights{copy}."
        return
    senders = spans(sorted({route.trainer for route in plan.routes if not route.shared}))
    ways = {True: "CUDA IPC, from the trainer rank on their GPU", False: f"broadcast, from trainer {senders}"}
    for shared, means in ways.items():
        if ranks := sorted(rank for route in plan.routes if route.shared == shared for rank in route.engines):
            yield f"Weights reach engine {spans(ranks)} by {means}."
    engines = len(plan.by_role["engine"])
    if idle := engines - len({shard.engine for shard in plan.env_shards}):
        keys = "env.num_envs" if config.rollout.horizon else "rollout.groups, and env.num_envs if it is set"
        yield f"A step is too small for {engines} engines, and leaves {idle} idle. Raise {keys}."


def _batches(config: Config, plan: Plan) -> Iterator[Sequence[str]]:
    rollout, ranks, limit = config.rollout, len(plan.by_role["trainer"]), config.optim.minibatch_decisions
    if rollout.horizon:
        yield "a step", f"{config.slots} environments x {rollout.horizon} = {config.slots * rollout.horizon} steps"
    else:
        yield (
            "a step",
            f"{rollout.groups} groups x {rollout.group_size} = {rollout.groups * rollout.group_size} episodes",
        )
    slots = spans(sorted({len(shard.slots) for shard in plan.env_shards}))
    yield (
        "a collector",
        f"{slots} of the {config.slots} environments; {counted(len(plan.env_shards), 'collector')} in all",
    )
    if isinstance(config.algorithm, OffPolicyConfig):
        rate = f"{config.algorithm.updates_per_decision:g} for each new decision"
        yield "an update", f"{limit or REPLAY_MINIBATCH} decisions from the replay buffer; {rate}"
    elif isinstance(config.algorithm, RecapConfig):
        rate = f"{config.algorithm.updates} in each step"
        yield "an update", f"{limit or REPLAY_MINIBATCH} decisions from the replay buffer; {rate}"
    else:
        update = f"at most {limit} decisions" if limit else "the whole step"
        fixed = f" of {counted(config.updates_per_epoch, 'update')}" if config.updates_per_epoch else ""
        yield "an update", f"{update}; {counted(config.optim.epochs, 'epoch')}{fixed}"
    if not config.algorithm.shards_policy:
        return
    model = f"; the model in {config.trainer.layout(ranks)}" if ranks > 1 else ""
    measured = config.trainer.microbatch_tokens is None and plan.by_role["trainer"][0].gpus
    tokens = "as many tokens as fit" if measured else f"at most {config.trainer.planned_tokens} tokens"
    yield "a micro-batch", f"{tokens}{model}"


def peak(config: Config, plan: Plan, size: Footprint) -> Memory:
    """Estimate the most bytes that any GPU and any node's host memory hold, in any phase."""
    needs, stored = _needs(config, plan, size), object_store_bytes(config, plan, size)
    return Memory(max(_fullest_gpus(plan, needs)), max(_fullest_nodes(plan, needs, stored)))


def _needs(config: Config, plan: Plan, size: Footprint) -> dict[str, list[Memory]]:
    """Return what a worker of each role needs in each phase."""
    sizes = dict.fromkeys(plan.by_role, size)
    if "teacher" in sizes:
        sizes["teacher"] = _teacher_size(config) or Footprint(0)
    needs = {role: [memory(config, plan, own, role, phase) for phase in PHASES] for role, own in sizes.items()}
    if plan.overlaps(config):
        return {role: [Memory(*map(max, *row))] * len(PHASES) for role, row in needs.items()}
    return needs


def _fullest_gpus(plan: Plan, needs: Mapping[str, Sequence[Memory]]) -> Iterator[float]:
    """Yield the fullest GPU's bytes in each phase."""
    for phase in range(len(PHASES)):
        totals: dict[tuple[int, int], float] = defaultdict(float)
        for placed in plan.workers:
            for device in placed.devices:
                totals[device] += needs[placed.role][phase].gpu
        yield max(totals.values(), default=0)


def _fullest_nodes(plan: Plan, needs: Mapping[str, Sequence[Memory]], stored: Mapping[int, float]) -> Iterator[float]:
    """Yield the fullest node's bytes of host memory in each phase."""
    for phase in range(len(PHASES)):
        totals = defaultdict(float, stored)
        for placed in plan.workers:
            totals[placed.node] += needs[placed.role][phase].host
        yield max(totals.values())


def _memories(config: Config, plan: Plan, size: Footprint) -> Iterator[Sequence[str]]:
    needs, stored = _needs(config, plan, size), object_store_bytes(config, plan, size)
    yield "", *(f"{phase} GPU" for phase in PHASES), *(f"{phase} host" for phase in PHASES)
    for role, row in needs.items():
        yield role, *(_gb(need.gpu) for need in row), *(_gb(need.host) for need in row)

    blank = [""] * len(PHASES)
    if any(stored.values()):
        yield "a node's object store", *blank, *[_gb(max(stored.values()))] * len(PHASES)
    yield "the fullest GPU", *map(_gb, _fullest_gpus(plan, needs)), *blank
    yield "the fullest node", *blank, *map(_gb, _fullest_nodes(plan, needs, stored))


def _gb(amount: float) -> str:
    return f"{amount / 1e9:.1f}" if amount else "-"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
