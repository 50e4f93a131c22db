"""Runs each distinct op once, for its time, its workspace and the true layout of its results.

Ops run one at a time, on made-up operands or the call's own inputs, so measuring takes no more
memory than the step's largest op.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.inplace import in_place
from tracesplit.ir.interpreter import pairs, plain_kernels
from tracesplit.ir.loops import unrolled
from tracesplit.ir.modes import expanded
from tracesplit.ir.nodes import leaves, map_arguments
from tracesplit.ir.randomness import default_generator, preserved, reseed, takes_generator
from tracesplit.kernels import devices
from tracesplit.kernels.estimates import estimate
from tracesplit.kernels.facts import FACTS, Basis, Cost, cost_key
from tracesplit.kernels.samples import sample

_REPEAT_FOR = 0.03
"""A first run pays for cold caches, so quick ops run again until this many seconds have passed."""
_SUSPECT = 4
"""A time this far above the estimate may be page faults, and gets longer to come down."""
_LARGE = 2**20
_THREAD = "tracesplit-measure"


def cost_of(op: Op, device: torch.device) -> Cost:
    """The measured cost if there is one, and else an estimate."""
    return FACTS.best(cost_key(op)) or estimate(op, device)


def extrapolate(ops: Iterable[Op], device: torch.device) -> None:
    """Scales the estimate of an op that was too large to measure by how its chunks fared."""
    kinds: dict[Any, dict[Any, Op]] = {}
    for op in unrolled(ops):
        name = op.name.replace("addmm_", "mm").replace("baddbmm_", "bmm").split(".")[:2]
        kinds.setdefault((*name, op.origin.source), {})[cost_key(op)] = op
    for kind in kinds.values():
        guesses = {key: estimate(op, device) for key, op in kind.items()}
        if measured := [key for key in kind if FACTS.from_run(key)]:
            largest = max(measured, key=lambda key: guesses[key].time)
            real, guess = FACTS.from_run(largest), guesses[largest]
            for key in guesses.keys() - measured:
                time = guesses[key].time * real.time / guess.time
                workspace = guesses[key].workspace * min(
                    real.workspace / max(guess.workspace, 1), 1
                )
                FACTS.add(key, Cost(time, math.ceil(workspace)), Basis.GUESS)


def measure(
    ops: Iterable[Op],
    inputs: Mapping[Value, Tensor],
    device: torch.device,
    ceiling: int,
) -> list[Op]:
    """Measures the ops that are new and need at most `ceiling` bytes, and returns them."""
    ceiling = min(ceiling, devices.free_bytes(device))
    new = {cost_key(op): op for op in unrolled(ops)}
    new = {key: op for key, op in new.items() if not FACTS.from_run(key) and _can_run(op)}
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
                    FACTS.add(key, _measure(op, inputs, device), Basis.RUN)
                cost = FACTS.from_run(key)
                if cost is None or cost.layouts is False:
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
    return [op for key, op in new.items() if FACTS.from_run(key)]


def is_measuring() -> bool:
    return threading.current_thread().name == _THREAD


def _can_run(op: Op) -> bool:
    if op.modes.awaited or op.target is reseed:
        return False
    return all(value.layout.device.type != "meta" for value in (*op.reads, *op.defines))


def footprint(op: Op, inputs: Mapping[Value, Tensor]) -> int:
    """The bytes of made-up operands and of results that measuring the op takes."""
    operands = sum(view.layout.span for view in set(op.operands) if view.value not in inputs)
    return operands + (
        0 if _runs_in_place(op) else sum(v.nbytes for v in leaves(op.results, Value))
    )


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
    target, args = expanded(op.with_modes(expects=None))
    args, kwargs = map_arguments(operands.__getitem__, args, op.kwargs, View)
    is_compiled = getattr(target, "is_compiled", False)
    generators = []
    if op.generator is not None and takes_generator(op.target):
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
