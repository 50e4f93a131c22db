"""Copies ops, traces and whatever holds them, with their symbolic sizes set to other values."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from tracesplit.ir.nodes import Op, Origin
from tracesplit.ir.scalars import Scalar, scalar
from tracesplit.ir.sizes import Size, evaluated, names_for, with_value

Thing = TypeVar("Thing")

_ATOMS = frozenset({int, float, bool, str, type(None), Origin})


class Resizer:
    """Copies objects for one set of values of the symbols.

    Each object is copied once, so copies refer to each other as their originals do. An object that
    holds no symbolic size is not copied. A `Scalar` changes only if `floats` are given.
    """

    def __init__(
        self, values: Sequence[int], keeps_formulas: bool = False, floats: Sequence[float] = ()
    ) -> None:
        self.values, self.keeps_formulas, self.floats = tuple(values), keeps_formulas, floats
        self.changes_anything = bool(self.values or floats)
        self._names = names_for(values)
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __call__(self, thing: Thing) -> Thing:
        if not self.changes_anything or type(thing) in _ATOMS:
            return thing
        if (known := self._copies.get(id(thing))) is None:
            known = self._copies[id(thing)] = thing, self._copy(thing)
        return known[1]

    def _copy(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Size:
            value = evaluated(thing, self._names)
            return with_value(thing, value) if self.keeps_formulas else value
        if kind is Scalar and self.floats:
            number = thing.at(self.floats)
            return scalar(number, thing.text, thing.sources) if self.keeps_formulas else number
        if isinstance(thing, tuple | list | frozenset):
            items = [self(item) for item in thing]
            if all(new is old for new, old in zip(items, thing, strict=True)):
                return thing
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if kind is dict:
            pairs = tuple(thing.items())
            return thing if (copied := self._copy(pairs)) is pairs else dict(copied)
        if kind is functools.partial:
            return functools.partial(thing.func, *self(thing.args), **thing.keywords)
        if not dataclasses.is_dataclass(kind) or not kind.__module__.startswith("tracesplit."):
            return thing
        pairs = tuple((name, getattr(thing, name)) for name in _field_names(kind))
        changes = {name: new for name, old in pairs if (new := self(old)) is not old}
        if kind is Op and changes:
            return thing.replace(**changes)
        return dataclasses.replace(thing, **changes) if changes else thing


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)
