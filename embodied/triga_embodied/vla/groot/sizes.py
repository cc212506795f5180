"""GR00T's sizes, from its config.json and from that of the Qwen3-VL that it names. The rest is as published."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from triga.config import Config
from triga_embodied.vla.checkpoints import backbone, files
from triga_embodied.vla.footprint import PROMPT_TOKENS, NetworkPart, Outline
from triga_embodied.vla.groot.config import GrootConfig
from triga_embodied.vla.groot.files import USUAL_HORIZON
from triga_embodied.vla.sizes import DecoderSizes, VisionSizes
from triga_envs import UserError

USUAL_BACKBONE = "nvidia/Cosmos-Reason2-2B"
USUAL_SIDE = 256
_REQUIRED = {"use_alternate_vl_dit": True, "use_vlln": True, "add_pos_embed": True, "state_history_length": 1}
_REQUIRED_OF_TRANSFORMERS = {"positional_embeddings": None, "activation_fn": "gelu-approximate"}


class QwenSizes(NamedTuple):
    """The sizes of the part of a Qwen3-VL that GR00T keeps."""

    vision: VisionSizes
    patch: int
    merge: int
    """The side of the square of patches that becomes one token."""
    frames_in_patch: int
    """A patch spans this many frames of a video, and a picture is repeated to fill them."""
    positions: int
    deepstack: tuple[int, ...]
    """The vision tower's layers whose outputs are also added to the image tokens, after the first language layers."""
    language: DecoderSizes
    vocabulary: int
    rope_sections: tuple[int, ...]
    """How many of a head's frequencies turn with a token's time, row and column."""


class HeadSizes(NamedTuple):
    """The sizes of GR00T's action head."""

    refiner: VisionSizes
    """The self-attention over the backbone's output."""
    dit: VisionSizes
    output: int
    """The width of the diffusion transformer's output, and of the state encoder's hidden layer."""
    state_dims: int
    action_dims: int
    horizon: int
    positions: int
    time_buckets: int
    text_every: int
    """One in this many of the cross-attention layers reads the text. The others read the images."""


def of_backbone(config: Mapping[str, Any], qwen: Mapping[str, Any]) -> QwenSizes:
    text, vision = qwen.get("text_config", {}), qwen.get("vision_config", {})
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    language = DecoderSizes(
        width=text.get("hidden_size", 2048),
        depth=min(config.get("select_layer", 16), text.get("num_hidden_layers", 28)),
        heads=text.get("num_attention_heads", 16),
        inner=text.get("intermediate_size", 6144),
        kv_heads=text.get("num_key_value_heads", 8),
        head_dim=text.get("head_dim", 128),
        eps=text.get("rms_norm_eps", 1e-6),
        theta=rope.get("rope_theta") or text.get("rope_theta", 5e6),
    )
    tower = VisionSizes(
        width=vision.get("hidden_size", 1024),
        depth=vision.get("depth", 24),
        heads=vision.get("num_heads", 16),
        inner=vision.get("intermediate_size", 4096),
    )
    return QwenSizes(
        vision=tower,
        patch=vision.get("patch_size", 16),
        merge=vision.get("spatial_merge_size", 2),
        frames_in_patch=vision.get("temporal_patch_size", 2),
        positions=vision.get("num_position_embeddings", 2304),
        deepstack=tuple(vision.get("deepstack_visual_indexes", (5, 11, 17))),
        language=language,
        vocabulary=text.get("vocab_size", 151936),
        rope_sections=tuple(rope.get("mrope_section", (24, 20, 20))),
    )


def of_head(config: Mapping[str, Any]) -> HeadSizes:
    _refuse_unless(config, _REQUIRED)

    def transformer(key: str, depth: int, head_dim: int) -> VisionSizes:
        own = config.get(key) or {"num_layers": 0 if key in config else depth}
        _refuse_unless(own, _REQUIRED_OF_TRANSFORMERS)
        heads = own.get("num_attention_heads", 32)
        width = heads * own.get("attention_head_dim", head_dim)
        return VisionSizes(width, own["num_layers"], heads, 4 * width)

    return HeadSizes(
        refiner=transformer("vl_self_attention_cfg", 4, 64),
        dit=transformer("diffusion_model_cfg", 32, 48),
        output=config.get("hidden_size", 1024),
        state_dims=config.get("max_state_dim", 132),
        action_dims=config.get("max_action_dim", 132),
        horizon=config.get("action_horizon", USUAL_HORIZON),
        positions=config.get("max_seq_len", 1024),
        time_buckets=config.get("num_timestep_buckets", 1000),
        text_every=config.get("attend_text_every_n_blocks", 2),
    )


def _refuse_unless(config: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for key, value in required.items():
        if config.get(key, value) != value:
            raise UserError(f"policy.path: its config.json has {key}={config[key]}. Only {value} is supported.")


def outline(policy: GrootConfig, config: Config) -> Outline:
    stored = files.local_config(policy.path)
    qwen = of_backbone(stored, backbone.local_config(policy.path, policy.tokenizer or stored.get("model_name")))
    head, language, dit = of_head(stored), qwen.language, of_head(stored).dit
    patches = len(policy.observed_cameras) * (USUAL_SIDE // qwen.patch) ** 2
    image_tokens = patches // qwen.merge**2
    prefix_tokens, action_tokens = image_tokens + PROMPT_TOKENS, (1 + head.horizon) * policy.scored_steps
    merged, feature_maps = qwen.vision.width * qwen.merge**2, 1 + len(qwen.deepstack)
    mergers = [(merged, merged), (merged, language.width)] * feature_maps
    adaptive_norms = [(dit.width, 2 * dit.width)] * (dit.depth + 1)
    return Outline(
        parts=[
            NetworkPart(qwen.vision, patches, ("vision", "backbone"), mergers),
            NetworkPart(language, prefix_tokens, ("backbone",), embeddings=qwen.vocabulary * language.width),
            NetworkPart(head.refiner, prefix_tokens, ()),
            NetworkPart(dit, action_tokens, (), [*adaptive_norms, (3 * dit.width, dit.width)]),
        ],
        decoder=language,
        tokens=prefix_tokens + action_tokens,
        frozen_features={
            "vision": 2 * image_tokens * feature_maps * language.width,
            "backbone": prefix_tokens * language.width,
        },
        keeps_kv_cache=False,
        trains_a_head=policy.noise == "flow_noise",
    )
