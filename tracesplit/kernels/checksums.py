"""Evidence of what a tensor holds, kept on the host, where no budget counts it."""

import zlib
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Layout, primitives

SMALL = 16 * 1024
"""The most bytes that are copied. More get a checksum."""
_COLUMNS = 251
WORKSPACE = 2048
"""What a checksum takes on an accelerator, for a moment."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_HOST_SPEED, _DEVICE_SPEED = 1e9, 1e12


def checking_time(nbytes: int, device: torch.device) -> float:
    """Seconds for both passes."""
    return 2 * nbytes / (_HOST_SPEED if device.type == "cpu" else _DEVICE_SPEED)


class Witness:
    __slots__ = ("address", "copy", "digest")

    def __init__(self, tensor: Tensor) -> None:
        with _torch.no_torch_function(), _torch.no_dispatch():
            self.address = tensor.data_ptr()
            is_small = tensor.nbytes <= SMALL and Layout.of(tensor).span <= SMALL
            self.digest = _copy(tensor) if is_small else _checksum(tensor)
        self.copy: Any = self.digest if is_small else None

    def sees_change(self, tensor: Tensor) -> bool:
        """Other memory is a copy that a saved-tensor hook has made, and cannot have changed."""
        with _torch.no_torch_function():
            return tensor.data_ptr() == self.address and self.differs(tensor)

    def differs(self, tensor: Tensor) -> bool:
        with _torch.no_torch_function(), _torch.no_dispatch():
            now = _checksum(tensor) if self.copy is None else _copy(tensor)
            if tensor.is_cpu:
                return now != self.digest
            torch.accelerator.current_stream(tensor.device).synchronize()
            return not all(map(torch.equal, now, self.digest))

    def restored(self, like: Tensor) -> Tensor:
        with _torch.no_torch_function(), _torch.no_dispatch():
            tensor = primitives.copy_storage(like)
            if like.is_cpu:
                primitives.contents(tensor).raw = self.copy
            else:
                _words(tensor).copy_(self.copy[0])
            return tensor


def _words(tensor: Tensor) -> Tensor:
    dtype = _INTEGERS.get(tensor.element_size(), torch.int64)
    return primitives.strided(tensor, (Layout.of(tensor).span // dtype.itemsize,), (1,), 0, dtype)


def _copy(tensor: Tensor) -> Any:
    if tensor.is_cpu:
        return primitives.contents(tensor).raw
    return [_words(tensor).to("cpu", non_blocking=True)]


def _checksum(tensor: Tensor) -> Any:
    """An accelerator adds up columns. With an odd number of rows, a change of all signs shows."""
    if tensor.is_cpu:
        return zlib.crc32(primitives.contents(tensor))
    words = _words(tensor)
    end = ((len(words) // _COLUMNS - 1) | 1) * _COLUMNS
    sums = words[:end].view(-1, _COLUMNS).sum(0, dtype=words.dtype)
    return [part.to("cpu", non_blocking=True) for part in (sums, words[end:])]
