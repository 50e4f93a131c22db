"""What a piece of code can reach, judged by the names in it. No bytecode is interpreted."""

import dis
import enum
import functools
import itertools
import os
import re
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from types import CodeType

import torch

_OWN = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep

_REFLECTION = frozenset(
    {"__dict__", "attrgetter", "methodcaller", "__reduce_ex__", "globals", "eval", "exec"}
    | {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
)
FORMAT_FIELD = re.compile(r"\.(\w+)(?=[^{}]*})")
"""An attribute in a format string."""
_COMPARISONS = frozenset({"IS_OP", "COMPARE_OP", "CONTAINS_OP"})
_STORES = tuple(f"{a}_{b}" for a in ("STORE", "DELETE") for b in ("ATTR", "GLOBAL", "DEREF"))
_NAME_OPS = frozenset({*dis.hasname, *dis.hasfree})


class Owner(enum.Enum):
    TRACESPLIT = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    USER = enum.auto()
    """Everyone else, libraries included."""


@functools.cache
def owner_of(filename: str) -> Owner:
    if filename.startswith((_OWN, "<tracesplit")):
        return Owner.TRACESPLIT
    if filename.startswith(_TORCH):
        return Owner.TORCH
    is_package = "site-packages" in filename or "dist-packages" in filename
    if filename.startswith("<frozen") or (filename.startswith(_STANDARD) and not is_package):
        return Owner.PYTHON
    return Owner.USER


def is_installed(module: object) -> bool:
    """Whether it is a library, and not the user's own script or package."""
    names = getattr(module, "__dict__", {})
    filename = names.get("__file__") or ("" if names.get("__spec__") is None else "<frozen")
    package = str(names.get("__name__")).rpartition(".")[0]
    if not filename and package in sys.modules:  # An extension's submodules have no file.
        return is_installed(sys.modules[package])
    return "-packages" in filename or owner_of(filename) is not Owner.USER


@dataclass(frozen=True)
class Reach:
    names: frozenset[str]
    """Attributes, globals and cells that it mentions, and strings that could name one."""
    globals: frozenset[str]
    stores: frozenset[str]
    """Those of its names that it may assign or delete."""
    imports: frozenset[str]
    """With a leading dot for each level of a relative import."""
    counted: frozenset[str]
    """Names that it mentions only as `name += constant`."""
    is_reflective: bool
    """It can read attributes by computed names, in a way that no spy sees."""
    tests_for_int: bool
    """As in `type(n) is int`, which is the one way to tell a symbol from a number."""


@functools.lru_cache(maxsize=8192)
def reach_of(code: CodeType) -> Reach:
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
    return Reach(
        names=frozenset({*mentions, *code.co_names, *code.co_freevars}),
        globals=frozenset(s.argval for s in steps if s.opname.endswith(("_GLOBAL", "_NAME"))),
        stores=frozenset(strings).union(s.argval for s in steps if s.opname.startswith(_STORES)),
        imports=frozenset(
            "." * level.argval + step.argval
            for level, step in zip(steps, steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
        ),
        counted=frozenset(name for name, n in increments.items() if mentions[name] == 2 * n),
        is_reflective=is_reflective,
        tests_for_int="type" in code.co_names and _compares_with_int(steps),
    )


def _compares_with_int(steps: list[dis.Instruction]) -> bool:
    uses = (s for s in steps if s.opname in _COMPARISONS or "CALL" in s.opname or s.argval == "int")
    pairs = itertools.pairwise(uses)
    return any(a.opname == "LOAD_GLOBAL" and b.opname in _COMPARISONS for a, b in pairs)


def _incremented(steps: list[dis.Instruction], at: int) -> str | None:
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
