"""DAgger: the policy acts, an expert labels what it saw, and the policy imitates all the labels so far."""

import torch

from triga import seeds
from triga.algorithms import update_schedule
from triga.batch import Batch
from triga.config import Config
from triga.ragged import take
from triga.training.algorithm import Algorithm, Learner, likelihood_loss
from triga.training.replay import ReplayBuffer

_TOKENS = "dagger/tokens"


class DAgger(Algorithm):
    """The algorithm that imitates an expert's labels for the states that the policy itself has reached."""

    buffer: ReplayBuffer

    def __init__(self, config: Config, learner: Learner) -> None:
        super().__init__(config, learner)
        self.buffer = ReplayBuffer(config.replay.limit_gb)

    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        labelled = self._keep(batch)
        generator = seeds.generator(self.config.run.seed, seeds.SeedStream.REPLAY, step)
        decisions = torch.arange(update_schedule.minibatch_size(self.config))
        for _ in range(update_schedule.update_count(self.config, self.buffer, batch, labelled)):
            inputs = self.buffer.rows(self.buffer.draw(len(decisions), generator))
            tokens = inputs.pop(_TOKENS)
            loader = self.learner.loader(Batch.of_decisions(inputs, tokens))
            self.learner.update(loader, decisions, likelihood_loss(loader, decisions))
        return self.buffer.metrics()

    def after_warm_up(self, demonstrations: Batch) -> None:
        self._keep(demonstrations)

    def _keep(self, batch: Batch) -> int:
        """Add the decisions that have a label, and return how many they are."""
        rows = {**batch.fetched().inputs, _TOKENS: batch.offsets("decision").diff()}
        if (excluded := batch.decisions.excluded) is not None:
            rows = take(rows, ~excluded)
        if count := len(rows[_TOKENS]):
            self.buffer.append(rows)
        return count
