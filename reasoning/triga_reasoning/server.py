"""OpenAI's chat API on transformers alone, one request at a time: for a machine with neither vLLM nor SGLang."""

import hmac
import json
import signal
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from triga import UserError
from triga.builders import Address
from triga.device import Compute
from triga.run import progress
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.model import loading
from triga_reasoning.model.tokens import Vocabulary

MOST_BYTES = 4 * 2**20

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


class _Model:
    def __init__(self, policy: CausalLMConfig, precision: str) -> None:
        compute = Compute.detect(precision, gpu=True)
        self.name, self._vocabulary, self._turn = policy.path, Vocabulary.load(policy), threading.Lock()
        self._model = loading.load(policy, compute.dtype, meta_init=False).eval()
        for parameter in self._model.parameters():  # and not the buffers: rotary frequencies must stay wide
            parameter.data = parameter.data.to(compute.dtype)
        self._model.to(compute.device)

    def answer(self, request: Any) -> dict[str, Any]:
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


def serve(policy: CausalLMConfig, precision: str, address: Address) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    model = _Model(policy, precision)

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def handle(self) -> None:
            with suppress(ConnectionError):  # the client has left
                super().handle()

        def do_GET(self) -> None:
            if self.path in ("/health", "/healthz"):
                self._send(HTTPStatus.OK, {})
            elif self._admit("/v1/models"):
                self._send(HTTPStatus.OK, {"object": "list", "data": [{"id": model.name, "object": "model"}]})

        def do_POST(self) -> None:
            if not self._admit("/v1/chat/completions"):
                return None
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or int(length) > MOST_BYTES:
                return self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a body has at most {MOST_BYTES} bytes.")
            try:
                reply = model.answer(request := json.loads(self.rfile.read(int(length))))
            except (UserError, ValueError) as error:
                return self._refuse(HTTPStatus.BAD_REQUEST, str(error))
            if not request.get("stream"):
                return self._send(HTTPStatus.OK, reply)
            reply["object"], reply["choices"][0]["delta"] = "chat.completion.chunk", reply["choices"][0].pop("message")
            return self._send(HTTPStatus.OK, f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n")

        def _admit(self, path: str) -> bool:
            given, due = self.headers.get("Authorization", "").encode(), f"Bearer {address.api_key}".encode()
            if "Origin" in self.headers or (address.api_key and not hmac.compare_digest(given, due)):
                self._refuse(HTTPStatus.UNAUTHORIZED, "the API key is wrong, or the request is a web page's.")
            elif self.path != path:
                self._refuse(HTTPStatus.NOT_FOUND, "this serves POST /v1/chat/completions and GET /v1/models.")
            else:
                return True
            return False

        def _refuse(self, status: HTTPStatus, message: str) -> None:
            self._send(status, {"error": {"message": message, "type": "invalid_request_error"}})

        def _send(self, status: HTTPStatus, body: str | Mapping[str, Any]) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if isinstance(body, str) else "application/json")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    try:
        server = ThreadingHTTPServer((address.host, address.port), Handler)
    except OSError as error:
        raise UserError(f"cannot listen on {address.host}, port {address.port}: {error.strerror or error}.") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=server.shutdown).start())
    with server:
        progress.say(f"Serving {model.name} at http://{address.host}:{server.server_port}/v1")
        server.serve_forever()
