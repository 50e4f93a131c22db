"""Keeps users' pickles loadable when the package's modules move."""

import sys
from typing import Any

from tracesplit.api import backend, callables, results, verification

_MOVED = {
    "tracesplit.backend": backend,
    "tracesplit.results": results,
    "tracesplit.runtime.callables": callables,
    "tracesplit.verification": verification,
}
"""The modules that pickles of released versions name, and that have moved since."""


def use_package_name(*things: Any) -> None:
    """Makes new pickles name these classes and functions as attributes of `tracesplit` itself."""
    for thing in things:
        thing.__module__ = "tracesplit"


def keep_old_paths() -> None:
    """Importing such a path imports the package first, and then finds the module in place."""
    for path, module in _MOVED.items():
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module
        setattr(sys.modules[parent], name, module)
