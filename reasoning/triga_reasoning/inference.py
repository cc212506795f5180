"""A language model as its users call it: a request of OpenAI's chat API in, and its reply out."""

import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from triga import UserError
from triga.device import Compute
from triga_envs.errors import suggest
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.model import loading
from triga_reasoning.model.tokens import Vocabulary

_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-9, 1),
    "top_k": (-1, 2**31),
    "presence_penalty": (-2, 2),
    "max_tokens": (1, 2**31),
    "max_completion_tokens": (1, 2**31),
    "seed": (-(2**63), 2**63),
    "n": (1, 1),
}
_OTHERS = ("model", "messages", "stream", "user", "chat_template_kwargs", "enable_thinking")


class ChatModel:
    """What `triga.load_policy` returns for a language model, and what `triga serve` answers with on transformers."""

    def __init__(self, policy: CausalLMConfig, precision: str) -> None:
        compute = Compute.detect(precision, gpu=True)
        self.name, self._vocabulary, self._turn = policy.path, Vocabulary.load(policy), threading.Lock()
        self._model = loading.load(policy, compute.dtype, meta_init=False).eval()
        for parameter in self._model.parameters():  # and not the buffers: rotary frequencies must stay wide
            parameter.data = parameter.data.to(compute.dtype)
        self._model.to(compute.device)

    def generate(self, prompt: str | list[dict[str, str]], **options: Any) -> str:
        """Return the reply to a user's text, or to a list of messages. The options are a request's, as `max_tokens`."""
        if unknown := [key for key in options if key not in (*_RANGES, *_OTHERS)]:
            raise UserError(f"generate has no option {unknown[0]}. {suggest(unknown[0], (*_RANGES, *_OTHERS))}")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.infer({"messages": messages, **options})["choices"][0]["message"]["content"]

    def infer(self, request: Any) -> dict[str, Any]:
        """Answer the body of a request to `/v1/chat/completions`."""
        options, tokenizer = _checked(request), self._vocabulary.tokenizer
        thinking = (options | options.get("chat_template_kwargs", {})).get("enable_thinking")
        template = {"add_generation_prompt": True, **({} if thinking is None else {"enable_thinking": thinking})}
        with self._turn:
            try:
                ids = tokenizer.apply_chat_template(options["messages"], return_tensors="pt", **template)["input_ids"]
            except TemplateError as error:
                raise UserError(f"the chat template refuses these messages: {error}") from None
            room = (self._vocabulary.context or 4096) - ids.shape[1]
            if room < 1 or not ids.numel():
                raise UserError(f"the prompt has {ids.shape[1]} tokens, which leaves the model nothing to do.")
            limit = min(room, int(options.get("max_completion_tokens") or options.get("max_tokens") or room))
            new = self._generate(ids.to(self._model.device), limit, options)
            stopped = new[-1] in self._vocabulary.stop_ids
            text = tokenizer.decode(new[:-1] if stopped else new, skip_special_tokens=True)
        message, used = {"role": "assistant", "content": text}, ids.shape[1]
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.name,
            "choices": [{"index": 0, "message": message, "finish_reason": "stop" if stopped else "length"}],
            "usage": {"prompt_tokens": used, "completion_tokens": len(new), "total_tokens": used + len(new)},
        }

    def _generate(self, ids: torch.Tensor, limit: int, options: Mapping[str, Any]) -> list[int]:
        def penalise(sequence: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            present = torch.zeros_like(logits).scatter(1, sequence[:, ids.shape[1] :], 1)
            return logits - options.get("presence_penalty", 0) * present

        sampling = {"temperature": float(options.get("temperature", 1)), "top_p": options.get("top_p", 1)}
        sampling = sampling | {"top_k": max(0, int(options.get("top_k", 0))), "do_sample": True}
        stops = list(self._vocabulary.stop_ids)
        ends = {"max_new_tokens": limit, "eos_token_id": stops, "pad_token_id": next(iter(stops), 0)}
        torch.manual_seed(options["seed"]) if "seed" in options else torch.seed()
        settings = GenerationConfig(**ends, **(sampling if sampling["temperature"] else {}))
        mask = torch.ones_like(ids)
        return self._model.generate(ids, settings, [penalise], attention_mask=mask)[0, ids.shape[1] :].tolist()


def _checked(request: Any) -> dict[str, Any]:
    """Check a chat request. An option that would be ignored is refused."""
    if not isinstance(request, dict):
        raise UserError("the body must be a JSON object.")
    options = {key: value for key, value in request.items() if value is not None}
    if unknown := [key for key, value in options.items() if value and key not in (*_RANGES, *_OTHERS)]:
        raise UserError(f"{unknown[0]} is not supported without vLLM or SGLang.")
    for key, (low, high) in _RANGES.items():
        if key in options and not (isinstance(options[key], int | float) and low <= options[key] <= high):
            raise UserError(f"{key} must be a number from {low} to {high}.")
    messages, extras = options.get("messages"), options.get("chat_template_kwargs", {})
    texts = isinstance(messages, list) and all(isinstance(m, dict) for m in messages)
    if (
        not messages
        or not texts
        or not all(isinstance(m.get(key), str) for m in messages for key in ("role", "content"))
    ):
        raise UserError("messages must be a list in which each has a role, and text as its content.")
    if not isinstance(extras, dict) or extras.keys() - {"enable_thinking"}:
        raise UserError("chat_template_kwargs takes only enable_thinking without vLLM or SGLang.")
    return options
