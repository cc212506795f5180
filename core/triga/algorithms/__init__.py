"""A module for each family of algorithms, and the pure functions that they compose: advantages and losses.

The names here are what an algorithm of your own builds on. See examples/own_algorithm.py.
"""

from triga.batch import Batch
from triga.training.algorithm import Algorithm, Learner, Scoring
from triga.training.loader import MicrobatchLoader, Scores
from triga.training.optimizer import Optimizer
from triga.training.replay import ReplayBuffer

__all__ = ["Algorithm", "Batch", "Learner", "MicrobatchLoader", "Optimizer", "ReplayBuffer", "Scores", "Scoring"]
