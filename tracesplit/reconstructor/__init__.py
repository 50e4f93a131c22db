"""Writes a schedule out as a forward trace, a pytree of saved values, and a backward trace.

The backward is written against proxies of the saved pytree, so it can read nothing but that tree
and its cotangents. Both traces are checked before anything runs.
"""

# ruff: noqa: F401
from tracesplit.reconstructor.lowering import Passes, reconstruct, written
from tracesplit.reconstructor.saved import Saved, environment, restored
