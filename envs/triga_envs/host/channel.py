"""Messages between two processes that take turns, through shared memory.

The memory is an unnamed file, so it is not limited by /dev/shm and cannot be left behind. Arrays are laid in it as
plain bytes, which lets the two sides run different versions of NumPy.
"""

import io
import mmap
import os
import pickle
import struct
import tempfile
from typing import Any

import numpy as np

NOTICE = struct.Struct("!QQ")
"""What goes over the socket: where a message's pickle begins and ends."""
_HEARTBEAT = struct.Struct("!Qq")


def unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("triga")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """Shared memory for messages between two processes. A message lasts until either side writes the next."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._heartbeats = descriptor, 0
        self._map(2**16)

    def write(self, message: Any) -> bytes:
        """Put a message into the shared memory, and return the notice by which the other side reads it."""
        end = _HEARTBEAT.size

        def lay(raw: Any) -> int:
            nonlocal end
            start, end = end, end + len(raw)
            if end > len(self._memory):
                self._map(2 * end)
            self._memory[start:end] = raw
            return start

        def reference(value: Any) -> tuple | None:
            if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
                return None
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return lay(raw.data), value.dtype.str, value.shape if isinstance(value, np.ndarray) else None

        body = io.BytesIO()
        _Pickler(body, reference).dump(message)
        return NOTICE.pack(lay(body.getbuffer()), end)

    def read(self, notice: bytes) -> Any:
        start, end = NOTICE.unpack(notice)
        if end > len(self._memory):
            self._map(end)
        return _Unpickler(self._memory, start, end).load()

    def heartbeat(self, slot: int) -> None:
        """Say that work goes on, and for which slot."""
        self._heartbeats += 1
        _HEARTBEAT.pack_into(self._memory, 0, self._heartbeats, slot)

    def last_heartbeat(self) -> tuple[int, int]:
        """Return the other side's count of heartbeats, and the slot that it last worked on."""
        return _HEARTBEAT.unpack_from(self._memory)

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)

    def _map(self, size: int) -> None:
        if os.fstat(self.descriptor).st_size < size:
            os.ftruncate(self.descriptor, size)
        self._memory = mmap.mmap(self.descriptor, 0)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reference: Any) -> None:
        super().__init__(file, protocol=5)
        self._reference = reference

    def persistent_id(self, value: Any) -> Any:
        return self._reference(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, memory: mmap.mmap, start: int, end: int) -> None:
        super().__init__(io.BytesIO(memory[start:end]))
        self._memory = memory

    def persistent_load(self, reference: Any) -> Any:
        offset, dtype, shape = reference
        array = np.ndarray(shape or (), dtype, self._memory, offset).copy()
        return array[()] if shape is None else array
