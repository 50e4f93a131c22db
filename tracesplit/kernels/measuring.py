"""Runs each distinct op once, for its time, its workspace and the true layout of its results.

Ops run one at a time, so measuring takes no more memory than the step's largest op, or than the
slice of forward that computes an op's indices.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.errors import is_out_of_memory
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.inplace import in_place
from tracesplit.ir.interpreter import pairs, plain_kernels
from tracesplit.ir.loops import unrolled
from tracesplit.ir.modes import expanded
from tracesplit.ir.randomness import default_generator, preserved, takes_generator
from tracesplit.ir.trees import leaves, map_arguments
from tracesplit.kernels import devices
from tracesplit.kernels.devices import CPU, devices_of
from tracesplit.kernels.estimates import estimate, widened_bytes
from tracesplit.kernels.facts import FACTS, Basis, Cost, Key, cost_keys
from tracesplit.kernels.operands import Operands, Slice, operand, should_be_real, takes_full_mask

_REPEAT_FOR = 0.03
"""A first run pays for cold caches, so quick ops run again until this many seconds have passed."""
_SETTLED = 0.7
"""A run that takes more than this share of the best time so far is the last."""
_SUSPECT = 4
"""A time this far above the estimate may be page faults, and gets longer to come down."""
_LARGE = 2**20


def cost_of(op: Op) -> Cost:
    """The measured cost if there is one, and else an estimate."""
    return costs_of([op])[0]


def costs_of(ops: Sequence[Op]) -> list[Cost]:
    keys = cost_keys(ops)
    distinct = dict(zip(keys, ops, strict=True))
    costs = {key: FACTS.best(key) or estimate(op) for key, op in distinct.items()}
    return [costs[key] for key in keys]


def mistraced(ops: Sequence[Op]) -> list[Op]:
    """The ops whose results have been seen in other layouts than they were traced with."""
    return [op for op, cost in zip(ops, costs_of(ops), strict=True) if cost.layouts is False]


def extrapolate(ops: Iterable[Op]) -> None:
    """Scales the estimate of an op that was too large to measure by how its chunks fared."""
    kinds: dict[Any, dict[Any, Op]] = {}
    for op in unrolled(ops):
        name = op.name.replace("addmm_", "mm").replace("baddbmm_", "bmm").split(".")[:2]
        kinds.setdefault((*name, op.origin.source), {})[cost_keys([op])[0]] = op
    for kind in kinds.values():
        guesses = {key: estimate(op) for key, op in kind.items()}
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
    ops: Iterable[Op], operands: Operands, ceiling: int, may_skip: bool = False
) -> dict[Op, int]:
    """Measures the new ops that need at most `ceiling` bytes. Gives the bytes that each took.

    With `may_skip`, an op that runs out of memory is left for later: no plan may need it.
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
    ceiling = min(ceiling, *map(devices.free_bytes, devices_of(new.values())))
    at_hand = operands.at_hand
    fitting = [op for op in new.values() if footprint(op, at_hand) + widened_bytes(op) <= ceiling]
    with ThreadPoolExecutor(1, "tracesplit-measure") as host:
        session = _Session(operands, keys, host)
        for piece, group in operands.slices(fitting, ceiling):
            session.measure(piece, group, may_skip)
    return session.taken


class _Session:
    def __init__(
        self, operands: Operands, keys: Mapping[Op, Key], host: ThreadPoolExecutor
    ) -> None:
        self.operands, self.keys, self.host = operands, keys, host
        self.taken: dict[Op, int] = {}
        self.doubted: set[Key] = set()
        """Kernels that have just shown other layouts than were traced, and those that read from
        them. The trace is about to be corrected, and a kernel may crash on a wrong layout."""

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
            if self.reads_doubted(op):
                self.doubted.add(self.keys[op])
                continue
            with self.guessing_on_failure([op], may_skip):
                cost = self.call([op], _measure, op, tensors)
                FACTS.add(self.keys[op], cost, Basis.RUN)
                own = footprint(op, tensors) + cost.workspace
                self.taken[op] = max(piece.peak, held + own)
                if cost.layouts is False:
                    self.doubted.add(self.keys[op])

    def reads_doubted(self, op: Op) -> bool:
        makers = map(self.operands.producer.get, op.reads) if self.doubted else ()
        return any(self.keys.get(maker) in self.doubted for maker in makers if maker)

    def call(self, ops: Iterable[Op], function: Callable[..., Any], *args: Any) -> Any:
        """Ops run on this thread where they can: the step will use its stream and its free memory.

        The CPU's allocations are read with a profiler, and a thread can have only one.
        """
        if devices_of(ops) == (CPU,) and _torch.is_profiling():
            return self.host.submit(_as_measurement, function, *args).result()
        return _as_measurement(function, *args)

    @contextlib.contextmanager
    def guessing_on_failure(self, ops: list[Op], may_skip: bool) -> Iterator[None]:
        """If an op raises on the program's own data, so will the step."""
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
    return _thread.is_measuring


