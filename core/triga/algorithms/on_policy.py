"""The algorithms that train on each step's batch, and then drop it: policy gradients, distillation and imitation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from triga.algorithms import diagnostics, objective
from triga.batch import Batch
from triga.config import Config
from triga.config.algorithm import OnPolicyConfig
from triga.ragged import offsets_of, segment_elements, segment_sum
from triga.training import ranks
from triga.training.algorithm import Algorithm, Learner, Scoring, Terms
from triga.training.loader import MicrobatchLoader, Scores
from triga_envs import RunError

_HOST = torch.device("cpu")
_GAP = "logprob_gap"


@dataclass(frozen=True)
class PreparedBatch:
    """A batch that is ready for its updates."""

    loader: MicrobatchLoader
    loss_inputs: objective.LossInputs
    """What the loss needs besides the policy's scores, such as the advantages. It stays on the host, so that selecting
    a micro-batch's rows never waits for the device."""
    ratio_is_one: bool = False
    """Whether the update's own forward pass gives the old log-probs."""


class OnPolicy(Algorithm):
    """The base of the algorithms that update on a step's own batch."""

    def __init__(self, config: Config, learner: Learner) -> None:
        super().__init__(config, learner)
        assert isinstance(config.algorithm, OnPolicyConfig)
        self.settings = config.algorithm

    def update(
        self,
        prepared: PreparedBatch,
        decisions: Tensor,
        *,
        critic_only: bool = False,
        check_gap: Callable[[Terms], None] | None = None,
    ) -> Terms:
        """Make one update from a mini-batch. With `check_gap`, the terms that it gets have the log-prob gap.

        Each list of indices points into the one before it:

            decisions   [7, 2, 5, 9]     the mini-batch, as indices into the batch
            useful      [0, 2, 3]        those of them with a gradient: decision 2 is in a flat group
            rows        [0, 1]           one micro-batch, which so holds decisions 7 and 5
        """
        settings, learner, loader = self.settings, self.learner, prepared.loader
        minibatch = prepared.loss_inputs[segment_elements(loader.offsets, decisions)]
        minibatch = objective.normalize_weights(settings, minibatch, len(decisions) * learner.policy.max_tokens)
        token_offsets = offsets_of(loader.lengths[decisions])
        useful = segment_sum(objective.has_gradient(settings, minibatch).long(), token_offsets).nonzero().flatten()
        if not len(useful):
            useful = torch.arange(1)  # The gap is still measured, and Adam gets its zero gradient.
        scored_tokens = int(token_offsets.diff()[useful].sum())

        def loss_fn(scores: Scores, rows: Tensor) -> tuple[Tensor, Terms]:
            is_whole_minibatch = len(rows) == len(decisions)
            own = minibatch if is_whole_minibatch else minibatch[segment_elements(token_offsets, useful[rows])]
            own = own.to(learner.compute.device)
            loss = objective.loss(settings, scores, own, ratio_is_one=prepared.ratio_is_one)
            terms = dict(loss.terms)
            if loss.kl_to_old is not None:
                terms["approx_kl"] = loss.kl_to_old / scored_tokens
            if loss.clipped_tokens is not None:
                terms["clip_fraction"] = loss.clipped_tokens / len(minibatch)
            if check_gap and own.policy_gradient is not None:
                differences = scores.logprob.detach() - own.policy_gradient.sampler_logprobs
                terms[_GAP] = differences.abs().sum() / scored_tokens
            return loss.total, terms

        return learner.update(loader, decisions[useful], loss_fn, critic_only=critic_only, check=check_gap)

    def reference_logprobs(self, loader: MicrobatchLoader) -> Tensor | None:
        return self.learner.score(loader, reference=True).logprob if self.settings.keeps_reference else None


class Imitation(OnPolicy):
    """Supervised fine-tuning on the demonstrations of the environment's expert."""

    def __init__(self, config: Config, learner: Learner) -> None:
        super().__init__(config, learner)
        self.scoring = Scoring(entropy=bool(self.settings.entropy_coef))

    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        learner = self.learner
        passes = self.config.optim.epochs + (1 if self.settings.keeps_reference else 0)
        loader = learner.loader(batch, passes, learner.balance())
        inputs = objective.imitation_inputs(self.settings, batch.to(_HOST), self.reference_logprobs(loader))
        for decisions in learner.minibatches(loader):
            self.update(PreparedBatch(loader, inputs), decisions)
        return {}


