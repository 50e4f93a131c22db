"""Benchmarks against eager, checkpointing and torch.compile. Run `python -m benchmarks --help`."""
