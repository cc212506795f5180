"""A batch as one rank scores it: where each decision's tokens lie, what it costs, and its frozen layers' outputs."""

import torch
from torch import Tensor

from triga import seeds
from triga.algorithms.objective import Scores
from triga.batch import Batch
from triga.device import Compute, upload
from triga.policy import Policy, SharedPrefixes
from triga.ragged import Columns, offsets_of, segment_ids, take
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
        self._bucketed = policy.compiler.enabled
        self._cache = cache if policy.frozen_modules() else None

    def microbatches(self, decisions: Tensor, budget: int) -> list[Tensor]:
        """Return this rank's micro-batches, as indices into `decisions`.

        While frozen features are cached, a decision stays with one rank.
        """
        index, count = self._replica.index, self._replica.count
        if self._prefixes:
            prefixes = SharedPrefixes(*(column[decisions] for column in self._prefixes))
            return split.packed_microbatches(self._costs[decisions], prefixes, budget, count)[index]
        rank_of = decisions % count if self._cache else None
        groups = self._groups[decisions] if self._policy.shares_groups else None
        by_rank = split.microbatches(self._costs[decisions], budget, count, rank_of, groups, bucketed=self._bucketed)
        return by_rank[index]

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
