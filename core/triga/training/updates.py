"""A step's updates, whatever runs the model: the same gradient on any ranks, for any micro-batch budget."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from triga import bad_values, seeds
from triga.algorithms import diagnostics, objective
from triga.batch import Batch
from triga.config import Config
from triga.config.algorithm import AlgorithmConfig
from triga.device import Compute, out_of_memory, upload
from triga.policy import Policy
from triga.ragged import Columns, offsets_of, segment_elements, segment_sum
from triga.stored_inputs import StoredInputs
from triga.training import ranks, store
from triga.training.loader import Balance, MicrobatchLoader
from triga.training.memory import dummy_inputs
from triga.training.memory.fit import MemoryFit
from triga.training.memory.trial import MemoryTrial
from triga.training.optimizer import lr_scale
from triga.training.protocol import StepResult
from triga_envs import RunError, Spec, UserError
from triga_envs.errors import OutOfMemory, first_line


@contextmanager
def catch_oom() -> Iterator[None]:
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
class PreparedBatch:
    """A batch that is ready for its updates."""

    algorithm: AlgorithmConfig
    loader: MicrobatchLoader
    loss_inputs: objective.LossInputs
    """What the loss needs besides the policy's scores, such as the advantages. It stays on the host, so that selecting
    a micro-batch's rows never waits for the device."""
    ratio_is_one: bool = False
    """Whether the update's own forward pass gives the old log-probs."""


@dataclass(frozen=True)
class UpdateStats:
    """This rank's share of one update's metrics. They stay on the device until all of a step's updates are done."""

    terms: dict[str, Tensor]
    grad_norm: Tensor


