"""Seeded random programs against eager. `python -m tests.random_programs 10000` runs many."""

import ctypes
import random
import sys
import warnings

import numpy
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import (
    assert_identical,
    backward,
    brief_search,
    distance,
    forced_chunking,
    rng_states,
    tensors,
)

SIDE = 24

STEPS = (
    # Views
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(SIDE, SIDE),
    lambda a, b: a.reshape(2, -1).view(SIDE, SIDE) if a.is_contiguous() else a.t(),
    lambda a, b: torch.cat([a, b], 1)[:, ::2],
    lambda a, b: a.detach(),
    # In place
    lambda a, b: (a + 1).mul_(b),
    lambda a, b: a.relu_(),
    lambda a, b: (a[2:5].add_(b[:3].sin()), a)[1],
    lambda a, b: (a.t()[1].zero_(), a)[1],
    # Random
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: a + torch.randn_like(b),
    lambda a, b: a * (torch.rand(SIDE) < 0.5),
    # The rest
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a @ b / SIDE,
    lambda a, b: a.sin(),
    lambda a, b: a.tanh(),
    lambda a, b: a.relu(),
    lambda a, b: F.silu(a),
    lambda a, b: a.softmax(-1),
    lambda a, b: a.log_softmax(1),
    lambda a, b: F.layer_norm(a, (SIDE,)),
    lambda a, b: a - b.mean(0),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a.bfloat16().to(a.dtype),
    lambda a, b: F.max_pool2d(a[None], 3, 1, 1)[0],
    lambda a, b: F.pad(a[1:], (0, 0, 0, 1)) + torch.cat([b[:, 3:], b[:, :3]], 1),
    lambda a, b: (a.reshape(4, 6, SIDE)[:, 1:].exp().sum(1, True) * b.reshape(4, 6, SIDE)).flatten(
        0, 1
    ),
    lambda a, b: b * F.cross_entropy(a, torch.arange(SIDE) % 5, ignore_index=1),
    lambda a, b: torch.stack([a[0] * row for row in b[:3]], 1).sum(1) * a,
    lambda a, b: b * a[torch.arange(SIDE), torch.arange(SIDE) % 7 - 3] + F.mse_loss(a, b),
    lambda a, b: a - a.logsumexp(1, True) + b.amax(0),
)


