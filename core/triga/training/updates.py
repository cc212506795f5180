"""A step's updates, whatever runs the model: the same gradient on any ranks, for any micro-batch budget."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from triga import seeds
from triga.algorithms import objective
from triga.algorithms.config import AlgorithmConfig
from triga.batch import Batch
from triga.config import Config
from triga.device import Compute, out_of_memory
from triga.policy import Policy
from triga.ragged import Columns, members, offsets_of, segment_sum, size, take
from triga.training import ranks, split
from triga.training.feed import Feed
from triga.training.optimizer import lr_scale
from triga.training.rehearsal import largest_inputs
from triga_envs import RunError, Spec
from triga_envs.errors import OutOfMemory


@contextmanager
def minding_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise OutOfMemory(
            f"the trainer ran out of memory: {str(error).partition(chr(10))[0][:200]}\nIt needs less with a lower "
            "trainer.microbatch_tokens, trainer.gradient_checkpointing=true, trainer.cpu_offload=true or more ranks."
        ) from None


@dataclass(frozen=True)
class Pass:
    """This rank's micro-batches of one pass over some decisions."""

    count: int
    inputs: Callable[[int], Columns]
    """Of the micro-batch with this index."""
    use: Callable[[int, Columns], Tensor]
    """Takes its scores, and gives the loss to differentiate."""
    temperature: float = 1.0
    entropy: bool = False


