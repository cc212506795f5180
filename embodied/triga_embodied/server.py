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
import torch
import websockets.asyncio.server as websockets
from websockets import CloseCode, ConnectionClosed, Request, Response

from triga import UserError, seeds
from triga.builders import Address
from triga.config import Config
from triga.policy import Policy
from triga.ragged import Column, Columns, Ragged
from triga.rollout.engine import Engine
from triga.run import progress
from triga_embodied.vla.base import VLA
from triga_embodied.vla.robot.images import bicubic
from triga_envs import Spec
from triga_envs.actions import ActionScale

log = logging.getLogger("triga.server")

MOST_BYTES = 32 * 2**20
_MOST_PROMPT_BYTES = 4096
_LONGEST_SIDE = 4096


class _Server:
    def __init__(self, config: Config, spec: Spec, policy: Policy, engine: Engine, api_key: str | None) -> None:
        self._config, self._spec, self._engine, self._api_key = config, spec, engine, api_key
        self._resizes_itself = isinstance(policy, VLA)
        self._scale = ActionScale(spec.action_ranges, spec.choices) if spec.action_ranges else None
        reads = getattr(policy, "reads", spec.shapes)
        self._keys = {"prompt" if key == "instruction" else f"observation/{key}": key for key in reads}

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
            await connection.send(_pack(self._metadata()))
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

    def _metadata(self) -> dict[str, Any]:
        spec = self._spec
        metadata: dict[str, Any] = {"policy": self._config.policy.name, "reads": [*self._keys]}
        metadata["actions"] = [spec.chunk, *spec.action_shape]
        if spec.action_ranges:
            metadata["action_low"] = [each.low for each in spec.action_ranges]
            metadata["action_high"] = [each.high for each in spec.action_ranges]
        return metadata

    async def _answer(self, message: str | bytes, number: int) -> bytes:
        started = time.perf_counter()
        obs = await asyncio.to_thread(self._read, message)
        key = seeds.key(self._config.run.seed, seeds.Stream.EVAL, number).reshape(1)
        chunks = (await self._engine.act(obs, key, self._config.eval_temperature)).chunks
        assert isinstance(chunks, torch.Tensor)
        if not chunks.isfinite().all():
            raise UserError("the policy's actions for this observation are not finite numbers, and are not sent.")
        actions = self._scale(chunks[0].numpy()) if self._scale else chunks[0].numpy()
        timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
        return _pack({"actions": actions, "server_timing": timing})

    def _read(self, message: str | bytes) -> Columns:
        try:
            request = msgpack.unpackb(message, object_hook=_unpack_array)
        except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
            raise UserError(f"a request is a binary msgpack map, with arrays as openpi packs them ({error}).") from None
        if not isinstance(request, dict):
            raise UserError(f"a request is a map, and this is a {type(request).__name__}.")
        if missing := [name for name in self._keys if name not in request]:
            raise UserError(f"the request lacks {', '.join(missing)}. It has: {', '.join(map(str, request))[:500]}.")
        return {key: self._column(name, key, request[name]) for name, key in self._keys.items()}

    def _column(self, name: str, key: str, value: Any) -> Column:
        """Turn a request's value into one row of an observation, as the simulator would have given it."""
        if key == "instruction":
            text = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
            text = text.decode(errors="replace") if isinstance(text, bytes) else text
            if not isinstance(text, str) or len(data := text.encode()) > _MOST_PROMPT_BYTES:
                raise UserError(f"{name} must be a string of at most {_MOST_PROMPT_BYTES} bytes.")
            return Ragged.of(torch.tensor([*data], dtype=torch.uint8), torch.tensor([len(data)]))
        shape, array = self._spec.shapes[key], np.zeros(0)
        with suppress(ValueError):  # a list of unequal rows
            array = np.asarray(value)
        found = f"and this is {list(array.shape)} {array.dtype}"
        if not key.endswith("image"):
            if array.shape != shape or array.dtype.kind not in "biuf" or not (abs(array.astype(float)) < 1e38).all():
                raise UserError(f"{name} must be {list(shape)} finite numbers, {found}.")
            return torch.from_numpy(array.astype(np.float32))[None]
        if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size or max(array.shape) > _LONGEST_SIDE:
            raise UserError(f"{name} must be [height, width, 3] uint8, of at most {_LONGEST_SIDE} a side, {found}.")
        frame = torch.tensor(array)[None]
        frame = frame.flip(1, 2) if self._spec.upside_down else frame  # clients send them upright
        return frame if self._resizes_itself or array.shape == shape else bicubic(frame, shape[:2])


async def serve(config: Config, spec: Spec, policy: Policy, engine: Engine, address: Address) -> None:
    """Serve until SIGTERM or Ctrl-C. The policy runs in the engine's thread, so health checks never wait for it."""
    server, stop = _Server(config, spec, policy, engine, address.api_key), asyncio.Event()
    if spec.action_ranges is None:
        log.warning(
            "this policy was stored without the bounds of its actions. If it was trained on env=gymnasium, it answers "
            "between -1 and 1, and not in the robot's units. To have them scaled, export its run again."
        )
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
