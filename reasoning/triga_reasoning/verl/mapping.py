"""verl's settings as Triga's."""

import math
import os
from typing import Any

from triga.converting import Ours
from triga_envs import UserError
from triga_reasoning.verl import agents
from triga_reasoning.verl.launch import VerlLaunch
from triga_reasoning.verl.settings import ACTOR, MICRO_BATCHES, MODEL, ROLLOUT, Settings
from triga_reasoning.verl.unknown import shown

_ANY_TRAINER = {
    "data.train_files": ("data.train", "~/data/rlhf/gsm8k/train.parquet"),
    "data.val_files": ("data.eval", None),
    "data.apply_chat_template_kwargs.enable_thinking": ("policy.thinking", None),
}
"""For each of verl's keys that means the same here: our key, and verl's default where that is not ours."""
_RL = {
    "data.train_batch_size": ("rollout.groups", 1024),
    "data.max_prompt_length": ("data.max_prompt_tokens", 512),
    "data.max_response_length": ("rollout.max_new_tokens", 512),
    "data.shuffle": ("rollout.shuffle", True),
    "data.prompt_key": ("data.question_key", None),
    "data.image_key": ("data.image_key", None),
    "data.seed": ("run.seed", None),
    ACTOR + "grad_clip": ("optim.max_grad_norm", 1.0),
    ACTOR + "ppo_epochs": ("optim.epochs", 1),
    ACTOR + "entropy_coeff": ("algorithm.entropy_coef", 0.0),
    ROLLOUT + "n": ("rollout.group_size", 1),
    ROLLOUT + "temperature": ("rollout.temperature", 1.0),
    "trainer.val_before_train": ("run.eval_at_start", None),
    "trainer.max_actor_ckpt_to_keep": ("run.keep_checkpoints", 1_000_000),
}
_SFT = {
    "data.train_batch_size": ("rollout.groups", 256),
    "data.max_length": ("data.max_prompt_tokens", 1024),
    "optim.clip_grad": ("optim.max_grad_norm", 1.0),
    "trainer.seed": ("run.seed", 1),
    "trainer.max_ckpt_to_keep": ("run.keep_checkpoints", 1_000_000),
}
VERLS_KEYS = {ours: key for key, (ours, _) in (_ANY_TRAINER | _RL).items()} | {
    "engine.tensor_parallel": ROLLOUT + "tensor_model_parallel_size",
    "cluster.gpus_per_node": "trainer.n_gpus_per_node",
    "cluster.nodes": "trainer.nnodes",
    "reward.overlong_tokens": "reward.reward_kwargs.overlong_buffer_cfg.len",
    "optim.minibatch_decisions": ACTOR + "ppo_mini_batch_size",
}
"""Where some of our keys come from, for the message if Triga refuses their values."""

_ESTIMATORS = {
    "grpo": "grpo",
    "gae": "ppo",
    "rloo": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "dr_grpo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "gpg": "grpo",
}
_REWARD_IS_ADVANTAGE_ALONE = ("grpo", "grpo_vectorized", "gpg", "rloo", "reinforce_plus_plus_baseline")
"""The estimators under which verl gives a group of one a baseline of 0."""
_LOSSES = ("vanilla", "gspo", "cispo", "geo_mean", "sapo", "gpg")
_AGGREGATIONS = {"token-mean": "mean", "seq-mean-token-mean": "episode_mean", "seq-mean-token-sum-norm": "constant"}
_DIVERGENCES = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_DIVERGENCES |= {f"{name}+": "k2" for name in _DIVERGENCES}  # Those have another value, but the gradient of k2.
_SPREAD = {"tensor_model": "tensor", "pipeline_model": "pipeline", "context": "context", "expert_model": "expert"}
_ENDLESS_ROUNDS = 100
_OTHER_JOBS = {
    "*sandbox_fusion.url": ("a sandbox", "Call it from a reward.function"),
    "*function_tool_path": ("decorated functions as tools", "List the plain functions in the recipe's `tools`"),
    "*interaction_config_path": ("a simulated user", "Write it as a TextEnv, for env=text"),
    "*agent_loop_config_path": ("an agent loop of its own", "Write it as a harness, for env=agent"),
    "data.custom_cls.path": ("a data set's own class", "Write its rows to a file"),
}
"""For the keys that make a job of another kind: what they ask for, and how Triga does that."""
_SHORTEST_SECRET = 8


