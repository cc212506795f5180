"""One server on loopback, with an endpoint of its own for each episode."""

import asyncio
import os
import resource
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from triga import UserError
from triga.rollout.calls import ClientCall, Unanswered
from triga_reasoning.chat import answer, http
from triga_reasoning.chat.request import ChatRequest, checked

_HOST = "127.0.0.1"
_MODEL = "policy"
_KEEP_ALIVE_S = 3600
"""A client that has waited through an update must not find its connection closed as it sends."""


class Endpoint(NamedTuple):
    """Where one episode's harness calls the policy, as any OpenAI client takes it."""

    base_url: str
    api_key: str
    model: str


@dataclass(frozen=True)
class Call(ClientCall[tuple[answer.Json, answer.Json]]):
    """A request that waits for its choice and its usage."""

    request: ChatRequest


Calls = asyncio.Queue[Call | None]
"""An episode's calls as they come. None says that its harness has ended."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the run's.


class Endpoints:
    """The server. An episode's secret is in its URL, so a harness that cannot be given a key is safe too."""

    def __init__(self) -> None:
        _allow_connections()
        self._listener = socket.create_server((_HOST, 0), backlog=4096)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._open: dict[str, Calls] = {}
        self._unanswered = Unanswered()
        self._abandoned: dict[str, dict[str, asyncio.Task[tuple[answer.Json, answer.Json]]]] = {}
        """For each open episode, the answers whose client has hung up, by their requests. Its retry gets that one."""
        routes = [
            Route("/{key}/v1/models", self._models),
            Route("/{key}/v1/chat/completions", self._chat, methods=["POST"]),
        ]
        options = {"log_config": None, "access_log": False, "lifespan": "off", "timeout_keep_alive": _KEEP_ALIVE_S}
        self._server = _Server(uvicorn.Config(http.application(routes), ws="none", **options))  # type: ignore[arg-type]
        self._serving: asyncio.Task[None] | None = None

    def open(self) -> tuple[Endpoint, Calls]:
        self._serving = self._serving or asyncio.create_task(self._server.serve([self._listener]))
        key = secrets.token_hex(16)
        self._open[key], self._abandoned[key] = Calls(), {}
        return Endpoint(f"http://{_HOST}:{self._listener.getsockname()[1]}/{key}/v1", key, _MODEL), self._open[key]

    def close(self, endpoint: Endpoint) -> None:
        calls = self._open.pop(endpoint.api_key, Calls())
        self._abandoned.pop(endpoint.api_key, None)
        while not calls.empty():
            if call := calls.get_nowait():
                call.refuse("this episode is over.")

    async def stop(self) -> None:
        self._open.clear()
        self._unanswered.refuse_all("the run has stopped.")
        self._server.should_exit = self._server.force_exit = True
        if self._serving:
            await self._serving
        self._listener.close()

    def _calls(self, request: Request) -> Calls:
        if (calls := self._open.get(request.path_params["key"])) is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "no open episode has this endpoint.")
        return calls

    async def _models(self, request: Request) -> Response:
        self._calls(request)
        return http.model_list(_MODEL)

    async def _chat(self, request: Request) -> Response:
        self._calls(request)
        call = Call(checked(await http.read_json(request)))
        if call.request.n > 1 or call.request.logprobs:
            raise UserError("n and logprobs are not supported in training. rollout.group_size repeats a whole episode.")
        choice, usage = await self._answer(request, call)
        envelope = answer.Envelope(_MODEL)
        if not call.request.stream:
            return http.json_response(envelope.whole([choice], usage))
        chunks = [envelope.chunk([answer.as_delta(choice)])]
        chunks += [envelope.chunk([]) | {"usage": usage}] if call.request.include_usage else []
        return Response("".join(map(http.event, chunks)) + http.LAST_EVENT, media_type="text/event-stream")

    async def _answer(self, request: Request, call: Call) -> tuple[answer.Json, answer.Json]:
        calls, abandoned = self._calls(request), self._abandoned[request.path_params["key"]]
        if not (reply := abandoned.pop(identity := repr(call.request), None)):
            calls.put_nowait(call)
            reply = asyncio.create_task(self._unanswered.wait_for(call))
            reply.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may come back for it.
        hang_up = asyncio.ensure_future(request.receive())  # After the body, that is all that can come.
        await asyncio.wait([reply, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not hang_up.cancel():
            abandoned[identity] = reply
            raise ClientDisconnect
        return reply.result()


def _allow_connections() -> None:
    """Each open episode takes two file descriptors, and no proxy is to see its calls."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if exempt != "*" and _HOST not in exempt.split(","):
        os.environ["no_proxy"] = ",".join(filter(None, [exempt, _HOST]))
