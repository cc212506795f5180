"""Each family's tiny checkpoint learns: from a reward, from a scripted expert, and from a few demonstrations."""

import numpy as np
import pytest
import torch

from common import train
from recorded import TASKS, demonstrations, write_hdf5, write_lerobot
from triga import cli
from vlas import L1, build, tiny, words

pytestmark = pytest.mark.long

FLOW = ["policy.horizon=1", "policy.cameras=1", "optim.lr=2e-3"]
LEARNERS = {
    "openvla": ["openvla", "policy.freeze=vision", "optim.lr=2e-3"],
    "openvla_oft": ["openvla_oft", "policy.freeze=vision", "optim.lr=2e-3"],
    "openvla_oft, L1": ["openvla_oft", *L1[:1], "policy.log_std=-1", "policy.freeze=backbone", "optim.lr=2e-3"],
    "pi0": ["pi0", *FLOW],
    "pi05": ["pi05", *FLOW],
    "pi0, Flow-Noise": ["pi0", *FLOW, "policy.noise=flow_noise"],
    "smolvla": ["smolvla", "optim.lr=2e-3"],
    "groot": ["groot", "optim.lr=2e-3", "policy.conventions=config", "policy.horizon=1"],
}
SIGNAL = ["env.steps=1", "env.chunk=1", "policy.statistics=unit", "policy.gripper=none", "eval.episodes=128"]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
@pytest.mark.parametrize("name", LEARNERS)
def test_rl_teaches_what_only_the_image_says(name, algorithm, reference_vla, vla, tmp_path):
    """Returns lie in [-1, 1], so 128 episodes have a standard error under 0.09. Blind, the best mean is 0."""
    family, *settings = LEARNERS[name]
    groups = (
        ["rollout.groups=64", "rollout.group_size=1"]
        if algorithm == "ppo"
        else ["rollout.groups=8", "rollout.group_size=8"]
    )
    count = 40 if family in ("smolvla", "groot") else 15  # Those are still improving at step 15.
    steps = [f"run.steps={count}", f"run.eval_every={count}", "optim.epochs=2", "optim.minibatch_decisions=32"]
    recipe = (vla if family == "groot" else reference_vla)(family)
    lines = train(tmp_path, recipe, *settings, *SIGNAL, f"algorithm={algorithm}", *groups, *steps)
    before, after = (line["eval/return"] for line in (lines[0], lines[-1]))
    print(f"{name}, {algorithm}: held-out return {before:.2f} -> {after:.2f}")
    assert after > 0.7 and after - before > 0.4


@pytest.mark.parametrize("name", ["openvla", "openvla_oft", "pi0", "pi05"])
def test_a_scripted_expert_is_imitated(name, reference_vla, tmp_path):
    family, *settings = LEARNERS[name]
    warmup = ["warmup.episodes=16", "warmup.epochs=60", "warmup.lr=5e-3", "run.steps=0"]
    warmup += ["warmup.epochs=1200", "warmup.lr=1e-2", "optim.beta2=0.95", "policy.denoise_steps=10"] * ("pi" in family)
    (line,) = train(tmp_path, reference_vla(family), *settings, *SIGNAL, *warmup, "run.eval_every=1")
    print(f"{name}: held-out return {line['eval/return']:.2f} after the warm-up")
    assert line["eval/return"] > (0.4 if family == "pi0" else 0.8)  # its 32-wide expert leaves some of the noise in


FITS = {
    "openvla": ["openvla", "run.steps=6", "optim.lr=5e-3", "policy.lora_rank=8"],
    "openvla_oft, L1": ["openvla_oft", "run.steps=12", "optim.lr=5e-3", "policy.lora_rank=8", "policy.cameras=1"],
    "openvla_oft": ["openvla_oft", "run.steps=8", "optim.lr=5e-3", "policy.head=discrete", "policy.cameras=1"],
    "pi0": ["pi0", "run.steps=60", "optim.lr=1e-2", "policy.freeze=backbone", "policy.horizon=2"],
    "pi05": ["pi05", "run.steps=40", "optim.lr=5e-3", "policy.freeze=backbone", "policy.horizon=2"],
}


@pytest.mark.parametrize("name", FITS)
def test_fine_tuning_fits_a_handful_of_demonstrations(name, test_data, tmp_path):
    """From a base model with no statistics or heads for them, through an export, to the demonstrated actions."""
    (family, *settings), episodes = FITS[name], demonstrations((3, 2, 3))
    chunk = 1 if family == "openvla" else 2
    data = (
        write_lerobot(tmp_path / "data", episodes, 3, False)
        if "pi" in family
        else write_hdf5(tmp_path / "data", episodes)
    )
    base = tiny(test_data, "openvla" if family == "openvla_oft" else family)
    settings += [f"env.id={data}", f"env.chunk={chunk}", "env.num_envs=16", "env.processes=1", "rollout.groups=16"]
    settings += ["optim.epochs=25", "optim.decay=cosine", "optim.decay_steps=null", "optim.warmup_steps=0"]
    settings += ["policy.augment=none", *([] if "pi" in family else ["policy.freeze=vision"])]
    lines = train(tmp_path / "run", f"libero_sft_{family}", *base, *settings)
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0

    policy = build(
        f"libero_grpo_{family}", f"policy.path={tmp_path / 'export'}", f"env.chunk={chunk}", upside_down=False
    )
    obs = {key: torch.from_numpy(np.concatenate([e[key] for e in episodes])) for key in episodes[0] if key != "task"}
    obs["instruction"] = words([TASKS[episode["task"]] for episode in episodes for _ in episode["action"]])
    with torch.no_grad():
        error = (policy.act(obs, torch.arange(8), 0).chunks[:, 0] - obs["action"]).abs().mean()
    constant = (obs["action"] - obs["action"].median(0).values).abs().mean()
    losses = f"loss {lines[0]['loss/policy']:.3f} -> {lines[-1]['loss/policy']:.3f}"
    print(f"{name}: {losses}; action error {error:.3f}, against {constant:.3f} for the best constant")
    assert error < constant / 4
