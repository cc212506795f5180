"""A trainer that replays its passes makes the updates of one that does not, within its memory."""

import math

import pytest
import torch
from torch import nn

import cpu_graphs
from common import train
from jobs import close
from ranks import build, collect, moments, relative_error
from triga.compilation.training_graphs import TrainingGraphs, replayable
from triga.config import recipes
from triga.device import Compute
from triga.training import self_check
from triga.training.memory.fit import MemoryFit

CPU = Compute(torch.device("cpu"), torch.float32)
SMALL_VLA = ["env.steps=1", "policy.cameras=1", "rollout.group_size=3", "trainer.microbatch_tokens=600"]


@pytest.fixture
def captured(untraced, monkeypatch):
    monkeypatch.setattr(MemoryFit, "graph_bytes", 1.0)
    return cpu_graphs.imitate(monkeypatch)


def gradient_of(layer, graphs, *microbatches):
    layer.zero_grad()
    for rows in microbatches:
        with graphs.offered():
            replayable(layer, rows).square().sum().backward()
    return layer.weight.grad.clone()


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        ("text", ["algorithm=ppo", "algorithm.entropy_coef=0.1", "trainer.microbatch_tokens=60"]),
        ("text", ["policy.lora_rank=2", "algorithm.kl_coef=0.1", "trainer.gradient_checkpointing=true"]),
        ("pi0", SMALL_VLA),
        ("openvla_oft", [*SMALL_VLA, "policy.lora_rank=2"]),
    ],
)
def test_replayed_updates_are_the_plain_ones_and_survive_a_sleep(workload, settings, captured, request):
    recipe = request.getfixturevalue("text") if workload == "text" else request.getfixturevalue("vla")(workload)
    settings = [*settings, "optim.epochs=3", "optim.eps=1e-4", "optim.critic_only_steps=0", "trainer.max_logprob_gap=9"]
    plain, compiled = (recipes.load(str(recipe), [*settings, f"policy.compile={on}"]) for on in (False, True))
    spec, batch = collect(plain)
    ours, expected = build(compiled, spec), build(plain, spec)
    for trainer in (ours, expected):
        trainer.memory_dry_run(spec)
        trainer.train_step(batch, 1)
        trainer.sleep()
        trainer.wake()
        trainer.train_step(batch, 2)
    assert ours._graphs.replays >= 4
    assert relative_error(moments(ours), moments(expected)) < 1e-3


def test_gradients_add_up_over_plain_and_replayed_passes_and_start_afresh_at_each_update(captured):
    torch.manual_seed(0)
    layer = nn.Linear(3, 2)
    graphs, never = TrainingGraphs(layer.parameters(), CPU, math.inf), TrainingGraphs([], CPU, math.inf)
    never._most_shapes = 0
    for sizes in ([2, 2, 3], [4, 2], [3, 3, 2]):
        microbatches = [torch.randn(size, 3) for size in sizes]
        torch.testing.assert_close(gradient_of(layer, graphs, *microbatches), gradient_of(layer, never, *microbatches))
    assert graphs.replays == 5
    assert len(captured) == 4


def test_only_one_call_of_a_micro_batch_is_replayed(captured):
    layer = nn.Linear(1, 1, bias=False)
    graphs = TrainingGraphs(layer.parameters(), CPU, math.inf)
    for _ in range(3):
        layer.zero_grad()
        with graphs.offered():
            (replayable(layer, torch.ones(1, 1)) + replayable(layer, torch.full((1, 1), 5.0))).backward()
        assert layer.weight.grad.item() == 6
    assert graphs.replays == 2


@pytest.mark.parametrize(("room", "kept"), [(5, 0), (45, 2)])
def test_graphs_that_outgrow_their_room_are_freed_and_fewer_are_kept(room, kept, captured, monkeypatch):
    layer = nn.Linear(3, 2)
    graphs = TrainingGraphs(layer.parameters(), CPU, room)
    monkeypatch.setattr(Compute, "free_bytes", lambda compute: 100 - 20 * len(graphs._passes))
    for _ in range(5):
        gradient_of(layer, graphs, *(torch.ones(size, 3) for size in (1, 2, 3)))
    assert len(graphs._passes) == kept
    assert len(captured) == 2 * (kept + 1) + 2 * kept


@pytest.mark.parametrize(("spare", "microbatch", "graphs"), [(1e9, 2e9, 0), (3e9, 2e9, 3e9), (50e9, 2e9, 4.5e9)])
def test_graphs_get_only_memory_that_is_left_beside_a_plain_pass(spare, microbatch, graphs):
    assert MemoryFit(1, 0, True, spare, microbatch).graph_bytes == graphs


def test_a_pass_that_cannot_be_captured_warns_once_and_loses_no_gradient(captured, caplog):
    layer = nn.Linear(1, 1, bias=False)
    layer.register_forward_hook(lambda _, inputs, output: output * inputs[0].item())
    graphs = TrainingGraphs(layer.parameters(), CPU, math.inf)
    nn.init.ones_(layer.weight)
    assert gradient_of(layer, graphs, *[torch.ones(1, 1)] * 4).item() == 8
    assert caplog.text.count("could not be captured") == 1
    assert "reads the device" in caplog.text


def test_a_backward_graph_that_replays_wrongly_is_found_at_start_up(captured, text, tmp_path, monkeypatch, caplog):
    replay = cpu_graphs.Graph.replay

    def replay_with_stale_gradients(graph):
        graph.steps = [step for step in graph.steps if "backward" not in str(step[0])]
        replay(graph)

    monkeypatch.setattr(cpu_graphs.Graph, "replay", replay_with_stale_gradients)
    lines = train(tmp_path / "checked", text, "optim.eps=1e-4", "policy.compile=true")
    assert "plain one (replayed gradient, by" in caplog.text
    assert lines == close(train(tmp_path / "plain", text, "optim.eps=1e-4"), 1e-3)


def compiled_trainer(text):
    spec, batch = collect(recipes.load(str(text)))
    trainer = build(recipes.load(str(text), ["policy.compile=true", "optim.epochs=3"]), spec)
    trainer.memory_dry_run(spec)
    return trainer, batch


@pytest.mark.parametrize("leaves_compiled_path", [False, True])
def test_the_graphs_memory_is_given_back_for_an_engine_and_for_the_plain_path(leaves_compiled_path, captured, text):
    trainer, batch = compiled_trainer(text)
    trainer.train_step(batch, 1)
    graphs = trainer._graphs
    assert graphs._passes
    if leaves_compiled_path:
        trainer.policy.compiler.enabled = False
        trainer.score(trainer.loader(batch))
    else:
        trainer.release()
    assert not graphs._passes
    assert not graphs._gradients


def test_a_loss_that_scores_again_replays_nothing_between_the_two_passes(captured, text):
    trainer, batch = compiled_trainer(text)
    loader, graphs = trainer.loader(batch), trainer._graphs

    def loss(scores, rows):
        trainer.score(loader)
        return scores.logprob.sum(), {}

    for _ in range(3):
        trainer.update(loader, torch.arange(len(batch.decisions)), loss)
    assert graphs.replays == 2


def test_a_failed_capture_is_reported_and_not_remembered(captured, text, monkeypatch):
    def fail(function, pool):
        raise torch.OutOfMemoryError("full")

    with monkeypatch.context() as patch:
        patch.setattr("triga.compilation.graphs.capture_graph", fail)
        self_check.begin_report()
        assert compiled_trainer(text)[0]._graphs is None
        assert [verdict.failure for verdict in self_check.end_report()] == ["capturing failed"]
    assert compiled_trainer(text)[0]._graphs is not None
