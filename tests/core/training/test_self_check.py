"""A fault in compiled code or in a graph's replay is found at start-up, and the run trains on the plain path."""

import json
from functools import partial

import pytest
import torch

import cpu_graphs
from common import train
from jobs import close
from ranks import build, collect, on_ranks
from triga import cli
from triga.config import recipes
from triga.training import self_check

SETTINGS = ["optim.eps=1e-4"]


def wrong_outputs(states):
    return 1.2 * states.roll(1, -1)


def wrong_gradient(states):
    return 2 * states - states.detach()


def compile_with(fault, function, **options):
    """A compiler that spoils the states which each layer gives."""

    def compiled(*args, **kwargs):
        result = function(*args, **kwargs)
        if function.__name__ != "forward":
            return result
        if isinstance(result, tuple):
            return (None if result[0] is None else fault(result[0]), *result[1:])
        return fault(result)

    return compiled


@pytest.mark.parametrize("workload", ["text", "pi0"])
@pytest.mark.parametrize(
    ("fault", "found"),
    [(wrong_outputs, "disagrees with the plain one"), (wrong_gradient, "plain one (gradient, by")],
)
def test_a_fault_in_a_compiled_block_is_found_and_the_run_is_the_plain_one(
    fault, found, workload, request, tmp_path, monkeypatch, caplog
):
    recipe = request.getfixturevalue("text") if workload == "text" else request.getfixturevalue("vla")(workload)
    settings = [recipe, *SETTINGS, *(["env.steps=1", "policy.cameras=1"] if workload == "pi0" else [])]
    monkeypatch.setattr(torch, "compile", partial(compile_with, fault))
    lines = train(tmp_path / "checked", *settings, "policy.compile=true")
    assert caplog.text.count(found) == 1
    assert lines == close(train(tmp_path / "plain", *settings), 1e-3)
    assert lines[-1]["grad_norm"] > 0


@pytest.mark.parametrize("workload", ["text", "pi0"])
def test_a_graph_that_replays_wrongly_is_found(workload, untraced, request, tmp_path, monkeypatch, caplog):
    recipe = request.getfixturevalue("text") if workload == "text" else request.getfixturevalue("vla")(workload)
    cpu_graphs.imitate(monkeypatch)
    replay = cpu_graphs.Graph.replay

    def replay_without_attention(graph):
        graph.steps = [step for step in graph.steps if "attention" not in str(step[0]) and "bmm" not in str(step[0])]
        replay(graph)

    monkeypatch.setattr(cpu_graphs.Graph, "replay", replay_without_attention)
    monkeypatch.setattr(self_check, "can_capture", lambda compiler, device: False)  # The trainer would find it first.
    train(tmp_path, recipe, "policy.compile=true", "run.steps=1")
    assert "replayed decisions, by" in caplog.text


def test_a_verdict_is_remembered_for_one_model_and_precision(text, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", partial(compile_with, wrong_gradient))
    train(tmp_path / "first", text, "policy.compile=true", "run.steps=1")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for number, (setting, warnings) in enumerate([("run.seed=1", 2), ("policy.lora_rank=2", 2)]):
        train(tmp_path / str(number), text, "policy.compile=true", "run.steps=1", setting)
        assert caplog.text.count("disagrees") == warnings


def test_an_evaluation_checks_the_trained_weights_of_a_small_policy(robot, tmp_path, monkeypatch, capsys):
    def negating(function, **options):
        return lambda *args: (-function(*args)[0], function(*args)[1])

    train(tmp_path, robot)
    monkeypatch.setattr(torch, "compile", negating)
    printed = []
    for setting in ("policy.compile=true", "policy.compile=false"):
        assert cli.main(["eval", str(tmp_path), setting]) == 0
        printed.append(capsys.readouterr())
    returns = [json.loads(each.out)["means"]["return"] for each in printed]
    assert "the compiled engine disagrees" in printed[0].err
    assert returns[0] == returns[1]


def test_numbers_that_are_not_finite_on_either_path_are_not_blamed_on_compiling(text, untraced, caplog):
    config = recipes.load(str(text), ["policy.compile=true"])
    spec, batch = collect(recipes.load(str(text)))
    trainer = build(config, spec)
    torch.nn.init.constant_(trainer.policy.model.lm_head.weight, torch.nan)
    trainer.memory_dry_run(spec)
    self_check.acting(trainer.policy, {"prompt": batch.inputs["prompt"]}, trainer.compute)
    assert trainer.policy.compiler.enabled
    assert not list(self_check.cache_folder().rglob("*.json"))


def test_the_doctor_fails_if_only_the_trainer_cannot_compile(text, monkeypatch, capsys):
    def without_gradients(function, **options):
        return lambda *args, **kwargs: 1 / 0 if torch.is_grad_enabled() else function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", without_gradients)
    assert cli.main(["doctor", "--benchmark", str(text)]) == 1
    assert "on the plain path" in capsys.readouterr().out


def stays_compiled(config, spec, verdicts):
    self_check.cache_folder = lambda: verdicts / str(torch.distributed.get_rank())
    torch.compile = partial(compile_with, wrong_outputs if torch.distributed.get_rank() else torch.clone)
    trainer = build(config, spec)
    trainer.memory_dry_run(spec)
    return trainer.policy.compiler.enabled


@pytest.mark.slow
def test_a_fault_on_one_rank_takes_all_to_the_plain_path(text, tmp_path):
    spec, _ = collect(recipes.load(str(text)))
    work = {"compiled": partial(stays_compiled, recipes.load(str(text), ["policy.compile=true"]), spec, tmp_path)}
    assert on_ranks(2, work, tmp_path / "ranks") == [{"compiled": False}] * 2


@pytest.mark.parametrize(("fault", "status"), [(torch.clone, 0), (wrong_gradient, 1)])
def test_the_doctor_prints_the_check_and_speeds(fault, status, text, tmp_path, tmp_path_factory, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", partial(compile_with, fault))
    with monkeypatch.context() as patch:  # A pass is remembered, and the doctor must measure all the same.
        patch.setattr(torch, "compile", lambda function, **options: function)
        train(tmp_path_factory.mktemp("earlier"), text, "policy.compile=true", "run.steps=1")
    assert cli.main(["doctor", "--benchmark", str(text), "rollout.groups=4"]) == status
    table = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    rows = {title: cells for title, *cells in table}
    assert status or rows["The engine's replayed decisions"][-1] == "ok"
    assert rows["The trainer's gradient"][-1] == ("WRONG" if status else "ok")
    compiled, plain, ratio = (float(cell.replace(",", "")) for cell in rows["Training, decisions a second"])
    assert ratio == pytest.approx(compiled / plain, abs=0.02)
    assert not list(tmp_path.iterdir())
