"""Seeded op times, so that a test meets the same plans on every machine and in every run."""

import contextlib
import random
from unittest import mock

from tracesplit.kernels import measuring
from tracesplit.kernels.estimates import estimate
from tracesplit.kernels.facts import FACTS, Outcome

run_with_real_clock = measuring._run


@contextlib.contextmanager
def seeded_times(seed):
    """Ops still run, for their workspace and layouts. Their times are estimates, with noise."""

    def run(op, inputs, device, integer):
        rng = random.Random(f"{seed} {op.name} {[view.layout for view in op.operands]}")
        time = estimate(op, device).time * rng.lognormvariate(0, 0.7)
        return run_with_real_clock(op, inputs, device, integer)._replace(time=time)

    _forget_costs()
    try:
        with mock.patch.multiple(measuring, _run=run, _REPEAT_FOR=0):
            yield
    finally:
        _forget_costs()


def _forget_costs():
    for basis, table in FACTS.tables.items():
        FACTS.tables[basis] = {k: fact for k, fact in table.items() if isinstance(fact, Outcome)}
