"""What `${oc.env:...}` gives is used, and is never stored or shown."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest

import forked
from common import ROOT, contents, train
from rigs import on_rig
from triga import UserError, cli
from triga.cluster import multinode
from triga.config import recipes
from triga_embodied.builders import RobotPolicyBuilder

OLD, NEW = "sk-planted-0123456789", "sk-rotated-9876543210"
JUDGE = """
import os
def score(solution_str, api_key, refuse=False):
    assert api_key.endswith(os.environ["KEY"])
    if refuse:
        raise PermissionError(f"401: {api_key} is not a valid key")
    return len(set(solution_str))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEY", OLD)
    Path("judge.py").write_text(JUDGE)


def leaks(folder):
    return [path for path, held in contents(folder).items() if OLD.encode() in held or NEW.encode() in held]


@pytest.mark.slow
def test_no_command_stores_or_prints_a_secret(text, tmp_path):
    judged = [text, "reward.function=judge.py:score", "reward.kwargs.api_key=${oc.env:KEY}", "log.wandb=true"]
    robot = ["gymnasium_ppo_mlp", *on_rig(token="${oc.env:KEY}"), "log.tensorboard=true"]
    verl = ["custom_reward_function.path=judge.py", "+custom_reward_function.reward_kwargs.api_key=${oc.env:KEY}"]
    commands = [
        (OLD, 0, "plan", *judged),
        (OLD, 0, "train", *judged, "run.dir=a"),
        (NEW, 0, "train", *judged, "run.dir=a", "run.steps=3"),
        (None, 0, "plan", "a"),
        (NEW, 1, "train", "a/config.yaml", "run.steps=4", "reward.kwargs.refuse=true"),
        (NEW, 2, "train", *judged, "run.steps=${oc.env:KEY}"),
        (NEW, 2, "train", *judged, "reward.answer=(${oc.env:KEY}"),
        (NEW, 0, "eval", "a", "reward.kwargs.refuse=false"),
        (NEW, 0, "eval", *judged, "run.dir=untrained"),
        (None, 0, "export", "a", "--to", "exported"),
        (OLD, 0, "train", *robot, "run.dir=b"),
        (NEW, 0, "train", *robot, "run.dir=c", "run.init_from=b"),
        (NEW, 0, "record", "b", "--episodes", 1, "--to", "recorded"),
        (None, 0, "report", "a", "b"),
        (NEW, 0, "from-verl", *verl),
    ]
    del os.environ["KEY"]
    for secret, wanted, *arguments in commands:
        status, output = forked.run(*arguments, env={"KEY": secret} if secret else {})
        assert status == wanted, output
        assert OLD not in output
        assert NEW not in output
    assert list(Path("a").glob("wandb/*/*.wandb"))
    assert leaks(tmp_path) == []
    assert "api_key: ${oc.env:KEY}" in Path("a/config.yaml").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        ["env.kwargs.header='Bearer ${oc.env:KEY}'"],
        ["env.kwargs.keys=[plain,${oc.env:KEY}]"],
        ["env.kwargs.login={password:${oc.env:KEY}}", "log.project=${env.kwargs.login.password}"],
    ],
)
def test_a_reference_is_stored_as_it_was_written_wherever_it_stands(settings):
    config = recipes.load("gymnasium_ppo_mlp", settings)
    Path("stored.yaml").write_text(recipes.dump(config))
    assert OLD in str(config.env.kwargs)
    assert OLD not in Path("stored.yaml").read_text() + str(config.as_written())
    assert recipes.load("stored.yaml") == config


def test_a_resume_takes_a_secret_out_of_a_run_that_stored_it_in_clear(text, tmp_path, capsys):
    judged = ["reward.function=judge.py:score"]
    train(Path("a"), text, *judged, f"reward.kwargs.api_key=first-{OLD}")
    train(Path("a"), text, f"reward.kwargs.api_key=second-{OLD}", "run.steps=3")
    capsys.readouterr()
    train(Path("a"), text, "reward.kwargs.api_key=${oc.env:KEY}", "run.steps=4")
    assert leaks(tmp_path) == []
    assert OLD not in capsys.readouterr().err


