"""SmolVLA's sizes, from LeRobot's config.json and from that of the SmolVLM2 that it names."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from triga.config import Config
from triga_embodied.vla.checkpoints import backbone, files
from triga_embodied.vla.footprint import PROMPT_TOKENS, NetworkPart, Outline
from triga_embodied.vla.sizes import DecoderSizes, VisionSizes
from triga_embodied.vla.smolvla.config import SmolVLAConfig
from triga_envs import UserError

_SMOLVLM2_500M = {
    "scale_factor": 4,
    "text_config": {
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 32,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "vocab_size": 49280,
    },
    "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
}
"""The backbone of the published SmolVLA, which an estimate assumes if it has no other."""


class SmolVLASizes(NamedTuple):
    """The sizes of SmolVLA's networks and of its frames."""

    siglip: VisionSizes
    language: DecoderSizes
    expert: DecoderSizes
    vocabulary: int
    tower_side: int
    """The side of the frames that the vision tower was trained on."""
    side: int
    """The side to which frames are resized."""
    patch: int
    shuffle_factor: int
    """The side of the square of patches that becomes one token."""
    cross_attention: tuple[bool, ...]
    """For each of the expert's layers, whether it attends to the prefix alone, through projections of its own."""

    @property
    def patches(self) -> int:
        return (self.side // self.patch) ** 2

    @property
    def tokens_per_camera(self) -> int:
        return self.patches // self.shuffle_factor**2


def new_architecture(settings: SmolVLAConfig, backbone: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of LeRobot's config.json that describe a new SmolVLA on this backbone."""
    side = settings.image_size or backbone.get("vision_config", {}).get("image_size", 512)
    return {
        "num_vlm_layers": settings.vlm_layers,
        "expert_width_multiplier": settings.expert_width,
        "resize_imgs_with_padding": [side, side],
        "attention_mode": "cross_attn",
        "self_attn_every_n_layers": 2,
    }


def read(config: Mapping[str, Any], backbone: Mapping[str, Any]) -> SmolVLASizes:
    """Return the sizes of a SmolVLA. What its `config` or its `backbone`'s leaves out has the libraries' default."""
    try:
        size = _read(config, backbone)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"policy.path: its config.json, or its backbone's, is not as SmolVLA needs: {error!r}."
        ) from None
    if size.side % (size.patch * size.shuffle_factor):
        raise UserError(
            f"SmolVLA's image size is {size.side}, and must be a multiple of {size.patch * size.shuffle_factor}."
        )
    if size.expert.width < 4 or size.expert.width % 2:
        raise UserError(
            f"the action expert would be {size.expert.width} wide, which must be even. See policy.expert_width."
        )
    if config.get("num_expert_layers", 0) > 0 and config["num_expert_layers"] != size.language.depth:
        raise UserError("policy.path: its action expert has fewer layers than its backbone, which is not supported.")
    return size


def _read(config: Mapping[str, Any], backbone: Mapping[str, Any]) -> SmolVLASizes:
    text, vision = backbone["text_config"], backbone["vision_config"]
    siglip = VisionSizes(
        vision["hidden_size"],
        vision.get("num_hidden_layers", 12),
        vision["num_attention_heads"],
        vision.get("intermediate_size", 3072),
    )
    kept, width, heads = config.get("num_vlm_layers", 16), text["hidden_size"], text["num_attention_heads"]
    depth = min(kept, text["num_hidden_layers"]) if kept > 0 else text["num_hidden_layers"]
    # LeRobot rotates by a theta of 10,000, whatever the backbone was trained with.
    language = DecoderSizes(
        width,
        depth,
        heads,
        text["intermediate_size"],
        text.get("num_key_value_heads") or heads,
        text.get("head_dim") or width // heads,
        text.get("rms_norm_eps", 1e-6),
    )
    expert_width = int(width * config.get("expert_width_multiplier", 0.75))
    expert_inner = 256 * math.ceil(4 * (2 * expert_width // 3) / 256)
    every = config.get("self_attn_every_n_layers", 2)
    crosses = "cross" in config.get("attention_mode", "cross_attn")
    cross_attention = tuple(crosses and not (every > 0 and layer % every == 0) for layer in range(depth))
    side, other_side = config.get("resize_imgs_with_padding", (512, 512)) or (0, None)
    if side != other_side:
        raise ValueError("resize_imgs_with_padding must be a square")
    return SmolVLASizes(
        siglip=siglip,
        language=language,
        expert=replace(language, width=expert_width, inner=expert_inner),
        vocabulary=text["vocab_size"],
        tower_side=vision["image_size"],
        side=side,
        patch=vision["patch_size"],
        shuffle_factor=backbone["scale_factor"],
        cross_attention=cross_attention,
    )


def outline(policy: SmolVLAConfig, config: Config) -> Outline:
    stored = files.local_config(policy.path)
    if "text_config" in stored:
        size = read(new_architecture(policy, stored), stored)
    else:
        size = read(stored, backbone.local_config(policy.path, stored.get("vlm_model_name")) or _SMOLVLM2_500M)
    cameras, language = len(policy.observed_cameras), size.language
    prefix_tokens = cameras * size.tokens_per_camera + PROMPT_TOKENS + 1
    action_tokens = getattr(config.env, "chunk", 1) * policy.scored_steps
    connector = (size.siglip.width * size.shuffle_factor**2, language.width)
    return Outline(
        parts=[
            NetworkPart(size.siglip, cameras * size.patches, ("vision", "backbone")),
            NetworkPart(language, prefix_tokens, ("backbone",), [connector], size.vocabulary * language.width),
            NetworkPart(size.expert, action_tokens, (), [(size.expert.width, 3 * size.expert.width)]),
        ],
        decoder=language,
        tokens=prefix_tokens + action_tokens,
        frozen_features={
            "vision": 2 * cameras * size.patches * size.siglip.width,
            "backbone": language.cache_per_token * prefix_tokens,
        },
        trains_a_head=policy.noise == "flow_noise",
    )
