"""What a live call offers to a traced part: a place to run, and the room that it can spare."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.kernels.devices import is_accelerator
from tracesplit.live.part_plans import PartCall, Room, Surroundings
from tracesplit.live.patches import current_watcher
from tracesplit.live.proxies import Proxies
from tracesplit.live.watcher import OpWatcher
from tracesplit.tracer.convention import Convention

_KEPT_WHILE_PLANNING = 0.25
"""While a part is traced and measured, saved tensors keep this share of the room that they have."""
_AFTER_REFUSAL = 0.9
"""Each refusal of a step with traced parts leaves this share of the limit to later ones."""


def allows_part(modes: int, will_run: bool) -> bool:
    """Returns whether a part could run here. The caller of the live call had `modes` modes on."""
    if (watcher := current_watcher()) is None:
        return compat.dispatch_mode_count() == modes and compat.saved_tensor_hooks() is None
    history = watcher.manager.limits.history
    if compat.dispatch_mode_count() != modes + 1 or watcher.inside or watcher.is_on_side_stream():
        return False
    if watcher.checkpoint is None:
        return watcher.has_hooks_on_top()
    # If torch reruns a checkpoint, it must find the same saved tensors as in forward.
    is_safe = history.has_run_backward and not history.has_plain_checkpoints
    is_safe = is_safe and watcher.checkpoint.restores_generators
    is_on_top = compat.saved_tensor_hooks()[0] == watcher.checkpoint.pack
    return is_on_top and (is_safe or not will_run)


@contextlib.contextmanager
def watcher_lifted() -> Iterator[OpWatcher | None]:
    if (watcher := current_watcher()) is None:
        yield None
        return
    compat.pop_dispatch_mode(None)
    try:
        yield watcher
    finally:
        compat.push_dispatch_mode(watcher)


def _is_plain(tensor: Tensor) -> bool:
    """An inference tensor will do where no backward follows."""
    is_inference = type(tensor) is Tensor and tensor.is_inference() and not torch.is_grad_enabled()
    return is_inference or compat.is_ordinary(tensor)


class PartHost:
    def __init__(self, proxies: Proxies) -> None:
        self.proxies, self.store, self.manager = proxies, proxies.store, proxies.manager
        self.limits = proxies.manager.limits

    @staticmethod
    def current() -> "PartHost | None":
        watcher = current_watcher()
        proxies = watcher and watcher.proxies and watcher.proxies()
        return PartHost(proxies) if proxies else None

    def can_run(self, convention: Convention, bound: list[Any]) -> bool:
        """Returns whether the part's tensors are plain, and it changes none of the call's own."""
        with compat.no_torch_function():
            for each in convention.arguments.plain:
                tensor, is_mutated = (
                    bound[each.position],
                    each.values[0] in convention.effects.mutated,
                )
                if isinstance(tensor, nn.Parameter) and not is_mutated:
                    continue
                if not _is_plain(tensor) or isinstance(tensor, nn.Parameter):
                    return False
                if is_mutated and self.store.version_of(tensor.untyped_storage()):
                    return False
        layouts = [output.structure for output in convention.returns.outputs]
        if not all(type(each) is Layout and not (each.conj or each.neg) for each in layouts):
            return False
        devices = {each.device for each in layouts}  # type: ignore[union-attr]
        devices.update(each.values[0].layout.device for each in convention.arguments.plain)
        return sum(map(is_accelerator, devices)) <= 1

    def taken(self) -> int:
        """Returns the bytes that are allocated on the fullest device."""
        self.manager.evictor.tidy(thoroughly=True)
        pools = self.manager.counted().items()
        return max((pool.live + self.manager.unseen(device) for device, pool in pools), default=0)

    def free_for_planning(self) -> float:
        """Drops most saved tensors unless there is plenty of room, and returns the free bytes."""
        with self.store.lock, compat.no_torch_function():
            if self.limits.budget is None or not self.limits.is_bytes:
                return math.inf
            for device, pool in list(self.manager.counted().items()):
                fixed = pool.live - pool.held
                kept = _KEPT_WHILE_PLANNING * (self.limits.hard_limit - fixed)
                self.manager.evictor.clear(device, fixed + max(kept, 0), is_optional=True)
            return self.limits.hard_limit - self.taken()

    def room(self, wanted: int, inputs: list[Tensor], before: int, beside: int) -> Room:
        """Returns the room for a part whose forward has no use for more than `wanted` bytes.

        The live call allocates `before` bytes just before the part, and `beside` in its backward.
        """
        limits, store = self.limits, self.store
        with store.lock, compat.no_torch_function():
            limit = limits.hard_limit if limits.is_bytes else math.inf
            now = limit - self.taken() - before
            if now < wanted:
                present = (v for v in store.held if v not in store.parked)
                can_go = (v for v in present if v.can_rebuild and not store.is_busy(v))
                now += sum(v.size for v in can_go if not (v.is_precious and v.nbytes))
            made = {store.version_of(tensor.untyped_storage()) for tensor in inputs}
        is_relative = limits.budget is not None and not limits.is_bytes
        limit *= _AFTER_REFUSAL**limits.history.refusals_with_parts
        unseen = max(map(self.manager.unseen, self.manager.counted()), default=0)
        return Room(
            now=now,
            target=0 if is_relative else min(limit, limits.shared_target),
            share=0 if limits.budget is None or limits.budget.is_min else limits.share,
            limit=limit - unseen - limits.for_optimizer,
            is_share_firm=limits.budget is not None and limits.budget.share is not None,
            beside=sum(version.size for version in made if version) + beside,
        )

    def around(self, key: Hashable) -> Surroundings | None:
        return self.limits.history.surroundings.get(key)

    def note_live_run(self, key: Hashable, eager_held: int) -> None:
        """Notes that a part has just run live, so that backward shows what exists beside it."""
        log = self.store.log
        self.proxies.watcher.parts.append(
            call := PartCall(key, eager_held, len(log.samples), False)
        )
        self.manager.awaited_calls.append((len(log.entries), call))
