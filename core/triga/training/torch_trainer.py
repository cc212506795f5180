"""The torch trainer: the same gradient on any number of ranks, for any micro-batch budget."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triga import seeds
from triga.algorithms import objective
from triga.algorithms.config import PRESETS, AlgorithmConfig
from triga.batch import Batch
from triga.config import Config
from triga.device import Compute, Parking, out_of_memory
from triga.policy import Policy
from triga.ragged import Columns, members, offsets_of, segment_sum, size, take
from triga.training import ranks, sharding, split, store
from triga.training.feed import Feed
from triga.training.optimizer import Optimizer, lr_scale
from triga.training.reference import Reference
from triga.training.rehearsal import largest_inputs
from triga.weights import Bucket, assign, buckets
from triga_envs import RunError, Spec
from triga_envs.errors import OutOfMemory

_WARMUP_SCHEDULE: dict[str, Any] = {"warmup_steps": 0, "decay": "cosine", "decay_steps": None, "final_lr_fraction": 0}


@contextmanager
def _minding_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise OutOfMemory(
            f"the trainer ran out of memory: {str(error).partition(chr(10))[0][:200]}\nIt needs less with a lower "
            "trainer.microbatch_tokens, trainer.gradient_checkpointing=true, trainer.cpu_offload=true or more ranks."
        ) from None


class TorchTrainer:
    """Plain on one device, and under FSDP2 on several."""

    def __init__(self, config: Config, policy: Policy, compute: Compute) -> None:
        self._config, self._policy, self._compute = config, policy, compute
        self._reference = Reference(policy) if config.algorithm.kl_coef else None
        self._modules = [policy]
        if self._reference and self._reference.module is not policy:
            self._modules.append(self._reference.module)
        if sharding.wanted(config.trainer):
            sharding.shard(config.trainer, compute, *self._modules)
        self._optimizer, self._parking = Optimizer(config.optim, policy.tensors()), Parking(compute)
        if config.trainer.gradient_checkpointing:
            for block in policy.blocks():
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    @_minding_memory()
    def rehearse(self, spec: Spec) -> None:
        with self._compute.autocast(), torch.no_grad():
            inputs = largest_inputs(self._config, spec, self._policy, self._compute.device)
        with self._optimizer.at_full_size():
            with self._compute.autocast():
                scores = self._policy(inputs, 1.0, bool(self._config.algorithm.entropy_coef))
            torch.stack([column.values.sum() for column in scores.values()]).sum().backward()

    @_minding_memory()
    def warm_up(self, demonstrations: Batch) -> dict[str, float]:
        config, imitation = self._config.warmup, PRESETS["sft"]
        self._policy.adapt(demonstrations.inputs)
        feed = self._feed(demonstrations, config.epochs)
        table = objective.targets(imitation, demonstrations.to(self._compute.device), None, None)
        optim = replace(self._config.optim, lr=config.lr, **_WARMUP_SCHEDULE)
        optimizer = Optimizer(optim, self._policy.tensors())
        plan = list(self._minibatches(feed, config.epochs, config.minibatch_decisions, step=0))
        losses = []
        for update, decisions in enumerate(plan, 1):
            losses.append(self._backward(imitation, feed, table, decisions, self._key(0, update))["loss/policy"])
            optimizer.step(lr_scale(optim, update, len(plan)))
        if self._reference and self._reference.tensors():
            assign(self._reference.tensors(), self._policy.tensors(), complete=True)
        last_epoch = losses[-len(plan) // config.epochs :]
        return {"warmup/loss": sum(last_epoch) / len(last_epoch)}

    @_minding_memory()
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
            updates.append(terms | {"grad_norm": self._optimizer.step(scale, critic_only=critic_only)})
        self._policy.adapt(batch.inputs)
        if "penalty" in table:
            metrics["kl"] = float(table["penalty"].mean())
        if "sampled" in table:
            metrics["entropy"] = -float(table["sampled"].mean())
        return {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]} | metrics

    def weights(self) -> Iterator[Bucket]:
        # Half of the allowance, since a bucket is held twice while it is packed.
        for bucket in buckets(self._policy.tensors(), int(self._config.trainer.bucket_mb * 2**19)):
            yield {name: sharding.whole(tensor, self._compute.device) for name, tensor in bucket.items()}

    def release(self) -> None:
        self._compute.release()

    def sleep(self) -> None:
        held = [tensor for module in self._modules for tensor in (*module.parameters(), *module.buffers())]
        self._parking.park(map(sharding.local, [*held, *self._optimizer.state().values()]))

    def wake(self) -> None:
        self._parking.unpark()

    def save(self, folder: Path) -> None:
        for name, tensors in (self._models() | {"optimizer": self._optimizer.state()}).items():
            store.save(folder, name, tensors, self._config.trainer.shard_size or ranks.count())

    def restore(self, folder: Path, *, resume: bool) -> None:
        for name, tensors in self._models().items():
            if resume or name == "policy":
                store.fill(tensors, store.load(folder, name))
        if resume:
            pieces = store.load(folder, "optimizer")
            store.fill(self._optimizer.allocate(pieces), pieces)

    def _models(self) -> dict[str, dict[str, Tensor]]:
        """What a checkpoint holds. Without a warm-up, the reference is the policy as built, and needs no file."""
        models = {"policy": self._policy.tensors()}
        if self._reference and self._reference.tensors() and self._config.warmup.episodes:
            models["reference"] = self._reference.tensors()
        return models

    def _feed(self, batch: Batch, passes: int) -> Feed:
        return Feed(batch, self._policy, self._compute, self._config.trainer.frozen_cache_gb * 1e9 * (passes > 1))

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
        feed, key = self._feed(batch, optim.epochs + rescore + bool(self._reference)), self._key(step, 0)
        old, reference = self._logprobs(self._policy, feed, key) if rescore else None, None
        if self._reference:
            with self._reference.policy() as policy:
                reference = self._logprobs(policy, feed, key)
        table = objective.targets(algorithm, batch.to(self._compute.device), old, reference)
        if mixed and one_update:
            table.pop("old", None)  # the update's own forward pass stands in, for nothing
        return feed, table

    def _minibatches(self, feed: Feed, epochs: int, limit: int | None, step: int) -> Iterator[Tensor]:
        for epoch in range(epochs):
            key = seeds.key(self._config.run.seed, seeds.Stream.MINIBATCH, step, epoch)
            yield from split.minibatches(len(feed.lengths), limit, key)

    def _score(
        self, policy: Policy, feed: Feed, decisions: Tensor, key: Tensor, entropy: bool, temperature: float
    ) -> Columns:
        """[tokens] columns, without the tokens of actions that never ran."""
        inputs = feed.take(decisions, key)
        with self._compute.autocast():
            scores = policy(inputs, temperature, entropy)
        ran = feed.lengths[decisions].to(self._compute.device)
        return {name: column.head(ran).values for name, column in scores.items()}

    def _temperature(self, algorithm: AlgorithmConfig) -> float:
        return 1.0 if algorithm.imitates else self._config.rollout.temperature

    @torch.no_grad()
    def _logprobs(self, policy: Policy, feed: Feed, key: Tensor) -> Tensor:
        """[tokens], for the whole batch, on every rank."""
        result = torch.zeros(int(feed.offsets[-1]), device=self._compute.device)
        temperature = self._temperature(self._config.algorithm)
        for run in feed.microbatches(torch.arange(len(feed.lengths)), self._config.trainer.microbatch_tokens):
            scores = self._score(policy, feed, run if len(run) else torch.arange(1), key, False, temperature)
            if len(run):
                result[members(feed.offsets, run)] = scores["logprob"]
        sharding.reshard(policy)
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

        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._compute.device))
        for run in feed.microbatches(decisions[useful], self._config.trainer.microbatch_tokens):
            # An empty run is a filler: it repeats a decision at weight zero, to keep in step with other ranks.
            rows, weight = (useful[run], 1.0) if len(run) else (useful[:1], 0.0)
            targets = take(table, members(offsets, rows))
            entropy, temperature = bool(algorithm.entropy_coef), self._temperature(algorithm)
            scores = self._score(self._policy, feed, decisions[rows], key, entropy, temperature)
            loss, terms = objective.loss(algorithm, scores, targets)
            (loss * weight).backward()
            if "sampled" in targets:
                terms["logprob_gap"] = (scores["logprob"].detach() - targets["sampled"]).abs().sum()
            for name, term in terms.items():
                sums[name] = sums[name] + term * weight

        totals = dict(zip(sums, ranks.add_up(torch.stack(list(sums.values()))).tolist(), strict=True))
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
