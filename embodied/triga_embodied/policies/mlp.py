"""A perceptron on the simulator's state."""

from torch import Tensor, nn

from triga import UserError
from triga.capabilities import KeepsStatistics
from triga.ragged import Columns
from triga_embodied.config import MLPConfig
from triga_embodied.layers import Standardize, perceptron
from triga_embodied.small.policy import SmallPolicy
from triga_embodied.validation import warn_of_unread_cameras
from triga_envs import Spec


class MLP(SmallPolicy, KeepsStatistics):
    """The policy that reads the simulator's state with a perceptron."""

    def __init__(self, config: MLPConfig, spec: Spec, *, critic: bool) -> None:
        if "state" not in spec.shapes:
            hint = " Use policy=smallvla." if "image" in spec.shapes else ""
            gives = f"{spec.tasks[0]} gives only {list(spec.shapes)}"
            raise UserError(f"policy={config.name} needs a `state`, and {gives}.{hint}")
        (features,) = spec.shapes["state"]
        super().__init__(config, spec, features)
        self.reads = ["state"]
        warn_of_unread_cameras(config.name, spec, self.reads)
        self.standardize = Standardize(features)
        activation = nn.ReLU if config.activation == "relu" else nn.Tanh
        self.actor = self._actor(lambda: perceptron(features, config.width, self.outputs, activation, gain=0.01))
        self.value_head = perceptron(features, config.width, spec.chunk, activation, gain=0) if critic else None

    def prepare(self, obs: Columns) -> Columns:
        return {"state": obs["state"].float()}

    def predict(self, inputs: Columns) -> tuple[Tensor, Tensor | None]:
        state = self.standardize(inputs["state"])
        return self.actor(state), None if self.value_head is None else self.value_head(state)

    def adapt(self, inputs: Columns) -> None:
        self._head.adapt(inputs)
        self.standardize.update(inputs["state"])