def convert(verl: Settings, launch: VerlLaunch) -> Ours:
    """Take what can be carried over. A value of None leaves our default."""
    is_sft = launch.trainer.endswith("sft")
    ours = verl.take_each(_ANY_TRAINER) | _model(verl, "model." if is_sft else MODEL)
    ours |= _fine_tuning(verl, launch) if is_sft else _reinforcement(verl, launch, bool(ours.get("policy.lora_rank")))
    return ours | _logging(verl, *(("gsm8k-sft", "test") if is_sft else ("verl_examples", "gsm8k")))


def _reinforcement(verl: Settings, launch: VerlLaunch, has_lora: bool) -> Ours:
    _refuse_other_jobs(verl)
    ours = verl.take_each(_RL)
    if verl.take("data.filter_overlong_prompts", False):
        ours["run.allow"] = ["partial_eval"]
    ours |= _advantages(verl, ours["rollout.group_size"]) | _penalty(verl) | _reward(verl)
    ours |= agents.reward_model(verl, ours) | agents.turns(verl)
    _note_other_gradients(verl, ours)
    ours |= _loss(verl, ours["algorithm"]) | _optimizer(verl, ACTOR + "optim.", lr=1e-6) | _length(verl, epochs=30)
    prompts = verl.take(ACTOR + "ppo_mini_batch_size", 256)
    ours["optim.minibatch_decisions"] = prompts * ours["rollout.group_size"] * ours.get("rollout.turns", 1)
    ours["trainer.microbatch_tokens"] = verl.take_if_known(ACTOR + "ppo_max_token_len_per_gpu")
    if launch.trainer == "fully_async":
        ours |= _asynchronous_length(verl, prompts)
    if launch.trainer in ("dapo", ""):  # verl's other trainers take these settings, and do nothing with them.
        ours |= _dynamic_sampling(verl, ours["rollout.groups"])
    ours |= _length_penalty(verl, launch, ours["rollout.max_new_tokens"]) | _evaluation(verl)
    has_critic = ours["algorithm"] == "ppo"
    ours |= _engine(verl) | _trainer(verl, launch, has_critic or has_lora)
    ours |= _cluster(verl, apart=launch.trainer in ("one_step_off", "fully_async"))
    spread, gpus = ours.get("engine.tensor_parallel", 1), ours["cluster.gpus_per_node"]
    if isinstance(gpus, int) and spread > gpus:
        reason = f"an engine lies inside one node here, so it takes {gpus} GPUs"
        verl.note(VERLS_KEYS["engine.tensor_parallel"], spread, reason, harmless=True)
        ours["engine.tensor_parallel"] = gpus
    return ours


def _refuse_other_jobs(verl: Settings) -> None:
    """Refuse what would otherwise become a job of one turn, marked by the maths grader."""
    for globs, (what, remedy) in _OTHER_JOBS.items():
        for key, value in verl.matching(globs).items():
            if value:
                raise UserError(
                    f"{key}={value} asks for {what}, which no recipe gets by itself. {remedy}. To convert the rest, "
                    f"add {key}=null to the command."
                )
            verl.take(key)


def _note_other_gradients(verl: Settings, ours: Ours) -> None:
    """Say where the recipe's gradient is not verl's, although the settings are carried over."""
    key, mode = ACTOR + "loss_agg_mode", verl.left.get(ACTOR + "policy_loss.loss_mode")
    aggregation = verl.left.get(key) or "token-mean"
    by_episode = mode in ("gspo", "sapo", "geo_mean")
    has_terms = ours["algorithm.entropy_coef"] or ours.get("algorithm.kl_in") == "loss"
    reasons = []
    if aggregation == "token-mean" and not by_episode:
        reasons.append("verl takes that mean within each micro-batch, and here it is over the whole mini-batch")
    if aggregation == "seq-mean-token-sum-norm" and not by_episode:
        reasons.append("verl sums over each micro-batch's responses, and here they are averaged, so the scale differs")
    if aggregation != "seq-mean-token-mean" and by_episode and has_terms:
        reasons.append(
            f"under {mode}, verl aggregates the KL and entropy terms so, and here they are means by response"
        )
    if aggregation != "token-mean" and ours["algorithm"] == "ppo":
        reasons.append("verl aggregates the value loss so too, and here that is a mean over all tokens")
    for reason in reasons:
        verl.note(key, aggregation, reason)
    for name, value in verl.matching(MICRO_BATCHES).items() if reasons else ():
        if "log_prob" not in name and name != ACTOR + "ppo_max_token_len_per_gpu":
            del verl.left[name]
            verl.note(name, shown(str(value)), "in verl it changes the tokens' weights, and here it would not")