class RawScale(torch.autograd.Function):
    """Writes its result through a pointer, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, is_in_place):
        result = x if is_in_place else torch.empty_like(x).copy_(x)
        _double(result)
        ctx.mark_dirty(*[x] * is_in_place)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def _double(tensor):
    """The stand-in device's memory is the host's too."""
    address = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    array = numpy.ctypeslib.as_array(address, (tensor.numel(),))
    array *= 2
    return tensor


def _hooked(a):
    if a.requires_grad:
        a.register_hook(lambda grad: None if grad is None else grad.clamp(-1, 1))
    return a


def _read_then_changed_raw(a, b):
    mask = (b.detach() > 0).float().contiguous()
    before = (a + mask).sin()
    return before + (a + _double(mask)).cos()


def _inner_gradient(a, b):
    """On a device's own thread, eager's order of sums would depend on what that ran before."""
    x = a if a.requires_grad else a.clone().requires_grad_()
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad((x.tanh() * b).sum(), x, create_graph=True)[0]


def _routed(a, b):
    rows = (a[:, 0] > b[:, 0]).nonzero()[:, 0]
    return torch.zeros_like(a).index_add_(0, rows, (a[rows] @ b).tanh())


LIVE_STEPS = (
    # Shapes and branches that depend on the data
    lambda a, b: b * a[a > 0].tanh().sum() / SIDE,
    lambda a, b: a * (b > 0).sum(1).unique().numel(),
    lambda a, b: a.sin() if b.sum().item() > 0 else a.cos(),
    lambda a, b: a.masked_scatter(b > 0, b.masked_select(b > 0).sqrt()),
    _routed,
    # Autograd
    lambda a, b: _hooked(a * b),
    _inner_gradient,
    lambda a, b: checkpoint(lambda x, y: (x.sin() * y).tanh(), a * 1, b * 1, use_reentrant=False),
    # Raw writes
    lambda a, b: RawScale.apply(a.contiguous(), False),
    lambda a, b: RawScale.apply((a * b).contiguous(), True),
    lambda a, b: a * _double(torch.ones(SIDE)),
    _read_then_changed_raw,
)


def program(seed, dtype=torch.float32, kinds_of_step=STEPS, most_steps=24):
    """A function of three tensors, and a maker of its inputs."""
    rng = random.Random(seed)
    count = rng.randint(3, most_steps)
    steps = [
        (rng.choice(kinds_of_step), -rng.randint(1, 3), rng.randrange(i + 3)) for i in range(count)
    ]
    returned = [-1, *(rng.randrange(count + 3) for _ in range(rng.randint(0, 2)))]
    reduced = [rng.random() < 0.4 for _ in returned]
    kinds = [rng.choice(("leaf", "leaf", "history", "constant", "transposed")) for _ in range(3)]
    is_shared = rng.random() < 0.2

    def function(*inputs):
        values = list(inputs)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        outputs = zip(returned, reduced, strict=True)
        return [values[i].square().sum() if reduce else values[i] for i, reduce in outputs]

    def inputs(shape=(SIDE, SIDE)):
        torch.manual_seed(seed)
        leaves = [
            torch.randn(shape[:: -1 if kind == "transposed" else 1], dtype=dtype).requires_grad_(
                kind != "constant"
            )
            for kind in kinds
        ]
        forms = {"history": lambda x: x * 2, "transposed": lambda x: x.t()}
        args = [forms.get(kind, lambda x: x)(x) for kind, x in zip(kinds, leaves, strict=True)]
        return leaves, [args[0], args[0] if is_shared else args[1], args[2]]

    return function, inputs, rng


def _step(function, inputs):
    """The gradients are taken at the arguments, so that the peak is the call's alone."""
    _, args = inputs()
    edges = [torch.autograd.graph.get_gradient_edge(x) for x in args if x.requires_grad]
    seen = []

    def run():
        outputs = function(*args)
        seen.extend([outputs, backward(outputs, edges)])

    peak = peak_of(run)
    return (*seen, args, rng_states()), peak


@brief_search()
def check(seed):
    """Returns False if eager itself rejects the program."""
    function, inputs, rng = program(seed)
    try:
        expected, _ = _step(function, inputs)
    except RuntimeError:
        return False
    args = inputs()[1]
    split = tracesplit.split(function, args)
    between = rng.randint(split.min_peak_bytes, max(split.eager_peak_bytes, split.min_peak_bytes))
    budget = rng.choice((None, "min", max(between, 1)))
    fast = tracesplit.compile(function, budget=budget, mode="traced")
    actual, peak = _step(fast, inputs)
    if _has_outside_sums(expected):
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-3, atol=1e-3)
        assert_identical(actual[0], expected[0])
    else:
        assert_identical(actual, expected)
        predicted = tracesplit.last_split(fast).peak_bytes
        assert peak <= predicted <= (budget if isinstance(budget, int) else predicted)
    return True


@brief_search()
def check_live(seed):
    """A first step at "min" shows a budget that can be met. Returns False as `check` does."""
    has_host_memory = torch.get_default_device().type != "cuda"
    function, inputs, rng = program(
        seed, kinds_of_step=STEPS + LIVE_STEPS[: 8 + 4 * has_host_memory]
    )
    try:
        expected, eager_peak = _step(function, inputs)
    except RuntimeError:
        return False

    def peak_with(fast):
        actual, peak = _step(fast, inputs)
        assert_identical(actual, expected)
        return peak

    least = tracesplit.compile(function, budget="min", mode="live")
    for _ in range(3):
        assert peak_with(least) <= tracesplit.last_split(least).peak_bytes
    low = int(tracesplit.last_split(least).peak_bytes * 1.06)  # The margin that the manual gives.
    budget = rng.choice((low, rng.randint(low, max(eager_peak, low))))
    fast = tracesplit.compile(function, budget=budget, mode="live")
    assert max(peak_with(fast) for _ in range(3)) <= budget
    return True


