"""A verl job's settings, and an account of those that no part of the recipe has taken."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from triga.config.overrides import flatten, parse
from triga.converting import Account, matches
from triga_envs import UserError
from triga_reasoning.verl.unknown import blanked, is_known, shown, unknown

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}." for part in ("actor", "model", "rollout"))
MICRO_BATCHES = "*micro_batch_size*|*use_dynamic_bsz|*max_token_len*"

_RENAMED = {
    ACTOR + "optim.clip_grad": ACTOR + "grad_clip",
    ACTOR + "optim.warmup_style": ACTOR + "optim.lr_scheduler_type",
    ACTOR + "optim.lr_decay_style": ACTOR + "optim.lr_scheduler_type",
    MODEL + "lora.rank": MODEL + "lora_rank",
    MODEL + "lora.alpha": MODEL + "lora_alpha",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model.": "reward_model.",
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward_model.overlong_buffer.": "reward.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.reward_kwargs.": "reward.reward_kwargs.",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "model.partial_pretrain": "model.path",
    "optim.lr_scheduler": "optim.lr_scheduler_type",
    "optim.warmup_style": "optim.lr_scheduler_type",
    "data.multiturn.messages_key": "data.messages_key",
}
"""Keys that verl has spelled in several ways. One that ends with a dot stands for all that begin with it."""
_HARMLESS = {
    "*.ref.megatron.*": "the reference lies as the policy does",
    "*log_prob_micro_batch_size*|*log_prob_use_dynamic_bsz|*log_prob_max_token_len*": "it is only about memory",
    MICRO_BATCHES: "here a mean is over the whole mini-batch",
    "*offload*|*fsdp_size|*strategy|*sequence_parallel*|*.recompute_*": "see the keys under trainer",
    "*use_remove_padding": "sequences are packed where the model allows",
    "*load_format|*layered_summon|*free_cache_engine|*chunked_prefill|*max_num_batched_tokens|*use_shm": "the engine's",
    "*.rollout.mode|*.enforce_eager|*.max_num_seqs|*.calculate_log_probs": "the engine's",
    "*use_torch_compile|*use_fused_kernels|*use_liger|*profiler*": "it is only about speed",
    "*filter_overlong_prompts_workers": "it is only about speed",
    "trainer.resume_mode": "a run resumes from the config.yaml in its folder",
    "reward_model.rollout.*|reward_model.*resource_pool|reward_model.n*|*use_reward_loop": "see placement.teacher",
    "*.multi_turn.format|*.multi_turn.tokenization_*": "the chat template tells the format",
    "data.val_batch_size|data.return_raw_chat|trainer.log_val_generations|*overlong_buffer_cfg.log": "it is not needed",
}
_AS_HERE: dict[str, Any] = {
    ROLLOUT + "top_p": 1,
    ROLLOUT + "top_k": -1,
    **dict.fromkeys((MODEL + "target_modules", "model.target_modules"), "all-linear"),
    ACTOR + "clip_ratio": 0.2,
    "trainer.critic_warmup": 0,
    "data.truncation": "error",
    "reward_model.enable": False,
}


class Settings(Account):
    """A verl job's settings, some of which only a running shell would know."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__({})
        self._spelling: dict[str, str] = {}
        given = dict(map(_parsed, words))
        for key, value in given.items():
            value = _resolved(value, given)
            for name, inner in (flatten({key: value}) if isinstance(value, dict) and value else {key: value}).items():
                self.left[usual := _usual(name)] = inner
                self._spelling[usual] = name

    def spelling(self, key: str) -> str:
        return self._spelling.get(key, key)

    def take(self, key: str, default: Any = None, among: Collection[str] = ()) -> Any:
        if isinstance(value := self.left.get(key), str) and not is_known(value):
            name = self.spelling(key)
            raise UserError(
                f"{name}={shown(value)}, and nothing says what that stands for. Add {name}=VALUE to the command."
            )
        return super().take(key, default, among)

    def take_if_known(self, key: str) -> Any:
        """Take a setting that does not change the result. If only the shell knows it, it is left."""
        return self.take(key) if is_known(str(self.left.get(key))) else None

    def take_name(self, key: str, default: str) -> str:
        """Take a name, less any part that only the shell knows, such as a time stamp."""
        if isinstance(value := self.left.get(key), str) and not is_known(value):
            self.left[key] = re.sub(r"/+", "/", blanked(value)).strip("-_/") or None
            self.note(key, shown(value), f"it is taken as {self.left[key] or default}", harmless=True)
        return str(self.take(key, default))

    def notes(self) -> Iterator[str]:
        """Yield a line for each setting that has not been taken, or not as it is."""
        while self.left:
            value = self.left.pop(key := next(iter(self.left)))
            reason = next((why for globs, why in _HARMLESS.items() if matches(key, globs)), "")
            if _AS_HERE.get(key, ...) != value:
                self.note(key, shown(value) if isinstance(value, str) else value, reason, harmless=bool(reason))
        yield from self._notes


def _usual(key: str) -> str:
    prefix = next((old for old in _RENAMED if old.endswith(".") and key.startswith(old)), None)
    return _RENAMED.get(key, _RENAMED[prefix] + key.removeprefix(prefix) if prefix else key)


def _parsed(word: str) -> tuple[str, Any]:
    key, _, text = word.partition("=")
    if word.startswith("~") or not is_known(text):
        return key.lstrip("+"), text if text.startswith("[") else text.strip("'\"")
    try:
        override = parse(word)
    except UserError:
        return key.lstrip("+"), unknown(f"{text} (which Hydra cannot read)")
    return key.lstrip("+"), unknown(f"{text} (a sweep)") if override.is_sweep_override() else override.value()


def _resolved(value: Any, given: Mapping[str, Any], depth: int = 0) -> Any:
    """Fill in Hydra's references to other settings, such as ${trainer.experiment_name}."""
    if isinstance(value, list):
        filled = [_resolved(each, given, depth) for each in value]
        return next((each for each in filled if isinstance(each, str) and not is_known(each)), filled)
    if not isinstance(value, str):
        return value

    def referred(match: re.Match[str]) -> Any:
        if match[1].startswith("oc.env:"):
            return match[0]
        return _resolved(given[match[1]], given, depth + 1) if match[1] in given and depth < 5 else unknown(match[0])

    whole = re.fullmatch(r"\$\{([^{}]*)\}", value)
    return referred(whole) if whole else re.sub(r"\$\{([^{}]*)\}", lambda match: str(referred(match)), value)
