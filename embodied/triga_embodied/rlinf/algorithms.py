"""RLinf's algorithms, and the batches that they train on, as Triga's."""

import math

from triga.converting import Ours
from triga_embodied.rlinf import keys
from triga_embodied.rlinf.keys import MODEL, OPTIM, TRAIN
from triga_embodied.rlinf.policies import OPENPI, published
from triga_embodied.rlinf.settings import Settings
from triga_envs import UserError

_LEVELS = {"token_level": "token", "action_level": "action", "chunk_level": "decision"}
_OF_POLICY_GRADIENTS = (
    "algorithm.clip_ratio_c|algorithm.clip_ratio_low|algorithm.clip_ratio_high|algorithm.filter_rewards|"
    "algorithm.adv_type|algorithm.reward_type|algorithm.logprob_type|algorithm.entropy_type|"
    "algorithm.gae_lambda|algorithm.value_clip|algorithm.huber_delta|algorithm.gamma|"
    "algorithm.entropy_bonus|algorithm.rewards_*_bound|algorithm.normalize_advantages|"
    f"{OPTIM}value_lr|{OPTIM}critic_warmup_steps"
)


def convert(rlinf: Settings, ours: Ours) -> Ours:
    """Return the algorithm's settings, given the policy's and those of `keys.ANY_JOB`."""
    loss = rlinf.take("algorithm.loss_type")
    if str(loss) not in _LOSSES:
        raise UserError(f"Triga lacks RLinf's algorithm {loss} for robots. It has: {', '.join(_LOSSES)}.")
    own = _batch(rlinf, ours)
    own |= _LOSSES[loss](rlinf, ours | own)
    rlinf.dismiss(_OF_POLICY_GRADIENTS, "This algorithm does not use these")
    replays = "algorithm.updates_per_decision" in own  # RLinf's schedule then counts updates, and not steps.
    return own | _schedule(rlinf, rlinf.given.get("algorithm.update_epoch", 1) if replays else 1)


def _batch(rlinf: Settings, ours: Ours) -> Ours:
    """With `auto_reset`, RLinf collects for a fixed time. Without it, each environment gives one episode a round."""
    limit, rounds = ours["env.train_max_steps"], rlinf.take_count(TRAIN + "rollout_epoch", 1)
    size, never_ends = rlinf.given.get("algorithm.group_size", 1), rlinf.take(TRAIN + "ignore_terminations", False)
    rlinf.require(TRAIN + "group_size", size, instead=f"A group shares its start here. Add {TRAIN}group_size={size}.")
    past_success = rlinf.take("algorithm.bootstrap_type", "standard", among=("standard", "always")) == "always"
    if rlinf.take(TRAIN + "auto_reset", False):
        ending = "never" if never_ends else "truncate" if past_success else "terminate"
        return {
            "rollout.horizon": rlinf.take_count(TRAIN + "max_steps_per_rollout_epoch") * rounds,
            "env.early_end": ending,
        }
    rlinf.require(TRAIN + "max_steps_per_rollout_epoch", limit, instead=f"Without auto_reset it must be {limit}.")
    if ours["env.num_envs"] % size:
        raise UserError(f"{TRAIN}total_num_envs={ours['env.num_envs']} is no multiple of algorithm.group_size={size}.")
    groups = ours["env.num_envs"] * rounds // size
    return {"rollout.groups": groups, "env.early_end": "never" if never_ends else "terminate"}


def _decisions_a_step(ours: Ours) -> int:
    """Count them as RLinf does, with the padding after an episode's end."""
    if horizon := ours.get("rollout.horizon"):
        return ours["env.num_envs"] * math.ceil(horizon / ours["env.chunk"])
    episodes = ours["rollout.groups"] * ours.get("rollout.group_size", 1)
    return episodes * math.ceil(ours["env.train_max_steps"] / ours["env.chunk"])


def _policy_gradient(rlinf: Settings, ours: Ours) -> Ours:
    estimator = rlinf.take("algorithm.adv_type", among=("gae", "grpo"))
    own = rlinf.take_each(keys.POLICY_GRADIENT) | {"algorithm": "ppo" if estimator == "gae" else "grpo"}
    own["algorithm.ratio"] = _LEVELS[rlinf.take("algorithm.logprob_type", among=_LEVELS)]
    own["algorithm.entropy_coef"] = _entropy_coef(rlinf, ours)
    if ours["policy"] == "groot":  # For its other models, only RLinf's asynchronous worker passes this on.
        own["algorithm.dual_clip"] = rlinf.take("algorithm.clip_ratio_c", 3.0)
    own["algorithm.aggregation"] = "mean"
    if "rollout.groups" in ours and ours["env.early_end"] != "never":
        own |= {"algorithm.aggregation": "episode_mean", "optim.fixed_updates": True}
        _note_weighting(rlinf, ours, own)
    own |= _filter(rlinf, own)
    return own | (_critic(rlinf, ours | own) if estimator == "gae" else {})


