"""One call between its forward and its backward, and how that backward starts."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceSplitError, changed_input
from tracesplit.ir import Layout, Value
from tracesplit.kernels.checksums import VersionStamp, unversioned
from tracesplit.reconstructor import restored
from tracesplit.runtime import backward
from tracesplit.runtime.backward import Finished, Gradient, Run
from tracesplit.runtime.chain import Chain
from tracesplit.runtime.packed import Packed
from tracesplit.runtime.replay import Replay
from tracesplit.tracer.python.late_reads import Noted


class Arrivals:
    """The cotangents that have come through the exits in one backward."""

    def __init__(self, count: int) -> None:
        self.cotangents: list[Gradient] = [None] * count
        self.exits: set[int] = set()
        self.missed: frozenset[int] = frozenset()
        """The exits that the current run began without."""


class Pending:
    """The state that one call's nodes share. A reference to an output or exit would be a cycle."""

    def __init__(
        self, chain: Chain, sources: list[Tensor], reserve: list[Tensor], rng: Replay
    ) -> None:
        self.chain = chain
        self.rng = rng
        self.holder: Any = None
        self.inner: Sequence[tuple[weakref.ref[Tensor], list[int]]] = ()
        """The outputs from which others are computed, each with those others' cotangents."""
        self.is_released = False
        """Whether a backward has freed the saved tensors, which leaves only the reserve."""
        self.delivered = 0
        """The bytes of the gradients that earlier backwards of this call have returned."""
        self.is_hooked = compat.saved_tensor_hooks() is not None
        self.runs: dict[int, Run | Finished] = {}
        """The backwards in progress, by the id of autograd's graph task."""
        self.exits: dict[int, weakref.ref[Any]] = {}
        self.arrived: dict[int, Arrivals] = {}
        self.sources = [(weakref.ref(tensor), tensor.grad_fn) for tensor in sources]
        self.reserve = _stamps(reserve)
        self.late_reads: Sequence[Noted] = ()
        self.anchors: dict[int, Tensor] = {}
        """Tensors without data that lead to a part's inputs, which nobody else may keep."""

    def unpack(self, holder: Any, is_final: bool, is_planned: bool) -> list[Any]:
        for each in self.late_reads:
            each.check()
        if self.rng.eviction is not None:
            self.rng.eviction.restore()
            self.rng.eviction = None
        if self.rng.is_lazy and is_planned:
            return self.still_packed(holder, is_final)
        saved = list(holder.saved_tensors)
        if self.rng.part is not None:
            self.reserve = _stamps(self.rng.part.restore(saved, is_planned))
        if is_final:
            holder.maybe_clear_saved_tensors()
        if self.is_hooked:
            values = self.chain.step.sized(self.chain.step.passes.saved)
            saved = [restored(t, v, v.name) for t, v in zip(saved, values, strict=True)]
        return saved

    def still_packed(self, holder: Any, is_final: bool) -> list[Any]:
        """Returns the saved tensors as the user's hooks have left them, but for those to check."""
        step, checked = self.chain.step, self.rng.to_be_checked()
        pairs = zip(compat.packed_by_hooks(holder), step.sized(step.passes.saved), strict=True)
        packed = [Packed(*each, value) for each, value in pairs]
        if is_final:
            holder.maybe_clear_saved_tensors()
        return [each.take() if each.value.name in checked else each for each in packed]

    def start(
        self, holder: Any, cotangents: list[Gradient], is_final: bool = True
    ) -> Run | Finished:
        """Starts a backward, and empties the list of cotangents so that the run owns them.

        A final run also takes the saved tensors from autograd, unless the graph is retained.
        """
        chain, step = self.chain, self.chain.step
        for reference, later in self.inner:
            is_watched = compat.watches_gradient(reference())
            if is_watched and any(cotangents[i] is not None for i in later):
                raise TraceSplitError(
                    "An output has a gradient hook or retain_grad, and other outputs are computed "
                    "from it inside the compiled function, where its gradient cannot be seen. "
                    "Compile the code before and after that tensor separately."
                )
        if len(self.sources) > 1 and not chain.is_in_eager_order:
            weights = (reference() for reference, node in self.sources if node is None)
            if sum(any(compat.gradient_hooks(each)) for each in weights if each is not None) > 1:
                chain.listener.late_hooks()
        is_late = self.is_released and step.convention.lineage.is_divisible
        is_planned = not torch.is_grad_enabled() and _fit(cotangents, chain.strides)
        saved = None if is_late else self.unpack(holder, is_final, is_planned)
        if saved is not None and is_planned:
            leaves = [c for c in cotangents if c is not None]
            cotangents.clear()
            run: Run | Finished = Run.of(step, saved, leaves, self.rng)
            if compat.keeps_graph() and step.joint.stepping is None:
                chain.listener.retained(step)
        else:
            run = self.start_unplanned(saved, cotangents, is_final)
        if is_final and (self.reserve or not chain.is_single) and not compat.keeps_graph():
            self.is_released = True
            if not step.convention.lineage.is_divisible:
                self.reserve = []
        may_run_again = step.convention.lineage.is_divisible or compat.keeps_graph()
        if is_final and may_run_again and isinstance(run, Run):
            layouts = [each for each in run.structures if type(each) is Layout]
            self.delivered += sum(step.sized(each).span for each in layouts)
        return run

    def start_unplanned(
        self, saved: list[Tensor] | None, cotangents: list[Gradient], is_final: bool
    ) -> Run | Finished:
        """Starts a backward whose cotangents, grad mode or saved tensors are not as planned."""
        step, listener = self.chain.step, self.chain.listener
        if all(cotangent is None for cotangent in cotangents):
            return Finished(())
        is_unbounded = torch.is_grad_enabled() or backward.is_batched(cotangents)
        leaves, structures = ([], ()) if is_unbounded else backward.describe(cotangents)
        planned = None if is_unbounded else step.as_planned(leaves, structures)
        if saved is not None and planned is not None:
            cotangents.clear()
            return Run.of(step, saved, planned, self.rng)
        del leaves, planned
        step = step.settled
        kept: dict[Value, Tensor] = dict(zip(step.passes.saved, saved or (), strict=False))
        if saved is not None:
            saved.clear()
        lost = []
        for value, stamp in zip(step.joint.reserve, self.reserve, strict=True):
            if stamp.is_stale:
                lost.append(step.labels.get(value, value.name))
            else:
                kept.setdefault(value, stamp.tensor)
        try:
            if is_unbounded:
                cause = "create_graph" if torch.is_grad_enabled() else "batched cotangents"
                listener.unbounded(cause)
                return Finished(
                    backward.differentiate(
                        step.resumer, kept, self.rng, cotangents, step.dtype, self.targets
                    )
                )
            run, resumed = backward.resume(
                step.resumer, kept, self.rng, cotangents, step.dtype, self.delivered
            )
        except TraceSplitError as error:
            if lost:
                raise changed_input(lost[0]) from error
            raise
        if is_final:
            peak = resumed.peak + self.delivered + (step.held if compat.keeps_graph() else 0)
            if self.rng.is_lazy:  # Everything has been unpacked at once.
                peak += sum(value.nbytes for value in step.passes.saved if value in step.labels)
            listener.unplanned(step, structures, peak, is_second=self.delivered > 0)
        return run

    def targets(self) -> list[Tensor]:
        """Returns the inputs that gradients made with `create_graph` depend on."""
        tensors = []
        arguments = self.chain.step.convention.arguments.differentiable
        for slot, ((reference, node), source) in enumerate(
            zip(self.sources, arguments, strict=True)
        ):
            tensor = self.anchors[slot] if slot in self.anchors else reference()
            if tensor is None or (slot not in self.anchors and tensor.grad_fn is not node):
                raise TraceSplitError(
                    f"create_graph needs the input {source.name}, which is gone or was changed in "
                    "place. Keep a reference to it, unchanged, until backward has run."
                )
            tensors.append(tensor)
        return tensors

    def arrive(self, group: int, cotangents: list[Gradient]) -> None:
        task = compat.backward_id()
        if task not in self.arrived:
            self.keep_until_done(self.arrived, Arrivals(len(self.chain.strides)))
        arrivals = self.arrived[task]
        for index, cotangent in zip(self.chain.groups[group].outputs, cotangents, strict=True):
            arrivals.cotangents[index] = cotangent
        arrivals.exits.add(group)
        cotangents.clear()

    def run_for(self, exits: frozenset[int]) -> Run | Finished:
        """Returns the run that has the gradients for a link to which these exits lead.

        On one thread, all exits run before any link. On several, an exit may still be waiting for
        another device, and a link cannot wait for it without blocking its thread. That link's
        gradients do not depend on the late exit, so they come from a run that is started over when
        the exit arrives.
        """
        task = compat.backward_id()
        arrivals = self.arrived.get(task)
        if arrivals is None or (task in self.runs and exits.isdisjoint(arrivals.missed)):
            return self.runs[task]
        self.runs.pop(task, None)
        waiting = (i for i in range(len(self.exits)) if i not in arrivals.exits)
        arrivals.missed = frozenset(i for i in waiting if compat.will_run(self.exits[i]()))
        cotangents = arrivals.cotangents
        if arrivals.missed:
            if any(op.pinned for op in self.chain.step.passes.backward.ops):
                raise TraceSplitError(
                    "A cotangent is still on its way from another device or thread, and this "
                    "backward has ops that cannot run twice. Combine the outputs into a loss "
                    "inside the compiled function."
                )
            self.chain.listener.unbounded("a loss that is made on several devices")
            late = {i for group in arrivals.missed for i in self.chain.groups[group].outputs}
            cotangents = [None if i in late else each for i, each in enumerate(cotangents)]
        run = self.start(self.holder, cotangents, is_final=not arrivals.missed)
        self.keep_until_done(self.runs, run)
        return run

    def keep_until_done(self, table: dict[int, Any], item: Any) -> None:
        """Keeps the item until backward ends, since an error or `autograd.grad` may skip links."""
        task = compat.backward_id()
        table[task] = item
        compat.AfterAnyBackward(lambda _: table.pop(task, None))


def _stamps(tensors: list[Tensor]) -> list[VersionStamp]:
    return [VersionStamp(unversioned(t) if t.is_inference() else t) for t in tensors]


def _fit(cotangents: Sequence[Gradient], strides: list[Any]) -> bool:
    for index, cotangent in enumerate(cotangents):
        stride = strides[index]
        if cotangent is None:
            if stride is not None:
                return False
        elif not compat.is_ordinary(cotangent) or cotangent.stride() != stride:
            return False
    return True
