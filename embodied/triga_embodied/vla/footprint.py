"""What a VLA needs, for `triga plan`: from a local config.json, or else at the published size."""

import math
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from triga.builders import Footprint
from triga.config import Config
from triga_embodied.vla.config import VLAConfig
from triga_embodied.vla.sizes import SIDE, DecoderSizes, VisionSizes

PROMPT_TOKENS, ACTION_DIMS, _STEPS = 32, 7, 300
"""What the estimate assumes: a prompt's tokens, an action's numbers, and an episode's steps where no limit is set."""
_RAW_SIDE = 256
"""The side that it assumes for frames that are kept as the environment gives them, if no setting says."""


class NetworkPart(NamedTuple):
    """One of a VLA's transformers."""

    size: VisionSizes
    tokens: int
    frozen_from: tuple[str, ...]
    """The values of `policy.freeze` under which it is frozen."""
    linears: Sequence[tuple[int, int]] = ()
    """The shapes of its linear layers, besides those that `size` has."""
    embeddings: int = 0

    @property
    def outer(self) -> int:
        return sum(map(math.prod, self.linears)) + self.embeddings


class Outline(NamedTuple):
    """What a family tells of its network, at the run's settings."""

    parts: Sequence[NetworkPart]
    decoder: DecoderSizes
    """The language model, whose activations are the largest while the policy acts."""
    tokens: int
    """The tokens of one decision, outside the vision towers."""
    frozen_features: Mapping[str, int]
    """The 16-bit numbers that are cached for a decision, under each value of `policy.freeze` that caches any."""
    keeps_kv_cache: bool = True
    head_parameters: int = 0
    trains_a_head: bool = False
    """Whether anything but the critic trains whole under LoRA."""


def estimate(policy: VLAConfig, config: Config) -> Footprint:
    outline: Outline = resolve_name(policy.outline)(policy, config)
    parts, decoder, tokens = outline.parts, outline.decoder, outline.tokens
    trained = [part for part in parts if policy.freeze not in part.frozen_from]
    total, unfrozen = (
        sum(_block_parameters(p.size) * p.size.depth + p.outer for p in some) for some in (parts, trained)
    )
    adapters = policy.lora_rank * sum(sum(map(sum, [*p.size.linears * p.size.depth, *p.linears])) for p in trained)
    kv_cache = 2 * decoder.cache_per_token if outline.keeps_kv_cache else 0
    kept = sum(_kept_activations(part.size, config.trainer.may_recompute) * part.tokens for part in trained)
    decisions = _decisions(config, getattr(config.env, "chunk", 1))
    side = getattr(config.env, "image_size", _RAW_SIDE) if policy.resize == "lerobot" else SIDE
    return Footprint(
        trainable=(adapters or unfrozen) + outline.head_parameters,
        frozen=total if adapters else total - unfrozen,
        largest_block=max((2 * _block_parameters(part.size) + part.outer for part in trained), default=0),
        tokens=tokens,
        activations_per_token=kept // tokens + 4 * decoder.inner,
        cache_per_decision=tokens * (4 * decoder.inner + 8 * decoder.width + kv_cache),
        trains_only_adapters=bool(adapters) and not outline.trains_a_head,
        replicated=total - unfrozen,
        batch_bytes=decisions * len(policy.observed_cameras) * 3 * side**2,
        frozen_features=decisions * outline.frozen_features.get(policy.freeze, 0),
    )


def _block_parameters(size: VisionSizes) -> int:
    return sum(map(math.prod, size.linears))


def _kept_activations(size: VisionSizes, checkpointing: bool) -> int:
    """Count the activations that are kept for each token. The residual stream is float32, and so counts twice."""
    layer = 20 * size.width + 4 * size.inner
    return 2 * size.width * size.depth + layer if checkpointing else layer * size.depth


def _decisions(config: Config, chunk: int) -> int:
    if config.rollout.horizon:
        return config.slots * math.ceil(config.rollout.horizon / chunk)
    limit = getattr(config.env, "train_max_steps", None) or getattr(config.env, "max_steps", None) or _STEPS
    return config.rollout.groups * config.rollout.group_size * (math.ceil(limit / chunk) if config.env.rewarded else 1)
