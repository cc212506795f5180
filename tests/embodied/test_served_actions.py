"""A client of `triga serve` gets the action that the stock environment gets in `triga eval`."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import spies
from common import ROOT, train
from exports import export
from serving import client, packed, served, unpacked
from triga import builders
from triga.cli.evaluate import evaluate as evaluate_command
from triga.config import recipes
from triga_embodied import layers
from triga_embodied.policies import smallvla

SHORT = ["smoke=true", "env.processes=1", "env.num_envs=1", "env.max_steps=4", "run.steps=1", "run.eval_every=0"]
ADAPTERS = {
    "gymnasium": ["gymnasium_ppo_mlp", "env.id=spies:Rig", "env.chunk=2"],
    "maniskill": ["maniskill_ppo_mlp"],
    "metaworld": ["metaworld_ppo_mlp", "env.id=reach"],
    "libero": ["maniskill_ppo_smallvla", "env=libero", "env.id=goal/0", "env.image_size=32", "warmup.episodes=0"],
}


def ask(connection, reads, obs, upside_down=False):
    request = {}
    for name in reads:
        value = obs["instruction" if name == "prompt" else name.removeprefix("observation/")]
        if name.endswith("image"):
            value = np.array(value, np.uint8)[:: -1 if upside_down else 1, :: -1 if upside_down else 1]
        request[name] = value
    connection.send(packed(request))
    return unpacked(connection.recv())["actions"]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_client_gets_the_action_that_the_stock_environment_gets(adapter, tmp_path, monkeypatch):
    run, log = tmp_path / "run", tmp_path / "actions.jsonl"
    # LIBERO's sparse reward teaches nothing in one step, so the small VLA starts with large actions.
    monkeypatch.setattr(smallvla, "perceptron", lambda *sizes, gain: layers.perceptron(*sizes, gain=300 * gain))
    train(run, *ADAPTERS[adapter], *SHORT, "optim.lr=0.3")  # so that some actions are past their bounds
    builder = type(builders.env(recipes.load(str(run / "config.yaml"))))
    factory = builder.factory
    with monkeypatch.context() as patch:
        patch.setattr(builder, "factory", lambda self: partial(spies.spied, factory(self), log))
        evaluate_command(str(run), ["eval.episodes=1", "eval.record=0", "eval.temperature=0"])
    steps = [json.loads(line) for line in log.read_text().splitlines()]

    with served(export(run, tmp_path / "export")) as port, client(port) as connection:
        metadata = unpacked(connection.recv())
        chunks = [ask(connection, metadata["reads"], step["obs"], adapter == "libero") for step in steps if step["obs"]]
    received = np.array([step["action"] for step in steps])
    assert len(received) == 4 and np.abs(received).max() > 0.1
    np.testing.assert_allclose(np.concatenate(chunks)[:4], received, rtol=1e-4, atol=1e-4)
    if adapter == "gymnasium":
        assert metadata["action_low"] == [-1, 0, -30, 5, 100] and metadata["action_high"] == [1, 10, -20, None, 200]
    else:
        assert "action_low" not in metadata


@pytest.mark.slow
def test_a_format_1_export_and_its_run_are_served_in_the_robots_units(tmp_path):
    """Its task is Pendulum, whose torque runs from -2 to 2."""
    stored = shutil.copytree(ROOT / "tests/stored/format_1/robot", tmp_path / "stored")
    actions = {}
    for target in (stored / "export", stored / "run", export(stored / "run", stored / "again")):
        with served(target) as port, client(port) as connection:
            actions[target.name] = ask(connection, unpacked(connection.recv())["reads"], {"state": [0.6, 0.8, 3.0]})
    assert actions["export"] != 0
    np.testing.assert_allclose([actions["run"], actions["again"]], [actions["export"]] * 2, rtol=1e-6)
