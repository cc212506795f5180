"""What every trainer does, whatever runs the model: the same gradient on any ranks, for any micro-batch budget."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from triga import bad_values, capabilities, seeds
from triga.batch import Batch
from triga.capabilities import HasMeasurements, KeepsStatistics
from triga.config import Config
from triga.device import Compute, upload
from triga.policy import Policy, is_critic
from triga.ragged import Columns, Ragged, segment_elements, segment_sum
from triga.stored_inputs import StoredInputs
from triga.training import ranks, store
from triga.training.algorithm import Algorithm, LossFn, Scoring, Terms
from triga.training.loader import Balance, MicrobatchLoader, Scores
from triga.training.memory import dummy_inputs
from triga.training.memory.fit import MemoryFit
from triga.training.memory.trial import MemoryTrial
from triga.training.optimizer import lr_scale
from triga.training.protocol import StepResult
from triga_envs import Spec, UserError
from triga_envs.errors import OutOfMemory, first_line, is_out_of_memory


@contextmanager
def catch_oom() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"the trainer ran out of memory: {first_line(error)[:200]}\nIt needs less with a lower "
            "trainer.microbatch_tokens, trainer.gradient_checkpointing=true, more ranks, or trainer.cpu_offload=true "
            "(under Megatron, trainer.offload_optimizer=true)."
        ) from None


@dataclass(frozen=True)
class Microbatches:
    """This rank's micro-batches of one pass over some decisions."""

    count: int
    inputs: Callable[[int], Columns]
    """Gives the inputs of the micro-batch with this index."""
    loss_fn: Callable[[int, Columns], Tensor]
    """Takes that index and what `Policy.score` gave, and returns the loss to differentiate."""
    temperature: float = 1.0
    entropy: bool = False
    """Whether the policy must also give each token's entropy."""


@dataclass(frozen=True)
class UpdateStats:
    """This rank's share of one update's metrics. They stay on the device until all of a step's updates are done."""

    terms: Terms
    grad_norm: Tensor


@dataclass
class CurrentStep:
    """The step whose updates are being made."""

    number: int = 0
    lr_scale: float = 1.0
    is_warm_up: bool = False
    updates: list[UpdateStats] = field(default_factory=list)
    own_flops: float = 0.0

    @property
    def next_update(self) -> int:
        """The number that keys an update's noise. The warm-up's count from 1, since 0 is its step's held-out loss."""
        return len(self.updates) + self.is_warm_up


