"""Any robot policy over openpi's websocket protocol: metadata first, then a chunk for each observation."""

import asyncio
import hmac
import ipaddress
import itertools
import logging
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgpack
import numpy as np
import websockets.asyncio.server as websockets
from websockets import CloseCode, ConnectionClosed, Request, Response

from triga import UserError
from triga.builders import Address
from triga.config import Config
from triga.policy import Policy
from triga.ragged import Columns
from triga.results import progress
from triga.rollout.engine import Engine
from triga_embodied.inference import RobotPolicy
from triga_envs import Spec

log = logging.getLogger("triga.server")

MOST_BYTES = 32 * 2**20


class _Server:
    def __init__(self, policy: RobotPolicy, api_key: str | None) -> None:
        self._policy, self._api_key = policy, api_key

    def authorize(self, connection: websockets.ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._api_key and not hmac.compare_digest(given, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
        return None

    async def serve_client(self, connection: websockets.ServerConnection) -> None:
        """Answer one client's requests until it leaves.

        A client's noise is keyed by the number of its request, so no other client changes its actions.
        """
        with suppress(ConnectionClosed):
            await connection.send(_pack(self._policy.metadata))
            for number in itertools.count():
                message = await connection.recv()
                try:
                    reply = await self._answer(message, number)
                except Exception as error:
                    if not isinstance(error, UserError):
                        log.warning(f"a request failed: {error!r}")
                    await connection.send(f"error: {error}" if isinstance(error, UserError) else f"error: {error!r}")
                    await connection.close(CloseCode.INTERNAL_ERROR, "See the frame before this one.")
                    return
                await connection.send(reply)

    async def _answer(self, message: str | bytes, number: int) -> bytes:
        started = time.perf_counter()
        actions = await self._policy.act(await asyncio.to_thread(self._read, message), number)
        timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
        return _pack({"actions": actions, "server_timing": timing})

    def _read(self, message: str | bytes) -> Columns:
        try:
            request = msgpack.unpackb(message, object_hook=_unpack_array)
        except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
            raise UserError(f"a request is a binary msgpack map, with arrays as openpi packs them ({error}).") from None
        return self._policy.read(request)


async def serve(config: Config, spec: Spec, policy: Policy, engine: Engine, address: Address) -> None:
    """Serve until SIGTERM or Ctrl-C. The policy runs in the engine's thread, so health checks never wait for it."""
    server, stop = _Server(RobotPolicy(config, spec, policy, engine), address.api_key), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    logging.getLogger("websockets").addHandler(logging.NullHandler())  # a stray request is not worth a traceback
    # A web page could otherwise reach a server on loopback. Only browsers send an origin.
    limits: dict[str, Any] = {"max_size": MOST_BYTES, "max_queue": 2, "compression": None, "origins": [None]}
    try:
        listening = await websockets.serve(
            server.serve_client, address.host, address.port, process_request=server.authorize, **limits
        )
    except OSError as error:
        raise UserError(f"cannot listen on {address.host}, port {address.port}: {error.strerror or error}.") from None
    async with listening:
        places = [socket.getsockname()[:2] for socket in listening.sockets]
        if not address.api_key and not all(ipaddress.ip_address(host).is_loopback for host, _ in places):
            log.warning("anyone who can reach this machine can use the policy. --api-key asks clients for a key.")
        host, port = places[0]
        progress.say(f"Serving policy={config.policy.name} at ws://{f'[{host}]' if ':' in host else host}:{port}")
        await stop.wait()


def _pack(message: Mapping[str, Any]) -> bytes:
    def pack_array(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(message, default=pack_array)


def _unpack_array(packed: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in packed and b"__npgeneric__" not in packed:
        return packed
    if (dtype := np.dtype(packed[b"dtype"])).kind not in "biufSU":
        raise ValueError(f"{dtype} is neither numbers nor text")
    if b"__npgeneric__" in packed:
        return packed[b"data"]
    return np.frombuffer(packed[b"data"], dtype).reshape(packed[b"shape"])
