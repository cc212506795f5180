"""The sizes of each architecture, from a checkpoint's config.json. What it leaves out is as published."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from triga_envs import UserError

SIDE, PATCH = 224, 14
PATCHES = (SIDE // PATCH) ** 2
FLOW_DIMS = 32
"""π0 pads its state and its actions to this."""

_TOWERS = ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"]


@dataclass(frozen=True)
class VisionSizes:
    width: int
    depth: int
    heads: int
    inner: int

    @property
    def linears(self) -> list[tuple[int, int]]:
        """The shapes of one block's linear layers, as (inputs, outputs)."""
        return [(self.width, 3 * self.width), (self.width, self.width), *[(self.width, self.inner)] * 2]


@dataclass(frozen=True)
class DecoderSizes(VisionSizes):
    """The sizes of a Llama or a Gemma."""

    kv_heads: int
    head_dim: int
    eps: float = 1e-6
    theta: float = 10_000.0

    @property
    def linears(self) -> list[tuple[int, int]]:
        outputs = [self.heads * self.head_dim, self.kv_heads * self.head_dim] * 2 + [self.inner] * 3
        return [(self.width, count) for count in outputs]


class OpenVLASizes(NamedTuple):
    dino: VisionSizes
    siglip: VisionSizes
    llama: DecoderSizes
    vocabulary: int
    action_ids: slice


class Pi0Sizes(NamedTuple):
    siglip: VisionSizes
    prefix: DecoderSizes
    expert: DecoderSizes
    vocabulary: int


def openvla(config: Mapping[str, Any]) -> OpenVLASizes:
    text = config.get("text_config") or {}
    fixed = {
        "model_type": (config.get("model_type", "openvla"), "openvla"),
        "timm_model_ids": (config.get("timm_model_ids", _TOWERS), _TOWERS),
        "image_sizes": (config.get("image_sizes", [SIDE] * 2), [SIDE] * 2),
        "image_resize_strategy": (config.get("image_resize_strategy", "resize-naive"), "resize-naive"),
        "text_config.model_type": (text.get("model_type", "llama"), "llama"),
        "text_config.rope_scaling": (text.get("rope_scaling"), None),
    }
    for key, (found, published) in fixed.items():
        if found != published:
            raise UserError(f"policy.path: its config.json has {key}={found}, but OpenVLA's is {published}.")

    def tower(own: Mapping[str, int], width: int, depth: int, ratio: float) -> VisionSizes:
        width = own.get("embed_dim", width)
        return VisionSizes(width, own.get("depth", depth), own.get("num_heads", 16), int(width * ratio))

    dino, siglip = config.get("timm_model_kwargs") or ({}, {})
    width, heads = text.get("hidden_size", 4096), text.get("num_attention_heads", 32)
    llama = DecoderSizes(
        width,
        text.get("num_hidden_layers", 32),
        heads,
        text.get("intermediate_size", 11008),
        text.get("num_key_value_heads") or heads,
        width // heads,
        text.get("rms_norm_eps", 1e-6),  # transformers' default, which OpenVLA was trained with, and not Llama 2's
        text.get("rope_theta", 10_000.0),
    )
    vocabulary = text.get("vocab_size", 32064)
    end = vocabulary - config.get("pad_to_multiple_of", 64)
    action_ids = slice(end - config.get("n_action_bins", 256), end)
    return OpenVLASizes(tower(dino, 1024, 24, 4), tower(siglip, 1152, 27, 3.7362), llama, vocabulary, action_ids)


def pi0(config: Mapping[str, Any]) -> Pi0Sizes:
    """Return the sizes of π0's three networks, from its config.json.

    openpi never reads this file, so nothing in it can be trusted but `dimensions`, which small models have.
    """
    own = config.get("dimensions")
    if not own:
        prefix = DecoderSizes(2048, 18, 8, 16384, 1, 256)
        return Pi0Sizes(VisionSizes(1152, 27, 16, 4304), prefix, replace(prefix, width=1024, inner=4096), 257152)
    gemma = ("width", "depth", "num_heads", "mlp_dim", "num_kv_heads", "head_dim")
    siglip = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    prefix, expert = (DecoderSizes(*(own[part][key] for key in gemma)) for part in ("paligemma", "action_expert"))
    return Pi0Sizes(VisionSizes(*(own["vision"][key] for key in siglip)), prefix, expert, own["vocab_size"])
