"""From a verl command line to a recipe."""

import re
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from triga_envs import UserError
from triga_reasoning.cli import shell

_ACTOR, _MODEL, _ROLLOUT = (f"actor_rollout_ref.{part}." for part in ("actor", "model", "rollout"))
_SAME = {
    "data.train_files": ("data.train", None),
    "data.val_files": ("data.eval", None),
    "data.train_batch_size": ("rollout.groups", 1024),
    "data.max_prompt_length": ("data.max_prompt_tokens", 512),
    "data.max_response_length": ("rollout.max_new_tokens", 512),
    "data.shuffle": ("rollout.shuffle", True),
    "data.prompt_key": ("data.question_key", None),
    "data.image_key": ("data.image_key", None),
    "data.seed": ("run.seed", None),
    "data.apply_chat_template_kwargs.enable_thinking": ("policy.thinking", None),
    _MODEL + "path": ("policy.path", None),
    _MODEL + "tokenizer_path": ("policy.tokenizer", None),
    _MODEL + "trust_remote_code": ("policy.trust_remote_code", None),
    _MODEL + "enable_gradient_checkpointing": ("trainer.gradient_checkpointing", True),
    _ACTOR + "optim.lr": ("optim.lr", 1e-6),
    _ACTOR + "optim.weight_decay": ("optim.weight_decay", 0.01),
    _ACTOR + "grad_clip": ("optim.max_grad_norm", 1.0),
    _ACTOR + "ppo_epochs": ("optim.epochs", 1),
    _ACTOR + "clip_ratio_c": ("algorithm.dual_clip", 3.0),
    _ACTOR + "entropy_coeff": ("algorithm.entropy_coef", 0.0),
    _ACTOR + "ppo_max_token_len_per_gpu": ("trainer.microbatch_tokens", None),
    _ROLLOUT + "n": ("rollout.group_size", 1),
    _ROLLOUT + "temperature": ("rollout.temperature", 1.0),
    "trainer.nnodes": ("cluster.nodes", None),
    "trainer.n_gpus_per_node": ("cluster.gpus_per_node", None),
    "trainer.max_actor_ckpt_to_keep": ("run.keep_checkpoints", 1_000_000),
}
"""verl's key, with ours and verl's default, where that is not ours."""
_RENAMED = {
    _ACTOR + "optim.clip_grad": _ACTOR + "grad_clip",
    **{f"{_MODEL}lora.{key}": f"{_MODEL}lora_{key}" for key in ("rank", "alpha")},
    **{f"reward.custom_reward_function.{key}": f"custom_reward_function.{key}" for key in ("path", "name")},
}
_ESTIMATORS = {"grpo": "grpo", "gae": "ppo", "rloo": "rloo", "reinforce_plus_plus": "reinforce_pp"}
_AGGREGATIONS = {"token-mean": "mean", "seq-mean-token-mean": "episode_mean", "seq-mean-token-sum-norm": "constant"}
_DIVERGENCES = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_SPREAD = {"tensor_model": "tensor", "pipeline_model": "pipeline", "context": "context", "expert_model": "expert"}
_HARMLESS = {
    "*.ref.megatron.*": "the reference lies as the policy does",
    "*micro_batch_size*|*use_dynamic_bsz|*max_token_len*": "here a mean is over the whole mini-batch",
    "*offload*|*fsdp_size|*strategy|*sequence_parallel*": "see the keys under trainer",
    "*use_remove_padding": "sequences are packed where the model allows",
    "*load_format|*layered_summon|*free_cache_engine|*chunked_prefill|*max_num_batched_tokens|*use_shm": "the engine's",
    "*filter_overlong_prompts*": "long prompts are counted and dropped",
    "trainer.val_before_train": "step 0 is evaluated whenever others are",
    "data.val_batch_size|data.return_raw_chat": "it is not needed",
}
_AS_HERE: dict[str, Any] = {
    _ROLLOUT + "top_p": 1,
    _ROLLOUT + "top_k": -1,
    _ROLLOUT + "val_kwargs.top_p": 1,
    _ROLLOUT + "val_kwargs.top_k": -1,
}
_AS_HERE |= {_MODEL + "target_modules": "all-linear", "trainer.critic_warmup": 0, _ACTOR + "clip_ratio": 0.2}
_AS_HERE |= {"data.truncation": "error", "trainer.resume_mode": "auto", _ACTOR + "optim.lr_warmup_steps_ratio": 0}


