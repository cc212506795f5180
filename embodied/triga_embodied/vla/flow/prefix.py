"""The flow policies whose action expert attends, layer by layer, to the keys and values of a prefix."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from triga.ragged import Columns
from triga_embodied.heads import denoising
from triga_embodied.vla.flow.policy import FlowInputs, FlowPolicy
from triga_embodied.vla.nn.decoder import KVCache


class PrefixFlowPolicy(FlowPolicy[KVCache]):
    """The base of π0 and SmolVLA.

    A family gives `run_prefix` and `expert`, and `action_out_proj` turns the expert's states into the velocity.
    """

    action_out_proj: nn.Module

    @abstractmethod
    def run_prefix(self, inputs: FlowInputs) -> tuple[KVCache, Tensor | None]:
        """Return the prefix's keys and values, and its mean hidden state if the critic reads that."""

    @abstractmethod
    def expert(self, state: Tensor | None, context: KVCache, x: Tensor, time: Tensor) -> Tensor:
        """Run the action expert on the noisy actions `x`, and return their [decisions, horizon, width] states."""

    def extend_prefix(self, prefix: KVCache, inputs: FlowInputs) -> KVCache:
        """Add any tokens to the prefix that cannot be cached, because they depend on weights that train."""
        return prefix

    def run_backbone(self, inputs: FlowInputs) -> Columns:
        context, prefix_mean = self.run_prefix(inputs)
        layers = torch.stack(list(context.layers), 2)
        return {"prefix_cache": layers} | ({} if prefix_mean is None else {"prefix_mean": prefix_mean})

    def context(self, inputs: FlowInputs) -> tuple[KVCache, Tensor | None]:
        if inputs.prefix_cache is None:
            prefix, prefix_mean = self.run_prefix(inputs)
        else:
            cache, valid = inputs.prefix_cache
            prefix, prefix_mean = KVCache(valid, cache.unbind(2)), inputs.prefix_mean
        return self.extend_prefix(prefix, inputs), prefix_mean

    def field(self, state: Tensor | None, context: KVCache) -> denoising.Field:
        def velocity_and_hidden(x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self.expert(state, context, x, time)
            return self.action_out_proj(hidden), hidden

        return velocity_and_hidden
