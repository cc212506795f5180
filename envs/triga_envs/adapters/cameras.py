"""Which parts of a simulator's observation are pictures, and which camera each of them is."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from triga_envs.errors import UserError, suggest

_SMALLEST_SIDE = 16
_MOST_CHANNELS = 16
_FIRST_KEYS = ("image", "wrist_image", "right_wrist_image")


def observation_keys(count: int) -> list[str]:
    """Return the keys of an observation's first `count` cameras, in the order in which policies read them."""
    return [*_FIRST_KEYS, *(f"camera{number}_image" for number in range(4, count + 1))][:count]


def in_reading_order(keys: Iterable[str]) -> list[str]:
    """Return the cameras among an observation's keys: the main one, the wrists', and then any others."""
    cameras = [key for key in keys if key.endswith("image")]
    return [key for key in _FIRST_KEYS if key in cameras] + sorted(set(cameras) - set(_FIRST_KEYS))


def depth_key(camera: str) -> str:
    """Return the key of a camera's depth map, which is [height, width, 1] metres: `wrist_image` has `wrist_depth`."""
    return camera.removesuffix("image") + "depth"


def main_and_wrist(sensors: Sequence[str], main: str | None = None) -> dict[str, str]:
    """Return the ManiSkill sensors that give `image`, by default the first, and any `wrist_image`."""
    main = main or sensors[0]
    wrists = [name for name in sensors if name != main and re.search("hand|wrist", name)]
    return dict(zip(("image", "wrist_image"), (main, *wrists), strict=False))


def is_channels_last(space: Any) -> bool:
    return space.dtype == np.uint8 and len(space.shape or ()) == 3 and space.shape[2] == 3


def is_channels_first(space: Any) -> bool:
    return space.dtype == np.uint8 and len(space.shape or ()) == 3 and space.shape[0] == 3


def looks_like_picture(space: Any) -> bool:
    """Return whether an observation space has an image's shape: two long sides, and any others short."""
    sides = sorted(space.shape or ())
    return len(sides) >= 2 and sides[-2] >= _SMALLEST_SIDE and all(side <= _MOST_CHANNELS for side in sides[:-2])


def in_order(keys: Sequence[str]) -> dict[str, str]:
    """Give each picture's key the name of an observation, whatever it is called."""
    further = (f"camera{number}_image" for number in itertools.count(3))
    return dict(zip(keys, itertools.chain(["image", "wrist_image"], further), strict=False))


def is_on_wrist(camera: str) -> bool:
    return re.search("wrist|hand|gripper", camera, re.IGNORECASE) is not None


def by_name(keys: Sequence[str], main: str | None) -> dict[str, str]:
    """Give each picture's key the name of an observation. `main` is the key that the user chose for `image`.

    ["arm_wrist", "top"]                     -> top: image, arm_wrist: wrist_image
    ["hand_right", "hand_left", "overhead"]  -> overhead: image, hand_left: wrist_image, hand_right: right_wrist_image
    ["front", "side"]                        -> front: image, side: wrist_image
    """
    if main is not None and main not in keys:
        raise UserError(f"env.camera: the observation has no picture {main}. {suggest(main, keys)}".strip())
    if not keys:
        return {}
    wrists = [key for key in keys if is_on_wrist(key)]
    fixed = [key for key in keys if key not in wrists]
    called_image = [key for key in keys if key.rpartition(".")[2] == "image" and key not in wrists]
    main = main or (called_image or fixed or wrists)[0]

    wrists = sorted((key for key in wrists if key != main), key=lambda key: "right" in key.lower())
    names = in_order([main, *wrists, *(key for key in fixed if key != main)])
    return names | dict.fromkeys(wrists[1:2], "right_wrist_image")
