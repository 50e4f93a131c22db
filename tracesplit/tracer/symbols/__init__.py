"""Tracing with symbols for the sizes and integers that have changed between calls.

Torch and the user's Python compute with `SymInt`s. Whatever they ask of one is answered as for the
value that it has in this call, and the answer becomes a condition in the guard. So every decision
is the one that eager takes, at all sizes that the guard lets through.
"""
