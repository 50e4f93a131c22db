"""`verify`: one compiled step against one eager step, with everything put back afterwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracesplit import tracer
from tracesplit.api.backups import LiveBackup, StateBackup, TracedBackup
from tracesplit.api.callables import parts_of, uncompiled
from tracesplit.api.functions import last_split
from tracesplit.errors import Irreversible, TraceSplitError, is_out_of_memory
from tracesplit.kernels.devices import step_peak
from tracesplit.kernels.storages import parts_of as parts_of_tensors
from tracesplit.tracer import Call
from tracesplit.tracer.python import fields
from tracesplit.tracer.recording import wrappers

_TOLERANCES = {
    **dict.fromkeys((torch.float64, torch.complex128), 1e-10),
    **dict.fromkeys((torch.float32, torch.complex64), 1e-4),
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
_NEGLIGIBLE = 1e-2


@dataclass(frozen=True)
class Verification:
    """True if the compiled step gave eager's results."""

    ok: bool
    differences: dict[str, float]
    """Relative L2 error of each output, gradient, changed input and generator state."""
    measured_peak_bytes: int
    predicted_peak_bytes: int
    eager_varies: bool = False
    """Whether two eager steps differ from each other, so that rounding errors were allowed."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        name = max(self.differences, key=self.differences.__getitem__, default=None)
        verdict = "identical to eager"
        if name is not None and self.differences[name]:
            verdict = f"largest difference {self.differences[name]:.3g}, in {name}"
        verdict += ", and eager differs from itself" * self.eager_varies
        return (
            f"{'ok' if self.ok else 'MISMATCH'}: {verdict}. Peak {self.measured_peak_bytes:,} "
            f"bytes measured, {self.predicted_peak_bytes:,} predicted."
        )


def verify(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Runs one step eagerly and one compiled, from the same state, and compares them.

    The eager step needs eager's memory. The model, its gradients and the generators end unchanged.
    An accelerator's peak statistic is reset.
    """
    dispatcher = parts_of(compiled)[0]
    with torch.inference_mode(False):
        whole = Call(args, kwargs, uncompiled(compiled))  # With a module's own hooks.
        names = dispatcher.options.outputs
        backup = _backup_of(whole, dispatcher.options.mode)

        def eager(*args: Any, **kwargs: Any) -> Any:
            return fields.selected(whole.function(*args, **kwargs), names)

        expected, _ = _step(eager, backup)
        actual, peak = _step(compiled, backup)
        differences, is_exact = _differences(actual, expected), dispatcher.options.exact
        del actual
        # Some kernels add in any order, such as the backward of CUDA's fused attention.
        varies = is_exact and any(differences.values())
        varies = varies and any(_differences(_step(eager, backup)[0], expected).values())
    if (split := last_split(compiled)) is None:
        raise TraceSplitError("The call was not split. Is TRACESPLIT_DISABLE set?")
    allowed = {} if is_exact and not varies else _tolerances(backup.dtypes, expected)
    ok = all(error <= allowed.get(name, 0.0) for name, error in differences.items())
    return Verification(ok, differences, peak, split.peak_bytes, varies)


def _backup_of(call: Call, mode: str) -> StateBackup:
    if mode != "live":
        try:
            return TracedBackup(call, tracer.trace(call))
        except Exception as error:
            if mode == "traced" or isinstance(error, Irreversible) or is_out_of_memory(error):
                raise
    return LiveBackup(call)


def _tolerances(dtypes: set[torch.dtype], expected: dict[str, Tensor | None]) -> dict[str, float]:
    """Returns the allowed errors, by the least precise dtype that the program computes in.

    A gradient that is zero but for rounding, such as that of attention's key bias, is judged on the
    scale of the others.
    """
    tolerance = max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    norms = {
        name: max(float(leaf.abs().double().norm()) for leaf in _plain_parts(tensor))
        for name, tensor in expected.items()
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex())
    }
    scale = max((norm for name, norm in norms.items() if name.endswith(".grad")), default=0.0)
    return {
        name: tolerance
        * max(1.0, _NEGLIGIBLE * scale / norm if norm and name.endswith(".grad") else 0)
        for name, norm in norms.items()
    }


def _step(
    function: Callable[..., Any], backup: StateBackup
) -> tuple[dict[str, Tensor | None], int]:
    with backup.restored_after_step() as ((args, kwargs), changed):
        with step_peak(backup.devices) as peak:
            outputs = dict(
                fields.tensors_in(function(*args, **kwargs), "output", set(backup.given))
            )
            grads = _gradients(list(outputs.values()), list(backup.sources.values()))
        results = {name: tensor.detach().clone() for name, tensor in (outputs | changed).items()}
        states = {f"generator {i}": each.get_state() for i, each in enumerate(backup.generators)}
    named: dict[str, Tensor | None] = dict(zip(backup.sources, grads, strict=True))
    gradients = {f"{name}.grad": grad for name, grad in named.items()}
    return {**results, **states, **gradients}, peak[0]


def _gradients(outputs: list[Tensor], sources: list[Tensor]) -> list[Tensor | None]:
    roots = [output for output in outputs if output.requires_grad]
    roots = [output for output in roots if output.dim() == 0] or roots
    if not roots or not sources:
        return [None] * len(sources)
    cotangents = [
        torch.empty_like(root).normal_(generator=torch.Generator(root.device).manual_seed(seed))
        for seed, root in enumerate(roots)
    ]
    return list(torch.autograd.grad(roots, sources, cotangents, allow_unused=True))


def _differences(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    return {name: _difference(actual.get(name), expected.get(name)) for name in expected | actual}


def _difference(actual: Tensor | None, expected: Tensor | None) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    ours, theirs = _plain_parts(actual), _plain_parts(expected)
    if len(ours) != len(theirs):
        return math.inf
    return max(map(_relative_error, ours, theirs), default=0.0)


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    """Returns dense tensors with the same contents, but for a nested tensor's optional caches."""
    if tensor.is_nested:
        return list(tensor.unbind())
    return parts_of_tensors(wrappers.flatten(tensor)[0]) or [tensor]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    wide = torch.complex128 if actual.is_complex() else torch.float64
    actual, expected = actual.cpu().to(wide), expected.cpu().to(wide)
    error = (
        torch.where(same.cpu(), 0, actual - expected).norm() / expected.nan_to_num(0, 0, 0).norm()
    )
    return math.inf if error.isnan() else error.item()
