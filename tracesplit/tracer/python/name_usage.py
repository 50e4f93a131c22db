"""Reads from a function's bytecode which names it uses, and how. The code is not interpreted.

The result errs on the side of too many names: code that mentions `scale` is taken to read the
attribute `scale` of every object in the snapshot.
"""

import dis
import functools
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from types import CodeType

_REFLECTION = frozenset(
    {"__dict__", "attrgetter", "methodcaller", "__reduce_ex__", "globals", "eval", "exec"}
    | {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
)
FORMAT_FIELD = re.compile(r"\.(\w+)(?=[^{}]*})")
"""Matches an attribute in a format string, such as `scale` in "{0.scale}"."""
_STORES = tuple(f"{a}_{b}" for a in ("STORE", "DELETE") for b in ("ATTR", "GLOBAL", "DEREF"))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR")
_ATTRIBUTE_OPS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"})
_COMPARING_FUNCTIONS = frozenset({"str", "repr", "format", "index", "count", "remove", "eq", "ne"})
_ITEM_WRITERS = frozenset(
    {"heappush", "heappop", "heappushpop", "heapreplace", "heapify", "insort", "insort_left"}
    | {"setitem", "delitem", "__setitem__", "__delitem__", "iadd", "map", "partial"}
)
_NAME_OPS = frozenset({*dis.hasname, *dis.hasfree})


@dataclass(frozen=True)
class NameUsage:
    names: frozenset[str]
    """The attributes, globals and cells that the code mentions, and strings that could name one."""
    globals: frozenset[str]
    passed_on: frozenset[str]
    """The globals that the code does not just call, as `len` in `key=len`."""
    stores: frozenset[str]
    """The names that the code may assign or delete."""
    imports: frozenset[str]
    """The modules that the code imports, with a leading dot for each level of a relative import."""
    counted: frozenset[str]
    """The names that the code mentions only as `name += constant` or `name -= constant`."""
    used_as_values: frozenset[str]
    """The variables and attributes whose values are used, as in `f(x)` and unlike `x.y`."""
    compared: frozenset[str]
    """The names in `used_as_values` that stand on a line which compares or formats something."""
    changes_items: bool
    """Whether the code assigns or deletes an item, or has an operator such as `+=`."""
    is_reflective: bool
    """Whether the code can read attributes by computed names, in a way that no shim sees."""


@functools.lru_cache(maxsize=8192)
def usage_of(code: CodeType) -> NameUsage:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    mentions = Counter(step.argval for step in steps if step.opcode in _NAME_OPS)
    constants = [c for item in code.co_consts for c in (item if type(item) is tuple else (item,))]
    texts = [c for c in constants if isinstance(c, str)]
    strings = [*filter(str.isidentifier, texts), *FORMAT_FIELD.findall(" ".join(texts))]
    strings += [text for text in texts if "modules" in code.co_names and " " not in text]
    mentions.update(strings)
    increments = Counter(filter(None, (_incremented(steps, i) for i in range(len(steps) - 3))))
    is_reflective = not _REFLECTION.isdisjoint(code.co_names) or any(
        step.opname == "MATCH_CLASS" for step in steps
    )
    used_as_values = [
        (name, step.positions and step.positions.lineno)
        for step, after in itertools.pairwise(steps)
        if step.opname.startswith(_LOADS) and after.opname not in _ATTRIBUTE_OPS
        for name in (step.argval if type(step.argval) is tuple else [step.argval])
    ]
    lines = {
        step.positions and step.positions.lineno for step in steps if _compares_or_formats(step)
    }
    return NameUsage(
        names=frozenset({*mentions, *code.co_names, *code.co_freevars}),
        globals=frozenset(s.argval for s in steps if s.opname.endswith(("_GLOBAL", "_NAME"))),
        passed_on=frozenset(filter(None, map(_passed_on, steps))),
        stores=frozenset(strings).union(s.argval for s in steps if s.opname.startswith(_STORES)),
        imports=frozenset(
            "." * level.argval + step.argval
            for level, step in zip(steps, steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
        ),
        counted=frozenset(name for name, n in increments.items() if mentions[name] == 2 * n),
        used_as_values=frozenset(name for name, _ in used_as_values),
        compared=frozenset(name for name, line in used_as_values if line in lines),
        changes_items=any(map(_changes_item, steps)),
        is_reflective=is_reflective,
    )


def _passed_on(step: dis.Instruction) -> str | None:
    """Returns the global that the step loads, unless the argument's lowest bit marks a call."""
    is_value = step.opname == "LOAD_GLOBAL" and not (step.arg or 0) & 1
    return step.argval if is_value or step.opname == "LOAD_NAME" else None


def _compares_or_formats(step: dis.Instruction) -> bool:
    is_named = step.opcode in _NAME_OPS and step.argval in _COMPARING_FUNCTIONS
    return is_named or step.opname.startswith(("COMPARE_OP", "CONTAINS_OP", "FORMAT_"))


def _changes_item(step: dis.Instruction) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")
    is_named = step.opcode in _NAME_OPS and step.argval in _ITEM_WRITERS
    return is_named or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


def _incremented(steps: list[dis.Instruction], at: int) -> str | None:
    """Returns `name` if the instructions from `at` on add an integer constant to `name`."""
    load, constant, add, *rest = steps[at : at + 5]
    if add.opname != "BINARY_OP" or add.argrepr not in ("+=", "-="):
        return None
    store = rest[-1] if rest[0].opname == "SWAP" else rest[0]
    is_counter = (
        load.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
        and constant.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and type(constant.argval) is int
        and store.opname == load.opname.replace("LOAD", "STORE")
        and store.argval == load.argval
    )
    return load.argval if is_counter else None
