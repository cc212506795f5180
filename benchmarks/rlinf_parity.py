"""Converts each of RLinf's embodied configs, and compares the gradients of its policy gradients with ours.

usage: .venv/bin/python benchmarks/rlinf_parity.py CHECKOUT [--figures FILE]

CHECKOUT is a clone of github.com/RLinf/RLinf, whose own workers' methods are run. Both sides get the same rewards,
values and log-probs. `--figures` writes the converted settings that tests/embodied/test_rlinf.py holds the recipes to.
"""

import argparse
import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from inspect import unwrap
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from triga.algorithms import advantages, objective
from triga.batch import ActionTable, Batch, DecisionTable, EpisodeTable, TokenTable
from triga.config import Config, recipes
from triga.config.algorithm import OnPolicyConfig
from triga.training.loader import Scores
from triga_embodied.rlinf.recipe import as_ours, convert
from triga_embodied.rlinf.settings import Settings
from triga_envs import End, UserError

ENVS, DECISIONS, LIMIT = 64, 6, 1e-5
SIMULATORS = ("libero", "maniskill", "metaworld", "behavior")
COMPARED = ("policy", "env", "algorithm", "optim", "rollout", "eval.temperature", "eval.protocol")
LOCAL_FILES = ("env.plugin", "env.instructions")


@dataclass(frozen=True)
class Rollout:
    """What RLinf collects in one round. Columns begin with [decisions, environments], and most go on with actions."""

    ran: Tensor
    succeeded: Tensor
    timed_out: Tensor
    rewards: Tensor
    values: Tensor
    """It has one more decision."""
    final_values: Tensor
    """[decisions, environments]: the value of the last observation of an episode that ends in this chunk."""
    logprobs: Tensor
    scores: dict[str, Tensor]
    """The trainer's log-probs, values and entropies, whose gradients are compared."""


def draw(theirs: DictConfig, *, mid_chunk: bool) -> Rollout:
    torch.manual_seed(0)
    chunk, dimensions = theirs.actor.model.num_action_chunks, theirs.actor.model.action_dim
    shape, ends_at_success = (DECISIONS, ENVS, chunk), not theirs.env.train.ignore_terminations
    chances = torch.linspace(0.1, 0.5, ENVS)[:, None] ** 2
    succeeded, timed_out = torch.zeros(2, *shape, dtype=torch.bool)
    step = torch.randint(chunk, shape[:2]) if mid_chunk else torch.full(shape[:2], chunk - 1)
    succeeded.scatter_(2, step[..., None], (torch.rand(*shape[:2], 1) < chances) & ends_at_success)
    timed_out[3 if theirs.env.train.auto_reset else -1, :, -1] = True
    timed_out &= ~succeeded
    ran, rewards = torch.ones(shape, dtype=torch.bool), torch.rand(shape)
    if not theirs.env.train.auto_reset:
        by_step = succeeded.transpose(1, 2).flatten(0, 1).long()
        ran = (by_step.cumsum(0) - by_step == 0).unflatten(0, (DECISIONS, chunk)).transpose(1, 2)
        succeeded = succeeded & ran
        rewards = succeeded.float()

    values = torch.rand(DECISIONS + 1, ENVS, 1 if theirs.algorithm.reward_type == "chunk_level" else chunk)
    logprobs = -torch.rand(*shape, dimensions)
    tokens_in_unit = {"token_level": 1, "action_level": dimensions}.get(
        theirs.algorithm.logprob_type, logprobs[0, 0].numel()
    )
    scores = {
        "logprobs": logprobs + 0.5 * torch.randn_like(logprobs) / tokens_in_unit**0.5,
        "values": values[:-1] + 0.3 * torch.randn_like(values[:-1]),
        "entropy": torch.rand_like(logprobs),
    }
    scores = {name: score.requires_grad_() for name, score in scores.items()}
    return Rollout(ran, succeeded, timed_out, rewards, values, torch.rand(shape[:2]), logprobs, scores)


