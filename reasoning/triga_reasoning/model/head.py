"""The output layer, compiled with what follows it, so that float32 logits exist only inside a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from triga.compilation.compiler import Function
from triga.device import full_precision
from triga.ragged import Columns, concat
from triga.truncation import Truncation
from triga_reasoning.config.text import LOGITS
from triga_reasoning.model.protocol import LanguageModel
from triga_reasoning.model.sampling import truncate

_MOST_16_BIT_LOGITS = 2**30
"""The most 16-bit logits in one chunk. Each chunk adds a gradient as large as the output layer, so few are best."""
_DRAW_BLOCK = 128


def score(
    policy: LanguageModel, states: Tensor, ids: Tensor, temperature: float, *, entropy: bool, dtype: torch.dtype
) -> Columns:
    """Return the columns of `Policy.score` for these tokens, from the states that predict them, before the last norm.

    16-bit logits are kept for the backward pass. Float32 ones are computed again, if there is more than one chunk.
    """
    layers = _layers(policy)
    logits = len(ids) * len(policy.model.lm_head.weight)
    chunks = min(len(ids), math.ceil(logits / (LOGITS if dtype == torch.float32 else _MOST_16_BIT_LOGITS)))
    recomputed = dtype == torch.float32 and chunks > 1
    divisor = torch.full((), temperature, device=ids.device)

    def score_chunks(function: Function) -> Columns:
        # A chunk is copied, because a view at a new offset would be compiled again.
        parts = zip(states.tensor_split(chunks), ids.tensor_split(chunks), strict=True)
        calls = ((*layers, part.clone(), part_ids.clone(), divisor, entropy) for part, part_ids in parts)
        if recomputed:
            return concat([checkpoint(function, *call, use_reentrant=False) for call in calls])
        return concat([function(*call) for call in calls])

    return policy.compiler.run(_score_tokens, score_chunks)


def draw(
    policy: LanguageModel, states: Tensor, uniforms: Tensor, temperature: float, truncation: Truncation | None
) -> tuple[Tensor, Columns]:
    """Return a token for each state, and its columns of `Decisions.tokens`. Temperature 0 takes the most likely."""
    divisor = torch.full((), temperature or 1.0, device=states.device)
    draws = uniforms if temperature else None
    return policy.compiler.call(_draw_tokens, *_layers(policy), states, draws, divisor, truncation)


def _layers(policy: LanguageModel) -> tuple[nn.Module, nn.Module, nn.Module | None]:
    return policy.model.model.norm, policy.model.lm_head, policy.value_head


def _score_tokens(
    norm: nn.Module,
    lm_head: nn.Module,
    value_head: nn.Module | None,
    states: Tensor,
    ids: Tensor,
    temperature: Tensor,
    entropy: bool,
) -> Columns:
    states = norm(states)
    logits = lm_head(states).float() / temperature
    log_total = logits.logsumexp(1)
    # The gradient of a `gather` would be scattered into a float32 tensor of the logits' size.
    is_chosen = torch.arange(logits.shape[1], device=ids.device) == ids[:, None]
    columns = {"logprob": torch.where(is_chosen, logits, 0).sum(1) - log_total}
    if entropy:
        logprobs = logits - log_total[:, None]
        columns["entropy"] = -(logprobs.exp() * logprobs).sum(1)
    return columns | _value(value_head, states)


def _draw_tokens(
    norm: nn.Module,
    lm_head: nn.Module,
    value_head: nn.Module | None,
    states: Tensor,
    uniforms: Tensor | None,
    temperature: Tensor,
    truncation: Truncation | None,
) -> tuple[Tensor, Columns]:
    states = norm(states)
    logits = lm_head(states)
    logprobs_of: Callable[[Tensor], Tensor]
    if truncation or not torch.compiler.is_compiling():
        logits = truncate((logits.float() / temperature).log_softmax(1), truncation)
        logprobs_of = Tensor.float
    else:  # A kernel works them out from the 16-bit logits, each time that it needs some.
        log_total = (logits.float() / temperature).logsumexp(1, keepdim=True)
        logprobs_of = partial(_normalised, temperature, log_total)
    tokens = logits.argmax(1) if uniforms is None else invert_distribution(logits, logprobs_of, uniforms[:, 0])
    return tokens, {"logprob": logprobs_of(logits.gather(1, tokens[:, None]))[:, 0]} | _value(value_head, states)


def _normalised(temperature: Tensor, log_total: Tensor, logits: Tensor) -> Tensor:
    return logits.float() / temperature - log_total


def invert_distribution(logits: Tensor, logprobs_of: Callable[[Tensor], Tensor], uniforms: Tensor) -> Tensor:
    """Find where each row's cumulative sum reaches its uniform draw: first the block of tokens, then the token in it.

    That takes two short cumulative sums in float64, in place of one over the whole vocabulary. The chosen block's
    probabilities are worked out again from its logits, so that the others' need not be kept.
    """
    padded = pad(logits, (0, -logits.shape[1] % _DRAW_BLOCK), value=-math.inf)
    masses = logprobs_of(padded).exp().unflatten(1, (-1, _DRAW_BLOCK)).sum(2).double()
    block, share_of_block = _locate(masses, uniforms)
    in_block = block[:, None] * _DRAW_BLOCK + torch.arange(_DRAW_BLOCK, device=logits.device)
    token, _ = _locate(logprobs_of(padded.gather(1, in_block)).exp().double(), share_of_block)
    return (block * _DRAW_BLOCK + token).clamp(max=logits.shape[1] - 1)


def _locate(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which each row's cumulative mass reaches this share of its total, and how far into it."""
    cumulative = masses.cumsum(1)
    target = shares[:, None] * cumulative[:, -1:]
    index = (cumulative < target).sum(1, keepdim=True).clamp(max=masses.shape[1] - 1)
    mass = masses.gather(1, index)
    into = (target - cumulative.gather(1, index) + mass) / mass
    return index[:, 0], into[:, 0].clamp(2**-60, 1)


def _value(value_head: nn.Module | None, states: Tensor) -> Columns:
    if value_head is None:
        return {}
    with full_precision():
        return {"value": value_head(states.float())[:, 0]}
