"""A batch as one rank scores it: where each decision's tokens lie, what it costs, and its frozen layers' outputs."""

import torch
from torch import Tensor

from triga import seeds
from triga.batch import Batch
from triga.device import Compute
from triga.policy import Policy
from triga.ragged import Columns, concat, move, take
from triga.training import split
from triga.training.ranks import Replica


class Feed:
    """Keeps up to `room` bytes of `Policy.digest` in host memory, for later passes over the batch."""

    def __init__(self, batch: Batch, policy: Policy, compute: Compute, replica: Replica, room: float = 0) -> None:
        self._inputs, self._policy, self._compute, self._replica = batch.inputs, policy, compute, replica
        self.offsets = batch.offsets("decision").cpu()
        self.lengths = self.offsets.diff()
        self._costs = torch.as_tensor(policy.cost(batch.inputs)).cpu().expand(len(self.lengths))
        self._keeping, self._room = bool(room and policy.trunk()), room
        self._kept: dict[int, Columns] = {}

    def microbatches(self, decisions: Tensor, budget: int) -> list[Tensor]:
        """This rank's runs of indices into `decisions`. While digests are kept, a decision stays with one rank."""
        index, count = self._replica.index, self._replica.count
        rank_of = decisions % count if self._keeping else None
        return split.microbatches(self._costs[decisions], budget, count, rank_of)[index]

    def ran(self, decisions: Tensor, scores: Columns) -> Columns:
        """The decisions' scores as [tokens] columns, without the tokens of actions that never ran."""
        lengths = self.lengths[decisions].to(self._compute.device)
        return {name: column.head(lengths).values for name, column in scores.items()}

    def take(self, decisions: Tensor, key: Tensor) -> Columns:
        """What `Policy.score` needs, on the device."""
        device = self._compute.device
        inputs = move(take(self._inputs, decisions), device)
        if "key" in inputs:
            inputs["key"] = seeds.key(key, decisions).to(device)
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