def _fine_tuning(verl: Settings, launch: VerlLaunch) -> Ours:
    older = launch.trainer == "fsdp_sft"
    ours = verl.take_each(_SFT) | _length(verl, epochs=4) | _cluster(verl, apart=False)
    usual = {"betas": [0.9, 0.95], "warmup": 0.1, "decay": "cosine"} if older else {}
    ours |= _optimizer(verl, "optim.", lr=1e-5 if older else 1e-3, **usual)
    if not older or verl.take("data.multiturn.enable", False):
        ours["data.question_key"] = verl.take("data.messages_key", "messages")
    else:
        for part, key, default in (("prompt", "question_key", "question"), ("response", "answer_key", "answer")):
            column, inner = verl.take(f"data.{part}_key", default), verl.take(f"data.{part}_dict_keys") or []
            ours[f"data.{key}"] = ".".join([column, *([inner] if isinstance(inner, str) else inner)])
    ours["rollout.max_new_tokens"] = ours["data.max_prompt_tokens"]
    return ours | {"algorithm": "sft", "engine": "hf", "rollout.group_size": 1, "data.instruction": ""}


def _model(verl: Settings, prefix: str) -> Ours:
    rank, alpha = verl.take(prefix + "lora_rank", 0), verl.take(prefix + "lora_alpha", 16)
    return {
        "policy.path": verl.take(prefix + "path", "~/models/deepseek-llm-7b-chat"),
        "policy.tokenizer": verl.take(prefix + "tokenizer_path"),
        "policy.trust_remote_code": verl.take(prefix + "trust_remote_code"),
        "trainer.gradient_checkpointing": verl.take(prefix + "enable_gradient_checkpointing", True),
        **({"policy.lora_rank": rank, "policy.lora_alpha": alpha} if rank else {}),
    }


def _advantages(verl: Settings, group_size: int) -> Ours:
    estimator = verl.take("algorithm.adv_estimator", "gae", _ESTIMATORS)
    algorithm = _ESTIMATORS[estimator]
    ours: Ours = {"algorithm": algorithm}
    if algorithm == "grpo":
        ours["algorithm.group_std"] = verl.take("algorithm.norm_adv_by_std_in_grpo", True) and estimator != "gpg"
    if estimator == "gpg":
        verl.note(
            "algorithm.adv_estimator", "gpg", "here advantages are not divided by the share of rewards that are not 0"
        )
    if estimator == "reinforce_plus_plus_baseline":
        verl.note(
            "algorithm.adv_estimator", estimator, "verl whitens the advantages over tokens, and here over responses"
        )
    if group_size == 1 and estimator in _REWARD_IS_ADVANTAGE_ALONE:
        reason = "a group of one has no baseline, so as in verl the advantage is the reward itself"
        verl.note(ROLLOUT + "n", 1, reason, harmless=True)
        reinforce = {"algorithm.normalize": algorithm == "dr_grpo", "algorithm.credit": "decision"}
        return {"algorithm": "reinforce_pp"} | reinforce
    if algorithm == "dr_grpo":
        ours["algorithm.normalize"] = True
    if algorithm in ("ppo", "reinforce_pp"):
        ours |= {"algorithm.credit": "token", "algorithm.gamma": verl.take("algorithm.gamma", 1.0)}
    if algorithm == "ppo":
        ours |= {
            "algorithm.gae_lambda": verl.take("algorithm.lam", 1.0),
            "algorithm.value_clip": verl.take("critic.cliprange_value", 0.5),
            "optim.value_lr": verl.take("critic.optim.lr", 1e-5),
            "optim.critic_only_steps": verl.take("trainer.critic_warmup", 0),
        }
        own_model = verl.take_if_known("critic.model.path") or "(a model of its own)"
        verl.note("critic.model.path", own_model, "here the critic is a head on the policy")
    return ours


