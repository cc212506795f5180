"""A batch as one rank scores it: which decisions are its own, their inputs, and their frozen layers' outputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from triga import capabilities, seeds
from triga.batch import Batch
from triga.capabilities import CachesFrozenFeatures, CountsFlops, ModelFlops, ScoresSequences, SharedPrefixes
from triga.device import Compute, upload
from triga.policy import NOISE_KEYS, Policy
from triga.ragged import Columns, offsets_of, segment_elements, segment_ids, take
from triga.stored_inputs import StoredInputs, Workload
from triga.table import Table
from triga.training import ranks, split
from triga.training.memory.frozen_cache import FrozenCache


@dataclass(frozen=True)
class Scores(Table):
    """What the policy that trains gives for some tokens. Every column is [tokens]."""

    logprob: Tensor
    value: Tensor | None = None
    """The critic's values. They are None without a critic."""
    entropy: Tensor | None = None
    """Each token's entropy. It is None unless the loss has an entropy bonus."""


class Balance(NamedTuple):
    """What is known of a step's updates beforehand, so that each rank can be given an equal share of each."""

    minibatch_decisions: int | None
    first_epoch_key: Tensor
    has_no_gradient: Tensor | None = None
    """[decisions]: true where an update is sure to skip the decision."""
    updates_per_epoch: int | None = None


