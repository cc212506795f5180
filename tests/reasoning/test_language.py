"""The language policy, against transformers' own forward pass on one unpadded sequence at a time."""

import asyncio
import inspect
import json
import shutil
from dataclasses import replace
from pathlib import Path

import modelscope_hub.compat
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import TopKLogitsWarper, TopPLogitsWarper
from transformers.utils import cached_file

from common import ARCHITECTURES, same, train, weights, write_model
from ranks import build, collect, moments, relative_error
from triga import UserError, seeds
from triga.compilation.compiler import Compiler
from triga.config import recipes
from triga.ragged import Ragged
from triga.truncation import Truncation
from triga_envs import Packed, Starts
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.env.problems import Problems
from triga_reasoning.model import causal_lm, head
from triga_reasoning.model.causal_lm import SHARES_PROMPTS, CausalLM
from triga_reasoning.model.packing import pack
from triga_reasoning.model.tokens import Vocabulary

PROMPTS = [(5, 6, 7)] * 3 + [tuple(range(10, 22))] * 3 + [(9,)]
STOPS = list(range(1, 16))


def load(path, critic=True, stop=(), **options):
    policy = CausalLM(CausalLMConfig(path=str(path), **options), 8, torch.float32, critic=critic, stop=stop).eval()
    if critic:
        torch.nn.init.normal_(policy.value_head.weight)
    return policy


@torch.no_grad()
def act(policy, prompts=PROMPTS, temperature=1.0, first_key=0):
    column = Ragged.of(torch.tensor([token for row in prompts for token in row]), torch.tensor(list(map(len, prompts))))
    return policy.act({"prompt": column}, seeds.key(first_key + torch.arange(len(prompts))), temperature)


def plain_logprobs(model, decisions, temperature):
    rows = []
    for prompt, completion in zip(PROMPTS, decisions.chunks.tuples(), strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        rows.append(torch.distributions.Categorical(logits=logits / temperature))
    logprobs = [row.log_prob(torch.tensor(ids)) for row, ids in zip(rows, decisions.chunks.tuples(), strict=True)]
    return torch.cat(logprobs), torch.cat([row.entropy() for row in rows])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampling_scoring_and_gradients_match_transformers(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(causal_lm, "LOGITS", 5 * 99)
    policy = load(write_model(tmp_path, architecture, eos_token_id=STOPS))
    assert policy.shares_groups == (architecture in SHARES_PROMPTS) and set(SHARES_PROMPTS) <= ARCHITECTURES.keys()
    decisions = act(policy, temperature=0.8)
    assert len(decisions.lengths.unique()) > 2  # sequences leave the batch at different times
    logprobs, entropy = plain_logprobs(policy.model, decisions, 0.8)
    scores = {name: column.values for name, column in policy.score(decisions.inputs, 0.8, entropy=True).items()}
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(decisions.tokens["logprob"], logprobs, **close)
    torch.testing.assert_close(
        scores, {"logprob": logprobs, "entropy": entropy, "value": decisions.tokens["value"]}, **close
    )
    ours, theirs = (
        torch.autograd.grad(x.mean(), list(policy.model.parameters())) for x in (scores["logprob"], logprobs)
    )
    torch.testing.assert_close(ours, theirs, **close)
    assert len(policy.blocks()) == 2
    adapted = load(tmp_path, lora_rank=2)  # adapters start at zero
    torch.testing.assert_close(adapted.score(decisions.inputs, 0.8, False)["logprob"].values, logprobs, **close)


def test_only_a_chunk_of_logits_ever_exists(tiny_model, monkeypatch):
    policy, rows, kept = load(tiny_model), [], []
    inputs = act(policy).inputs
    monkeypatch.setattr(causal_lm, "LOGITS", 4 * 99)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.numel() // 99))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
        logprobs = policy.score(inputs, 1.0, True)["logprob"].values
    logprobs.sum().backward()
    assert max(rows) == 4 < len(logprobs) / 8
    held = [t for t in kept if t.shape[-1:] == (99,) and t.shape != (32, 99)]
    assert len({t.data_ptr() for t in held}) <= 2  # one chunk's log-probs and probabilities
    assert {len(t) for t in held} == {4}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "llama", "deepseek_v3"])