def _loss(verl: Settings, algorithm: str) -> Ours:
    """verl's own `clip_ratio` does nothing unless the two below are unset by hand."""
    mode = verl.take(ACTOR + "policy_loss.loss_mode", "vanilla", _LOSSES)
    dual_clip = verl.take(ACTOR + "clip_ratio_c", 3.0)
    aggregation = _AGGREGATIONS[verl.take(ACTOR + "loss_agg_mode", "token-mean", _AGGREGATIONS)]
    ours = {
        "algorithm.ratio": "token",
        "algorithm.clip_low": min(1, verl.take(ACTOR + "clip_ratio_low", 0.2)),
        "algorithm.clip_high": verl.take(ACTOR + "clip_ratio_high", 0.2),
        "algorithm.aggregation": aggregation,
    }
    ours |= _correction(verl, has_token_ratios=mode not in ("gspo", "geo_mean"))
    preset = {"algorithm": mode} if algorithm == "grpo" else {}
    by_episode = {"algorithm.aggregation": "episode_mean"}  # Some of verl's losses take no other mean.
    geometric_mean = {"algorithm.ratio": "decision", "algorithm.ratio_per_token": True}
    match mode:
        case "gspo":
            return ours | preset | by_episode | geometric_mean
        case "geo_mean":
            return ours | by_episode | geometric_mean | {"algorithm.surrogate": "gmpo"}
        case "cispo":
            return ours | preset | {"algorithm.surrogate": "cispo"}
        case "gpg":  # With every weight held at 1, CISPO is the plain policy gradient.
            return ours | {"algorithm.surrogate": "cispo", "algorithm.clip_low": 0, "algorithm.clip_high": 0}
        case "sapo":
            return ours | by_episode | _sapo(verl)
    return ours | {"algorithm.dual_clip": dual_clip}


def _correction(verl: Settings, *, has_token_ratios: bool) -> Ours:
    """Take the importance weights, and the rejection of whole responses. Other kinds are left, and so are noted."""
    prefix, ours = "algorithm.rollout_correction.", Ours()
    if verl.left.get(prefix + "bypass_mode"):
        return ours
    if (level := verl.left.get(prefix + "rollout_is")) == "sequence" or (level == "token" and has_token_ratios):
        ours["algorithm.importance_by_episode"] = verl.take(prefix + "rollout_is") == "sequence" or None
        ours["algorithm.importance_cap"] = verl.take(prefix + "rollout_is_threshold", 2.0)
    if verl.left.get(prefix + "rollout_rs") in ("seq_sum_k1", "seq_mean_k1"):
        ours["algorithm.keep_ratios_per_token"] = verl.take(prefix + "rollout_rs") == "seq_mean_k1"
        threshold = str(verl.take(prefix + "rollout_rs_threshold"))
        try:
            *lower, upper = map(float, threshold.split("_"))
            # verl bounds the sampler's probability over the trainer's, which is the inverse of the ratio here.
            ours["algorithm.keep_ratios"] = [1 / upper, 1 / lower[0] if lower else upper]
        except (ValueError, ZeroDivisionError):
            raise UserError(f"{prefix}rollout_rs_threshold={threshold} must be UPPER or LOWER_UPPER.") from None
    return ours


def _sapo(verl: Settings) -> Ours:
    return {
        "algorithm.surrogate": "sapo",
        "algorithm.sapo_tau_positive": verl.take(ACTOR + "tau_pos", 1.0),
        "algorithm.sapo_tau_negative": verl.take(ACTOR + "tau_neg", 1.05),
        "algorithm.clip_low": None,
        "algorithm.clip_high": None,
    }


def _penalty(verl: Settings) -> Ours:
    in_loss = verl.take(ACTOR + "kl_loss_coef", 0.001), verl.take(ACTOR + "kl_loss_type", "low_var_kl", _DIVERGENCES)
    in_reward = verl.take("algorithm.kl_ctrl.kl_coef", 0.001), verl.take("algorithm.kl_penalty", "kl", _DIVERGENCES)
    uses = {"loss": verl.take(ACTOR + "use_kl_loss", False), "reward": verl.take("algorithm.use_kl_in_reward", False)}
    penalties = [(place, *each) for place, each in zip(uses, (in_loss, in_reward), strict=True) if uses[place]]
    penalties = [penalty for penalty in penalties if penalty[1]]
    if len(penalties) > 1:
        verl.note("algorithm.use_kl_in_reward", True, "there is one KL penalty here, and it is that in the loss")
    if not penalties:
        return {}
    place, coefficient, kind = penalties[0]
    return {"algorithm.kl_coef": coefficient, "algorithm.kl_estimator": _DIVERGENCES[kind], "algorithm.kl_in": place}


