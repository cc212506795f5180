"""A step's updates, whatever runs the model: the same gradient on any ranks, for any micro-batch budget."""

import math
from abc import ABC, abstractmethod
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
from triga.device import Compute, out_of_memory, upload
from triga.policy import Policy
from triga.ragged import Columns, members, move, offsets_of, segment_sum, size, take
from triga.training import ranks, split
from triga.training.feed import Feed
from triga.training.optimizer import lr_scale
from triga.training.rehearsal import largest_inputs
from triga_envs import RunError, Spec, UserError
from triga_envs.errors import OutOfMemory, first_line


@contextmanager
def minding_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise OutOfMemory(
            f"the trainer ran out of memory: {first_line(error)[:200]}\nIt needs less with a lower "
            "trainer.microbatch_tokens, trainer.gradient_checkpointing=true, more ranks, or trainer.cpu_offload=true "
            "(under Megatron, trainer.offload_optimizer=true)."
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
        if config.algorithm.loss:
            ones = torch.ones(2, requires_grad=True)  # so that a mistake shows before anything is collected
            objective.own_loss(config.algorithm.loss)(ones, ones.detach(), -ones)

    @abstractmethod
    def _run(self, work: Pass, *, reference: bool = False) -> None:
        """Score each micro-batch. If gradients are enabled, add those of its loss."""

    @abstractmethod
    def _apply(self, scale: float, *, critic_only: bool) -> Tensor:
        """Sum the gradients over ranks, clip them, apply them and clear them. Returns their norm before the clip."""

    def _feed(self, batch: Batch, passes: int) -> Feed:
        return Feed(batch, self._policy, self._compute, self._replica)

    def _largest(self, spec: Spec) -> Pass:
        with self._compute.autocast(), torch.no_grad():
            inputs = largest_inputs(self._config, spec, self._policy, self._compute.device, self._replica.count)

        def total(index: int, scores: Columns) -> Tensor:
            if self._config.algorithm.critic and "value" not in scores:
                raise UserError(f"algorithm={self._config.algorithm.name} needs values, and the policy gives none.")
            return torch.stack([column.values.sum() for column in scores.values()]).sum()

        return Pass(1, lambda index: inputs, total, entropy=bool(self._config.algorithm.entropy_coef))

    @minding_memory()
    def update(self, batch: Batch, step: int) -> dict[str, float]:
        algorithm, optim = self._config.algorithm, self._config.optim
        current = int(batch.decisions["version"].min()) == step - 1
        feed, table = self._targets(batch, step, current)
        scale = lr_scale(optim, step, self._config.run.steps)
        critic_only, metrics = algorithm.critic and step <= optim.critic_only_steps, {"lr": optim.lr * scale}
        tallies: list[Columns] = []
        norms = []
        for decisions in self._minibatches(feed, optim.epochs, optim.minibatch_decisions, step):
            tallies.append(
                self._backward(algorithm, feed, table, decisions, self._key(step, len(tallies)), first=not tallies)
            )
            if len(tallies) == 1 and "sampled" in table:
                gap = ranks.add_up(tallies[0].pop("logprob_gap", torch.zeros((), device=self._compute.device))).item()
                metrics["logprob_gap"] = self._checked(gap) if current else gap
            norms.append(self._apply(scale, critic_only=critic_only))
        self._policy.adapt(batch.inputs)
        if "penalty" in table:
            metrics["kl"] = float(table["penalty"].mean())
        if "sampled" in table:
            metrics["entropy"] = -float(table["sampled"].mean())
        return self._means(tallies, norms) | metrics

    def _means(self, tallies: Sequence[Columns], norms: Sequence[Tensor]) -> dict[str, float]:
        """Over updates. They are read only now, so that the host has not waited for the device in between."""
        names = dict.fromkeys(name for tally in tallies for name in tally)
        mine: Columns = {name: sum(tally.get(name, 0) for tally in tallies) for name in names}
        norm = upload(torch.stack(list(norms)).sum(), self._compute.device)
        sums = ranks.add_up_named(mine | {"grad_norm": norm * (ranks.rank() == 0)})
        if not math.isfinite(sums["grad_norm"]):
            raise RunError("the gradient is not finite, so this step is not kept. Try a lower optim.lr.")
        return {name: total / len(tallies) for name, total in sums.items()}

    def _key(self, step: int, update: int) -> Tensor:
        return seeds.key(self._config.run.seed, seeds.Stream.SCORE, step, update)

    def _targets(self, batch: Batch, step: int, current: bool) -> tuple[Feed, Columns]:
        """`current`: whether these very weights sampled the whole batch.

        The table stays on the host, where finding a micro-batch's rows never waits for the device.
        """
        algorithm, optim = self._config.algorithm, self._config.optim
        # In mixed precision the sampler rounds differently, by more than a narrow clip or a long product allows.
        # The trainer's log-probs can stand in for the sampler's, but not for those of older weights.
        mixed = current and self._compute.dtype != torch.float32
        one_update = optim.epochs == 1 and (optim.minibatch_decisions or math.inf) >= size(batch.decisions)
        rescore = not algorithm.imitates and (algorithm.importance_cap is not None or (mixed and not one_update))
        feed, key = self._feed(batch, optim.epochs + rescore + bool(algorithm.kl_coef)), self._key(step, 0)
        old = self._logprobs(feed, key, reference=False) if rescore else None
        reference = self._logprobs(feed, key, reference=True) if algorithm.kl_coef else None
        table = objective.targets(algorithm, batch.to(torch.device("cpu")), old, reference)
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
        """[tokens], for the whole batch, on every rank's host."""
        result = torch.zeros(int(feed.offsets[-1]), device=self._compute.device)
        runs = feed.microbatches(torch.arange(len(feed.lengths)), self._config.trainer.microbatch_tokens)
        rows = _filled(runs)

        def keep(index: int, scores: Columns) -> Tensor:
            if len(runs[index]) and self._replica.speaks:
                at = upload(members(feed.offsets, rows[index]), result.device)
                result[at] = feed.ran(rows[index], scores)["logprob"]
            return result.new_zeros(())

        temperature = self._temperature(self._config.algorithm)
        self._run(Pass(len(runs), lambda index: feed.take(rows[index], key), keep, temperature), reference=reference)
        return ranks.add_up(result).cpu()

    def _backward(
        self,
        algorithm: AlgorithmConfig,
        feed: Feed,
        table: Columns,
        decisions: Tensor,
        key: Tensor,
        first: bool = False,
    ) -> Columns:
        """Accumulate this rank's share of a mini-batch's gradient. Returns its share of each loss term, and for a
        step's `first` update, of the log-prob gap."""
        table = take(table, members(feed.offsets, decisions))
        table = objective.weigh(algorithm, table, capacity=len(decisions) * self._policy.max_tokens)
        offsets = offsets_of(feed.lengths[decisions])
        useful = segment_sum(objective.teaches(algorithm, table).long(), offsets).nonzero().flatten()
        if not len(useful):
            useful = torch.arange(1)  # still measure the gap, and give Adam its zero gradient
        runs = feed.microbatches(decisions[useful], self._config.trainer.microbatch_tokens)
        rows, scored = [useful[run] for run in _filled(runs)], int(offsets.diff()[useful].sum())
        tally: Columns = {}

        def lose(index: int, scores: Columns) -> Tensor:
            mine = table if len(rows[index]) == len(decisions) else take(table, members(offsets, rows[index]))
            scores, targets = feed.ran(decisions[rows[index]], scores), move(mine, self._compute.device)
            loss, terms = objective.loss(algorithm, scores, targets)
            if not len(runs[index]):
                return loss * 0
            if "clipped" in terms:
                terms["clip_fraction"] = terms.pop("clipped") / size(table)
            if first and "sampled" in targets:
                terms["logprob_gap"] = (scores["logprob"].detach() - targets["sampled"]).abs().sum() / scored
            for name, term in terms.items() if self._replica.speaks else ():
                tally[name] = tally[name] + term if name in tally else term
            return loss

        options = self._temperature(algorithm), bool(algorithm.entropy_coef)
        self._run(Pass(len(runs), lambda index: feed.take(decisions[rows[index]], key), lose, *options))
        return tally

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
