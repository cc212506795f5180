"""What CUDA graphs and compiling need, shown without a GPU: no reads, fixed addresses, few shapes, and a way on."""

import asyncio
import json
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpu_graphs
import vlas
from common import train, write_model
from compiled_path import CPU, TEXTS, language_model, prompts
from jobs import close
from transfers import META, Transfers
from triga import perf, seeds
from triga.compilation import compiler, graphs
from triga.compilation.padding import bucket_size
from triga.config import HFEngineConfig
from triga.rollout.engine import HFEngine
from triga_embodied.vla.nn import decoder
from triga_reasoning.model import fixed_decoding
from vlas import VARIANTS


def engine_of(policy):
    engine = HFEngine(HFEngineConfig(), policy, CPU)
    engine._is_checked = True  # The self-check would capture graphs of its own.
    return engine


def follow(engines, policy, questions):
    """Each engine's decisions on each question, with new weights before the third and a sleep before the fourth."""
    weights = {name: 1.1 * tensor.detach() for name, tensor in policy.tensors().items() if tensor.requires_grad}
    for number, (obs, count) in enumerate(questions):
        for engine in engines:
            if number == 2:
                asyncio.run(engine.load([weights], 1))
            if number == 3:
                asyncio.run(engine.sleep())
                asyncio.run(engine.wake())
        yield [asyncio.run(engine.act(obs, seeds.key(number, torch.arange(count)), 1.0)) for engine in engines]


@given(st.integers(1, 10**6), st.sampled_from([1, 2, 4, 8]))
def test_a_bucket_pads_little_and_is_its_own_bucket(size, per_doubling):
    bucket = bucket_size(size, per_doubling)
    assert size <= bucket < size * (1 + 1 / per_doubling) and bucket_size(bucket, per_doubling) == bucket
    assert len({bucket_size(size, per_doubling) for size in range(65, 129)}) == per_doubling


def test_the_imitated_graph_sees_reads_stale_tensors_and_moves(monkeypatch):
    cpu_graphs.imitate(monkeypatch)
    held = [torch.ones(2)]
    with pytest.raises(RuntimeError, match="reads the device"):
        graphs.capture_graph(lambda: held[0].sum().item(), None)
    graph, doubled = graphs.capture_graph(lambda: 2 * held[0], None)
    recorded, held[0] = held[0].fill_(3), torch.zeros(2)
    graph.replay()
    assert doubled.tolist() == [6, 6]
    recorded.data = torch.ones(2)
    with pytest.raises(AssertionError, match="has moved"):
        graph.replay()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openvla, LoRA", "oft", "oft, L1, LoRA", "pi0", "pi05, Flow-Noise, LoRA"])
def test_a_whole_decision_is_one_graph_that_replays_on_new_inputs(name, vla, untraced, monkeypatch):
    family, *settings = VARIANTS[name]
    settings += ["policy.state_in_prompt=false"] if family == "pi05" else []  # so that the prompts have one width
    captured = cpu_graphs.imitate(monkeypatch)
    compiled, plain = (vlas.build(vla(family), *settings, f"policy.compile={on}") for on in (True, False))
    texts = [["go", "go on"], ["go in", "go"], ["up", "go up"], ["go", "go on"], ["go on", "up"]]
    questions = [(vlas.observations(rows, seed), 2) for seed, rows in enumerate(texts, 1)]
    for ours, expected in follow([engine_of(compiled), engine_of(plain)], plain, questions):
        torch.testing.assert_close((ours.chunks, ours.tokens), (expected.chunks, expected.tokens), atol=1e-3, rtol=0)
    assert [graph.replays for graph in captured] == [2, 1]  # The sleep moved the weights.


def test_prompts_of_nearby_lengths_share_one_graph(vla, untraced, monkeypatch):
    captured = cpu_graphs.imitate(monkeypatch)
    engine = engine_of(vlas.build(vla("pi0"), "policy.compile=true", "policy.cameras=1"))
    for text in ("go", "go on", "go on up"):
        asyncio.run(engine.act(vlas.observations([text]), torch.arange(1), 1.0))
    assert [graph.replays for graph in captured] == [2]


