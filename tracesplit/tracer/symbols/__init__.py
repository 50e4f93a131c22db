"""Tracing with symbols for the sizes and integers that have changed between calls.

Torch and the user's Python compute with `SymInt`s. Each question about one is answered for the
value that it has in this call, and the answer becomes a condition in the guard. So every decision
is the one that eager takes, at all sizes that the guard lets through. To pin a size is to require
its exact value.
"""
