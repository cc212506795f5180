"""The real megatron-core, against transformers and the torch trainer: bash tests/run.sh back_ends megatron"""

import logging
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from common import metrics, same, triga, write_model
from jobs import learns_arithmetic, run
from megatron_bench import HEADS, LAYOUTS, MIXTURES, MODELS, THRIFTY, Bench, check, stored
from ranks import build, on_ranks, relative_error, tensors
from standalone import settings, write_wide_model
from triga import UserError
from triga.config import recipes
from triga.training import store
from triga.training.dither import WeightsAsRun

pytestmark = pytest.mark.megatron

CASES = [(model, layout) for model in MODELS for layout in LAYOUTS if layout != "EP=2" or model in MIXTURES]


@pytest.fixture(scope="module")
def bench(text, tmp_path_factory):
    return Bench(text, tmp_path_factory.mktemp("bench"), "trainer.precision=float32")


@pytest.fixture(scope="module")
def results(bench, tmp_path_factory):
    work = {(model, at): bench.work(model, at, "trainer=megatron", *LAYOUTS[at]) for model, at in CASES}
    return on_ranks(2, work, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_weights_come_back_bit_for_bit_and_log_probs_are_those_of_transformers(model, layout, bench, results):
    original = transformers.AutoModelForCausalLM.from_pretrained(bench.config(model).policy.path)
    inputs, expected = bench.data(model)[1].inputs, []
    for prompt, completion in zip(inputs["prompt"].tuples(), inputs["completion"].tuples(), strict=True):
        logits = original(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        expected.append((logits / 0.7).log_softmax(1)[range(len(completion)), completion].detach())
    tied = ["lm_head.weight"] * original.config.tie_word_embeddings
    for rank in results:
        assert same(rank[model, layout]["before"], {k: t for k, t in original.state_dict().items() if k not in tied})
        torch.testing.assert_close(rank[model, layout]["logprobs"], torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_one_update_is_the_torch_trainers(model, layout, bench, results):
    expected = bench.expected(model)
    for rank in results:
        check(rank[model, layout], expected)


def test_parity_of_a_full_update_on_two_ranks(bench, tmp_path):
    work = {"": bench.work("moonlight", "ci", "trainer=megatron", *LAYOUTS["TP=2"], *LAYOUTS["EP=2"])}
    check(on_ranks(2, work, tmp_path)[0][""], bench.expected("moonlight"))


def test_every_kind_of_parallelism_at_once(bench, tmp_path):
    """Four ranks, with recomputation and an offloaded optimiser."""
    mixes = {"a": ("TP=2", "PP=2", "EP=2"), "b": ("TP=2", "CP=2", "EP=2"), "c": ("PP=2", "CP=2"), "d": ("EP=2",)}
    work = {
        name: bench.work(
            "qwen3_moe", f"four {name}", "trainer=megatron", *THRIFTY, *(LAYOUTS[part][0] for part in parts)
        )
        for name, parts in mixes.items()
    }
    expected = bench.expected("qwen3_moe")
    for result in on_ranks(4, work, tmp_path)[0].values():
        check(result, expected)


@pytest.mark.parametrize(("model", "first"), [("qwen2", "TP=2"), ("deepseek_r1", "TP=2"), ("qwen3_moe", "EP=2")])
def test_a_checkpoint_resumes_under_another_layout_and_another_trainer(model, first, bench, results, tmp_path):
    saved, plain = results[0][model, first], bench.expected(model)
    expected = bench.work(model, "on", step=2, load=plain["folder"])()
    piped = partial(bench.work, model, step=2)
    work = {
        "megatron": piped("a", "trainer=megatron", *LAYOUTS["PP=2"], load=saved["folder"]),
        "from torch": piped("b", "trainer=megatron", *LAYOUTS["PP=2"], load=plain["folder"]),
        "to torch": piped("c", load=saved["folder"]),
    }
    resumed = on_ranks(2, work, tmp_path)[0]
    assert same(resumed["megatron"]["before"], saved["after"])
    for result in resumed.values():
        check(result, expected, 1e-3)


def test_bfloat16_keeps_float32_weights_in_its_checkpoints(bench, tmp_path):
    """An update of 1e-6 is far below what bfloat16 can hold."""
    narrow = ["trainer=megatron", "trainer.precision=bfloat16", "optim.lr=1e-6", "trainer.max_logprob_gap=1"]
    result = on_ranks(2, {"": bench.work("moonlight", "narrow", *narrow, *LAYOUTS["TP=2"])}, tmp_path)[0][""]
    expected, weights = bench.expected("moonlight"), stored(result, "policy")
    assert 0 < max(float((weights[name] - start).abs().max()) for name, start in expected["before"].items()) < 2e-6
    assert same({name: weights[name].to(tensor.dtype) for name, tensor in result["after"].items()}, result["after"])
    assert (result["logprobs"] - expected["logprobs"]).abs().mean() < 0.1


def first_checkpoint(config, spec, folder):
    folder.mkdir(exist_ok=True)
    build(config, spec).save(folder)


@pytest.mark.parametrize(("model", "layout"), [("qwen2", "PP=2"), ("qwen3_moe", "EP=2"), ("llama", "TP=2")])
def test_every_layout_dithers_as_the_torch_trainer_does(model, layout, bench, tmp_path):
    (spec, _), (architecture, sizes) = bench.data(model), MODELS[model]
    published = write_model(tmp_path / "model", architecture, sizes=sizes, dtype=torch.bfloat16)
    narrow = [f"policy.path={published}", "trainer.precision=bfloat16"]
    first_checkpoint(bench.config(model, *narrow), spec, tmp_path / "torch")
    config = bench.config(model, *narrow, "trainer=megatron", *LAYOUTS[layout])
    on_ranks(2, {"": partial(first_checkpoint, config, spec, tmp_path / "megatron")}, tmp_path / "ranks")
    ours, theirs = (stored({"folder": tmp_path / name}, "policy") for name in ("megatron", "torch"))
    matrices = [name for name in theirs if theirs[name].dim() > 1]
    assert all(torch.equal(ours[name], theirs[name]) for name in matrices)
    assert not any(torch.equal(ours[name], ours[name].bfloat16().float()) for name in matrices)
    assert same(*(dict(WeightsAsRun(tmp_path / name)) for name in ("megatron", "torch")))


def kept_after_backward(config, spec):
    trainer = build(config, spec)
    trainer.memory_dry_run(spec)
    held = [value for layer in trainer._model.decoder.layers for value in vars(layer.mlp.token_dispatcher).values()]
    return sum(torch.is_tensor(value) and value.grad_fn is not None for value in held)


def test_a_recomputed_mixture_holds_on_to_no_graph(bench, tmp_path):
    spec, _ = bench.data("qwen3_moe")
    work = partial(kept_after_backward, bench.config("qwen3_moe", "trainer=megatron", *THRIFTY), spec)
    assert on_ranks(1, {"": work}, tmp_path) == [{"": 0}]


def after_a_nan(config, spec, batch):
    """Return the metrics of an update on a NaN, whether it left the weights alone, the next one's, and the warnings."""
    logging.getLogger("triga").addHandler(said := BufferingHandler(100))
    trainer = build(config, spec)
    before, rewards = tensors(trainer), batch.actions.reward
    spoiled = trainer.train_step(replace(batch, actions=replace(batch.actions, reward=rewards * torch.nan)), 1).metrics
    unchanged = same(before, tensors(trainer))
    return spoiled, unchanged, trainer.train_step(batch, 1).metrics, [record.getMessage() for record in said.buffer]


def test_a_gradient_that_is_not_finite_is_skipped_and_plain_layers_are_announced(bench, tmp_path):
    spec, batch = bench.data("qwen3_moe")
    config = bench.config("qwen3_moe", "trainer=megatron", "algorithm=reinforce_pp", "algorithm.kl_coef=0")
    for rank in on_ranks(2, {"": partial(after_a_nan, config, spec, batch)}, tmp_path):
        spoiled, unchanged, sound, warnings = rank[""]
        assert spoiled["skipped_updates"] == 1 and unchanged and sound["grad_norm"] > 0
        assert any("Transformer Engine is not installed" in warning for warning in warnings)


def refused(config, spec):
    with pytest.raises(UserError) as caught:
        build(config, spec)
    return str(caught.value)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(text, tmp_path):
    file = write_model(tmp_path / "model") / "model.safetensors"
    save_file({name: t for name, t in load_file(file).items() if "1.mlp.up" not in name}, file, {"format": "pt"})
    config = recipes.load(str(text), ["trainer=megatron", f"policy.path={file.parent}"])
    (rank,) = on_ranks(1, {"": partial(refused, config, None)}, tmp_path / "ranks")
    assert "lacks the model's tensor model.layers.1.mlp.up_proj.weight" in rank[""]


def test_sglang_follows_a_run_that_resumes_under_another_layout_and_is_exported(text, tmp_path):
    model = write_wide_model(tmp_path / "model", **HEADS)
    common = [text, f"policy.path={model}", "trainer=megatron", "placement.trainer=cpu:2", "optim.lr=1e-3"]
    common += [*settings("sglang"), "data.max_prompt_tokens=32", "run.eval_every=0", "placement.take_turns=true"]
    run(tmp_path / "run", *common, *LAYOUTS["TP=2"], "run.steps=2")
    assert "from step 2" in run(tmp_path / "run", *common, *LAYOUTS["PP=2"], "run.steps=4")
    lines = metrics(tmp_path / "run")
    assert [line["logprob_gap"] < 1e-4 for line in lines] == [True] * 4
    assert all(any(line["grad_norm"] > 0 for line in half) for half in (lines[:2], lines[2:]))
    assert triga("export", tmp_path / "run", "--to", tmp_path / "export", "--dtype", "float32").returncode == 0
    exported, original = (load_file(folder / "model.safetensors") for folder in (tmp_path / "export", model))
    assert same(exported, dict(store.JoinedTensors(store.load(tmp_path / "run/checkpoints/step_4", "policy"))))
    assert relative_error(exported, original) > 0.01  # so an engine with stale weights would have shown


def test_the_arithmetic_recipe_learns(tmp_path):
    learns_arithmetic(tmp_path, "trainer=megatron", "placement.trainer=cpu:2")
