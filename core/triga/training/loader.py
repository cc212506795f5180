"""A batch as one rank scores it: where each decision's tokens lie, what it costs, and its frozen layers' outputs."""

import torch
from torch import Tensor

from triga import seeds
from triga.algorithms.objective import Scores
from triga.batch import Batch
from triga.device import Compute, upload
from triga.policy import Policy, SharedPrefixes
from triga.ragged import Columns, offsets_of, segment_elements, segment_ids, take
from triga.training import split
from triga.training.memory.frozen_cache import FrozenCache
from triga.training.ranks import Replica


class MicrobatchLoader:
    """With a `cache`, the policy's frozen layers run only once for each decision."""

    def __init__(
        self, batch: Batch, policy: Policy, compute: Compute, replica: Replica, cache: FrozenCache | None = None
    ) -> None:
        self._inputs, self._policy, self._compute, self._replica = batch.inputs, policy, compute, replica
        self._home = batch.actions.reward.device
        batch = batch.to(torch.device("cpu"))
        self.offsets = batch.offsets("decision")
        self._groups = batch.episodes.group.repeat_interleave(batch.episodes.num_decisions)
        self.lengths = self.offsets.diff()
        self._costs = torch.as_tensor(policy.cost(batch.inputs)).cpu().expand(len(self.lengths))
        self._prefixes = policy.shared_prefixes(batch.inputs)
        continues = policy.continues(batch.inputs)
        self._sequences = None if continues is None or not continues.any() else (~continues).cumsum(0)
        """The number of each decision's sequence, if any holds several decisions."""
        self._bucketed = policy.compiler.enabled
        self._cache = cache if policy.frozen_modules() else None

    def minibatches(self, limit: int | None, key: Tensor) -> list[Tensor]:
        """Shuffle the decisions into mini-batches of at most `limit`. The turns of a sequence are shuffled as one."""
        together = None if self._sequences is None else self._sequences.unique_consecutive(return_counts=True)[1]
        return split.minibatches(len(self.lengths), limit, key, together)

    def microbatches(self, decisions: Tensor, budget: int) -> list[Tensor]:
        """Return this rank's micro-batches, as indices into `decisions`. None of them divides a sequence."""
        if self._sequences is None:
            return self._plan(decisions, self._costs[decisions], budget)
        offsets = offsets_of(self._sequences[decisions].unique_consecutive(return_counts=True)[1])
        first_turns, last_turns = decisions[offsets[:-1]], decisions[offsets[1:] - 1]
        return [segment_elements(offsets, run) for run in self._plan(first_turns, self._costs[last_turns], budget)]

    def _plan(self, decisions: Tensor, costs: Tensor, budget: int) -> list[Tensor]:
        """Divide decisions that have these costs. While frozen features are cached, each stays with one rank."""
        index, count = self._replica.index, self._replica.count
        if self._prefixes:
            prefixes = SharedPrefixes(*(column[decisions] for column in self._prefixes))
            return split.packed_microbatches(costs, prefixes, budget, count)[index]
        rank_of = decisions % count if self._cache else None
        groups = self._groups[decisions] if self._policy.shares_groups else None
        return split.microbatches(costs, budget, count, rank_of, groups, bucketed=self._bucketed)[index]

    def executed_scores(self, decisions: Tensor, scored: Columns) -> Scores:
        """Flatten what `Policy.score` gave for these decisions, without the tokens of actions that never ran.

        Two chunks of 4 tokens were scored, and an episode's end cut the first to 2. Tokens 0, 1, 4, 5, 6 and 7 remain.
        """
        columns = {name: scored[name].values for name in ("logprob", "value", "entropy") if name in scored}
        lengths = self.lengths[decisions]
        if len(columns["logprob"]) == lengths.sum():
            return Scores(**columns)
        starts = offsets_of(lengths)
        row = segment_ids(starts)
        place_in_row = torch.arange(len(row)) - starts[row]
        row, place_in_row = upload(torch.stack([row, place_in_row]), self._compute.device)
        return Scores(**columns)[scored["logprob"].offsets[row] + place_in_row]

    def inputs(self, decisions: Tensor, key: Tensor) -> Columns:
        """Return what `Policy.score` needs for these decisions. `key` seeds any noise that its loss draws."""
        device = torch.device("cpu") if self._policy.scores_from_host else self._compute.device
        inputs = self._rows(decisions, device)
        if "key" in inputs:
            inputs["key"] = upload(seeds.key(key, decisions), device)
        if self._cache is None:
            return inputs
        numbers = decisions.tolist()
        new = [number for number in numbers if number not in self._cache]
        computed = {}
        if new:
            uncached = inputs if new == numbers else self._rows(torch.tensor(new), device)
            with torch.no_grad(), self._compute.autocast():
                computed = self._policy.frozen_features(uncached)
        return inputs | self._cache.gather(numbers, new, computed)

    def _rows(self, decisions: Tensor, device: torch.device) -> Columns:
        return self._policy.to_device(take(self._inputs, upload(decisions, self._home)), device)
