"""Choosing the micro-batch's size, and how many layers to recompute, from the memory that trial passes take."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
from torch import nn

from triga.compilation.padding import TRAINING_SIZES, bucket_size, bucket_step
from triga.config import DEFAULT_MICROBATCH_TOKENS, TrainerConfig

Measure = Callable[[int, int], float]
"""From a micro-batch's decisions and the number of recomputed layers, to the share of the free memory that it takes."""

_WORTHWHILE_GROWTH = 1.05
_GRAPH_OVERHEAD_BYTES = 5e8


class MemoryFit(NamedTuple):
    """The size of a micro-batch and the recomputation that fit into a trainer's memory."""

    microbatch_tokens: int
    recomputed_layers: int
    measured: bool = False
    """Whether trial passes on a GPU chose any of it."""
    spare_bytes: float = 0
    """The device memory that is left, for CUDA graphs and for the frozen layers' outputs."""
    microbatch_bytes: float = 0
    """The device memory that the largest micro-batch takes, apart from gradients."""

    @property
    def graph_bytes(self) -> float:
        """The spare memory that a trainer's CUDA graphs may keep. They hold a micro-batch's activations for good.

        There is none if a micro-batch fills the GPU, and then its kernels take far longer than their launches.
        """
        wanted = 2 * self.microbatch_bytes + _GRAPH_OVERHEAD_BYTES
        return min(self.spare_bytes, wanted) if self.spare_bytes > self.microbatch_bytes else 0


def choose(
    config: TrainerConfig, measure: Measure, cost: int, most_decisions: int, layers: int, *, bucketed: bool = False
) -> MemoryFit:
    """Fill in what `config` leaves unset. `cost` is the tokens in one decision.

    Recomputing costs a third more arithmetic, and a micro-batch beyond a few thousand tokens gains little. So memory
    goes first to a micro-batch of the default size, then to keeping activations, and only then to a larger one.

    If `bucketed`, only sizes that need no filler rows are tried, since others take the memory of the next such size.
    """
    recomputed = 0 if config.gradient_checkpointing is False else layers
    wanted = min(most_decisions, max(1, (config.microbatch_tokens or DEFAULT_MICROBATCH_TOKENS) // cost))
    wanted = decisions = _bucket_below(wanted) if bucketed else wanted
    if config.microbatch_tokens is None:
        decisions = _largest_fitting(lambda count: measure(count, recomputed), 1, wanted, bucketed)
    if config.gradient_checkpointing is None and (floor := measure(decisions, layers)) < 1:

        def share_with_kept(kept: int) -> float:
            return (measure(decisions, layers - kept) - floor) / (1 - floor)

        recomputed = layers - _largest_fitting(share_with_kept, 0, layers)
    if config.microbatch_tokens is not None:
        return MemoryFit(config.microbatch_tokens, recomputed)
    if decisions == wanted:
        decisions = _largest_fitting(lambda count: measure(count, recomputed), decisions, most_decisions, bucketed)
    return MemoryFit(decisions * cost, recomputed)


def _bucket_below(count: int) -> int:
    return count - count % bucket_step(count, TRAINING_SIZES)


def _largest_fitting(share: Callable[[int], float], least: int, most: int, bucketed: bool = False) -> int:
    """Return the largest count whose `share` of the memory is at most 1, or else `least`.

    It climbs from below, and tries only counts that would fit if the memory grew in proportion. A rank that ran out
    of memory would leave the others waiting in a collective.
    """
    count = least
    if count >= most:
        return count
    used = share(count) if count else 0.0
    while count < most and used < 1:
        predicted = math.floor(count / used) if used > 0 else most
        larger = min(most, max(1, 2 * count), predicted)
        if bucketed and (larger < most or bucket_size(larger, TRAINING_SIZES) > predicted):
            larger = _bucket_below(larger)
        if larger < most and larger <= count * _WORTHWHILE_GROWTH:
            break
        if (used := share(larger)) > 1:
            break
        count = larger
    return count


def on_a_cpu(config: TrainerConfig, blocks: Sequence[nn.Module], tokens: int) -> MemoryFit:
    """Choose how many layers a CPU recomputes, without a trial.

    A CPU gains nothing from a larger micro-batch, and a trial that is too large gets the process killed.

    So the activations of these `tokens` are estimated, as each matrix's inputs and outputs in float32.
    """
    recomputes = config.gradient_checkpointing
    if recomputes is None:
        matrices = [weight for block in blocks for weight in block.parameters() if weight.dim() > 1]
        activation_bytes = 4 * tokens * sum(sum(weight.shape[-2:]) for weight in matrices)
        recomputes = activation_bytes > psutil.virtual_memory().total / 8
    return MemoryFit(config.microbatch_tokens or DEFAULT_MICROBATCH_TOKENS, len(blocks) if recomputes else 0)
