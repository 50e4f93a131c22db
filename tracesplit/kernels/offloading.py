"""Copies of saved tensors on the host, and the pinned memory that holds them.

Every copy runs on the stream that computes. A block of pinned memory is reused only on the stream
that used it before, so no copy can overtake another, and nothing has to wait.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout, primitives
from tracesplit.ir.layouts import span_of
from tracesplit.kernels.devices import has_statistics, is_accelerator

SMALLEST = 2048
"""The bytes of the smallest tensor that is worth two copies."""
_ALIGNMENT = 64
_BLOCKS_IN_A_SLAB = 4


@dataclass(eq=False)
class _Slab:
    """One allocation, which is handed out from its start, and is empty again once all is back."""

    memory: Tensor
    stream: torch.Stream | None
    """None if the memory is not pinned. It then holds one block, and is not reused."""
    top: int = 0
    blocks: int = 0


class HostPool:
    """One callable's host memory. Its slabs are powers of two, as torch would round them up."""

    def __init__(self, limit: int) -> None:
        self.limit, self.can_pin = limit, True
        self.slabs: list[_Slab] = []
        self._used, self._lock = 0, threading.Lock()
        self._returned: deque[tuple[_Slab, int]] = deque()
        """A block can be freed at any point and on any thread, so that only adds to this queue."""
        weakref.finalize(self, _unpin, self.slabs).atexit = False

    @property
    def free(self) -> int:
        """The bytes that the tensors which are parked now leave of the limit."""
        with self._lock:
            self._sweep()
            return self.limit - self._used

    def take(self, nbytes: int, device: torch.device) -> tuple[Tensor, bool]:
        """Returns a block for copies on the device's current stream, and whether it is pinned."""
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        stream = torch.accelerator.current_stream(device)
        with self._lock:
            self._sweep()
            own = (each for each in self.slabs if each.stream == stream)
            slab = next((each for each in own if each.top + size <= len(each.memory)), None)
            slab = slab or self._pin(size, stream) or _Slab(_allocate(size, is_pinned=False), None)
            memory = primitives.memory_at(compat.address(slab.memory) + slab.top, nbytes)
            slab.top, slab.blocks = slab.top + size, slab.blocks + 1
            self._used += nbytes
        weakref.finalize(memory, self._give_back, slab, nbytes).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8), slab.stream is not None

    def _give_back(self, slab: _Slab, nbytes: int) -> None:
        """A block keeps its pool alive through this method, so that `_unpin` waits for its copy."""
        self._returned.append((slab, nbytes))

    def _sweep(self) -> None:
        while self._returned:
            slab, nbytes = self._returned.popleft()
            slab.blocks, self._used = slab.blocks - 1, self._used - nbytes
            if not slab.blocks:
                slab.top = 0

    def _pin(self, size: int, stream: torch.Stream) -> _Slab | None:
        """Replaces the empty slabs, which are all too small, by one that fits within the limit."""
        busy = [each for each in self.slabs if each.blocks]
        pinned = sum(len(each.memory) for each in busy)
        wanted = max(_BLOCKS_IN_A_SLAB * size, pinned // _BLOCKS_IN_A_SLAB)
        rounded_up = 1 << (wanted - 1).bit_length()
        rounded_down = 1 << (self.limit - pinned).bit_length() >> 1
        nbytes = min(rounded_up, rounded_down)
        if nbytes < size or not self.can_pin:
            return None
        empty, self.slabs[:] = [each for each in self.slabs if not each.blocks], busy
        _unpin(empty)
        try:
            self.slabs.append(_Slab(_allocate(nbytes, is_pinned=True), stream))
        except RuntimeError:
            self.can_pin = False
            return None
        return self.slabs[-1]


def _allocate(nbytes: int, is_pinned: bool) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def _unpin(slabs: list[_Slab]) -> None:
    """Waits for the slabs' last copies, and gives their memory back past torch's own cache."""
    if streams := {each.stream for each in slabs if each.stream is not None}:
        for stream in streams:
            stream.synchronize()
        slabs.clear()
        compat.empty_host_cache(stream.device)


class _Thread(threading.local):
    pool: HostPool | None = None


_thread = _Thread()


@contextlib.contextmanager
def using(pool: HostPool) -> Iterator[None]:
    """Makes the pool serve this thread's copies to the host."""
    before, _thread.pool = _thread.pool, pool
    try:
        yield
    finally:
        _thread.pool = before


def current_pool() -> HostPool | None:
    return _thread.pool


def room(limit: int) -> int:
    """Returns the host memory that a call may plan with, beside what earlier calls have parked.

    It takes only a few values, since each may need a search of its own. A checkpoint runs the call
    twice, and needs the same plan both times. It frees what the first run parks.
    """
    is_checkpointed = compat.saved_tensor_hooks() is not None and not compat.has_unpack_hooks()
    free = limit if _thread.pool is None or is_checkpointed else _thread.pool.free
    return next((each for each in (limit, limit // 2, limit // 8) if each <= free), 0)


def has_own_memory(device: torch.device) -> bool:
    """Whether a copy on the host frees anything. MPS shares the host's memory."""
    return is_accelerator(device) and has_statistics(device)


def parked(data: Tensor, pool: HostPool | None, waits: bool = False) -> Tensor:
    """Copies a vector of bytes to the host. Unless it `waits`, only the device may read that."""
    if pool is None:
        return data.to("cpu")
    block, is_pinned = pool.take(len(data), data.device)
    return block.copy_(data, non_blocking=is_pinned and not waits)


def to_host(tensor: Tensor) -> Tensor:
    """Returns the tensor's whole storage on the host. A saved-tensor hook may read that at once."""
    data = primitives.strided(tensor, (span_of(tensor),), (1,), 0, torch.uint8)
    return parked(data, _thread.pool, waits=compat.saved_tensor_hooks() is not None)


def from_host(block: Tensor, layout: Layout) -> Tensor:
    shape, stride, dtype, device, conj, neg = layout
    data = torch.empty(len(block), dtype=torch.uint8, device=device).copy_(block, non_blocking=True)
    return primitives.strided(data, shape, stride, 0, dtype, conj, neg)
