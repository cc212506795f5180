"""The tokenizer, and the ids that end a completion. Environment and policy must agree on both."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from triga import UserError, pretrained
from triga_reasoning.config import CausalLMConfig


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    stop_ids: tuple[int, ...]
    """The tokenizer's own comes first."""
    size: int
    """The model's, which the tokenizer's need not equal."""
    context: int | None
    """The most tokens that the model takes, if it says."""

    @classmethod
    def load(cls, config: CausalLMConfig) -> "Vocabulary":
        trust = {"trust_remote_code": config.trust_remote_code}
        model = pretrained.load(AutoConfig, "policy.path", config.path, **trust).get_text_config()
        key = "policy.tokenizer" if config.tokenizer else "policy.path"
        tokenizer = pretrained.load(AutoTokenizer, key, config.tokenizer or config.path, **trust)
        if not tokenizer.encode("1 + 1", add_special_tokens=False):
            raise UserError(f"{key}={config.tokenizer or config.path} has no tokenizer files. Set policy.tokenizer.")
        # Of a generation config, only its stop ids count: its top-k or penalties would bias the gradient.
        sources = [tokenizer, model]
        with suppress(UserError):
            sources.append(pretrained.load(GenerationConfig, "policy.path", config.path))
        ids: list[int] = []
        for source in sources:
            stops = getattr(source, "eos_token_id", None)
            ids += [] if stops is None else [stops] if isinstance(stops, int) else stops
        return cls(
            tokenizer, tuple(dict.fromkeys(ids)), model.vocab_size, getattr(model, "max_position_embeddings", None)
        )
