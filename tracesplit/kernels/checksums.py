"""The check of whether a tensor has changed since forward read it.

A rerun gives eager's bits only if its inputs still hold what they held in forward. The check has
two halves. A `VersionStamp` notices in-place ops through autograd's version counter, and costs next
to nothing. A `Checksum` compares the contents, so it also notices writes that bump no version:
through `.data` or NumPy, or by a later call of a BatchNorm. The evidence is kept on the host, where
no budget counts it.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import changed_input
from tracesplit.ir import primitives
from tracesplit.ir.layouts import span_of

SMALL = 16 * 1024
"""The size up to which a tensor is copied, in bytes. A larger tensor is only summed."""
ALIGNMENT = 64
"""A restored copy keeps its address modulo this, since some kernels round by alignment."""
_SAMPLE = 1024
_COLUMNS = 251
WORKSPACE = 2048
"""The bytes that taking a checksum briefly allocates on an accelerator."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_HOST_SPEED, _DEVICE_SPEED = 1e9, 1e12


def checking_time(nbytes: int, device: torch.device) -> float:
    """Returns the seconds that it takes to make a checksum and to compare it later."""
    return 2 * nbytes / (_HOST_SPEED if device.type == "cpu" else _DEVICE_SPEED)


def counter_of(tensor: Tensor) -> int:
    """Returns the tensor's version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else compat.version(tensor)


class VersionStamp:
    """A tensor, or an alias that shares its version counter, and the version that it had."""

    __slots__ = ("counter", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.counter = tensor, counter_of(tensor)

    @property
    def is_stale(self) -> bool:
        return counter_of(self.tensor) != self.counter


class Checksum:
    """A record of what a tensor holds. A small tensor is copied whole, and can be restored."""

    __slots__ = ("address", "digest", "is_copy", "is_partial")

    def __init__(self, tensor: Tensor, most_copied: int = SMALL, is_saved: bool = False) -> None:
        """`is_saved` says that eager saves the tensor, so that only `.data` can change it unseen.

        Reading all such weights at every step is too slow, so a part of each stands for the whole.
        """
        with compat.no_torch_function():
            self.address, span = compat.address(tensor), span_of(tensor)
            self.is_copy = span <= most_copied and tensor.nbytes <= most_copied
            self.is_partial = is_saved and not self.is_copy and compat.is_parameter(tensor)
            self.digest = self._digest(tensor, span)

    def _digest(self, tensor: Tensor, span: int) -> Any:
        """Returns a copy of all or a part, or else a CRC on the CPU and sums on an accelerator."""
        if tensor.is_cpu:
            memory = primitives.memory_at(compat.address(tensor), span)
            if self.is_partial:
                return memory[span // 2 :][: _SAMPLE * tensor.itemsize].tobytes()
            return memory.tobytes() if self.is_copy else zlib.crc32(memory)
        with compat.no_dispatch():
            words = _words(tensor)
            parts = [words[len(words) // 2 :][:_SAMPLE] if self.is_partial else words]
            parts = parts if self.is_copy or self.is_partial else _column_sums(words)
            return [part.to("cpu", non_blocking=True) for part in parts]

    def is_of(self, tensor: Tensor) -> bool:
        """Returns whether the tensor has the recorded memory.

        A tensor in other memory is a copy that a saved-tensor hook made, and cannot have changed.
        """
        with compat.no_torch_function():
            return compat.address(tensor) == self.address

    def differs(self, tensor: Tensor) -> bool:
        with compat.no_torch_function():
            if tensor.is_cpu:
                return self.digest != self._digest(tensor, span_of(tensor))
        return differing([(self, tensor)])[0]

    def restored(self, like: Tensor, label: str, is_saved: bool) -> Tensor:
        """Returns a new tensor with the recorded contents, or raises if they were not copied."""
        if not self.is_copy:
            raise changed_input(label, is_saved)
        with compat.no_torch_function(), compat.no_dispatch():
            if not like.is_cpu:
                tensor = primitives.copy_storage(like)
                _words(tensor).copy_(self.digest[0])
                return tensor
            memory = bytearray(len(self.digest) + ALIGNMENT)
            address = compat.address(torch.frombuffer(memory, dtype=torch.uint8))
            start, count = (self.address - address) % ALIGNMENT, len(self.digest) // like.itemsize
            memory[start : start + len(self.digest)] = self.digest
            flat = torch.frombuffer(memory, dtype=like.dtype, count=count, offset=start)
            return flat.as_strided(like.shape, like.stride())


def differing(pairs: Sequence[tuple[Checksum, Tensor]]) -> list[bool]:
    """Returns whether each tensor differs from its checksum. It waits once for each accelerator."""
    with compat.no_torch_function(), compat.no_dispatch():
        digests = [(old.digest, old._digest(tensor, span_of(tensor))) for old, tensor in pairs]
        for device in {tensor.device for _, tensor in pairs if not tensor.is_cpu}:
            torch.accelerator.current_stream(device).synchronize()
        return [not all(map(torch.equal, a, b)) if type(a) is list else a != b for a, b in digests]


def unversioned(tensor: Tensor) -> Tensor:
    """Returns an alias with a version counter of its own, even for an inference tensor."""
    if not tensor.is_inference():
        return tensor.data
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)


def _words(tensor: Tensor) -> Tensor:
    dtype = _INTEGERS.get(tensor.element_size(), torch.int64)
    return primitives.strided(tensor, (span_of(tensor) // dtype.itemsize,), (1,), 0, dtype)


def _column_sums(words: Tensor) -> list[Tensor]:
    """The number of rows is odd, so that flipping every sign changes the sums."""
    end = max((len(words) // _COLUMNS - 1) | 1, 0) * _COLUMNS
    return [words[:end].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[end:]]
