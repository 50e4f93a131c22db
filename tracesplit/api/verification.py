"""`verify`: one compiled step against one eager step, with everything put back afterwards."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch, kernels, tracer
from tracesplit._torch import pytree
from tracesplit.api.callables import parts_of, uncompiled
from tracesplit.errors import TraceSplitError
from tracesplit.ir import primitives
from tracesplit.ir.randomness import default_generator, restored_after
from tracesplit.kernels.devices import step_peak
from tracesplit.tracer import Convention, Program, fields, wrappers
from tracesplit.tracer.state import effects, objects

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
        program = tracer.trace(whole)
        convention = program.convention
        bound = convention.bind(whole)
        devices = kernels.devices_of(program.forward.forward)

        def eager(*args: Any, **kwargs: Any) -> Any:
            return fields.selected(whole[2](*args, **kwargs), names)

        expected, _ = _step(eager, whole, convention, bound, devices)
        actual, peak = _step(compiled, whole, convention, bound, devices)
    if cache.last is None:
        raise TraceSplitError("The call was not split. Is TRACESPLIT_DISABLE set?")
    differences = {
        name: _difference(actual.get(name), expected.get(name)) for name in expected | actual
    }
    allowed = {} if cache.options.exact else _tolerances(program, expected)
    ok = all(error <= allowed.get(name, 0.0) for name, error in differences.items())
    return Verification(ok, differences, peak, cache.last.choice.chosen.plan.peak)


def _tolerances(program: Program, expected: dict[str, Tensor | None]) -> dict[str, float]:
    """By the least precise dtype that the program computes in.

    A gradient that is zero but for rounding, such as that of attention's key bias, is judged on the
    scale of the others.
    """
    dtypes = {value.layout.dtype for op in program.forward.forward for value in op.defines}
    tolerance = max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    norms = {
        name: max(float(leaf.abs().double().norm()) for leaf in wrappers.flatten(tensor)[0])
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
    function: Callable[..., Any],
    call: Any,
    convention: Convention,
    bound: list[Any],
    devices: tuple[torch.device, ...],
) -> tuple[dict[str, Tensor | None], int]:
    sources = {
        source.name: bound[source.position] for source in convention.arguments.differentiable
    }
    generators = [bound[at] for at, _ in convention.arguments.generators if at is not None]
    with (
        _restoring(convention, bound) as changed,
        restored_after([*map(default_generator, devices), *generators]),
    ):
        args, kwargs = _with_copies(call, convention, bound)
        with step_peak(devices) as peak:
            outputs = dict(_tensors(function(*args, **kwargs), "output", set(map(id, bound))))
            grads = _gradients(list(outputs.values()), list(sources.values()))
        results = {name: tensor.detach().clone() for name, tensor in (outputs | changed).items()}
        states = {f"generator {i}": each.get_state() for i, each in enumerate(generators)}
    named: dict[str, Tensor | None] = dict(zip(sources, grads, strict=True))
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


@contextlib.contextmanager
def _restoring(convention: Convention, bound: list[Any]) -> Iterator[dict[str, Tensor]]:
    """Gives the inputs that the call changes, and afterwards undoes all that it did."""
    copied = {update.position for update in convention.effects.updates if update.has_history}
    sources = [s for s in convention.arguments.plain if s.values[0] in convention.effects.mutated]
    changed = {s.name: bound[s.position] for s in sources if s.position not in copied}
    state = [(kind, bound[position]) for kind, position in convention.effects.sites]
    tensors = [(t, t.data, t.detach().clone(), _torch.version(t)) for t in changed.values()]
    before = [(kind, thing, effects.read(kind, thing)) for kind, thing in state]
    try:
        yield changed
    finally:
        for kind, thing, contents in before:
            effects.restore(kind, thing, contents)
        for position, flag in convention.effects.flags:
            bound[position].requires_grad_(not flag)
        for tensor, memory, contents, version in tensors:
            primitives.write_back(memory, contents, bump_version=False)
            tensor.data = memory
            _torch.set_version(tensor, version)


def _with_copies(call: Any, convention: Convention, bound: list[Any]) -> Any:
    """Gradient history cannot be put back, so arguments that would get new history are copied."""
    copies = {
        id(bound[u.position]): bound[u.position].clone()
        for u in convention.effects.updates
        if u.has_history
    }
    if not copies:
        return call[:2]
    if not copies.keys() <= set(map(id, pytree.tree_leaves(call[:2]))):
        raise TraceSplitError("verify cannot undo an in-place op that gives a buffer a gradient.")
    return pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), call[:2])


def _tensors(thing: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if id(thing) in seen or objects.is_value(thing) or objects.is_opaque(thing):
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        yield path, thing
    elif not isinstance(thing, torch.nn.Module):
        for key, child in objects.children(thing).items():
            yield from _tensors(child, f"{path}.{key}", seen)


def _difference(actual: Tensor | None, expected: Tensor | None) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    pairs = zip(wrappers.flatten(actual)[0], wrappers.flatten(expected)[0], strict=True)
    return max(itertools.starmap(_relative_error, pairs))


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
