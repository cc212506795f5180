"""Every CUDA path, on whatever GPUs are present: bash tests/run.sh gpu

With one GPU, NCCL runs in a group of one and no broadcast is made. The summary at the end says what was left out.
"""

import asyncio
import json
import re
import warnings
from functools import partial

import numpy as np
import pytest
import torch

import megatron_bench
import vlas
from common import LARGE, metrics, train, write_model
from driving import driving, hosted, same
from jobs import Job, close
from megatron_bench import LAYOUTS, MIXTURES, MODELS, THRIFTY, Bench
from ranks import build, collect, on_ranks
from triga import seeds
from triga.config import recipes
from triga.device import Compute
from triga.ragged import move
from triga.results.folder import RunFolder
from triga.rollout.engine import HFEngine
from triga.workers import roles
from triga_embodied.vla.robot.augmentation import AUGMENTATIONS
from triga_envs import End
from triga_envs.adapters import libero, maniskill, metaworld
from triga_envs.host.child import ProcessOptions
from triga_envs.host.rules import Rules
from updates import EXACT, SEVEN, check, update
from vlas import TEXTS, VARIANTS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpus")]

EXACTLY = ["trainer.precision=float32", "optim.eps=1e-4"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("compiled", ["null", "false"])
def test_one_process_trains_on_the_gpu(recipe, precision, compiled, tmp_path, caplog):
    train(tmp_path, recipe, "placement=single", f"trainer.precision={precision}", f"policy.compile={compiled}")
    lines = RunFolder(tmp_path).metrics()[1:]
    assert all(line["perf/peak_gpu_gb"] > 0 for line in lines) and "goes on without" not in caplog.text
    assert (lines[0]["perf/compilations"] > 0) == (compiled == "null")
    assert all(
        line["grad_norm"] > 0 and line["logprob_gap"] < (1e-4 if precision == "float32" else 0.05) for line in lines
    )


def test_nccl_gives_the_cpus_gradient_and_its_checkpoints_load_there(text, gpus, tmp_path):
    variants = {
        "offloaded": ["trainer.cpu_offload=true"],
        "offloaded LoRA": ["trainer.cpu_offload=true", "policy.lora_rank=2", "algorithm.kl_coef=0.1"],
        "sharded": ["trainer.gradient_checkpointing=true"],
        "hybrid": [f"trainer.shard_size={2 if gpus == 4 else 1}"],
    }
    common = [*EXACT, *SEVEN, "trainer.precision=float32"]
    data = collect(recipes.load(str(text), common))
    configs = {name: recipes.load(str(text), [*common, *settings]) for name, settings in variants.items()}
    work = {name: partial(update, config, *data, save=tmp_path / name, gpu=True) for name, config in configs.items()}
    for name, result in on_ranks(gpus, work, tmp_path / "ranks", gpu=True)[-1].items():
        configs[name].trainer.cpu_offload = False
        check(result, update(configs[name], *data), 1e-3)
        torch.testing.assert_close(
            update(configs[name], *data, step=2, load=tmp_path / name)["before"], result["after"]
        )


def test_the_defaults_on_ray_free_the_gpu_for_each_other(text, gpus, tmp_path):
    """FSDP2 in bfloat16, collocated, under the allocator setting that torch's own errors recommend."""
    model = write_model(tmp_path / "model", sizes=LARGE | {"initializer_range": 0.02})
    places = [f"cluster.gpus_per_node={gpus}", "placement.take_turns=true", "run.steps=12", "run.save_every=0"]
    used, env = [], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with Job(tmp_path / "run", text, f"policy.path={model}", "optim.lr=1e-5", *places, env=env) as job:
        job.until_step(1)
        while len(job.folder.metrics()) < 12 and job.process.poll() is None:
            free, total = torch.cuda.mem_get_info(0)
            used.append(total - free)
        job.ends(0)
    assert max(used) - min(used) > (model / "model.safetensors").stat().st_size
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 0.05 for line in metrics(tmp_path / "run")[1:])


