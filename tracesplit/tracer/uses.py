"""Where the gradients of a traced part leave it, so that autograd adds them up as in eager.

Eager adds a tensor's gradients one by one, as the nodes that used it finish, and the order decides
the rounding. Code around a traced part may use the same tensor, so the part must not add up its own
share first. It returns one gradient for each use instead.

Autocast casts a weight once, and all ops that need the cast share it. Their gradients are then
added in the lower precision. So a use of that cast leads to the real cast, and not to the weight.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import Layout


class Target(NamedTuple):
    """One gradient that backward returns."""

    edge: GradientEdge
    layout: Layout | None = None
    """The layout of `.grad`, if the gradient may become that as it is."""
    use: tuple[Any, int] | None = None
    """The node and the number of its edge that give the gradient. None stands for all uses."""
    is_cast: bool = False
    """Whether the edge leads to autocast's cast of the input, and not to the input itself."""


def uses_in(nodes: Collection[Any]) -> dict[tuple[Any, int], list[tuple[Any, int]]]:
    """Returns the uses of each edge among these nodes, in the order of backward."""
    uses = defaultdict(list)
    for node in sorted(nodes, key=compat.node_number, reverse=True):
        for index, edge in enumerate(node.next_functions):
            uses[edge].append((node, index))
    return uses


def by_use(
    whole: Target, stand_in: Tensor, uses: dict[tuple[Any, int], list[tuple[Any, int]]]
) -> list[Target]:
    """Returns the targets that take the place of an input's whole gradient."""
    own, of_cast = uses[whole.edge.node, whole.edge.output_nr], []
    cast = cached_cast(stand_in, may_cast=False) if _is_cached_by_autocast(stand_in) else None
    if cast is not None and (cast.grad_fn, 0) in own:
        own = [use for use in own if use[0] is not cast.grad_fn]
        if any(compat.node_number(node) < compat.node_number(cast.grad_fn) for node, _ in own):
            # The real cast is made before the part, so its gradient would be added too late.
            raise Untraceable("It uses a weight both before and after autocast has cast it")
        edge = GradientEdge(cast.grad_fn, 0)  # type: ignore[arg-type]
        of_cast = [Target(edge, None, use, True) for use in uses[cast.grad_fn, 0]]
    if len(own) <= 1 and not of_cast:
        return [whole]
    return [*of_cast, *(Target(whole.edge, None, use) for use in own)]


@contextlib.contextmanager
def collected(targets: Sequence[Target]) -> Iterator[dict[int, Tensor | None]]:
    """Takes the gradient of each use out of a backward, and yields them by their targets' numbers.

    No gradient passes through a cast that is a target, since the real cast does that.
    """
    found: dict[int, Tensor | None] = {}

    def take(number: int, index: int, grads: Sequence[Tensor | None], _: Any) -> Any:
        found[number] = grads[index]
        return *grads[:index], None, *grads[index + 1 :]

    with contextlib.ExitStack() as hooks:
        for number, (edge, _, use, is_cast) in enumerate(targets):
            if use is not None:
                hooks.enter_context(use[0].register_hook(functools.partial(take, number, use[1])))
            elif is_cast:
                hooks.enter_context(edge.node.register_prehook(lambda grads: (None,)))
        yield found


def _is_cached_by_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    is_weight = tensor.is_leaf and tensor.dtype is torch.float32
    return is_on and is_weight and torch.is_autocast_cache_enabled()


class _Peeking(compat.DispatchMode):
    """Notes the operand of a matmul, and does not run it."""

    def __init__(self, may_cast: bool) -> None:
        super().__init__()
        self.may_cast = may_cast
        self.operand: Tensor | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            self.operand = args[0]
        elif self.may_cast or op is not torch.ops.aten._to_copy.default:
            return op(*args, **(kwargs or {}))
        with compat.no_dispatch():
            return torch.empty(0, device=args[0].device)


def cached_cast(weight: Tensor, may_cast: bool = True) -> Tensor:
    """Returns autocast's cast of a weight. Its cache can be read only through an op's operands.

    Without `may_cast`, an empty tensor stands in for a cast that has not been made.
    """
    saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: weight)
    peeking = _Peeking(may_cast)
    with compat.no_torch_function(), compat.dispatch_mode(peeking), saving_nothing:
        torch.mm(weight, weight)
    assert peeking.operand is not None
    return peeking.operand
