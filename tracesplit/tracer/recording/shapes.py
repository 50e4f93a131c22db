"""Finds the layouts of an op's results as formulas in the symbolic sizes.

The numbers come from the same op on plain sizes, as in any trace. A fake kernel that runs on
symbols only says how the numbers change with the sizes, and must agree with them. Where no formula
is found, the op's sizes are pinned, so that the trace holds only for their present values.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import Layout, Op, Resizer, Scalar, Size, View, leaves, map_leaves
from tracesplit.ir.layouts import strides_like
from tracesplit.ir.nodes import signature
from tracesplit.ir.operators import family, is_pointwise
from tracesplit.ir.trees import map_arguments
from tracesplit.kernels import infer
from tracesplit.kernels.facts import FACTS, Alias, Fresh, Outcome, outcome_key
from tracesplit.tracer.hollow import hollow, layout_of, offset_of
from tracesplit.tracer.symbols.integers import for_torch
from tracesplit.tracer.symbols.shape_rules import RULES, Padded, Shape
from tracesplit.tracer.symbols.table import SMALLEST, Symbols

Place = tuple[Layout, int]
"""A layout, and its offset in elements."""
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class Shapes:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.outcomes: dict[Any, Outcome] = {}
        self.places: dict[Any, Any] = {}
        self.measured_at: Sequence[int] = ()
        """The values of the symbols at which the planner has run real kernels."""

    def learn_from(self, values: Sequence[int]) -> None:
        """Makes later results take the strides that real kernels gave at these symbol values."""
        self.measured_at, self.outcomes = values, {}

    @contextlib.contextmanager
    def _pinning_on_error(self, op: Op) -> Iterator[None]:
        """Pins the op's sizes if it fails. The program may catch an error that depends on them."""
        try:
            yield
        except Exception:
            self._pin(op)
            raise

    def _pin(self, op: Op) -> None:
        for size in _sizes_in(op):
            self.symbols.pin(size)

    def outcome(self, op: Op) -> Outcome:
        if not self.symbols.is_open or not _sizes_in(op):
            return infer(op)
        key = outcome_key(op)
        if key not in self.outcomes:
            with self._pinning_on_error(op):
                self.outcomes[key] = self._with_real_strides(op, self._outcome(op))
        return self.outcomes[key]

    def _with_real_strides(self, op: Op, outcome: Outcome) -> Outcome:
        seen = self.measured_at and FACTS.from_run(outcome_key(Resizer(self.measured_at)(op)))
        if not seen:
            return outcome
        there, back = Resizer(self.measured_at, True), Resizer(self.symbols.values, True)
        layouts = (item.layout for item in leaves(seen.results, Fresh))

        def relaid(item: Fresh) -> Fresh:
            if (real := next(layouts)) == Resizer(self.measured_at)(item.layout):
                return item
            stride = strides_like(real, there(item.layout.shape), real.stride.__getitem__)
            return Fresh(item.layout._replace(stride=back(stride)), item.nbytes)

        return Outcome(map_leaves(relaid, outcome.results, Fresh), outcome.operands)

    def _outcome(self, op: Op) -> Outcome:
        plain = Resizer(self.symbols.values)(op)
        known, layouts = infer(plain), tuple(view.layout for view in op.operands)
        if known.operands != tuple(view.layout for view in plain.operands):
            raise Untraceable(f"{op.name} resizes an operand")
        items = known.results if isinstance(known.results, list | tuple) else [known.results]
        if family(op) in RULES:
            ruled = RULES[family(op)](op, *(layout.shape for layout in layouts))
            pairs = itertools.zip_longest(items, ruled[: len(items)])
            shapes = iter([shape for item, shape in pairs if item is not None])
        else:
            if any(isinstance(item, int | float) for item in items):
                self._pin(op)
            is_shaped = any(item.layout.shape for item in leaves(items, Fresh))
            shapes = iter(self._shapes(op, items) if is_shaped else ())

        def general(item: Fresh | Alias | int) -> Any:
            if isinstance(item, int):
                return next(shapes) if family(op) in RULES else item
            shape = next(shapes, None)
            if isinstance(item, Fresh):
                if isinstance(shape, Padded):
                    return self._padded(op, item, shape)
                return self._fresh(op, item, item.layout.shape if shape is None else shape)
            if item.offset or item.layout not in known.operands[item.index : item.index + 1]:
                raise Untraceable(f"{op.name} returns a part of an operand")
            return Alias(item.index, layouts[item.index], 0)

        return Outcome(map_leaves(general, known.results, (Fresh, Alias, int)), layouts)  # type: ignore[arg-type]

    def _shapes(self, op: Op, items: Sequence[Any]) -> list[Shape]:
        """Returns a shape for each tensor among `items`, which are the op's results."""
        operands = [view.layout.shape for view in op.operands]
        if is_pointwise(op) and operands:
            return [self._broadcast(operands)] * len(items)

        def contiguous(view: View) -> Tensor:
            shape, _, dtype, device, *_ = view.layout
            return self._fake(Layout.contiguous(shape, dtype, device), 0)

        with compat.symbolic_kernels():
            returned = self._call(op, contiguous)
        if isinstance(returned, tuple):  # A fake kernel may return what the real one leaves out.
            returned = [t for t, item in zip(returned, items, strict=True) if item is not None]
        return [layout_of(tensor).shape for tensor in leaves(returned, Tensor)]

    def _broadcast(self, shapes: Sequence[Shape]) -> Shape:
        result = []
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            first, *others = [n for n in sizes if n != 1] or [1]
            for other in others:
                self.symbols.pin(first - other)
            result.append(first)
        return tuple(reversed(result))

    def _fresh(self, op: Op, item: Fresh, shape: Shape) -> Fresh:
        """Returns a result with this symbolic shape, and with strides and a size to match."""
        real = item.layout
        if tuple(map(int, shape)) != real.shape:
            if real.numel:
                raise Untraceable(f"The fake kernel of {op.name} gives {list(shape)} for {real}")
            return item  # This device or mode leaves the result empty.

        def pinned(number: int) -> int:
            self._pin(op)
            return number

        def unexplained(dim: int) -> int:
            return real.stride[dim] if real.shape[dim] == 1 else pinned(real.stride[dim])

        shape = self._shape(shape)
        layout = real._replace(shape=shape, stride=strides_like(real, shape, unexplained))
        # A reduced loss stays on the storage that its elements had.
        spans = [layout.span, *(view.layout.numel * real.dtype.itemsize for view in op.operands)]
        fitting = [span for span in spans if int(span) == item.nbytes]
        return Fresh(layout, fitting[0] if fitting else pinned(item.nbytes))

    def _padded(self, op: Op, item: Fresh, shapes: Padded) -> Fresh:
        whole = item.layout._replace(shape=tuple(map(int, shapes.whole)))
        general = self._fresh(op, Fresh(whole, item.nbytes), shapes.whole)
        return Fresh(general.layout._replace(shape=self._shape(shapes.shape)), general.nbytes)

    def views(self, op: Op, offset: int) -> Any:
        """Returns the `Place` of a view op's result, or a list. The operand is at `offset`."""
        key = signature(op), offset
        if key not in self.places:
            with self._pinning_on_error(op):
                self.places[key] = self._views(op, offset)
        return self.places[key]

    def _views(self, op: Op, offset: int) -> list[Place] | Place:
        base = op.operands[0].layout
        if family(op) in ("detach", "alias"):
            return base, offset
        with compat.no_dispatch():
            plain = Resizer(self.symbols.values)(op)
            real = self._call(plain, lambda view: hollow(view.layout, None, int(offset)))
        if op.target is torch.ops.aten.slice.Tensor:
            general = [self._slice(base, offset, *op.args[1:])]
        else:
            with compat.symbolic_kernels():
                fakes = self._call(op, lambda view: self._fake(view.layout, offset))
            general = [(layout_of(fake), offset_of(fake)) for fake in leaves(fakes, Tensor)]
        if op.target in _RESHAPES:
            general = [(_as_requested(layout, op.args[1]), start) for layout, start in general]
        pairs = zip(leaves(real, Tensor), general, strict=True)
        places = [self._place(op, tensor, *place) for tensor, place in pairs]
        return places[0] if isinstance(real, Tensor) else places

    def _slice(
        self,
        base: Layout,
        offset: int,
        dim: int = 0,
        start: Any = None,
        end: Any = None,
        step: int = 1,
    ) -> Place:
        """Returns a slice's place. Torch's own rule would pin a size that equals the end."""
        size, at_most = base.shape[dim], self.symbols.at_most

        def clamped(index: int, low: int) -> int:
            index = index if at_most(0, index) else index + size
            if not at_most(low, index):
                return low
            if type(index) is Size:
                return index if at_most(index, size) else size
            return size if index >= 2**62 or at_most(size, index) else index

        start = clamped(start, 0) if start else 0
        end = size if end is None else clamped(end, start)
        shape, stride = list(base.shape), list(base.stride)
        shape[dim], stride[dim] = (end - start + step - 1) // step, stride[dim] * step
        layout = base._replace(shape=tuple(shape), stride=tuple(stride))
        return layout, offset + start * base.stride[dim]

    def _place(self, op: Op, tensor: Tensor, layout: Layout, offset: int) -> Place:
        """Returns the symbolic place of a view, checked against `tensor`, the real kernel's view.

        Fake kernels differ from real ones in strides that address nothing, so those are corrected.
        """
        real, shape = Layout.of(tensor), self._shape(layout.shape)
        known = [*layout.stride, *op.operands[0].layout.stride]
        known += [n * step for n, step in zip(shape, layout.stride, strict=True)]
        stride = tuple(
            own
            if int(own) == step or (n > 1 and real.numel)
            else next((k for k in known if int(k) == step), step)
            for n, own, step in zip(real.shape, layout.stride, real.stride, strict=True)
        )
        layout = real._replace(shape=shape, stride=stride)
        if Resizer(self.symbols.values)((layout, offset)) != (real, tensor.storage_offset()):
            raise Untraceable(f"The fake kernel of {op.name} gives another view than the real one")
        return self.symbols.ordered(layout), offset

    def _shape(self, shape: Shape) -> Shape:
        """Pins each size that is 0 or 1, and requires the others to stay larger."""
        symbols = self.symbols
        return tuple(n if symbols.at_most(SMALLEST, n) else symbols.pin(n) for n in shape)

    def _fake(self, layout: Layout, offset: int) -> Tensor:
        shape, stride, start = map_leaves(self._for_torch, (*layout[:2], offset), Size)
        tensor = torch.empty_strided(shape, stride, dtype=layout.dtype, device=layout.device)
        if offset:
            size = self._for_torch(offset + layout.span)
            tensor = tensor.new_empty(size).as_strided(shape, stride, start)
        return tensor

    def _for_torch(self, size: int) -> Any:
        return for_torch(size, self.symbols)

    def _call(self, op: Op, make: Callable[[View], Tensor]) -> Any:
        args, kwargs = map_arguments(self._for_torch, op.args, op.kwargs, Size)
        args, kwargs = map_arguments(float, args, kwargs, Scalar)
        args, kwargs = map_arguments(make, args, kwargs, View)
        return op.target(*args, **kwargs)


def _as_requested(fake: Layout, requested: Sequence[int]) -> Layout:
    """Returns a reshape's layout in terms of the sizes that the program asked for.

    For a split of `n` into `n // 4` and 4, the fake kernel spells the 4 as `n // (n // 4)`.
    """
    shape = [own if n == -1 else n for own, n in zip(fake.shape, requested, strict=True)]
    stride = list(fake.stride)
    for dim in reversed(range(len(shape) - 1)):
        if fake.stride[dim] == fake.shape[dim + 1] * fake.stride[dim + 1]:
            stride[dim] = shape[dim + 1] * stride[dim + 1]
    return fake._replace(shape=tuple(shape), stride=tuple(stride))


def _sizes_in(op: Op) -> list[Size]:
    layouts = [view.layout[:2] for view in op.operands]
    return leaves((op.args, tuple(op.kwargs.values()), layouts), Size)
