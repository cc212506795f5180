"""AdamW with a learning rate for the policy and one for its critic, and their schedule."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from triga.config import OptimConfig
from triga.policy import is_critic
from triga.training import ranks, sharding


def lr_scale(config: OptimConfig, step: int, run_steps: int) -> float:
    """Return the factor on the learning rates at a step, counted from 1: a linear rise, then the decay."""
    warmup_steps = config.warmup_steps or int(config.warmup_fraction * run_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    if config.decay == "constant":
        return 1.0
    progress = min(1.0, (step - 1 - warmup_steps) / max(1, (config.decay_steps or run_steps) - warmup_steps))
    left = 1 - progress if config.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.final_lr_fraction + (1 - config.final_lr_fraction) * left


class Optimizer:
    """AdamW, with gradient clipping and a learning rate of its own for the critic.

    Every rank holds `replicated` parameters whole, and a step first adds up the ranks' gradients for them.
    """

    def __init__(self, config: OptimConfig, tensors: Mapping[str, Tensor], *, replicated: bool = True) -> None:
        self._config, self._is_replicated = config, replicated
        self.parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        self._critic = [p for name, p in self.parameters.items() if is_critic(name)]
        self._actor = [p for name, p in self.parameters.items() if not is_critic(name)]
        self._adam = torch.optim.AdamW(
            [{"params": self._actor}, {"params": self._critic}],
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, scale: float, *, critic_only: bool = False, loss_scale: float | None = None) -> Tensor:
        """Clip the gradients, apply them and clear them. Returns their norm before the clip.

        With a `loss_scale`, they are first divided by it. If their norm is not finite, they are not applied.
        """
        config = self._config
        if critic_only:
            for parameter in self._actor:
                parameter.grad = None
        if self._is_replicated and ranks.count() > 1:
            self._sum_gradients_over_ranks()
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if loss_scale is not None and gradients:
            torch._foreach_mul_([sharding.local(gradient) for gradient in gradients], 1 / loss_scale)
        norm = nn.utils.get_total_norm(gradients)
        if math.isfinite(config.max_grad_norm):
            nn.utils.clip_grads_with_norm_(self.parameters.values(), config.max_grad_norm, norm)
        norm = sharding.full_tensor(norm, norm.device)
        value_lr = config.lr if config.value_lr is None else config.value_lr
        for group, lr in zip(self._adam.param_groups, (config.lr, value_lr), strict=True):
            group["lr"] = lr * scale
        # The fused step reads this on the device, as it does under torch's GradScaler, so the host need not wait.
        self._adam.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self._adam.step()
        self._adam.zero_grad()
        return norm

    def _sum_gradients_over_ranks(self) -> None:
        """A rank that had no work gives zeros, for each parameter that has a gradient on any other."""
        parameters = list(self.parameters.values())
        counts = ranks.all_reduce_sum(torch.tensor([int(parameter.grad is not None) for parameter in parameters]))
        gradients = []
        for parameter in itertools.compress(parameters, counts.tolist()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        ranks.all_reduce_each(gradients)

    def state(self) -> dict[str, Tensor]:
        """Return Adam's moments and step counts, under names of the form `parameter name/field`."""
        return {
            f"{name}/{field}": tensor
            for name, parameter in self.parameters.items()
            for field, tensor in self._adam.state.get(parameter, {}).items()
        }

    def allocate(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Make a `state` of zeros for a checkpoint to fill, with those of its keys that belong to this optimiser."""
        for name, _, field in (key.rpartition("/") for key in keys):
            if (parameter := self.parameters.get(name)) is not None:
                zeros = torch.zeros((), device=parameter.device) if field == "step" else torch.zeros_like(parameter)
                self._adam.state[parameter][field] = zeros
        return self.state()

    @contextmanager
    def at_full_size(self) -> Iterator[None]:
        """Hold the memory that training will need for each parameter: a gradient and two moments."""
        parameters = list(self.parameters.values())
        missing = [parameter for parameter in parameters if parameter not in self._adam.state]
        _moments = [torch.empty_like(sharding.local(parameter)) for parameter in missing * 2]
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        try:
            yield
        finally:
            self._adam.zero_grad()