def test_sleep_frees_the_gpu(text, tmp_path):
    model = write_model(tmp_path, sizes=LARGE)
    config = recipes.load(str(text), [f"policy.path={model}", "trainer.max_logprob_gap=9"])
    (spec, batch), compute = collect(config), Compute.detect("auto", gpu=True)
    trainer, engine = (
        build(config, spec, gpu=True),
        HFEngine(config.engine, roles.build_policy(config, spec, compute), compute),
    )
    trainer.train_step(batch, 1)
    act = partial(engine.act, {"prompt": batch.inputs["prompt"]}, seeds.key(torch.arange(8)), 1.0)
    before, awake = asyncio.run(act()), torch.cuda.memory_reserved()
    trainer.sleep()
    asyncio.run(engine.sleep())
    assert torch.cuda.memory_reserved() < awake / 8
    trainer.wake()
    asyncio.run(engine.wake())
    torch.testing.assert_close(asyncio.run(act()).tokens, before.tokens)
    assert trainer.train_step(batch, 2).metrics["grad_norm"] > 0


def test_out_of_gpu_memory_halves_the_micro_batches(text, tmp_path, caplog):
    model = write_model(tmp_path / "model", sizes={"intermediate_size": 2**16})
    settings = [f"policy.path={model}", "rollout.groups=64", "run.steps=1", "run.eval_every=0", "run.max_restarts=8"]
    settings += ["trainer.microbatch_tokens=4096", "trainer.gradient_checkpointing=false", "policy.compile=false"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.get_device_properties(0).total_memory)
    try:
        (line,) = train(tmp_path / "run", text, "placement=single", "engine.batch_decisions=8", *settings, *EXACTLY)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "trainer.microbatch_tokens=2048" in caplog.text and line["grad_norm"] > 0


@pytest.mark.parametrize("route", ["IPC", "broadcast"])
def test_weights_reach_engines_on_ray(recipe, route, gpus, tmp_path):
    """Two engines on each GPU. Without a second GPU, the broadcast goes to a CPU engine over gloo."""
    last = gpus - 1
    places = {
        "IPC": [f"placement.trainer=0-{last}", f"placement.engine=0-{last}:{2 * gpus}"],
        "broadcast": ["placement.trainer=0", f"placement.engine={f'1-{last}:{2 * last}' if last else 'cpu'}"],
    }[route]
    settings = [recipe, *EXACTLY, "env.num_envs=8", "rollout.groups=8", "run.steps=3", "trainer.bucket_mb=0.01"]
    with Job(tmp_path / "ray", *settings, *places) as job:
        assert "compute on the CPU" not in job.ends(0)
    assert metrics(tmp_path / "ray") == close(train(tmp_path / "one", *settings, "placement=single"), 1e-2)
    assert all(line["logprob_gap"] < 1e-4 for line in metrics(tmp_path / "ray")[1:])
    logs = [path.read_text() for path in (tmp_path / "ray/logs").glob("trainer_*")]
    uuids = {re.search(r"computes on .*, UUID (\S+)", log)[1] for log in logs}
    assert uuids == {str(torch.cuda.get_device_properties(n).uuid) for n in range(len(logs))}


