"""Live calls: the user's Python runs on real tensors, and backward is eager's own graph.

A live call goes through the same stages as a trace, but while the program runs. `watcher.py` sees
each op, and `recorder.py` writes forward's ops down in the IR. Autograd gets a proxy in place of
each saved tensor. Before an op runs, `memory_manager.py` works out the room that it needs, and
`evictor.py` drops saved storages to make that room. `proxies.py` rebuilds them when backward
unpacks them. A storage that cannot be rebuilt safely is never dropped.

`records.py` plans a step for the later ones that repeat it. `parts.py` runs a traced module as one
op of the log, and `checkpoints.py` takes over the program's own checkpoints.
"""

# ruff: noqa: F401
from tracesplit.live.limits import LiveHistory
from tracesplit.live.module_paths import ModulePaths
from tracesplit.live.part_host import PartHost, allows_part, watcher_lifted
from tracesplit.live.part_plans import PartPlan, best_plan
from tracesplit.live.parts import PartRun
from tracesplit.live.patches import is_watched
from tracesplit.live.runner import Runner
from tracesplit.live.stepping import LiveStepping
from tracesplit.live.summary import Summary
