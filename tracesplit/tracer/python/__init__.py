"""Finds the Python state that a call can reach, guards what it read, and replays what it changed.

A cached trace runs none of the user's Python. It may stand in for a call only if that call would
have read the same attributes, globals and containers, and it must then make the same changes to
them. This package works out both without interpreting bytecode, in four steps:

- Find. A `Snapshot` (snapshot.py, nodes.py) is the graph of the objects that the call can reach,
  with their contents before the call. It starts from the arguments and the function. Python's
  profile hook tells the `Observer` (observer.py) of each function that starts to run, and
  following.py adds the attributes and globals that this function names (name_usage.py). Names that
  are computed at run time, as in `getattr(self, name)`, are seen by shims (shims.py).
- Guard. guard_writer.py turns the snapshot into a Python function that walks the same paths in a
  later call and compares what it finds (guards.py). global_state.py covers torch's own state, and
  late_reads.py the state that a custom backward reads.
- Undo. After the call, effects.py compares the snapshot with the real objects. The differences are
  the call's effects. They are undone, so that tracing leaves the state as it found it.
- Replay. Each effect becomes a function that repeats it on the objects of a later call, which the
  guard hands over in a `Bound` (calls.py).

What cannot be followed is refused, and never taken for a constant. traceability.py and
c_functions.py refuse clocks, files, threads and objects written in C before the program touches
them, and hidden_changes.py refuses the changes that show only afterwards.

objects.py, references.py and writing.py read and write objects without running the user's methods.
Nothing in this package looks at a tensor's contents or records an op.
"""