def test_each_listed_architecture_takes_a_step_and_has_ratio_1_at_learning_rate_0(architecture, text, tmp_path):
    settings = [f"policy.path={write_model(tmp_path / 'model', architecture)}", "run.eval_every=0", "optim.epochs=2"]
    train(tmp_path / "learning", text, *settings)
    assert not same(weights(tmp_path / "learning", 1), weights(tmp_path / "learning", 2))
    still = train(
        tmp_path / "still", text, *settings, "optim.lr=0", "algorithm.clip_low=1e-4", "algorithm.clip_high=1e-4"
    )
    assert all(line["logprob_gap"] < 1e-5 and line["clip_fraction"] == 0 < line["grad_norm"] for line in still)


def test_an_fp8_checkpoint_is_refused_and_a_known_architectures_own_code_is_never_run(tmp_path):
    file = write_model(tmp_path, "deepseek_v3") / "config.json"
    (tmp_path / "theirs.py").write_text("raise SystemExit('this was run')")
    settings = json.loads(file.read_text()) | {
        "auto_map": {"AutoConfig": "theirs.A", "AutoModelForCausalLM": "theirs.B"}
    }
    file.write_text(json.dumps(settings))
    assert type(load(tmp_path, trust_remote_code=True).model).__module__.startswith("transformers.")
    file.write_text(json.dumps(settings | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(UserError, match="quantised with fp8"):
        load(tmp_path)


def test_a_tokenizer_whose_class_does_not_fit_its_file_keeps_its_spaces(tmp_path):
    source = Path(cached_file("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", local_files_only=True))
    shutil.copyfile(source, write_model(tmp_path) / source.name)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    tokenizer = Vocabulary.load(CausalLMConfig(path=str(tmp_path))).tokenizer
    assert tokenizer.decode(tokenizer.encode("1 + 1\nis 2", add_special_tokens=False)) == "1 + 1\nis 2"


def test_a_model_comes_from_modelscope_or_from_its_cache(tiny_model, monkeypatch):
    def download(name, *, repo_type, allow_patterns, local_files_only=False):
        inspect.signature(real).bind(name, repo_type=repo_type, allow_patterns=allow_patterns)
        if name == "owner/absent" or (name == "owner/cached" and not local_files_only):
            raise ConnectionError("no route")
        return str(tiny_model)

    real = modelscope_hub.compat.snapshot_download
    monkeypatch.setattr(modelscope_hub.compat, "snapshot_download", download)
    for name in ("owner/model", "owner/cached"):
        assert act(load(f"modelscope:{name}")).chunks.tuples() == act(load(tiny_model)).chunks.tuples()
    with pytest.raises(UserError, match="could not be fetched from ModelScope: no route"):
        load("modelscope:owner/absent")


sequences = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@given(st.lists(st.tuples(sequences, sequences), min_size=1, max_size=8), st.booleans(), st.sampled_from([1, 60]))
def test_each_packed_token_sees_exactly_its_own_past(pairs, share, stretch):
    prompts, completions = [prompt * stretch for prompt, _ in pairs], [completion for _, completion in pairs]
    packing = pack(prompts, completions, share=share, device="cpu")
    pasts = [p + c[:n] for p, c in zip(prompts, completions, strict=True) for n in range(len(c))]
    width = packing.ids.shape[1]
    for cell, past in zip(packing.predictors.tolist(), pasts, strict=True):
        row, column = divmod(cell, width)
        seen = torch.arange(width) <= column if packing.mask is None else packing.mask[row, 0, column]
        assert tuple(packing.ids[row, seen].tolist()) == past
        assert packing.mask is None or packing.positions[row, seen].tolist() == list(range(len(past)))


def test_rows_are_as_wide_as_costs_least():
    prompts = [(group,) * 100 for group in range(4) for _ in range(8)]
    short, long = ([(member,) * length for member in range(8)] * 4 for length in (65, 4001))
    assert pack(prompts, short, share=True, device="cpu").ids.shape == (4, 100 + 8 * 64)
    alone = pack(prompts, long, share=True, device="cpu")
    assert alone.ids.shape == (32, 4100) and alone.mask is None


def test_a_prompt_and_a_repeated_completion_are_packed_once():
    packing = pack([(5, 6, 7)] * 3, [(1, 2), (1, 3), (4, 2)], share=True, device="cpu")
    assert packing.ids.tolist() == [[5, 6, 7, 1, 4]]


def test_samples_follow_the_model_and_depend_only_on_their_key(tiny_model):
    policy = load(tiny_model)
    assert act(policy, PROMPTS[1:2], first_key=1).chunks.tuples() == act(policy).chunks.tuples()[1:2]
    policy.max_tokens = 1
    counts = act(policy, PROMPTS[:1] * 20000, temperature=0.7).chunks.values.bincount(minlength=99)
    expected = (policy.model(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.7).softmax(0)
    assert (counts / 20000 - expected).abs().sum() < 0.05


def test_a_generation_config_does_not_change_rollouts(tiny_model, tmp_path):
    biased = write_model(tmp_path, do_sample=True, top_k=1, top_p=0.1, repetition_penalty=5.0, temperature=0.1)
    assert act(load(biased)).chunks.tuples() == act(load(tiny_model)).chunks.tuples()


def test_any_stop_token_ends_a_completion_and_is_trained_on(text, tmp_path):
    """The tokenizer pads with its EOS, 1, and the generation config adds more stop ids."""
    model = write_model(tmp_path, eos_token_id=STOPS)
    policy = load(model)
    decisions = act(policy)
    for ids in decisions.chunks.tuples():
        assert not set(ids[:-1]) & set(STOPS) and (ids[-1] in STOPS or len(ids) == 8)
    assert torch.equal(policy.score(decisions.inputs, 1.0, False)["logprob"].lengths, decisions.chunks.lengths)

    env = Problems(recipes.load(str(text), [f"policy.path={model}", "reward.answer=whole", "reward.function=null"]), 3)
    asyncio.run(env.reset(np.arange(3), Starts(np.array([2, 2, 2]), np.zeros(3), {})))
    two = 3 + ord("2") - 32
    step = asyncio.run(env.step(np.arange(3), Packed.of([np.array(ids) for ids in ([two, 1], [two, 9], [two])])))
    assert step.late.success.tolist() == [True] * 3
    assert step.measures["cut_off"].tolist() == [False, False, True]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(compiled, tiny_model, untraced):
    def completions(stop):
        policy = load(tiny_model, stop=stop)
        policy.max_tokens = 30
        if compiled:
            policy.use_compiler(Compiler(enabled=True))
        return list(map(tokenizer.decode, act(policy).chunks.tuples()))

    tokenizer = Vocabulary.load(CausalLMConfig(path=str(tiny_model))).tokenizer
    free = completions([])
    stops = [free[0][:1], free[1][7:10], free[3][18:20], free[5][-2:]]
    ends = [min((text.find(stop) + len(stop) for stop in stops if stop in text), default=None) for text in free]
    assert completions(stops) == [text[:end] for text, end in zip(free, ends, strict=True)] != free


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 3), (0.4, None), (0.6, 10)])
def test_top_k_and_top_p_sample_as_transformers_does(top_p, top_k, compiled, tiny_model, untraced):
    policy, count = load(tiny_model), 4000
    policy.max_tokens = 1
    logits = policy.model(torch.tensor(PROMPTS[:1])).logits[:, -1].detach() / 0.7
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 99)(None, logits))[0].softmax(0)
    if compiled:
        policy.use_compiler(Compiler(enabled=True))
    obs = {"prompt": Ragged.of(torch.tensor(PROMPTS[0] * count), torch.full((count,), 3))}
    with torch.no_grad():
        drawn = policy.act_truncated(obs, seeds.key(torch.arange(count)), 0.7, Truncation(top_p, top_k)).chunks.values
    shares = drawn.bincount(minlength=99) / count
    assert torch.equal(shares > 0, expected > 0) and (shares - expected).abs().sum() < 0.08


