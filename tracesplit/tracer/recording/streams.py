"""Streams, events and synchronisation, which no dispatch mode sees.

Generated code runs on its caller's stream, so work on another stream is refused. Any wait is
replayed as a wait for the whole device, which is always enough.
"""

import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import Op, primitives
from tracesplit.kernels.devices import is_accelerator

SYNCHRONIZE = frozenset(
    module.synchronize.__code__
    for module in (torch.accelerator, torch.cuda, torch.mps, torch.xpu, torch.mtia)
)
_WAITS = frozenset({"synchronize", "wait", "wait_event", "wait_stream", "record", "record_event"})
_READS = frozenset({"query", "elapsed_time"})
_MPS_WAITS = frozenset({"_mps_recordEvent", "_mps_waitForEvent", "_mps_synchronizeEvent"})
METHODS = _WAITS | _READS | _MPS_WAITS


class Streams:
    def __init__(self) -> None:
        self.allowed: dict[torch.device, set[int]] = {}
        """The streams that were current when a recording began. An unused device has stream 0."""
        self.used: set[torch.device] = set()

    def allow_current(self) -> None:
        for device in compat.accelerators_in_use():
            self.allowed.setdefault(device, set()).add(_current(device))

    def check(self, op: Op) -> None:
        for value in (*op.reads, *op.defines):
            if is_accelerator(device := value.layout.device):
                self.used.add(device)
                if _current(device) not in self.allowed.get(device, (0,)):
                    raise Untraceable(
                        "The program runs work on another stream, and a trace has only one. "
                        "Switch streams outside the compiled function"
                    )

    def ops_for_call(self, frame: types.FrameType) -> Iterator[Op]:
        """Yields the ops that replay a call of one of the `SYNCHRONIZE` functions."""
        given = frame.f_locals.get("device")
        if (kind := torch.accelerator.current_accelerator()) is not None:
            index = given if isinstance(given, int | None) else torch.device(given).index
            yield self.waiting_for([kind if index is None else torch.device(kind.type, index)])

    def ops_for_method(self, method: Any) -> Iterator[Op]:
        """Yields the ops that replay a call of a built-in method whose name is in `METHODS`."""
        subject, name = getattr(method, "__self__", None), method.__name__
        if name in _MPS_WAITS:
            yield self.waiting_for([torch.device("mps", 0)])
        if not isinstance(subject, torch.Stream | torch.Event):
            return
        if name in _READS:
            raise Untraceable(
                f"The program calls {name}() on a stream or an event, and a trace would repeat "
                "the answer for ever. Call it outside the compiled function"
            )
        yield self.waiting_for([subject.device] if subject.device else [])
        if name == "record":
            yield Op(primitives.record_event, (subject,))

    def waiting_for(self, devices: Iterable[torch.device]) -> Op:
        named = {_with_index(device) for device in devices if device.type != "cpu"}
        return Op(primitives.synchronize, tuple(sorted(self.used | named, key=str)))


def _with_index(device: torch.device) -> torch.device:
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.device(device.type, index)


def _current(device: torch.device) -> int:
    return torch.accelerator.current_stream(device).stream_id
