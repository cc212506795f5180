"""The one batch type: episodes, which hold decisions, which hold actions, which hold tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from triga.ragged import Columns, concat, offsets_of, segment_elements, take, with_same_columns
from triga.stored_inputs import StoredInputs
from triga.table import Table

INTERVENED = "intervened"
"""Among inputs that hold the `chunk` that really ran, the name of whether a person chose it."""
LEVELS = ("episode", "decision", "action", "token")


@dataclass(frozen=True)
class EpisodeTable(Table):
    """A batch's table of episodes.

    Every column is [episodes]. A row is only a part of an episode if `rollout.horizon` has cut it.
    """

    num_decisions: Tensor
    number: Tensor
    """The episode's place in the run's schedule, which identifies it."""
    group: Tensor
    task: Tensor
    """The episode's task, as an index into `Spec.tasks`."""
    seed: Tensor
    end: Tensor
    """How the episode ended, or that it is still open, as a `triga_envs.End`."""
    bootstrap: Tensor
    """The critic's value after its last action, or 0 if it terminated there."""
    flaw: Tensor
    """The kind of bad value that the episode met, if any, as a `triga.bad_values.Flaw`."""
    length: Tensor
    """Its environment steps, or for text its tokens. This and the rest count from its start, in whichever batch."""
    total_reward: Tensor
    success: Tensor
    measures: dict[str, Tensor] = field(default_factory=dict)
    """Whatever else the environment reports for the metrics, such as `cut_off`. It is NaN where an episode lacks it."""

    @classmethod
    def blank(cls, num_decisions: Tensor, number: Tensor) -> Self:
        """Return rows for episodes that no collector ran. Each is a group of its own, and all else is 0."""
        zeros = torch.zeros_like(number)
        integers = dict.fromkeys(("task", "seed", "end", "flaw", "length"), zeros)
        others = {"bootstrap": zeros.float(), "total_reward": zeros.double(), "success": zeros.bool()}
        return cls(num_decisions, number, group=number, measures={}, **integers, **others)

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        filled = with_same_columns([{"number": table.number, **table.measures} for table in tables])
        measures = ({name: column for name, column in each.items() if name != "number"} for each in filled)
        return super().concat([replace(table, measures=own) for table, own in zip(tables, measures, strict=True)])


@dataclass(frozen=True)
class DecisionTable(Table):
    """A row for each call of the policy. Every column is [decisions]."""

    num_actions: Tensor
    """How many actions of the decision's chunk the environment ran. It is 0 for a final observation."""
    version: Tensor
    """The oldest version of the weights that decided."""
    excluded: Tensor | None = None
    """Whether the policy is not to be trained on it, as when a person took over. It is None where nobody can."""


@dataclass(frozen=True)
class ActionTable(Table):
    """A row for each action that the environment ran. Every column is [actions]."""

    num_tokens: Tensor
    reward: Tensor
    values: Tensor | None = None
    """[actions, dimensions]: the actions themselves, if a policy sampled them as vectors."""


@dataclass(frozen=True)
class TokenTable(Table):
    """What the sampler gave for each token. Every column is [tokens]."""

    logprob: Tensor
    """It is [tokens, 0] in a batch whose `StoredInputs` hold the log-probs."""
    value: Tensor | None = None
    """The critic's value just before the token. It is None without a critic."""
    version: Tensor | None = None
    """The version of the weights that sampled it. It is None where that is always its decision's."""
    teacher_logprob: Tensor | None = None
    """The teacher's log-prob of the token. It is None unless a teacher scores."""


@dataclass(frozen=True)
class Batch:
    """The data of one training step, as a table each of episodes, decisions, actions and tokens, with no padding."""

    episodes: EpisodeTable
    decisions: DecisionTable
    actions: ActionTable
    tokens: TokenTable | None
    """The sampler's outputs. They are None for demonstrations, which no sampler drew, and for an evaluation."""
    inputs: Columns | StoredInputs
    """A row for each decision, with whatever its policy needs to score it again. Only that policy reads it."""

    def offsets(self, outer: str, inner: str = "token") -> Tensor:
        """Return where each `outer` row begins among the `inner` rows. A sum to any level is a segment sum over these.

        For episodes of 2 and 1 decisions, and decisions of 4, 4 and 3 actions:
            offsets("episode", "decision") == [0, 2, 3]
            offsets("episode", "action") == [0, 8, 11]
        """
        sizes = (self.episodes.num_decisions, self.decisions.num_actions, self.actions.num_tokens)
        count = int(self.actions.num_tokens.sum()) if outer == "token" else len(sizes[LEVELS.index(outer)])
        offsets = torch.arange(count + 1, device=self.actions.num_tokens.device)
        for size in sizes[LEVELS.index(outer) : LEVELS.index(inner)]:
            offsets = offsets_of(size)[offsets]
        return offsets

    def select(self, episodes: Tensor) -> "Batch":
        """Select whole episodes, by index or by mask."""
        episodes = torch.arange(len(self.episodes), device=episodes.device)[episodes]
        decisions, actions, tokens = (
            segment_elements(self.offsets("episode", level), episodes) for level in LEVELS[1:]
        )
        return Batch(
            self.episodes[episodes],
            self.decisions[decisions],
            self.actions[actions],
            None if self.tokens is None else self.tokens[tokens],
            self.inputs.select(decisions) if isinstance(self.inputs, StoredInputs) else take(self.inputs, decisions),
        )

    def fetched(self) -> "Batch":
        """Return the batch with all its inputs and log-probs in this process."""
        if not isinstance(self.inputs, StoredInputs):
            return self
        inputs, logprobs = self.inputs.fetch(torch.arange(len(self.decisions)))
        tokens = None if self.tokens is None or logprobs is None else replace(self.tokens, logprob=logprobs)
        return replace(self, tokens=tokens, inputs=inputs)

    def to(self, device: torch.device) -> "Batch":
        """Move all but `inputs`, which are large, and follow a micro-batch at a time."""
        tokens = None if self.tokens is None else self.tokens.to(device)
        return Batch(self.episodes.to(device), self.decisions.to(device), self.actions.to(device), tokens, self.inputs)

    @staticmethod
    def of_decisions(inputs: Columns, tokens: Tensor) -> "Batch":
        """Make a batch to imitate, in which each of these decisions is an episode. `tokens` counts each one's."""
        numbers, ones, zeros = torch.arange(len(tokens)), torch.ones_like(tokens), torch.zeros_like(tokens)
        episodes = EpisodeTable.blank(ones, numbers)
        return Batch(episodes, DecisionTable(ones, zeros), ActionTable(tokens, zeros.float()), None, inputs)

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        sampled = [batch.tokens for batch in batches if batch.tokens is not None]
        stored = [batch.inputs for batch in batches if isinstance(batch.inputs, StoredInputs)]
        return Batch(
            EpisodeTable.concat([batch.episodes for batch in batches]),
            DecisionTable.concat([batch.decisions for batch in batches]),
            ActionTable.concat([batch.actions for batch in batches]),
            TokenTable.concat(sampled) if sampled else None,
            StoredInputs.concat(stored) if stored else concat(batch.inputs for batch in batches),
        )
