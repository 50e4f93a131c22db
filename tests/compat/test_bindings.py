"""Generated code calls torch's quick functions in place of some ATen overloads."""

import pytest
import torch

from tracesplit import compat

pytestmark = pytest.mark.only_on("cpu")


def arguments_of(name, overload):
    x, y = torch.rand(4, 4) + 1, torch.rand(4, 4) + 1
    special = {
        "addmm": (x, x, y),
        "bmm": (x[None], y[None]),
        "cat": ([x, y], -1),
        "mean": (x, [-1], True),
        "sum": (x, [], False),
        "where": (x > y, x, y),
    }
    if name in special:
        return special[name]
    if "Scalar" in overload:
        return x, 0.3
    return (x, y) if name in ("add", "sub", "mul", "div", "mm") else (x,)


@pytest.mark.parametrize("path", sorted(compat.SAME_AS_BINDING))
def test_a_quick_function_gives_the_bits_of_its_overload(path):
    name, overload = path.split(".")
    op, args = getattr(getattr(torch.ops.aten, name), overload), arguments_of(name, overload)
    outs = [{"out": torch.empty(4, 4)} if overload.endswith("out") else {} for _ in range(2)]
    assert compat.kernel(op) is getattr(torch, name)
    assert torch.equal(compat.kernel(op)(*args, **outs[0]), op(*args, **outs[1]))
