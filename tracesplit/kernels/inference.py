"""What an op returns, worked out without its data. Each distinct call is worked out once.

Fake kernels answer first. The real kernel, on made-up data, answers where they fail, and wherever
a measurement has shown that a fake kernel's strides or sizes are not the real one's.
"""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping

import torch

from tracesplit import compat
from tracesplit.errors import Untraceable, as_recording_failure
from tracesplit.ir import Layout, Op, Scalar, Value, View, leaves, map_leaves
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.ir.modes import default_dtype, settings, with_autocast
from tracesplit.ir.nodes import signature
from tracesplit.ir.randomness import default_generator, preserved, takes_generator
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels.devices import CPU, devices_of, free_bytes, is_accelerator
from tracesplit.kernels.facts import FACTS, Alias, Basis, Fresh, Key, Outcome, outcome_key
from tracesplit.kernels.operands import Operands, must_be_real, operand
from tracesplit.kernels.traits import traits_of

_LARGEST_TRIAL = 256 * 2**20
"""The most bytes of operands on which the real kernel is tried when a fake kernel fails."""


def infer(op: Op) -> Outcome:
    key = outcome_key(op)
    if (outcome := FACTS.best(key)) is None:
        FACTS.add(key, outcome := _infer(op), Basis.GUESS)
    return outcome


def correct(ops: Iterable[Op], operands: Operands) -> set[Key]:
    """Learns these ops' outcomes from their real kernels. Returns the keys of those that differ."""
    # No recording asks for the outcome of an op that a rewrite has made.
    keys = {op: outcome_key(op) for op in ops if isinstance(op.target, compat.OpOverload)}
    new = {key: op for op, key in reversed(keys.items()) if not FACTS.from_run(key)}
    for piece, group in operands.slices(list(new.values()), sys.maxsize):
        with as_recording_failure(), plain_kernels():
            real = {**operands.at_hand, **operands.computed(piece)}
            for op in group:
                with default_dtype(op.modes.default_dtype), settings(op.modes.settings):
                    FACTS.add(keys[op], _on_real_kernel(op, real), Basis.RUN)

    def is_as_traced(op: Op, outcome: Outcome | None) -> bool:
        traced = [Fresh(value.layout, value.nbytes) for value in leaves(op.results, Value)]
        return outcome is None or traced == leaves(outcome.results, Fresh)

    return {key for op, key in keys.items() if not is_as_traced(op, FACTS.from_run(key))}


def _infer(op: Op) -> Outcome:
    traits, device = traits_of(op.target), devices_of([op])[0]
    if traits.has_unsafe_fake:
        return _for_any_strides(op)
    nbytes = sum(view.layout.span for view in op.operands)
    if traits.keeps_a_reserve and is_accelerator(device) and 3 * nbytes <= free_bytes(device):
        return _on_real_kernel(op, {})
    try:
        with (
            compat.no_transforms(),
            compat.no_dispatch_modes(),
            compat.no_autocast(),
            compat.fake_mode(),
        ):
            outcome = _observe(op, _fake)
        return _with_seed_on_host(outcome) if traits.has_seed_on_host else outcome
    except Untraceable:
        raise
    except Exception as error:
        if compat.is_dynamic_shape_error(error) or traits.has_dynamic_shape:
            raise Untraceable(
                f"The shape that {op.name} returns depends on the data. Keep shapes fixed, "
                "with torch.where or a mask"
            ) from None
        if not traits.is_aten:
            raise Untraceable(
                f"{op.name} failed on fake tensors ({error}). "
                "Give it a fake kernel with torch.library.register_fake"
            ) from error
        if nbytes > _LARGEST_TRIAL:
            raise
    return _on_made_up_operands(op)  # If the call is wrong, this raises what eager raises.


def _for_any_strides(op: Op) -> Outcome:
    """Returns the outcome of an op whose results are laid out in one way, whatever its operands.

    The real kernel is asked only about contiguous operands. A backward for other cotangents then
    finds the answer in the store. Otherwise it would have to run the kernel while all saved tensors
    are live, for which the budget has no room.
    """

    def plain(view: View) -> View:
        shape, _, dtype, device, *_ = view.layout
        return View(view.value, Layout.contiguous(shape, dtype, device), 0)

    args, kwargs = map_arguments(plain, op.args, op.kwargs, View)
    dense = op.replace(args=args, kwargs=kwargs)
    if signature(dense) == signature(op):
        return _on_real_kernel(op, {})
    return Outcome(infer(dense).results, tuple(view.layout for view in op.operands))


def _moved(result: Fresh | Alias, device: torch.device) -> Fresh | Alias:
    return dataclasses.replace(result, layout=result.layout._replace(device=device))


def _with_seed_on_host(outcome: Outcome) -> Outcome:
    results = (_moved(each, CPU) if i in (2, 3) else each for i, each in enumerate(outcome.results))
    return Outcome(type(outcome.results)(results), outcome.operands)


def _on_made_up_operands(op: Op) -> Outcome:
    """Runs the real kernel. An op with indices runs on the CPU, where a bad index only raises."""
    (device, *_) = devices_of([op])
    if not must_be_real(op) or not is_accelerator(device):
        return _on_real_kernel(op, {})
    on_host = op.map_operands(lambda view: View(view.value, view.layout._replace(device=CPU)))
    try:
        results = _on_real_kernel(on_host, {}).results
    except NotImplementedError:
        raise Untraceable(
            f"{op.name} has neither a fake kernel nor one for the CPU. "
            "Give it a fake kernel with torch.library.register_fake"
        ) from None

    results = map_leaves(lambda item: _moved(item, device), results, (Fresh, Alias))  # type: ignore[arg-type]
    return Outcome(results, tuple(view.layout for view in op.operands))


def _on_real_kernel(op: Op, real: Mapping[Value, torch.Tensor]) -> Outcome:
    generators = [default_generator(device) for device in {CPU, *devices_of([op])}]
    with plain_kernels(), torch.enable_grad(), preserved(generators):
        return _observe(op, lambda view: operand(op, view, real, is_written=True))


def _fake(view: View) -> torch.Tensor:
    shape, stride, dtype, device, conj, neg = view.layout
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    compat.set_conj(tensor, conj)
    compat.set_neg(tensor, neg)
    return tensor


def _observe(op: Op, make: Callable[[View], torch.Tensor]) -> Outcome:
    """Calls the op on the tensors that `make` gives, and describes what it returns."""
    args, kwargs = map_arguments(float, op.args, op.kwargs, Scalar)
    args, kwargs = map_arguments(make, args, kwargs, View)
    operands = leaves((args, tuple(kwargs.values())), torch.Tensor)
    if takes_generator(op.target):
        kwargs["generator"] = None
    returned = with_autocast(op.modes.autocast, op.target, *args, **kwargs)
    storages = {compat.identity(t.untyped_storage()): i for i, t in enumerate(operands)}
    numbers = itertools.count(len(operands))

    def describe(tensor: torch.Tensor) -> Fresh | Alias:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Untraceable(
                f"{op.name} returns a sparse, nested or quantized tensor. Use dense tensors"
            )
        storage = tensor.untyped_storage()
        index = storages.get(compat.identity(storage))
        if index is None:
            storages[compat.identity(storage)] = next(numbers)
            return Fresh(Layout.of(tensor), storage.nbytes())
        return Alias(index, Layout.of(tensor), int(tensor.storage_offset()))

    results = map_leaves(describe, returned, torch.Tensor)
    return Outcome(results, tuple(Layout.of(tensor) for tensor in operands))
