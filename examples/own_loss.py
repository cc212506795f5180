"""A loss of your own. Copy this file, change it, and train any recipe with it:

triga train gymnasium_ppo_mlp algorithm.loss=examples/own_loss.py:cispo
"""

from torch import Tensor


def cispo(ratio: Tensor, advantage: Tensor, logprob: Tensor) -> Tensor:
    """REINFORCE with a clipped importance weight, so that no token loses its gradient.

    Each argument, and the result, has one entry for each token. Triga averages the result, as `algorithm.aggregation`
    says. It sees a micro-batch at a time, so compute each entry from that token's own arguments.
    """
    return -ratio.detach().clamp(max=2.0) * advantage * logprob
