"""The torch trainer: plain on one device, and under FSDP2 on several."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triga.algorithms import objective
from triga.algorithms.config import PRESETS
from triga.batch import Batch
from triga.config import Config, TorchTrainerConfig
from triga.device import Compute, Parking
from triga.policy import Policy
from triga.training import ranks, sharding, store
from triga.training.feed import Feed
from triga.training.optimizer import Optimizer, lr_scale
from triga.training.reference import Reference
from triga.training.updates import Pass, Updates, minding_memory
from triga.weights import Bucket, assign, buckets
from triga_envs import Spec

_WARMUP_SCHEDULE: dict[str, Any] = {"warmup_steps": 0, "decay": "cosine", "decay_steps": None, "final_lr_fraction": 0}


class TorchTrainer(Updates):
    def __init__(self, config: Config, policy: Policy, compute: Compute) -> None:
        super().__init__(config, policy, compute, ranks.Replica(ranks.rank(), ranks.count()))
        assert isinstance(config.trainer, TorchTrainerConfig)
        self._settings = config.trainer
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

    @minding_memory()
    def rehearse(self, spec: Spec) -> None:
        work = self._largest(spec)
        with self._optimizer.at_full_size():
            self._run(work)

    @minding_memory()
    def warm_up(self, demonstrations: Batch) -> dict[str, float]:
        config, imitation = self._config.warmup, PRESETS["sft"]
        self._policy.adapt(demonstrations.inputs)
        feed = self._feed(demonstrations, config.epochs)
        table = objective.targets(imitation, demonstrations.to(torch.device("cpu")), None, None)
        optim = replace(self._config.optim, lr=config.lr, **_WARMUP_SCHEDULE)
        optimizer = Optimizer(optim, self._policy.tensors())
        plan = list(self._minibatches(feed, config.epochs, config.minibatch_decisions, step=0))
        tallies, norms = [], []
        for update, decisions in enumerate(plan, 1):
            tallies.append(self._backward(imitation, feed, table, decisions, self._key(0, update)))
            norms.append(optimizer.step(lr_scale(optim, update, len(plan))))
        if self._reference and self._reference.tensors():
            assign(self._reference.tensors(), self._policy.tensors(), complete=True)
        last_epoch = slice(-len(plan) // config.epochs, None)
        return {"warmup/loss": self._means(tallies[last_epoch], norms[last_epoch])["loss/policy"]}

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
            store.save(folder, name, tensors, self._settings.shard_size or ranks.count())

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
        room = self._settings.frozen_cache_gb * 1e9 * (passes > 1)
        return Feed(batch, self._policy, self._compute, self._replica, room)

    def _run(self, work: Pass, *, reference: bool = False) -> None:
        with self._reference.policy() if reference and self._reference else nullcontext(self._policy) as policy:
            for index in range(work.count):
                inputs = work.inputs(index)
                with self._compute.autocast():
                    scores = policy(inputs, work.temperature, work.entropy)
                loss = work.use(index, scores)
                if torch.is_grad_enabled():
                    loss.backward()
            if not torch.is_grad_enabled():
                sharding.reshard(policy)

    def _apply(self, scale: float, *, critic_only: bool) -> Tensor:
        return self._optimizer.step(scale, critic_only=critic_only)
