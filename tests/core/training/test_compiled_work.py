"""The compiled path does the plain path's arithmetic, and little more: tree rows, the draw, the head, and padding."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils.flop_counter import FlopCounterMode

import vlas
from common import write_model
from compiled_path import TEXTS, groups, language_model
from ranks import build, collect
from triga.capabilities import SharedPrefixes
from triga.compilation.compiler import Compiler
from triga.config import recipes
from triga.ragged import take
from triga.training import split
from triga_embodied.vla.robot import resample
from triga_reasoning.model import causal_lm, head, tree

CPU, GPU = torch.device("cpu"), torch.device("cuda")
sequences = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@given(st.lists(st.tuples(sequences, sequences), min_size=1, max_size=8))
def test_each_token_of_a_tree_row_sees_exactly_its_own_past(pairs):
    asked, completions = zip(*pairs, strict=True)
    row = tree.pack_trees(asked, completions, CPU)
    pasts = [prompt + completion[:n] for prompt, completion in pairs for n in range(len(completion))]
    for query, past in zip(row.predictors.tolist(), pasts, strict=True):
        seen = (torch.arange(len(row.ids)) <= query) & (query < row.ends)
        assert tuple(row.ids[seen].tolist()) == past and row.positions[seen].tolist() == list(range(len(past)))


def test_the_worked_example_of_a_tree_row(monkeypatch):
    monkeypatch.setattr(tree, "padded_width", lambda tokens, device: 7)
    row = tree.pack_trees([(1, 2)] * 2, [(3, 4, 9), (5, 9)], CPU)
    expected = [[1, 2, 3, 4, 5, 0, 0], [0, 1, 2, 3, 2, 0, 0], [5, 5, 4, 4, 5, 6, 7], [1, 2, 3, 1, 4]]
    assert [column.tolist() for column in row] == expected


@pytest.mark.parametrize(("count", "members"), [(1, 1), (1, 8), (3, 24)])
def test_attention_in_spans_gives_the_dense_masks_outputs_and_gradients(count, members):
    row = tree.pack_trees(*(rows[:members] for rows in groups(count, 150, 60)), CPU)
    inputs = [torch.randn(1, heads, len(row.ids), 8, requires_grad=True) for heads in (4, 2, 2)]
    results = []
    for compiled in (False, True):
        attended = tree.TreeMask.of(row, CPU, torch.float32, compiled=compiled).attend(*inputs, 0.3)
        read = attended[:, :, row.predictors]
        results.append((read, torch.autograd.grad(read.square().sum(), inputs)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prompt", [3, 300])
def test_the_block_tables_are_those_that_torch_finds_from_the_dense_mask(prompt):
    ends = tree.pack_trees(*groups(2, prompt, 150), GPU).ends
    expected = create_block_mask(lambda b, h, q, k: (k <= q) & (q < ends[k]), None, None, len(ends), len(ends), "cpu")
    ours = BlockMask(expected.seq_lengths, *tree.block_tables(ends))
    for kind in ("kv", "full_kv", "q", "full_q"):
        counts = getattr(expected, f"{kind}_num_blocks")
        listed = torch.arange(counts.shape[-1]) < counts[..., None]
        assert torch.equal(getattr(ours, f"{kind}_num_blocks"), counts) and counts.dtype == ours.kv_indices.dtype
        assert torch.equal(getattr(ours, f"{kind}_indices")[listed], getattr(expected, f"{kind}_indices")[listed])
    assert prompt < tree.BLOCK or expected.full_kv_num_blocks.any()


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)])
@torch.no_grad()
def test_flex_attention_compiles_once_for_any_width_and_gives_what_the_dense_mask_does(real, request):
    """Only forward, which is all that a CPU has."""
    torch._dynamo.reset() if real else request.getfixturevalue("traced")
    compiler, counts = Compiler(enabled=True), []
    for seed in range(3):
        ends = tree.pack_trees(*groups(1 + seed, 140, 30, seed), GPU).ends
        query, key, value = (torch.randn(1, heads, len(ends), 16) for heads in (4, 2, 2))
        flex = compiler.call(tree.TreeMask.attend, tree.TreeMask(ends, tree.block_tables(ends)), query, key, value, 0.3)
        torch.testing.assert_close(flex, tree.TreeMask(ends, ()).attend(query, key, value, 0.3), atol=1e-4, rtol=0)
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert compiler.enabled and len(set(counts)) == 1


@given(st.integers(0, 2**31), st.sampled_from([5, 128, 1000]))
def test_the_draw_in_two_levels_takes_the_plain_draws_token(seed, vocabulary):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(16, vocabulary, generator=generator)
    logits[:, 0] = logits[:, -1] = logits[:, 256:384] = -torch.inf
    uniforms = torch.rand(16, generator=generator, dtype=torch.float64)
    uniforms[:2] = torch.tensor([2**-53, 1 - 2**-53], dtype=torch.float64)
    tokens = head.invert_distribution(logits, lambda some: some - logits.logsumexp(1, keepdim=True), uniforms)
    assert logits.gather(1, tokens[:, None]).isfinite().all()
    assert torch.equal(tokens[2:], causal_lm._sample(logits.log_softmax(1), uniforms)[2:])


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_the_compiled_head_keeps_no_float32_logits(precision, text, request, monkeypatch):
    if precision == "float32":
        request.getfixturevalue("untraced")
    monkeypatch.setattr(head, "LOGITS", 20 * 99)
    policy, kept, dtype = language_model(text, "policy.compile=true"), [], getattr(torch, precision)
    states, ids = torch.randn(50, 32, requires_grad=True), torch.arange(50)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x),
        torch.autocast("cpu", dtype, enabled=precision != "float32"),
    ):
        logprobs = head.score(policy, states, ids, 0.7, entropy=True, dtype=dtype)["logprob"]
    expected = (policy.model.lm_head(policy.model.model.norm(states)) / 0.7).log_softmax(1)[ids, ids]
    torch.testing.assert_close(logprobs, expected, atol=1e-5 if precision == "float32" else 0.05, rtol=0)
    logits = {tensor.dtype for tensor in kept if tensor.shape[-1:] == (99,) and len(tensor) != 32}
    assert policy.compiler.enabled and logits == {dtype} - {torch.float32}


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 30)), min_size=1), st.integers(1, 99))
def test_packed_micro_batches_hold_each_decision_once_and_fit_their_budget(decisions, budget):
    ids, own = torch.tensor(decisions).T
    prefixes = SharedPrefixes(ids, 5 * ids)
    runs = split.packed_microbatches(own + prefixes.lengths, prefixes, budget)
    assert torch.cat(runs).tolist() == list(range(len(ids)))
    assert all(len(run) <= 1 or own[run].sum() + 5 * ids[run].unique().sum() <= budget for run in runs)


def test_only_the_last_micro_batch_can_need_filler_rows():
    runs = split.microbatches(torch.full((109,), 10), 470, bucketed=True)
    assert [len(run) for run in runs] == [44, 44, 21]


def test_packed_micro_batches_are_nearly_full():
    asked, completions = groups(64, 100, 330)
    ids, own = torch.arange(512) // 8, torch.tensor([len(completion) for completion in completions])
    packed = split.packed_microbatches(own + 100, SharedPrefixes(ids, torch.full((512,), 100)), 4096)
    padded = split.microbatches(own + 100, 4096, ids)
    assert len(packed) < 1.15 * (own.sum() + 64 * len(asked[0])) / 4096 < len(padded) / 2


def test_a_text_updates_flops_are_within_15_percent_of_the_least(text, untraced, monkeypatch, tmp_path):
    """With a GPU's padding. A CPU's attention kernel is not counted, so FlexAttention's is the next test's."""
    monkeypatch.setattr(causal_lm, "pack_trees", lambda asked, said, _: tree.pack_trees(asked, said, GPU))
    settings = [f"policy.path={write_model(tmp_path)}", "rollout.groups=5", "rollout.group_size=8"]
    settings += ["rollout.max_new_tokens=200", "trainer.microbatch_tokens=1024"]
    spec, batch = collect(recipes.load(str(text), settings))
    trainer = build(recipes.load(str(text), [*settings, "policy.compile=true"]), spec)
    with FlopCounterMode(display=False) as counter:
        result = trainer.train_step(batch, 1)
    model, lengths = trainer.policy.model, batch.inputs["completion"].lengths
    tokens = sum(map(len, set(batch.inputs["prompt"].tuples()))) + (lengths - 1).sum()
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.dim() == 2)
    least = 6 * int(tokens * in_layers + lengths.sum() * model.lm_head.weight.numel())
    assert lengths.max() > 5 * lengths.min() and 0.95 * least < counter.get_total_flops() < 1.15 * least
    assert least < result.model_flops < 3 * least  # It has attention too, which is much of so narrow a model.


@pytest.mark.parametrize("mean_length", [256, 2048])
def test_with_flex_attentions_whole_blocks_a_real_models_flops_are_within_15_percent_too(mean_length):
    """Qwen2.5-1.5B has 1.31e9 weights in 28 layers of width 1,536."""
    row = tree.pack_trees(*groups(2, 128, mean_length), GPU)
    tokens = int(row.predictors.max()) + 1
    partial, _, full, *_ = tree.block_tables(row.ends)
    computed = 6 * 1.31e9 * len(row.ids) + 12 * 28 * 1536 * int((partial + full).sum()) * tree.BLOCK**2
    least = 6 * 1.31e9 * tokens + 12 * 28 * 1536 * int((row.positions[:tokens] + 1).sum())
    assert least < computed < 1.15 * least


@pytest.mark.parametrize("family", ["openvla_oft", "pi0"])
def test_a_vla_updates_flops_are_within_15_percent_of_its_decisions_one_at_a_time(family, vla, untraced):
    """17 decisions are padded to 18, which is the largest share that filler rows can take."""
    compiled, plain = (vlas.build(vla(family), "policy.cameras=1", f"policy.compile={on}") for on in (True, False))
    with torch.no_grad():
        inputs = plain.act(vlas.observations((TEXTS * 6)[:17]), torch.arange(17), 1.0).inputs

    def flops(policy, parts):
        with FlopCounterMode(display=False) as counter:
            for rows in parts:
                policy.score(take(inputs, rows), 1.0, False)["logprob"].values.sum().backward()
        return counter.get_total_flops()

    least = flops(plain, torch.arange(17).split(1))
    assert least < flops(compiled, [torch.arange(17)]) < 1.15 * least
    assert 0.3 * least < sum(map(sum, compiled.model_flops(inputs))) < 1.15 * least  # It counts only the blocks.


@given(st.integers(0, 2**31), *[st.integers(8, 70) | st.sampled_from([224, 256, 480])] * 4, st.booleans())
def test_resizing_with_torch_gives_pillows_bytes(seed, height, width, new_height, new_width, bicubic):
    frame = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    resized = resample.resize_with_torch(torch.from_numpy(frame)[None], new_height, new_width, method)
    assert np.array_equal(resized[0], Image.fromarray(frame).resize((new_width, new_height), method))
