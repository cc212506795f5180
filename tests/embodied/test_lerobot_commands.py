"""LeRobot's own commands run on our exports and recordings, and we read what they write."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import lerobot_venv
import smolvlm
from common import train
from triga import cli

pytestmark = pytest.mark.lerobot

METAWORLD = ["env.id=reach-v3", "env.image_size=64", "env.effects=false", "env.sparse=false", "env.max_steps=20"]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """A folder with the export of a new SmolVLA after PPO on MetaWorld, and a recording of its episodes."""
    root = tmp_path_factory.mktemp("ours")
    policy = ["policy=smolvla", f"policy.path={smolvlm.write_backbone(root / 'backbone')}", "policy.statistics=unit"]
    policy += ["policy.vlm_layers=2", "policy.image_size=64", "policy.action_units=robot"]
    train(root / "run", "metaworld_ppo_pi0", *policy, *METAWORLD, "smoke=true", "run.steps=1", "run.eval_every=0")
    assert cli.main(["export", str(root / "run"), "--to", str(root / "export"), "--dtype", "float32"]) == 0
    assert cli.main(["record", str(root / "run"), "--to", str(root / "data"), "--episodes", "2"]) == 0
    return root


def software_opengl():
    """The variables under which Triga's own simulators draw here."""
    program = (
        "import json, os; from triga_envs.render import opengl; opengl.connect(); print(json.dumps({**os.environ}))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


def test_lerobot_eval_runs_our_export_in_its_own_metaworld(ours):
    renamed = json.dumps({"observation.image": "observation.images.image"})
    options = [f"--policy.path={ours / 'export'}", "--policy.device=cpu", f"--rename_map={renamed}"]
    options += ["--env.type=metaworld", "--env.task=reach-v3", "--eval.n_episodes=1", "--eval.batch_size=1"]
    lerobot_venv.run("lerobot-eval", *options, f"--output_dir={ours / 'eval'}", **software_opengl())
    report = json.loads((ours / "eval/eval_info.json").read_text())["overall"]
    assert report["n_episodes"] == 1 and report["avg_sum_reward"] > 0


def test_lerobot_train_goes_on_from_our_export_on_our_recording(ours):
    options = [f"--policy.path={ours / 'export'}", "--policy.device=cpu", "--policy.push_to_hub=false"]
    options += ["--dataset.repo_id=local/ours", f"--dataset.root={ours / 'data'}", "--dataset.video_backend=pyav"]
    options += ["--steps=3", "--batch_size=2", "--num_workers=0", f"--output_dir={ours / 'trained'}"]
    lerobot_venv.run("lerobot-train", *options)

    back = [f"policy.path={ours / 'trained/checkpoints/last/pretrained_model'}", *METAWORLD, "smoke=true"]
    (line,) = train(ours / "again", "metaworld_ppo_pi0", "policy=smolvla", *back, "run.steps=1", "run.eval_every=0")
    assert line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0
    folders = (ours / "export", ours / "trained/checkpoints/last/pretrained_model")
    before, after = (load_file(folder / "model.safetensors")["model.action_out_proj.weight"] for folder in folders)
    assert not torch.equal(before, after)