def test_an_export_keeps_the_reference_in_its_policys_arguments(robot, tmp_path):
    own = Path("mine.py")
    own.write_text((ROOT / "examples/own_policy.py").read_text().replace("depth: int = 1", "token, depth=1"))
    train(Path("a"), robot, "policy=own", "policy.id=mine.py:Residual", "policy.kwargs.token=${oc.env:KEY}")
    assert cli.main(["export", "a", "--to", "out"]) == 0
    assert leaks(tmp_path) == []
    assert recipes.load_export(json.loads(Path("out/triga.json").read_text()), []).policy.kwargs == {"token": OLD}


def test_a_variable_that_is_unset_or_names_another_task_is_refused(monkeypatch):
    monkeypatch.setenv("TASK", "CartPole-v1")
    train(Path("a"), "gymnasium_ppo_mlp", "smoke=true", "env.processes=1", "env.id=${oc.env:TASK}", "eval.record=0")
    monkeypatch.setenv("TASK", "CartPole-v0")
    with pytest.raises(UserError, match="a different run"):
        train(Path("a"), "gymnasium_ppo_mlp", "smoke=true", "run.steps=3")
    monkeypatch.delenv("TASK")
    with pytest.raises(UserError, match=r"env\.id reads the environment variable TASK"):
        train(Path("a"), "gymnasium_ppo_mlp", "smoke=true", "run.steps=3")


@pytest.mark.parametrize(
    ("key", "then", "now"), [("env.id", "CartPole-v1", "CartPole-v0"), ("env.max_steps", "5", "6")]
)
def test_an_evaluation_under_another_value_of_a_variable_is_refused(key, then, now, monkeypatch, capsys):
    monkeypatch.setenv("VALUE", then)
    train(Path("a"), "gymnasium_ppo_mlp", "smoke=true", "env.processes=1", f"{key}=${{oc.env:VALUE}}", "eval.record=0")
    assert cli.main(["eval", "a"]) == 0
    monkeypatch.setenv("VALUE", now)
    assert cli.main(["eval", "a"]) == 2
    assert f"type {key} to use another" in capsys.readouterr().err
    assert cli.main(["eval", "a", f"{key}={now}"]) == 0


def test_a_resume_lists_a_text_that_a_variable_has_changed(robot, monkeypatch, capsys):
    monkeypatch.setenv("DECAY", "linear")
    train(Path("a"), robot, "optim.decay=${oc.env:DECAY}")
    monkeypatch.setenv("DECAY", "constant")
    train(Path("a"), robot, "run.steps=3")
    assert "optim.decay: an earlier value then" in capsys.readouterr().err


def test_a_server_takes_its_key_from_the_environment(monkeypatch):
    addresses = []
    monkeypatch.setattr(RobotPolicyBuilder, "serve", lambda builder, address, load: addresses.append(address))
    monkeypatch.setenv("TRIGA_API_KEY", OLD)
    export = shutil.copytree(ROOT / "tests/stored/format_2/robot/export", "export")
    assert cli.main(["serve", export]) == 0
    assert addresses[0].api_key == OLD


def test_nodes_that_have_joined_heed_only_what_is_signed_with_the_jobs_token():
    listener = socket.create_server(("127.0.0.1", 0))
    job = multinode.MultiNodeJob("127.0.0.1", listener.getsockname()[1], 0, 2)
    leader, other = multinode._Store(job, listener), multinode._Store(job)
    leader.key, leader.needs_signatures = "the job's token", True
    for key, heeded in (("", None), ("another job's token", None), ("the job's token", True)):
        other.key = key
        other.set("stop")
        assert leader.get("stop") is heeded