@pytest.mark.parametrize("pixels", [False, True])
def test_maniskills_gpu_back_end_seeds_each_slot_and_resets_some(pixels):
    starting = maniskill.start_batched("PickCube-v1", Rules(4, max_steps=6), 8, grouped=True, pixels=pixels)
    chunk = np.random.default_rng(0).uniform(-1, 1, (4, 8))
    with driving(starting) as driver:
        assert driver.env.spec.device.startswith("cuda")
        first = driver.reset({slot: (0, slot // 2) for slot in range(8)})
        moved = driver.step(dict.fromkeys(range(8), chunk))
        again = driver.reset({1: (0, 3), 2: (0, 0)})
        last = driver.step(dict.fromkeys(range(8), chunk))
    alike = [(first[0], first[1]), (again[1], first[6]), (again[2], first[0]), (last[2]["obs"], moved[0]["obs"])]
    for one, other in alike:
        np.testing.assert_allclose(one["state"], other["state"], atol=2e-3)
    assert np.abs(first[0]["state"] - first[2]["state"]).max() > 0.01
    assert [(last[slot]["end"], len(last[slot]["rewards"])) for slot in (0, 1)] == [(End.TRUNCATED, 2), (End.OPEN, 4)]
    assert not pixels or last[0]["obs"]["image"].std() > 10


@pytest.mark.parametrize("physics", ["cpu", "gpu"])
def test_maniskill_renders_on_the_gpu_under_either_physics(physics, tmp_path):
    settings = [f"env.physics={physics}", "env.device=gpu", "env.pixels=true", "env.shader=default", "smoke=true"]
    settings.append("policy=smallvla")
    assert train(tmp_path, "maniskill_ppo_mlp", *settings, "placement=single")[-1]["grad_norm"] > 0
    simulator = json.loads(RunFolder(tmp_path).evaluations()[-1].read_text())["simulator"]
    assert simulator["backend"] == {"cpu": "physx_cpu", "gpu": "physx_cuda"}[physics]
    assert "NVIDIA" in simulator["renderer"]


def test_several_maniskill_tasks_and_a_named_evaluation_share_the_gpu(tmp_path):
    settings = [
        "env.id=PushCube-v1+PickCube-v1",
        "env.physics=gpu",
        "env.device=gpu",
        "eval.sets.short.env.max_steps=5",
    ]
    last = train(tmp_path, "maniskill_ppo_mlp", *settings, "run.steps=2", "eval.episodes=8", "placement=single")[-1]
    assert last["grad_norm"] > 0 and last["eval/short/length"] <= 5 and 0 <= last["info/is_grasped"] <= 1
    assert last["eval/PushCube-v1/return"] != last["eval/PickCube-v1/return"]


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_frames_are_augmented_on_the_gpu_as_on_the_cpu(name):
    frames = torch.randint(256, (4, 2, 224, 224, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cuda", torch.bfloat16):
        on_gpu = AUGMENTATIONS[name](frames.cuda(), torch.arange(4).cuda()).cpu()
    assert (on_gpu.int() - AUGMENTATIONS[name](frames, torch.arange(4))).abs().max() <= 1


def test_maniskill_runs_on_the_cpu_of_a_gpu_machine(tmp_path):
    assert train(tmp_path, "maniskill_ppo_mlp", "env.device=cpu", "smoke=true")[-1]["grad_norm"] > 0


def test_a_thousand_maniskill_slots_train_on_the_device(tmp_path):
    settings = ["env.device=gpu", "env.num_envs=1024", "rollout.horizon=30", "optim.minibatch_decisions=4096"]
    lines = train(tmp_path, "maniskill_ppo_mlp", *settings, "run.steps=2", "placement=single")
    assert (
        lines[-1]["env_steps"] == 1024 * 30 and lines[-1]["grad_norm"] > 0 and list(tmp_path.glob("episodes/*/*.mp4"))
    )


@pytest.mark.parametrize("make", [partial(libero.make, "goal/0"), partial(metaworld.make, "reach", pixels=True)])
def test_mujoco_renders_on_the_gpu(make):
    with hosted(make, Rules(), slots=2, launch=ProcessOptions(gpu=True)) as driver:
        seen = driver.reset({0: (0, 1), 1: (0, 1)})
    assert "NVIDIA" in driver.env.spec.about["renderer"] and seen[0]["image"].std() > 10 and same(seen[0], seen[1])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_published_vla_acts_and_trains_as_on_the_cpu(name, vla, gpus, tmp_path):
    family, *settings = VARIANTS[name]
    policy, obs, keys = vlas.build(vla(family), *settings), vlas.observations(TEXTS), torch.arange(3)
    with torch.no_grad():
        expected = policy.act(obs, keys, 1.0)
        actual = policy.cuda().act(move(obs, "cuda"), keys.cuda(), 1.0).to(torch.device("cpu"))
    torch.testing.assert_close(actual.chunks, expected.chunks, atol=1e-3, rtol=0)
    torch.testing.assert_close(actual.tokens, expected.tokens, atol=2e-3, rtol=0)

    config = recipes.load(str(vla(family)), [*settings, *EXACTLY, "optim.epochs=2", "optim.lr=1e-4"])
    spec, batch = collect(config)
    ranks = on_ranks(gpus, {name: partial(update, config, spec, batch, gpu=True)}, tmp_path / "ranks", gpu=True)
    check(ranks[0][name], update(config, spec, batch), 1e-2)
    narrow = ["trainer.precision=bfloat16", "trainer.max_logprob_gap=0.5", "placement=single"]
    (line,) = train(tmp_path / "narrow", vla(family), *settings, *narrow)
    assert line["grad_norm"] > 0 and line["clip_fraction"] == 0


def test_megatron_gives_the_cpus_gradient(text, gpus, tmp_path):
    """With Transformer Engine if it is installed. With one GPU, nothing is parallel."""
    bench, layouts = Bench(text, tmp_path, "trainer.precision=float32"), LAYOUTS if gpus > 1 else {"one": []}
    cases = [(model, at) for model in MODELS for at in layouts if at != "EP=2" or model in MIXTURES]
    work = {case: bench.work(*case, "trainer=megatron", *layouts[case[1]], gpu=True) for case in cases}
    narrow = ["trainer=megatron", "trainer.precision=bfloat16", "trainer.max_logprob_gap=1", *THRIFTY]
    work |= {(model, None): bench.work(model, "narrow", *narrow, gpu=True) for model in MODELS}
    for (model, at), result in on_ranks(min(2, gpus), work, tmp_path / "ranks", gpu=True)[0].items():
        expected = bench.expected(model)
        assert (result["logprobs"] - expected["logprobs"]).abs().mean() < (1e-4 if at else 0.1)
        if at:
            megatron_bench.check(result, expected, 1e-3)
        else:
            assert result["metrics"]["grad_norm"] == pytest.approx(expected["metrics"]["grad_norm"], rel=0.3)


@pytest.mark.parametrize("places", [[], ["placement.engine=cpu"]])
def test_megatron_on_ray_feeds_an_engine(text, gpus, places, tmp_path):
    with Job(tmp_path, text, "trainer=megatron", f"placement.trainer=0-{gpus - 1}", *places, "run.steps=3") as job:
        job.ends()
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 0.05 for line in metrics(tmp_path)[1:])


def test_an_update_waits_for_the_gpu_twice(recipe):
    config = recipes.load(str(recipe), ["trainer.microbatch_tokens=40", "optim.minibatch_decisions=4", *EXACTLY])
    spec, batch = collect(config)
    trainer = build(config, spec, gpu=True)
    trainer.train_step(batch, 3)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            trainer.train_step(batch, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 2, [f"{wait.filename}:{wait.lineno}" for wait in waits]


@pytest.mark.parametrize("algorithm", ["sac", "dagger", "dsrl", "distill"])
def test_the_algorithms_with_a_buffer_or_a_teacher_take_steps_and_resume(algorithm, robot, text, vla, tmp_path):
    recipe = {"dsrl": vla("pi0"), "distill": text}.get(algorithm, robot)
    more = [f"teacher.path={write_model(tmp_path / 'teacher', 'qwen2')}"] if algorithm == "distill" else ["smoke=true"]
    for steps in (1, 2):
        lines = train(
            tmp_path / "run", recipe, f"algorithm={algorithm}", "placement=single", *more, f"run.steps={steps}"
        )
    assert lines[-1]["step"] == 2 and lines[-1]["grad_norm"] > 0
