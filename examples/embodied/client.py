"""A client for `triga serve`, which asks for one chunk of actions: python examples/embodied/client.py PORT TEXT

It speaks openpi's protocol, so openpi's own client works too.
"""

import sys
from typing import Any

import msgpack
import numpy as np
from websockets.sync.client import connect


def pack_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def unpack_array(packed: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in packed:
        return packed
    return np.frombuffer(packed[b"data"], packed[b"dtype"]).reshape(packed[b"shape"])


def main(port: str, instruction: str) -> None:
    # Your robot's camera frame and its gripper's position go here.
    request = {
        "observation/image": np.zeros((64, 64, 3), np.uint8),
        "observation/state": np.zeros(3, np.float32),
        "prompt": instruction,
    }
    with connect(f"ws://127.0.0.1:{port}", proxy=None) as server:
        print("The server's metadata:", msgpack.unpackb(server.recv()))
        server.send(msgpack.packb(request, default=pack_array))
        reply = server.recv()
    if isinstance(reply, str):  # The server says in text what is wrong with a request.
        sys.exit(reply)
    print(msgpack.unpackb(reply, object_hook=unpack_array)["actions"])


if __name__ == "__main__":
    main(*sys.argv[1:])
