"""Runs ops one at a time: a slice of a trace on real inputs, or one op on made-up ones."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import primitives
from tracesplit.ir.nodes import Layout, Op, Value, View, map_arguments
from tracesplit.ir.randomness import RNG, Draws, explicit


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Ops go straight to their kernels: no autograd, autocast, transform or mode sees them."""
    with (
        _torch.no_transforms(),
        _torch.no_torch_function(),
        _torch.no_dispatch_modes(),
        _torch.no_autocast(),
        _torch.below_autograd(),
    ):
        yield


def needed_for(
    ops: Sequence[Op], wanted: Iterable[Value], known: Collection[Value] = ()
) -> list[Op]:
    """The ops that compute `wanted`, with the earlier draws that position their generators."""
    needed, kept, draws = set(wanted), [], False
    for op in reversed(ops):
        random = op.generator is not None
        if (random and draws) or any(v in needed and v not in known for v in op.defines):
            kept.append(op)
            needed.update(op.reads)
            draws |= random
    return kept[::-1]


def call(op: Op, env: Mapping[Value, Tensor], rng: Draws | None = None) -> Any:
    args, kwargs = map_arguments(
        lambda view: primitives.apply_view(view, env[view.value]), op.args, op.kwargs, View
    )
    return op.target(*(rng if arg is RNG else arg for arg in args), **kwargs)


def pairs(results: Any, returned: Any) -> Iterator[tuple[Value, Any]]:
    """Each of an op's new values with what a call returned in its place."""
    if isinstance(results, Value):
        yield results, returned
    elif results is not None:
        for pair in zip(results, returned, strict=True):
            yield from pairs(*pair)


def run(
    ops: Sequence[Op], known: Mapping[Value, Tensor], keep: Collection[Value], rng: Draws
) -> dict[Value, Tensor]:
    """The tensors for `keep`. Others are freed at their last use, and `known` is left intact."""
    last_use = {value: op for op in ops for value in (*op.defines, *op.reads)}
    env = dict(known)
    for op in ops:
        for old, new in op.writes:
            is_spent = last_use[old] is op and old not in known and old not in keep
            env[new] = env[old] if is_spent else primitives.copy_storage(env[old])
        returned = call(explicit(op.reading(dict(op.writes))), env, rng)
        env.update((v, primitives.conformed(t, v.layout)) for v, t in pairs(op.results, returned))
        del returned
        for value in (*op.reads, *op.defines):
            if last_use[value] is op and value not in keep:
                del env[value]
    return {value: env[value] for value in keep}


def sample(layout: Layout, integer: int = 0) -> Tensor:
    """A tensor with harmless contents. Masks are all true, where workspace tends to be largest."""
    shape, stride, dtype, device, conj, neg = layout
    flat = torch.empty(layout.span // dtype.itemsize, dtype=dtype, device=device)
    if dtype.is_floating_point or dtype.is_complex:
        flat.fill_(0.5)
    else:
        flat.fill_(True if dtype == torch.bool else integer)
    return primitives.strided(flat, shape, stride, 0, dtype, conj, neg)
