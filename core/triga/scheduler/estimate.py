"""What `triga plan` prints: a plan's seats, its batch sizes, and the memory that each role needs in each phase."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from triga.config import ROLES, Config, Footprint
from triga.scheduler.placement import Plan, Seat, spans

PHASES = ("collect", "train", "sync")

_PROCESS = 0.4e9
_CUDA_CONTEXT = 0.6e9
_CORES_A_WORKER = 8
"""Assumed, since the cluster need not exist."""


class Memory(NamedTuple):
    """Of one worker, in bytes."""

    gpu: float
    host: float


def memory(config: Config, plan: Plan, size: Footprint, role: str, phase: str) -> Memory:
    trainer, on_gpu = config.trainer, bool(plan.seats[role][0].gpus)
    number = 2 if trainer.precision == "bfloat16" or (trainer.precision == "auto" and on_gpu) else 4
    weights = 4 * size.trainable + number * size.frozen
    bucket, host = max(min(trainer.bucket_mb * 2**20, 8 * size.trainable), 4 * size.largest_tensor), 0.0
    bucket *= 2 if role == "engine" else 1  # it also converts what it gets
    if role == "env":
        slots = math.ceil(config.slots / len(plan.seats[role]))
        return Memory(on_gpu * _CUDA_CONTEXT, _PROCESS + config.env.host_bytes(slots, _CORES_A_WORKER))
    if role == "engine":
        shared = plan.in_process and not config.run.max_lag
        if config.engine.standalone:
            weights = number * (size.trainable + size.frozen)
        held = 0.0 if shared else weights / config.engine.tensor_parallel
        deciding: float = min(config.engine.batch_decisions, max(len(shard.slots) for shard in plan.shards))
        if config.engine.standalone:  # the least that it needs, since it pages its cache
            deciding = 1 / config.engine.tensor_parallel
        narrowed = number * size.trainable * (number < 4 and not config.engine.standalone)  # autocast's copy
        working = {"collect": number * size.deciding * deciding + narrowed, "train": 0, "sync": bucket * (not shared)}[
            phase
        ]
        away = phase == "train" and role in plan.sleepers
    else:
        share, training = trainer.share(config, size, len(plan.seats[role]), number), phase == "train"
        held, host = share.device, share.host + (share.host_update + size.batch_bytes) * training
        working = {"collect": 0, "train": share.device_update, "sync": bucket * (not plan.in_process)}[phase]
        away = phase == "collect" and role in plan.sleepers and not plan.in_process
    own = role == "trainer" or not plan.in_process
    if not on_gpu:
        return Memory(0, own * _PROCESS + held + working + host)
    return Memory(own * _CUDA_CONTEXT + held * (not away) + working, own * _PROCESS + held * away + host)


def describe(config: Config, plan: Plan) -> str:
    cluster, size = plan.cluster, config.policy.footprint(config)
    gpus = f"{_count(cluster.gpus_per_node, 'GPU')}{' each' * (cluster.nodes > 1)}" if cluster.gpus else "no GPU"
    runtime = "in one process" if plan.in_process else "on Ray"
    title = f"placement={config.placement.name} on {_count(cluster.nodes, 'node')} with {gpus}, {runtime}."
    sections = [[title], _table(_seating(plan)), list(_timing(config, plan)), _table(_batches(config, plan))]
    if size is None:
        sections.append([f"Memory is not estimated: the size of policy={config.policy.name} could not be read."])
    else:
        counted = f"{size.trainable / 1e6:,.2f} M trainable and {size.frozen / 1e6:,.0f} M frozen parameters"
        sections.append([f"Estimated GB a worker, for about {counted}:", *_table(_memories(config, plan, size))])
        if config.engine.standalone:
            sections[-1].append("The engine's is the least. It fills engine.memory_fraction of a GPU with its cache.")
        sections.append(["To need less: more ranks, offloading, trainer.microbatch_tokens, engine.batch_decisions."])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _seating(plan: Plan) -> Iterator[Sequence[str]]:
    """A row for each role and run of nodes that look alike."""
    yield "role", "ranks", "nodes", "GPUs in each node", "workers a node"
    for role in ROLES:
        nodes = [list(seats) for _, seats in itertools.groupby(plan.seats[role], lambda seat: seat.node)]
        for pattern, alike in itertools.groupby(nodes, lambda seats: [seat.gpus for seat in seats]):
            seats = [seat for node in alike for seat in node]
            listed = " ".join(spans(gpus) for gpus in pattern) if any(pattern) else "cpu"
            yield (
                role,
                spans([s.rank for s in seats]),
                spans(sorted({s.node for s in seats})),
                listed,
                str(len(pattern)),
            )


def _timing(config: Config, plan: Plan) -> Iterator[str]:
    if config.run.max_lag:
        yield f"Collection overlaps training, at most {_count(config.run.max_lag, 'version')} behind."
    elif plan.sleepers and not plan.in_process:
        yield f"Collection and training take turns. Asleep in the other's phase: {', '.join(plan.sleepers)}."
    else:
        hint = " Setting run.max_lag=1 would overlap them." * (not plan.sleepers and not plan.in_process)
        yield f"Collection and training take turns, and nothing sleeps.{hint}"
    if plan.in_process:
        yield f"The engine {'copies' if config.run.max_lag else 'shares'} the trainer's weights."
        return
    for shared, means in ((True, "CUDA IPC, from the trainer rank on their GPU"), (False, "broadcast, from trainer 0")):
        if ranks := sorted(rank for route in plan.routes if route.shared == shared for rank in route.engines):
            yield f"Weights reach engine {spans(ranks)} by {means}."
    engines = len(plan.seats["engine"])
    if idle := engines - len({shard.engine for shard in plan.shards}):
        keys = "env.num_envs" if config.rollout.horizon else "rollout.groups, and env.num_envs if it is set"
        yield f"A step is too small for {engines} engines, and leaves {idle} idle. Raise {keys}."


def _batches(config: Config, plan: Plan) -> Iterator[Sequence[str]]:
    rollout, ranks, limit = config.rollout, len(plan.seats["trainer"]), config.optim.minibatch_decisions
    if rollout.horizon:
        yield "a step", f"{config.slots} environments x {rollout.horizon} = {config.slots * rollout.horizon} steps"
    else:
        yield (
            "a step",
            f"{rollout.groups} groups x {rollout.group_size} = {rollout.groups * rollout.group_size} episodes",
        )
    slots = spans(sorted({len(shard.slots) for shard in plan.shards}))
    yield "a collector", f"{slots} of the {config.slots} environments; {_count(len(plan.shards), 'collector')} in all"
    update = f"at most {limit} decisions" if limit else "the whole step"
    yield "an update", f"{update}; {_count(config.optim.epochs, 'epoch')}"
    model = f"; the model in {config.trainer.layout(ranks)}" * (ranks > 1)
    yield "a micro-batch", f"at most {config.trainer.microbatch_tokens} tokens{model}"


def _memories(config: Config, plan: Plan, size: Footprint) -> Iterator[Sequence[str]]:
    needs = {role: [memory(config, plan, size, role, phase) for phase in PHASES] for role in ROLES}
    if config.run.max_lag:  # the phases overlap
        needs = {role: [Memory(*map(max, *row))] * len(PHASES) for role, row in needs.items()}
    yield "", *(f"{phase} GPU" for phase in PHASES), *(f"{phase} host" for phase in PHASES)
    for role, row in needs.items():
        yield role, *(_gb(need.gpu) for need in row), *(_gb(need.host) for need in row)

    def fullest(places: Sequence[tuple[object, Seat]], kind: str, phase: int) -> str:
        totals: Counter[object] = Counter()
        for place, seat in places:
            totals[place] += getattr(needs[seat.role][phase], kind)
        return _gb(max(totals.values(), default=0))

    gpus = [(device, seat) for seat in plan.workers for device in seat.devices]
    nodes = [(seat.node, seat) for seat in plan.workers]
    blank = [""] * len(PHASES)
    yield "the fullest GPU", *(fullest(gpus, "gpu", phase) for phase in range(len(PHASES))), *blank
    yield "the fullest node", *blank, *(fullest(nodes, "host", phase) for phase in range(len(PHASES)))


def _gb(amount: float) -> str:
    return f"{amount / 1e9:.1f}" if amount else "-"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _table(rows: Iterator[Sequence[str]]) -> list[str]:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
