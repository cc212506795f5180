"""`triga serve` in a process of its own, and a plain client for it."""

import re
import subprocess
import sys
from contextlib import contextmanager

import msgpack
import numpy as np
from websockets.sync.client import connect


@contextmanager
def served(*arguments, said=None, **options):
    """Yields the port. The server must end in good order. The list `said` gets the lines before it listens."""
    lines = [] if said is None else said
    command = [sys.executable, "-m", "triga", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            while not (found := re.search(r"://127\.0\.0\.1:(\d+)", "".join(lines))):
                lines.append(server.stderr.readline())
                assert lines[-1], "".join(lines)
            yield int(found[1])
        finally:
            server.terminate()
        rest = server.stderr.read()
        assert "Traceback" not in rest and server.wait() == 0, rest


def client(port, key=None, **options):
    headers = {"Authorization": f"Api-Key {key}"} if key else None
    return connect(f"ws://127.0.0.1:{port}", additional_headers=headers, proxy=None, max_size=None, **options)


def packed(request):
    def pack(array):
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(request, default=pack)


def unpacked(reply):
    def unpack(map):
        return np.frombuffer(map[b"data"], map[b"dtype"]).reshape(map[b"shape"]) if b"__ndarray__" in map else map

    assert isinstance(reply, bytes), reply
    return msgpack.unpackb(reply, object_hook=unpack)


def request(obs):
    """From what LIBERO observes, as openpi's client sends it."""
    frames = {f"observation/{key}": np.asarray(obs[key])[::-1, ::-1] for key in ("image", "wrist_image")}
    return frames | {"observation/state": np.asarray(obs["state"], np.float64), "prompt": obs["instruction"]}
