"""What is particular to GR00T. test_groot_lerobot.py holds it to the real LeRobot."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from common import train
from triga import UserError, cli, load_policy
from vlas import TEXTS, build, observations


@pytest.fixture
def checkpoint(random_vlas, tmp_path):
    return shutil.copytree(random_vlas / "vla/groot/checkpoint", tmp_path / "checkpoint")


def test_a_new_robot_is_fine_tuned_exported_and_served_and_other_embodiments_stay(vla, checkpoint, tmp_path):
    new = [f"policy.path={checkpoint}", "policy.embodiment=new_embodiment", "policy.statistics=unit", "algorithm=sft"]
    train(tmp_path / "run", vla("groot"), *new)
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    table, (shard,) = "action_head.action_decoder.layer2.W", (tmp_path / "export").glob("model-*.safetensors")
    changed = load_file(shard)[table] != load_file(checkpoint / "model.safetensors")[table]
    assert changed.flatten(1).any(1).nonzero().flatten().tolist() == [10]

    request = {key: column[0].numpy() for key, column in observations(TEXTS).items() if key != "instruction"}
    expected = load_policy(tmp_path / "run").infer(request | {"instruction": TEXTS[0]})["actions"]
    shutil.rmtree(checkpoint)
    served = load_policy(tmp_path / "export").infer(request | {"instruction": TEXTS[0]})["actions"]
    assert served == pytest.approx(expected, abs=1e-6)


def test_a_cached_backbone_gives_the_same_scores(vla):
    policy = build(vla("groot"))
    with torch.no_grad():
        inputs = policy.act(observations(TEXTS), torch.arange(3), 1.0).inputs
        cached = inputs | policy.frozen_features(inputs)
        torch.testing.assert_close(*(policy.score(each, 1.0, False)["logprob"].values for each in (inputs, cached)))


def relative(processor):
    processor["use_relative_action"] = True
    processor["modality_configs"]["libero_sim"]["action"]["action_configs"] = [{"rep": "RELATIVE"}]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config", lambda config: config.update(model_type="gr00t_n1_5"), "policy=groot is GR00T N1.7"),
        ("config", lambda config: config.update(use_vlln=False), "use_vlln=False"),
        ("config", lambda config: config.update(model_name="/no/such/folder"), "policy.tokenizer"),
        ("statistics", lambda own: own.update(oxe_droid=own["libero_sim"]), "statistics for: libero_sim, oxe_droid"),
        ("statistics", lambda own: own["libero_sim"]["state"].pop("yaw"), "'yaw' is missing"),
        ("processor_config", lambda own: relative(own["processor_kwargs"]), "actions relative to its state"),
    ],
)
def test_what_would_give_other_actions_than_nvidias_is_refused(file, change, message, vla, checkpoint):
    change(contents := json.loads((checkpoint / f"{file}.json").read_text()))
    (checkpoint / f"{file}.json").write_text(json.dumps(contents))
    with pytest.raises(UserError, match=message):
        build(vla("groot"), f"policy.path={checkpoint}")
