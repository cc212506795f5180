"""Lag, faults, the trace and sleep, in one process. test_ray.py has the same on Ray."""

import asyncio
import json
import subprocess
import sys
import time

import pytest
import torch

from common import metrics, same, trace, train, weights
from jobs import WITH_TESTS
from ranks import build, collect
from spies import OneDevice, limit_memory, spy
from triga import RunError, seeds
from triga.config import recipes
from triga.device import Compute
from triga.ragged import move
from triga.rollout.collector import Collector
from triga.rollout.engine import HFEngine
from triga.training.memory.dummy_inputs import longest_inputs
from triga.training.torch_trainer import TorchTrainer
from triga.workers import roles
from triga_envs import Spec
from walk import InlineEnv


@pytest.mark.parametrize(
    ("variant", "lag"),
    [("algorithm=grpo", 0), ("algorithm=dapo", 0), *(("rollout.horizon=4", lag) for lag in (0, 1, 3))],
)
def test_batches_come_in_order_and_never_lag_too_far(robot, lag, variant, tmp_path, monkeypatch):
    """The trainer is held until collection is as far ahead as it may be."""
    batches, finished = [], []
    for name in ("run", "advance"):

        async def counted(*args, method=getattr(Collector, name), **kwargs):  # noqa: B008
            batch = await method(*args, **kwargs)
            finished.append(batch)
            return batch

        monkeypatch.setattr(Collector, name, counted)

    def slowly(trainer, batch, step):
        batches.append(batch)
        while len(finished) < 2 * min(step + lag, 7):
            time.sleep(0.002)
        assert len(finished) == 2 * min(step + lag, 7)

    spy(monkeypatch, TorchTrainer, "train_step", slowly)
    lines = train(tmp_path, robot, variant, f"run.max_lag={lag}", "run.steps=7", "run.eval_every=0", "env.shards=2")
    assert [line["lag"] for line in lines] == [min(lag, step) for step in range(7)]
    assert [set(batch.decisions.version.tolist()) for batch in batches] == [{max(0, n - lag)} for n in range(7)]
    assert [line["logprob_gap"] > 1e-5 for line in lines] == [line["lag"] > 0 for line in lines]
    if "algorithm" in variant:
        assert torch.cat([batch.episodes.number for batch in batches]).tolist() == list(range(7 * 8))


@pytest.mark.slow
def test_a_checkpoint_holds_nothing_of_the_batches_collected_ahead(robot, tmp_path):
    """At learning rate 0 the weights' age makes no difference, so a resume must give the same episodes."""
    settings = ["rollout.horizon=4", "optim.lr=0", "algorithm.gamma=0.9", "run.steps=6", "run.eval_every=2"]
    unbroken = train(tmp_path / "unbroken", robot, *settings)
    train(tmp_path / "ahead", robot, *settings, "run.max_lag=2")
    for later in (4, 5, 6):
        (tmp_path / f"ahead/checkpoints/step_{later}").rename(tmp_path / f"{later}")
    resumed = train(tmp_path / "ahead", robot, *settings, "run.max_lag=2")
    for name in ("episodes", "env_steps"):
        assert [line.get(name) for line in resumed] == [line.get(name) for line in unbroken]
    for step in (3, 6):
        first, second = (weights(tmp_path / run, step, "episodes") for run in ("ahead", "unbroken"))
        assert first.keys() == second.keys() and all(first[name].shape == second[name].shape for name in first)
        assert torch.equal(first["slots/number"], second["slots/number"])


def test_in_bfloat16_a_stale_batch_is_still_clipped_against_its_sampler(text):
    config = recipes.load(str(text), ["trainer.precision=bfloat16", "optim.lr=0.1", "trainer.max_logprob_gap=0.05"])
    spec, batch = collect(config)
    trainer = build(config, spec)
    fresh, stale = trainer.train_step(batch, 1).metrics, trainer.train_step(batch, 2).metrics
    assert fresh["clip_fraction"] == 0 and stale["clip_fraction"] > 0.1 and stale["logprob_gap"] > 0.05


@pytest.mark.parametrize("sleep", [False, True])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_after_a_sync_an_engine_is_like_a_fresh_one(text, sleep, lora_rank, tmp_path):
    config = recipes.load(str(text), ["optim.lr=0.1", f"policy.lora_rank={lora_rank}", "trainer.bucket_mb=0.001"])
    spec, batch = collect(config)
    compute, trainer = Compute.detect("float32", gpu=False), build(config, spec)
    trainer.train_step(batch, 1)
    trainer.save(tmp_path)
    resumed = build(config, spec)
    resumed.restore(tmp_path, resume=True)
    policy = roles.build_policy(config, spec, compute)
    engine, fresh = HFEngine(config.engine, policy, compute), HFEngine(config.engine, trainer.policy, compute)
    question = {"prompt": batch.inputs["prompt"]}, seeds.key(torch.arange(8)), 1.0

    async def run():
        before = await engine.act(*question)
        if sleep:
            await engine.sleep()
            assert not any(parameter.untyped_storage().nbytes() for parameter in policy.parameters())
            await engine.wake()
        await engine.load(resumed.weights(), 7)
        return before, await engine.act(*question), await fresh.act(*question)

    before, after, expected = asyncio.run(run())
    assert (before.version, after.version) == (0, 7)
    assert same(after.tokens, expected.tokens) and not same(after.tokens, before.tokens)
    assert all(("lora_" in name) == bool(lora_rank) for bucket in resumed.weights() for name in bucket)


