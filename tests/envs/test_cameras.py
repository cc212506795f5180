"""No picture is taken for another, flattened or left unread without a word."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

from echo import Echo
from triga import UserError
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles
from triga_embodied.validation import _warn_once
from triga_envs.adapters import cameras
from triga_envs.gymnasium import Gymnasium
from triga_envs.host.rules import Rules
from triga_envs.host.slots import Slots


def simulator_of(space, pixels=True, **options):
    env = Echo(spaces.Discrete(2))
    env.observation_space = space
    simulator = Gymnasium(env, "echo", pixels, **options)
    simulator.reset(0, 0)
    return simulator


def picture(side):
    return spaces.Box(0, 255, (side, side, 3), np.uint8)


def test_a_wrist_camera_is_known_by_its_name_and_the_user_can_choose(caplog):
    space = spaces.Dict(arm_wrist=picture(4), views=spaces.Dict(side=picture(5), top=picture(6)))

    def sides(**options):
        return {name: len(frame) for name, frame in simulator_of(space, **options).observe().items()}

    assert sides(camera="views.top") == {"image": 6, "wrist_image": 4, "camera3_image": 5} and not caplog.text
    assert sides() == {"image": 5, "wrist_image": 4, "camera3_image": 6} and "views.side as `image`" in caplog.text
    assert sides(cameras_by_name=False) == {"image": 4, "wrist_image": 5, "camera3_image": 6}
    with pytest.raises(UserError, match=r"no picture views\.tpo\. Did you mean views\.top"):
        sides(camera="views.tpo")


@pytest.mark.parametrize("keys", list(itertools.permutations(["hand_right", "hand_left", "overhead"])))
def test_the_order_of_the_keys_does_not_matter(keys):
    expected = {"overhead": "image", "hand_left": "wrist_image", "hand_right": "right_wrist_image"}
    assert cameras.by_name(keys, None) == expected


def test_a_channels_first_picture_is_an_image(caplog):
    simulator = simulator_of(spaces.Box(0, 255, (3, 32, 20), np.uint8))
    np.testing.assert_array_equal(simulator.observe()["image"], simulator._obs.transpose(1, 2, 0))
    assert not caplog.text


@pytest.mark.parametrize(
    ("shape", "dtype", "advice"),
    [
        ((3, 32, 32), np.uint8, "env.pixels=true"),
        ((32, 32), np.uint8, "[height, width, 3] uint8"),
        ((4, 32, 32), np.uint8, "[height, width, 3] uint8"),
        ((32, 32, 3), np.float32, "[height, width, 3] uint8"),
        ((5, 7), np.float32, None),
    ],
)
def test_a_picture_that_is_read_as_state_gets_a_warning(shape, dtype, advice, caplog):
    assert list(simulator_of(spaces.Box(0, 1, shape, dtype), pixels=False).observe()) == ["state"]
    assert advice in caplog.text and "looks like a picture" in caplog.text if advice else not caplog.text


@pytest.mark.parametrize(
    ("recipe", "reads"), [("maniskill_ppo_smallvla", ["image", "state"]), ("gymnasium_ppo_mlp", ["state"])]
)
def test_a_camera_that_the_policy_never_reads_is_named_and_not_asked_of_clients(recipe, reads, caplog):
    _warn_once.cache_clear()
    space = spaces.Dict(image=picture(64), wrist_image=picture(64), joints=spaces.Box(0, 1, (2,)))
    spec = Slots({0: simulator_of(space)}, Rules()).spec
    policy = roles.build_policy(recipes.load(recipe), spec, Compute.detect("float32", gpu=False))
    assert policy.reads == reads and "wrist_image that echo gives" in caplog.text