def their_loss(theirs: DictConfig, rollout: Rollout) -> Tensor:
    from rlinf.workers.actor import embodied_fsdp_actor_worker as module
    from rlinf.workers.env.env_worker import EnvWorker

    actor, losses = module.EmbodiedFSDPActor, []
    dones, scores = rollout.succeeded | rollout.timed_out, rollout.scores
    paid = rollout.rewards * (1 if theirs.env.train.auto_reset else theirs.env.train.get("reward_coef", 1))
    bootstrap = partial(unwrap(EnvWorker.compute_bootstrap_rewards), SimpleNamespace(cfg=theirs))
    rewards = [
        bootstrap(
            SimpleNamespace(rewards=paid[at], dones=dones[at], truncations=rollout.timed_out[at]), final[:, None], None
        )
        for at, final in enumerate(rollout.final_values)
    ]
    outputs = {"logprobs": scores["logprobs"].flatten(0, 1).flatten(1), "values": scores["values"].flatten(0, 1)}
    outputs["entropy"] = scores["entropy"].flatten(0, 1).flatten(1)
    if theirs.actor.model.model_type in ("openpi", "gr00t_n1d7"):  # Its flows give one mean for each decision.
        outputs["entropy"] = outputs["entropy"].mean(1, keepdim=True)
    worker: Any = SimpleNamespace(
        cfg=theirs,
        device="cpu",
        model=lambda **_: outputs | {"prev_logprobs": rollout.logprobs.flatten(0, 1).flatten(1)},
        amp_context=nullcontext(),
        before_micro_batch=lambda *_, **__: nullcontext(),
        grad_scaler=SimpleNamespace(scale=lambda loss: SimpleNamespace(backward=lambda: losses.append(loss))),
        **{"optimizer_steps": 0, "critic_warmup_steps": 0, "gradient_accumulation": 1, "enable_sft_co_train": False},
    )
    collected = {"rewards": torch.stack(rewards), "dones": torch.cat([torch.zeros_like(dones[:1]), dones])}
    collected |= {"prev_values": rollout.values, "prev_logprobs": rollout.logprobs.flatten(2)}
    worker.rollout_batch = actor._process_received_rollout_batch(worker, collected)
    policy_loss = module.policy_loss
    if theirs.algorithm.loss_type.startswith("decoupled"):  # The asynchronous worker adds this to the same call.
        policy_loss = partial(policy_loss, clip_ratio_c=theirs.algorithm.clip_ratio_c)
    with (
        patch.multiple(module, compute_rollout_metrics=lambda _: {}, policy_loss=policy_loss),
        patch.object(module.Worker, "torch_platform", SimpleNamespace(current_device=lambda: "cpu"), create=True),
    ):
        unwrap(actor.compute_advantages_and_returns)(worker)
        rows = {name: column[:DECISIONS].flatten(0, 1) for name, column in worker.rollout_batch.items()}
        actor.train_micro_batch(worker, rows, {}, is_last=True)
    return losses[0]


def our_loss(config: Config, rollout: Rollout) -> Tensor:
    settings = config.algorithm
    assert isinstance(settings, OnPolicyConfig)
    ran, dimensions = rollout.ran.transpose(0, 1), rollout.logprobs.shape[-1]

    def of_tokens(column: Tensor) -> Tensor:
        column = column if column.dim() == 4 else column[..., None]
        return column.expand_as(rollout.logprobs).transpose(0, 1)[ran].flatten()

    actions = ran.sum(2)[ran.any(2)]
    batch = Batch(
        episodes=_episodes(config, rollout),
        decisions=DecisionTable(actions, torch.zeros_like(actions)),
        actions=ActionTable(torch.full((int(ran.sum()),), dimensions), rollout.rewards.transpose(0, 1)[ran]),
        tokens=TokenTable(of_tokens(rollout.logprobs), of_tokens(rollout.values[:-1])),
        inputs={},
    )
    inputs = objective.normalize_weights(settings, objective.loss_inputs(settings, batch, None, None), 0)
    return objective.loss(settings, Scores(*map(of_tokens, rollout.scores.values())), inputs).total


