"""What an op returns, worked out without its data. Each distinct call is worked out once.

Fake kernels answer first. The real kernel, on made-up data, answers where they fail, and wherever
a measurement has shown that a fake kernel's strides or sizes are not the real one's.
"""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from tracesplit import _torch
from tracesplit.errors import Untraceable, as_recording_failure
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.ir.modes import default_dtype, settings
from tracesplit.ir.nodes import signature
from tracesplit.ir.operators import family
from tracesplit.ir.randomness import default_generator, preserved, takes_generator
from tracesplit.ir.trees import leaves, map_arguments, map_leaves
from tracesplit.kernels import op_table
from tracesplit.kernels.devices import CPU, devices_of, free_bytes, is_accelerator
from tracesplit.kernels.facts import FACTS, Alias, Basis, Fresh, Key, Outcome, outcome_key
from tracesplit.kernels.operands import Operands, must_be_real, sample

_LARGEST_TRIAL = 256 * 2**20


def infer(op: Op) -> Outcome:
    key = outcome_key(op)
    if (outcome := FACTS.best(key)) is None:
        FACTS.add(key, outcome := _infer(op), Basis.GUESS)
    return outcome


def correct(ops: Iterable[Op], operands: Operands) -> set[Key]:
    """Learns these ops' outcomes from their real kernels. Gives the keys of those that differ."""
    # No recording asks for the outcome of an op that a rewrite has made.
    keys = {op: outcome_key(op) for op in ops if isinstance(op.target, _torch.OpOverload)}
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
    tags = getattr(op.target, "tags", ())
    name, device = family(op), devices_of([op])[0]
    if name in op_table.FAKES_UNSAFE:
        return _for_any_strides(op)
    nbytes = sum(view.layout.span for view in op.operands)
    if (
        name in op_table.KEEPS_A_RESERVE
        and is_accelerator(device)
        and 3 * nbytes <= free_bytes(device)
    ):
        return _on_real_kernel(op, {})
    try:
        with (
            _torch.no_transforms(),
            _torch.no_dispatch_modes(),
            _torch.no_autocast(),
            _torch.fake_mode(),
        ):
            outcome = _observe(op, _fake)
        numbers = op_table.HOST_RESULTS.get(name)
        return _with_host_results(outcome, numbers) if numbers else outcome
    except Untraceable:
        raise
    except Exception as error:
        if _torch.is_dynamic_shape_error(error) or torch.Tag.dynamic_output_shape in tags:
            raise Untraceable(
                f"The shape that {op.name} returns depends on the data. Keep shapes fixed, "
                "with torch.where or a mask"
            ) from None
        if not op.name.startswith("aten."):
            raise Untraceable(
                f"{op.name} failed on fake tensors ({error}). "
                "Give it a fake kernel with torch.library.register_fake"
            ) from error
        if nbytes > _LARGEST_TRIAL:
            raise
    return _on_made_up_operands(op)  # If the call is wrong, this raises what eager raises.


def _for_any_strides(op: Op) -> Outcome:
    """Asks the real kernel about contiguous operands only, since the answer holds for all strides.

    A backward for other cotangents then finds the answer known. Otherwise it would have to run the
    kernel while all saved tensors are live, which the budget has no room for.
    """

    def plain(view: View) -> View:
        shape, _, dtype, device, *_ = view.layout
        return View(view.value, Layout.contiguous(shape, dtype, device), 0)

    args, kwargs = map_arguments(plain, op.args, op.kwargs, View)
    dense = op.replace(args=args, kwargs=kwargs)
    if signature(dense) == signature(op):
        return _on_real_kernel(op, {})
    return Outcome(infer(dense).results, tuple(view.layout for view in op.operands))


def _with_host_results(outcome: Outcome, numbers: Collection[int]) -> Outcome:
    results = [
        Fresh(item.layout._replace(device=CPU), item.nbytes) if number in numbers else item
        for number, item in enumerate(outcome.results)
    ]
    return Outcome(type(outcome.results)(results), outcome.operands)


def _on_made_up_operands(op: Op) -> Outcome:
    """Indices are tried on the CPU, where a bad one raises and does not end the process."""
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

    def moved(item: Any) -> Any:
        return dataclasses.replace(item, layout=item.layout._replace(device=device))

    results = map_leaves(moved, results, Fresh | Alias)  # type: ignore[arg-type]
    return Outcome(results, tuple(view.layout for view in op.operands))


def _on_real_kernel(op: Op, real: Mapping[Value, torch.Tensor]) -> Outcome:
    indices = set(must_be_real(op))

    def make(view: View) -> torch.Tensor:
        if view.value in real:
            return primitives.copy_storage(primitives.apply_view(view, real[view.value].detach()))
        return sample(view.layout, 0 if view.value in indices else 1)

    generators = [default_generator(device) for device in {CPU, *devices_of([op])}]
    with plain_kernels(), torch.enable_grad(), preserved(generators):
        return _observe(op, make)


def _fake(view: View) -> torch.Tensor:
    shape, stride, dtype, device, conj, neg = view.layout
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    _torch.set_conj(tensor, conj)
    _torch.set_neg(tensor, neg)
    return tensor


def _observe(op: Op, make: Callable[[View], torch.Tensor]) -> Outcome:
    args, kwargs = map_arguments(make, op.args, op.kwargs, View)
    operands = leaves((args, tuple(kwargs.values())), torch.Tensor)
    if takes_generator(op.target):
        kwargs["generator"] = None
    returned = op.target(*args, **kwargs)
    storages = {_torch.identity(t.untyped_storage()): i for i, t in enumerate(operands)}
    numbers = itertools.count(len(operands))

    def describe(tensor: torch.Tensor) -> Fresh | Alias:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Untraceable(
                f"{op.name} returns a sparse, nested or quantized tensor. Use dense tensors"
            )
        storage = tensor.untyped_storage()
        index = storages.get(_torch.identity(storage))
        if index is None:
            storages[_torch.identity(storage)] = next(numbers)
            return Fresh(Layout.of(tensor), storage.nbytes())
        return Alias(index, Layout.of(tensor), int(tensor.storage_offset()))

    results = map_leaves(describe, returned, torch.Tensor)
    return Outcome(results, tuple(Layout.of(tensor) for tensor in operands))
