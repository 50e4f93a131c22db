"""The block inside which all tracing, planning and lowering runs."""

import contextlib
from collections.abc import Iterator

import torch

from tracesplit import progress
from tracesplit.ir.loader import no_collections
from tracesplit.kernels.host_memory import release_host_memory
from tracesplit.tracer.interrupts import RestoredIfInterrupted

_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def planning(stage: str = progress.MEASURING, subject: str = "", cause: str = "") -> Iterator[None]:
    """Shows progress, pauses the garbage collector, and gives freed memory back afterwards."""
    has_gradients = torch.is_grad_enabled()
    try:
        with (
            RestoredIfInterrupted(),
            no_collections(),
            progress.shown(stage, subject, cause),
            # In inference mode, ops would reach the tracer before autograd has decomposed them.
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING,
            torch.set_grad_enabled(has_gradients),
        ):
            yield
    finally:
        release_host_memory()
