"""The nested lists and tuples in which ops take their arguments and give their results."""

from collections.abc import Callable, Mapping
from typing import Any

SEQUENCES = (list, tuple)


def leaves(tree: Any, kind: type) -> list[Any]:
    """Returns the instances of `kind` in nested lists and tuples."""
    if isinstance(tree, kind):
        return [tree]
    instances = []
    for item in tree if type(tree) in SEQUENCES else ():
        if isinstance(item, kind):
            instances.append(item)
        elif type(item) in SEQUENCES:
            instances += leaves(item, kind)
    return instances


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in SEQUENCES:
        return type(tree)([map_leaves(function, item, kind) for item in tree])
    return tree


def map_arguments(
    function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], kind: type
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    mapped = [function(a) if isinstance(a, kind) else map_leaves(function, a, kind) for a in args]
    if not kwargs:
        return tuple(mapped), {}
    return tuple(mapped), {key: map_leaves(function, item, kind) for key, item in kwargs.items()}
