"""The pixel baseline, and the cameras and depth maps that it reads."""

from dataclasses import replace

import pytest
import torch

from common import train, weights
from triga import UserError, cli, load_policy
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles
from triga_envs.host.rules import Rules
from vlas import libero

SHAPES = {"image": (48, 64, 3), "depth": (48, 64, 1), "wrist_image": (40, 40, 3), "camera4_image": (36, 36, 3)}
SHAPES |= {"state": (5,)}


def build(*settings, shapes=SHAPES):
    config = recipes.load("maniskill_ppo_cnn", settings)
    return roles.build_policy(config, replace(libero(1), shapes=shapes), Compute.detect("float32", gpu=False))


def observations():
    torch.manual_seed(0)
    obs = {key: torch.rand(2, *shape) for key, shape in SHAPES.items()}
    return {key: (255 * column).byte() if key.endswith("image") else column for key, column in obs.items()}


@pytest.mark.parametrize("key", SHAPES)
def test_every_camera_the_depth_and_the_state_reach_the_actions(key):
    policy, obs = build(), observations()
    with torch.no_grad():
        plain, changed = (policy.act(each, torch.arange(2), 0).chunks for each in (obs, obs | {key: obs[key].flip(0)}))
    assert not torch.allclose(plain, changed, atol=1e-7, rtol=0)


def test_it_has_the_layers_of_maniskills_baseline():
    policy = build(shapes={"image": (128, 128, 3), "state": (29,)})
    shapes = [list(weight.shape) for weight in policy.parameters() if weight.dim() > 1]
    convolutions, heads = [[32, 3, 8, 8], [64, 32, 4, 4], [64, 64, 3, 3]], [[512, 512], [7, 512], [512, 512], [1, 512]]
    assert shapes == [*convolutions, [256, 64 * 12 * 12], [256, 29], *heads]


def test_its_critics_under_sac_read_a_depth_map_as_a_picture():
    policy = build("algorithm=sac")
    encoder = policy.build_q_encoder()
    assert encoder(policy.prepare(observations())).shape == (2, 4 * 50 + 5)


def test_blank_images_blank_the_depth_too():
    shown = Rules(blank_images=True).shown(observations())
    assert [key for key, column in shown.items() if column.any()] == ["state"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("policy.channels=[8,8,8,8]", "48 x 64 pixels are too small for 4 convolutions"),
        ("policy.channels=[]", "must list one or more"),
        ("policy.cameras=4", "needs 4 or more cameras"),
        ("env.pixels=false", "needs a camera"),
    ],
)
def test_what_does_not_fit_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        build(setting)


@pytest.mark.long
def test_the_maniskill_recipe_takes_steps_with_two_cameras_and_depth_and_is_served(tmp_path):
    settings = ["smoke=true", "env.depth=true", "env.kwargs.robot_uids=panda_wristcam", "env.processes=1"]
    lines = train(tmp_path / "run", "maniskill_ppo_cnn", *settings, "run.save_every=1", "run.eval_every=0")
    first, second = (weights(tmp_path / "run", step) for step in (1, 2))
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in lines)
    for name in ("cameras.image.0.weight", "cameras.wrist_image.0.weight"):
        assert not torch.equal(first[name][:, 3], second[name][:, 3])  # the depth's channel
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    assert "observation/wrist_depth" in load_policy(tmp_path / "export").metadata["reads"]