def _episodes(config: Config, rollout: Rollout) -> EpisodeTable:
    rows = []
    success = End.TRUNCATED if getattr(config.env, "early_end", None) == "truncate" else End.TERMINATED
    for env in range(ENVS):
        begun = 0
        for at in rollout.ran[:, env].any(1).nonzero().flatten().tolist():
            end = (
                success
                if rollout.succeeded[at, env].any()
                else End.TRUNCATED
                if rollout.timed_out[at, env].any()
                else End.OPEN
            )
            if end != End.OPEN or at == DECISIONS - 1:
                after = {End.TRUNCATED: rollout.final_values[at, env], End.OPEN: rollout.values[-1, env, 0]}
                rows.append((at + 1 - begun, env // config.rollout.group_size, int(end), float(after.get(end, 0))))
                begun = at + 1
    lengths, groups, ends, bootstrap = map(torch.tensor, zip(*rows, strict=True))
    return replace(EpisodeTable.blank(lengths, torch.arange(len(rows))), group=groups, end=ends, bootstrap=bootstrap)


def gap(theirs: DictConfig, config: Config, *, mid_chunk: bool = False) -> float:
    """Return the largest difference in any score's gradient, as a share of that gradient's largest element."""
    rollout = draw(theirs, mid_chunk=mid_chunk)
    leaves = list(rollout.scores.values())
    both = [
        torch.autograd.grad(loss, leaves, materialize_grads=True)
        for loss in (their_loss(theirs, rollout), our_loss(config, rollout))
    ]
    assert both[0][0].any()
    return max(float((a - b).abs().max() / a.abs().max().clamp(min=1e-30)) for a, b in zip(*both, strict=True))


def shortened(file: Path) -> DictConfig:
    """Return one of RLinf's configs, for a single round of short episodes."""
    theirs = OmegaConf.create()
    for key, value in Settings(file, []).given.items():
        OmegaConf.update(theirs, key, value)
    theirs.env.train.rollout_epoch = 1
    theirs.env.train.max_episode_steps = DECISIONS * theirs.actor.model.num_action_chunks
    return theirs


def converted(checkout: Path) -> dict[Path, Config]:
    """Convert the configs for the simulators that Triga has, and say why any is refused."""
    configs = {}
    for file in sorted((checkout / "examples/embodiment/config").glob("*.yaml")):
        if file.name.startswith(SIMULATORS):
            with tempfile.NamedTemporaryFile("w", suffix=".yaml") as recipe:
                try:
                    Path(recipe.name).write_text(convert(str(file), []).text)
                    configs[file] = recipes.build(recipe.name)
                except UserError as error:
                    print(f"refused {file.stem}: {str(error).splitlines()[0][:110]}")
    return configs


def figures(file: Path) -> dict[str, Any]:
    """Return the converted settings that the result depends on, but for those that name a local file."""
    ours = as_ours(Settings(file, []))
    compared = (key for key in sorted(ours) if key.startswith(COMPARED) and key not in LOCAL_FILES)
    return {key: ours[key] for key in compared if ours[key] is not None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--figures", type=Path)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    sys.path.insert(0, str(options.checkout))
    configs = converted(options.checkout)
    print(f"{len(configs)} configs convert.\n")

    def rlinfs_whitening(values: Tensor) -> Tensor:
        return (values - values.mean()) / (values.std() + 1e-5)

    print("| Config | As converted | With RLinf's whitening | And with ends inside a chunk |\n|---|---|---|---|")
    agreeing: Counter[bool] = Counter()
    for file, config in configs.items():
        if config.algorithm.family == "policy gradient":
            theirs = shortened(file)
            gaps = [gap(theirs, config)]
            with patch.object(advantages, "whiten", rlinfs_whitening):
                gaps += [gap(theirs, config), gap(theirs, config, mid_chunk=not theirs.env.train.auto_reset)]
            agreeing[gaps[1] < LIMIT] += 1
            print(f"| {file.stem} | {' | '.join(f'{each:.0e}' for each in gaps)} |")
    print(f"\n{agreeing[True]} of {agreeing.total()} agree to {LIMIT} with RLinf's whitening.")
    if options.figures:
        wanted = json.loads(options.figures.read_text())
        found = {file.stem: figures(file) for file in configs if file.stem in wanted}
        lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in found.items())
        options.figures.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    raise SystemExit(agreeing[False] > 0)


if __name__ == "__main__":
    main()
