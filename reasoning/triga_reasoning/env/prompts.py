"""From problems to token ids. Text is tokenised once: what the model wrote is never tokenised again."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from triga import UserError
from triga_reasoning.config.text import CausalLMConfig, TextConfig
from triga_reasoning.data import Problem
from triga_reasoning.data.problem import Message, as_text
from triga_reasoning.env import replies
from triga_reasoning.model import images
from triga_reasoning.model.sampling import StopStrings
from triga_reasoning.model.tokens import Vocabulary
from triga_reasoning.model.tool_calls import Schema, ToolCall, ToolFormat

log = logging.getLogger("triga.problems")

_TOKENISED_AT_ONCE = 1024
"""A tokenizer's result takes far more memory than its ids do."""
_REPLY_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
"""Stands for the model's own words, where a template is rendered to see what follows them."""
_RESULT_MARK = "\N{DOUBLE DAGGER}"


class TokenizedPrompt(NamedTuple):
    """A prompt as token ids."""

    ids: np.ndarray
    bare: np.ndarray
    """The prompt's ids, with only one token for each image."""

    def followed_by(self, *parts: np.ndarray) -> "TokenizedPrompt":
        return TokenizedPrompt(*(np.concatenate([ids, *parts]) for ids in self))


class Prompts:
    """What turns problems and conversations into token ids, by the model's chat template."""

    def __init__(self, config: TextConfig, tools: Sequence[dict[str, Any]]) -> None:
        assert isinstance(config.policy, CausalLMConfig)
        self._data, self.vocabulary = config.data, Vocabulary.load(config.policy)
        self._run = config.run
        self._tokenizer, model = self.vocabulary.tokenizer, self.vocabulary.model
        self._image_processor = (
            images.ImageProcessor(config.policy, model) if model.model_type in images.VLM_TYPES else None
        )
        self.sees_images = self._image_processor is not None
        self.stop_strings = StopStrings(self._tokenizer, config.rollout.stop_strings)
        own = self._image_processor and self._image_processor.template
        self._template = own or self._tokenizer.chat_template
        if self._data.chat and not self._template:
            raise UserError("the tokenizer has no chat template. Set data.chat=false, or choose a policy.tokenizer.")
        self._options: dict[str, Any] = {"chat_template": own}
        thinking = config.policy.thinking
        for key, name, value in (("policy.thinking", "enable_thinking", thinking), ("tools", "tools", tools or None)):
            if value is not None and not (self._data.chat and name in str(self._template)):
                raise UserError(f"{key} needs a chat template that reads `{name}`, and data.chat=true.")
            self._options |= {} if value is None else {name: value}

        if tools:
            self.format_for(tools)

        new, context = config.rollout.max_new_tokens, self.vocabulary.context or np.inf
        self.max_first_tokens = self._data.max_prompt_tokens
        """The most tokens in an episode's first prompt."""
        self.limit_text = f"data.max_prompt_tokens={self._data.max_prompt_tokens}"
        """How messages name that limit."""
        self.max_later_tokens = int(min(context, config.max_episode_tokens) - new)
        """The most tokens in any turn's prompt, which holds the turns before it."""
        if self.max_later_tokens < self.max_first_tokens:
            self.max_first_tokens, self.limit_text = (
                self.max_later_tokens,
                f"the model's {context} tokens less rollout.max_new_tokens={new}",
            )

        self._imitates = config.algorithm.imitates
        if self._imitates and self.vocabulary.context:
            self.limit_text += f", or with its reply than the model's {context} tokens"

    @cached_property
    def tool_format(self) -> ToolFormat:
        """How the model writes a call. It is refused unless it is told of its tools, and hears their replies."""
        found = ToolFormat.of(self.vocabulary, self._template, self._chat)
        result = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": _RESULT_MARK}
        if _RESULT_MARK not in self._after_calls(found, [ToolCall("tool", {}).as_written(0)], [result]):
            raise UserError("the model cannot use tools: its chat template shows no tool's reply after a stop token.")
        return found

    @cached_property
    def _format_without_tools(self) -> ToolFormat:
        """A model's thoughts may have marks of their own, even where it calls nothing."""
        try:
            return self.tool_format
        except UserError:
            return ToolFormat()

    def format_for(self, tools: Sequence[Schema]) -> ToolFormat:
        return self.tool_format if tools else self._format_without_tools

    def encode(self, key: str, problems: Sequence[Problem]) -> list[tuple[Problem, TokenizedPrompt]]:
        """Tokenise the problems, and leave out those that are too long. Repeats of a prompt share its tokens."""
        self.refuse_if_templated(problems[0])
        firsts: dict[tuple, int] = {}
        first_rows = [
            firsts.setdefault(
                (repr(problem.prompt), problem.system, problem.images, repr(problem.template_options)), row
            )
            for row, problem in enumerate(problems)
        ]
        distinct, prompts = list(firsts.values()), dict[int, TokenizedPrompt]()
        for start in range(0, len(distinct), _TOKENISED_AT_ONCE):
            rows = distinct[start : start + _TOKENISED_AT_ONCE]
            prompts |= zip(rows, self.tokenize([problems[row] for row in rows]), strict=True)
        if 2 * len(distinct) <= len(problems):
            log.warning(f"{key}: {len(problems) - len(distinct)} of {len(problems)} rows repeat an earlier prompt.")
        paired = zip(problems, (prompts[row] for row in first_rows), strict=True)
        kept = [(problem, prompt) for problem, prompt in paired if self.fits(problem, prompt)]
        if not kept:
            raise UserError(f"{key}: every prompt is longer than {self.limit_text}.")
        if dropped := len(problems) - len(kept):
            reason = f"{key}: {dropped} of {len(problems)} prompts are longer than {self.limit_text}"
            if key == "data.eval":
                longest = max(len(prompt.ids) for prompt in prompts.values())
                advice = f"and the score would leave them out. The longest has {longest} tokens."
                self._run.refuse_unless("partial_eval", f"{reason}, {advice}")
            log.warning(f"{reason}, and are left out.")
        return kept

    def fits(self, problem: Problem, prompt: TokenizedPrompt) -> bool:
        """Return whether a prompt is within its limit, and any reply that is imitated within the model's context."""
        if len(prompt.ids) > self.max_first_tokens:
            return False
        if not (self._imitates and problem.reply and self.vocabulary.context):
            return True
        reply, room = self.as_written(problem)[0], self.vocabulary.context - len(prompt.ids)
        return len(reply.encode()) < room or len(self._tokenizer.encode(reply, verbose=False)) < room

    def first(self, problem: Problem) -> TokenizedPrompt:
        """Tokenise the messages with which an environment begins an episode."""
        (prompt,) = self.tokenize([problem])
        if not 0 < (length := len(prompt.ids)) <= self.max_first_tokens:
            raise UserError(f"{problem.name} begins with {length} tokens. That must be from 1 to {self.limit_text}.")
        return prompt

    def of_messages(self, messages: Sequence[Message], **options: Any) -> TokenizedPrompt:
        """Tokenise a whole conversation that a harness has sent."""
        cleaned = self._format_without_tools.for_template(self._cleaned(messages))
        with _refusals():
            ids = self._ids(self._chat(cleaned, **options))
        return TokenizedPrompt(ids, ids)

    def tokenize(self, problems: Sequence[Problem]) -> list[TokenizedPrompt]:
        texts = list(map(self._render, problems))
        # A chat template writes its own special tokens.
        encoded = self._tokenizer(texts, add_special_tokens=not self._data.chat, verbose=False)["input_ids"]
        return list(map(self._prompt, problems, texts, encoded))

    def as_written(self, problem: Problem) -> tuple[str, int]:
        """Return the text of a problem's reply as the chat template writes it, and the token that ends it."""
        assert problem.reply
        stops = {self._tokenizer.decode([stop]): stop for stop in self.vocabulary.stop_ids}
        messages = problem.messages(self._data.instruction)
        if not self._data.chat or messages[-1]["role"] == "assistant":
            return as_text(problem.reply["content"]), self.vocabulary.stop_ids[0]
        if problem.reply.get("tool_calls") and "tool_calls" not in str(self._template):
            raise UserError(f"{problem.name} calls a tool, and the chat template does not write that.")
        conversation = self._render(problem, problem.reply)
        text = replies.after_prompt(problem.name, problem.reply, self._render(problem), conversation)
        end = self.vocabulary.stop_pattern.search(text)
        return (text[: end.start()], stops[end[0]]) if end else (text, self.vocabulary.stop_ids[0])

    def refuse_if_templated(self, problem: Problem) -> None:
        """Refuse a prompt that holds one of the tokens with which the template frames a turn."""
        if problem.images or not self._data.chat:
            return
        rendered = self._render(problem)
        text = as_text(problem.messages("")[-1]["content"])
        stops = [stop for stop in self.vocabulary.stop_ids if stop not in self.vocabulary.placeholders]
        marks = [self._tokenizer.decode([stop]) for stop in stops]
        marks += [special for special in self.vocabulary.special_tokens if special in rendered.replace(text, "")]
        if found := next((mark for mark in marks if len(mark) > 1 and "think" not in mark and mark in text), None):
            self._run.refuse_unless(
                "doubtful_data",
                f"{problem.name} holds {found}, a token of the chat template, which would be put around it again. If "
                "the prompts are already in the model's format, set data.chat=false.",
            )

    def after_reply(self, reply: Message, messages: Sequence[Message], last_token: int, **options: Any) -> np.ndarray:
        """Return the ids between a reply, which ended with `last_token`, and the model's turn after these messages."""
        messages, has_stopped = self._cleaned(messages), last_token in self.vocabulary.stop_ids
        if not self._data.chat:
            return self._ids("\n\n".join(message["content"] for message in messages))
        if "tool_calls" in reply:
            text = self._after_calls(self.tool_format, reply["tool_calls"], messages, **options)
            return self._ids(self.vocabulary.stop_pattern.sub("", text, count=1) if has_stopped else text)
        text = self._after_mark([{"role": "assistant", "content": _REPLY_MARK}, *messages], **options)
        return self._ids(text.removeprefix(self._tokenizer.decode([last_token])) if has_stopped else text)

    def _after_calls(
        self, tool_format: ToolFormat, calls: Sequence[Message], messages: Sequence[Message], **options: Any
    ) -> str:
        """Return the template's text from the stop token that follows some calls. One call stands for them all."""
        name = self.vocabulary.without_special_tokens(calls[-1]["function"]["name"])
        call = {**calls[-1], "function": {"name": name, "arguments": {"text": _REPLY_MARK}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._after_mark([*tool_format.for_template([reply]), *messages], **options)
        return text[stop.start() :] if (stop := self.vocabulary.stop_pattern.search(text)) else ""

    def _after_mark(self, messages: Sequence[Message], **options: Any) -> str:
        with _refusals("the messages that follow a reply"):
            return self._chat([{"role": "user", "content": "?"}, *messages], **options).partition(_REPLY_MARK)[2]

    def _cleaned(self, messages: Sequence[Message]) -> list[Message]:
        clean = self.vocabulary.without_special_tokens
        return [{**each, **{key: clean(each[key]) for key in ("content", "name") if key in each}} for each in messages]

    def _ids(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int64)

    def _chat(self, messages: Sequence[Message], *, is_whole: bool = False, **own: Any) -> str:
        if self._image_processor:  # Some of their templates read nothing but parts.
            messages = list(map(_in_parts, messages))
        ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, **{ending: not is_whole}, **self._options | own
        )

    def _render(self, problem: Problem, reply: Message | None = None) -> str:
        """Return a problem's prompt, or with a `reply`, its whole conversation."""
        if "tools" in problem.template_options and not (self._data.chat and "tools" in str(self._template)):
            reason = f"{problem.name} has tools, which the model is not told of: no chat template here reads them."
            self._run.refuse_unless("doubtful_data", reason)
        if problem.images and not (self._image_processor and self._data.chat):
            raise UserError(
                f"{problem.name} has an image, which needs data.chat=true and a model of one of these types: "
                f"{', '.join(images.VLM_TYPES)}. policy.path is a {self.vocabulary.model.model_type}."
            )
        messages = problem.messages(self._data.instruction)
        if not self._data.chat:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._chat([*messages, *filter(None, [reply])], is_whole=bool(reply), **problem.template_options)
        except TemplateError as error:
            raise UserError(f"{problem.name}: the chat template refuses these messages: {error}") from None

    def _prompt(self, problem: Problem, text: str, ids: list[int]) -> TokenizedPrompt:
        if max(ids, default=0) >= self.vocabulary.size:
            raise UserError(f"{problem.name} has token {max(ids)}, which the model lacks. Check policy.tokenizer.")
        bare = np.array(ids, dtype=np.int64)
        if not self._image_processor or not (problem.images or self.vocabulary.model.image_token_id in ids):
            return TokenizedPrompt(bare, bare)
        try:
            return TokenizedPrompt(
                np.array(self._image_processor.expand(text, ids, images.unpack(images.pack(problem.images)))), bare
            )
        except (OSError, ValueError) as error:
            raise UserError(f"{problem.name}: its images cannot be used: {error}") from None


@contextmanager
def _refusals(what: str = "these messages") -> Iterator[None]:
    try:
        yield
    except (TemplateError, TypeError) as error:
        raise UserError(f"the chat template refuses {what}: {error}") from None


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
