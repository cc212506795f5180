"""DSRL: a small actor steers a frozen flow policy."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import triga
from common import ROOT, metrics, same, train, weights
from jobs import close, run
from serving import request
from triga import cli
from vlas import build, observations

TWO_MINDS = """
import numpy as np
from toy import Walk

class TwoMinds(Walk):
    def expert(self, rng):
        action = rng.choice([-1, 1]) * (2 * self.position).clip(-1, 1)
        return action, action
"""
STEER = ["algorithm=dsrl", "algorithm.updates_per_decision=0.5", "optim.minibatch_decisions=4", "replay.limit_gb=0.1"]


def export(folder, name):
    assert cli.main(["export", str(folder / name), "--to", str(folder / f"{name}_export")]) == 0
    return folder / f"{name}_export"


@pytest.mark.slow
def test_it_picks_the_better_of_two_demonstrated_ways_and_leaves_the_flow_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"), prepend=":")
    (tmp_path / "minds.py").write_text(TWO_MINDS)
    common = [
        "env=gymnasium",
        f"env.id={tmp_path}/minds.py:TwoMinds",
        "env.chunk=1",
        "env.num_envs=16",
        "eval.record=0",
    ]
    common += ["eval.episodes=64", "policy.denoise_steps=5"]
    imitating = ["algorithm=sft", "rollout.horizon=null", "run.steps=0", "warmup.episodes=200", "warmup.epochs=100"]
    imitating += ["policy.width=64", "warmup.lr=1e-2", "warmup.minibatch_decisions=128"]
    (flow,) = train(tmp_path / "flow", "metaworld_dsrl_flow", *common, *imitating)
    steering = [f"run.init_from={tmp_path / 'flow'}", "rollout.horizon=5", "run.steps=12", "algorithm.gamma=0.5"]
    lines = train(tmp_path / "dsrl", "metaworld_dsrl_flow", *common, *steering, "algorithm.initial_alpha=0.02")
    assert 0.1 < flow["eval/success"] < lines[-1]["eval/success"] - 0.25

    before, after = export(tmp_path, "flow"), export(tmp_path, "dsrl")
    assert same(load_file(before / "policy.safetensors"), load_file(after / "policy.safetensors"))
    assert same(load_file(after / "steering/policy.safetensors"), weights(tmp_path / "dsrl", 12))
    ours, exported = (
        triga.load_policy(path).infer({"state": [0.5, -0.5]})["actions"] for path in (tmp_path / "dsrl", after)
    )
    assert np.array_equal(ours, exported) and ours[0, 0] < -0.5 < 0.5 < ours[0, 1]
    with pytest.raises(triga.UserError, match="holds DSRL's actor, which only algorithm=dsrl uses"):
        train(tmp_path / "again", "metaworld_dsrl_flow", *common, *imitating[:3], f"run.init_from={after}")


@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_the_steered_noise_replaces_only_the_robots_dimensions_of_the_flows_own(vla, family):
    policy, obs, keys = build(vla(family), *STEER), observations(["lift", "push it"]), torch.tensor([3, 4])
    flow, starts = policy.flow, []
    flow.action_in_proj.register_forward_pre_hook(lambda _, arguments: starts.append(arguments[0]))
    with torch.no_grad():
        decisions = policy.act(obs, keys, 1.0)
    assert torch.equal(starts[0][..., :7], 1.5 * decisions.inputs["chunk"].expand(-1, 4, -1))
    assert torch.equal(starts[0][..., 7:], flow.draw_noise(keys, 1)[0][:, 0, :, 7:])
    assert decisions.inputs["image"].shape == (2, 64, 64, 3) and not any(p.requires_grad for p in flow.parameters())
    assert build(vla(family), *STEER, device="meta").flow is None


@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_an_export_has_the_flow_unchanged_and_serves_with_its_actor(vla, family, random_vlas, tmp_path):
    lines = train(tmp_path / "run", vla(family), *STEER, "optim.lr=1e-2", "run.steps=2", "run.save_every=1")
    assert all(line["grad_norm"] > 0 for line in lines) and not same(
        weights(tmp_path / "run", 1), weights(tmp_path / "run", 2)
    )
    assert all(name.startswith("actor.") for name in weights(tmp_path / "run", 2))
    folder = export(tmp_path, "run")
    assert same(
        load_file(folder / "model.safetensors"), load_file(random_vlas / f"vla/{family}/checkpoint/model.safetensors")
    )

    seen = {name: column[0].numpy() for name, column in observations(["lift"]).items() if name != "instruction"}
    asked = request(seen | {"instruction": "lift"})
    ours, exported = (triga.load_policy(path).infer(asked)["actions"] for path in (tmp_path / "run", folder))
    with pytest.raises(triga.UserError, match="holds DSRL's actor"):
        triga.load_policy(folder, {"policy.steer": False})
    unsteered = triga.load_policy(folder, {"policy.steer": False, "run.allow": ["unsteered"]}).infer(asked)["actions"]
    assert np.array_equal(ours, exported) and not np.allclose(ours, unsteered, atol=1e-3)


@pytest.mark.long
def test_two_ranks_on_ray_that_hold_no_flow_give_the_one_process_run(vla, tmp_path):
    settings = [vla("pi0"), *STEER, "optim.eps=1e-4", "run.steps=2"]
    expected = train(tmp_path / "one", *settings)
    run(tmp_path / "ray", *settings, "placement.trainer=cpu:2", "placement.take_turns=true")
    assert metrics(tmp_path / "ray") == close(expected, 1e-2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("metaworld_dsrl_flow", "Set run.init_from to its run or its export"),
        ("metaworld_dsrl_flow algorithm=sac", "algorithm=sac cannot train policy.head=flow. Set policy.head=gaussian"),
        ("libero_dsrl_pi0 warmup.episodes=3", "has no warm-up"),
        ("libero_ppo_openvla algorithm=dsrl", "algorithm=dsrl cannot train policy=openvla"),
        ("libero_ppo_pi0 policy.steer=true", "Unset policy.steer"),
    ],
)
def test_a_mistake_gets_one_message(command, message, capsys):
    assert cli.main(["plan", *command.split()]) == 2 and message in capsys.readouterr().err
