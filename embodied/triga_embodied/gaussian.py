"""The class that a policy of your own usually extends."""

from torch import Tensor

from triga_embodied.config import GaussianConfig
from triga_embodied.small.policy import SmallPolicy
from triga_envs import Spec


class GaussianPolicy(SmallPolicy):
    """A policy that samples each real dimension of an action from a Gaussian, and each discrete one from logits.

    Subclasses implement `prepare` and `predict`. The outputs are a mean for each dimension of the chunk, and then
    logits for any that are discrete.
    """

    log_std: Tensor

    def __init__(self, config: GaussianConfig, spec: Spec) -> None:
        super().__init__(config, spec)
