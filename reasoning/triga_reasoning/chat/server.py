"""OpenAI's chat API on transformers alone: for a machine with neither vLLM nor SGLang."""

import asyncio
import hmac
import json
import signal
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from triga import UserError
from triga.builders import Address
from triga.results import progress
from triga_reasoning.chat.model import ChatJob, ChatModel
from triga_reasoning.config.text import CausalLMConfig

MOST_BYTES = 4 * 2**20
_GRACE_S = 30


def serve(policy: CausalLMConfig, precision: str, address: Address) -> None:
    """Serve until SIGTERM or Ctrl-C, and then give the requests under way half a minute to finish."""
    model = ChatModel(policy, precision)
    try:
        listener = socket.create_server((address.host, address.port), backlog=2048)
    except OSError as error:
        raise UserError(f"cannot listen on {address.host}, port {address.port}: {error.strerror or error}.") from None
    with listener, ThreadPoolExecutor(1) as worker:
        app = _Api(model, address.api_key, worker).app()
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=_GRACE_S))
        for number in (signal.SIGTERM, signal.SIGINT):  # Once it has stopped, uvicorn sends itself the signal again.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        progress.say(f"Serving {model.name} at http://{address.host}:{listener.getsockname()[1]}/v1")
        server.run([listener])


class _Api:
    """Requests are checked as they come, and then take turns in `worker`."""

    def __init__(self, model: ChatModel, api_key: str | None, worker: ThreadPoolExecutor) -> None:
        self._model, self._api_key, self._worker = model, api_key, worker

    def app(self) -> Starlette:
        routes = [Route(path, lambda request: _json({})) for path in ("/health", "/healthz")]
        routes += [Route("/v1/models", self._models), Route("/v1/chat/completions", self._chat, methods=["POST"])]
        refusals = dict.fromkeys((HTTPException, UserError, ClientDisconnect), _refusal)
        return Starlette(routes=routes, exception_handlers=refusals)

    def _admit(self, request: Request) -> None:
        given, due = request.headers.get("Authorization", "").encode("latin-1"), f"Bearer {self._api_key}".encode()
        if "Origin" in request.headers or (self._api_key and not hmac.compare_digest(given, due)):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "the API key is wrong, or the request is a web page's.")

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        return _json({"object": "list", "data": [{"id": self._model.name, "object": "model"}]})

    async def _chat(self, request: Request) -> Response:
        self._admit(request)
        job = self._model.accept(await _read_json(request))
        if job.request.stream:
            return StreamingResponse(self._events(job), media_type="text/event-stream")
        hang_up = asyncio.ensure_future(request.receive())  # After the body, that is all that can come.
        hang_up.add_done_callback(lambda _: job.cancelled.set())
        try:
            await self._run(job, lambda chunk: None)
        finally:
            hang_up.cancel()
        return _json(job.answer())

    def _run(self, job: ChatJob, send: Callable[[dict[str, Any]], object]) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._worker.submit(self._model.run, job, send))

    async def _events(self, job: ChatJob) -> AsyncIterator[str]:
        loop, chunks = asyncio.get_running_loop(), asyncio.Queue[dict[str, Any] | None]()
        running = self._run(job, lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk))
        running.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await chunks.get():
                yield f"data: {json.dumps(chunk)}\n\n"
                await asyncio.sleep(0)  # A hang-up is noticed only here, if chunks come faster than they are sent.
        finally:
            job.cancelled.set()
        await running
        if job.request.include_usage:
            yield f"data: {json.dumps(job.chunk([]) | {'usage': job.usage()})}\n\n"
        yield "data: [DONE]\n\n"


async def _read_json(request: Request) -> Any:
    too_large = HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a body has at most {MOST_BYTES} bytes.")
    if int(request.headers.get("Content-Length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise too_large
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the body cannot be read as JSON: {error}") from None


def _refusal(request: Request, error: Exception) -> Response:
    status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        message = "this serves POST /v1/chat/completions and GET /v1/models."
    return _json({"error": {"message": message, "type": "invalid_request_error"}}, status)


def _json(body: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