def test_a_function_is_compiled_once_for_inside_a_graph_and_outside(traced, monkeypatch):
    cpu_graphs.imitate(monkeypatch)
    monkeypatch.setattr(graphs, "capture_graph", lambda function, pool: (cpu_graphs.Graph(), function()))
    compiled, layer, before = compiler.Compiler(enabled=True), torch.nn.Linear(2, 2), perf.read_usage().compilations
    with torch.no_grad(), torch.autocast("cpu"):
        compiled.call(layer.forward, torch.ones(3, 2))
        graphs.Graphs(compiled).call(lambda x: compiled.call(layer.forward, x), torch.ones(3, 2))
    assert perf.read_usage().compilations - before == 2  # one compiled graph, and one capture


def test_filler_rows_change_no_decision(vla, untraced):
    obs, keys = vlas.observations(TEXTS * 3), torch.arange(9)
    compiled, plain = (vlas.build(vla("openvla_oft"), f"policy.compile={on}") for on in (True, False))
    rows = []
    compiled.projector.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    with torch.no_grad():
        ours, expected = compiled.act(obs, keys, 1.0), plain.act(obs, keys, 1.0)
    torch.testing.assert_close((ours.chunks, ours.tokens), (expected.chunks, expected.tokens), atol=1e-3, rtol=0)
    assert rows == [10]


@pytest.mark.parametrize("family", ["openvla", "openvla_oft", "pi0"])
def test_a_decision_reads_nothing_from_the_device_and_uploads_without_waiting(family, vla, untraced):
    policy = vlas.build(vla(family), "policy.compile=true").to(META)
    keys = torch.arange(3).to(META)
    with torch.no_grad(), Transfers() as mode:
        policy.act(policy.to_device(vlas.observations(TEXTS), META), keys, 1.0)
    assert mode.counts.keys() == {"uploads"}


def test_no_mask_is_passed_where_nothing_is_padded_and_the_last_layer_computes_few_rows(vla, monkeypatch):
    calls, attend = [], decoder.scaled_dot_product_attention

    def spy(queries, keys, values, mask, **options):
        calls.append((queries.shape[1] * queries.shape[2], mask is not None))
        return attend(queries, keys, values, mask, **options)

    monkeypatch.setattr(decoder, "scaled_dot_product_attention", spy)
    policy = vlas.build(vla("openvla_oft"))
    for texts, masked in ((["go", "go"], False), (TEXTS, True)):
        calls.clear()
        policy.act(vlas.observations(texts), torch.arange(len(texts)), 1.0)
        queries, masks = zip(*calls, strict=True)
        assert set(masks) == {masked} and queries[-1] < queries[0] / 10


