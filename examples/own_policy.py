"""A policy of your own. Copy this file, change it, and train it:

triga train gymnasium_ppo_mlp policy=own policy.id=examples/own_policy.py:Residual policy.kwargs.depth=2

`GaussianPolicy` samples, scores and imitates, given a network's means. For any other distribution, subclass
`triga.policy.Policy`, and write `act`, `encode` and `score`.
"""

from torch import Tensor, nn

from triga_embodied.config import OwnConfig
from triga_embodied.gaussian import GaussianPolicy
from triga_envs import Spec


class Residual(GaussianPolicy):
    """A residual network on the simulator's state."""

    def __init__(self, config: OwnConfig, spec: Spec, *, critic: bool, depth: int = 1) -> None:
        """`spec` has the shapes of the observations and the action. `policy.kwargs` are the further arguments."""
        super().__init__(config, spec)
        (features,), width = spec.shapes["state"], config.width
        self.embed = nn.Linear(features, width)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        self.actor = nn.Linear(width, self.outputs)
        nn.init.zeros_(self.actor.weight)
        if critic:  # parameters under this name train at optim.value_lr, and are left out of an export
            self.value_head = nn.Sequential(nn.Linear(features, width), nn.Tanh(), nn.Linear(width, spec.chunk))

    def prepare(self, obs: dict) -> dict:
        """What the batch keeps of each observation. Run any frozen encoder here: it then runs once a frame."""
        return {"state": obs["state"].float()}

    def predict(self, inputs: dict) -> tuple[Tensor, Tensor | None]:
        """[decisions, self.outputs], and with a critic the value before each action, [decisions, chunk]."""
        x = self.embed(inputs["state"])
        for layer in self.layers:
            x = x + layer(x)
        return self.actor(x), self.value_head(inputs["state"]) if hasattr(self, "value_head") else None

    def blocks(self) -> list[nn.Module]:
        """Optional: the layers that FSDP2 gathers one at a time, and that gradient checkpointing recomputes."""
        return list(self.layers)
