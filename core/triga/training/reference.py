"""The policy that a KL penalty measures against."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from triga import capabilities
from triga.policy import Policy, is_critic


class Reference:
    """The policy with its adapters off, if only those train. Otherwise a copy from before RL, less what is frozen."""

    def __init__(self, policy: Policy) -> None:
        self._adapters = [module for module in policy.modules() if hasattr(module, "lora_A")]
        self._trainable = [p for layer in self._adapters for p in layer.parameters() if p.requires_grad]
        acting = (p for name, p in policy.named_parameters() if p.requires_grad and not is_critic(name))
        if not set(acting) <= set(self._trainable):
            self._adapters, self._trainable = [], []
        shared = {id(module): module for module in capabilities.frozen_modules(policy)}
        self.module = policy if self._adapters else copy.deepcopy(policy, shared)

    def tensors(self) -> dict[str, Tensor]:
        """Return what the reference holds apart from the policy."""
        return {} if self._adapters else self.module.tensors()

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        self._switch(on=False)
        try:
            yield self.module
        finally:
            self._switch(on=True)

    def _switch(self, on: bool) -> None:
        for layer in self._adapters:
            layer.enable_adapters(on)  # type: ignore[operator]
        for parameter in self._trainable:  # peft freezes what it switches off, and FSDP would remember that
            parameter.requires_grad_()
