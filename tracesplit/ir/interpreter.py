"""Runs a slice of a trace on real tensors, one op at a time."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import primitives
from tracesplit.ir.dataflow import dead_after
from tracesplit.ir.loops import Loop
from tracesplit.ir.modes import expanded
from tracesplit.ir.nodes import Op, Value, View
from tracesplit.ir.randomness import RNG, Draws
from tracesplit.ir.trees import map_arguments


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Sends ops straight to their kernels, unseen by autograd, autocast, transforms and modes."""
    with (
        compat.no_transforms(),
        compat.no_torch_function(),
        compat.no_dispatch_modes(),
        compat.no_autocast(),
        compat.below_autograd(),
    ):
        yield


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
            env.update((new, _as_next(env[old], old, new)) for old, new in op.writes)
            env.update(pairs(op.results, call(op, env, chunk=chunk)))
            for value in dead:
                del env[value]
    return [env[value] for value in loop.results]


def _as_next(tensor: Tensor, old: Value, new: Value) -> Tensor:
    """A result that overwrites an operand may have another shape than that operand's value."""
    return primitives.apply_view(View(old, new.layout), tensor)


def pairs(results: Any, returned: Any) -> Iterator[tuple[Value, Any]]:
    """Pairs each value in an op's `results` with the tensor that a call returned for it."""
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
    """Runs the ops and returns the tensors of `keep`. Other results are freed at their last use.

    The ops start from the tensors in `known` and `owned`. Those in `known` are left intact. `owned`
    is emptied, so that its tensors can be freed or overwritten.
    """
    env = dict(known)
    if owned:
        wanted = {value for op in ops for value in op.reads}.union(keep)
        env.update((value, tensor) for value, tensor in owned.items() if value in wanted)
        owned.clear()
    for op, dead in zip(ops, dead_after(ops, keep), strict=True):
        for old, new in op.writes:
            is_spent = old in dead and old not in known
            env[new] = _as_next(
                env[old] if is_spent else primitives.copy_storage(env[old]), old, new
            )
        returned = call(op.reading(dict(op.writes)) if op.writes else op, env, rng)
        made = pairs(op.results, returned)
        env.update((value, primitives.conformed(t, value.layout.plain)) for value, t in made)
        del returned, made
        for value in dead:
            env.pop(value, None)
    return {value: env[value] for value in keep}
