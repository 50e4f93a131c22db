"""A `train_step` whose forward has run live: when its optimizer runs, and the room for that."""

import math

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Op, Origin
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.op_memory import OpMemory
from tracesplit.kernels.storages import size_of, storages_of
from tracesplit.live.backward import LiveBackward
from tracesplit.live.log import Entry
from tracesplit.options import Training, Way
from tracesplit.tracer.recording.autograd_nodes import ancestors, parents_of

_WITH_EFFECTS = ("CheckpointFunctionBackward", "BackwardHookFunctionBackward")
"""The nodes of reentrant checkpoints and of modules' backward hooks, which run the user's code."""


def optimizer_step() -> None:
    """The op that the log names for the optimizer."""


class LiveStepping:
    """Autograd runs nodes from the latest to the earliest, if it runs them all on one thread.

    So once a weight's gradient is final, nothing is left to do for the ops from its first
    differentiable use on. The weight may then be stepped, unless forward has read it even earlier.
    """

    is_repeatable = False

    def __init__(self, backward: LiveBackward, loss: Tensor, training: Training) -> None:
        self.manager, self.store, self.training = backward.manager, backward.store, training
        self.recorder, self.leaves = backward.watcher.recorder, backward.leaves
        self.first_uses: dict[int, float] = {}
        self.way = backward.summary.way = self._chosen_way(backward, loss)
        limits, pool = self.manager.limits, self.manager.fullest()
        pool.eager_peak = max(pool.eager_peak, limits.gradients + training.eager_workspace)
        if self.way is not Way.AFTER_BACKWARD:
            limits.gradients = 0  # None of them is left when backward ends.
            self._check_largest_step()

    def _chosen_way(self, backward: LiveBackward, loss: Tensor) -> Way:
        way, history = self.training.early_way, self.manager.limits.history
        is_costly = way is Way.IN_SECOND_BACKWARD or self.training.is_early_last_resort
        if way is None or self._can_keep_gradients(at_any_price=is_costly):
            return Way.AFTER_BACKWARD
        nodes = [node for node in ancestors([loss.grad_fn]) if not compat.is_leaf_node(node)]
        if not all(map(backward.owns, nodes)) or any(leaf.grad is not None for leaf in self._own()):
            return Way.AFTER_BACKWARD
        has_effects = history.watches_gradients or any(n.name() in _WITH_EFFECTS for n in nodes)
        has_hooks = any(any(compat.gradient_hooks(leaf)) for leaf in self._others())
        if way is Way.IN_SECOND_BACKWARD and (has_effects or has_hooks):
            return Way.AFTER_BACKWARD
        for node in nodes:
            for key in (id(p.variable) for p in parents_of(node) if compat.is_leaf_node(p)):
                earliest = self.first_uses.get(key, math.inf)
                self.first_uses[key] = min(earliest, compat.node_number(node))
        return way

    def _check_largest_step(self) -> None:
        """Refuses now, while no weight has changed, if some parameter's step has no room."""
        manager, workspaces, log = self.manager, self.training.workspaces, self.store.log
        needed = max((size_of(leaf) + workspaces[id(leaf)] for leaf in self._own()), default=0)
        needed += sum(each.size for each in log.outputs) + manager.unseen(log.device or CPU)
        needed += self.training.batch + self.training.norms
        if manager.limits.is_bytes and needed > manager.limits.hard_limit:
            cause = "for the largest parameter's gradient and temporaries"
            limit = manager.limits.hard_limit
            raise manager.refusal(needed, limit, optimizer_step.__name__, Origin(), cause)

    def _own(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if id(leaf) in self.training.workspaces]

    def _others(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if id(leaf) not in self.training.workspaces]

    def _can_keep_gradients(self, at_any_price: bool) -> bool:
        """Estimates whether all gradients fit. With `at_any_price`, saved tensors give way."""
        limits, pool = self.manager.limits, self.manager.fullest()
        if limits.budget is None or limits.budget.is_min:
            return limits.budget is None
        sizes = [size_of(leaf) for leaf in self.leaves]
        largest = max((each.version.size for each in self.store.log.lifetimes), default=0)
        working = 2 * max(pool.eager_peak - pool.eager, largest) + max(sizes, default=0)
        droppable = self.manager.evictor.droppable(self.store.log.device or CPU)
        fixed = pool.live + self.training.norms - droppable * at_any_price
        needed = fixed + sum(sizes) + max(working, self.training.least_workspace)
        eager = max(pool.eager, sum(sizes) + self.training.eager_workspace)
        return needed <= limits.budget.at(eager).target

    def is_final(self, weight: Tensor) -> bool:
        """Whether nothing will read the weight again, once autograd has delivered its gradient."""
        reads, first_use = (
            self.recorder.first_reads or {},
            self.first_uses.get(id(weight), math.inf),
        )
        return all(reads.get(id(each), math.inf) > first_use for each in storages_of([weight]))

    def spare(self) -> float:
        """Returns the bytes that the optimizer's temporaries may take once backward has ended."""
        limits, pool = self.manager.limits, self.manager.fullest()
        with self.store.lock:
            self.store.sweep()
            most = limits.hard_limit if limits.is_bytes else pool.peak
            taken = max(pool.live, limits.gradients)
            return most - taken - self.manager.unseen(self.store.log.device or CPU)

    def make_room(self, device: torch.device, nbytes: int) -> None:
        """Drops saved tensors until the optimizer's temporaries fit, or raises `BudgetError`."""
        manager = self.manager
        memory = OpMemory(Op(optimizer_step, ()), device, nbytes, nbytes, is_measured=True)
        with self.store.lock, compat.no_torch_function():
            self.store.sweep()
            fits = manager.free_for(memory, Origin(), is_eagers=False)
            number = self.recorder.append(Entry(memory, Origin(), (), (), "it is the optimizer"))
            manager.count(number, nbytes, fits, is_part=True)

    def end(self) -> None:
        """Brings the call's figures up to date with the optimizer's temporaries."""
        self.manager.publish()
