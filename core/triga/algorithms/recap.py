"""RECAP: imitate all logged decisions, good and bad, with a mark that says which. The policy then acts as the good did.

It follows Physical Intelligence, in their report on π*0.6 (2025).
"""

import zlib
from typing import cast

import torch
from torch import Tensor

from triga import builders, seeds
from triga.algorithms import marks, update_schedule
from triga.algorithms.advantages import discounted_sums
from triga.batch import INTERVENED, Batch
from triga.capabilities import IS_BAD, AugmentsDemonstrations, LearnsFromMarks
from triga.config import Config
from triga.config.algorithm import RecapConfig
from triga.ragged import Columns, Ragged, move, offsets_of, segment_ids, take
from triga.results import progress
from triga.training import ranks
from triga.training.algorithm import Algorithm, Learner, likelihood_loss
from triga.training.replay import ReplayBuffer
from triga_envs import UserError

_OUTCOMES = tuple(f"recap/{name}" for name in marks.Outcomes._fields)
"""The buffer's columns beside the observations and the chunk."""


class Recap(Algorithm):
    """The algorithm that fine-tunes a policy on whole episodes, with each decision marked by its advantage.

    Its buffer holds observations as the environment gave them. The marks follow from the buffer, and are not saved.
    """

    buffer: ReplayBuffer

    def __init__(self, config: Config, learner: Learner) -> None:
        super().__init__(config, learner)
        assert isinstance(config.algorithm, RecapConfig) and isinstance(learner.policy, LearnsFromMarks)
        self.settings, self._marked = config.algorithm, learner.policy
        self._observations = tuple(learner.policy.reads or self._marked.env_spec.shapes)
        self.buffer = ReplayBuffer(config.replay.limit_gb)
        self._marks: marks.Marks | None = None

    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        if not self.buffer.stop:
            self._read_logged_episodes()
        if self.config.env.rewarded:
            self._keep(batch)
        if self.buffer.stop < self.config.replay.start_decisions or not (marked := self._current_marks()):
            return self.buffer.metrics()
        generator = seeds.generator(self.config.run.seed, seeds.SeedStream.REPLAY, step)
        for _ in range(self.settings.updates):
            numbers = self.buffer.draw(update_schedule.minibatch_size(self.config), generator)
            self._imitate(numbers, ~marked.is_good[numbers - self.buffer.start], generator)
        return self.buffer.metrics() | {"explained_variance": marked.explained_variance}

    def _imitate(self, numbers: Tensor, is_bad: Tensor, generator: torch.Generator) -> None:
        policy, device = self.learner.policy, self.learner.compute.device
        obs = policy.to_device(self.buffer.rows(numbers, (*self._observations, "chunk")) | {IS_BAD: is_bad}, device)
        chunks = obs.pop("chunk")
        if isinstance(policy, AugmentsDemonstrations):
            obs = policy.augment_demonstrations(obs, torch.randint(2**62, (len(numbers),), generator=generator))
        with torch.no_grad():
            encoded = policy.encode(obs, chunks).to(torch.device("cpu"))
        loader = self.learner.loader(Batch.of_decisions(encoded.inputs, encoded.lengths))
        every = torch.arange(len(numbers))
        self.learner.update(loader, every, likelihood_loss(loader, every))

    def _current_marks(self) -> marks.Marks | None:
        """Return None until there are two episodes, one to judge the other by, and something to prefer."""
        if self._marks is None:
            numbers = torch.arange(self.buffer.start, self.buffer.stop)
            outcomes = marks.Outcomes(*(self.buffer.rows(numbers, (name,))[name] for name in _OUTCOMES))
            if outcomes.is_last.sum() < 2 or not (outcomes.returns.any() or outcomes.intervened.any()):
                return None
            values = marks.held_out_values(
                lambda rows: self.buffer.rows(numbers[rows], self._observations),
                outcomes,
                self._marked.build_value_encoder,
                gamma=self.settings.gamma,
                updates=self.settings.value_updates,
                seed=int(seeds.key(self.config.run.seed, seeds.SeedStream.REPLAY, 0, self.buffer.stop)),
                device=self.learner.compute.device,
            )
            agreed = ranks.all_reduce_sum(values) / ranks.count()  # Each rank's GPU rounds in its own way.
            self._marks = marks.mark(outcomes, agreed, self.settings)
        return self._marks

    def _read_logged_episodes(self) -> None:
        config = self.config
        if logged := config.replay.demonstrations if config.env.rewarded else config.env.id:  # type: ignore[attr-defined]
            is_rewarded = []
            for episode in builders.env(config).recorded_episodes(str(logged), self._marked.env_spec):
                self._keep(episode)
                is_rewarded.append(bool(episode.actions.reward.any()))
                if self.buffer.start:
                    raise UserError(f"{logged} needs more than replay.limit_gb={config.replay.limit_gb:g}.")
            if not (any(is_rewarded) or config.env.rewarded):
                raise UserError(
                    f"no episode of {logged} has a reward, so none is better than another. A data set's next.success "
                    "counts only if it has no next.reward."
                )
            progress.announce(f"{sum(is_rewarded)} of the {len(is_rewarded)} episodes of {logged} have a reward.")

    def _keep(self, batch: Batch) -> None:
        inputs, batch = cast(Columns, batch.fetched().inputs), batch.to(torch.device("cpu"))
        has_run, offsets = batch.decisions.num_actions > 0, batch.offsets("episode", "action")
        inputs, executed = take(move(inputs, "cpu"), has_run), batch.decisions.num_actions[has_run]
        first_actions = offsets_of(executed)[:-1]
        steps_left = offsets[1:][segment_ids(offsets)[first_actions]] - first_actions
        outcomes = marks.Outcomes(
            returns=discounted_sums(batch.actions.reward, self.settings.gamma, offsets)[first_actions],
            steps_left=steps_left,
            is_last=steps_left == executed,
            task=_task_ids(inputs, len(steps_left)),
            intervened=inputs.get(INTERVENED, torch.zeros(len(steps_left), dtype=torch.bool)),
        )
        rows = {name: inputs[name] for name in (*self._observations, "chunk")}
        self.buffer.append(rows | dict(zip(_OUTCOMES, outcomes, strict=True)))
        self._marks = None


def _task_ids(inputs: Columns, count: int) -> Tensor:
    """Tell tasks apart by their instructions, since a data set numbers them otherwise than a simulator does."""
    if isinstance(texts := inputs.get("instruction"), Ragged):
        return torch.tensor([zlib.crc32(bytes(text)) for text in texts.tuples()])
    return torch.zeros(count, dtype=torch.int64)
