"""Makes text from the user's program safe to use in generated code."""

import builtins
import functools
import keyword
import re

_RESERVED = frozenset(
    {*keyword.kwlist, *dir(builtins)}
    | {"aten", "torch", "ts", "ops", "const", "rng", "inputs", "saved", "cotangents", "grads"}
    | {"chunk", "sizes"}
)


class Names:
    """Hands out distinct Python identifiers."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = stem = _stem(hint)
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


@functools.lru_cache(maxsize=1024)
def _stem(hint: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
    is_formula = re.fullmatch("[fsn][0-9]+", stem)
    return stem if stem[:1].isalpha() and not is_formula else f"t{stem}"


def one_line(text: str) -> str:
    """Escapes line breaks and other unprintable characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@functools.lru_cache(maxsize=4096)
def short_source(source: str) -> str:
    """Returns a `file:line` without the file's folders."""
    return one_line(source.replace("\\", "/").rpartition("/")[2])
