"""OpenVLA's sizes, from a checkpoint's config.json. What that leaves out is as published."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from triga.config import Config
from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.config import VLAConfig
from triga_embodied.vla.footprint import ACTION_DIMS, PROMPT_TOKENS, NetworkPart, Outline
from triga_embodied.vla.openvla.config import OFTConfig
from triga_embodied.vla.sizes import PATCHES, SIDE, DecoderSizes, VisionSizes
from triga_envs import UserError

_TOWERS = ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"]


class OpenVLASizes(NamedTuple):
    """The sizes of OpenVLA's networks, and the ids that stand for its action bins."""

    dino: VisionSizes
    siglip: VisionSizes
    llama: DecoderSizes
    vocabulary: int
    action_ids: slice


def read(config: Mapping[str, Any]) -> OpenVLASizes:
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


def outline(policy: VLAConfig, config: Config) -> Outline:
    dino, siglip, llama, vocabulary, _ = read(files.local_config(policy.path))
    patches, joined = PATCHES * len(policy.observed_cameras), dino.width + siglip.width
    action_tokens = (policy.action_horizon or getattr(config.env, "chunk", 1)) * ACTION_DIMS
    tokens = patches + PROMPT_TOKENS + action_tokens
    linears = [*itertools.pairwise((joined, 4 * joined, llama.width, llama.width, vocabulary))]
    has_l1_head = isinstance(policy, OFTConfig) and policy.head == "l1"
    return Outline(
        parts=[
            NetworkPart(dino, patches, ("vision", "backbone")),
            NetworkPart(siglip, patches, ("vision", "backbone")),
            NetworkPart(llama, tokens, ("backbone",), linears, vocabulary * llama.width),
        ],
        decoder=llama,
        tokens=tokens,
        frozen_features={"vision": 2 * patches * joined, "backbone": 2 * action_tokens * llama.width},
        keeps_kv_cache=not isinstance(policy, OFTConfig),
        head_parameters=(ACTION_DIMS + 2) * llama.width**2 if has_l1_head else 0,
        trains_a_head=has_l1_head,
    )