class _Settings:
    """The settings of a verl command. Whatever is never taken from them was not carried over."""

    def __init__(self, words: Sequence[str]) -> None:
        from triga.config.overrides import parse  # slow to import, and every command loads this module

        given = {override.key_or_group: override.value() for override in map(parse, words)}

        def resolved(value: Any) -> Any:
            found = isinstance(value, str) and "${" in value
            return re.sub(r"\$\{([\w.]+)\}", lambda at: str(given.get(at[1], at[0])), value) if found else value

        self.left = {_RENAMED.get(key, key): resolved(value) for key, value in given.items()}

    def take(self, key: str, default: Any = None, among: dict[str, str] | None = None) -> Any:
        value = self.left.pop(key, None)
        value = default if value is None else value
        if among and value not in among:
            raise UserError(f"{key}={value} has no counterpart. These have: {', '.join(among)}.")
        if type(default) in (int, float) and type(value) not in (int, float):
            raise UserError(f"{key}={value} must be a number.")
        return among[value] if among else value


def convert(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Return the recipe, and a line for each key that it could not carry over."""
    import yaml

    script = Path(arguments[0]).expanduser()
    if "=" not in arguments[0] and not script.is_file():
        raise UserError(f"there is no script {arguments[0]}. Give a file, or verl's key=value settings.")
    words = shell.words(script) if script.is_file() else []
    settings = [word for word in words if re.match(r"\+*\w+(\.\w+)+=", word)] + list(arguments[script.is_file() :])
    if not settings:
        raise UserError(f"{script} has none of verl's key=value settings.")
    if several := [word for word in arguments if re.search(r"\s\+*\w+(\.\w+)+=", word)]:
        raise UserError(f"{several[0][:60]!r} holds several settings. Give them without the quotes around them all.")
    verl = _Settings(settings)
    ours = {mine: verl.take(key, default) for key, (mine, default) in _SAME.items()}
    algorithm = verl.take("algorithm.adv_estimator", "gae", _ESTIMATORS)
    engine = verl.take(_ROLLOUT + "name", "vllm", {name: name for name in ("vllm", "sglang", "hf")})
    ours |= _objective(verl, algorithm) | _schedule(verl, ours["rollout.group_size"]) | _machinery(verl, engine)

    megatron = verl.left.get(_ACTOR + "strategy") == "megatron" or any("ppo_megatron_trainer" in word for word in words)
    if megatron:
        verl.take(_ACTOR + "strategy")
        ours |= {
            f"trainer.{mine}_parallel": verl.take(f"{_ACTOR}megatron.{key}_parallel_size")
            for key, mine in _SPREAD.items()
        }

    notes = [
        f"{word}: MAY CHANGE THE RESULT. Its file was not read." for word in words if word.startswith("--config-name")
    ]
    if {"if", "case", "for", "while"} & set(words):
        notes.append("the script's branches and loops: MAY CHANGE THE RESULT. The last value of each name was taken.")
    if "$" in str(ours["trainer.microbatch_tokens"]):
        verl.left[_ACTOR + "ppo_max_token_len_per_gpu"] = ours.pop("trainer.microbatch_tokens")
    for key, value in verl.left.items():
        why = next((why for globs, why in _HARMLESS.items() if any(fnmatch(key, g) for g in globs.split("|"))), None)
        if _AS_HERE.get(key, ...) != value:
            notes.append(
                f"{key}={value}: " + (f"does not change the result; {why}." if why else "MAY CHANGE THE RESULT.")
            )
    tree: dict[str, dict[str, Any]] = {}
    for key, value in sorted(ours.items()):
        if re.search(r"\$[({]", str(value)):
            raise UserError(f"{key} would be {value}, and nothing says what that stands for. Add it as key=value.")
        if value is not None:
            tree.setdefault(key.partition(".")[0], {})[key.partition(".")[2]] = value
    choices = f"text, policy: causal_lm, env: problems, algorithm: {algorithm}, _self_, override engine: {engine}"
    if megatron:
        choices += ", override trainer: megatron"
    comments = ["From verl, with its defaults."]
    if not ours["reward.function"]:
        comments.append("The reward is Triga's grader. verl's may mark some answers otherwise.")
    if notes:
        comments += ["Not carried over:", *(f"  {note}" for note in notes)]
    header = "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments)
    return f"{header}defaults: [{choices}]\n{yaml.safe_dump(tree, allow_unicode=True)}", notes


def _objective(verl: _Settings, algorithm: str) -> dict[str, Any]:
    """Convert verl's settings for the loss, the KL penalty and the reward.

    verl's own `clip_ratio` does nothing unless the two below are unset by hand.
    """
    ours = {
        "algorithm.ratio": "token",
        "algorithm.clip_low": verl.take(_ACTOR + "clip_ratio_low", 0.2),
        "algorithm.clip_high": verl.take(_ACTOR + "clip_ratio_high", 0.2),
        "algorithm.aggregation": verl.take(_ACTOR + "loss_agg_mode", "token-mean", _AGGREGATIONS),
    }
    in_loss, in_reward = verl.take(_ACTOR + "use_kl_loss", False), verl.take("algorithm.use_kl_in_reward", False)
    if in_loss and in_reward:
        raise UserError("the KL penalty goes in the loss or in the reward. Turn off use_kl_loss or use_kl_in_reward.")
    penalties = {
        "loss": (
            verl.take(_ACTOR + "kl_loss_coef", 0.001),
            verl.take(_ACTOR + "kl_loss_type", "low_var_kl", _DIVERGENCES),
        ),
        "reward": (
            verl.take("algorithm.kl_ctrl.kl_coef", 0.001),
            verl.take("algorithm.kl_penalty", "kl", _DIVERGENCES),
        ),
    }
    if place := "loss" if in_loss else "reward" if in_reward else None:
        coefficient, estimator = penalties[place]
        ours |= {"algorithm.kl_coef": coefficient, "algorithm.kl_estimator": estimator, "algorithm.kl_in": place}
    if algorithm == "grpo":
        ours["algorithm.group_std"] = verl.take("algorithm.norm_adv_by_std_in_grpo", True)
    if algorithm in ("ppo", "reinforce_pp"):
        ours |= {"algorithm.credit": "token", "algorithm.gamma": verl.take("algorithm.gamma", 1.0)}
    if algorithm == "ppo":
        ours |= {
            "algorithm.gae_lambda": verl.take("algorithm.lam", 1.0),
            "algorithm.value_clip": verl.take("critic.cliprange_value", 0.5),
            "optim.value_lr": verl.take("critic.optim.lr", 1e-5),
            "optim.critic_only_steps": verl.take("trainer.critic_warmup", 0),
        }
        verl.left.setdefault("critic.model.path", "(a model of its own; here the critic is a head on the policy)")
    file, name = verl.take("custom_reward_function.path"), verl.take("custom_reward_function.name", "compute_score")
    return ours | {"reward.function": file and f"{file}:{name}"}


def _schedule(verl: _Settings, group_size: int) -> dict[str, Any]:
    steps = verl.take("trainer.total_training_steps")
    warmup = verl.take(_ACTOR + "optim.lr_warmup_steps", 0)
    sampled = verl.take(_ROLLOUT + "val_kwargs.do_sample", False)
    temperature, samples = verl.take(_ROLLOUT + "val_kwargs.temperature", 0.0), verl.take(_ROLLOUT + "val_kwargs.n")
    return {
        "run.steps": steps,
        "run.epochs": None if steps else verl.take("trainer.total_epochs", 30),
        "run.save_every": max(0, verl.take("trainer.save_freq", 0)),
        "run.eval_every": max(0, verl.take("trainer.test_freq", 0)),
        "optim.minibatch_decisions": verl.take(_ACTOR + "ppo_mini_batch_size", 256) * group_size,
        "optim.warmup_steps": warmup if warmup > 0 else None,
        **({"eval.temperature": temperature, "eval.samples": samples} if sampled and temperature else {}),
    }


def _machinery(verl: _Settings, engine: str) -> dict[str, Any]:
    rank, alpha = verl.take(_MODEL + "lora_rank", 0), verl.take(_MODEL + "lora_alpha", 16)
    loggers = str(verl.take("trainer.logger", "wandb"))
    ours = {"policy.lora_rank": rank, "policy.lora_alpha": alpha} if rank else {}
    ours |= {f"log.{name}": True for name in ("wandb", "tensorboard") if name in loggers}
    project, name = verl.take("trainer.project_name", "verl_examples"), verl.take("trainer.experiment_name", "gsm8k")
    ours["run.dir"] = verl.take("trainer.default_local_dir", f"checkpoints/{project}/{name}")
    ours |= {"log.project": project} if "wandb" in loggers else {}
    if engine != "hf":
        ours["engine.tensor_parallel"] = verl.take(_ROLLOUT + "tensor_model_parallel_size", 2)
        ours["engine.memory_fraction"] = verl.take(_ROLLOUT + "gpu_memory_utilization", 0.5)
    return ours


def add_command(commands: Any) -> None:
    parser = commands.add_parser("from-verl", help="print the recipe for a verl script or command line")
    parser.add_argument("arguments", nargs="+", metavar="SCRIPT|key=value")
    parser.set_defaults(run=_print)


def _print(arguments: Sequence[str]) -> None:
    recipe, notes = convert(arguments)
    print(recipe, end="")
    for note in notes:
        print(f"not carried over: {note}", file=sys.stderr)
