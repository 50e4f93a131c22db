"""`verify`: one compiled step against one eager step, with everything put back afterwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracesplit import tracer
from tracesplit.api.callables import parts_of, uncompiled
from tracesplit.api.functions import last_split
from tracesplit.api.scenes import LiveScene, Scene, TracedScene
from tracesplit.errors import Irreversible, TraceSplitError, is_out_of_memory
from tracesplit.kernels.devices import step_peak
from tracesplit.kernels.needs import parts_of as parts_of_tensors
from tracesplit.tracer import Call, fields, wrappers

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

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        name = max(self.differences, key=self.differences.__getitem__, default=None)
        verdict = "identical to eager"
        if name is not None and self.differences[name]:
            verdict = f"largest difference {self.differences[name]:.3g}, in {name}"
        return (
            f"{'ok' if self.ok else 'MISMATCH'}: {verdict}. Peak {self.measured_peak_bytes:,} "
            f"bytes measured, {self.predicted_peak_bytes:,} predicted."
        )


def verify(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Runs one step eagerly and one compiled, from the same state, and compares them.

    The eager step needs eager's memory. The model, its gradients and the generators end unchanged.
    An accelerator's peak statistic is reset.
    """
    cache = parts_of(compiled)[0]
    with torch.inference_mode(False):
        whole = args, kwargs, uncompiled(compiled)  # With a module's own hooks.
        names = cache.options.outputs
        scene = _scene(whole, cache.options.mode)

        def eager(*args: Any, **kwargs: Any) -> Any:
            return fields.selected(whole[2](*args, **kwargs), names)

        expected, _ = _step(eager, scene)
        actual, peak = _step(compiled, scene)
    if (split := last_split(compiled)) is None:
        raise TraceSplitError("The call was not split. Is TRACESPLIT_DISABLE set?")
    differences = {
        name: _difference(actual.get(name), expected.get(name)) for name in expected | actual
    }
    allowed = {} if cache.options.exact else _tolerances(scene.dtypes, expected)
    ok = all(error <= allowed.get(name, 0.0) for name, error in differences.items())
    return Verification(ok, differences, peak, split.peak_bytes)


def _scene(call: Call, mode: str) -> Scene:
    if mode != "live":
        try:
            return TracedScene(call, tracer.trace(call))
        except Exception as error:
            if mode == "traced" or isinstance(error, Irreversible) or is_out_of_memory(error):
                raise
    return LiveScene(call)


def _tolerances(dtypes: set[torch.dtype], expected: dict[str, Tensor | None]) -> dict[str, float]:
    """By the least precise dtype that the program computes in.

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


def _step(function: Callable[..., Any], scene: Scene) -> tuple[dict[str, Tensor | None], int]:
    with scene.stepping() as ((args, kwargs), changed):
        with step_peak(scene.devices) as peak:
            outputs = dict(fields.tensors_in(function(*args, **kwargs), "output", set(scene.given)))
            grads = _gradients(list(outputs.values()), list(scene.sources.values()))
        results = {name: tensor.detach().clone() for name, tensor in (outputs | changed).items()}
        states = {f"generator {i}": each.get_state() for i, each in enumerate(scene.generators)}
    named: dict[str, Tensor | None] = dict(zip(scene.sources, grads, strict=True))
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


def _difference(actual: Tensor | None, expected: Tensor | None) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    ours, theirs = _plain_parts(actual), _plain_parts(expected)
    if len(ours) != len(theirs):
        return math.inf
    return max(map(_relative_error, ours, theirs), default=0.0)


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors with its contents. A nested tensor's caches may or may not be filled."""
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