def _note_weighting(rlinf: Settings, ours: Ours, own: Ours) -> None:
    reasons = ["RLinf's weights for episodes sum to 1 over a mini-batch on average, and here they do so exactly"]
    if ours["env.chunk"] > 1 and rlinf.given.get("algorithm.reward_type") == "chunk_level":
        reasons.append("RLinf also scores the actions of a last chunk that come after the episode's end")
    if own["algorithm.entropy_coef"]:
        reasons.append("RLinf's entropy bonus does not weigh episodes equally")
    rlinf.note(TRAIN + "auto_reset", False, "; ".join(reasons))


def _entropy_coef(rlinf: Settings, ours: Ours) -> float:
    """RLinf may sum the entropy over an action or a chunk, where ours is a mean. A flow's is a mean there too."""
    level = rlinf.take("algorithm.entropy_type", "token_level", among=_LEVELS)
    dimensions = rlinf.given.get(MODEL + "action_dim", 7)
    summed = {"token_level": 1, "action_level": dimensions, "chunk_level": dimensions * ours["env.chunk"]}[level]
    return rlinf.take("algorithm.entropy_bonus", 0.0) * (1 if "policy.denoise_steps" in ours else summed)


def _filter(rlinf: Settings, own: Ours) -> Ours:
    """Bounds are left out where they drop just the groups that all fail or all succeed, which have no advantage."""
    if not rlinf.take("algorithm.filter_rewards", False):
        return {}
    size, pay = own["rollout.group_size"], rlinf.given.get(TRAIN + "reward_coef")
    if own["algorithm"] != "grpo" or not pay or own["algorithm.aggregation"] != "episode_mean":
        raise UserError("algorithm.filter_rewards=True is carried over only for GRPO, where success alone pays.")
    low, high = (rlinf.take(f"algorithm.rewards_{end}_bound", 0.0) / pay for end in ("lower", "upper"))
    return {
        "algorithm.min_group_return": low if low > 1 / size else None,
        "algorithm.max_group_return": high if high < 1 - 1 / size else None,
    }


def _critic(rlinf: Settings, ours: Ours) -> Ours:
    own = rlinf.take_each(keys.CRITIC)
    own["algorithm.credit"] = _LEVELS[rlinf.take("algorithm.reward_type", among=("action_level", "chunk_level"))]
    own["algorithm.at_time_limit"] = "bootstrap" if "rollout.horizon" in ours else "zero"
    if updates := rlinf.take(OPTIM + "critic_warmup_steps", 0):
        a_step = ours["optim.epochs"] * math.ceil(_decisions_a_step(ours) / ours["optim.minibatch_decisions"])
        own["optim.critic_only_steps"] = steps = math.ceil(updates / a_step)
        if steps * a_step != updates:
            rlinf.note(OPTIM + "critic_warmup_steps", updates, f"whole steps make it {steps * a_step} updates")
    if "rollout.horizon" in ours and ours["env.early_end"] == "terminate":
        rlinf.note("algorithm.bootstrap_type", "standard", "RLinf bootstraps past a success in the last chunk of all")
    whitening = (
        "RLinf whitens advantages on each rank, by their sample deviation plus 1e-5. Triga takes the whole batch"
    )
    rlinf.note("algorithm.adv_type", "gae", f"{whitening}, and trains only the critic on one with no reward")
    return own


def _asynchronous(rlinf: Settings, ours: Ours) -> Ours:
    own = _policy_gradient(rlinf, ours)
    rlinf.require("algorithm.normalize_advantages", True, instead="Triga whitens a critic's advantages once.")
    if rlinf.given.get("algorithm.staleness_threshold") is None:
        rlinf.note("algorithm.staleness_threshold", None, "lag always has a bound here, and run.max_lag=1 is taken")
    threshold = rlinf.take("algorithm.behave_weight_threshold")
    reason = (
        "RLinf interpolates its proximal policy and drops what weighs more than this. Triga scores that policy, and "
        "caps the weight"
    )
    rlinf.note("algorithm.behave_weight_threshold", threshold, reason)
    return own | {
        "algorithm.dual_clip": rlinf.given.get("algorithm.clip_ratio_c", 3.0),
        "algorithm.importance_cap": threshold,
        "run.max_lag": rlinf.take("algorithm.staleness_threshold", 1),
    }


def _from_replay(rlinf: Settings, ours: Ours, updates: int) -> Ours:
    rlinf.require("algorithm.group_size", 1)
    if sizes := rlinf.matching("algorithm.replay_buffer.*_size"):
        for key in sizes:
            rlinf.take(key)
        shown = ",".join(map(str, sizes.values()))
        rlinf.note("algorithm.replay_buffer.*_size", shown, "set replay.limit_gb and replay.start_decisions instead")
    is_asynchronous = rlinf.take("runner.enable_decoupled_mode", False) or "async" in rlinf.file.stem
    if is_asynchronous:
        rlinf.note("algorithm.update_epoch", updates, "RLinf's asynchronous learner runs freely. Here it keeps pace")
        rlinf.take("runner.weight_sync_interval")
    else:
        reason = "this is taken to be a job of run_embodiment.sh. For one of run_async.sh, set run.max_lag=1"
        rlinf.note("algorithm.update_epoch", updates, reason)
    return {"algorithm.updates_per_decision": updates / _decisions_a_step(ours), "run.max_lag": int(is_asynchronous)}


