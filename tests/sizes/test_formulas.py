"""Arithmetic on formulas agrees with Python's on the numbers that they stand for."""

import operator
import random

from tracesplit.ir.sizes import evaluated, largest, names_for, surely_at_most, symbol

OPERATIONS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


def expression(rng, depth):
    """A function of the symbols' values, or of the symbols."""
    if not depth:
        index, number = rng.randrange(4), rng.choice((-3, -1, 1, 2, 3, 4, 8))
        return lambda symbols: symbols[index] if index < 2 else number
    operation = rng.choice(OPERATIONS)
    left, right = (expression(rng, rng.randrange(depth)) for _ in range(2))
    return lambda symbols: operation(left(symbols), right(symbols))


def test_random_formulas_hold_at_other_sizes():
    rng, symbols, proofs = random.Random(0), (symbol(0, 7, 2), symbol(1, 12, 2)), 0
    for _ in range(1500):
        first, second = expression(rng, 4), expression(rng, 3)
        values = [rng.choice((2, 3, rng.randint(2, 99))) for _ in symbols]
        try:
            a, b, expected = first(symbols), second(symbols), (first(values), second(values))
        except ZeroDivisionError:
            continue
        names = names_for(values)
        assert (evaluated(a, names), evaluated(b, names)) == expected
        assert evaluated(largest(a, b), names) == max(expected)
        assert int(a) == first((7, 12))
        assert a != b or expected[0] == expected[1]
        if surely_at_most(a, b):
            proofs += 1
            assert expected[0] <= expected[1]
    assert proofs > 100


def test_exact_divisions_leave_a_polynomial():
    rows, length = symbol(0, 4, 2), symbol(1, 9, 2)
    assert rows * (length - 1) * 64 // (8 * (length - 1)) == 8 * rows
    assert (length - 1) // 2 + 1 == (length + 1) // 2
    assert 5 % (8 * length) == 5 and length != 9
