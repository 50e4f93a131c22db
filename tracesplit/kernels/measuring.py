"""Runs each distinct op once, for its time, its workspace and the true layout of its results.

Ops run one at a time, so measuring takes no more memory than the step's largest op, or than the
slice of forward that computes an op's indices.
"""

import contextlib
import itertools
import math
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat, progress
from tracesplit.errors import is_out_of_memory
from tracesplit.ir import Layout, Op, Value, View, leaves, primitives
from tracesplit.ir.inplace import in_place
from tracesplit.ir.interpreter import pairs, plain_kernels
from tracesplit.ir.loops import unrolled
from tracesplit.ir.modes import expanded
from tracesplit.ir.randomness import default_generator, preserved, takes_generator
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels import devices
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.kernels.estimates import estimate, widened_bytes
from tracesplit.kernels.facts import FACTS, Basis, Cost, Key, cost_keys
from tracesplit.kernels.operands import Operands, Slice, operand, should_be_real, takes_full_mask
from tracesplit.kernels.traits import traits_of

_REPEAT_FOR = 0.03
"""A first run pays for cold caches, so quick ops run again until this many seconds have passed."""
_SETTLED = 0.7
"""Repeating stops at a run that takes more than this share of the best time so far."""
_SUSPECT = 4
"""A time this many times the estimate may be due to page faults, and is repeated for longer."""
_OUTLIER, _WORTH_CHECKING = 1.4, 2e-4
"""An op that takes at least so many seconds is timed again if it is this much slower than usual."""
_COMPARABLE = 20
"""An op is not compared with one that is this many times smaller, which is mostly overhead."""
_LARGE = 2**20
"""From this many bytes on, an op is measured in place even if its layout is then unverified."""
_OUTSIDE_A_LOOP = {"addmm_": "mm", "baddbmm_": "bmm"}
"""The ops with which a loop adds up the chunks of a matmul, and that matmul."""


def cost_of(op: Op) -> Cost:
    """Returns the measured cost if there is one, and otherwise an estimate."""
    return costs_of([op])[0]


def costs_of(ops: Sequence[Op]) -> list[Cost]:
    keys = cost_keys(ops)
    distinct = dict(zip(keys, ops, strict=True))
    costs = {key: FACTS.best(key) or estimate(op) for key, op in distinct.items()}
    return [costs[key] for key in keys]


def mistraced(ops: Sequence[Op]) -> list[Op]:
    """Returns the ops whose real results had other layouts than were traced."""
    return [op for op, cost in zip(ops, costs_of(ops), strict=True) if cost.layouts is False]


def extrapolate(ops: Iterable[Op]) -> None:
    """Corrects the estimates of ops that were too large to measure.

    Each estimate is scaled by how wrong the estimate was for the largest measured op of the same
    kind from the same source line, which is usually one chunk of it.

    A matmul is also taken to be as efficient as any smaller one of its kind. A busy machine slows
    the large ones most, which would otherwise favour chunks that are too small.
    """
    kinds: dict[Any, dict[Any, Op]] = {}
    for op in unrolled(ops):
        kinds.setdefault((_kernel_of(op), op.origin.source), {})[cost_keys([op])[0]] = op
    for kind in kinds.values():
        guesses = {key: estimate(op) for key, op in kind.items()}
        if measured := [key for key in kind if FACTS.from_run(key)]:
            measured.sort(key=lambda key: guesses[key].time)
            if traits_of(kind[largest := measured[-1]].target).uses_blas:
                ratios = (FACTS.from_run(key).time / guesses[key].time for key in measured)
                for key, ratio in zip(measured, itertools.accumulate(ratios, min), strict=True):
                    FACTS.lower_time(key, ratio * guesses[key].time)
            real, guess = FACTS.from_run(largest), guesses[largest]
            share = min(real.workspace / max(guess.workspace, 1), 1)
            for key in guesses.keys() - measured:
                time = guesses[key].time * real.time / guess.time
                FACTS.add(key, Cost(time, math.ceil(guesses[key].workspace * share)), Basis.GUESS)


def _kernel_of(op: Op) -> tuple[str, str]:
    traits = traits_of(op.target)
    return traits.namespace, _OUTSIDE_A_LOOP.get(traits.name, traits.name)


