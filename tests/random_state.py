"""Programs over Python state: a value, a random path to it, and changes between calls.

`python -m tests.random_state 10000` checks that many. A path is a chain of links, each of which
holds the one before in some way. Any link can be the one that changes.
"""

import collections
import dataclasses
import enum
import functools
import operator
import random
import sys
import types
import warnings
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch

import tracesplit


class Link(NamedTuple):
    holder: Any
    source: str
    """An expression that gives the held thing, with `{}` for the holder."""
    put: Any
    """Replaces the held thing."""


def _attribute(holder, source="{}.field"):
    return lambda thing: _filled(
        holder(), source, lambda made, new: setattr(made, "field", new), thing
    )


def _item(holder, key, source=None):
    source = source or f"{{}}[{key!r}]"
    return lambda thing: _filled(
        holder(), source, lambda made, new: operator.setitem(made, key, new), thing
    )


def _filled(holder, source, put, thing):
    put(holder, thing)
    return Link(holder, source, functools.partial(put, holder))


class Plain:
    @property
    def through_property(self):
        return self.field

    def method(self):
        return self.field

    def __call__(self):
        return self.field

    def __getitem__(self, name):
        return getattr(self, name)


class Slotted:
    __slots__ = ("field",)


@dataclasses.dataclass
class Data:
    field: Any = None


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, "fi" + name)


class Keyed(dict):
    __getattr__ = dict.__getitem__


def closure(thing):
    def put(new):
        nonlocal thing
        thing = new

    return Link(lambda: thing, "{}()", put)


def default(thing):
    def read(given=thing):
        return given

    return Link(read, "{}()", lambda new: setattr(read, "__defaults__", (new,)))


def of_a_class(thing):
    base = type("Base", (), {"field": [thing]})
    return Link(
        type("Derived", (base,), {})(), "{}.field[0]", lambda new: setattr(base, "field", [new])
    )


def of_a_metaclass(thing):
    meta = type("Meta", (type,), {"field": [thing]})
    return Link(meta("Made", (), {}), "{}.field[0]", lambda new: setattr(meta, "field", [new]))


def imported(thing):
    module = types.ModuleType(name := f"random_state_{len(sys.modules)}")
    sys.modules[name], module.field, scope = module, thing, {}
    exec(f"def read():\n    from {name} import field\n    return field", scope)
    return Link(scope["read"], "{}()", functools.partial(setattr, module, "field"))


def of_globals(thing):
    scope = {"field": thing}
    return Link(
        eval("lambda: field", scope), "{}()", functools.partial(operator.setitem, scope, "field")
    )


def cached(thing):
    inner = _attribute(Plain)(thing)
    return inner._replace(holder=functools.cache(lambda: inner.holder), source="{}().field")


def behind(wrap, source):
    def link(thing):
        inner = _attribute(Plain)(thing)
        return Link(wrap(inner.holder), source, inner.put)

    return link


def absent_at_first(thing):
    holder = Plain()
    holder.first = thing
    source = "(lambda it: getattr(it, 'field', it.first))({})"
    return Link(holder, source, functools.partial(setattr, holder, "field"))


LINKS = {
    "attribute": _attribute(Plain),
    "namespace": _attribute(types.SimpleNamespace),
    "slot": _attribute(Slotted),
    "dataclass": _attribute(Data),
    "module": _attribute(lambda: types.ModuleType("made")),
    "function attribute": _attribute(lambda: lambda: None),
    "tensor attribute": _attribute(lambda: torch.ones(1)),
    "property": _attribute(Plain, "{}.through_property"),
    "method": _attribute(Plain, "{}.method()"),
    "call": _attribute(Plain, "{}()"),
    "getitem": _attribute(Plain, "{}['field']"),
    "vars": _attribute(Plain, "vars({})['fi' + 'ELD'.lower()]"),
    "computed name": _attribute(Plain, "getattr({}, 'FIELD'.lower())"),
    "key": _item(dict, "key"),
    "get": _item(dict, 3, "{}.get(3)"),
    "values": _item(collections.OrderedDict, "key", "next(iter({}.values()))"),
    "key as attribute": _item(Keyed, "key", "{}.key"),
    "chain map": _item(collections.ChainMap, "key"),
    "user dict": _item(collections.UserDict, "key"),
    "list": _item(lambda: [0, 0], -1),
    "deque": _item(lambda: collections.deque([0]), 0),
    "proxy": behind(weakref.proxy, "{}.field"),
    "weak reference": behind(weakref.ref, "{}().field"),
    "forwarding": behind(Forwarding, "{}.eld"),
    "bound method": behind(operator.attrgetter("method"), "{}()"),
    "partial": behind(lambda inner: functools.partial(getattr, inner, "field"), "{}()"),
    "object as key": behind(lambda inner: {inner: 0}, "next(iter({})).field"),
    "set": behind(lambda inner: {inner}, "next(iter({})).field"),
    "enum": behind(lambda inner: enum.Enum("Kind", {"ONE": [inner]}), "{}.ONE.value[0].field"),
    "named tuple": behind(collections.namedtuple("Pair", "left"), "{}.left.field"),
    "mapping proxy": behind(lambda inner: types.MappingProxyType(vars(inner)), "{}['field']"),
    **{each.__name__: each for each in (closure, default, of_a_class, of_a_metaclass, imported)},
    **{each.__name__: each for each in (of_globals, cached, absent_at_first)},
}
VALUES = (
    (float, "x * {}"),
    (int, "x + {}"),
    (str, "x * int({})"),
    (lambda n: torch.full((2,), float(n)), "x * {}"),
    (lambda n: bool(n % 2), "x.sin() if {} else x.cos()"),
    (lambda n: (torch.sin, torch.cos)[n % 2], "{}(x)"),
    (lambda n: [1.0] * n, "x * len({})"),
)


def chain(kinds, thing):
    """From the innermost link."""
    links = []
    for kind in kinds:
        links.append(LINKS[kind](links[-1].holder if links else thing))
    return links


def check(seed):
    """Gives the mode in which the program last ran."""
    rng, modules = random.Random(seed), set(sys.modules)
    kinds, (make, use) = rng.choices(list(LINKS), k=rng.randint(1, 4)), rng.choice(VALUES)
    links = chain(kinds, make(1))
    expression = functools.reduce(
        lambda inner, link: link.source.format(inner), links[::-1], "root"
    )
    is_argument, scope = rng.random() < 0.5, {"root": links[-1].holder}
    text = f"lambda x{', root' * is_argument}: {use.format(expression)}"
    function, given = eval(text, scope), [scope["root"]] * is_argument
    fast, x, kept = tracesplit.compile(function), torch.rand(2, requires_grad=True), list(links)
    for number in range(2, 5):
        actual, expected = fast(x, *given), function(x, *given)
        assert torch.equal(actual, expected), f"{text} through {kinds} is stale"
        depth = rng.randrange(len(links))
        links[:depth] = fresh = chain(kinds[:depth], make(number))
        links[depth].put(fresh[-1].holder if fresh else make(number))
        kept += fresh
    for name in set(sys.modules) - modules:
        if name.startswith("random_state_"):
            del sys.modules[name]
    return tracesplit.last_split(fast).mode


def main(count=1000, start=0):
    warnings.simplefilter("ignore")
    totals = Counter()
    for seed in range(int(start), int(start) + int(count)):
        try:
            totals[check(seed)] += 1
        except Exception as error:
            print(f"seed {seed}: {error!r:.250}", flush=True)
            totals["failed"] += 1
    print(dict(totals))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
