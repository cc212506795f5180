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
    chunk, seen = getattr(config.env, "chunk", 1), PATCHES * policy.cameras
    horizon, vision = policy.action_horizon or chunk, ("vision", "backbone")
    if isinstance(policy, Pi0Config):
        siglip, stack, expert, vocabulary = sizes.pi0(settings)
        suffix = (horizon + 1) * (policy.denoise_steps if policy.noise == "flow_noise" else 1)
        norms = (2 * expert.depth + 1) * isinstance(policy, Pi05Config)
        parts = [
            _Part(siglip, seen, vision),
            _Part(stack, seen + _PROMPT, ("backbone",), [(siglip.width, stack.width)], vocabulary * stack.width),
            _Part(expert, suffix, (), [(expert.width, 3 * expert.width)] * (1 + norms)),
        ]
        frozen_features = {"vision": 2 * seen * siglip.width, "backbone": _cache(stack) * (seen + _PROMPT)}
    else:
        dino, siglip, stack, vocabulary, _ = sizes.openvla(settings)
        joined, suffix = dino.width + siglip.width, horizon * _DIMENSIONS
        linears = [*itertools.pairwise((joined, 4 * joined, stack.width, stack.width, vocabulary))]
        parts = [_Part(dino, seen, vision), _Part(siglip, seen, vision)]
        parts.append(_Part(stack, seen + _PROMPT + suffix, ("backbone",), linears, vocabulary * stack.width))
        frozen_features = {"vision": 2 * seen * joined, "backbone": 2 * suffix * stack.width}

    trained = [part for part in parts if policy.freeze not in part.frozen_from]
    total, loose = (sum(_block(p.size) * p.size.depth + p.outer for p in some) for some in (parts, trained))
    adapters = policy.lora_rank * sum(sum(map(sum, [*p.size.linears * p.size.depth, *p.linears])) for p in trained)
    head = (_DIMENSIONS + 2) * stack.width**2 * (isinstance(policy, OFTConfig) and policy.head == "l1")
    tokens = seen + _PROMPT + suffix
    kept = sum(_kept(part.size, config.trainer.may_recompute) * part.tokens for part in trained)
    decisions = _decisions(config, chunk)
    return Footprint(
        trainable=(adapters or loose) + head,
        frozen=total if adapters else total - loose,
        largest_block=max((2 * _block(part.size) + part.outer for part in trained), default=0),
        tokens=tokens,
        activations_per_token=kept // tokens + 4 * stack.inner,
        cache_per_decision=tokens
        * (4 * stack.inner + 8 * stack.width + 2 * _cache(stack) * (policy.name != "openvla_oft")),
        replicated=total - loose,
        batch_bytes=decisions * policy.cameras * 3 * SIDE**2,
        frozen_features=decisions * frozen_features.get(policy.freeze, 0),
    )


def _block(size: VisionSizes) -> int:
    return sum(map(math.prod, size.linears))


def _cache(size: DecoderSizes) -> int:
    return 2 * size.depth * size.kv_heads * size.head_dim


def _kept(size: VisionSizes, checkpointing: bool) -> int:
    """Count the activations that are kept for each token. The residual stream is float32, and so counts twice."""
    layer = 20 * size.width + 4 * size.inner
    return 2 * size.width * size.depth + layer if checkpointing else layer * size.depth


def _decisions(config: Config, chunk: int) -> int:
    if config.rollout.horizon:
        return config.slots * math.ceil(config.rollout.horizon / chunk)
    limit = getattr(config.env, "train_max_steps", None) or getattr(config.env, "max_steps", None) or _STEPS
    return config.rollout.groups * config.rollout.group_size * (math.ceil(limit / chunk) if config.env.rewarded else 1)