def check_chunked(seed):
    """Returns whether a loop ran."""
    with forced_chunking(seed):
        return "for chunk" in check_inexact(seed)


@brief_search()
def check_inexact(seed, **options):
    """In float64, where rounding is far smaller than any fault. Returns the code that ran."""
    function, inputs, rng = program(seed, torch.float64)
    try:
        expected, _ = _step(function, inputs)
    except RuntimeError:
        return ""
    if _amplifies_rounding(function, inputs, expected):
        return ""
    options |= {"budget": rng.choice(("min", "1GiB")), "exact": False, "mode": "traced"}
    tracesplit.split(function, inputs()[1], **options)
    fast = tracesplit.compile(function, **options)
    actual, peak = _step(fast, inputs)
    scale = max(float(t.detach().nan_to_num(0, 0, 0).abs().max()) for t in tensors(expected[:2]))
    split = tracesplit.last_split(fast)
    # A gradient that is scaled after a cast to bfloat16, and not before, rounds differently.
    error = (
        2e-2 if "__unscaled" in (code := str(split.forward_trace)) and "bfloat16" in code else 1e-9
    )
    tolerance = {"equal_nan": True, "rtol": error, "atol": error * scale}
    try:
        torch.testing.assert_close(actual, expected, **tolerance)
    except AssertionError:
        if not _depends_on_the_order_of_sums(function, inputs, expected, tolerance):
            raise
    assert peak <= split.peak_bytes or _has_outside_sums(expected)
    return f"{split.forward_trace}{split.backward_trace}"


def _amplifies_rounding(function, inputs, expected):
    """Whether eager's own results move far when the last bits of its inputs change."""

    def nudged():
        leaves, args = inputs()
        for x in dict.fromkeys(args):
            x.data.mul_(1 + 2**-51)
        return leaves, args

    pairs = zip(tensors(_step(function, nudged)[0][:2]), tensors(expected[:2]), strict=True)
    return not all(distance(*pair) < 1e-11 for pair in pairs)


class _ReversedSums(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args = [args[0].flatten().flip(0)] if op is torch.ops.aten.sum.default else args
        return op(*args, **(kwargs or {}))


def _depends_on_the_order_of_sums(function, inputs, expected, tolerance):
    """Whether eager misses the tolerance too, if it adds up the same terms from the other end.

    That happens where large terms cancel. A cast to bfloat16 hides it from `_amplifies_rounding`.
    """
    with _ReversedSums():
        reordered, _ = _step(function, inputs)
    pairs = zip(tensors(reordered[:2]), tensors(expected[:2]), strict=True)
    return not all(torch.allclose(*pair, **tolerance) for pair in pairs)


def _has_outside_sums(step):
    """Whether the caller's autograd also adds to a tensor's gradient, in an order of its own."""
    outputs, _, args, _ = step
    changes_history = any(a.grad_fn is not None and a._version for a in args)
    return changes_history or any(y is x for y in outputs for x in args)


def main(count=300, start=0, mode="traced"):
    """Checks the first `count` programs, from seed `start`, that eager accepts."""
    warnings.simplefilter("ignore")
    seed, done, failed = int(start), 0, 0
    while done < int(count):
        try:
            if mode == "traced":
                check_chunked(seed)
            done += check(seed) if mode == "traced" else check_live(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r:.200}", flush=True)
            done, failed = done + 1, failed + 1
        seed += 1
    print(f"{done - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
