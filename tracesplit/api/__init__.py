"""What users call: `compile`, `train_step`, `split`, `last_split`, `verify` and the backend.

A callable and options go in, and a callable that behaves like it comes out. Every public name and
option, and every pickle of a compiled callable, keeps working in later releases.
"""
