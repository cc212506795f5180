"""An algorithm of your own. Copy this file, change it, and train any recipe that samples groups with it:

triga train arithmetic_grpo_smollm algorithm.id=examples/own_algorithm.py:BestOfGroup

The preset, here `grpo`, still says what is collected. The class says what is learned from it, and runs with any
placement, on any number of ranks. Networks and optimisers that it puts in `self.networks` and `self.optimizers` are
saved with the run.
"""

from torch import Tensor

from triga.algorithms import Algorithm, Batch, MicrobatchLoader, Scores


class BestOfGroup(Algorithm):
    """Rejection sampling: the policy imitates the best episodes of each of its own groups."""

    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        """Every rank gets the same batch. What this returns is logged."""
        returns, groups = batch.episodes.total_reward, batch.episodes.group
        same_group = groups[:, None] == groups
        is_beaten = (same_group & (returns[:, None] < returns)).any(1)
        beats_another = (same_group & (returns[:, None] > returns)).any(1)
        is_best = beats_another & ~is_beaten
        if is_best.any():
            loader = self.learner.loader(batch.select(is_best))
            for decisions in self.learner.minibatches(loader):
                self.imitate(loader, decisions)
        return {"kept_share": float(is_best.float().mean())}

    def imitate(self, loader: MicrobatchLoader, decisions: Tensor) -> None:
        tokens = int(loader.lengths[decisions].sum())

        def loss_fn(scores: Scores, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            """It sees one micro-batch. Dividing by the whole update's tokens makes the shares add up to their mean."""
            loss = -scores.logprob.sum() / tokens
            return loss, {"loss/policy": loss}

        self.learner.update(loader, decisions, loss_fn)
