"""The tokenizer, and the ids that end a completion. Environment and policy must agree on both."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from triga import UserError, pretrained
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.model import loading


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer, with its limits and the ids that end a completion."""

    tokenizer: Any
    stop_ids: tuple[int, ...]
    """The ids that end a completion, with the tokenizer's own end token first."""
    size: int
    """The size of the model's vocabulary, which the tokenizer's need not equal."""
    context: int | None
    """The most tokens that the model takes, if it says."""
    model: Any
    """The model's config, as transformers reads it."""
    placeholders: tuple[int, ...]
    """The ids that stand for pixels. They also end a completion, which could not be read again with one inside it."""

    @classmethod
    def load(cls, config: CausalLMConfig) -> "Vocabulary":
        model = (whole := loading.settings(config)).get_text_config()
        trust = {"trust_remote_code": config.trust_remote_code, **({} if config.tokenizer else {"config": whole})}
        key = "policy.tokenizer" if config.tokenizer else "policy.path"
        tokenizer = pretrained.load(AutoTokenizer, key, config.tokenizer or config.path, **trust)
        if not tokenizer.encode("1 + 1", add_special_tokens=False):
            raise UserError(f"{key}={config.tokenizer or config.path} has no tokenizer files. Set policy.tokenizer.")
        if tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False)).strip() != "a b":
            # Its config names a class that does not fit its file, as in the R1 distillations of Llama.
            tokenizer = pretrained.load(PreTrainedTokenizerFast, key, config.tokenizer or config.path)
        # Of a generation config, only its stop ids count: its top-k or penalties would bias the gradient.
        sources = [tokenizer, model, whole]
        with suppress(UserError):
            sources.append(pretrained.load(GenerationConfig, "policy.path", config.path))
        ids: list[int] = []
        for source in sources:
            stops = getattr(source, "eos_token_id", None)
            ids += [] if stops is None else [stops] if isinstance(stops, int) else stops
        marks = (getattr(whole, f"{kind}_token_id", None) for kind in ("image", "video"))
        placeholders = tuple(mark for mark in marks if mark is not None and mark < model.vocab_size)
        stop_ids, context = tuple(dict.fromkeys([*ids, *placeholders])), getattr(model, "max_position_embeddings", None)
        return cls(tokenizer, stop_ids, model.vocab_size, context, whole, placeholders)

    @cached_property
    def special_tokens(self) -> list[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return sorted(filter(None, {*self.tokenizer.all_special_tokens, *added}))

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        """What finds the text of any stop token."""
        texts = filter(None, (self.tokenizer.decode([stop]) for stop in self.stop_ids))
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def without_special_tokens(self, text: str) -> str:
        """Clean a text that may echo a model, and must not end a turn. Removing one can join another's halves."""
        while found := next((special for special in self.special_tokens if special in text), None):
            text = text.replace(found, "")
        return text

    def opened_thoughts(self, prompt: Any) -> str:
        """Return the tag that belongs before a reply to these ids, if the chat template has opened its thoughts."""
        return "<think>" if self.tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>") else ""

    def difference_from(self, teacher: "Vocabulary") -> str | None:
        """Say why another model could not score this one's tokens, if it could not."""
        if teacher.size < self.size:
            return f"it has {teacher.size:,} tokens, and the student {self.size:,}"
        theirs = {number: token for token, number in teacher.tokenizer.get_vocab().items()}
        for token, number in sorted(self.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
            if theirs.get(number, token) != token:
                return f"its token {number} is {theirs[number]!r}, and the student's is {token!r}"
        return None
