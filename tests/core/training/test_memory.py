"""Memory is measured and kept: the start-up trial, the frozen cache, sleep, and checkpoints in the background."""

import asyncio
import json
import re
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import ROOT, metrics, same, train, weights
from ranks import build, collect, tensors
from spies import limit_memory, spy
from triga import RunError, builders, cli
from triga.cluster import estimate
from triga.cluster.placement import Cluster, place
from triga.compilation.padding import TRAINING_SIZES, bucket_size
from triga.config import TorchTrainerConfig, recipes
from triga.device import Compute
from triga.ragged import Ragged
from triga.rollout.collector import Collector
from triga.training import store
from triga.training.memory import fit, trial
from triga.training.memory.frozen_cache import FrozenCache
from triga.training.memory.offload import CpuOffloader
from triga.training.torch_trainer import TorchTrainer
from triga.workers import roles
from triga_envs.errors import is_out_of_memory
from triga_envs.host.thread_env import ThreadEnv
from triga_envs.machine import WHOLE_GPU
from triga_reasoning.model.causal_lm import CausalLM

CPU = Compute(torch.device("cpu"), torch.float32)
COST, LAYERS = 512, 32


def choose(room, most=400, **given):
    """For a model whose kept layer takes ten times the memory of a recomputed one. Also gives every share tried."""
    tried = []

    def measure(decisions, recomputed):
        tried.append(decisions * (20 + recomputed + 10 * (LAYERS - recomputed)) / room)
        return tried[-1]

    return fit.choose(TorchTrainerConfig(**given), measure, COST, most, LAYERS)[:2], tried


def test_memory_goes_first_to_a_useful_micro_batch_then_to_activations_then_to_a_larger_one():
    assert choose(room=52 * 3)[0] == (3 * COST, LAYERS)
    assert choose(room=8 * (52 + 9 * 12) + 1)[0] == (8 * COST, LAYERS - 12)
    assert choose(room=340 * 40 + 1)[0] == (40 * COST, 0)
    assert choose(room=10**9, most=37)[0] == (37 * COST, 0)


def test_a_value_that_is_given_is_kept():
    assert choose(16 * (52 + 9 * 5) + 1, microbatch_tokens=16 * COST + 7)[0] == (16 * COST + 7, LAYERS - 5)
    assert choose(52 * 40 + 1, gradient_checkpointing=True)[0] == (40 * COST, LAYERS)
    assert choose(340 * 3 + 1, gradient_checkpointing=False)[0] == (3 * COST, 0)
    assert choose(1, microbatch_tokens=9, gradient_checkpointing=False) == ((9, 0), [])


@given(st.integers(100, 10**6), st.integers(1, 3000))
def test_the_trial_tries_at_most_a_layer_more_than_fits_and_takes_few_passes(room, most):
    _, tried = choose(room, most)
    one_kept_layer = 9 / 52  # the only step whose size it cannot foresee
    assert max(tried) < 1 + one_kept_layer and len(tried) < 25


@given(st.integers(100, 10**6), st.integers(1, 3000))
def test_with_filler_rows_the_trial_tries_no_micro_batch_that_would_be_padded_past_the_memory(room, most):
    tried = []

    def measure(decisions, recomputed):
        tried.append(52 * bucket_size(decisions, TRAINING_SIZES) / room)
        return tried[-1]

    fit.choose(TorchTrainerConfig(gradient_checkpointing=True), measure, COST, most, LAYERS, bucketed=True)
    assert max(tried, default=0) <= 1


def imitate_a_gpu(monkeypatch, free_bytes):
    """Its memory holds only what a forward pass keeps for the backward pass."""

    def peak_growth(self, work):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.nbytes * (not t.is_leaf)) or t, lambda t: t
        ):
            work()
        return sum(kept)

    monkeypatch.setattr(Compute, "free_bytes", lambda self: free_bytes)
    monkeypatch.setattr(Compute, "peak_growth", peak_growth)


