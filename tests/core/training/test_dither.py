"""In bfloat16, rounded weights follow small updates, while the model at the start is the published one."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from common import same, train, weights, write_model
from ranks import build, collect, on_ranks
from triga import cli
from triga.config import recipes
from triga.training import sharding
from triga.training.dither import Dither, WeightsAsRun, fill_as_run
from triga.workers import roles


@pytest.fixture(scope="module")
def narrow(text, tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("published"), dtype=torch.bfloat16)
    return [text, f"policy.path={model}", "trainer.precision=bfloat16", "trainer.max_logprob_gap=1"]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_subnormal=False), min_size=1), st.integers(0, 99))
def test_a_dithered_weight_rounds_to_what_it_was_however_its_tensor_is_cut(numbers, cut):
    published = torch.tensor(numbers).bfloat16()
    whole, pieces = published.float(), published.float()
    Dither(0).spread("weight", whole)
    Dither(0).spread("weight", pieces[:cut])
    Dither(0).spread("weight", pieces[cut:], cut)
    assert torch.equal(whole.bfloat16(), published)
    assert torch.equal(whole, pieces)


def test_on_average_the_rounded_weights_take_a_step_far_below_their_spacing():
    published = (0.1 * torch.randn(10**6, generator=torch.Generator().manual_seed(0))).bfloat16().float()
    dithered = published.clone()
    Dither(0).spread("weight", dithered)
    taken = [float(((start + 4e-6).bfloat16() - published).mean()) / 4e-6 for start in (dithered, published)]
    assert taken[0] == pytest.approx(1, abs=0.05)
    assert taken[1] < 0.05


def test_weights_that_were_published_in_float32_stay_as_they_are():
    published = torch.tensor([0.1, 0.5])
    Dither(0).spread("weight", weight := published.clone())
    assert torch.equal(weight, published)


def test_a_run_starts_as_the_published_model_and_exports_the_one_that_acted(narrow, tmp_path):
    published = load_file(f"{narrow[1].partition('=')[2]}/model.safetensors")
    lines = train(tmp_path / "still", *narrow, "optim.lr=0", "algorithm.kl_coef=0.1")
    train(tmp_path / "moved", *narrow, "optim.lr=1e-5")
    for name in ("still", "moved"):
        assert cli.main(["export", str(tmp_path / name), "--to", str(tmp_path / f"{name}_out"), "--dtype=float32"]) == 0
    still, moved = (load_file(tmp_path / f"{name}_out/model.safetensors") for name in ("still", "moved"))
    assert same(still, {name: weight.float() for name, weight in published.items()})
    assert lines[-1]["loss/kl"] == 0
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(moved[name], weights(tmp_path / "moved", 2)[name].bfloat16().float())
    assert (moved[name] - still[name]).abs().mean() > 5e-6


def test_an_evaluation_in_float32_has_the_weights_that_acted(narrow, tmp_path):
    train(tmp_path, *narrow)
    targets = {name: torch.zeros_like(weight) for name, weight in weights(tmp_path, 2).items()}
    fill_as_run(targets, tmp_path / "checkpoints/step_2")
    assert same(targets, dict(WeightsAsRun(tmp_path / "checkpoints/step_2")))
    assert not same(targets, weights(tmp_path, 2))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "deepseek_v3"])
def test_dithering_changes_no_log_prob(architecture, narrow, tmp_path):
    model = write_model(tmp_path, architecture, dtype=torch.bfloat16)
    config = recipes.load(str(narrow[0]), [*narrow[1:], f"policy.path={model}"])
    spec, batch = collect(config)
    trainer = build(config, spec)
    with trainer.compute.autocast():
        policies = (trainer.policy, roles.build_policy(config, spec, trainer.compute))
        dithered, published = (policy.score(batch.inputs, 1.0, False)["logprob"].values for policy in policies)
    assert torch.equal(dithered, published)


def test_a_resumed_run_is_the_unbroken_one(narrow, tmp_path):
    train(tmp_path / "unbroken", *narrow, "run.steps=3")
    train(tmp_path / "resumed", *narrow)
    train(tmp_path / "resumed", *narrow, "run.steps=3")
    assert same(weights(tmp_path / "resumed", 3), weights(tmp_path / "unbroken", 3))


def starting_weights(config, spec):
    tensors = build(config, spec).policy.tensors()
    return {name: sharding.full_tensor(tensor.detach(), torch.device("cpu")) for name, tensor in tensors.items()}


@pytest.mark.slow
def test_any_number_of_ranks_starts_from_the_same_weights(narrow, tmp_path):
    config = recipes.load(str(narrow[0]), narrow[1:])
    spec, _ = collect(config)
    alone = starting_weights(config, spec)
    assert any(not torch.equal(weight, weight.bfloat16().float()) for weight in alone.values())
    for rank in on_ranks(3, {"weights": partial(starting_weights, config, spec)}, tmp_path):
        assert same(rank["weights"], alone)