def _as_measurement(function: Callable[..., Any], *args: Any) -> Any:
    _thread.is_measuring = True
    try:
        with plain_kernels(), torch.no_grad():
            return function(*args)
    finally:
        _thread.is_measuring = False


def _can_run(op: Op) -> bool:
    """Collectives, seeding and synchronisation would act on more than their operands."""
    values = (*op.reads, *op.defines)
    is_local = not op.modes.awaited and op.target is not torch.ops.aten.record_stream.default
    return bool(values) and is_local and all(v.layout.device.type != "meta" for v in values)


def footprint(op: Op, inputs: Mapping[Value, Tensor]) -> int:
    """The bytes of made-up operands and of results that measuring the op takes."""
    operands = sum(view.layout.span for view in set(op.operands) if view.value not in inputs)
    return operands + (
        0 if _runs_in_place(op) else sum(v.nbytes for v in leaves(op.results, Value))
    )


def _runs_in_place(op: Op) -> bool:
    """In place a run cannot show a result's own layout, so a small op in doubt runs as it is."""
    return op.reuse is not None and (op.reuse.value.nbytes >= _LARGE or _is_certain(op))


def _measure(op: Op, real: Mapping[Value, Tensor]) -> Cost:
    if not _runs_in_place(op):
        return _run(op, real)
    return _run(in_place(op), real)._replace(layouts=_is_certain(op) or None)


def _is_certain(op: Op) -> bool:
    """Whether a pointwise op's result is laid out as traced, even if it does not run in place."""
    result = op.results.layout
    full = [view.layout for view in op.operands if view.layout.shape == result.shape]
    plain = Layout.contiguous(result.shape, result.dtype, result.device)
    return all(layout.stride == plain.stride for layout in (result, *full))


def _run(op: Op, real: Mapping[Value, Tensor]) -> Cost:
    used = devices_of([op])
    written = set(op.reads) if op.target is primitives.write_back else dict(op.writes)
    operands = {view: operand(op, view, real, view.value in written) for view in set(op.operands)}
    target, args = expanded(op.with_modes(expects=None))
    args, kwargs = map_arguments(operands.__getitem__, args, op.kwargs, View)
    is_compiled = getattr(target, "is_compiled", False)
    generators = []
    if op.generator is not None and takes_generator(op.target):
        kwargs["generator"] = torch.Generator(op.defines[0].layout.device)
    elif op.generator is not None or op.pinned:
        generators = [default_generator(device) for device in {*used, CPU}]

    def timed() -> tuple[float, Any]:
        start = devices.now(used)
        returned = target(*args, **kwargs)
        return devices.now(used) - start, returned

    with preserved(generators):
        if CPU not in used or is_compiled:
            timed()  # What a first run loads, or allocates and keeps, is no cost of the op.
        with devices.most_allocated(used) as peaks:
            seconds, returned = timed()
            layouts = _matches(op.results, returned, operands.values())
            del returned
        spent = seconds
        for _ in range(3):
            is_odd = is_compiled or seconds > _SUSPECT * estimate(op).time
            if spent > _REPEAT_FOR * (10 if is_odd else 1):
                break
            again = timed()[0]
            has_settled = again > _SETTLED * seconds and not is_odd
            seconds, spent = min(seconds, again), spent + again
            if has_settled:
                break
    if not peaks:
        return Cost(seconds, estimate(op).workspace, layouts)
    results = leaves(op.results, Value)
    beyond = (peak - sum(devices.size_on(v, [d]) for v in results) for d, peak in peaks.items())
    # A full mask was made beside the caller's own, and the first call needs the room for that.
    masks = [view for view in operands if view.value in real and takes_full_mask(op, view)]
    return Cost(seconds, max(0, *beyond) + sum(view.layout.span for view in masks), layouts)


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
