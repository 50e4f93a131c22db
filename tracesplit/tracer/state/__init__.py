"""The Python state that a call can reach -> guards on what it read, and replays of what it changed.

Nothing here looks at a tensor's contents or records an op. Once a trace ends, the state is as the
call found it.
"""
