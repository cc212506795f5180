"""Plans, and what `triga plan` prints. Nothing here starts a worker."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from common import printed_placements, write_model
from triga import UserError, builders, cli
from triga.cluster import estimate, multinode
from triga.cluster.placement import Cluster, Route, place
from triga.config import (
    PLACEMENTS,
    Config,
    HFEngineConfig,
    PlacementConfig,
    RolloutConfig,
    RunConfig,
    TorchTrainerConfig,
    recipes,
)
from triga_envs import machine
from walk import WalkConfig


def configure(name="collocated", *, gpu_env=True, width=1, lag=0, slots=64, shards=1, shard_size=None, **roles):
    return Config(
        env=WalkConfig(num_envs=slots, shards=shards, gpu=gpu_env),
        engine=HFEngineConfig(tensor_parallel=width),
        trainer=TorchTrainerConfig(shard_size=shard_size),
        placement=PlacementConfig(name, **roles),
        run=RunConfig(max_lag=lag),
        rollout=RolloutConfig(groups=slots),
    )


def numbered(plan):
    """Each role's workers, as their GPUs numbered across nodes."""
    size = plan.cluster.gpus_per_node
    return {role: [[s.node * size + gpu for gpu in s.gpus] for s in workers] for role, workers in plan.by_role.items()}


def each(first, last):
    return [[gpu] for gpu in range(first, last + 1)]


@pytest.mark.parametrize(
    ("config", "trainer", "engine", "env", "sleepers"),
    [
        (configure("single"), [[0]], [[0]], [[0]], 2),
        (configure("collocated"), each(0, 7), each(0, 7), each(0, 7), 2),
        (configure("hybrid"), each(0, 7), each(0, 3), each(4, 7), 2),
        (configure("disaggregated"), each(4, 7), each(0, 1), each(2, 3), 0),
        (configure("disaggregated", gpu_env=False, width=2), each(4, 7), [[0, 1], [2, 3]], [[], []], 0),
        (configure(trainer="0-1,6", engine="2-3:4", env="cpu:1"), [[0], [1], [6]], [[2], [2], [3], [3]], [[]], 0),
        (configure(trainer="0", engine="1", env="0:2"), [[0]], [[1]], [[0], [0]], 1),
    ],
)
def test_presets_and_ranges_on_two_nodes_of_four(config, trainer, engine, env, sleepers):
    plan = place(config, Cluster(2, 4))
    assert numbered(plan) == {"trainer": trainer, "engine": engine, "env": env} and len(plan.sleepers) == sleepers


def test_weights_take_ipc_on_a_shared_gpu_and_one_broadcast_for_each_engine_of_another():
    plan = place(configure(trainer="0-1", engine="1-3:6"), Cluster(1, 4))
    assert plan.routes == [Route(1, (0, 1), True), Route(0, (2, 4), False), Route(1, (3, 5), False)]


def test_many_engines_get_their_weights_from_many_ranks():
    plan = place(configure("disaggregated", gpu_env=False, slots=4096), Cluster(128, 8))
    assert len({route.trainer for route in plan.routes}) == 64 and {len(route.engines) for route in plan.routes} == {8}


@pytest.mark.parametrize(
    ("config", "cluster", "expected"),
    [
        (configure(), Cluster(1, 0), True),
        (configure(lag=2), Cluster(1, 0), True),
        (configure(), Cluster(1, 1), True),
        (configure("single"), Cluster(2, 8), True),
        (configure(trainer="0", engine="0", gpu_env=False), Cluster(1, 8), True),
        (configure(), Cluster(1, 2), False),
        (configure(), Cluster(2, 0), False),
        (configure("disaggregated"), Cluster(1, 0), False),
        (configure(engine="cpu:1"), Cluster(1, 0), False),
        (configure(take_turns=True), Cluster(1, 0), False),
    ],
)
def test_only_one_device_stays_in_process(config, cluster, expected):
    assert place(config, cluster).in_process == expected