class Updates(ABC):
    """The half of a `Trainer` that knows the algorithm. A back end adds the half that knows where the model lies."""

    def __init__(self, config: Config, policy: Policy, compute: Compute, replica: ranks.Replica) -> None:
        self._config, self._policy, self._compute, self._replica = config, policy, compute, replica

    @abstractmethod
    def _run(self, work: Pass, *, reference: bool = False) -> None:
        """Score each micro-batch. If gradients are enabled, add those of its loss."""

    @abstractmethod
    def _apply(self, scale: float, *, critic_only: bool) -> float:
        """Sum the gradients over ranks, clip them, apply them and clear them. Returns their norm before the clip."""

    def _feed(self, batch: Batch, passes: int) -> Feed:
        return Feed(batch, self._policy, self._compute, self._replica)

    def _largest(self, spec: Spec) -> Pass:
        with self._compute.autocast(), torch.no_grad():
            inputs = largest_inputs(self._config, spec, self._policy, self._compute.device, self._replica.count)

        def total(index: int, scores: Columns) -> Tensor:
            return torch.stack([column.values.sum() for column in scores.values()]).sum()

        return Pass(1, lambda index: inputs, total, entropy=bool(self._config.algorithm.entropy_coef))

    @minding_memory()
    def update(self, batch: Batch, step: int) -> dict[str, float]:
        algorithm, optim = self._config.algorithm, self._config.optim
        current = int(batch.decisions["version"].min()) == step - 1
        feed, table = self._targets(batch, step, current)
        scale = lr_scale(optim, step, self._config.run.steps)
        updates: list[dict[str, float]] = []
        metrics = {"lr": optim.lr * scale}
        for decisions in self._minibatches(feed, optim.epochs, optim.minibatch_decisions, step):
            terms = self._backward(algorithm, feed, table, decisions, self._key(step, len(updates)))
            gap = terms.pop("logprob_gap", None)
            if gap is not None and not updates:
                metrics["logprob_gap"] = self._checked(gap) if current else gap
            critic_only = algorithm.critic and step <= optim.critic_only_steps
            updates.append(terms | {"grad_norm": self._apply(scale, critic_only=critic_only)})
        self._policy.adapt(batch.inputs)
        if "penalty" in table:
            metrics["kl"] = float(table["penalty"].mean())
        if "sampled" in table:
            metrics["entropy"] = -float(table["sampled"].mean())
        return {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]} | metrics

    def _key(self, step: int, update: int) -> Tensor:
        return seeds.key(self._config.run.seed, seeds.Stream.SCORE, step, update)

    def _targets(self, batch: Batch, step: int, current: bool) -> tuple[Feed, Columns]:
        """`current`: whether these very weights sampled the whole batch."""
        algorithm, optim = self._config.algorithm, self._config.optim
        # In mixed precision the sampler rounds differently, by more than a narrow clip or a long product allows.
        # The trainer's log-probs can stand in for the sampler's, but not for those of older weights.
        mixed = current and self._compute.dtype != torch.float32
        one_update = optim.epochs == 1 and (optim.minibatch_decisions or math.inf) >= size(batch.decisions)
        rescore = not algorithm.imitates and (algorithm.importance_cap is not None or (mixed and not one_update))
        feed, key = self._feed(batch, optim.epochs + rescore + bool(algorithm.kl_coef)), self._key(step, 0)
        old = self._logprobs(feed, key, reference=False) if rescore else None
        reference = self._logprobs(feed, key, reference=True) if algorithm.kl_coef else None
        table = objective.targets(algorithm, batch.to(self._compute.device), old, reference)
        if mixed and one_update:
            table.pop("old", None)  # the update's own forward pass stands in, for nothing
        return feed, table

    def _minibatches(self, feed: Feed, epochs: int, limit: int | None, step: int) -> Iterator[Tensor]:
        for epoch in range(epochs):
            key = seeds.key(self._config.run.seed, seeds.Stream.MINIBATCH, step, epoch)
            yield from split.minibatches(len(feed.lengths), limit, key)

    def _temperature(self, algorithm: AlgorithmConfig) -> float:
        return 1.0 if algorithm.imitates else self._config.rollout.temperature

    @torch.no_grad()
    def _logprobs(self, feed: Feed, key: Tensor, *, reference: bool) -> Tensor:
        """[tokens], for the whole batch, on every rank."""
        result = torch.zeros(int(feed.offsets[-1]), device=self._compute.device)
        runs = feed.microbatches(torch.arange(len(feed.lengths)), self._config.trainer.microbatch_tokens)
        rows = _filled(runs)

        def keep(index: int, scores: Columns) -> Tensor:
            if len(runs[index]) and self._replica.speaks:
                result[members(feed.offsets, rows[index])] = feed.ran(rows[index], scores)["logprob"]
            return result.new_zeros(())

        temperature = self._temperature(self._config.algorithm)
        self._run(Pass(len(runs), lambda index: feed.take(rows[index], key), keep, temperature), reference=reference)
        return ranks.add_up(result)

    def _backward(
        self, algorithm: AlgorithmConfig, feed: Feed, table: Columns, decisions: Tensor, key: Tensor
    ) -> dict[str, float]:
        """Accumulate this rank's share of a mini-batch's gradient. Returns the whole mini-batch's loss terms."""
        table = take(table, members(feed.offsets, decisions))
        table = objective.weigh(algorithm, table, capacity=len(decisions) * self._policy.max_tokens)
        offsets = offsets_of(feed.lengths[decisions])
        useful = segment_sum(objective.teaches(algorithm, table).long().cpu(), offsets).nonzero().flatten()
        if not len(useful):
            useful = torch.arange(1)  # still measure the gap, and give Adam its zero gradient

        runs = feed.microbatches(decisions[useful], self._config.trainer.microbatch_tokens)
        rows = [useful[run] for run in _filled(runs)]
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._compute.device))

        def lose(index: int, scores: Columns) -> Tensor:
            scores, targets = feed.ran(decisions[rows[index]], scores), take(table, members(offsets, rows[index]))
            loss, terms = objective.loss(algorithm, scores, targets)
            if "sampled" in targets:
                terms["logprob_gap"] = (scores["logprob"].detach() - targets["sampled"]).abs().sum()
            for name, term in terms.items() if len(runs[index]) and self._replica.speaks else ():
                sums[name] = sums[name] + term
            return loss * bool(len(runs[index]))

        options = self._temperature(algorithm), bool(algorithm.entropy_coef)
        self._run(Pass(len(runs), lambda index: feed.take(decisions[rows[index]], key), lose, *options))
        totals = ranks.add_up_named(sums)
        if "clipped" in totals:
            totals["clip_fraction"] = totals.pop("clipped") / size(table)
            totals["logprob_gap"] /= int(feed.lengths[decisions[useful]].sum())
        return totals

    def _checked(self, gap: float) -> float:
        limit = self._config.trainer.max_logprob_gap
        if not gap <= limit:
            raise RunError(
                f"the sampler and the trainer disagree: their log-probs differ by {gap:.3g} a token, over "
                f"trainer.max_logprob_gap={limit}. No update was made. Try trainer.precision=float32."
            )
        return gap


def _filled(runs: Sequence[Tensor]) -> list[Tensor]:
    """An empty run becomes a filler: it repeats a decision at weight zero, to keep in step with other ranks."""
    return [run if len(run) else torch.arange(1) for run in runs]