def _sac(rlinf: Settings, ours: Ours) -> Ours:
    own = rlinf.take_each(keys.SAC) | _from_replay(rlinf, ours, rlinf.take("algorithm.update_epoch", 1))
    same = {"algorithm.target_update_freq": 1, "algorithm.target_update_type": "all", OPTIM + "weight_decay": 0}
    same |= {"algorithm.critic_subsample_size": 0, "algorithm.entropy_tuning.optim.lr": own["optim.value_lr"]}
    for key, value in same.items():
        rlinf.require(key, value)
    for key in rlinf.matching("actor.critic_optim.lr_scheduler|algorithm.entropy_tuning.optim.lr_scheduler"):
        rlinf.require(key, "torch_constant", "constant")
    for key, norm in rlinf.matching("actor.critic_optim.clip_grad|algorithm.entropy_tuning.optim.clip_grad").items():
        rlinf.note(key, rlinf.take(key, norm), "one optim.max_grad_norm clips the whole gradient")
    rlinf.note(
        "algorithm.entropy_tuning.alpha_type", rlinf.take("algorithm.entropy_tuning.alpha_type"), "it is exp here"
    )

    rlinf.require(MODEL + "q_head_type", "default", instead="Triga lacks CrossQ.")
    steers = rlinf.take(OPENPI + "use_dsrl", False)
    if (chunk := ours["env.chunk"]) > 1:
        reason = "counts only a chunk's first reward" if steers else "discounts once a chunk"
        rlinf.note(MODEL + "num_action_chunks", chunk, f"RLinf {reason}. Triga counts and discounts each step's")
    dimensions = rlinf.take(OPENPI + "dsrl_action_noise_dim", 32) if steers else rlinf.given[MODEL + "action_dim"]
    entropy = rlinf.take("algorithm.entropy_tuning.target_entropy", -float(dimensions))
    target = rlinf.take("algorithm.agg_q", "min", among=("min", "mean"))
    if target == "mean":
        rlinf.note("algorithm.agg_q", target, "each target takes one critic at random, whose expectation is that mean")
    own |= {
        "algorithm": "dsrl" if steers else "sac",
        "algorithm.target_entropy": entropy / dimensions,
        "algorithm.target_critics": 1 if target == "mean" else 2,
        "algorithm.actor_value": rlinf.take("algorithm.actor_agg_q", target, among=("min", "mean")),
    }
    return own | (_steering(rlinf) if steers else {})


def _steering(rlinf: Settings) -> Ours:
    own = {"algorithm.critics": rlinf.take(OPENPI + "dsrl_num_q_heads", 10), "policy.steer_bound": 1}
    own["algorithm.critic_width"] = max(rlinf.take(OPENPI + "dsrl_hidden_dims", [128]), default=128)
    rlinf.take_under(OPENPI + "dsrl_")
    rlinf.note(
        OPENPI + "dsrl_*", "...", "Triga's actor has an encoder of its own, and steers only the robot's dimensions"
    )
    if waiting := rlinf.take("algorithm.train_actor_steps"):
        rlinf.note("algorithm.train_actor_steps", waiting, "the actor trains from the first update")
    return own


def _dagger(rlinf: Settings, ours: Ours) -> Ours:
    own = rlinf.take_each(keys.DAGGER) | _from_replay(rlinf, ours, rlinf.take("algorithm.update_epoch", 1))
    rlinf.require("algorithm.dagger.beta_schedule", "exponential")
    rlinf.require("algorithm.dagger.only_save_expert", False)
    teacher = rlinf.take("rollout.expert_model.model_path")
    if weights := rlinf.take("runner.expert_ckpt_path"):
        if ours["policy"] == "mlp":
            rlinf.note("runner.expert_ckpt_path", weights, "teacher.path must be an export of one of Triga's policies")
        teacher = f"{teacher}+{weights}" if teacher else weights
    return own | {"algorithm": "dagger", "teacher.path": teacher and published(str(teacher))}


def _schedule(rlinf: Settings, ticks_a_step: int) -> Ours:
    shape = rlinf.take(OPTIM + "lr_scheduler", "constant", among=("constant", "torch_constant", "cosine"))
    rlinf.require(OPTIM + "num_cycles", 0.5)
    own = {"optim.warmup_steps": math.ceil(max(0, rlinf.take(OPTIM + "lr_warmup_steps", 0)) / ticks_a_step)}
    length, floor = rlinf.take(OPTIM + "total_training_steps"), rlinf.take(OPTIM + "min_lr_rate", 0.0)
    if shape == "cosine":
        length = length and math.ceil(length / ticks_a_step)
        own |= {"optim.decay": "cosine", "optim.decay_steps": length, "optim.final_lr_fraction": floor}
    return own


_LOSSES = {
    "actor": _policy_gradient,
    "actor_critic": _policy_gradient,
    "decoupled_actor_critic": _asynchronous,
    "embodied_sac": _sac,
    "embodied_dagger": _dagger,
}
