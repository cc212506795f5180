"""Answering chat requests on transformers, one at a time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from triga import UserError
from triga.device import Compute
from triga_envs.errors import suggest
from triga_reasoning.chat import answer
from triga_reasoning.chat.reply import ChatReply
from triga_reasoning.chat.request import OPTIONS, ChatRequest, checked
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.model import loading
from triga_reasoning.model.tokens import Vocabulary
from triga_reasoning.model.tool_calls import ToolFormat

_SLICE = 2**15
"""The characters of a long prompt that are counted at a time. Tokenising takes a hundred times a text's memory."""


@dataclass
class ChatJob:
    """A request that has been checked and tokenised, and its replies."""

    request: ChatRequest
    prompt: list[int]
    replies: list[ChatReply]
    envelope: answer.Envelope
    cancelled: threading.Event = field(default_factory=threading.Event)
    choices: list[answer.Json] = field(default_factory=list)
    """Each reply's entry in the answer, once all have ended."""

    def usage(self) -> answer.Json:
        return answer.usage(len(self.prompt), sum(len(reply.ids) for reply in self.replies))

    def answer(self) -> dict[str, Any]:
        return self.envelope.whole(self.choices, self.usage())


class ChatModel:
    """What `triga.load_policy` returns for a language model, and what `triga serve` answers with on transformers."""

    def __init__(self, policy: CausalLMConfig, precision: str) -> None:
        compute = Compute.detect(precision, gpu=True)
        self.name, self._vocabulary, self._turn = policy.path, Vocabulary.load(policy), threading.Lock()
        self._model = loading.load(policy, compute.dtype, meta_init=False).eval()
        self._model.generation_config = GenerationConfig()  # Only the request says how to sample.
        for parameter in self._model.parameters():  # and not the buffers: rotary frequencies must stay wide
            parameter.data = parameter.data.to(compute.dtype)
        self._model.to(compute.device)

    def generate(self, prompt: str | list[dict[str, str]], **options: Any) -> str:
        """Return the reply to a user's text, or to a list of messages. The options are a request's, as `max_tokens`."""
        if unknown := [key for key in options if key not in OPTIONS]:
            raise UserError(f"generate has no option {unknown[0]}. {suggest(unknown[0], OPTIONS)}")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.infer({"messages": messages, **options})["choices"][0]["message"]["content"]

    def infer(self, request: Any) -> dict[str, Any]:
        """Answer the body of a request to `/v1/chat/completions`."""
        self.run(job := self.accept(request), lambda chunk: None)
        return job.answer()

    def accept(self, body: Any) -> ChatJob:
        """Check and tokenise a request. That does not wait for the model."""
        request, context = checked(body), self._vocabulary.context or 4096
        prompt = self._tokenize(request, context)
        room = context - len(prompt)
        replies = [
            ChatReply(self._vocabulary, request, min(room, request.max_tokens or room)) for _ in range(request.n)
        ]
        return ChatJob(request, prompt, replies, answer.Envelope(self.name))

    def run(self, job: ChatJob, send: Callable[[dict[str, Any]], object]) -> None:
        """Write a job's replies, until they end or it is cancelled.

        `send` gets a chunk for each token, or if the request has tools, one chunk at the end.
        """
        request, device = job.request, self._model.device
        generator = torch.Generator(device)
        generator.seed() if request.seed is None else generator.manual_seed(request.seed)

        def choose(sequences: Tensor, logits: Tensor) -> Tensor:
            """Draw each reply's token, and return scores that leave `generate` no other choice."""
            tokens = _draw(request, logits, sequences[:, len(job.prompt) :], generator)
            for index, token in enumerate(tokens.tolist()):
                if not job.replies[index].finish_reason:
                    entry = self._extend(job, index, token, logits[index])
                    if not request.tools:
                        send(job.envelope.chunk([entry]))
            return torch.zeros_like(logits).scatter(1, tokens[:, None], 1)

        def is_over(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            over = job.cancelled.is_set() or all(reply.finish_reason for reply in job.replies)
            return torch.full((len(sequences),), over, device=device)

        ids = torch.tensor([job.prompt] * request.n, device=device)
        settings = GenerationConfig(max_new_tokens=(self._vocabulary.context or 4096) - len(job.prompt))
        with self._turn:
            if not job.cancelled.is_set():
                self._model.generate(ids, settings, [choose], [is_over], attention_mask=torch.ones_like(ids))
        job.choices = [self._choice(job, index) for index in range(request.n)]
        if request.tools:
            send(job.envelope.chunk([*map(answer.as_delta, job.choices)]))

    def _choice(self, job: ChatJob, index: int) -> answer.Json:
        reply, request, vocabulary = job.replies[index], job.request, self._vocabulary
        message = {"role": "assistant", "content": reply.text}
        choice = {"index": index, "message": message, "finish_reason": reply.finish_reason}
        if request.tools:
            text = vocabulary.opened_thoughts(job.prompt) + reply.with_special_tokens()
            parsed = request.allowed(self._tool_format.parse(text, request.tools))
            choice = answer.parsed_choice(index, parsed, text, reply.finish_reason, vocabulary)
        return choice | {"logprobs": {"content": reply.logprobs} if request.logprobs else None}

    @cached_property
    def _tool_format(self) -> ToolFormat:
        return ToolFormat.of(self._vocabulary, self._vocabulary.tokenizer.chat_template, self._render)

    def _render(self, messages: list[Any], *, is_whole: bool = False, **options: Any) -> str:
        template = self._vocabulary.tokenizer.apply_chat_template
        return template(messages, tokenize=False, add_generation_prompt=not is_whole, **options)

    def _tokenize(self, request: ChatRequest, context: int) -> list[int]:
        tokenizer = self._vocabulary.tokenizer
        messages = self._tool_format.for_template(request.messages) if request.tools else request.messages
        try:
            text = self._render(messages, **request.template_options)
        except (TemplateError, TypeError, RecursionError) as error:
            raise UserError(f"the chat template refuses these messages: {error!s:.300}") from None
        counted = 0
        for start in range(0, len(text) if len(text) > _SLICE else 0, _SLICE):
            counted += len(tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False, verbose=False))
            if counted > 2 * context:
                raise UserError(f"the prompt has over {counted} tokens, which leaves the model nothing to do.")
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not 0 < len(ids) < context:
            raise UserError(f"the prompt has {len(ids)} tokens, which leaves the model nothing to do.")
        return ids

    def _extend(self, job: ChatJob, index: int, token: int, logits: Tensor) -> dict[str, Any]:
        """Add a token to one reply, and return its entry in a chunk. Log-probs are at temperature 1."""
        reply = job.replies[index]
        delta = {**({} if reply.ids else {"role": "assistant"}), "content": reply.add(token)}
        choice = {"index": index, "delta": delta, "finish_reason": reply.finish_reason}
        if not job.request.logprobs:
            return choice
        logprobs = logits.log_softmax(-1).clamp(min=-9999)
        likeliest = logprobs.topk(min(job.request.top_logprobs, len(logprobs))).indices.tolist()
        drawn, *others = (self._described(each, float(logprobs[each])) for each in (token, *likeliest))
        reply.logprobs.append(drawn | {"top_logprobs": others})
        return choice | {"logprobs": {"content": reply.logprobs[-1:]}}

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._vocabulary.tokenizer.decode([token])
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}


def _draw(request: ChatRequest, logits: Tensor, written: Tensor, generator: torch.Generator) -> Tensor:
    """Return a token for each row of [replies, vocabulary] logits. `written` are the replies' tokens so far."""
    counts = torch.zeros_like(logits).scatter_add(1, written, torch.ones_like(written, dtype=logits.dtype))
    logits = logits - request.presence_penalty * (counts > 0) - request.frequency_penalty * counts
    if request.temperature < 1e-5:
        return logits.argmax(-1)
    logits = logits / request.temperature
    if request.top_k > 0:
        logits = TopKLogitsWarper(request.top_k)(written, logits)
    if request.top_p < 1:
        logits = TopPLogitsWarper(request.top_p)(written, logits)
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