class BaseTrainer(ABC):
    """A `Trainer` for the runner, and a `Learner` for its algorithm. A back end adds where the model lies."""

    algorithm: Algorithm
    """A back end builds it last, once the policy is in place."""

    def __init__(self, config: Config, policy: Policy, compute: Compute, replica: ranks.Replica) -> None:
        self._config, self.policy, self.compute, self._replica = config, policy, compute, replica
        self._fit = MemoryFit(config.trainer.planned_tokens, 0)
        self._step = CurrentStep()
        self.saving: Future[None] = Future()
        self.saving.set_result(None)
        self.begun_step = 0

    @abstractmethod
    def _run(self, microbatches: Microbatches, *, reference: bool = False) -> None:
        """Score each micro-batch. If gradients are enabled, add those of its loss."""

    @abstractmethod
    def _apply(self, scale: float, *, critic_only: bool) -> Tensor:
        """Sum the gradients over ranks, clip them, apply them and clear them. Returns their norm before the clip.

        If that is not finite, they are cleared without being applied.
        """

    @abstractmethod
    def _layers(self) -> Sequence[nn.Module]:
        """Return the layers that this rank can recompute."""

    @abstractmethod
    def _recompute(self, count: int) -> None:
        """Recompute the first `count` of those layers, and no others."""

    @abstractmethod
    def _dry_run(self, microbatches: Microbatches) -> None:
        """Run a micro-batch with all the memory that an update would hold beside it, and keep no gradient."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def start_saving(self, folder: Path) -> None:
        self.save(folder)

    def _overflowed(self, norm: Tensor) -> bool:
        """Whether the update with this gradient norm was not applied, and is to be computed again."""
        return False

    @catch_oom()
    def memory_dry_run(self, spec: Spec, reserved_bytes: float = 0, *, uses_spare: bool = True) -> MemoryFit:
        if self.algorithm.scoring is None and not self._config.warmup.episodes:
            return self._fit
        self._check_compiled_path(spec)

        def dry_run(decisions: int, recomputed: int) -> None:
            self._recompute(recomputed)
            self._dry_run(self._trial_pass(self._longest_inputs(spec, decisions)))

        trial = MemoryTrial(
            self._config.trainer,
            self.compute,
            self._layers(),
            cost=int(torch.as_tensor(self.policy.cost(self._longest_inputs(spec, 1))).max()),
            most_decisions=dummy_inputs.most_decisions(self._config, spec, self._replica.count),
            dry_run=dry_run,
            hold_optimizer_state=self._hold_optimizer_state,
            adds_filler_rows=self.policy.compiler.enabled and not capabilities.packs_prefixes(self.policy),
        )
        fit = trial.run(reserved_bytes)
        self._fit = fit if uses_spare else fit._replace(spare_bytes=0)
        self._recompute(self._fit.recomputed_layers)
        return self._fit

    def _check_compiled_path(self, spec: Spec) -> None:
        """Leave the compiled path if it disagrees with the plain one. A back end that compiles nothing has no check."""
        return

    def _hold_optimizer_state(self) -> None:
        """Allocate for a moment what `_dry_run` adds for the optimiser."""
        return

    def _longest_inputs(self, spec: Spec, count: int) -> Columns:
        with self.compute.autocast(), torch.no_grad():
            return dummy_inputs.longest_inputs(spec, self.policy, self.compute.device, count)

    def _trial_pass(self, inputs: Columns) -> Microbatches:
        scoring = self._scoring

        def total(index: int, scores: Columns) -> Tensor:
            if not all(isinstance(column, Ragged) for column in scores.values()):
                raise UserError("`score` must give ragged columns, as `Ragged.of(numbers, lengths)` makes them.")
            if scoring.values and "value" not in scores:
                raise UserError(f"algorithm={self._config.algorithm.name} needs values, and the policy gives none.")
            return _total(scores)

        return Microbatches(1, lambda index: inputs, total, scoring.temperature, scoring.entropy)

    @catch_oom()
    def train_step(self, batch: Batch, step: int) -> StepResult:
        self.saving.result()
        batch, outliers = self._without_outliers(batch)
        if not len(batch.episodes):
            return StepResult(outliers=outliers)
        optim = self._config.optim
        scale = lr_scale(optim, step, self._config.run.steps)
        self._step = CurrentStep(step, scale)
        if self.algorithm.state():  # It may change that at any time.
            self.begun_step = step
        own_metrics = self.algorithm.train_step(batch, step)
        self.begun_step = step
        far_episodes = self._update_statistics(batch)

        updates = self._step.updates
        metrics, skipped = self._means(updates)
        if skipped:
            metrics["skipped_updates"] = skipped
        metrics |= {"lr": optim.lr * scale, "updates": len(updates), **_as_numbers(own_metrics or {})}
        if isinstance(batch.inputs, StoredInputs):
            metrics["perf/fetched_mb"] = ranks.all_reduce_max(sum(batch.inputs.fetched_bytes)) / 1e6
        flops = self.sum_over_replicas(torch.tensor(self._step.own_flops, dtype=torch.float64))
        self._finish_step()
        return StepResult(metrics, outliers, far_episodes, skipped / max(1, len(updates)), float(flops))

    def _finish_step(self) -> None:
        if self.algorithm.buffer is not None:
            self.algorithm.buffer.commit()

    @catch_oom()
    def imitation_loss(self, demonstrations: Batch) -> float:
        self.saving.result()
        self._step = CurrentStep()
        return -float(self.score(self.loader(demonstrations)).logprob.mean())

    def load_critic(self, folder: Path) -> bool:
        critic = {name: tensor for name, tensor in self.policy.tensors().items() if is_critic(name)}
        if not critic:
            return True
        stored = store.load(folder, "critic")
        fits = store.shapes(stored) == {name: tuple(tensor.shape) for name, tensor in critic.items()}
        if fits:
            store.fill(critic, stored)
        return fits

    def _measurements(self, batch: Batch) -> Tensor | None:
        policy = self.policy
        return policy.measurements(cast(Columns, batch.inputs)) if isinstance(policy, HasMeasurements) else None

    def _without_outliers(self, batch: Batch) -> tuple[Batch, list[int]]:
        """Leave out the episodes that hold an outlier, and also return their numbers."""
        measurements = self._measurements(batch)
        ratio = self._config.run.outlier_ratio
        if measurements is None or ratio is None or not (far := bad_values.outliers(measurements, ratio)).any():
            return batch, []
        flawed = _episodes_with(batch, far)
        return batch.select(~flawed), batch.episodes.number[flawed].tolist()

    def _update_statistics(self, batch: Batch) -> list[int]:
        """Let the policy adapt to the batch, less its far readings. Return the numbers of the episodes with any."""
        measurements = self._measurements(batch)
        if measurements is None or not isinstance(self.policy, KeepsStatistics):
            self._adapt(cast(Columns, batch.inputs))
            return []
        cleaned, far = bad_values.without_far_readings(measurements)
        at_hand = batch.inputs.at_hand if isinstance(batch.inputs, StoredInputs) else batch.inputs
        at_hand = {name: cleaned if column is measurements else column for name, column in at_hand.items()}
        inputs: Any = replace(batch.inputs, at_hand=at_hand) if isinstance(batch.inputs, StoredInputs) else at_hand
        self._adapt(inputs)
        return batch.episodes.number[_episodes_with(batch, far)].tolist() if far.any() else []

    def _adapt(self, inputs: Columns) -> None:
        if self._policy_may_adapt and isinstance(self.policy, KeepsStatistics):
            self.policy.adapt(inputs)
        self.algorithm.adapt(inputs)

    @property
    def _policy_may_adapt(self) -> bool:
        """New statistics change what a policy computes. So they are for one that is being trained from scratch."""
        if self._step.is_warm_up:
            return True
        return not self._config.warmup.episodes and self._config.optim.lr > 0

    def _means(self, stats: Sequence[UpdateStats]) -> tuple[dict[str, float], int]:
        """Return the means over the updates that were applied, and how many were skipped. It reads the device once."""
        if not stats:
            return {}, 0
        norms = upload(torch.stack([each.grad_norm for each in stats]), self.compute.device)
        applied = norms.isfinite()
        own_sums = {}
        for name in dict.fromkeys(name for each in stats for name in each.terms):
            values = torch.stack([each.terms.get(name, norms.new_zeros(())) for each in stats])
            own_sums[name] = values.where(applied, 0).sum()
        share = 1.0 if ranks.rank() == 0 else 0.0  # Every rank has the same norms.
        own_sums["grad_norm"] = share * norms.where(applied, 0).sum()
        own_sums["skipped"] = share * (~applied).sum()
        sums = ranks.all_reduce_named(own_sums)
        skipped = round(sums.pop("skipped"))
        count = len(stats) - skipped
        return {name: total / count for name, total in sums.items() if count}, skipped

    @property
    def lr_scale(self) -> float:
        return self._step.lr_scale

    def loader(self, batch: Batch, passes: int = 1, balance: Balance | None = None) -> MicrobatchLoader:
        return MicrobatchLoader(batch, self.policy, self.compute, self._replica, balance)

    def minibatches(self, loader: MicrobatchLoader) -> list[Tensor]:
        schedule = self._config.warmup if self._step.is_warm_up else self._config.optim
        size, parts = schedule.minibatch_decisions, self.balance().updates_per_epoch
        epochs = (loader.minibatches(size, self._shuffle_key(epoch), parts) for epoch in range(schedule.epochs))
        return [decisions for epoch in epochs for decisions in epoch]

    def balance(self, has_no_gradient: Tensor | None = None) -> Balance:
        schedule = self._config.warmup if self._step.is_warm_up else self._config.optim
        parts = None if self._step.is_warm_up else self._config.updates_per_epoch
        return Balance(schedule.minibatch_decisions, self._shuffle_key(0), has_no_gradient, parts)

    @property
    def _scoring(self) -> Scoring:
        return Scoring() if self._step.is_warm_up else self.algorithm.scoring or Scoring()

    def _shuffle_key(self, epoch: int) -> Tensor:
        return seeds.key(self._config.run.seed, seeds.SeedStream.MINIBATCH, self._step.number, epoch)

    def _noise_key(self, update: int) -> Tensor:
        return seeds.key(self._config.run.seed, seeds.SeedStream.SCORE, self._step.number, update)

    def sum_over_replicas(self, share: Tensor) -> Tensor:
        return ranks.all_reduce_sum(share.clone() if self._replica.is_output_rank else torch.zeros_like(share))

    @torch.no_grad()
    def score(self, loader: MicrobatchLoader, *, reference: bool = False, values: bool = False) -> Scores:
        if reference and not self._config.algorithm.keeps_reference:
            raise UserError("no reference policy is kept to score with. Set algorithm.kl_coef above 0.")
        result = torch.zeros(2 if values else 1, int(loader.offsets[-1]), device=self.compute.device)
        planned = loader.microbatches(torch.arange(len(loader.lengths)), self._fit.microbatch_tokens)
        key = self._noise_key(0)

        def inputs(index: int) -> Columns:
            return loader.inputs(planned[index], key)

        def keep_scores(index: int, scored: Columns) -> Tensor:
            if len(planned[index]) and self._replica.is_output_rank:
                tokens = upload(segment_elements(loader.offsets, planned[index]), result.device)
                scores = loader.executed_scores(planned[index], scored)
                result[0, tokens] = scores.logprob
                if values and scores.value is not None:
                    result[1, tokens] = scores.value
            return result.new_zeros(())

        self._run(Microbatches(len(planned), inputs, keep_scores, self._scoring.temperature), reference=reference)
        return Scores(*ranks.all_reduce_sum(result).cpu())

    def update(
        self,
        loader: MicrobatchLoader,
        decisions: Tensor,
        loss_fn: LossFn,
        *,
        critic_only: bool = False,
        check: Callable[[Terms], None] | None = None,
    ) -> Terms:
        key = self._noise_key(self._step.next_update)
        while True:  # In float16, an update that overflows is computed again.
            terms = self._backward(loader, decisions, loss_fn, key)
            if check:
                check(terms)
            self.begun_step = self._step.number
            norm = self._apply(self.lr_scale, critic_only=critic_only)
            if not self._overflowed(norm):
                break
        self._step.own_flops += loader.flops_of_update(decisions)
        self._note_update(terms, norm)
        return terms

    def apply_gradients(self, terms: Terms) -> None:
        raise UserError(f"trainer={self._config.trainer.name} updates the policy only through `Learner.update`.")

    def _note_update(self, terms: Terms, norm: Tensor) -> None:
        self._step.updates.append(UpdateStats(terms, norm))

    def _backward(self, loader: MicrobatchLoader, decisions: Tensor, loss_fn: LossFn, key: Tensor) -> Terms:
        """Accumulate this rank's share of an update's gradient, and return its share of the terms."""
        planned = loader.microbatches(decisions, self._fit.microbatch_tokens)
        sums: Terms = {}

        def inputs(index: int) -> Columns:
            return loader.inputs(decisions[planned[index]], key)

        def loss_of(index: int, scored: Columns) -> Tensor:
            if not len(rows := planned[index]):
                return 0 * _total(scored)
            loss, terms = loss_fn(loader.executed_scores(decisions[rows], scored), rows)
            for name, term in terms.items() if self._replica.is_output_rank else ():
                share = torch.as_tensor(term, device=loss.device).detach()
                sums[name] = sums[name] + share if name in sums else share
            return loss

        scoring = self._scoring
        self._run(Microbatches(len(planned), inputs, loss_of, scoring.temperature, scoring.entropy))
        return sums

    def _save_replay(self, folder: Path) -> None:
        if self.algorithm.buffer is not None and ranks.rank() == 0:
            self.algorithm.buffer.save(folder)

    def _restore_algorithm(self, folder: Path) -> None:
        if self.algorithm.state():
            self.algorithm.load_state(store.load(folder, "algorithm"))
        if self.algorithm.buffer is not None:
            self.algorithm.buffer.restore(folder)
        self.algorithm.after_restore()


def _as_numbers(metrics: dict[str, Any]) -> dict[str, float]:
    """Turn an algorithm's metrics, which may be tensors of one element, into plain numbers."""
    try:
        return {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise UserError(f"an algorithm's train_step must return a dict of single numbers: {error}.") from None


def _episodes_with(batch: Batch, decisions: Tensor) -> Tensor:
    """Turn a mask over the decisions into a mask over the episodes that hold any of them."""
    offsets = batch.offsets("episode", "decision")
    return segment_sum(decisions.to(offsets.device).long(), offsets) > 0


def _total(scores: Columns) -> Tensor:
    """Return a number that depends on all that the policy gave."""
    return torch.stack([column.values.sum() for column in scores.values()]).sum()