def test_every_fault_is_reported_together():
    config = configure(trainer="0-1:4", engine="3-4", env="4-9", width=2, take_turns=True, lag=1)
    with pytest.raises(UserError) as error:
        place(config, Cluster(2, 4))
    hints = ["two trainer ranks on one GPU", "over nodes 0 and 1", "GPU 9, but this cluster has 8 (0-7)"]
    assert [hint in line for hint, line in zip(hints, str(error.value).splitlines(), strict=True)] == [True] * 3


small = st.integers(0, 12)
ranges = st.lists(small.map(str) | st.builds("{}-{}".format, small, small), min_size=1, max_size=2).map(",".join)
places = st.builds("{}{}".format, ranges | st.just("cpu"), st.just("") | small.map(":{}".format))
roles = st.one_of(st.none(), st.none(), places, places, st.text("0123-:,cpu ²", max_size=6))
configs = st.builds(
    configure,
    st.sampled_from(PLACEMENTS),
    gpu_env=st.booleans(),
    width=st.sampled_from([1, 1, 2, 3]),
    lag=st.sampled_from([0, 0, 1]),
    slots=st.integers(1, 40),
    shards=st.integers(1, 3),
    shard_size=st.sampled_from([None, None, 1, 2]),
    trainer=roles,
    engine=roles,
    env=roles,
)


@settings(max_examples=2000)
@given(configs, st.builds(Cluster, st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 6, 8])))
@example(configure("hybrid", slots=4096, width=8), Cluster(128, 8))
def test_any_placement_gives_a_valid_plan_or_a_clear_error(config, cluster):
    try:
        plan = place(config, cluster)
    except UserError as error:
        for line in str(error).splitlines():
            assert line.startswith(("placement", "trainer.shard_size=")) and line.endswith(".")
        return
    trainers, engines, envs = plan.by_role.values()
    for workers in (trainers, engines, envs):
        assert workers and [placed.rank for placed in workers] == list(range(len(workers)))
        assert all(s.node < cluster.nodes and all(0 <= gpu < cluster.gpus_per_node for gpu in s.gpus) for s in workers)
    assert {len(set(placed.gpus)) or 1 for placed in engines} == {config.engine.tensor_parallel}
    trained_on = Counter(device for placed in trainers for device in placed.devices)
    assert set(trained_on.values()) <= {1} and len(trainers) % (config.trainer.shard_size or 1) == 0
    assert ("trainer" in plan.sleepers) == any(placed.devices & trained_on.keys() for placed in (*engines, *envs))
    assert ("engine" in plan.sleepers) == any(placed.devices & trained_on.keys() for placed in engines)
    assert plan.overlaps(config) == (config.run.max_lag > 0 and not plan.sleepers)

    assert [slot for shard in plan.env_shards for slot in shard.slots] == list(range(config.slots))
    assert all(shard.slots for shard in plan.env_shards) and {shard.env for shard in plan.env_shards} == set(
        range(len(envs))
    )
    assert len({shard.engine for shard in plan.env_shards} & set(range(len(engines)))) == min(
        len(engines), config.slots
    )
    assert sorted(rank for route in plan.routes for rank in route.engines) == list(range(len(engines)))
    for route in plan.routes:
        ends = [(s.node, s.gpus[0]) for s in (trainers[route.trainer], *(engines[n] for n in route.engines)) if s.gpus]
        assert len(set(ends)) == (1 if route.shared else len(ends))


@pytest.mark.parametrize("placement", [*(f"placement={name}" for name in PLACEMENTS), "placement.engine=3-9:10"])
def test_the_table_names_every_workers_devices(robot, placement, capsys):
    overrides = [placement, "cluster.nodes=3", "cluster.gpus_per_node=4", "env.gpu=true", "env.num_envs=64"]
    overrides.append("rollout.groups=16")
    assert cli.main(["plan", str(robot), *overrides]) == 0
    plan = place(recipes.load(str(robot), overrides), Cluster(3, 4))
    workers = {placed.name: [placed.node, ",".join(map(str, placed.gpus))] for placed in plan.workers}
    assert printed_placements(capsys.readouterr().out) == workers


