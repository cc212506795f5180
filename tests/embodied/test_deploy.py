"""`triga export` and `triga serve`."""

import http.client
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from websockets import ConnectionClosed, InvalidStatus

from common import ROOT, train
from exports import export, trained
from serving import client, packed, request, served, unpacked
from toy import Signal
from triga import UserError, builders, cli, seeds
from triga.config import recipes
from triga.device import Compute
from triga_embodied.openpi import MOST_BYTES
from vlas import L1, TEXTS, VARIANTS, build, copy, libero, observations, words

OWN = f"policy.id={ROOT / 'examples/own_policy.py'}:Residual"


def stored(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.long
@pytest.mark.parametrize("name", [*VARIANTS, "oft, adapter"])
@torch.no_grad()
def test_an_export_has_the_published_layout_and_gives_the_trainers_actions(name, vla, random_vlas, tmp_path):
    family, *settings = VARIANTS.get(name, ["openvla_oft", "policy.lora_rank=2"])
    source = random_vlas / f"vla/{family}/checkpoint"
    settings += [f"policy.path={source}+{source.parent / 'lora_adapter'}"] * (name == "oft, adapter")
    conventions = ["policy.crop=0.8", "policy.rotate=true", "policy.gripper=bridge", "policy.resize=jpeg_lanczos"]
    with torch.enable_grad():
        train(tmp_path / "run", vla(family), *settings, *conventions, "optim.epochs=2", "env.steps=1")
    folder = export(tmp_path / "run", tmp_path / "export")

    before, after = stored(source), stored(folder)
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    changed = [name for name in before if not torch.equal(before[name].float(), after[name].float())]
    assert bool(changed) != (name == "oft, heads") and len(changed) < len(before)
    assert all(after[name].dtype == torch.float32 for name in changed)
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            assert opened.metadata() == {"format": "pt"}
    if "policy.head=l1" in settings:
        for module in ("action_head", "proprio_projector"):
            theirs, ours = (
                torch.load(*place.glob(f"{module}*checkpoint*"), weights_only=True) for place in (source, folder)
            )
            assert {f"module.{name}": t.shape for name, t in ours.items()} == {n: t.shape for n, t in theirs.items()}

    # No convention is given again, and neither is π0's tokenizer.
    sampling = [setting for setting in settings if "noise" in setting] + ["policy.tokenizer=null"] * ("pi" in family)
    policies = trained(tmp_path / "run"), build(vla(family), f"policy.path={folder}", *sampling)
    for temperature in (0, 1):
        expected, actual = (policy.act(observations(TEXTS), torch.arange(3), temperature) for policy in policies)
        torch.testing.assert_close(actual.chunks, expected.chunks, atol=1e-4, rtol=0)
        torch.testing.assert_close(actual.tokens, expected.tokens, atol=1e-3, rtol=0)
    assert actual.tokens["value"].abs().max() > 0
    untrained = build(tmp_path / "run/config.yaml").act(observations(TEXTS), torch.arange(3), 1)
    assert not torch.equal(untrained.chunks, actual.chunks)


def test_an_exports_conventions_win_unless_told_otherwise(vla, random_vlas, tmp_path, caplog):
    source = copy(random_vlas, "openvla", tmp_path / "source")
    (source / "modeling_prismatic.py").write_text("raise SystemExit('this was run')")
    train(tmp_path / "run", vla("openvla"), f"policy.path={source}", "policy.resize=pad", "policy.instruction=wave")
    folder = export(tmp_path / "run", tmp_path / "export", "--dtype", "bfloat16")
    assert {tensor.dtype for tensor in stored(folder).values()} == {torch.bfloat16}
    assert {file.name for file in source.iterdir() if file.suffix != ".safetensors"} < {
        f.name for f in folder.iterdir()
    }
    assert "libero_spatial_no_noops" in json.loads((folder / "config.json").read_text())["norm_stats"]

    assert build("libero_ppo_openvla", f"policy.path={folder}").settings.resize == "pad"
    with pytest.raises(UserError, match=r"its own policy\.resize=pad \(not bicubic\)"):
        build("libero_ppo_openvla", f"policy.path={folder}", "policy.resize=bicubic")
    assert build("libero_ppo_openvla", f"policy.path={folder}", "policy.conventions=config").settings.crop == 0.9
    config, compute = recipes.load("libero_ppo_openvla", [f"policy.path={folder}"]), Compute.detect("auto", gpu=False)
    silent = replace(libero(1), shapes={"image": (64, 64, 3)})
    assert [builders.policy(config).build(spec, compute).settings.instruction for spec in (silent, libero(1))] == [
        "wave",
        None,
    ]


def test_mistakes_in_exporting_and_serving_are_messages_and_nothing_is_lost(robot, text, tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "out"
    train(run, robot)
    train(tmp_path / "text", text, "run.steps=1")
    first, last = (load_file(export(run, tmp_path / f"{n}", "--step", f"{n}") / "policy.safetensors") for n in (1, 2))
    assert not torch.equal(first["log_std"], last["log_std"]) and not any("value" in name for name in last)
    newer = shutil.copytree(tmp_path / "1", tmp_path / "newer")
    (newer / "triga.json").write_text('{"format": 99}')
    for message, command in {
        "is there already": ["export", run, "--to", tmp_path / "1"],
        "no checkpoint of step 7. It has: 1, 2": ["export", run, "--to", out, "--step", 7],
        "is not a run": ["export", tmp_path, "--to", out],
        "Leave out --dtype and --adapter": ["export", run, "--to", out, "--adapter"],
        "served from an export": ["serve", tmp_path / "text"],
        "neither an export nor a run": ["serve", tmp_path],
        "has format 99": ["serve", newer],
        "the key is empty": ["serve", run, "--api-key", ""],
        "Did you mean policy.width": ["serve", tmp_path / "1", "policy.widht=3"],
        "is an export": ["eval", tmp_path / "1"],
    }.items():
        assert cli.main(list(map(str, command))) == 2 and message in capsys.readouterr().err, message
    assert {path.name for path in tmp_path.iterdir()} == {"run", "text", "1", "2", "newer"}
    assert torch.equal(load_file(tmp_path / "1/policy.safetensors")["log_std"], first["log_std"])


def test_the_server_gives_the_trainers_action_and_refuses_bad_requests(vla, tmp_path):
    train(tmp_path / "run", vla("openvla_oft"), *L1, "policy.lora_rank=2", "env.steps=1")
    simulator = Signal()
    simulator.reset(0, 1)
    obs = simulator.observe()
    row = {
        key: words([value]) if key == "instruction" else torch.tensor(value.copy())[None] for key, value in obs.items()
    }
    expected = trained(tmp_path / "run").act(row, seeds.key(0).reshape(1), 0).chunks[0].detach().numpy()
    good = request(obs)
    objects = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "O", b"shape": [1]}
    faults = {
        "lacks observation/state. It has": packed({k: v for k, v in good.items() if "state" not in k}),
        r"must be [8] finite numbers": packed(good | {"observation/state": np.full(8, np.nan)}),
        "uint8": packed(good | {"observation/image": np.zeros((3, 16, 16), np.float32)}),
        "must be a string": packed(good | {"prompt": "a" * 5000}),
        "neither numbers nor text": packed(good | {"observation/state": objects}),
        "this is a list": packed([1]),
        "binary msgpack map": "hello",
    }
    with served(export(tmp_path / "run", tmp_path / "export"), "--api-key", "secret") as port:
        for options, status in (({}, 401), ({"key": "wrong"}, 401), ({"key": "secret", "origin": "http://a"}, 403)):
            with pytest.raises(InvalidStatus, match=str(status)), client(port, **options):
                pass
        for message, frame in faults.items():
            with client(port, "secret") as connection:
                connection.recv()
                connection.send(frame)
                assert message in connection.recv()
                with pytest.raises(ConnectionClosed, match="1011"):
                    connection.recv()
        with client(port, "secret") as connection, pytest.raises(ConnectionClosed):
            connection.recv()
            connection.send(packed(good | {"ignored": bytes(MOST_BYTES)}))
            connection.recv()
        with client(port, "secret") as connection:
            names = {
                f"{what}_names": [f"{what}_{n}" for n in range(count)] for what, count in (("state", 8), ("action", 7))
            }
            assert unpacked(connection.recv()) == {
                "policy": "openvla_oft",
                "reads": list(good),
                "actions": [2, 7],
                **names,
            }
            connection.send(packed(good))
            reply = unpacked(connection.recv())
    np.testing.assert_allclose(reply["actions"], expected, atol=1e-4)
    assert reply["server_timing"]["infer_ms"] > 0


def test_your_own_policys_frozen_layers_are_exported_and_its_outputs_checked(robot, tmp_path):
    source = (ROOT / "examples/own_policy.py").read_text()
    (tmp_path / "frozen.py").write_text(
        source.replace("Linear(features, width)\n", "Linear(features, width).requires_grad_(False)\n")
    )
    (tmp_path / "wide.py").write_text(source.replace("width, self.outputs)", "width, 99)"))
    train(tmp_path / "run", robot, "policy=own", f"policy.id={tmp_path}/frozen.py:Residual", "run.steps=1")
    exported, embed = (
        load_file(export(tmp_path / "run", tmp_path / "out") / "policy.safetensors"),
        trained(tmp_path / "run").embed,
    )
    assert not embed.weight.requires_grad and torch.equal(exported["embed.weight"], embed.weight)
    with pytest.raises(UserError, match=r"`predict` gave \[\d+, 99\]"):
        train(tmp_path / "wide", robot, "policy=own", f"policy.id={tmp_path}/wide.py:Residual")


HELD = """
import time
from pathlib import Path
from own_policy import Residual

class Held(Residual):
    def prepare(self, obs):
        Path("thinking").touch()
        while not Path("released").exists():
            time.sleep(0.01)
        return super().prepare(obs)
"""


def test_your_own_policy_is_served_only_by_name_and_health_checks_never_wait(robot, tmp_path, capsys):
    lines = train(tmp_path / "run", robot, "policy=own", OWN, "policy.kwargs.depth=2", "run.steps=1")
    folder, policy = export(tmp_path / "run", tmp_path / "export"), trained(tmp_path / "run")
    assert lines[-1]["grad_norm"] > 0 and policy.actor.weight.any() and len(policy.blocks()) == 2
    assert cli.main(["serve", str(folder)]) == 2 and "If you trust that, add policy.id=" in capsys.readouterr().err

    shutil.copy(ROOT / "examples/own_policy.py", tmp_path)
    (tmp_path / "held.py").write_text(HELD)
    state = np.ones(policy.embed.in_features, np.float32)
    with (
        served(folder, "policy.id=held.py:Held", cwd=tmp_path) as port,
        client(port) as slow,
        ThreadPoolExecutor() as pool,
    ):
        slow.recv()
        slow.send(packed({"observation/state": state}))
        answer = pool.submit(slow.recv)
        try:
            while not (tmp_path / "thinking").exists() and not answer.done():
                time.sleep(0.01)
            health = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            health.request("GET", "/healthz")
            with client(port) as second:
                assert health.getresponse().status == 200 and unpacked(second.recv(20))["policy"] == "own"
            assert not answer.done()
        finally:
            (tmp_path / "released").touch()
        expected = policy.act({"state": torch.tensor(state)[None]}, torch.arange(1), 0).chunks[0]
        np.testing.assert_allclose(unpacked(answer.result())["actions"], expected.detach(), atol=1e-6)
