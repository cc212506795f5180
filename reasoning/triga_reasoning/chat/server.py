"""OpenAI's chat API on transformers alone: for a machine with neither vLLM nor SGLang."""

import asyncio
import hmac
import signal
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from triga import UserError
from triga.builders import Address
from triga.results import progress
from triga_reasoning.chat import http
from triga_reasoning.chat.model import ChatJob, ChatModel
from triga_reasoning.config.text import CausalLMConfig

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
        routes = [Route(path, lambda request: http.json_response({})) for path in ("/health", "/healthz")]
        routes += [Route("/v1/models", self._models), Route("/v1/chat/completions", self._chat, methods=["POST"])]
        return http.application(routes)

    def _admit(self, request: Request) -> None:
        given, due = request.headers.get("Authorization", "").encode("latin-1"), f"Bearer {self._api_key}".encode()
        if "Origin" in request.headers or (self._api_key and not hmac.compare_digest(given, due)):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "the API key is wrong, or the request is a web page's.")

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        return http.model_list(self._model.name)

    async def _chat(self, request: Request) -> Response:
        self._admit(request)
        job = self._model.accept(await http.read_json(request))
        if job.request.stream:
            return StreamingResponse(self._events(job), media_type="text/event-stream")
        hang_up = asyncio.ensure_future(request.receive())  # After the body, that is all that can come.
        hang_up.add_done_callback(lambda _: job.cancelled.set())
        try:
            await self._run(job, lambda chunk: None)
        finally:
            hang_up.cancel()
        return http.json_response(job.answer())

    def _run(self, job: ChatJob, send: Callable[[dict[str, Any]], object]) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._worker.submit(self._model.run, job, send))

    async def _events(self, job: ChatJob) -> AsyncIterator[str]:
        loop, chunks = asyncio.get_running_loop(), asyncio.Queue[dict[str, Any] | None]()
        running = self._run(job, lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk))
        running.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await chunks.get():
                yield http.event(chunk)
                await asyncio.sleep(0)  # A hang-up is noticed only here, if chunks come faster than they are sent.
        finally:
            job.cancelled.set()
        await running
        if job.request.include_usage:
            yield http.event(job.envelope.chunk([]) | {"usage": job.usage()})
        yield http.LAST_EVENT
