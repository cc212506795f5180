"""The start-up trial: running made-up micro-batches, to measure what fits and to fail before anything is collected."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from torch import nn

from triga.config import TrainerConfig
from triga.device import Compute
from triga.training import ranks, sharding
from triga.training.memory.fit import MemoryFit, choose, on_a_cpu
from triga_envs.errors import OutOfMemory, is_out_of_memory

_USABLE_MEMORY = 0.85
"""The share of a GPU's free memory that the trial fills. The rest is for fragmentation and weight sync."""


@dataclass(frozen=True)
class MemoryTrial:
    """The trial that measures what fits into the trainer's memory.

    Every rank runs the same passes, and gets the same choice.
    """

    config: TrainerConfig
    compute: Compute
    layers: Sequence[nn.Module]
    cost: int
    """The tokens in the longest decision."""
    most_decisions: int
    dry_run: Callable[[int, int], None]
    """It runs a micro-batch of this many decisions, with this many layers recomputed."""
    hold_optimizer_state: Callable[[], None]
    """It allocates for a moment what `dry_run` adds for the optimiser."""
    adds_filler_rows: bool

    def run(self, reserved_bytes: float) -> MemoryFit:
        if self.compute.free_bytes() is not None:
            return self._on_a_gpu(reserved_bytes)
        decisions = self._decisions_in(self.config.planned_tokens)
        fit = on_a_cpu(self.config, self.layers, decisions * self.cost)
        self.dry_run(decisions, fit.recomputed_layers)
        return fit

    def _on_a_gpu(self, reserved_bytes: float) -> MemoryFit:
        config, compute = self.config, self.compute
        layers = int(ranks.all_reduce_max(len(self.layers)))  # The stages of a pipeline may have different numbers.
        self.dry_run(1, layers if config.may_recompute else 0)  # Libraries take their own memory at the first call.
        room = max(1.0, _USABLE_MEMORY * (compute.free_bytes() or 0) - reserved_bytes)

        @cache
        def share_of_room(decisions: int, recomputed: int) -> float:
            return ranks.all_reduce_max(compute.peak_growth(partial(self.dry_run, decisions, recomputed)) / room)

        # Gradients and Adam's moments take the same memory for any micro-batch, so they are set apart.
        fixed = ranks.all_reduce_max(compute.peak_growth(self.hold_optimizer_state) / room)

        passed = [1]

        def share_of_the_rest(decisions: int, recomputed: int) -> float:
            try:
                share = share_of_room(decisions, recomputed)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if sharding.is_needed(config):  # A sharded model cannot go on from the middle of a pass.
                    message = f"the trainer's memory trial went too far, at {decisions * self.cost} tokens."
                    raise OutOfMemory(message, fitting_tokens=self.cost * max(passed)) from None
                return math.inf
            passed.append(decisions)
            return (share - fixed) / (1 - fixed) if fixed < 1 else math.inf

        fit = choose(config, share_of_the_rest, self.cost, self.most_decisions, layers, bucketed=self.adds_filler_rows)
        used = share_of_room(self._decisions_in(fit.microbatch_tokens), fit.recomputed_layers)
        compute.release()
        measured = None in (config.microbatch_tokens, config.gradient_checkpointing) and layers > 0
        spare_bytes, microbatch_bytes = max(0.0, 1 - used) * room, max(0.0, used - fixed) * room
        return fit._replace(measured=measured, spare_bytes=spare_bytes, microbatch_bytes=microbatch_bytes)

    def _decisions_in(self, tokens: int) -> int:
        return min(self.most_decisions, max(1, tokens // self.cost))