def test_memory_settings_do_not_change_the_gradient(text, tmp_path):
    def moments(name, *settings):
        train(tmp_path / name, text, "run.steps=1", "run.eval_every=0", "algorithm=ppo", *settings)
        return weights(tmp_path / name, 1, "optimizer")

    small = moments(
        "small", "trainer.gradient_checkpointing=true", "trainer.microbatch_tokens=1", "engine.batch_decisions=3"
    )
    torch.testing.assert_close(small, moments("plain"), rtol=1e-3, atol=1e-6)


def test_the_trainer_computes_the_values_that_an_engine_does_not_give(text):
    config = recipes.load(str(text), ["algorithm=ppo", "algorithm.credit=token", "trainer.microbatch_tokens=30"])
    spec, batch = collect(config)
    gradients = []
    for has_values in (True, False):
        trainer = build(config, spec)
        torch.nn.init.normal_(trainer.policy.value_head.weight, generator=torch.Generator().manual_seed(0))
        values = trainer.policy.score(batch.inputs, 1.0, False)["value"].values.detach()
        trainer.train_step(replace(batch, tokens=replace(batch.tokens, value=values if has_values else None)), 1)
        gradients.append(moments(trainer))
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_mixed_precision_trains_float32_weights(text, lora_rank, tmp_path):
    settings = ["trainer.precision=bfloat16", "trainer.gradient_checkpointing=true", f"policy.lora_rank={lora_rank}"]
    mixed = train(tmp_path / "mixed", text, "algorithm=ppo", *settings)
    full = train(tmp_path / "full", text, "algorithm=ppo", settings[-1])
    assert mixed[1]["entropy"] != full[1]["entropy"] and mixed[1]["logprob_gap"] < 0.05
    assert {tensor.dtype for tensor in weights(tmp_path / "mixed", 2).values()} == {torch.float32}
    assert not same(weights(tmp_path / "mixed", 1), weights(tmp_path / "mixed", 2))


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_samplers_rounding_is_not_clipped(text, epochs, tmp_path, monkeypatch):
    draw = head.draw

    def draw_with_other_rounding(*arguments):
        tokens, columns = draw(*arguments)
        return tokens, {"logprob": columns["logprob"].bfloat16().float()}

    monkeypatch.setattr(head, "draw", draw_with_other_rounding)
    settings = ["trainer.precision=bfloat16", "optim.lr=0", f"optim.epochs={epochs}", "rollout.max_new_tokens=40"]
    lines = train(tmp_path, text, "algorithm=gspo", "algorithm.clip_low=0", "algorithm.clip_high=0", *settings)[1:]
    assert [line["clip_fraction"] for line in lines] == [0, 0]
    assert min(line["grad_norm"] for line in lines) > 0
    assert min(line["logprob_gap"] for line in lines) > 0


def test_weights_have_their_hugging_face_names(tiny_model):
    assert load(tiny_model, critic=False).tensors().keys() == load_file(tiny_model / "model.safetensors").keys()


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    tensors = load_file(write_model(tmp_path) / "model.safetensors")
    save_file(
        {name: t.clone() for name, t in tensors.items() if name != "model.norm.weight"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"model\.norm\.weight"):
        load(tmp_path)