def _reward(verl: Settings) -> Ours:
    file, name = verl.take("custom_reward_function.path"), verl.take("custom_reward_function.name", "compute_score")
    if not file:
        return {}
    kwargs = verl.take_under("custom_reward_function.reward_kwargs.")
    return {"reward.function": f"{file}:{name}"} | {f"reward.kwargs.{k}": _unresolved(v) for k, v in kwargs.items()}


def _unresolved(value: Any) -> Any:
    """Return a reference in place of a text that came from the environment, and may be a secret."""
    may_be_secret = isinstance(value, str) and len(value) >= _SHORTEST_SECRET
    name = next((name for name, held in os.environ.items() if may_be_secret and held == value), None)
    return f"${{oc.env:{name}}}" if name else value


def _length_penalty(verl: Settings, launch: VerlLaunch, max_new_tokens: int) -> Ours:
    """Only DAPO's reward manager has a length penalty. The others differ from ours only in how they call a function."""
    manager = verl.take("reward.reward_manager.name", "dapo" if launch.trainer in ("dapo", "") else "naive")
    if manager not in ("naive", "dapo", "batch", "prime"):
        verl.note("reward.reward_manager.name", manager)
    buffer = "reward.reward_kwargs.overlong_buffer_cfg."
    enabled, limit = verl.take(buffer + "enable", False), verl.take("reward.reward_kwargs.max_resp_len", max_new_tokens)
    tokens, penalty = verl.take(buffer + "len", 0), verl.take(buffer + "penalty_factor", 0.0)
    if enabled and manager != "dapo":
        verl.note(buffer + "enable", True, f"verl's reward manager {manager} has no length penalty", harmless=True)
    if not enabled or manager != "dapo":
        return {}
    if limit != max_new_tokens:
        verl.note(
            "reward.reward_kwargs.max_resp_len", limit, f"here the penalty is greatest at {max_new_tokens} tokens"
        )
    return {"reward.overlong_tokens": tokens, "reward.overlong_penalty": penalty}


def _dynamic_sampling(verl: Settings, groups: int) -> Ours:
    prefix = "algorithm.filter_groups."
    enabled, metric = verl.take(prefix + "enable", False), verl.take(prefix + "metric")
    batches = verl.take(prefix + "max_num_gen_batches", 0)
    if not enabled:
        return {}
    if metric == "acc":
        verl.note(prefix + "metric", metric, "here a group is replaced if its rewards are equal, with any penalty")
    most_groups = batches * verl.take("data.gen_batch_size", groups)
    rounds = max(1, math.ceil(most_groups / max(1, groups)) - 1) if batches > 0 else _ENDLESS_ROUNDS
    return {"algorithm.resample_rounds": rounds}


def _optimizer(verl: Settings, prefix: str, lr: float, **usual: Any) -> Ours:
    steps = verl.take(prefix + "lr_warmup_steps", 0)
    fraction = verl.take(prefix + "lr_warmup_steps_ratio", usual.get("warmup", 0.0))
    decay = verl.take(prefix + "lr_scheduler_type", usual.get("decay", "constant"), ("constant", "linear", "cosine"))
    final, betas = verl.take(prefix + "min_lr_ratio", 0.0), verl.take(prefix + "betas", usual.get("betas"))
    return {
        "optim.lr": verl.take(prefix + "lr", lr),
        "optim.weight_decay": verl.take(prefix + "weight_decay", 0.01),
        **({"optim.warmup_steps": steps} if steps > 0 else {"optim.warmup_fraction": fraction or None}),
        **({"optim.decay": decay, "optim.final_lr_fraction": final} if decay != "constant" else {}),
        **dict(zip(("optim.beta1", "optim.beta2"), betas if isinstance(betas, list) else (), strict=False)),
    }


def _length(verl: Settings, epochs: int) -> Ours:
    steps, epochs = verl.take("trainer.total_training_steps"), verl.take("trainer.total_epochs", epochs)
    ours = {"run.steps": steps} if steps else {"run.epochs": epochs}
    for key, mine in (("trainer.save_freq", "run.save_every"), ("trainer.test_freq", "run.eval_every")):
        if verl.left.get(key) is False:
            verl.take(key)
        if verl.left.get(key) != "after_each_epoch":
            ours[mine] = max(0, verl.take(key, 0))
    return ours