def test_the_trial_fits_a_real_trainer_to_the_memory_and_changes_no_result(text, tmp_path, monkeypatch, capsys):
    settings = ["optim.eps=1e-4", "rollout.groups=4", "rollout.max_new_tokens=20"]
    expected, fits = train(tmp_path / "plain", text, *settings), []
    config = recipes.load(str(text), settings)
    spec, _ = collect(config)
    for free_bytes in (2e5, 3e6, 1e9):
        imitate_a_gpu(monkeypatch, free_bytes)
        fits.append(build(config, spec).memory_dry_run(spec))
        lines = train(tmp_path / f"{free_bytes}", text, *settings)
        assert lines == [pytest.approx(line, abs=1e-4) for line in expected]
        assert f"up to {fits[-1].microbatch_tokens} tokens" in capsys.readouterr().err
    small, middling, large = fits
    assert small.microbatch_tokens < middling.microbatch_tokens == large.microbatch_tokens
    assert [fit.recomputed_layers for fit in fits] == [2, 1, 0] and large.spare_bytes > 8e8
    assert build(config, spec).memory_dry_run(spec, reserved_bytes=8.499e8).recomputed_layers == 2


def test_out_of_memory_later_halves_what_the_trial_chose(text, tmp_path, monkeypatch, caplog):
    imitate_a_gpu(monkeypatch, 1e9)
    config = recipes.load(str(text))
    spec, _ = collect(config)
    chosen = build(config, spec).memory_dry_run(spec).microbatch_tokens
    spares = []

    def updating(trainer, *_):
        if not spares:
            limit_memory(monkeypatch, 7)
        spares.append(trainer._fit.spare_bytes)

    spy(monkeypatch, TorchTrainer, "train_step", updating)
    assert len(train(tmp_path, text, "algorithm.entropy_coef=0.01")) == 3
    assert f"with trainer.microbatch_tokens={chosen // 2}" in caplog.text
    assert spares[0] > 0 == spares[-1]  # The frozen cache does not take what was saved.


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_librarys_way_to_say_out_of_memory_is_known(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory


def test_a_sharded_trial_that_overshoots_restarts_at_the_largest_size_that_passed(text, tmp_path, monkeypatch, caplog):
    imitate_a_gpu(monkeypatch, 1e9)
    monkeypatch.setattr(trial, "sharding", SimpleNamespace(is_needed=lambda config: True))
    sizes = limit_memory(monkeypatch, 200)
    train(tmp_path, text, "rollout.groups=100", "rollout.max_new_tokens=2", "run.steps=1", "run.eval_every=0")
    too_far = next(index for index, size in enumerate(sizes) if size > 200)
    tried, chosen = map(int, re.findall(r"at (\d+) tokens\.\n.*microbatch_tokens=(\d+)", caplog.text)[0])
    assert chosen == tried // sizes[too_far] * max(sizes[:too_far])


def test_an_engine_that_runs_out_of_memory_halves_its_batches_for_good(text, tmp_path, monkeypatch, caplog):
    def sampling(policy, obs, keys, *_):
        if len(keys) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    spy(monkeypatch, CausalLM, "act_truncated", sampling)
    train(tmp_path, text)
    assert re.findall(r"with engine.batch_decisions=(\d+)", caplog.text) == ["4", "2"]
    assert train(tmp_path, text, "run.steps=3")[-1]["grad_norm"] > 0
    assert caplog.text.count("the engine ran out of memory") == 2


def test_liberos_scenes_are_counted_on_a_gpu_and_the_trainer_leaves_them_room():
    config = recipes.load("libero_ppo_pi0", ["env.processes=4"])
    plan, size = place(config, Cluster(1, 8)), builders.policy(config).footprint()
    assert estimate.memory(config, plan, size, "env", "collect").gpu > 4 * 0.9e9
    assert estimate.reserved_bytes(config, plan, None) > 4 * 0.5e9


def test_a_simulator_on_the_gpu_waits_while_a_graph_is_captured():
    async def start_during_a_capture():
        with WHOLE_GPU:
            starting = asyncio.ensure_future(ThreadEnv.start(lambda: SimpleNamespace(spec="made")))
            await asyncio.sleep(0.1)
            assert not starting.done()
        return (await starting).spec

    assert asyncio.run(start_during_a_capture()) == "made"


def test_no_shipped_recipe_fixes_the_micro_batch_and_the_plan_says_so():
    for name in recipes.shipped():
        path = next(ROOT.glob(f"*/triga_*/recipes/{name}.yaml"))
        assert "gradient_checkpointing" not in path.read_text()
        assert "microbatch_tokens" not in path.read_text() or "_24gb_" in name  # Those are for one size of card.
    config = recipes.load("libero_grpo_openvla_oft")
    plan = place(config, Cluster(1, 8))
    assert "as many tokens as fit" in estimate.describe(config, plan)
    size = builders.policy(config).footprint()
    assert estimate.memory(config, plan, size, "engine", "sync").gpu < 2.5 * size.trainable


def test_the_frozen_cache_fills_the_device_and_then_the_host():
    meta = torch.device("meta")
    computed = {"dense": torch.zeros(4, 5), "ragged": Ragged.of(torch.zeros(20), torch.full((4,), 5))}
    cache = FrozenCache(meta, device_bytes=80, host_bytes=40)
    cache.gather([7, 8, 9, 3], [7, 8, 9, 3], computed)
    places = {decision: outputs["dense"].values.device.type for decision, outputs in cache._kept.items()}
    assert places == {7: "meta", 8: "meta", 9: "cpu"}
    again = cache.gather([9, 7], [], {})
    assert again["dense"].is_meta and again["ragged"].values.is_meta and again["ragged"].lengths.tolist() == [5, 5]


def test_sleep_keeps_its_host_memory_and_copies_frozen_weights_out_only_once():
    changing, frozen = torch.arange(3 * 2**18 + 5.0), torch.ones(4, 4)
    offloader, view, addresses = CpuOffloader(CPU), changing[7:11].view(2, 2).T, []
    for sleep in range(3):
        offloader.offload([changing], [frozen])
        assert not changing.untyped_storage().nbytes() and not frozen.untyped_storage().nbytes()
        assert offloader.read(view).tolist() == [[7 + sleep, 9 + sleep], [8 + sleep, 10 + sleep]]
        addresses.append([piece.data_ptr() for copy in offloader._copies.values() for piece in copy.pieces])
        offloader.reload()
        assert torch.equal(changing, torch.arange(len(changing)) + float(sleep)) and frozen.sum() == 16
        changing += 1
        frozen += 1  # which a frozen weight never does, and which shows that it is not copied again
    assert addresses[0] == addresses[2] and len(addresses[0]) == 4


def test_a_weight_that_changes_without_a_gradient_survives_sleep(robot):
    config = recipes.load(str(robot), ["policy.learn_std=false"])
    trainer = build(config, collect(config)[0])
    for _ in range(3):
        trainer.sleep()
        trainer.wake()
        trainer.policy.log_std.data += 1
    assert trainer.policy.log_std.tolist() == [2.5, 2.5]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_separate_engine_holds_16_bit_weights_and_gets_them_so(lora_rank, text, untraced):
    config = recipes.load(str(text), ["trainer.precision=bfloat16", f"policy.lora_rank={lora_rank}"])
    compute, (spec, _) = Compute.detect("bfloat16", gpu=False), collect(config)
    sent, held = tensors(build(config, spec)), roles.build_engine_policy(config, spec, compute).tensors()
    assert same(sent, held) and {name: t.dtype for name, t in sent.items()} == {n: t.dtype for n, t in held.items()}
    assert {tensor.dtype for tensor in held.values() if tensor.dim() > 1} == {torch.bfloat16}

    config.policy.compile = True
    policy = roles.build_policy(config, spec, compute)
    beside = roles.policy_beside_trainer(policy, compute)
    assert same(beside.tensors(), held) and {tensor.dtype for tensor in policy.tensors().values()} == {torch.float32}
    shared = set(policy.parameters()) & set(beside.parameters())
    assert shared == {weight for weight in policy.parameters() if not weight.requires_grad}


def test_the_16_bit_copy_beside_a_trainer_follows_its_weights(text, untraced, tmp_path):
    lines = train(tmp_path, text, "trainer.precision=bfloat16", "policy.compile=true", "optim.lr=0.03", "run.steps=3")
    assert all(line["logprob_gap"] < 0.03 and line["grad_norm"] > 0 for line in lines[1:])


def test_an_evaluation_builds_no_trainer(recipe, tmp_path, monkeypatch, capsys):
    lines = train(tmp_path, recipe, "optim.lr=0.01")
    monkeypatch.setattr(TorchTrainer, "__init__", None)
    capsys.readouterr()
    assert cli.main(["eval", str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)["means"]["return"] == lines[2]["eval/return"] != lines[0]["eval/return"]


def hold_back_writing(monkeypatch):
    """Returns the event that lets the trainer's files be written."""
    allowed = threading.Event()

    def wait(path, *_):
        assert path.name == "episodes.safetensors" or allowed.wait(30)

    spy(monkeypatch, store, "write", wait)
    return allowed


def test_a_checkpoint_that_is_written_during_a_sleep_is_the_same(text, tmp_path, monkeypatch):
    config = recipes.load(str(text))
    spec, batch = collect(config)
    trainer, (awake, asleep) = build(config, spec), (tmp_path / f"checkpoints/step_{step}" for step in (1, 2))
    trainer.train_step(batch, 1)
    awake.mkdir(parents=True)
    asleep.mkdir()
    trainer.save(awake)
    allowed = hold_back_writing(monkeypatch)
    trainer.start_saving(asleep)
    trainer.sleep()
    allowed.set()
    trainer.saving.result()
    assert all(same(weights(tmp_path, 1, name), weights(tmp_path, 2, name)) for name in ("policy", "optimizer"))


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_the_next_batch_is_collected_while_a_checkpoint_is_written(fails, robot, tmp_path, monkeypatch):
    train(tmp_path / "plain", robot, "run.eval_every=0")
    allowed, saved = hold_back_writing(monkeypatch), []

    def collecting(*_, **__):
        saved.append([path.name for path in (tmp_path / "run").glob("checkpoints/*step_*")])
        if len(saved) == 2:
            allowed.set()
            if fails:
                raise RunError("the reward broke")

    spy(monkeypatch, Collector, "run", collecting)
    if fails:
        with pytest.raises(RunError, match="the reward broke"):
            train(tmp_path / "run", robot, "run.eval_every=0")
    else:
        train(tmp_path / "run", robot, "run.eval_every=0")
    assert saved == [[], [".step_1.partial"]] and same(weights(tmp_path / "run", 1), weights(tmp_path / "plain", 1))
    assert len(metrics(tmp_path / "run")) == 2 - fails


@pytest.mark.parametrize(
    ("recipe_name", "gpus", "settings", "collectors"),
    [
        ("libero_ppo_pi0", 8, [], 16),
        ("libero_ppo_pi0", 8, ["env.shards=1"], 8),
        ("libero_ppo_pi0", 0, [], 1),
        ("maniskill_ppo_openvla", 1, ["placement=single"], 1),
        ("arithmetic_grpo_smollm", 1, [], 1),
    ],
)
def test_by_default_simulators_step_while_a_gpus_engine_works(recipe_name, gpus, settings, collectors):
    shards = place(recipes.load(recipe_name, settings), Cluster(1, gpus)).env_shards
    assert len(shards) == collectors
