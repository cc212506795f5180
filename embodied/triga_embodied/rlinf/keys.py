"""RLinf's keys that have one of ours, for the converter, the manual and the hint about a mistaken key."""

from typing import Any

from triga.peers import Peer

MODEL, OPTIM, TRAIN, EVAL = "actor.model.", "actor.optim.", "env.train.", "env.eval."

ANY_JOB: dict[str, tuple[str, Any]] = {
    "actor.seed": ("run.seed", 1234),
    "actor.global_batch_size": ("optim.minibatch_decisions", None),
    OPTIM + "lr": ("optim.lr", 1e-6),
    OPTIM + "adam_beta1": ("optim.beta1", 0.9),
    OPTIM + "adam_beta2": ("optim.beta2", 0.999),
    OPTIM + "adam_eps": ("optim.eps", 1e-8),
    OPTIM + "clip_grad": ("optim.max_grad_norm", 1.0),
    MODEL + "num_action_chunks": ("env.chunk", 1),
    TRAIN + "total_num_envs": ("env.num_envs", 1),
    TRAIN + "max_episode_steps": ("env.train_max_steps", None),
    "cluster.num_nodes": ("cluster.nodes", 1),
    "runner.logger.project_name": ("log.project", None),
}
"""For each of RLinf's keys that means the same here: our key, and RLinf's default."""
POLICY_GRADIENT = {
    "algorithm.group_size": ("rollout.group_size", 1),
    "algorithm.update_epoch": ("optim.epochs", 1),
    "algorithm.clip_ratio_low": ("algorithm.clip_low", 0.2),
    "algorithm.clip_ratio_high": ("algorithm.clip_high", 0.2),
    OPTIM + "weight_decay": ("optim.weight_decay", 0.01),
}
CRITIC = {
    "algorithm.gamma": ("algorithm.gamma", 1.0),
    "algorithm.gae_lambda": ("algorithm.gae_lambda", 1.0),
    "algorithm.value_clip": ("algorithm.value_clip", None),
    "algorithm.huber_delta": ("algorithm.huber_delta", None),
    OPTIM + "value_lr": ("optim.value_lr", None),
}
SAC = {
    "algorithm.gamma": ("algorithm.gamma", 0.99),
    "algorithm.tau": ("algorithm.tau", 0.005),
    "algorithm.critic_actor_ratio": ("algorithm.actor_every", 1),
    "algorithm.backup_entropy": ("algorithm.entropy_in_targets", True),
    "algorithm.entropy_tuning.initial_alpha": ("algorithm.initial_alpha", 0.01),
    "actor.critic_optim.lr": ("optim.value_lr", None),
}
DAGGER = {
    "algorithm.dagger.init_beta": ("algorithm.expert_share", 0.5),
    "algorithm.dagger.beta_decay": ("algorithm.expert_decay", 0.99),
    "algorithm.dagger.beta_min": ("algorithm.min_expert_share", 0.05),
    OPTIM + "weight_decay": ("optim.weight_decay", 0.01),
}
_WORKED_OUT = {
    "runner.max_epochs": "run.steps",
    "runner.max_steps": "run.steps",
    "runner.save_interval": "run.save_every",
    "runner.val_check_interval": "run.eval_every",
    "runner.ckpt_path": "run.init_from",
    "runner.logger.log_path": "run.dir",
    "cluster.component_placement.actor": "placement.trainer",
    "cluster.component_placement.rollout": "placement.engine",
    "cluster.component_placement.env": "placement.env",
    "rollout.pipeline_stage_num": "env.shards",
    "rollout.sampling_params.temperature_train": "rollout.temperature",
    "rollout.sampling_params.temperature_eval": "eval.temperature",
    "rollout.sampling_params.top_k": "policy.top_k",
    "rollout.expert_model.model_path": "teacher.path",
    "actor.micro_batch_size": "trainer.microbatch_tokens",
    "actor.fsdp_config.cpu_offload": "trainer.cpu_offload",
    "algorithm.adv_type": "algorithm",
    "algorithm.reward_type": "algorithm.credit",
    "algorithm.logprob_type": "algorithm.ratio",
    "algorithm.clip_ratio_c": "algorithm.dual_clip",
    "algorithm.entropy_bonus": "algorithm.entropy_coef",
    "algorithm.rewards_lower_bound": "algorithm.min_group_return",
    "algorithm.rewards_upper_bound": "algorithm.max_group_return",
    "algorithm.bootstrap_type": "env.early_end",
    "algorithm.staleness_threshold": "run.max_lag",
    "algorithm.behave_weight_threshold": "algorithm.importance_cap",
    OPTIM + "critic_warmup_steps": "optim.critic_only_steps",
    OPTIM + "lr_scheduler": "optim.decay",
    OPTIM + "lr_warmup_steps": "optim.warmup_steps",
    MODEL + "model_type": "policy",
    MODEL + "model_path": "policy.path",
    MODEL + "precision": "trainer.precision",
    MODEL + "lora_rank": "policy.lora_rank",
    MODEL + "unnorm_key": "policy.statistics_key",
    MODEL + "num_steps": "policy.denoise_steps",
    MODEL + "openpi.noise_method": "policy.noise",
    MODEL + "openpi.noise_level": "policy.noise_level",
    MODEL + "openpi.train_expert_only": "policy.freeze",
    MODEL + "openpi.value_after_vlm": "policy.value_from",
    TRAIN + "env_type": "env",
    TRAIN + "task_suite_name": "env.id",
    TRAIN + "init_params.id": "env.id",
    TRAIN + "rollout_epoch": "rollout.groups",
    TRAIN + "max_steps_per_rollout_epoch": "rollout.horizon",
    TRAIN + "ignore_terminations": "env.early_end",
    EVAL + "total_num_envs": "eval.episodes",
    EVAL + "max_episode_steps": "env.max_steps",
}
"""The keys whose values need converting, or that share the work of one of ours with others."""

_TABLES = ANY_JOB | POLICY_GRADIENT | CRITIC | SAC | DAGGER
RLINF = Peer(
    "RLinf",
    "from-rlinf",
    sections=("actor", "runner", "env.train", "env.eval", "cluster.component_placement", "rollout.model"),
    keys={theirs: ours for theirs, (ours, _) in _TABLES.items() if theirs != ours} | _WORKED_OUT,
)
