"""Runs each distinct op once, for its time, its workspace and the true layout of its results.

Ops run one at a time, on made-up operands or the call's own inputs, so measuring takes no more
memory than the step's largest op. The results are shared by all traces in the process.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.costs import devices
from tracesplit.costs.estimate import Cost, estimate
from tracesplit.costs.loops import unrolled
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.interpreter import pairs, plain_kernels, sample
from tracesplit.ir.nodes import leaves, map_arguments, signature
from tracesplit.ir.randomness import default_generator, preserved, reseed, takes_generator
from tracesplit.rewrites import in_place

_MOST_REMEMBERED = 100_000
_REPEAT_FOR = 0.03
"""A first run pays for cold caches, so quick ops run again until this many seconds have passed."""
_SUSPECT = 4
"""A time this far above the estimate may be page faults, and gets longer to come down."""
_LARGE = 2**20
_THREAD = "tracesplit-measure"

_known: dict[Any, Cost] = {}
_extrapolated: dict[Any, Cost] = {}


def _key(op: Op) -> tuple[Any, ...]:
    if op.target is primitives.expect:
        op = op.replace(args=op.args[2:])
    results = tuple((value.layout, value.nbytes) for value in leaves(op.results, Value))
    return signature(op, exact_floats=False), results, torch.get_num_threads()


def cost_of(op: Op, device: torch.device) -> Cost:
    """The measured cost if there is one, and else an estimate."""
    key = _key(op)
    return _known.get(key) or _extrapolated.get(key) or estimate(op, device)


def extrapolate(ops: Iterable[Op], device: torch.device) -> None:
    """Scales the estimate of an op that was too large to measure by how its chunks fared."""
    kinds: dict[Any, dict[Any, Op]] = {}
    for op in unrolled(ops):
        name = op.name.replace("addmm_", "mm").replace("baddbmm_", "bmm").split(".")[:2]
        kinds.setdefault((*name, op.origin.source), {})[_key(op)] = op
    for kind in kinds.values():
        guesses = {key: estimate(op, device) for key, op in kind.items()}
        if measured := [key for key in kind if key in _known]:
            largest = max(measured, key=lambda key: guesses[key].time)
            real, guess = _known[largest], guesses[largest]
            for key in guesses.keys() - measured:
                time = guesses[key].time * real.time / guess.time
                workspace = guesses[key].workspace * min(
                    real.workspace / max(guess.workspace, 1), 1
                )
                _extrapolated.setdefault(key, Cost(time, math.ceil(workspace)))


def measure(
    ops: Iterable[Op],
    inputs: Mapping[Value, Tensor],
    device: torch.device,
    ceiling: int,
) -> list[Op]:
    """Measures the ops that are new and need at most `ceiling` bytes, and returns them."""
    if len(_known) > _MOST_REMEMBERED:
        _known.clear()
        _extrapolated.clear()
    ceiling = min(ceiling, devices.spare_bytes(device))
    new = {key: op for op in unrolled(ops) if (key := _key(op)) not in _known and _can_run(op)}
    new = {key: op for key, op in new.items() if footprint(op, inputs) <= ceiling}
    stop, failures = threading.Event(), []

    def work() -> None:
        suspect: set[Value] = set()
        try:
            for key, op in new.items():
                if stop.is_set():
                    return
                # A kernel may crash on an operand whose traced layout is not its real one.
                if suspect.isdisjoint(op.reads):
                    _known[key] = _measure(op, inputs, device)
                if key not in _known or _known[key].layouts is False:
                    suspect.update(op.defines)
        except BaseException as error:
            failures.append(error)

    if device.type != "cpu":
        work()
    elif new:
        # On a thread of its own, the profiler leaves the caller's profile and modes alone.
        worker = threading.Thread(target=work, name=_THREAD)
        worker.start()
        try:
            worker.join()
        finally:
            stop.set()
            worker.join()
    if failures:
        raise failures[0]
    return [op for key, op in new.items() if key in _known]


def is_measuring() -> bool:
    return threading.current_thread().name == _THREAD


def _can_run(op: Op) -> bool:
    if op.target in (primitives.awaited, reseed):
        return False
    return all(value.layout.device.type != "meta" for value in (*op.reads, *op.defines))


def footprint(op: Op, inputs: Mapping[Value, Tensor]) -> int:
    operands = sum(view.layout.span for view in set(op.operands) if view.value not in inputs)
    return operands + (
        0 if _runs_in_place(op) else sum(v.nbytes for v in leaves(op.results, Value))
    )


def largest_footprint(ops: Iterable[Op], inputs: Mapping[Value, Tensor]) -> int:
    return max((footprint(op, inputs) for op in unrolled(ops)), default=0)


def _runs_in_place(op: Op) -> bool:
    return op.reuse is not None and op.reuse.value.nbytes >= _LARGE


def _measure(op: Op, inputs: Mapping[Value, Tensor], device: torch.device) -> Cost:
    runnable = in_place(op) if _runs_in_place(op) else op
    for integer in (0, 1):
        try:
            with plain_kernels(), torch.no_grad():
                cost = _run(runnable, inputs, device, integer)
        except Exception:  # Made-up data can be invalid: a singular matrix, a zero divisor.
            continue
        return cost if runnable is op else cost._replace(layouts=_is_certain(op) or None)
    guess = estimate(op, device)
    return guess._replace(workspace=2 * guess.workspace)


def _is_certain(op: Op) -> bool:
    """Whether a pointwise op's result is laid out as traced, even if it does not run in place."""
    result = op.results.layout
    full = [view.layout for view in op.operands if view.layout.shape == result.shape]
    plain = Layout.contiguous(result.shape, result.dtype, result.device)
    return all(layout.stride == plain.stride for layout in (result, *full))


