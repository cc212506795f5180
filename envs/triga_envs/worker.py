"""The child process of `ProcessEnv`: answers calls on a socket until its parent goes away."""

import pickle
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from typing import Any

from triga_envs.errors import RunError, UserError
from triga_envs.machine import die_with_parent
from triga_envs.slots import Slots

HEADER = struct.Struct("!Q")


def frame(message: Any) -> bytes:
    """A message as it travels: its length, then its pickle."""
    body = pickle.dumps(message, protocol=5)
    return HEADER.pack(len(body)) + body


def serve(channel: socket.socket) -> None:
    incoming = channel.makefile("rb")
    slots = None
    while header := incoming.read(HEADER.size):
        body = incoming.read(*HEADER.unpack(header))
        reply: Any
        try:
            method, args = pickle.loads(body)
            if method == "start":
                make, numbers = args
                slots = Slots({number: make() for number in numbers})
                reply = slots.spec
            else:
                reply = getattr(slots, method)(*args)
        except UserError as error:
            reply = error
        except Exception:
            reply = RunError(f"a simulator failed:\n{traceback.format_exc().rstrip()}")
        channel.sendall(frame(reply))


if __name__ == "__main__":
    # A job scheduler signals every process. The parent still needs this one to finish its step and save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    die_with_parent()
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
