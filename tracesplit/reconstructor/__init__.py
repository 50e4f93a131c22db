"""Priced trace and schedule -> a forward trace, the saved pytree, and a backward trace.

The backward is written against proxies of the saved pytree, so it can read nothing but that tree
and its cotangents. Both traces are checked before anything runs.
"""

from tracesplit.reconstructor.lowering import Passes, reconstruct, written
from tracesplit.reconstructor.saved import Saved, environment, proxify, restored

__all__ = ["Passes", "Saved", "environment", "proxify", "reconstruct", "restored", "written"]
