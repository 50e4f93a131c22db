"""Schedule -> forward trace, saved pytree, backward trace and its environment."""

from tracesplit.reconstructor.lowering import Passes, reconstruct
from tracesplit.reconstructor.saved import Saved, environment, proxify, restored

__all__ = ["Passes", "Saved", "environment", "proxify", "reconstruct", "restored"]
