"""Live calls: the user's Python runs on real tensors, and backward is eager's own graph.

The same three stages as for a trace, while the program runs. `watcher.py` sees each op, and
`recorder.py` writes forward's down in the IR. Autograd gets a proxy in place of each saved tensor.
Before an op runs, `room.py` drops as many saved storages as the budget asks, and `proxies.py`
rebuilds them when backward unpacks them. What cannot safely be rerun is never dropped.
"""

from tracesplit.live.blind_spots import is_watched
from tracesplit.live.runner import Runner
from tracesplit.live.summary import Summary

__all__ = ["Runner", "Summary", "is_watched"]