class PolicyGradient(OnPolicy):
    """PPO, the group methods and distillation. They differ only in their advantages, and in their surrogate losses."""

    def __init__(self, config: Config, learner: Learner) -> None:
        super().__init__(config, learner)
        self.scoring = Scoring(config.rollout.temperature, bool(self.settings.entropy_coef), self.settings.critic)
        if self.settings.loss:
            ones = torch.ones(2, requires_grad=True)  # so that a mistake shows before anything is collected
            objective.own_loss(self.settings.loss)(ones, ones.detach(), -ones)

    def train_step(self, batch: Batch, step: int) -> dict[str, float]:
        on_policy = int(batch.decisions.version.min()) == step - 1
        prepared = self._prepare(batch, on_policy)
        critic_only = self._leaves_policy(batch, step)
        metrics: dict[str, float] = {}
        for index, decisions in enumerate(self.learner.minibatches(prepared.loader)):
            check_gap = partial(self._check_gap, metrics, on_policy) if index == 0 else None
            terms = self.update(prepared, decisions, critic_only=critic_only, check_gap=check_gap)
            if self._exceeds_target_kl(terms):
                break
        metrics |= diagnostics.of_targets(self.settings, batch, prepared.loss_inputs)
        if (logprobs := prepared.loader.own_sampler_logprobs()) is not None:  # Each rank has fetched only its own.
            metrics["entropy"] = -float(self.learner.sum_over_replicas(logprobs.double().sum())) / len(logprobs)
        return metrics

    def _leaves_policy(self, batch: Batch, step: int) -> bool:
        """Return whether the step trains at most the critic. Even with no gradient, Adam would move the policy on."""
        settings = self.settings
        if settings.critic and step <= self.config.optim.critic_only_steps:
            return True
        return objective.lacks_reward(settings, batch) and not objective.has_terms_beside_advantages(settings)

    def _prepare(self, batch: Batch, on_policy: bool) -> PreparedBatch:
        """Find the old and the reference log-probs, and the advantages. `on_policy` says that these weights sampled.

        In 16 bits the sampler rounds differently from the trainer, by more than a narrow clip allows. So the old
        log-probs come from:

            the sampler            in float32, or if older weights sampled
            the update itself      in 16 bits, if the step has only one update
            a pass of their own    in 16 bits with several updates, and to correct for the sampler

        That pass also gives the critic's values, if the engine has none.
        """
        settings, optim, learner = self.settings, self.config.optim, self.learner
        assert batch.tokens is not None
        rounds_differently = on_policy and learner.compute.dtype != torch.float32
        one_update = optim.epochs == 1 and (optim.minibatch_decisions or math.inf) >= len(batch.decisions)
        needs_old_pass = settings.corrects_for_sampler or (rounds_differently and not one_update)
        needs_values = settings.critic and batch.tokens.value is None

        passes = optim.epochs + sum((needs_old_pass or needs_values, settings.keeps_reference))
        on_host, tokens = batch.to(_HOST), batch.tokens.to(_HOST)
        loader = learner.loader(batch, passes, learner.balance(objective.in_flat_groups(settings, on_host)))
        if (logprobs := loader.own_sampler_logprobs()) is not None:
            tokens = replace(tokens, logprob=learner.sum_over_replicas(logprobs) if self._shares_logprobs else logprobs)
        before = learner.score(loader, values=needs_values) if needs_old_pass or needs_values else None
        if before is not None and needs_values:
            tokens = replace(tokens, value=before.value)
        old_logprobs = before.logprob if before is not None and needs_old_pass else None
        on_host = replace(on_host, tokens=tokens)
        inputs = objective.loss_inputs(settings, on_host, old_logprobs, self.reference_logprobs(loader))
        return PreparedBatch(loader, inputs, ratio_is_one=rounds_differently and one_update)

    @property
    def _shares_logprobs(self) -> bool:
        """Whether one rank's log-probs change the advantages, which all ranks must agree on."""
        settings = self.settings
        penalises_reward = settings.keeps_reference and settings.kl_in == "reward"
        return settings.corrects_for_sampler or penalises_reward or settings.advantage == "teacher"

    def _exceeds_target_kl(self, terms: Terms) -> bool:
        """Return, alike on every rank, whether an update's mini-batch showed that the policy has moved far enough."""
        if self.settings.target_kl is None:
            return False
        return self._over_ranks(terms.get("approx_kl")) > self.settings.target_kl

    def _check_gap(self, metrics: dict[str, float], on_policy: bool, terms: Terms) -> None:
        """Move the gap from `terms` to `metrics`, and stop the run if the sampler and the trainer disagree.

        A gap that is not finite is no disagreement. Its update has no finite gradient either, and is skipped.
        """
        gap = metrics[_GAP] = self._over_ranks(terms.pop(_GAP, None))
        limit = self.config.trainer.max_logprob_gap
        if on_policy and math.isfinite(gap) and gap > limit:
            raise RunError(
                f"the sampler and the trainer disagree: their log-probs differ by {gap:.3g} a token, over "
                f"trainer.max_logprob_gap={limit}. No update was made. Try trainer.precision=float32."
            )

    def _over_ranks(self, own_share: Tensor | None) -> float:
        """Add up a term, which a rank that had no work lacks."""
        share = torch.zeros((), device=self.learner.compute.device) if own_share is None else own_share.clone()
        return ranks.all_reduce_sum(share).item()
