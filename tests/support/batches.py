"""Random batches, drawn as nested lists so that plain loops can check them."""

import torch
from hypothesis import strategies as st

from triga.batch import ActionTable, Batch, DecisionTable, EpisodeTable, TokenTable
from triga.ragged import Ragged


def some(items, most):
    return st.lists(items, min_size=1, max_size=most)


shapes = some(some(some(st.integers(1, 3), 3), 3), 6)
"""Episodes of decisions of actions, each action a count of tokens."""


def make_batch(shape, seed=0):
    """Episodes pair up into groups, and the first group is flat. Each token has three features, in `inputs`."""
    generator = torch.Generator().manual_seed(seed)
    decisions = [decision for episode in shape for decision in episode]
    actions = [action for decision in decisions for action in decision]
    rewards = torch.randn(len(actions), generator=generator)
    rewards[: sum(len(decision) for episode in shape[:2] for decision in episode)] = 0
    features = torch.randn(sum(actions), 3, generator=generator)
    unused = dict.fromkeys(
        ("task", "seed", "end", "flaw", "length", "total_reward", "success"), torch.zeros(len(shape))
    )
    return Batch(
        episodes=EpisodeTable(
            num_decisions=torch.tensor([len(episode) for episode in shape]),
            number=torch.arange(len(shape)),
            group=torch.arange(len(shape)) // 2 + 7,
            bootstrap=torch.randn(len(shape), generator=generator),
            **unused,
        ),
        decisions=DecisionTable(torch.tensor([len(decision) for decision in decisions]), torch.zeros(len(decisions))),
        actions=ActionTable(torch.tensor(actions), rewards),
        tokens=TokenTable(*(0.2 * torch.randn(sum(actions), generator=generator) for _ in ("logprob", "value"))),
        inputs={"features": Ragged.of(features, torch.tensor([sum(decision) for decision in decisions]))},
    )


def token_indices(shape):
    """The shape, with each action's count replaced by its tokens' indices."""
    counter = iter(range(10**6))
    return [[[[next(counter) for _ in range(n)] for n in decision] for decision in episode] for episode in shape]


def units(episode, level):
    """An episode of `token_indices`, as a list of tokens for each unit at a level."""
    actions = [action for decision in episode for action in decision]
    return {
        "token": [[token] for action in actions for token in action],
        "action": actions,
        "decision": [[token for action in decision for token in action] for decision in episode],
        "episode": [[token for action in actions for token in action]],
    }[level]
