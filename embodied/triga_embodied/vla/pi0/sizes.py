"""The sizes of π0's three networks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from triga.config import Config
from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.footprint import PROMPT_TOKENS, NetworkPart, Outline
from triga_embodied.vla.pi0.config import Pi0Config, Pi05Config
from triga_embodied.vla.sizes import PATCHES, DecoderSizes, VisionSizes
from triga_envs import UserError


class Pi0Sizes(NamedTuple):
    """The sizes of π0's vision tower, prefix and action expert."""

    siglip: VisionSizes
    prefix: DecoderSizes
    expert: DecoderSizes
    vocabulary: int


def read(config: Mapping[str, Any]) -> Pi0Sizes:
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


def from_shapes(shapes: Mapping[str, tuple[int, ...]]) -> Pi0Sizes:
    """Return the sizes that a checkpoint's tensors have. The numbers of heads do not show there, and never vary."""
    published = read({})

    def shape(name: str) -> tuple[int, ...]:
        if (key := f"paligemma_with_expert.{name}") not in shapes:
            raise UserError(f"policy.path: the checkpoint lacks the tensor {key}.")
        return shapes[key]

    def depth(module: str) -> int:
        return len({name.partition(".layers.")[2].partition(".")[0] for name in shapes if f"{module}.layers." in name})

    def gemma(module: str) -> DecoderSizes:
        inner, width = shape(f"{module}.layers.0.mlp.up_proj.weight")
        head_dim, _ = shape(f"{module}.layers.0.self_attn.k_proj.weight")
        return replace(published.prefix, width=width, depth=depth(module), inner=inner, head_dim=head_dim)

    encoder = "paligemma.model.vision_tower.vision_model.encoder"
    inner, width = shape(f"{encoder}.layers.0.mlp.fc1.weight")
    siglip = replace(published.siglip, width=width, depth=depth(encoder), inner=inner)
    vocabulary, _ = shape("paligemma.lm_head.weight")
    return Pi0Sizes(siglip, gemma("paligemma.model.language_model"), gemma("gemma_expert.model"), vocabulary)


def outline(policy: Pi0Config, config: Config) -> Outline:
    siglip, prefix, expert, vocabulary = read(files.local_config(policy.path))
    patches = PATCHES * len(policy.observed_cameras)
    prefix_tokens, action_tokens = patches + PROMPT_TOKENS, (policy.horizon + 1) * policy.scored_steps
    adaptive_norms = 2 * expert.depth + 1 if isinstance(policy, Pi05Config) else 0
    return Outline(
        parts=[
            NetworkPart(siglip, patches, ("vision", "backbone")),
            NetworkPart(
                prefix, prefix_tokens, ("backbone",), [(siglip.width, prefix.width)], vocabulary * prefix.width
            ),
            NetworkPart(expert, action_tokens, (), [(expert.width, 3 * expert.width)] * (1 + adaptive_norms)),
        ],
        decoder=prefix,
        tokens=prefix_tokens + action_tokens,
        frozen_features={"vision": 2 * patches * siglip.width, "backbone": prefix.cache_per_token * prefix_tokens},
        trains_a_head=policy.noise == "flow_noise",
    )
