"""openpi's websocket protocol: the server sends its metadata first, and then a reply to each request."""

import hmac
import ipaddress
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from http import HTTPStatus
from typing import Any, Protocol

import msgpack
import numpy as np
import websockets.asyncio.server as websockets
from websockets import CloseCode, ConnectionClosed, Request, Response

from triga import UserError
from triga.builders import Address

log = logging.getLogger("triga.server")

MOST_BYTES = 32 * 2**20


class Client(Protocol):
    """The server's side of one connection."""

    async def answer(self, request: Any) -> dict[str, Any]:
        """Return a reply, with its `actions`. An error is sent to the client, and ends the connection."""
        ...

    def close(self) -> None: ...


@asynccontextmanager
async def listening(
    address: Address, metadata: Mapping[str, Any], new_client: Callable[[], Client]
) -> AsyncIterator[str]:
    """Serve for as long as the body runs. It gets the server's URL."""
    logging.getLogger("websockets").addHandler(logging.NullHandler())  # a stray request is not worth a traceback
    # A web page could otherwise reach a server on loopback. Only browsers send an origin.
    limits: dict[str, Any] = {"max_size": MOST_BYTES, "max_queue": 2, "compression": None, "origins": [None]}
    handler, authorize = partial(_serve_client, metadata, new_client), partial(_authorize, address.api_key)
    try:
        server = await websockets.serve(handler, address.host, address.port, process_request=authorize, **limits)
    except OSError as error:
        raise UserError(f"cannot listen on {address.host}, port {address.port}: {error.strerror or error}.") from None
    async with server:
        places = [socket.getsockname()[:2] for socket in server.sockets]
        if not address.api_key and not all(ipaddress.ip_address(host).is_loopback for host, _ in places):
            log.warning("anyone who can reach this machine can use the policy. --api-key asks clients for a key.")
        host, port = places[0]
        yield f"ws://{f'[{host}]' if ':' in host else host}:{port}"


def _authorize(api_key: str | None, connection: websockets.ServerConnection, request: Request) -> Response | None:
    if request.path == "/healthz":
        return connection.respond(HTTPStatus.OK, "OK\n")
    given = ",".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
    if api_key and not hmac.compare_digest(given, f"Api-Key {api_key}".encode()):
        return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
    return None


async def _serve_client(
    metadata: Mapping[str, Any], new_client: Callable[[], Client], connection: websockets.ServerConnection
) -> None:
    with suppress(ConnectionClosed), closing(new_client()) as client:
        await connection.send(_pack(metadata))
        async for message in connection:
            started = time.perf_counter()
            try:
                reply = await client.answer(_unpack(message))
            except Exception as error:
                if not isinstance(error, UserError):
                    log.warning(f"a request failed: {error!r}")
                await connection.send(f"error: {error}" if isinstance(error, UserError) else f"error: {error!r}")
                await connection.close(CloseCode.INTERNAL_ERROR, "See the frame before this one.")
                return
            timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
            await connection.send(_pack(reply | {"server_timing": timing}))


def _pack(message: Mapping[str, Any]) -> bytes:
    def pack_array(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(message, default=pack_array)


def _unpack(message: str | bytes) -> Any:
    try:
        return msgpack.unpackb(message, object_hook=_unpack_array)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise UserError(f"a request is a binary msgpack map, with arrays as openpi packs them ({error}).") from None


def _unpack_array(packed: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in packed and b"__npgeneric__" not in packed:
        return packed
    if (dtype := np.dtype(packed[b"dtype"])).kind not in "biufSU":
        raise ValueError(f"{dtype} is neither numbers nor text")
    if b"__npgeneric__" in packed:
        return packed[b"data"]
    return np.frombuffer(packed[b"data"], dtype).reshape(packed[b"shape"])
