"""Which runners each suite of the benchmark sets side by side."""

import tempfile
from unittest import mock

import torch

from benchmarks import heads, peers
from benchmarks.compare import Comparison, Row


def _checkpoint(comparison: Comparison, name: str, loss: peers.Loss) -> Row:
    workload = comparison.workload
    return comparison.add(name, peers.checkpointed(loss, workload.model, workload.blocks))


def exact(comparison: Comparison, budgets: list[float]) -> None:
    loss, eager = comparison.workload.loss, comparison.rows[0]
    checkpoint = _checkpoint(comparison, "checkpoint", loss)
    # Dynamo goes first: its first run changes global state that traces are guarded on.
    others = [
        comparison.add(f"aot_eager {x}", peers.compiled(loss, "aot_eager", x)) for x in budgets
    ]
    comparison.add_tracesplit("half", eager.peak // 2)  # First, so that it pays for all planning.
    comparison.add_tracesplit("default", None)
    comparison.add_tracesplit("checkpoint's peak", checkpoint.peak)
    comparison.add_tracesplit("min", "min")
    for row in others:
        if row.error < 1e-4:
            comparison.add_tracesplit(f"{row.name}'s peak", row.peak)


def live(comparison: Comparison, budgets: list[float]) -> None:
    eager = comparison.rows[0]
    checkpoint = _checkpoint(comparison, "checkpoint", comparison.workload.loss)
    comparison.checked_steps = 2  # The second step plans what the first has recorded.
    comparison.add_tracesplit("nothing dropped", 2 * eager.peak, mode="live")
    comparison.add_tracesplit("checkpoint's peak", checkpoint.peak, mode="live")


def untraceable(comparison: Comparison, budgets: list[float]) -> None:
    checkpoint = _checkpoint(comparison, "checkpoint", comparison.workload.loss)
    comparison.checked_steps = 3  # Traced parts run from the second step, and settle in the third.
    comparison.add_tracesplit("checkpoint's peak", checkpoint.peak)


def quantized(comparison: Comparison, budgets: list[float]) -> None:
    checkpoint = _checkpoint(comparison, "checkpoint", comparison.workload.loss)
    comparison.add_tracesplit("checkpoint's peak", checkpoint.peak)


def floors(comparison: Comparison, budgets: list[float]) -> None:
    """Programs on which `checkpoint` saves little."""
    _checkpoint(comparison, "checkpoint", comparison.workload.loss)
    comparison.add_tracesplit("half", comparison.rows[0].peak // 2)
    comparison.add_tracesplit("min", "min")
    comparison.add_tracesplit("min, exact=False", "min", exact=False)


def chunking(comparison: Comparison, budgets: list[float]) -> None:
    workload = comparison.workload
    checkpoint = _checkpoint(comparison, "checkpoint", workload.loss)
    ways = {
        "hand-chunked": heads.HandChunked.apply,
        "linear_cross_entropy": heads.linear_cross_entropy,
        "auto-chunker": heads.auto_chunker(),
    }
    losses = {name: heads.with_head(workload.model, head) for name, head in ways.items()}
    low = [_checkpoint(comparison, f"checkpoint, {name}", loss) for name, loss in losses.items()]
    high = comparison.add("hand-chunked", losses["hand-chunked"])
    share = 4 if workload.model.get_output_embeddings().weight.requires_grad else 10
    limits = {
        f"1/{share} of checkpoint's peak": checkpoint.peak // share,
        "the lowest peer's peak": min(row.peak for row in low),
        "hand-chunked's peak": high.peak,
        "min": "min",
    }
    for name, budget in limits.items():
        comparison.add_tracesplit(name, budget, exact=False)


def inductor(comparison: Comparison, budgets: list[float]) -> None:
    """Each first call starts from an empty cache of kernels."""
    loss, eager = comparison.workload.loss, comparison.rows[0]
    options = {"exact": False, "executor": "inductor"}
    with _empty_cache():  # So that no runner pays for Inductor's probing of the compiler.
        torch.compile(torch.sin)(torch.ones(8, device=comparison.device))
    for budget in budgets:
        with _empty_cache():
            row = comparison.add(f"Inductor {budget}", peers.compiled(loss, "inductor", budget))
        with _empty_cache():
            comparison.add_tracesplit(f"{row.name}'s peak", row.peak, **options)
    comparison.add_tracesplit("half", eager.peak // 2, **options)
    comparison.add_tracesplit("half, plain executor", eager.peak // 2, exact=False)


def _empty_cache():
    return mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=tempfile.mkdtemp())


SUITES = {
    suite.__name__: suite
    for suite in (exact, live, untraceable, quantized, floors, chunking, inductor)
}
