"""What the algorithms with a replay buffer share: how many updates a step makes, and how large each is."""

from triga.batch import Batch
from triga.config import Config
from triga.config.algorithm.off_policy import REPLAY_MINIBATCH, OffPolicyConfig
from triga.training.replay import ReplayBuffer


def minibatch_size(config: Config) -> int:
    return config.optim.minibatch_decisions or REPLAY_MINIBATCH


def update_count(config: Config, buffer: ReplayBuffer, batch: Batch, new_decisions: int) -> int:
    """Return how many updates are due, now that these decisions of the batch have been added.

    Clients may outrun the trainer. Their further episodes earn no updates, or each step would be longer than the last.
    """
    assert isinstance(config.algorithm, OffPolicyConfig)
    if not new_decisions or buffer.stop < config.replay.start_decisions:
        return 0
    share = min(1, config.rollout.groups / len(batch.episodes)) if config.env.calls_policy else 1
    return max(1, round(config.algorithm.updates_per_decision * new_decisions * share))