def test_planning_needs_no_torch_no_ray_and_no_weights(tmp_path):
    (write_model(tmp_path) / "model.safetensors").unlink()
    arguments = ["plan", "arithmetic_grpo_smollm", f"policy.path={tmp_path}", "cluster.nodes=128"]
    code = f"import sys, triga.cli as c; c.main({[*arguments, 'cluster.gpus_per_node=8']}); print(*sys.modules)"
    *table, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert not {"torch", "ray", "transformers"} & set(modules.split())
    assert len(printed_placements("\n".join(table))) == 2 * 1024 + 8
    assert any(line.startswith("the fullest GPU") for line in table)
    assert "A step is too small for 1024 engines, and leaves 1016 idle" in "".join(table)


def test_planning_a_vla_needs_no_torch():
    arguments = ["plan", "libero_ppo_pi0", "cluster.gpus_per_node=8"]
    code = f"import sys, triga.cli as c; c.main({arguments}); print(*sys.modules)"
    *table, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert any(line.startswith("the fullest GPU") for line in table)
    assert "torch" not in modules.split()


QWEN3_30B = {"hidden_size": 2048, "num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("architecture", "sizes"), [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3_moe", QWEN3_30B)]
)
def test_the_estimate_counts_a_full_size_models_parameters(text, architecture, sizes, tmp_path):
    settings = AutoConfig.for_model(architecture, **sizes)
    settings.save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(settings).num_parameters()
    config = recipes.load(str(text), [f"policy.path={tmp_path}"])
    size, plan = builders.policy(config).footprint(), place(config, Cluster(1, 8))
    assert size.trainable == pytest.approx(parameters, rel=0.005)

    # Asleep, a rank's share of the weights and of Adam's two moments is on the host. Awake, it keeps that memory.
    asleep, awake = (estimate.memory(config, plan, size, "trainer", phase) for phase in ("collect", "train"))
    apart = replace(plan, sleepers=())
    assert awake.host - asleep.host == 2 * size.batch_bytes / 8
    assert awake.host - estimate.memory(config, apart, size, "trainer", "train").host == pytest.approx(
        12 * parameters / 8, rel=0.005
    )
    assert asleep.gpu < 1e9 < 16 * parameters / 8 < awake.gpu
    offloaded = replace(config, trainer=replace(config.trainer, cpu_offload=True))
    assert awake.gpu - estimate.memory(offloaded, plan, size, "trainer", "train").gpu == pytest.approx(
        2 * size.trainable
    )


def test_yaml_does_not_read_a_place_as_a_number_in_base_60(robot, tmp_path):
    (tmp_path / "mine.yaml").write_text(robot.read_text().rstrip() + "\n        placement: {env: 1:8, trainer: 0}")
    config = recipes.load(str(tmp_path / "mine.yaml"), ["placement.engine=1:8"])
    (tmp_path / "config.yaml").write_text(recipes.dump(config))
    expected = PlacementConfig("collocated", "0", "1:8", "1:8")
    assert config.placement == recipes.load(str(tmp_path / "config.yaml")).placement == expected


def test_a_stored_config_takes_another_preset(robot, tmp_path):
    (tmp_path / "config.yaml").write_text(recipes.dump(recipes.load(str(robot), ["smoke=true"])))
    assert recipes.load(str(tmp_path / "config.yaml")).placement.name == "single"
    assert recipes.load(str(tmp_path / "config.yaml"), ["placement=hybrid"]).placement.name == "hybrid"


