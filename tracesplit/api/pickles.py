"""Keeps the module paths that are named in users' pickles importable after their modules move."""

import sys

from tracesplit.api import backend, callables, results, verification

_MOVED = {
    "tracesplit.backend": backend,
    "tracesplit.results": results,
    "tracesplit.runtime.callables": callables,
    "tracesplit.verification": verification,
}


def keep_old_paths() -> None:
    """Importing such a path imports the package first, and then finds the module in place."""
    for path, module in _MOVED.items():
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module
        setattr(sys.modules[parent], name, module)
