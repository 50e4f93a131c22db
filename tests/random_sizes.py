"""Seeded random programs, each at ten sizes. `python -m tests.random_sizes 2000` runs many."""

import contextlib
import sys
import warnings
from collections import Counter

import torch
from torch.nn import functional as F

import tracesplit
from tests.oracles import assert_identical, brief_search, forced_chunking, tensors
from tests.random_programs import _amplifies_rounding, _has_outside_sums, _step, program

HIDDEN, WINDOW = 12, 16


def _through_hidden(a, b):
    weight = torch.arange(HIDDEN, dtype=a.dtype).cos()
    return F.gelu(a[..., None] * weight + b[..., None]).sum(-1)


def _windowed(a, b):
    rows = torch.arange(a.shape[0])
    scores = a @ b.t() / 8
    if a.shape[0] > WINDOW:
        scores = scores.masked_fill((rows[:, None] - rows).abs() > WINDOW, -9.0)
    return scores.softmax(-1) @ b


def _labels(a):
    return torch.arange(a.shape[0]) % a.shape[1]


STEPS = (
    # Views
    lambda a, b: a.t().contiguous().t(),
    lambda a, b: a[:1].expand(a.shape),
    lambda a, b: a.reshape(-1).view(a.shape),
    lambda a, b: torch.cat([a, b], 1)[:, ::2],
    lambda a, b: torch.cat([a[1:], b[-1:]]),
    lambda a, b: torch.cat([a[:, :WINDOW].sin(), b[:, WINDOW:]], 1),
    lambda a, b: torch.cat(a.chunk(2)[::-1]),
    lambda a, b: a.detach(),
    # In place
    lambda a, b: (a + 1).mul_(b),
    lambda a, b: (a[2:5].add_(b[2:5].sin()), a)[1],
    lambda a, b: (a * 1).unsqueeze_(0).transpose_(0, 1).sum(1),
    # Random
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: a + torch.randn(b.shape, dtype=b.dtype),
    # Python on sizes
    lambda a, b: a / (a.shape[0] + 1) + b.numel() // 3 % 4,
    lambda a, b: a.sin() if a.shape[0] % 2 else a.cos(),
    lambda a, b: a * 2 if a.shape[0] == a.shape[1] else a,
    lambda a, b: a * 2 if isinstance(a.shape[1], int) and a.shape[1] > WINDOW else a,
    lambda a, b: a + min(a.shape[0], HIDDEN),
    lambda a, b: sum(a * n for n in range(1 + (a.shape[1] > 9) + (a.shape[1] > 29))) + b,
    _windowed,
    # The rest
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a.tanh(),
    lambda a, b: a.relu(),
    lambda a, b: a.log_softmax(1),
    lambda a, b: F.layer_norm(a, a.shape[1:]),
    lambda a, b: a - b.mean(0),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: F.max_pool2d(a[None], 3, 1, 1)[0],
    lambda a, b: F.conv1d(a[:, None], torch.ones(1, 1, 3, dtype=a.dtype), padding=1)[:, 0],
    lambda a, b: F.pad(a[1:], (0, 0, 0, 1)) + b.cumsum(0),
    lambda a, b: b * F.cross_entropy(a, _labels(a)),
    lambda a, b: b * a[torch.arange(a.shape[0]), _labels(a)][:, None] + F.mse_loss(a, b),
    lambda a, b: a - a.logsumexp(1, True) + b.amax(0),
    _through_hidden,
)
PINNING = (lambda a, b: torch.stack([row.sin() for row in a]) if len(a) else a,)


def _shapes(rng):
    def size():
        return rng.choice((0, 1, 2, HIDDEN, WINDOW)) if rng.random() < 0.2 else rng.randint(2, 40)

    pairs = ((size(), size()) for _ in range(10))
    return [(rows, rows if rng.random() < 0.1 else columns) for rows, columns in pairs]


@brief_search()
def check(seed, is_chunked=False, **options):
    """Gives the code of each call. Sizes that eager rejects are left out.

    `options` are for an inexact run.
    """
    is_exact = not is_chunked and not options
    dtype, steps = torch.float32 if is_exact else torch.float64, STEPS + PINNING * (seed % 8 == 0)
    function, inputs, rng = program(seed, dtype, steps, most_steps=12)
    calls = []
    for shape in _shapes(rng):

        def own(shape=shape):
            return inputs(shape)

        with contextlib.suppress(RuntimeError, IndexError):
            expected, peak = _step(function, own)
            if is_exact or not _amplifies_rounding(function, own, expected):
                calls.append((own, expected, peak))
    most = max((peak for *_, peak in calls), default=0) + 4096
    budget = rng.choice((None, "min", most, most * 4 // 5)) if not is_chunked else "min"
    fast = tracesplit.compile(function, budget=budget, mode="traced", exact=is_exact, **options)
    codes = []
    for own, expected, _ in calls:
        try:
            with forced_chunking(seed) if is_chunked else contextlib.nullcontext():
                actual, peak = _step(fast, own)
        except tracesplit.BudgetError as error:
            assert error.min_peak_bytes > budget
            continue
        split = tracesplit.last_split(fast)
        codes.append(f"{split.forward_trace}{split.backward_trace}")
        if not is_exact or _has_outside_sums(expected):
            error = 1e-3 if is_exact else 1e-9
            finite = (t.detach().nan_to_num(0, 0, 0) for t in tensors(expected[:2]) if t.numel())
            scale = max((float(t.abs().max()) for t in finite), default=0)
            torch.testing.assert_close(
                actual, expected, equal_nan=True, rtol=error, atol=error * scale
            )
        else:
            assert_identical(actual, expected)
        if isinstance(budget, int) and not _has_outside_sums(expected):
            assert max(peak, split.peak_bytes) <= budget
    return codes


def count_general(seed, is_chunked=False):
    return sum("def forward(sizes" in code for code in check(seed, is_chunked))


def main(count=100, start=0):
    """Every fourth program is also run with chunking forced on."""
    warnings.simplefilter("ignore")
    totals = Counter()
    for seed in range(int(start), int(start) + int(count)):
        try:
            totals["calls on symbols"] += count_general(seed)
            totals["with chunking"] += count_general(seed, True) if seed % 4 == 1 else 0
            totals["passed"] += 1
        except Exception as error:
            print(f"seed {seed}: {error!r:.200}", flush=True)
            totals["failed"] += 1
    print(dict(totals))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
