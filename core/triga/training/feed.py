"""A batch as one rank scores it: where each decision's tokens lie, what it costs, and its frozen layers' outputs."""

import torch
from torch import Tensor

from triga import seeds
from triga.batch import Batch
from triga.device import Compute, upload
from triga.policy import Policy
from triga.ragged import Columns, concat, move, offsets_of, owners, take
from triga.training import split
from triga.training.ranks import Replica


class Feed:
    """Keeps up to `room` bytes of `Policy.digest` in host memory, for later passes over the batch."""

    def __init__(self, batch: Batch, policy: Policy, compute: Compute, replica: Replica, room: float = 0) -> None:
        self._inputs, self._policy, self._compute, self._replica = batch.inputs, policy, compute, replica
        self._home, batch = batch.actions["size"].device, batch.to(torch.device("cpu"))
        self.offsets = batch.offsets("decision")
        self._groups = batch.episodes["group"].repeat_interleave(batch.episodes["size"])
        self.lengths = self.offsets.diff()
        self._costs = torch.as_tensor(policy.cost(batch.inputs)).cpu().expand(len(self.lengths))
        self._keeping, self._room = bool(room and policy.trunk()), room
        self._kept: dict[int, Columns] = {}

    def microbatches(self, decisions: Tensor, budget: int) -> list[Tensor]:
        """This rank's runs of indices into `decisions`. While digests are kept, a decision stays with one rank."""
        index, count = self._replica.index, self._replica.count
        rank_of = decisions % count if self._keeping else None
        groups = self._groups[decisions] if self._policy.shares_groups else None
        return split.microbatches(self._costs[decisions], budget, count, rank_of, groups)[index]

    def ran(self, decisions: Tensor, scores: Columns) -> Columns:
        """The decisions' scores as [tokens] columns, without the tokens of actions that never ran."""
        logprobs, lengths = scores["logprob"], self.lengths[decisions]
        if len(logprobs.values) == lengths.sum():
            return {name: column.values for name, column in scores.items()}
        row = owners(starts := offsets_of(lengths))
        row, place = upload(torch.stack([row, torch.arange(len(row)) - starts[row]]), self._compute.device)
        return {name: column.values[logprobs.offsets[row] + place] for name, column in scores.items()}

    def take(self, decisions: Tensor, key: Tensor) -> Columns:
        """What `Policy.score` needs."""
        device = torch.device("cpu") if self._policy.scores_from_host else self._compute.device
        inputs = move(take(self._inputs, upload(decisions, self._home)), device)
        if "key" in inputs:
            inputs["key"] = upload(seeds.key(key, decisions), device)
        if not self._keeping:
            return inputs
        numbers = decisions.tolist()
        digests = {number: move(self._kept[number], device) for number in numbers if number in self._kept}
        if new := [row for row, number in enumerate(numbers) if number not in digests]:
            with torch.no_grad(), self._compute.autocast():
                fresh = self._policy.digest(take(inputs, torch.tensor(new)))
            for index, row in enumerate(new):
                digest = digests[numbers[row]] = take(fresh, torch.tensor([index]))
                self._room -= sum(column.nbytes for column in digest.values())
                if self._room >= 0:
                    self._kept[numbers[row]] = move(digest, "cpu")
        return inputs | concat(digests[number] for number in numbers)
