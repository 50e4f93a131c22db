"""The `BudgetError` of a live call, which says what holds the memory and what would free it."""

from collections import Counter

from tracesplit.errors import BudgetError
from tracesplit.ir import Origin
from tracesplit.limits import format_bytes
from tracesplit.live.log import FUNCTION, NAMED_BY_SAVE, RAW_POINTER, UNSEEN
from tracesplit.live.offloading import could_park
from tracesplit.live.store import Store
from tracesplit.planner.choice import remedy

_WORTH_NAMING = 0.05
"""Memory that cannot be dropped is named if it takes this share of what the step needs."""


def refusal(
    needed: int, limit: float, op: str, origin: Origin, cause: str = "", resident: int = 0
) -> BudgetError:
    """The user's budget counts `resident` bytes more than `needed` and `limit` do."""
    needed, limit = needed + resident, limit + resident
    place = " in ".join(filter(None, (op, origin.module)))
    place += f" at {origin.source}" if origin.source else ""
    cause = cause or "with all dropped that can be rebuilt"
    message = (
        f"The live call is out of budget: {place} needs {format_bytes(needed)} ({needed:,} bytes) "
        f"{cause}, and budget={format_bytes(limit)} ({int(limit):,} bytes)."
    )
    return BudgetError(message + remedy("budget"), needed, op, origin.source)


def cure(store: Store, needed: int, functions: set[type], may_chunk: bool) -> str:
    """Names the option that frees the most. `functions` are those that use raw kernels."""
    entries, kept = store.log.entries, Counter[str]()
    for version in store.existing:
        if version.maker < min(len(entries), store.boundary) and not version.can_rebuild:
            kept[entries[version.maker].pinned] += version.size
    of_raw_kernels = kept[FUNCTION] + kept[RAW_POINTER] + kept[UNSEEN]
    if max(of_raw_kernels, kept[NAMED_BY_SAVE]) < _WORTH_NAMING * needed:
        return "exact=False lets traced modules compute large tensors in chunks." * may_chunk
    if kept[NAMED_BY_SAVE] > of_raw_kernels:
        return f"save= keeps {format_bytes(kept[NAMED_BY_SAVE])}."
    names = ", ".join(sorted(each.__name__ for each in functions))
    return (
        f"Raw kernels have written {format_bytes(of_raw_kernels)}, which is rerun only if you put "
        "each block under torch.utils.checkpoint(..., use_reentrant=False)."
    ) + f" For Functions that leave their inputs alone, recompute=[{names}] does too." * bool(names)


def offloading_cure(store: Store, lack: float, has_side_stream: bool) -> str:
    """Names `offload` if the saved tensors that are still on the device make up for the lack."""
    if lack > sum(version.size for version in store.held if could_park(store, version)):
        return ""
    if has_side_stream:
        return "A live call that uses a second stream cannot offload."
    more = "a larger offload" if store.parked else 'offload, such as offload="32GiB",'
    return f"With {more} the saved tensors could wait on the host, and this op would fit."
