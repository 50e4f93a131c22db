"""A call of a compiled callable -> what runs it: a cached trace, a new trace, or a live call.

`Dispatcher.call` is the loop. Each executor returns the call's result, or a `Miss` that says why it
could not run the call. A miss has changed nothing that the user can see.
"""

# ruff: noqa: F401
from tracesplit.dispatch.dispatcher import Dispatcher, is_plain_call, warn_of_idle_offload
from tracesplit.dispatch.fallback import kind_of