@pytest.mark.parametrize("architecture", ["qwen3", "deepseek_v3"])
def test_each_token_is_one_replay_while_the_cache_grows_and_rows_leave(
    architecture, text, untraced, monkeypatch, tmp_path
):
    monkeypatch.setattr(fixed_decoding, "_SHORTEST_CACHE", 16)
    monkeypatch.setitem(fixed_decoding._PREFILL_TOKENS, "cpu", 20)
    captured = cpu_graphs.imitate(monkeypatch)
    settings = [f"policy.path={write_model(tmp_path, architecture, eos_token_id=[1, 2, 3, 4, 5, 6])}"]
    settings += ["rollout.max_new_tokens=40", "algorithm=ppo"]
    compiled, plain = (language_model(text, *settings, f"policy.compile={on}") for on in (True, False))
    questions = []
    for shift, count in enumerate([20, 20, 13, 20, 1]):
        rows = [tuple(range(10 + shift, 11 + shift + row // 4 * 3)) for row in range(count)]
        questions.append(({"prompt": prompts(rows)}, count))
    for ours, expected in follow([engine_of(compiled), engine_of(plain)], plain, questions):
        assert ours.chunks.tuples() == expected.chunks.tuples()
        torch.testing.assert_close(ours.tokens, expected.tokens, atol=1e-4, rtol=0)
    assert compiled.compiler.captures and 4 < len(captured) < sum(graph.replays for graph in captured) / 5


def test_decoding_reads_the_device_only_every_few_tokens(text, untraced):
    policy = language_model(text, "policy.compile=true", "rollout.max_new_tokens=33").to(META)
    uniforms = torch.empty(3, 33, dtype=torch.float64, device=META)
    with Transfers() as mode:
        policy._fixed_decoder.generate([(5, 6), (5, 6), (7,)], uniforms, 1.0)
    assert mode.counts.pop("uploads") and mode.counts == {"reads": 1 + 32 // fixed_decoding.TOKENS_BETWEEN_CHECKS}


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["text", "pi0"])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_after_the_first_steps_nothing_compiles_again(workload, real, request, tmp_path):
    torch._dynamo.reset() if real else request.getfixturevalue("traced")
    if workload == "text":
        model = write_model(tmp_path / "model", eos_token_id=[1, 2, 3])
        settings = [request.getfixturevalue("text"), f"policy.path={model}", "rollout.max_new_tokens=200"]
        settings += ["trainer.microbatch_tokens=300", "run.eval_every=2"]
    else:
        settings = [request.getfixturevalue("vla")("pi0"), "optim.epochs=2", "policy.cameras=1", "env.steps=1"]
        settings += ["rollout.group_size=7", "env.num_envs=4", "optim.minibatch_decisions=4"]
    train(tmp_path / "run", *settings, "policy.compile=true", "run.steps=8", "run.save_every=0")
    lines = [line for line in map(json.loads, (tmp_path / "run/metrics.jsonl").open()) if line["step"]]
    assert lines[0]["perf/compilations"] > 0 and not any(line["perf/compilations"] for line in lines[2:])
    assert workload != "text" or len({line["tokens"] for line in lines}) > 5


@pytest.mark.parametrize("failing_call", [1, 5])
def test_if_compiling_fails_the_run_warns_once_and_goes_on(failing_call, text, tmp_path, monkeypatch, caplog):
    calls = []

    def compile_until_it_fails(function, **options):
        def call(*args, **kwargs):
            calls.append(function)
            if len(calls) == failing_call:
                raise RuntimeError("no compiler")
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(torch, "compile", compile_until_it_fails)
    settings = ["trainer.gradient_checkpointing=false", "optim.eps=1e-4"]
    lines = train(tmp_path / "compiled", text, *settings, "policy.compile=true")
    assert lines == close(train(tmp_path / "plain", text, *settings), 1e-3)
    assert caplog.text.count("compiling failed") == 1 and "no compiler" in caplog.text and len(calls) == failing_call


@pytest.mark.parametrize("error", [ValueError("the user's own"), torch.OutOfMemoryError("full")])
def test_an_error_that_is_not_the_compilers_is_raised_and_switches_nothing_off(error, untraced):
    def fail():
        raise error

    compiled = compiler.Compiler(enabled=True)
    with pytest.raises(type(error)):
        compiled.call(fail)
    assert compiled.enabled


def test_if_capturing_fails_the_run_warns_once_and_goes_on_compiled(untraced, monkeypatch, caplog):
    cpu_graphs.imitate(monkeypatch)
    compiled = compiler.Compiler(enabled=True)
    replays = graphs.Graphs(compiled)

    def reads(x):
        return x * x.sum().item()

    assert [replays.call(reads, torch.ones(size)).sum() for size in (2, 3, 2)] == [4, 9, 4]
    assert caplog.text.count("could not be captured") == 1 and compiled.enabled


@pytest.mark.parametrize("own", [False, True])
def test_the_compile_cache_outlasts_the_temporary_folder(own, untraced, tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "own") if own else default_cache_dir())
    compiler.Compiler(enabled=True).call(nullcontext)
    assert cache_dir() == str(tmp_path / ("own" if own else "triga/compiled"))
