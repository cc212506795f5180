"""What a VLA needs, for `triga plan`: from a local config.json, or else at the published size."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from triga.builders import Footprint
from triga.config import Config
from triga_embodied.vla import sizes
from triga_embodied.vla.checkpoints import files
from triga_embodied.vla.config import OFTConfig, Pi0Config, Pi05Config, VLAConfig
from triga_embodied.vla.sizes import PATCHES, SIDE, DecoderSizes, VisionSizes

_PROMPT, _DIMENSIONS, _STEPS = 32, 7, 300
"""What the estimate assumes: a prompt's tokens, an action's numbers, and an episode's steps where no limit is set."""


class _Part(NamedTuple):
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


def estimate(policy: VLAConfig, config: Config) -> Footprint:
    settings = files.read_json(Path(files.parts(policy.path)[0]).expanduser() / "config.json", optional=True)
    chunk, patches = getattr(config.env, "chunk", 1), PATCHES * policy.cameras
    horizon, vision = policy.action_horizon or chunk, ("vision", "backbone")
    if isinstance(policy, Pi0Config):
        siglip, decoder, expert, vocabulary = sizes.pi0(settings)
        suffix = (horizon + 1) * (policy.denoise_steps if policy.noise == "flow_noise" else 1)
        norms = 2 * expert.depth + 1 if isinstance(policy, Pi05Config) else 0
        parts = [
            _Part(siglip, patches, vision),
            _Part(
                decoder, patches + _PROMPT, ("backbone",), [(siglip.width, decoder.width)], vocabulary * decoder.width
            ),
            _Part(expert, suffix, (), [(expert.width, 3 * expert.width)] * (1 + norms)),
        ]
        frozen_features = {
            "vision": 2 * patches * siglip.width,
            "backbone": _kv_cache_per_token(decoder) * (patches + _PROMPT),
        }
    else:
        dino, siglip, decoder, vocabulary, _ = sizes.openvla(settings)
        joined, suffix = dino.width + siglip.width, horizon * _DIMENSIONS
        linears = [*itertools.pairwise((joined, 4 * joined, decoder.width, decoder.width, vocabulary))]
        parts = [_Part(dino, patches, vision), _Part(siglip, patches, vision)]
        parts.append(_Part(decoder, patches + _PROMPT + suffix, ("backbone",), linears, vocabulary * decoder.width))
        frozen_features = {"vision": 2 * patches * joined, "backbone": 2 * suffix * decoder.width}

    trained = [part for part in parts if policy.freeze not in part.frozen_from]
    total, unfrozen = (
        sum(_block_parameters(p.size) * p.size.depth + p.outer for p in some) for some in (parts, trained)
    )
    adapters = policy.lora_rank * sum(sum(map(sum, [*p.size.linears * p.size.depth, *p.linears])) for p in trained)
    has_l1_head = isinstance(policy, OFTConfig) and policy.head == "l1"
    has_noise_head = isinstance(policy, Pi0Config) and policy.noise == "flow_noise"
    head = (_DIMENSIONS + 2) * decoder.width**2 if has_l1_head else 0
    kv_cache = 0 if isinstance(policy, OFTConfig) else 2 * _kv_cache_per_token(decoder)
    tokens = patches + _PROMPT + suffix
    kept = sum(_kept_activations(part.size, config.trainer.may_recompute) * part.tokens for part in trained)
    decisions = _decisions(config, chunk)
    return Footprint(
        trainable=(adapters or unfrozen) + head,
        frozen=total if adapters else total - unfrozen,
        largest_block=max((2 * _block_parameters(part.size) + part.outer for part in trained), default=0),
        tokens=tokens,
        activations_per_token=kept // tokens + 4 * decoder.inner,
        cache_per_decision=tokens * (4 * decoder.inner + 8 * decoder.width + kv_cache),
        trains_only_adapters=bool(adapters) and not (has_l1_head or has_noise_head),
        replicated=total - unfrozen,
        batch_bytes=decisions * policy.cameras * 3 * SIDE**2,
        frozen_features=decisions * frozen_features.get(policy.freeze, 0),
    )


def _block_parameters(size: VisionSizes) -> int:
    return sum(map(math.prod, size.linears))


def _kv_cache_per_token(size: DecoderSizes) -> int:
    return 2 * size.depth * size.kv_heads * size.head_dim


def _kept_activations(size: VisionSizes, checkpointing: bool) -> int:
    """Count the activations that are kept for each token. The residual stream is float32, and so counts twice."""
    layer = 20 * size.width + 4 * size.inner
    return 2 * size.width * size.depth + layer if checkpointing else layer * size.depth


def _decisions(config: Config, chunk: int) -> int:
    if config.rollout.horizon:
        return config.slots * math.ceil(config.rollout.horizon / chunk)
    limit = getattr(config.env, "train_max_steps", None) or getattr(config.env, "max_steps", None) or _STEPS
    return config.rollout.groups * config.rollout.group_size * (math.ceil(limit / chunk) if config.env.rewarded else 1)
