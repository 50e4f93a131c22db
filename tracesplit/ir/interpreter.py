"""Runs a slice of a trace on real tensors, one op at a time."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from tracesplit import _torch
from tracesplit.ir import primitives
from tracesplit.ir.dataflow import dead_after
from tracesplit.ir.loops import Loop
from tracesplit.ir.modes import expanded
from tracesplit.ir.nodes import Op, Value, View
from tracesplit.ir.randomness import RNG, Draws
from tracesplit.ir.trees import map_arguments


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


def needed_for(ops: Sequence[Op], wanted: Iterable[Value]) -> list[Op]:
    """The ops that compute `wanted`."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.defines):
            kept.append(op)
            needed.update(op.reads)
    return kept[::-1]


def call(op: Op, env: Mapping[Value, Tensor], rng: Draws | None = None, chunk: int = 0) -> Any:
    def operand(view: View) -> Tensor:
        if view.step:
            view = View(view.value, view.layout, view.offset + chunk * view.step)
        return primitives.apply_view(view, env[view.value])

    target, args = expanded(op)
    args, kwargs = map_arguments(operand, args, op.kwargs, View)
    if isinstance(target, Loop):
        return _run_loop(target, args)
    return target(*(rng if arg is RNG else arg for arg in args), **kwargs)


def _run_loop(loop: Loop, args: Sequence[Tensor]) -> list[Tensor]:
    env = dict(zip(loop.parameters, args, strict=True))
    outer = {*env, *(value for op in loop.setup for value in op.defines)}
    sweeps = ((sweep.ops, chunk) for sweep in loop.sweeps for chunk in range(sweep.count))
    for ops, chunk in ((loop.setup, 0), *sweeps, (loop.finish, 0)):
        for op, dead in zip(ops, dead_after(ops, {*outer, *loop.results}), strict=True):
            env.update((new, env[old]) for old, new in op.writes)
            env.update(pairs(op.results, call(op, env, chunk=chunk)))
            for value in dead:
                del env[value]
    return [env[value] for value in loop.results]


def pairs(results: Any, returned: Any) -> Iterator[tuple[Value, Any]]:
    """Each of an op's new values with what a call returned in its place."""
    if isinstance(results, Value):
        yield results, returned
    elif results is not None:
        for pair in zip(results, returned, strict=True):
            yield from pairs(*pair)


def run(
    ops: Sequence[Op],
    known: Mapping[Value, Tensor],
    keep: Collection[Value],
    rng: Draws,
    owned: dict[Value, Tensor] | None = None,
) -> dict[Value, Tensor]:
    """The tensors for `keep`. Others are freed at their last use, and `known` is left intact.

    `owned` are further tensors to start from, which are taken out of that dict and used up.
    """
    env = dict(known)
    if owned:
        wanted = {value for op in ops for value in op.reads}.union(keep)
        env.update((value, tensor) for value, tensor in owned.items() if value in wanted)
        owned.clear()
    for op, dead in zip(ops, dead_after(ops, keep), strict=True):
        for old, new in op.writes:
            is_spent = old in dead and old not in known
            env[new] = env[old] if is_spent else primitives.copy_storage(env[old])
        returned = call(op.reading(dict(op.writes)) if op.writes else op, env, rng)
        made = pairs(op.results, returned)
        env.update((value, primitives.conformed(t, value.layout.plain)) for value, t in made)
        del returned, made
        for value in dead:
            env.pop(value, None)
    return {value: env[value] for value in keep}