def test_smoke_brings_a_clusters_recipe_down_to_this_machine(robot, tmp_path):
    (tmp_path / "robot.yaml").write_text(robot.read_text())
    (tmp_path / "big.yaml").write_text(
        "{defaults: [robot, _self_, override placement: hybrid], placement: {env: 0-3}, trainer: {shard_size: 8},"
        " cluster: {nodes: 4, gpus_per_node: 8}}"
    )
    small = recipes.load(str(tmp_path / "big.yaml"), ["smoke=true"])
    assert small.cluster.nodes is small.cluster.gpus_per_node is None and place(small, Cluster(1, 0)).in_process
    pinned = recipes.load(str(tmp_path / "big.yaml"), ["smoke=true", "placement.trainer=cpu:2"])
    assert [len(workers) for workers in place(pinned, Cluster(1, 0)).by_role.values()] == [2, 1, 1]


TORCH = {"MASTER_ADDR": "head", "MASTER_PORT": "23456", "RANK": "1", "WORLD_SIZE": "2"}
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "4", "SLURM_NODEID": "3", "SLURM_JOB_ID": "1230042"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        (TORCH | {"WORLD_SIZE": "1", "RANK": "0"}, None),
        ({"SLURM_JOB_NUM_NODES": "4", "SLURM_NODEID": "0"}, None),  # a batch script, which runs on one node
        (TORCH, ("head", 23456, 1, 2)),
        (TORCH | {"WORLD_SIZE": "16", "PET_NNODES": "2", "PET_NODE_RANK": "1"}, ("head", 23456, 1, 2)),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[03-05,09],big7"}, ("gpu03", 20042, 3, 4)),
        (SLURM | {"SLURM_STEP_NODELIST": "big7,rack[1-2]-n[01-02]"}, ("big7", 20042, 3, 4)),
        (SLURM | {"MASTER_ADDR": "ib0", "MASTER_PORT": "99"}, ("ib0", 99, 3, 4)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "32"}, "--ntasks-per-node=1"),
        (TORCH | {"TORCHELASTIC_RUN_ID": "none"}, "without torchrun"),
        (TORCH | {"RANK": "2"}, "node 2 of 2"),
        (TORCH | {"RANK": "one"}, "RANK is not set to a number"),
    ],
)
def test_a_jobs_variables(env, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            multinode.detect(env)
    else:
        assert multinode.detect(env) == (expected and multinode.MultiNodeJob(*expected))


@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("", 0), ("2,0", 2), ("-1", 0), ("0,7,1", 1), ("GPU-a", 1)])
def test_gpus_are_counted_as_cuda_would(visible, count, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\nfor n in 0 1 2; do echo "GPU $n: H100 (UUID: GPU-$n)"; done')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpu_count() == count


def test_cores_follow_the_affinity_mask_and_the_cgroup(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    for quota, count in (("max 100000", 6), ("250000 100000", 2), ("900000 100000", 6)):
        monkeypatch.setattr(
            machine.Path, "read_bytes", lambda path, q=quota: q.encode() if path.name == "cpu.max" else b""
        )
        assert machine.cpu_count() == count


def test_the_plan_counts_each_copy_of_a_batch_where_it_lies():
    config = recipes.load("maniskill_ppo_mlp", ["env.num_envs=64", "rollout.horizon=null", "rollout.groups=64"])
    plan, size = place(config, Cluster(2, 4)), replace(builders.policy(config).footprint(), batch_bytes=80e9)

    def added(role, phase, config=config):
        with_batch, without = (
            estimate.memory(config, plan, each, role, phase) for each in (size, replace(size, batch_bytes=0))
        )
        return (with_batch.host - without.host) / 1e9

    lagging = replace(config, run=replace(config.run, max_lag=4))
    assert [added("trainer", "train"), added("env", "collect"), added("env", "train", lagging)] == [20, 30, 40]
    assert estimate.object_store_bytes(config, plan, size) == {0: 80e9, 1: 80e9}
    assert re.search(
        r"object store +80.0 +80.0 +80.0", "\n".join(estimate.table(estimate._memories(config, plan, size)))
    )
