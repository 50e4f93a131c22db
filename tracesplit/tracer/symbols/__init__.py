"""Tracing with symbols for the sizes, integers and floats that have changed between calls.

Torch and the user's Python compute with `SymInt`s and `SymFloat`s. Each question about one is
answered for the value that it has in this call, and the answer becomes a condition in the guard. So
every decision is the one that eager takes, at all values that the guard lets through. To pin a
symbol is to require its exact value.
"""