def _run(op: Op, inputs: Mapping[Value, Tensor], device: torch.device, integer: int) -> Cost:
    written = {old for old, _ in op.writes}
    if op.target is primitives.write_back:
        written = set(op.reads)
    operands = {
        view: primitives.apply_view(view, inputs[view.value])
        if view.value in inputs and view.value not in written
        else sample(view.layout, integer)
        for view in set(op.operands)
    }
    args, kwargs = map_arguments(operands.__getitem__, op.args, op.kwargs, View)
    target = op.target
    if target is primitives.expect:
        target, args = args[2], args[3:]
    is_compiled = getattr(target, "is_compiled", False)
    generators = []
    if op.generator is not None and takes_generator(target):
        kwargs["generator"] = torch.Generator(op.defines[0].layout.device)
    elif op.generator is not None or op.pinned:
        generators = list({default_generator(d) for d in (device, torch.device("cpu"))})

    def timed() -> tuple[float, Any]:
        start = devices.now(device)
        returned = target(*args, **kwargs)
        return devices.now(device) - start, returned

    with preserved(generators):
        if device.type != "cpu" or is_compiled:
            timed()  # What a first run loads, or allocates and keeps, is no cost of the op.
        with devices.most_allocated(device) as peak:
            seconds, returned = timed()
            layouts = _matches(op.results, returned, operands.values())
            del returned
        spent = seconds
        for _ in range(3):
            is_odd = is_compiled or seconds > _SUSPECT * estimate(op, device).time
            if spent > _REPEAT_FOR * (10 if is_odd else 1):
                break
            again = timed()[0]
            seconds, spent = min(seconds, again), spent + again
    made = sum(v.nbytes for v in leaves(op.results, Value) if v.layout.device == device)
    return Cost(seconds, max(peak[0] - made, 0), layouts)


def _matches(results: Any, returned: Any, operands: Iterable[Tensor]) -> bool:
    """Whether each result has its traced layout, on a storage of its own."""
    storages = {_torch.identity(tensor.untyped_storage()) for tensor in operands}
    for value, tensor in pairs(results, returned):
        if tensor is None or Layout.of(tensor) != value.layout:
            return False
        storage = tensor.untyped_storage()
        if storage.nbytes() != value.nbytes or _torch.identity(storage) in storages:
            return False
        storages.add(_torch.identity(storage))
    return True
