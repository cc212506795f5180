"""DAPO's dynamic sampling: groups whose returns are all equal are left out, and others take their places."""

import logging
import math

from torch import Tensor

from triga.algorithms.advantages import in_flat_group
from triga.bad_values import Flaw
from triga.batch import EpisodeTable
from triga.config import Config

log = logging.getLogger(__name__)


def useful_groups(episodes: EpisodeTable) -> Tensor:
    """Return the groups whose sound episodes differ in their returns, in order."""
    sound = episodes[episodes.flaw == Flaw.NONE]
    return sound.group[~in_flat_group(sound.total_reward, sound.group)].unique()


def next_round_size(config: Config, episodes: EpisodeTable) -> int:
    """Return how many more groups should fill a step, at the rate that these episodes show. It is 0 if it is full."""
    wanted, useful = config.rollout.groups, len(useful_groups(episodes))
    drawn = len(episodes.group.unique())
    return min(wanted, math.ceil(max(0, wanted - useful) * drawn / max(1, useful)))


def kept_groups(config: Config, episodes: EpisodeTable) -> Tensor:
    """Return the groups to train on. If all are flat, one is kept, so that the step has something to report."""
    wanted, useful = config.rollout.groups, useful_groups(episodes)
    if len(useful) < wanted:
        log.warning(
            f"resampling gave up after algorithm.resample_rounds={config.collecting.resample_rounds}: the returns "
            f"differed in {len(useful)} of {len(episodes.group.unique())} groups, and {wanted} were wanted. The step "
            "goes on with those."
        )
    return useful[:wanted] if len(useful) else episodes.group[episodes.flaw == Flaw.NONE][:1]
