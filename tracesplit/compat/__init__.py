"""Every private torch API that tracesplit uses. A new torch should break only this folder.

Callers write `compat.name`. `binding.py` says what happens when torch lacks a symbol, and
`patch_table.py` lists everything that tracesplit patches.
"""

# ruff: noqa: F403
from tracesplit.compat.autograd_graph import *
from tracesplit.compat.backends import *
from tracesplit.compat.binding import *
from tracesplit.compat.compilers import *
from tracesplit.compat.modes import *
from tracesplit.compat.modules import *
from tracesplit.compat.operators import *
from tracesplit.compat.optimizers import *
from tracesplit.compat.patch_table import *
from tracesplit.compat.patching import *
from tracesplit.compat.tensors import *
from tracesplit.compat.thread_state import *
from tracesplit.compat.transforms import *
