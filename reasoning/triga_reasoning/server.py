"""OpenAI's chat API on transformers alone, one request at a time: for a machine with neither vLLM nor SGLang."""

import hmac
import json
import signal
import threading
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from triga import UserError
from triga.builders import Address
from triga.run import progress
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.inference import ChatModel

MOST_BYTES = 4 * 2**20


def serve(policy: CausalLMConfig, precision: str, address: Address) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    model = ChatModel(policy, precision)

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
                reply = model.infer(request := json.loads(self.rfile.read(int(length))))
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
