"""Compiles a guard's lines into a function, in which equal lines become one loop.

A model's layers give tens of thousands of lines that differ only in their variables and constants.
Those would take seconds to compile, and would run slowly. So the lines are sorted by depth: a line
comes one step after the deepest line whose variable it reads. Equal lines of one depth then become
a loop over a table, and their variables live in the list `n`.
"""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracesplit import compat

_NAME = re.compile(r"\b([nvcsf][0-9]+|count[0-9_]+|(?<=\[)[0-9]+(?=\]))\b")
"""A variable, a constant, a symbol, a counter or an index."""
_VARIABLE = re.compile(r"\b[nv][0-9]+\b")
_READ, _WRITTEN, _CONSTANT = "read", "written", "constant"
_FEWEST_IN_LOOP = 4
_HEADER = ["def check(n0):", " try:", "  with plainly():", "   n, number = [n0] * slots, 0"]
_FOOTER = [
    " except Exception as error:",
    "  return inline.get(error.__traceback__.tb_lineno, number)",
    " return bound",
]


class _Form(NamedTuple):
    """What equal lines have in common."""

    depth: int
    between: tuple[str, ...]
    """The text around the names."""
    order: tuple[int, ...]
    """The index of each name in the text among the line's distinct names."""
    roles: tuple[str, ...]
    """The role of each distinct name. A symbol or a counter stays as it is, and is its own role."""


_Rows = list[tuple[int, list[str]]]
"""The number and the distinct names of each line."""


def compiled(lines: Sequence[str], movable: int, constants: dict[str, Any]) -> Callable[..., Any]:
    """Returns a function that returns `bound`, or the number of a line that has raised.

    The lines take the call as `n0`. Those from number `movable` on run last, in their order.
    """
    forms = _by_form(lines[:movable])
    code = _Code(constants, [each for each in forms.items() if len(each[1]) >= _FEWEST_IN_LOOP])
    for form, rows in sorted(forms.items(), key=lambda each: each[0].depth):
        if len(rows) >= _FEWEST_IN_LOOP:
            code.add_loop(form, rows)
        else:
            for number, names in rows:
                code.add_line(number, lines[number], _with_role(_WRITTEN, form, names))
    for number in range(movable, len(lines)):
        code.add_line(number, lines[number], ())
    return code.function()


def _by_form(lines: Sequence[str]) -> dict[_Form, _Rows]:
    depths, forms = {"n0": 0}, dict[_Form, _Rows]()
    for number, line in enumerate(lines):
        pieces = _NAME.split(line)
        names = list(dict.fromkeys(pieces[1::2]))
        depth, roles = 1 + max([depths.get(name, 0) for name in names], default=0), []
        for name in names:
            if name.isdigit() or (name[0] == "c" and name[1] != "o"):
                roles.append(_CONSTANT)
                continue
            roles.append(name if name[0] not in "nv" else _READ if name in depths else _WRITTEN)
            depths.setdefault(name, depth)
        form = _Form(depth, tuple(pieces[::2]), (*map(names.index, pieces[1::2]),), tuple(roles))
        forms.setdefault(form, []).append((number, names))
    return forms


def _with_role(role: str, form: _Form, names: list[str]) -> list[str]:
    return [name for name, own in zip(names, form.roles, strict=True) if own == role]


class _Code:
    def __init__(self, constants: dict[str, Any], loops: list[tuple[_Form, _Rows]]) -> None:
        self.constants, self.text = constants, list(_HEADER)
        self.namespace = {name: each for name, each in constants.items() if not _NAME.match(name)}
        used = (name for _, rows in loops for _, names in rows for name in names if name[0] in "nv")
        self.slots = {name: slot for slot, name in enumerate(dict.fromkeys(used))}
        """The index in `n` of each variable that a loop reads or writes."""
        self.inline: dict[int, int] = {}
        """The number of each line that is in no loop, by its line in the generated code."""

    def add_line(self, number: int, line: str, written: Sequence[str]) -> None:
        def spelled(match: re.Match[str]) -> str:
            is_in_list = match[0] in self.slots and match[0] not in written
            return f"n[{self.slots[match[0]]}]" if is_in_list else match[0]

        self.namespace |= {c: self.constants[c] for c in _NAME.findall(line) if c in self.constants}
        self.text.append(f"   {_VARIABLE.sub(spelled, line)}")
        self.inline[len(self.text)] = number
        self.text += [
            f"   n[{self.slots[name]}] = {name}" for name in written if name in self.slots
        ]

    def add_loop(self, form: _Form, rows: _Rows) -> None:
        table, columns = f"columns{len(self.text)}", zip(*(names for _, names in rows), strict=True)
        numbers = array("I", [number for number, _ in rows])
        self.namespace[table] = [numbers, *map(self.column, form.roles, columns)]
        spellings = {_READ: "r", _WRITTEN: "w", _CONSTANT: "a"}
        names = [f"{spellings[r]}{i}" if r in spellings else r for i, r in enumerate(form.roles)]
        texts = (*map(names.__getitem__, form.order), "")
        targets = "".join(f", a{index}" for index in range(len(names)))
        self.text += [
            f"   for number{targets} in zip(*{table}):",
            *(f"    r{i} = n[a{i}]" for i, role in enumerate(form.roles) if role == _READ),
            "    " + "".join(map(str.__add__, form.between, texts)),
            *(f"    n[a{i}] = w{i}" for i, role in enumerate(form.roles) if role == _WRITTEN),
        ]

    def column(self, role: str, names: Sequence[str]) -> Sequence[Any]:
        """An array is quicker to read than a list, whose integers are scattered over memory."""
        if role in (_READ, _WRITTEN):
            return array("I", map(self.slots.__getitem__, names))
        return [int(name) if name.isdigit() else self.constants.get(name) for name in names]

    def function(self) -> Callable[..., Any]:
        names: dict[str, Any] = self.namespace | {"inline": self.inline, "slots": len(self.slots)}
        names["plainly"] = compat.no_subclass_functions
        exec(compile("\n".join(self.text + _FOOTER), "<tracesplit guard>", "exec"), names)
        return names.pop("check")