class BaseTrainer(ABC):
    """The half of a `Trainer` that knows the algorithm. A back end adds the half that knows where the model lies."""

    def __init__(self, config: Config, policy: Policy, compute: Compute, replica: ranks.Replica) -> None:
        self._config, self._policy, self._compute, self._replica = config, policy, compute, replica
        self._fit = MemoryFit(config.trainer.planned_tokens, 0)
        self.saving: Future[None] = Future()
        self.saving.set_result(None)
        self.unfinished_updates = 0
        if config.algorithm.loss:
            ones = torch.ones(2, requires_grad=True)  # so that a mistake shows before anything is collected
            objective.own_loss(config.algorithm.loss)(ones, ones.detach(), -ones)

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

    def _loader(self, batch: Batch, passes: int, balance: Balance | None = None) -> MicrobatchLoader:
        return MicrobatchLoader(batch, self._policy, self._compute, self._replica, balance)

    @catch_oom()
    def memory_dry_run(self, spec: Spec, reserved_bytes: float = 0, *, uses_spare: bool = True) -> MemoryFit:
        def dry_run(decisions: int, recomputed: int) -> None:
            self._recompute(recomputed)
            self._dry_run(self._trial_pass(self._longest_inputs(spec, decisions)))

        trial = MemoryTrial(
            self._config.trainer,
            self._compute,
            self._layers(),
            cost=int(torch.as_tensor(self._policy.cost(self._longest_inputs(spec, 1))).max()),
            most_decisions=dummy_inputs.most_decisions(self._config, spec, self._replica.count),
            dry_run=dry_run,
            hold_optimizer_state=self._hold_optimizer_state,
        )
        fit = trial.run(reserved_bytes)
        self._fit = fit if uses_spare else fit._replace(spare_bytes=0)
        self._recompute(self._fit.recomputed_layers)
        return self._fit

    def _hold_optimizer_state(self) -> None:
        """Allocate for a moment what `_dry_run` adds for the optimiser."""
        return

    def _longest_inputs(self, spec: Spec, count: int) -> Columns:
        with self._compute.autocast(), torch.no_grad():
            return dummy_inputs.longest_inputs(spec, self._policy, self._compute.device, count)

    def _trial_pass(self, inputs: Columns) -> Microbatches:
        def total(index: int, scores: Columns) -> Tensor:
            if self._config.algorithm.critic and "value" not in scores:
                raise UserError(f"algorithm={self._config.algorithm.name} needs values, and the policy gives none.")
            return _total(scores)

        algorithm = self._config.algorithm
        return Microbatches(1, lambda index: inputs, total, self._temperature(algorithm), bool(algorithm.entropy_coef))

    @catch_oom()
    def train_step(self, batch: Batch, step: int) -> StepResult:
        self.saving.result()
        batch, outliers = self._without_outliers(batch)
        if not len(batch.episodes):
            return StepResult(outliers=outliers)
        algorithm, optim = self._config.algorithm, self._config.optim
        on_policy = int(batch.decisions.version.min()) == step - 1
        prepared = self._prepare(batch, step, on_policy)
        scale = lr_scale(optim, step, self._config.run.steps)
        critic_only = algorithm.critic and step <= optim.critic_only_steps
        metrics = {"lr": optim.lr * scale}

        stats: list[UpdateStats] = []
        minibatches = list(self._minibatches(prepared.loader, optim.epochs, optim.minibatch_decisions, step))
        for decisions in minibatches:
            measures_gap = not stats and not algorithm.imitates
            while True:  # In float16, an update that overflows is computed again.
                terms, gap = self._backward(prepared, decisions, self._key(step, len(stats)), measures_gap=measures_gap)
                if measures_gap:
                    metrics["logprob_gap"] = ranks.all_reduce_sum(gap).item()
                if measures_gap and on_policy:
                    self._check_gap(metrics["logprob_gap"])
                norm = self._apply(scale, critic_only=critic_only)
                if not self._overflowed(norm):
                    break
            stats.append(UpdateStats(terms, norm))
            self.unfinished_updates = len(stats)
            if self._exceeds_target_kl(terms):
                break

        model_flops = self._model_flops(prepared, epochs=optim.epochs * len(stats) / len(minibatches))
        far_episodes = self._update_statistics(batch)
        metrics |= {"updates": len(stats), **diagnostics.of_targets(batch, prepared.loss_inputs)}
        if isinstance(batch.inputs, StoredInputs):
            metrics |= self._metrics_of_fetching(batch.inputs, prepared.loader)
        means, skipped = self._means(stats)
        if skipped:
            means["skipped_updates"] = skipped
        self.unfinished_updates = 0
        return StepResult(means | metrics, outliers, far_episodes, skipped / len(stats), model_flops)

    def _exceeds_target_kl(self, terms: dict[str, Tensor]) -> bool:
        """Return, alike on every rank, whether an update's mini-batch showed that the policy has moved far enough."""
        algorithm = self._config.algorithm
        if algorithm.target_kl is None or algorithm.imitates:
            return False
        own_share = terms.get("approx_kl", torch.zeros((), device=self._compute.device))
        return ranks.all_reduce_sum(own_share.clone()).item() > algorithm.target_kl

    @catch_oom()
    def imitation_loss(self, demonstrations: Batch) -> float:
        self.saving.result()
        return -float(self._score_all(self._loader(demonstrations, 1), self._key(0, 0)).logprob.mean())

    def load_critic(self, folder: Path) -> bool:
        critic = {name: tensor for name, tensor in self._policy.tensors().items() if name.startswith("value_head.")}
        stored = store.load(folder, "critic")
        fits = store.shapes(stored) == {name: tuple(tensor.shape) for name, tensor in critic.items()}
        if fits:
            store.fill(critic, stored)
        return fits

    def _model_flops(self, prepared: PreparedBatch, epochs: float) -> float:
        loader = prepared.loader
        flops = self._policy.model_flops(loader.held_inputs)
        if flops is None:
            return 0.0
        tokens_with_gradient = objective.has_gradient(prepared.algorithm, prepared.loss_inputs).long()
        trained = (segment_sum(tokens_with_gradient, loader.offsets) > 0)[loader.own]
        own_flops = (epochs * flops.update + flops.frozen)[: len(trained)][trained].sum()
        return float(self._sum_over_replicas(own_flops))

    def _metrics_of_fetching(self, inputs: StoredInputs, loader: MicrobatchLoader) -> dict[str, float]:
        """Return how much the ranks fetched, and the entropy, which needs the log-probs of them all."""
        metrics = {"perf/fetched_mb": ranks.all_reduce_max(sum(inputs.fetched_bytes)) / 1e6}
        if (logprobs := loader.own_sampler_logprobs()) is not None:
            metrics["entropy"] = -float(self._sum_over_replicas(logprobs.double().sum())) / len(logprobs)
        return metrics

    def _without_outliers(self, batch: Batch) -> tuple[Batch, list[int]]:
        """Leave out the episodes that hold an outlier, and also return their numbers."""
        measurements = self._policy.measurements(cast(Columns, batch.inputs))
        ratio = self._config.run.outlier_ratio
        if measurements is None or ratio is None or not (far := bad_values.outliers(measurements, ratio)).any():
            return batch, []
        flawed = _episodes_with(batch, far)
        return batch.select(~flawed), batch.episodes.number[flawed].tolist()

    def _update_statistics(self, batch: Batch) -> list[int]:
        """Let the policy adapt to the batch, less its far readings. Return the numbers of the episodes with any."""
        measurements = self._policy.measurements(cast(Columns, batch.inputs))
        keeps_statistics = type(self._policy).adapt is not Policy.adapt
        if measurements is None or not keeps_statistics:
            self._policy.adapt(cast(Columns, batch.inputs))
            return []
        cleaned, far = bad_values.without_far_readings(measurements)
        at_hand = batch.inputs.at_hand if isinstance(batch.inputs, StoredInputs) else batch.inputs
        at_hand = {name: cleaned if column is measurements else column for name, column in at_hand.items()}
        inputs: Any = replace(batch.inputs, at_hand=at_hand) if isinstance(batch.inputs, StoredInputs) else at_hand
        self._policy.adapt(inputs)
        return batch.episodes.number[_episodes_with(batch, far)].tolist() if far.any() else []

    def _means(self, stats: Sequence[UpdateStats]) -> tuple[dict[str, float], int]:
        """Return the means over the updates that were applied, and how many were skipped. It reads the device once."""
        norms = upload(torch.stack([each.grad_norm for each in stats]), self._compute.device)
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

    def _key(self, step: int, update: int) -> Tensor:
        return seeds.key(self._config.run.seed, seeds.Stream.SCORE, step, update)

    def _prepare(self, batch: Batch, step: int, on_policy: bool) -> PreparedBatch:
        """Find the old and the reference log-probs, and the advantages. `on_policy` says that these weights sampled.

        In 16 bits the sampler rounds differently from the trainer, by more than a narrow clip allows. So the old
        log-probs come from:

            the sampler            in float32, or if older weights sampled
            the update itself      in 16 bits, if the step has only one update
            a pass of their own    in 16 bits with several updates, and always under `algorithm.importance_cap`

        That pass also gives the critic's values, if the engine has none.
        """
        algorithm, optim = self._config.algorithm, self._config.optim
        rounds_differently = on_policy and self._compute.dtype != torch.float32
        one_update = optim.epochs == 1 and (optim.minibatch_decisions or math.inf) >= len(batch.decisions)
        corrects_importance = algorithm.importance_cap is not None
        needs_old_pass = not algorithm.imitates and (corrects_importance or (rounds_differently and not one_update))
        needs_reference_pass = bool(algorithm.kl_coef)
        needs_values = algorithm.critic and batch.tokens is not None and batch.tokens.value is None

        passes = optim.epochs + sum((needs_old_pass or needs_values, needs_reference_pass))
        home, batch = batch, batch.to(torch.device("cpu"))
        balance = Balance(
            optim.minibatch_decisions, self._shuffle_key(step, 0), objective.in_flat_groups(algorithm, batch)
        )
        loader, key = self._loader(home, passes, balance), self._key(step, 0)
        if batch.tokens is not None and (logprobs := loader.own_sampler_logprobs()) is not None:
            # Only these settings let one rank's log-probs change the advantages that all must agree on.
            if corrects_importance or (algorithm.kl_coef and algorithm.kl_in == "reward"):
                logprobs = self._sum_over_replicas(logprobs)
            batch = replace(batch, tokens=replace(batch.tokens, logprob=logprobs))
        before = self._score_all(loader, key, values=needs_values) if needs_old_pass or needs_values else None
        if before is not None and batch.tokens is not None and needs_values:
            batch = replace(batch, tokens=replace(batch.tokens, value=before.value))
        old_logprobs = before.logprob if before is not None and needs_old_pass else None
        reference_logprobs = self._score_all(loader, key, reference=True).logprob if needs_reference_pass else None
        inputs = objective.loss_inputs(algorithm, batch, old_logprobs, reference_logprobs)
        return PreparedBatch(algorithm, loader, inputs, ratio_is_one=rounds_differently and one_update)

    def _minibatches(self, loader: MicrobatchLoader, epochs: int, limit: int | None, step: int) -> Iterator[Tensor]:
        for epoch in range(epochs):
            yield from loader.minibatches(limit, self._shuffle_key(step, epoch))

    def _shuffle_key(self, step: int, epoch: int) -> Tensor:
        return seeds.key(self._config.run.seed, seeds.Stream.MINIBATCH, step, epoch)

    def _sum_over_replicas(self, share: Tensor) -> Tensor:
        """Add up a tensor on the host, of which each replica has its own share."""
        return ranks.all_reduce_sum(share.clone() if self._replica.is_output_rank else torch.zeros_like(share))

    def _temperature(self, algorithm: AlgorithmConfig) -> float:
        return 1.0 if algorithm.imitates else self._config.rollout.temperature

    @torch.no_grad()
    def _score_all(
        self, loader: MicrobatchLoader, key: Tensor, *, reference: bool = False, values: bool = False
    ) -> objective.Scores:
        """Return the whole batch's log-probs, and if asked its values, on every rank's host."""
        result = torch.zeros(2 if values else 1, int(loader.offsets[-1]), device=self._compute.device)
        planned = loader.microbatches(torch.arange(len(loader.lengths)), self._fit.microbatch_tokens)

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

        temperature = self._temperature(self._config.algorithm)
        self._run(Microbatches(len(planned), inputs, keep_scores, temperature), reference=reference)
        return objective.Scores(*ranks.all_reduce_sum(result).cpu())

    def _backward(
        self, prepared: PreparedBatch, decisions: Tensor, key: Tensor, *, measures_gap: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Accumulate this rank's share of a mini-batch's gradient. Return its share of the loss terms and of the gap.

        Each list of indices points into the one before it:

            decisions   [7, 2, 5, 9]     the mini-batch, as indices into the batch
            useful      [0, 2, 3]        those of them with a gradient: decision 2 is in a flat group
            planned     [[0, 1], [2]]    this rank's micro-batches, which so hold decisions [7, 5] and [9]
        """
        algorithm, loader, device = prepared.algorithm, prepared.loader, self._compute.device
        minibatch = prepared.loss_inputs[segment_elements(loader.offsets, decisions)]
        minibatch = objective.normalize_weights(algorithm, minibatch, len(decisions) * self._policy.max_tokens)
        token_offsets = offsets_of(loader.lengths[decisions])
        useful = segment_sum(objective.has_gradient(algorithm, minibatch).long(), token_offsets).nonzero().flatten()
        if not len(useful):
            useful = torch.arange(1)  # The gap is still measured, and Adam gets its zero gradient.
        scored_tokens = int(token_offsets.diff()[useful].sum())
        planned = loader.microbatches(decisions[useful], self._fit.microbatch_tokens)
        rows = [useful[indices] for indices in planned]
        terms: dict[str, Tensor] = {}
        gap = torch.zeros((), device=device)

        def inputs(index: int) -> Columns:
            return loader.inputs(decisions[rows[index]], key)

        def loss_fn(index: int, scored: Columns) -> Tensor:
            if not len(rows[index]):
                return 0 * _total(scored)
            is_whole_minibatch = len(rows[index]) == len(decisions)
            own = (minibatch if is_whole_minibatch else minibatch[segment_elements(token_offsets, rows[index])]).to(
                device
            )
            scores = loader.executed_scores(decisions[rows[index]], scored)
            loss = objective.loss(algorithm, scores, own, ratio_is_one=prepared.ratio_is_one)
            if self._replica.is_output_rank:
                _add_terms(terms, loss, len(minibatch), scored_tokens)
                if measures_gap and own.policy_gradient is not None:
                    differences = scores.logprob.detach() - own.policy_gradient.sampler_logprobs
                    gap.add_(differences.abs().sum() / scored_tokens)
            return loss.total

        temperature = self._temperature(algorithm)
        self._run(Microbatches(len(planned), inputs, loss_fn, temperature, entropy=bool(algorithm.entropy_coef)))
        return terms, gap

    def _check_gap(self, gap: float) -> None:
        """Stop the run if the sampler's and the trainer's log-probs disagree.

        A gap that is not finite is no disagreement. Its update has no finite gradient either, and is skipped.
        """
        limit = self._config.trainer.max_logprob_gap
        if math.isfinite(gap) and gap > limit:
            raise RunError(
                f"the sampler and the trainer disagree: their log-probs differ by {gap:.3g} a token, over "
                f"trainer.max_logprob_gap={limit}. No update was made. Try trainer.precision=float32."
            )


def _episodes_with(batch: Batch, decisions: Tensor) -> Tensor:
    """Turn a mask over the decisions into a mask over the episodes that hold any of them."""
    offsets = batch.offsets("episode", "decision")
    return segment_sum(decisions.to(offsets.device).long(), offsets) > 0


def _total(scores: Columns) -> Tensor:
    """Return a number that depends on all that the policy gave."""
    return torch.stack([column.values.sum() for column in scores.values()]).sum()


def _add_terms(sums: dict[str, Tensor], loss: objective.Loss, minibatch_tokens: int, scored_tokens: int) -> None:
    terms = dict(loss.terms)
    if loss.kl_to_old is not None:
        terms["approx_kl"] = loss.kl_to_old / scored_tokens
    if loss.clipped_tokens is not None:
        terms["clip_fraction"] = loss.clipped_tokens / minibatch_tokens
    for name, term in terms.items():
        sums[name] = sums[name] + term if name in sums else term
