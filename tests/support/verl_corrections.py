"""Where verl is installed: prints how far Triga's gradient is from verl's, under each correction for whole episodes."""

import json
from dataclasses import replace

import torch
from omegaconf import OmegaConf
from torch.nn.utils.rnn import pad_sequence
from verl.trainer.ppo.core_algos import compute_policy_loss_vanilla
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from batches import make_batch
from triga.algorithms import objective
from triga.config.algorithm import PRESETS
from triga.training.loader import Scores

LENGTHS = [3, 5, 2, 7, 4, 6, 1, 8]
CASES = {
    "weights": ({"importance_cap": 1.2, "importance_by_episode": True}, {"rollout_is": "sequence"}),
    "products": ({"keep_ratios": [0.8, 1.6], "keep_ratios_per_token": False}, {"rollout_rs": "seq_sum_k1"}),
    "means": ({"keep_ratios": [0.95, 1.1]}, {"rollout_rs": "seq_mean_k1"}),
    "both": ({"importance_cap": 1.2, "keep_ratios": [0.95, 1.1]}, {"rollout_is": "token", "rollout_rs": "seq_mean_k1"}),
    "cut off": ({"mask_cut_off": True}, {}),
}


def padded(tokens):
    return pad_sequence(tokens.split(LENGTHS), batch_first=True)


def error(ours, theirs, aggregation, mode):
    batch, is_cut = make_batch([[[length]] for length in LENGTHS]), torch.tensor(LENGTHS) > 6
    batch = replace(batch, episodes=replace(batch.episodes, measures={"cut_off": is_cut}))
    sampler, old = batch.tokens.logprob, batch.tokens.logprob + batch.tokens.value
    new = (old + 0.3 * torch.arange(len(old)).sin()).requires_grad_()
    plain = replace(PRESETS["grpo"], aggregation=aggregation, dual_clip=3.0, clip_low=0.2, clip_high=0.2)
    settings = replace(plain, **ours)
    inputs = objective.normalize_weights(settings, objective.loss_inputs(settings, batch, old, None), 0)
    (gradient,) = torch.autograd.grad(objective.loss(settings, Scores(new, None, None), inputs).total, new)

    low, high = settings.keep_ratios or (1, 1)
    mask = padded(torch.ones_like(old)) * ~(is_cut[:, None] & settings.mask_cut_off)
    weights, mask, _ = compute_rollout_correction_and_rejection_mask(
        padded(old),
        padded(sampler),
        mask,
        rollout_is_threshold=1.2,
        rollout_rs_threshold=f"{1 / high}_{1 / low}",
        **theirs,
    )
    assert (0 < mask.sum() < len(old)) == ("importance_by_episode" not in ours)
    advantages = objective.loss_inputs(plain, batch, old, None).policy_gradient.advantages
    clips = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.2, "clip_ratio_c": 3.0}
    config, weights = (
        OmegaConf.create(clips | {"global_batch_info": {}}),
        weights and weights.batch["rollout_is_weights"],
    )
    loss, _ = compute_policy_loss_vanilla(padded(old), padded(new), padded(advantages), mask, mode, config, weights)
    (expected,) = torch.autograd.grad(loss, new)
    return float((gradient - expected).norm() / expected.norm())


MODES = {"mean": "token-mean", "episode_mean": "seq-mean-token-mean"}
print(json.dumps({f"{name}, {mode[0]}": error(*case, *mode) for name, case in CASES.items() for mode in MODES.items()}))
