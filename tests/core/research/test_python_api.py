"""`triga.train`, `triga.Run` and `triga.load_policy`, also inside a running event loop, and the notebook."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import triga
from arena import ARENA
from common import ROOT, metrics, train
from serving import client, packed, served, unpacked
from triga.config import recipes
from triga.config.overrides import to_override
from triga.results.folder import RunFolder

SETTINGS = {key: value for key, _, value in (setting.partition("=") for setting in ARENA[1:])}
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a ,'\"\\=[]{}:é1", max_size=6)
)


@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner), max_leaves=4
    )
)
def test_any_python_value_arrives_as_it_is(value):
    from triga.config.overrides import parse

    assert parse(to_override("key", value)).value() == value


def test_paths_and_numpys_numbers_are_settings_too():
    config = recipes.load(ARENA[0], [to_override("run.dir", Path("a b/1")), to_override("run.seed", np.int64(3))])
    assert (config.run.dir, config.run.seed) == ("a b/1", 3)
    for overrides, message in (
        ({"run.step": 1}, "Did you mean run.steps"),
        (["run.steps=1"], "dictionary"),
        ({"run.dir": len}, "A setting is"),
    ):
        with pytest.raises(triga.UserError, match=message):
            triga.train(ARENA[0], overrides)


def test_a_loaded_policy_gives_the_served_actions_inside_an_event_loop_too(tmp_path):
    train(tmp_path / "run", *ARENA, "eval.temperature=1")
    states = np.random.default_rng(0).normal(size=(3, 2))

    async def in_a_notebook():
        policy = triga.load_policy(tmp_path / "run")
        return policy.metadata, [policy.infer({"state": state})["actions"] for state in states]

    before = torch.get_rng_state()
    metadata, actions = asyncio.run(in_a_notebook())
    assert torch.equal(before, torch.get_rng_state()) and np.abs(actions).max() <= 0.5
    assert (metadata["state_names"], metadata["action_names"]) == (["x", "y"], ["east", "north"])
    assert triga.cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    assert json.loads((tmp_path / "export/triga.json").read_text())["spec"]["action_names"] == ["east", "north"]
    exported = triga.load_policy(tmp_path / "export")
    with served(tmp_path / "export") as port, client(port) as connection:
        assert unpacked(connection.recv()) == metadata
        for state, expected in zip(states, actions, strict=True):
            connection.send(packed({"observation/state": state}))
            assert np.array_equal(unpacked(connection.recv())["actions"], expected)
            assert np.array_equal(exported.infer({"observation/state": state})["actions"], expected)
    exported.reset()
    assert np.array_equal(exported.infer({"state": states[0]})["actions"], actions[0])
    with pytest.raises(triga.UserError, match=r"observation/state must be \[2\] finite numbers"):
        exported.infer({"state": [1, 2, 3]})


def test_a_language_model_is_loaded_from_its_run_with_its_adapters(text, tmp_path):
    train(tmp_path, text, "policy.lora_rank=2", "optim.lr=0.05")
    before, after = (json.loads((tmp_path / f"episodes/step_{step}/episode_1.json").read_text()) for step in (0, 2))
    reply = triga.load_policy(tmp_path).generate("test +1", temperature=0, max_tokens=6)
    assert reply == after["completion"] != before["completion"]


@pytest.mark.slow
def test_training_from_python_is_the_commands_and_raises_its_errors(tmp_path, capsys):
    expected = train(tmp_path / "command", *ARENA)

    async def in_a_notebook():
        run = triga.train(ARENA[0], SETTINGS | {"run.dir": tmp_path / "run"})
        return run, run.evaluate({"env.kwargs.tolerance": 9}), run.export(tmp_path / "export", step="best")

    capsys.readouterr()
    run, summary, export = asyncio.run(in_a_notebook())
    assert metrics(run.path) == expected and len(run.metrics()) == 3 and "step 2/2" in capsys.readouterr().err
    assert summary["success"] == 1 and (export / "triga.json").exists()
    with pytest.raises(triga.UserError, match=r"^--to \S+ is there already"):
        run.export(export)


@pytest.mark.slow
def test_an_interrupted_call_saves_its_run(tmp_path):
    def interrupt():
        while len(RunFolder(tmp_path).metrics()) < 3:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        triga.train(ARENA[0], SETTINGS | {"run.dir": tmp_path, "run.steps": 10**6, "run.save_every": 0})
    signal.signal(signal.SIGINT, usual)
    assert RunFolder(tmp_path).latest() == metrics(tmp_path)[-1]["step"] >= 2


@pytest.mark.long
def test_the_notebook_runs_under_a_real_kernel(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert int(outputs[-1]["text"].split()[-2]) > 200