def measure(
    ops: Iterable[Op], operands: Operands, limit: int, may_skip: bool = False
) -> dict[Op, int]:
    """Measures the new ops that need at most `limit` bytes. Returns the bytes that each took.

    With `may_skip`, an op that runs out of memory stays unmeasured, since no plan may need it.
    """
    ops = list(unrolled(ops))
    keys = dict(zip(ops, cost_keys(ops), strict=True))
    equal: dict[Key, list[Op]] = {}
    for op, key in keys.items():
        equal.setdefault(key, []).append(op)
    new = {
        key: min(same, key=operands.depth) if should_be_real(same[0]) else same[0]
        for key, same in equal.items()
        if not FACTS.from_run(key) and _can_run(same[0])
    }
    if not new:
        return {}
    limit = min(limit, *map(devices.free_bytes, devices_of(new.values())))
    at_hand = operands.at_hand
    fitting = [op for op in new.values() if footprint(op, at_hand) + widened_bytes(op) <= limit]
    with ThreadPoolExecutor(1, "tracesplit-measure") as host:
        measurer = _Measurer(operands, keys, host)
        progress.set_how_far(progress.MEASURING, lambda: f"{len(measurer.taken)} of {len(fitting)}")
        for piece, group in operands.slices(fitting, limit):
            measurer.measure(piece, group, may_skip)
    return measurer.taken