def _asynchronous_length(verl: Settings, minibatch_prompts: int) -> Ours:
    """A step here is all that the fully asynchronous trainer does between two weight syncs."""
    updates = verl.take("async_training.trigger_parameter_sync_step", 4) * verl.take(
        "async_training.require_batches", 1
    )
    groups, total = minibatch_prompts * updates, verl.take("rollout.total_rollout_steps", 100)
    return {"rollout.groups": groups, "run.steps": max(1, total // max(1, groups)), "run.epochs": None}


def _evaluation(verl: Settings) -> Ours:
    sampled = verl.take(ROLLOUT + "val_kwargs.do_sample", False)
    temperature, samples = verl.take(ROLLOUT + "val_kwargs.temperature", 0.0), verl.take(ROLLOUT + "val_kwargs.n")
    top_p, top_k = verl.take(ROLLOUT + "val_kwargs.top_p", 1.0), verl.take(ROLLOUT + "val_kwargs.top_k", -1)
    if not (sampled and temperature):
        return {}
    truncation = {"eval.top_p": top_p if top_p < 1 else None, "eval.top_k": top_k if top_k > 0 else None}
    return {"eval.temperature": temperature, "eval.samples": samples} | truncation


def _engine(verl: Settings) -> Ours:
    name = verl.take(ROLLOUT + "name", "vllm")
    engine = name if name in ("vllm", "sglang", "hf") else "vllm"
    if engine != name:
        verl.note(ROLLOUT + "name", name, "vLLM takes its place", harmless=True)
    spread = verl.take(ROLLOUT + "tensor_model_parallel_size", 2)
    memory = verl.take(ROLLOUT + "gpu_memory_utilization", 0.5)
    return {"engine": engine} | (
        {} if engine == "hf" else {"engine.tensor_parallel": spread, "engine.memory_fraction": memory}
    )


def _trainer(verl: Settings, launch: VerlLaunch, needs_fsdp: bool) -> Ours:
    if not launch.megatron and verl.left.get(ACTOR + "strategy") != "megatron":
        return {}
    verl.take(ACTOR + "strategy")
    sizes = {mine: verl.take(f"{ACTOR}megatron.{key}_parallel_size") for key, mine in _SPREAD.items()}
    if needs_fsdp:
        verl.note(ACTOR + "strategy", "megatron", "a critic or LoRA needs FSDP here, which is taken", harmless=True)
        return {}
    return {"trainer": "megatron"} | {f"trainer.{mine}_parallel": size for mine, size in sizes.items()}


def _cluster(verl: Settings, *, apart: bool) -> Ours:
    """With `apart`, generation has GPUs of its own, and runs one step ahead."""
    if not apart:
        sizes = {"cluster.nodes": "trainer.nnodes", "cluster.gpus_per_node": "trainer.n_gpus_per_node"}
        return {mine: verl.take_if_known(key) for mine, key in sizes.items()}
    (nodes, gpus), (more_nodes, more_gpus) = (
        (verl.take(f"{role}.nnodes", 1), verl.take(f"{role}.n_gpus_per_node", 8)) for role in ("trainer", "rollout")
    )
    training, total = nodes * gpus, nodes * gpus + more_nodes * more_gpus
    share_nodes = nodes == more_nodes and gpus + more_gpus <= 8
    per_node = gpus + more_gpus if share_nodes else math.gcd(gpus, more_gpus)
    return {
        "cluster.nodes": total // max(1, per_node),
        "cluster.gpus_per_node": per_node,
        "placement.trainer": f"0-{training - 1}",
        "placement.engine": f"{training}-{total - 1}",
        "run.max_lag": 1,
    }


def _logging(verl: Settings, project: str, name: str) -> Ours:
    loggers = str(verl.take_if_known("trainer.logger") or "wandb")
    ours: Ours = {f"log.{tracker}": True for tracker in ("wandb", "tensorboard") if tracker in loggers}
    project, name = verl.take_name("trainer.project_name", project), verl.take_name("trainer.experiment_name", name)
    ours["run.dir"] = verl.take_name("trainer.default_local_dir", f"checkpoints/{project}/{name}")
    return ours | ({"log.project": project} if "wandb" in loggers else {})
