"""The compiled path's CUDA half: graphs, FlexAttention, the memory trial and pinned sleep. bash tests/run.sh gpu"""

import asyncio
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import vlas
from common import LARGE, same, train, weights, write_model
from compiled_path import CASES, TEXTS, check, groups, live, prepare, prompts
from ranks import build, collect, on_ranks, relative_error
from triga import seeds
from triga.compilation.compiler import Compiler
from triga.compilation.graphs import Graphs
from triga.config import recipes
from triga.device import Compute
from triga.results.folder import RunFolder
from triga.rollout.engine import HFEngine
from triga.workers import roles
from triga_embodied.vla.robot import resample
from triga_reasoning.model import tree

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpus")]

GPU = torch.device("cuda")


@contextmanager
def memory_limit(nbytes):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("case", CASES)
def test_the_compiled_path_decides_and_trains_as_the_plain_one_does(case, request, tmp_path):
    plain, compiled, data = prepare(case, request, tmp_path)
    result = live(compiled, *data, tmp_path / "compiled", gpu=True)
    check(result, live(plain, *data, tmp_path / "plain", gpu=True), 1e-2)
    assert result["captures"]


@pytest.mark.parametrize("case", ["llama, LoRA", "openvla_oft", "pi0"])
def test_it_does_so_under_fsdp2_too(case, gpus, request, tmp_path):
    plain, compiled, data = prepare(case, request, tmp_path)
    compiled.trainer.cpu_offload = gpus == 1  # which shards even one rank
    work = {case: partial(live, compiled, *data, tmp_path / "compiled", gpu=True)}
    result = on_ranks(gpus, work, tmp_path / "ranks", gpu=True)[0][case]
    check(result, live(plain, *data, tmp_path / "plain", gpu=True), 1e-2)
    assert result["sharded"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flex_attentions_gradient_is_the_dense_masks_at_any_width(dtype):
    compiler = Compiler(enabled=True)
    for seed in range(3):
        mask = tree.TreeMask.of(tree.pack_trees(*groups(1 + seed, 140, 100, seed), GPU), GPU, dtype, compiled=True)
        inputs = [
            torch.randn(1, n, len(mask.ends), 128, device=GPU, dtype=dtype, requires_grad=True) for n in (12, 2, 2)
        ]
        outputs = compiler.call(tree.TreeMask.attend, mask, *inputs, None), mask.attend(*inputs, None)
        flex, dense = (dict(enumerate(torch.autograd.grad(out.float().square().sum(), inputs))) for out in outputs)
        assert relative_error(*({n: g.float() for n, g in side.items()} for side in (flex, dense))) < 0.03
    assert compiler.enabled


@pytest.mark.parametrize("family", vlas.FAMILIES)
def test_a_decision_is_one_replay(family, vla, monkeypatch):
    config, compute, replays = recipes.load(str(vla(family))), Compute.detect("auto", gpu=True), []
    engine = HFEngine(config.engine, roles.build_engine_policy(config, vlas.libero(config.env.chunk), compute), compute)
    engine._is_checked = True  # The self-check would replay a graph of its own.
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    first, again = (asyncio.run(engine.act(vlas.observations(TEXTS), torch.arange(3), 1.0)) for _ in range(2))
    torch.testing.assert_close(again.tokens, first.tokens)
    assert len(replays) == 1


def test_long_completions_are_the_plain_decoders(text, tmp_path):
    settings = [f"policy.path={write_model(tmp_path)}", "rollout.max_new_tokens=300", "trainer.precision=float32"]
    compute, made = Compute.detect("float32", gpu=True), []
    obs = {"prompt": prompts([tuple(range(10, 12 + row // 8 * 9)) for row in range(40)])}
    for compiled in (True, False):
        config = recipes.load(str(text), [*settings, f"policy.compile={compiled}"])
        engine = HFEngine(config.engine, roles.build_policy(config, None, compute), compute)
        made.append(asyncio.run(engine.act(obs, seeds.key(torch.arange(40)), 1.0)).chunks.tuples())
        assert engine._policy.compiler.captures == compiled
    assert sum(ours == plain for ours, plain in zip(*made, strict=True)) >= 38 and max(map(len, made[0])) > 128


def test_a_run_stops_compiling_and_capturing(text, tmp_path, caplog):
    settings = ["placement=single", "rollout.groups=8", "rollout.max_new_tokens=200"]
    train(tmp_path, text, *settings, "run.steps=10", "run.eval_every=0")
    lines = RunFolder(tmp_path).metrics()
    assert "goes on without" not in caplog.text and not same(weights(tmp_path, 9), weights(tmp_path, 10))
    assert sum(line["perf/compilations"] for line in lines[5:]) <= 1 < lines[0]["perf/compilations"]


def test_a_capture_that_fails_leaves_the_gpu_usable(caplog):
    graphs = Graphs(Compiler(enabled=True))

    def reads(x):
        return x * x.sum().item()

    assert [float(graphs.call(reads, torch.ones(size, device=GPU)).sum()) for size in (2, 3)] == [4, 9]
    torch.cuda.empty_cache()
    assert caplog.text.count("could not be captured") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_the_trial_fills_the_memory_that_there_is_and_the_update_fits(text, tmp_path):
    settings = [f"policy.path={write_model(tmp_path, sizes=LARGE | {'initializer_range': 0.02})}"]
    settings += ["rollout.groups=32", "rollout.group_size=8", "trainer.max_logprob_gap=9"]
    spec, batch = collect(recipes.load(str(text), settings))
    config, fits = recipes.load(str(text), [*settings, "rollout.max_new_tokens=500"]), []
    for gigabytes in (3, 16):
        with memory_limit(gigabytes * 1e9):
            trainer = build(config, spec, gpu=True)
            fits.append(trainer.memory_dry_run(spec))
            assert trainer.train_step(batch, 1).metrics["grad_norm"] > 0
        del trainer
    small, large = fits
    assert (
        small.recomputed_layers > large.recomputed_layers == 0 and large.microbatch_tokens > 3 * small.microbatch_tokens
    )


def test_the_frozen_cache_stays_on_the_gpu(vla):
    config = recipes.load(str(vla("pi0")), ["optim.epochs=2", "trainer.max_logprob_gap=9"])
    spec, batch = collect(config)
    trainer = build(config, spec, gpu=True)
    trainer.memory_dry_run(spec)
    loader = trainer.loader(batch, passes=2)
    loader.inputs(torch.arange(3), seeds.key(0))
    assert [digest["prefix_cache"].values.is_cuda for digest in loader._cache._kept.values()] == [True] * 3


def test_sleep_is_into_pinned_memory_and_a_checkpoint_can_be_written_from_it(text, tmp_path):
    config = recipes.load(str(text), ["policy.lora_rank=2", "trainer.max_logprob_gap=9"])
    spec, batch = collect(config)
    trainer = build(config, spec, gpu=True)
    trainer.train_step(batch, 1)
    expected = {name: tensor.detach().cpu() for name, tensor in trainer.policy.tensors().items()}
    (folder := tmp_path / "checkpoints/step_1").mkdir(parents=True)
    trainer.sleep()
    trainer.save(folder)
    trainer.wake()
    assert same(weights(tmp_path, 1), expected) and trainer.train_step(batch, 2).metrics["grad_norm"] > 0
    assert {piece.is_pinned() for copy in trainer._offloader._copies.values() for piece in copy.pieces} == {True}


@pytest.mark.parametrize("method", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("shape", [(256, 256), (480, 640), (300, 200)])
def test_a_frame_resized_on_the_gpu_has_pillows_bytes(shape, method):
    frames = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, *shape, 3), dtype=np.uint8))
    assert torch.equal(
        resample.resize(frames.cuda(), 224, 224, method).cpu(), resample.resize(frames, 224, 224, method)
    )
