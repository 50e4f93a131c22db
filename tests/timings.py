"""Seeded op times, so that a test meets the same plans on every machine and in every run."""

import contextlib
import random
from unittest import mock

from tracesplit.kernels import devices, measuring
from tracesplit.kernels.estimates import estimate
from tracesplit.kernels.facts import FACTS, Cost

run_with_real_clock = measuring._run


@contextlib.contextmanager
def seeded_times(seed):
    """Ops still run, for their workspace and layouts. Their times are estimates, with noise."""

    def run(op, real):
        rng = random.Random(f"{seed} {op.name} {[view.layout for view in op.operands]}")
        time = estimate(op).time * rng.lognormvariate(0, 0.7)
        return run_with_real_clock(op, real)._replace(time=time)

    _forget_costs()
    try:
        with mock.patch.multiple(measuring, _run=run, _REPEAT_FOR=0):
            yield
    finally:
        _forget_costs()


@contextlib.contextmanager
def nothing_learnt():
    """As in a new process."""
    with (
        mock.patch.multiple(FACTS, recent={}, older={}),
        mock.patch.object(devices, "_warm", set()),
    ):
        yield


def _forget_costs():
    for generation in (FACTS.recent, FACTS.older):
        for key in [key for key, fact in generation.items() if isinstance(fact, Cost)]:
            del generation[key]
