"""Sleep: moving tensors' bytes to host memory and back."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from triga import capabilities
from triga.device import Compute, unmap
from triga.policy import Policy

_SMALLEST_PIECE = 2**20


@dataclass
class _HostCopy:
    storage: torch.UntypedStorage
    pieces: list[Tensor]
    """The storage's bytes, in order."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each piece with the bytes on the device that it stands for."""
        on_device = torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)
        return zip(self.pieces, on_device.split([len(piece) for piece in self.pieces]), strict=True)


class CpuOffloader:
    """What moves a role's tensors to host memory while it sleeps, and back.

    It works beneath the tensors, on their storage, so that every view and tie survives.

    The host memory is pinned, and kept for the next sleep. A CPU's tensors are offloaded like a GPU's, and are as
    unusable meanwhile.
    """

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._copies: dict[int, _HostCopy] = {}
        self._offloaded = False
        self._lock = threading.Lock()

    def offload(self, tensors: Iterable[Tensor], frozen: Iterable[Tensor] = ()) -> None:
        """Free these tensors' device memory. The `frozen` ones never change, so they are copied only once."""
        frozen = list(frozen)
        with self._lock:
            if self._offloaded:
                return
            changing = self._storages(tensors)
            storages = self._storages(frozen) | changing
            kept, self._copies = self._copies, {}
            for key, storage in storages.items():
                copy = kept.pop(key, None)
                reusable = copy is not None and copy.nbytes == storage.nbytes()
                if copy is None or not reusable:
                    copy = _HostCopy(storage, self._allocate(storage.nbytes()))
                if key in changing or not reusable:
                    for piece, on_device in copy.pairs():
                        piece.copy_(on_device, non_blocking=True)
                self._copies[key] = copy
            self._compute.synchronize()
            for storage in storages.values():
                storage.resize_(0)
            self._offloaded = True
        self._compute.release()

    def reload(self) -> None:
        with self._lock:
            if not self._offloaded:
                return
            for copy in self._copies.values():
                copy.storage.resize_(copy.nbytes)
                for piece, on_device in copy.pairs():
                    on_device.copy_(piece, non_blocking=True)
            self._compute.synchronize()
            self._offloaded = False

    def read(self, tensor: Tensor) -> Tensor:
        """Return a tensor's value on the host, whether it is offloaded or not. Another thread may call it."""
        with self._lock:
            copy = self._copies.get(id(tensor.untyped_storage())) if self._offloaded else None
            if copy is None:
                return tensor.detach().to("cpu", copy=True)
            flat = torch.cat(copy.pieces).view(tensor.dtype)
            return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _storages(self, tensors: Iterable[Tensor]) -> dict[int, torch.UntypedStorage]:
        """Return the distinct storages of those tensors that are on the device, by their `id`.

        A storage has one Python object for as long as that is held, so its `id` is a lasting key.
        """
        storages = {}
        for tensor in tensors:
            if tensor.device == self._compute.device:
                unmap(tensor)
                if (storage := tensor.untyped_storage()).nbytes():
                    storages[id(storage)] = storage
        return storages

    def _allocate(self, nbytes: int) -> list[Tensor]:
        """Allocate host memory in pieces.

        torch rounds pinned memory up to a power of two, so 90 MB are taken as 64 + 16 + 8 + 2.
        """
        sizes = []
        while nbytes > _SMALLEST_PIECE:
            sizes.append(1 << (nbytes.bit_length() - 1))
            nbytes -= sizes[-1]
        if nbytes:
            sizes.append(nbytes)
        pinned = self._compute.device.type == "cuda"
        return [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for size in sizes]


def changing_and_frozen(*policies: Policy) -> tuple[list[Tensor], list[Tensor]]:
    """Divide the policies' tensors as `CpuOffloader.offload` takes them.

    Having no gradient does not make a tensor frozen, as a moving average shows. The policy must also name it.
    """
    named = {weight for policy in policies for weight in capabilities.autocast_weights(policy)}
    named |= {
        weight
        for policy in policies
        for module in capabilities.frozen_modules(policy)
        for weight in module.parameters()
    }
    frozen = {weight for weight in named if not weight.requires_grad}
    held = [tensor for policy in policies for tensor in (*policy.parameters(), *policy.buffers())]
    return [tensor for tensor in held if tensor not in frozen], list(frozen)
