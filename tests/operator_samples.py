"""PyTorch's own operator samples through compile. `python -m tests.operator_samples` runs all."""

import collections
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tracesplit
from tests.oracles import backward, brief_search, tensors

OPERATORS = {
    op.full_name: op
    for op in op_db
    if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
}
OUTCOMES = ("identical", "rounding", "refused", "wrong", "crashed")
_DROPPING = {"min": {"budget": "min", "saved_budget": "min"}, None: {"saved_budget": "min"}}
"""A live call on one small op drops nothing for `budget` alone."""


def _copy(tensor):
    if tensor.layout != torch.strided:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copy = tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.requires_grad_(tensor.requires_grad)


def _step(function, sample):
    call = (sample.input, *sample.args), sample.kwargs
    args, kwargs = pytree.tree_map_only(torch.Tensor, _copy, call)
    torch.manual_seed(0)
    outputs = function(*args, **kwargs)
    backward([t if t.layout == torch.strided else t.to_dense() for t in tensors(outputs)])
    inputs = tensors((args, kwargs))
    return tensors(outputs), inputs, [t.grad for t in inputs], torch.get_rng_state()


def _close(actual, expected, **tolerance):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    except (AssertionError, TypeError):
        return False
    return True


def _without_seeding(op):
    """The samples seed random ops by saving and setting generator state. `_step` seeds instead."""

    def call(*args, **kwargs):
        return op.op(*args, **kwargs)

    names = getattr(getattr(op.op, "__code__", None), "co_names", ())
    if "wrapper_set_seed" not in names:
        return call
    space = op.op.__globals__ | {"wrapper_set_seed": lambda f, *a, **k: f(*a, **k)}
    return type(call)(op.op.__code__, space, None, op.op.__defaults__, op.op.__closure__)


@brief_search()
def outcome_of(name, most_samples=None, mode="traced"):
    """The worst outcome over the operator's samples, with its cause."""
    op, worst = OPERATORS[name], ("identical", "")
    function = _without_seeding(op)
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    stride = -(-len(samples) // most_samples) if most_samples and samples else 1
    for sample, budget in zip(samples[::stride], itertools.cycle(("min", None))):
        try:
            expected = _step(function, sample)
        except Exception:  # Eager cannot differentiate this sample.
            continue
        try:
            limits = {"budget": budget} if mode == "traced" else _DROPPING[budget]
            actual = _step(fast := tracesplit.compile(function, mode=mode, **limits), sample)
            assert tracesplit.last_split(fast) is not None
        except tracesplit.TraceError as error:
            found = "refused", str(error)
        except Exception as error:
            found = "crashed", repr(error)
        else:
            is_close = _close(actual, expected, rtol=1e-4, atol=1e-5)
            is_same = _close(actual, expected, rtol=0, atol=0)
            found = "identical" if is_same else "rounding" if is_close else "wrong", ""
        worst = max(worst, found, key=lambda each: OUTCOMES.index(each[0]))
    return worst


def main(mode="traced", most_samples=None, *names):
    warnings.simplefilter("ignore")
    found = collections.defaultdict(list)
    for name in names or OPERATORS:
        outcome, cause = outcome_of(name, int(most_samples or 0), mode)
        found[outcome].append(name)
        if outcome != "identical":
            print(f"{name}: {outcome} {cause[:150]}", flush=True)
    print({outcome: len(found[outcome]) for outcome in OUTCOMES})
    return bool(found["wrong"] or found["crashed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
