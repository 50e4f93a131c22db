"""What an op returns, worked out without its data. Each distinct call is worked out once.

Fake kernels answer first. The real kernel, on made-up data, answers where they fail, and wherever
a measurement has shown that a fake kernel's strides or sizes are not the real one's.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping

import torch

from tracesplit import _torch
from tracesplit.errors import GRAPH_BREAK, Untraceable, as_recording_failure
from tracesplit.ir import Layout, Op, Value, View, primitives
from tracesplit.ir.interpreter import plain_kernels
from tracesplit.ir.modes import default_dtype, settings
from tracesplit.ir.nodes import leaves, map_arguments, map_leaves, signature
from tracesplit.ir.randomness import default_generator, preserved, takes_generator
from tracesplit.kernels import op_table
from tracesplit.kernels.facts import FACTS, Alias, Basis, Fresh, Key, Outcome, outcome_key
from tracesplit.kernels.samples import sample

_LARGEST_TRIAL = 256 * 2**20


def infer(op: Op) -> Outcome:
    key = outcome_key(op)
    if FACTS.best(key) is None:
        FACTS.add(key, _infer(op), Basis.GUESS)
    return FACTS.best(key)


def correct(ops: Iterable[Op], at_hand: Mapping[Value, torch.Tensor]) -> set[Key]:
    """Learns these ops' outcomes from their real kernels. Gives the keys of those that differ."""
    keys = set()
    for op in ops:
        if not isinstance(op.target, _torch.OpOverload):
            continue  # A rewrite made it, so no recording asks for its outcome.
        key = outcome_key(op)
        if FACTS.from_run(key) is None:
            with (
                as_recording_failure(),
                default_dtype(op.modes.default_dtype),
                settings(op.modes.settings),
            ):
                FACTS.add(key, _on_real_kernel(op, at_hand), Basis.RUN)
        traced = [Fresh(value.layout, value.nbytes) for value in leaves(op.results, Value)]
        if traced != list(leaves(FACTS.best(key).results, Fresh)):
            keys.add(key)
    return keys


def _infer(op: Op) -> Outcome:
    tags = getattr(op.target, "tags", ())
    if op.name.partition(".")[2].partition(".")[0] in op_table.FAKES_UNSAFE:
        return _for_any_strides(op)
    try:
        with (
            _torch.no_transforms(),
            _torch.no_dispatch_modes(),
            _torch.no_autocast(),
            _torch.fake_mode(),
        ):
            return _observe(op, _fake)
    except Untraceable:
        raise
    except Exception as error:
        if _torch.is_dynamic_shape_error(error) or torch.Tag.dynamic_output_shape in tags:
            raise Untraceable(
                f"The shape that {op.name} returns depends on the data. Keep shapes fixed, "
                f"with torch.where or a mask. {GRAPH_BREAK}"
            ) from None
        is_small = sum(view.layout.span for view in op.operands) <= _LARGEST_TRIAL
        if not op.name.startswith("aten."):
            raise Untraceable(
                f"{op.name} failed on fake tensors ({error}). "
                "Give it a fake kernel with torch.library.register_fake"
            ) from error
        if not is_small:
            raise
    return _on_real_kernel(op, {})  # If the call is wrong, this raises what eager raises.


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


def _on_real_kernel(op: Op, at_hand: Mapping[Value, torch.Tensor]) -> Outcome:
    def make(view: View) -> torch.Tensor:
        if view.value not in at_hand:
            return sample(view.layout)
        real = primitives.apply_view(view, at_hand[view.value].detach())
        return primitives.copy_storage(real)

    devices = {torch.device("cpu"), *(view.layout.device for view in op.operands)}
    generators = [default_generator(device) for device in devices]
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
    operands = list(leaves((args, tuple(kwargs.values())), torch.Tensor))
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