class _Measurer:
    def __init__(
        self, operands: Operands, keys: Mapping[Op, Key], host: ThreadPoolExecutor
    ) -> None:
        self.operands, self.keys, self.host = operands, keys, host
        self.taken: dict[Op, int] = {}
        self.unverified: set[Key] = set()
        """The kernels that have just shown other layouts than were traced, and those that read
        from them. They are not run, since a kernel may crash on a wrong layout."""

    def measure(self, piece: Slice, ops: list[Op], may_skip: bool) -> None:
        real: dict[Value, Tensor] = {}
        if piece.ops:
            with self.guessing_on_failure(ops, may_skip):
                real = self.call(piece.ops, self.operands.computed, piece)
            if not real:
                return
        held = sum(value.nbytes for value in real)
        tensors = {**self.operands.at_hand, **real}
        for op in ops:
            if self.reads_unverified(op):
                self.unverified.add(self.keys[op])
                continue
            with self.guessing_on_failure([op], may_skip):
                cost = self.call([op], _measure, op, tensors)
                FACTS.add(self.keys[op], cost, Basis.RUN)
                own = footprint(op, tensors) + cost.workspace
                self.taken[op] = max(piece.peak, held + own)
                if cost.layouts is False:
                    self.unverified.add(self.keys[op])
        for op in self.outliers([op for op in ops if op in self.taken]):
            with self.guessing_on_failure([op], may_skip):
                FACTS.lower_time(self.keys[op], self.call([op], _measure, op, tensors).time)

    def outliers(self, ops: list[Op]) -> list[Op]:
        """Returns the ops that took much longer, for their estimates, than their kernel usually.

        Noise only adds time, and one slow run of an op in a loop could decide the plan.
        """
        times: dict[Any, dict[Key, tuple[float, float]]] = {}
        for key, op in {key: op for op, key in self.keys.items()}.items() if ops else ():
            if cost := FACTS.from_run(key):
                times.setdefault(_kernel_of(op), {})[key] = cost.time, estimate(op).time

        def is_outlier(op: Op) -> bool:
            time, guess = times[_kernel_of(op)][self.keys[op]]
            ratios = [a / b for a, b in times[_kernel_of(op)].values() if b * _COMPARABLE > guess]
            return time > max(_WORTH_CHECKING, _OUTLIER * guess * statistics.median_low(ratios))

        return list(filter(is_outlier, ops))

    def reads_unverified(self, op: Op) -> bool:
        makers = map(self.operands.producer.get, op.reads) if self.unverified else ()
        return any(self.keys.get(maker) in self.unverified for maker in makers if maker)

    def call(self, ops: Iterable[Op], function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function`, on this thread if possible, since the step will use its stream.

        The CPU's allocations are read with a profiler, and a thread can have only one. Under the
        user's profiler, ops on the CPU therefore run on another thread.
        """
        if devices_of(ops) == (CPU,) and compat.is_profiling():
            return self.host.submit(as_measurement, function, *args).result()
        return as_measurement(function, *args)

    @contextlib.contextmanager
    def guessing_on_failure(self, ops: list[Op], may_skip: bool) -> Iterator[None]:
        """Falls back to estimates. If an op raises on the program's own data, so will the step."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and not may_skip:
                raise
            for op in ops:
                guess = estimate(op)
                guess = guess._replace(workspace=2 * guess.workspace)
                FACTS.add(self.keys[op], guess, Basis.GUESS)


class _Thread(threading.local):
    is_measuring = False


_thread = _Thread()


def is_measuring() -> bool:
    """Whether this thread is inside a measurement, in which compiled functions run plainly."""
    return _thread.is_measuring


def as_measurement(function: Callable[..., Any], *args: Any) -> Any:
    _thread.is_measuring = True
    try:
        with plain_kernels(), torch.no_grad():
            return function(*args)
    finally:
        _thread.is_measuring = False


def _can_run(op: Op) -> bool:
    """Whether the op acts only on its operands, unlike collectives, seeding and waits."""
    values = (*op.reads, *op.defines)
    is_local = not op.modes.awaited and op.target is not torch.ops.aten.record_stream.default
    return bool(values) and is_local and all(v.layout.device.type != "meta" for v in values)


def footprint(op: Op, inputs: Mapping[Value, Tensor]) -> int:
    """Returns the bytes of the made-up operands and the results that measuring the op takes."""
    operands = sum(view.layout.span for view in set(op.operands) if view.value not in inputs)
    results = [] if _runs_in_place(op) else leaves(op.results, Value)
    return operands + sum(value.nbytes for value in results)


def _runs_in_place(op: Op) -> bool:
    """Whether to measure the op in place. That saves memory, but hides its result's own layout."""
    return op.reuse is not None and (op.reuse.value.nbytes >= _LARGE or _is_certain(op))


def _measure(op: Op, real: Mapping[Value, Tensor]) -> Cost:
    if not _runs_in_place(op):
        return _run(op, real)
    return _run(in_place(op), real)._replace(layouts=_is_certain(op) or None)


def _is_certain(op: Op) -> bool:
    """Whether a pointwise op's result is sure to have its traced layout when not run in place."""
    result = op.results.layout
    full = [view.layout for view in op.operands if view.layout.shape == result.shape]
    plain = Layout.contiguous(result.shape, result.dtype, result.device)
    return all(layout.stride == plain.stride for layout in (result, *full))


def _run(op: Op, real: Mapping[Value, Tensor]) -> Cost:
    """Runs the op on the `real` tensors and on made-up ones for the rest, and returns its cost."""
    used = devices_of([op])
    written = set(op.reads) if op.target is primitives.write_back else dict(op.writes)
    operands = {view: operand(op, view, real, view.value in written) for view in set(op.operands)}
    target, args = expanded(op.with_modes(expects=None))
    args, kwargs = map_arguments(operands.__getitem__, args, op.kwargs, View)
    generators = []
    if op.generator is not None and takes_generator(op.target):
        kwargs["generator"] = torch.Generator(op.defines[0].layout.device)
    elif op.generator is not None or op.pinned or traits_of(op.target).is_custom:
        generators = [default_generator(device) for device in {*used, CPU}]

    def timed() -> tuple[float, Any]:
        start = devices.now(used)
        returned = target(*args, **kwargs)
        return devices.now(used) - start, returned

    with preserved(generators):
        if CPU not in used or _is_compiled(op):
            timed()  # What a first run loads, or allocates and keeps, is no cost of the op.
        with devices.most_allocated(used) as peaks:
            seconds, returned = timed()
            layouts = _matches(op.results, returned, operands.values())
            del returned
        seconds = _best_time(op, seconds, lambda: timed()[0])
    if not peaks:
        return Cost(seconds, estimate(op).workspace, layouts)
    results = leaves(op.results, Value)
    beyond = (peak - sum(devices.size_on(v, [d]) for v in results) for d, peak in peaks.items())
    # A full mask was made beside the caller's own, and the first call needs the room for that.
    masks = [view for view in operands if view.value in real and takes_full_mask(op, view)]
    return Cost(seconds, max(0, *beyond) + sum(view.layout.span for view in masks), layouts)


def _is_compiled(op: Op) -> bool:
    return getattr(op.target, "is_compiled", False)


def _best_time(op: Op, seconds: float, timed: Callable[[], float]) -> float:
    """Runs an op whose first run took `seconds` up to three more times. Returns the least time."""
    spent = seconds
    for _ in range(3):
        is_suspect = _is_compiled(op) or seconds > _SUSPECT * estimate(op).time
        if spent > _REPEAT_FOR * (10 if is_suspect else 1):
            break
        again = timed()
        if again > _SETTLED * seconds and not is_suspect:
            return min(seconds, again)
        seconds, spent = min(seconds, again), spent + again
    return seconds


def _matches(results: Any, returned: Any, operands: Iterable[Tensor]) -> bool:
    """Whether each result has its traced layout, on a storage of its own."""
    storages = {compat.identity(tensor.untyped_storage()) for tensor in operands}
    for value, tensor in pairs(results, returned):
        if tensor is None or Layout.of(tensor) != value.layout:
            return False
        storage = tensor.untyped_storage()
        if storage.nbytes() != value.nbytes or compat.identity(storage) in storages:
            return False
        storages.add(compat.identity(storage))
    return True