class MicrobatchLoader:
    """A batch as one rank trains on it, which plans that rank's micro-batches and gives their inputs.

    Each decision belongs to one replica for the whole step, and only that replica fetches it.

    With a `cache`, the policy's frozen layers run only once for each decision that it has room for.
    """

    def __init__(
        self,
        batch: Batch,
        policy: Policy,
        compute: Compute,
        replica: ranks.Replica,
        balance: Balance | None = None,
        cache: FrozenCache | None = None,
    ) -> None:
        self._policy, self._compute = policy, compute
        self._sequence_policy = policy if isinstance(policy, ScoresSequences) else None
        self._home = batch.actions.reward.device
        batch = batch.to(torch.device("cpu"))
        self.offsets = batch.offsets("decision")
        self.lengths = self.offsets.diff()
        self._groups = batch.episodes.group.repeat_interleave(batch.episodes.num_decisions)
        work = self._workload(batch, is_divided=replica.count > 1)
        self._sequences = (~work.continues).cumsum(0) if work.continues.any() else None
        """The number of each decision's sequence, if any holds several decisions."""

        self.own = torch.arange(len(self.lengths))
        """The decisions of this rank's replica."""
        if replica.count > 1:
            self.own = self.own[split.owners(work, self._kinds_to_balance(balance), replica.count) == replica.index]
        self._held = self.own if len(self.own) else torch.arange(1)  # A rank with no work still needs a filler.
        self._row_of = torch.full_like(self.lengths, -1).index_put((self._held,), torch.arange(len(self._held)))
        self._is_own = torch.zeros_like(work.continues).index_fill(0, self.own, True)
        self.held_inputs, self._held_logprobs = self._fetch(batch)
        """The inputs of its own decisions, or of its filler."""
        self._costs = torch.as_tensor(policy.cost(self.held_inputs)).cpu().expand(len(self._held))
        self._prefixes = self._shared_prefixes(self.held_inputs)
        self._bucketed = policy.compiler.enabled
        self._cache = (
            cache if capabilities.frozen_modules(policy) and isinstance(policy, CachesFrozenFeatures) else None
        )
        self._was_trained_on = torch.zeros(len(self._held), dtype=torch.bool)

    def _workload(self, batch: Batch, *, is_divided: bool) -> Workload:
        policy, inputs, count = self._policy, batch.inputs, len(self.lengths)
        if isinstance(inputs, StoredInputs):
            work = inputs.places.workload
        elif is_divided:
            work = split.workload(count, policy.cost(inputs), self._shared_prefixes(inputs), self._continues(inputs))
        else:
            work = split.workload(count, 1, None, self._continues(inputs))
        # Otherwise the shuffle would depend on which episodes happen to be neighbours in a collector.
        return Workload(work.cost, work.continues.index_fill(0, batch.offsets("episode", "decision")[:-1], False))

    def _shared_prefixes(self, inputs: Columns) -> SharedPrefixes | None:
        policy = self._sequence_policy
        return policy.shared_prefixes(inputs) if policy and policy.packs_prefixes else None

    def _continues(self, inputs: Columns) -> Tensor | None:
        return self._sequence_policy.continues(inputs) if self._sequence_policy else None

    def _kinds_to_balance(self, balance: Balance | None) -> Tensor:
        """Return each decision's kind, of which every rank is to get an equal share.

        Kind n is the first epoch's mini-batch n. Kind 0 is the decisions with no gradient, which updates skip.
        """
        kinds = torch.zeros_like(self.lengths)
        if balance is None:
            return kinds
        first_epoch = self.minibatches(balance.minibatch_decisions, balance.first_epoch_key, balance.updates_per_epoch)
        for number, decisions in enumerate(first_epoch, 1):
            kinds[decisions] = number
        return kinds if balance.has_no_gradient is None else kinds.masked_fill(balance.has_no_gradient, 0)

    def _fetch(self, batch: Batch) -> tuple[Columns, Tensor | None]:
        if isinstance(batch.inputs, StoredInputs):
            return batch.inputs.fetch(self._held)
        is_whole = len(self._held) == len(self.lengths)
        return batch.inputs if is_whole else take(batch.inputs, upload(self._held, self._home)), None

    def own_sampler_logprobs(self) -> Tensor | None:
        """Return the [tokens] log-probs that were fetched with the inputs, with zeros for those of other replicas."""
        if self._held_logprobs is None:
            return None
        logprobs = self._held_logprobs.new_zeros(int(self.offsets[-1]))
        return (
            logprobs.index_put((segment_elements(self.offsets, self.own),), self._held_logprobs)
            if len(self.own)
            else logprobs
        )

    def minibatches(self, limit: int | None, key: Tensor, parts: int | None = None) -> list[Tensor]:
        """Shuffle the decisions as `split.minibatches` does. The turns of a sequence are shuffled as one."""
        together = None if self._sequences is None else self._sequences.unique_consecutive(return_counts=True)[1]
        return split.minibatches(len(self.lengths), limit, key, together, parts)

    def microbatches(self, decisions: Tensor, budget: int) -> list[Tensor]:
        """Return this rank's micro-batches, as indices into `decisions`. None of them divides a sequence.

        Every rank must call it, and gets as many as any other does, so some may be empty.
        """
        mine = self._is_own[decisions].nonzero().flatten()
        own = decisions[mine]
        if self._sequences is None:
            runs = self._plan(own, own, budget)
        else:
            offsets = offsets_of(self._sequences[own].unique_consecutive(return_counts=True)[1])
            by_sequence = self._plan(own[offsets[:-1]], own[offsets[1:] - 1], budget)
            runs = [segment_elements(offsets, run) for run in by_sequence]
        count = int(ranks.all_reduce_max(len(runs))) if ranks.count() > 1 else len(runs)
        return [mine[run] for run in runs] + [mine[:0]] * (count - len(runs))

    def _plan(self, first_turns: Tensor, last_turns: Tensor, budget: int) -> list[Tensor]:
        """Divide sequences, each of which begins as its first turn does, and costs what its last does."""
        costs = self._costs[self._row_of[last_turns]]
        if self._prefixes:
            prefixes = SharedPrefixes(*(column[self._row_of[first_turns]] for column in self._prefixes))
            return split.packed_microbatches(costs, prefixes, budget)
        keeps_groups = self._sequence_policy and self._sequence_policy.shares_groups
        groups = self._groups[first_turns] if keeps_groups else None
        return split.microbatches(costs, budget, groups, bucketed=self._bucketed)

    def flops_of_update(self, decisions: Tensor) -> float:
        """Count this replica's arithmetic in an update on these decisions. Frozen layers count once a decision."""
        if self._flops is None:
            return 0.0
        rows = self._row_of[decisions[self._is_own[decisions]]]
        new_rows = rows[~self._was_trained_on[rows]]
        self._was_trained_on[rows] = True
        return float(self._flops.update[rows].sum() + self._flops.frozen[new_rows].sum())

    @cached_property
    def _flops(self) -> ModelFlops | None:
        return self._policy.model_flops(self.held_inputs) if isinstance(self._policy, CountsFlops) else None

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
        """Return what `Policy.score` needs for these decisions. `key` seeds any noise that its loss draws.

        An empty micro-batch gets a filler, which keeps this rank in step with the others.
        """
        decisions = decisions if len(decisions) else self._held[:1]
        device = self._policy.scoring_device(self._compute.device)
        inputs = self._rows(decisions, device)
        if NOISE_KEYS in inputs:
            inputs[NOISE_KEYS] = upload(seeds.key(key, decisions), device)
        if self._cache is None:
            return inputs
        numbers = decisions.tolist()
        new = [number for number in numbers if number not in self._cache]
        computed = {}
        if new:
            assert isinstance(self._policy, CachesFrozenFeatures)
            uncached = inputs if new == numbers else self._rows(torch.tensor(new), device)
            with torch.no_grad(), self._compute.autocast():
                computed = self._policy.frozen_features(uncached)
        return inputs | self._cache.gather(numbers, new, computed)

    def _rows(self, decisions: Tensor, device: torch.device) -> Columns:
        return self._policy.to_device(take(self.held_inputs, upload(self._row_of[decisions], self._home)), device)