def test_a_sleeping_trainer_holds_nothing_on_its_device(text):
    config = recipes.load(str(text), ["algorithm.kl_coef=0.1"])
    spec, batch = collect(config)
    trainer = build(config, spec)
    trainer.train_step(batch, 1)
    trainer.sleep()
    held = [
        *trainer.policy.parameters(),
        *trainer._reference.module.parameters(),
        *trainer._optimizer.state().values(),
    ]
    assert len(held) > 100 and not any(tensor.untyped_storage().nbytes() for tensor in held)


@pytest.mark.slow
@pytest.mark.parametrize(("from_call", "restart"), [(0, "the beginning"), (2, "step 1")])
def test_out_of_memory_halves_the_micro_batches_and_keeps_the_run(
    text, from_call, restart, tmp_path, monkeypatch, caplog
):
    settings = ["trainer.microbatch_tokens=256", "run.steps=3", "optim.eps=1e-4", "algorithm.entropy_coef=0.01"]
    unbroken = train(tmp_path / "unbroken", text, *settings)
    sizes = limit_memory(monkeypatch, 7, from_call)
    lines = train(tmp_path / "run", text, *settings)
    assert f"from {restart}, with trainer.microbatch_tokens=128" in caplog.text and sizes[0] == max(sizes) == 8
    assert lines == [pytest.approx(line, abs=1e-5) for line in unbroken]


def test_the_largest_micro_batch_is_tried_before_anything_is_collected(text, tmp_path, monkeypatch):
    limit_memory(monkeypatch, 0)
    monkeypatch.setattr(Collector, "run", None)
    with pytest.raises(RunError, match=r"(?s)ran out of memory.*gradient_checkpointing.*restarts are spent"):
        train(tmp_path, text)


def test_a_stuck_call_misses_its_deadline_and_says_where_each_role_was(robot, tmp_path, monkeypatch):
    async def step(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(InlineEnv, "step", step)
    with pytest.raises(
        RunError, match=r"env 0 has been in step for .*\n  between calls: trainer 0, engine 0\n  in step"
    ):
        train(tmp_path, robot, "run.timeout_s=0.7", "run.max_restarts=0")


def test_the_trace_has_every_roles_phases_and_survives_a_kill(robot, tmp_path):
    train(tmp_path, robot, "env.shards=2")
    (tmp_path / "trace.json").write_bytes((tmp_path / "trace.json").read_bytes()[:-30])
    train(tmp_path, robot, "env.shards=2", "run.steps=3")
    spans = trace(tmp_path)
    phases = {"step", "collect", "train", "sync", "eval", "save", "report"}
    assert {span["name"] for span in spans["runner"]} == phases | {"collected", "longest episode"}
    assert {"act", "load"} <= {span["name"] for span in spans["engine 0"]} and len(spans["env 0"]) > 20
    line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    update = [span for span in spans["trainer 0"] if span["name"] == "train_step"]
    assert len(update) == 3 and 0 < update[-1]["dur"] / 1e6 <= line["time/train"] + 1e-4
    assert 0 < line["perf/trainer_busy"] <= line["time/train"] / line["time/step"] + 0.01
    assert 0 < line["perf/engine_busy"] < 1 and 0 < line["perf/env_busy"] < 1


def test_one_device_never_imports_ray(robot, tmp_path, monkeypatch):
    arguments = ["train", str(robot), f"run.dir={tmp_path}", "run.max_lag=1"]
    code = f"import sys, walk, triga.cli as c; print(c.main({arguments}), 'ray' in sys.modules)"
    monkeypatch.setenv("PYTHONPATH", WITH_TESTS["PYTHONPATH"])
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0 False\n"
    assert len(metrics(tmp_path)) == 3


CAMERA = {"image": (64, 64, 3), "state": (9,), "instruction": ()}


@pytest.mark.parametrize("policy", ["mlp", "smallvla", "causal_lm", "lora"])
def test_forward_and_backward_on_meta_mix_no_devices(policy, text):
    cpu, meta = (Compute(torch.device(name), torch.float32) for name in ("cpu", "meta"))
    if policy in ("mlp", "smallvla"):
        config = recipes.load(f"maniskill_ppo_{policy}", ["optim.minibatch_decisions=2"])
        spec = Spec(["task"], range(1), range(1), 1, CAMERA, (3,), 4)
    else:
        config = recipes.load(str(text), ["algorithm=ppo", f"policy.lora_rank={2 * (policy == 'lora')}"])
        spec, _ = collect(config)
    model = roles.build_policy(config, spec, cpu)
    inputs = longest_inputs(spec, model, cpu.device, 2)
    # Token ids are read on the host, which `meta` cannot do.
    inputs = inputs if "prompt" in inputs else move(inputs, meta.device)
    model.to(meta.device)
    with OneDevice():
        scores = model(inputs, 1.0, True)
        sum(column.values.sum() for column in scores.values()).backward()
    assert scores.keys() == {"logprob", "value", "entropy"}
    assert all(parameter.grad.is_meta for parameter in model.parameters() if parameter.requires_grad)
