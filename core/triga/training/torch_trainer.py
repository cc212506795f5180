"""The torch trainer: plain on one device, and under FSDP2 on several."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from triga import capabilities
from triga.batch import Batch
from triga.compilation.blocks import recompute_first
from triga.compilation.training_graphs import TrainingGraphs
from triga.config import Config, OptimConfig, TorchTrainerConfig
from triga.device import Compute
from triga.policy import Policy
from triga.ragged import Columns
from triga.training import algorithm, ranks, self_check, sharding, store
from triga.training.algorithm import Terms, likelihood_loss
from triga.training.base_trainer import BaseTrainer, CurrentStep, Microbatches, catch_oom
from triga.training.dither import Dither
from triga.training.loader import Balance, MicrobatchLoader
from triga.training.loss_scale import LossScale
from triga.training.memory.fit import MemoryFit
from triga.training.memory.frozen_cache import FrozenCache
from triga.training.memory.offload import CpuOffloader, changing_and_frozen
from triga.training.optimizer import Optimizer, lr_scale
from triga.training.protocol import StepResult
from triga.training.reference import Reference
from triga.weights import Bucket, assign, buckets
from triga_envs import RunError, Spec

log = logging.getLogger(__name__)

_WARMUP_SCHEDULE: dict[str, Any] = {
    "warmup_steps": 0,
    "warmup_fraction": 0,
    "decay": "cosine",
    "decay_steps": None,
    "final_lr_fraction": 0,
}


class TorchTrainer(BaseTrainer):
    """One rank of `trainer=fsdp`."""

    def __init__(self, config: Config, policy: Policy, compute: Compute) -> None:
        super().__init__(config, policy, compute, ranks.Replica(ranks.rank(), ranks.count()))
        assert isinstance(config.trainer, TorchTrainerConfig)
        self._settings = config.trainer
        self._reference = Reference(policy) if config.algorithm.keeps_reference else None
        self._modules = [policy]
        if self._reference and self._reference.module is not policy:
            self._modules.append(self._reference.module)
        self._is_replicated = not config.algorithm.shards_policy
        if self._is_replicated:
            policy.to(compute.device)
        elif sharding.is_needed(config.trainer):
            sharding.shard(config.trainer, compute, *self._modules)
        self._dither = Dither(config.run.seed)
        if compute.dtype == torch.bfloat16:
            self._dither_weights()
        self._optimizer = Optimizer(config.optim, policy.tensors(), replicated=self._is_replicated)
        self._reference_tensors = self._reference.tensors() if self._reference else {}
        self._saves_reference = bool(self._reference_tensors and config.warmup.episodes)
        self._offloader = CpuOffloader(compute)
        self._loss_scale = LossScale() if compute.dtype == torch.float16 else None
        self._graphs_passed_check = False
        self._graphs: TrainingGraphs | None = None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        if config.trainer.gradient_checkpointing:
            self._recompute(len(policy.blocks()))
        self.algorithm = algorithm.build(config, self)

    def _dither_weights(self) -> None:
        """Dither the weights that train and are rounded before each use. The others, such as norms', need none."""
        rounded = capabilities.autocast_weights(self.policy)
        weights = {name: weight for name, weight in self.policy.tensors().items() if weight in rounded}
        for name, weight in weights.items():
            first_index = sharding.first_row(weight) * weight.shape[1:].numel()
            self._dither.spread(name, sharding.local(weight), first_index)
        self._dither.agree(weights)

    def memory_dry_run(self, spec: Spec, reserved_bytes: float = 0, *, uses_spare: bool = True) -> MemoryFit:
        self._graphs = None
        fit = super().memory_dry_run(spec, reserved_bytes, uses_spare=uses_spare)
        if self._graphs_passed_check and fit.graph_bytes:
            self._graphs = TrainingGraphs(self.policy.parameters(), self.compute, fit.graph_bytes)
            self._fit = fit._replace(spare_bytes=fit.spare_bytes - fit.graph_bytes)
        return fit

    def _check_compiled_path(self, spec: Spec) -> None:
        def backward(inputs: Columns, graphs: TrainingGraphs | None) -> Tensor:
            logprobs = []

            def loss(index: int, scores: Columns) -> Tensor:
                logprobs.append(scores["logprob"].values)
                every = torch.cat([column.values for column in scores.values()])
                return (every * torch.linspace(-1, 2, len(every), device=every.device)).sum() / (self._scale() or 1)

            self._run_microbatch(self.policy, Microbatches(1, lambda _: inputs, loss, entropy=entropy), 0, graphs)
            return logprobs[0]

        entropy = self._scoring.entropy
        is_whole = not sharding.is_needed(self._settings)  # FSDP gathers each layer's weights into new memory.
        self._recompute(len(self._layers()) if self._settings.may_recompute else 0)
        self._graphs_passed_check = self_check.training(
            self.policy, spec, self.compute, backward, tries_graphs=is_whole
        )

    @catch_oom()
    def warm_up(self, demonstrations: Batch) -> StepResult:
        config = self._config.warmup
        demonstrations, outliers = self._without_outliers(demonstrations)
        if not len(demonstrations.episodes):
            raise RunError("every demonstration held an outlier, so there is nothing to imitate.")
        self._step = CurrentStep(is_warm_up=True)
        far_episodes = self._update_statistics(demonstrations)
        loader = self.loader(demonstrations, config.epochs, self.balance())
        minibatches = self.minibatches(loader)
        optim = replace(self._config.optim, lr=config.lr, **_WARMUP_SCHEDULE)
        with self._with_another_optimizer(optim):
            for number, decisions in enumerate(minibatches, 1):
                self._step.lr_scale = lr_scale(optim, number, len(minibatches))
                self.update(loader, decisions, likelihood_loss(loader, decisions))
        if self._reference_tensors:
            assign(self._reference_tensors, self.policy.tensors(), complete=True)

        self.algorithm.after_warm_up(demonstrations)
        self._finish_step()

        last_epoch = self._step.updates[-len(minibatches) // config.epochs :]
        means, skipped = self._means(last_epoch)
        if skipped > len(last_epoch) / 2:
            raise RunError("the warm-up's gradient is not finite. Try a lower warmup.lr.")
        metrics = {"warmup/loss": means["loss/policy"]}
        if skipped:
            metrics["warmup/skipped_updates"] = skipped
        return StepResult(metrics, outliers, far_episodes)

    @contextmanager
    def _with_another_optimizer(self, settings: OptimConfig) -> Iterator[None]:
        """Have the body's updates leave the run's own optimiser as it is, with no momentum from them."""
        own = self._optimizer
        self._optimizer = Optimizer(settings, self.policy.tensors(), replicated=self._is_replicated)
        try:
            yield
        finally:
            self._optimizer = own

    def weights(self) -> Iterator[Bucket]:
        autocast_weights = capabilities.autocast_weights(self.policy)
        tensors = (
            (name, tensor.detach().to(self.compute.dtype) if tensor in autocast_weights else tensor)
            for name, tensor in self.policy.tensors().items()
        )
        for bucket in buckets(tensors, self._config.trainer.bucket_bytes):
            yield {name: sharding.full_tensor(tensor, self.compute.device) for name, tensor in bucket.items()}

    def release(self) -> None:
        self._free_graphs()
        self.compute.release()

    def _free_graphs(self) -> None:
        if self._graphs:
            self._graphs.clear()

    def sleep(self) -> None:
        self._free_graphs()
        changing, frozen = changing_and_frozen(*self._modules)
        changing += [*self._optimizer.state().values(), *self.algorithm.state().values()]
        self._offloader.offload(map(sharding.local, changing), map(sharding.local, frozen))

    def wake(self) -> None:
        self._offloader.reload()

    def save(self, folder: Path) -> None:
        self.start_saving(folder)
        self.saving.result()

    def start_saving(self, folder: Path) -> None:
        """Write a checkpoint in the background.

        Nothing is copied beforehand. The writer reads the trainer's own tensors, which hold still until it ends.
        """
        shards = 1 if self._is_replicated else self._settings.shards(ranks.count())
        files: dict[Path, dict[str, Tensor]] = {}
        for name, tensors in (self._models() | {"optimizer": self._optimizer.state()}).items():
            files |= store.own_file(folder, name, tensors, shards)
        if self._loss_scale:
            files |= store.own_file(folder, "loss_scale", self._loss_scale.state(), 1)
        if state := self.algorithm.state():
            files |= store.own_file(folder, "algorithm", state, 1)
        self.saving = self._writer.submit(self._write, folder, files)

    def _write(self, folder: Path, files: dict[Path, dict[str, Tensor]]) -> None:
        for path, tensors in files.items():
            store.write(path, tensors, lambda name, tensors=tensors: self._offloader.read(tensors[name]))  # type: ignore[misc]
        self._dither.save(folder)
        self._save_replay(folder)

    def restore(self, folder: Path, *, resume: bool) -> None:
        """Load a checkpoint.

        The precision and the KL penalty may have changed since, so the files for those may be absent.
        """
        store.fill(self.policy.tensors(), store.load(folder, "policy"))
        if not resume:
            return
        pieces = store.load(folder, "optimizer")
        store.fill(self._optimizer.allocate(pieces), pieces)
        self._restore_algorithm(folder)
        if self._loss_scale and store.exists(folder, "loss_scale"):
            store.fill(self._loss_scale.state(), store.load(folder, "loss_scale"))
        if self._reference_tensors and store.exists(folder, "reference"):
            store.fill(self._reference_tensors, store.load(folder, "reference"))
            self._saves_reference = True
        elif self._saves_reference:
            store.fill(self._reference_tensors, store.load(folder, "policy"))
            log.warning(
                f"the policy after the warm-up was not kept, so the KL reference is the policy of {folder.name}."
            )

    def _models(self) -> dict[str, dict[str, Tensor]]:
        """Return the models that a checkpoint holds.

        Without a warm-up, the reference is the policy as built, and needs no file.

        The parameters are the optimiser's, because a pass that was cut short leaves FSDP's gathered ones in the model.
        """
        models = {"policy": self.policy.tensors() | self._optimizer.parameters}
        return models | ({"reference": self._reference_tensors} if self._saves_reference else {})

    def loader(self, batch: Batch, passes: int = 1, balance: Balance | None = None) -> MicrobatchLoader:
        # Every rank must divide the batch alike, so if compiling has failed on one, all leave the compiled path.
        if ranks.all_reduce_max(not self.policy.compiler.enabled):
            self.policy.compiler.enabled = False
        cache = None
        if passes > 1 and self._settings.frozen_cache_gb:
            cache = FrozenCache(self.compute.device, self._fit.spare_bytes, self._settings.frozen_cache_gb * 1e9)
        return MicrobatchLoader(batch, self.policy, self.compute, self._replica, balance, cache)

    def apply_gradients(self, terms: Terms) -> None:
        self.begun_step = self._step.number
        self._note_update(terms, self._optimizer.step(self.lr_scale))

    def _layers(self) -> Sequence[nn.Module]:
        return self.policy.blocks()

    def _recompute(self, count: int) -> None:
        recompute_first(self._layers(), count)

    def _dry_run(self, microbatches: Microbatches) -> None:
        with self._optimizer.at_full_size():
            self._run(microbatches)

    def _hold_optimizer_state(self) -> None:
        with self._optimizer.at_full_size():
            return

    def _run(self, microbatches: Microbatches, *, reference: bool = False) -> None:
        scoring = self._reference.policy() if reference and self._reference else nullcontext(self.policy)
        with scoring as policy, self._graphs_for_one_pass() as graphs:
            for index in range(microbatches.count):
                # A graph would not notice that the reference has its adapters switched off.
                self._run_microbatch(policy, microbatches, index, None if reference else graphs)
            if not torch.is_grad_enabled():
                sharding.reshard(policy)

    @contextmanager
    def _graphs_for_one_pass(self) -> Iterator[TrainingGraphs | None]:
        """Lend the graphs to the body alone. A pass that a loss function began would overwrite its activations."""
        if not self.policy.compiler.enabled:
            self._free_graphs()
            self._graphs = None
        graphs, self._graphs = self._graphs, None
        try:
            yield graphs
        finally:
            self._graphs = graphs

    def _run_microbatch(
        self, policy: Policy, microbatches: Microbatches, index: int, graphs: TrainingGraphs | None
    ) -> None:
        with graphs.offered() if graphs else nullcontext():
            inputs = microbatches.inputs(index)
            with self.compute.autocast():
                scores = policy(inputs, microbatches.temperature, microbatches.entropy)
        loss = microbatches.loss_fn(index, scores)
        if torch.is_grad_enabled():
            (loss * self._loss_scale.value if self._loss_scale else loss).backward()

    def _apply(self, scale: float, *, critic_only: bool) -> Tensor:
        return self._optimizer.step(scale, critic_only=critic_only, loss_scale=self._scale())

    def _scale(self) -> float | None:
        return self._loss_scale.value if self._loss_scale else None

    def _overflowed(self, norm: Tensor) -> bool:
        if self._loss_scale is None:
            return False
        if norm.isfinite():
            self._loss_scale.after_update()
            return False
        return self._loss_scale.after_overflow()
