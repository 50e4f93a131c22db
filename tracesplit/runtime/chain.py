"""The shape of a step's chain of autograd Functions, which `bridge.py` builds for each call."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from tracesplit import compat
from tracesplit.ir import Layout, primitives
from tracesplit.options import Way
from tracesplit.planner import SizedPlan
from tracesplit.planner.stepping import way_of
from tracesplit.runtime.replay import OUTPUT, SavedInput
from tracesplit.runtime.step import Step
from tracesplit.tracer import Cotangents
from tracesplit.tracer.convention import Convention

_MOST_IN_LINK, _SHARE_IN_LINK = 16, 0.01
"""Small gradients share a link, up to this many and up to this share of the plan's peak."""


class Listener(Protocol):
    """The object that is told when a backward runs outside its plan."""

    def unplanned(self, step: Step, cotangents: Cotangents, peak: int, is_second: bool) -> None: ...

    def retained(self, step: Step) -> None: ...

    def unbounded(self, cause: str) -> None: ...

    def late_hooks(self) -> None: ...

    @property
    def expects_hooks(self) -> bool: ...


class Chain:
    listener: Listener
    """The cached trace sets this on the copy that `at` returns."""
    is_in_eager_order = False

    def __init__(self, step: Step) -> None:
        self.step = step
        convention, passes = step.convention, step.passes
        groups = convention.lineage.groups
        self.sources = [source.position for source in convention.arguments.differentiable]
        self.exits = [
            [convention.returns.differentiable[i] for i in group.outputs] for group in groups
        ]
        """The numbers of the outputs in each group. Every group gets an `Exit` node."""
        self.groups, self.is_single = groups, len(groups) == 1
        self.arrange(_merged_stages(step))
        self.views = [
            (i, o.view_kind)
            for i, o in enumerate(convention.returns.outputs)
            if o.view_kind is not None
        ]
        rerun_from = {value for op in passes.reruns for value in op.reads}
        self.saved_inputs = [
            SavedInput(
                slot,
                value.name,
                step.labels[value],
                is_protected=value in step.joint.protected,
                is_viewed=value in convention.viewed,
                is_operand=value in convention.operands,
            )
            for slot, value in enumerate(passes.saved)
            if value in step.labels
        ]
        names = passes.plain.parameters["saved"]
        self.checked_inputs = [
            each
            for each in self.saved_inputs
            if names[each.slot] in rerun_from or not each.is_protected
        ]
        """The saved inputs that backward needs as forward saw them, though eager's does not."""
        self.checked_inputs += [  # The caller can change an output through `.data` too.
            SavedInput(slot, value.name, OUTPUT, True, False, False)
            for slot, value in enumerate(passes.saved)
            if value in step.root_number and names[slot] in rerun_from
        ]
        self.feeds: dict[int, list[int]] = {}
        """A map from an output's number to the cotangents of the outputs computed from it."""
        for first, later in convention.lineage.feeds:
            self.feeds.setdefault(convention.returns.differentiable[first], []).append(later)
        self.fed_by = [
            [n for n, later in self.feeds.items() if n not in own and {*later} & {*group.outputs}]
            for own, group in zip(self.exits, groups, strict=True)
        ]
        """A list, for each exit, of other exits' outputs from which its own are computed."""
        self.order = sorted(range(len(groups)), key=lambda i: len(groups[i].sources))
        """The exits, sorted so that each comes after those that feed it."""
        last = passes.backward.ops[-1:]
        self.has_tail = any(op.target is not primitives.hand_over for op in last)
        """Whether backward has ops after its last gradient, which run for their effects."""
        self.strides = _strides(step)
        devices = (source.values[0].layout.device for source in convention.arguments.differentiable)
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    def arrange(self, stages: Sequence[Sequence[int]]) -> None:
        """Makes the inputs of each stage get their gradients together, one stage after another."""
        self.links = _links(self.step, self.exits, stages)
        """The links in backward's order, each with the exits that lead to it and its inputs."""
        self.first = self.links.pop(0)[1] if self.is_single and self.links else ()
        """The inputs whose gradients a single exit returns itself, which saves one link."""

    @functools.cached_property
    def in_eager_order(self) -> "Chain":
        """A copy that hands over one gradient at a time, for hooks that depend on each other."""
        slots = dict.fromkeys(slot for stage in self.step.passes.stages for slot in stage)
        arrivals = [slot for slot in self.step.program.autograd.arrivals if slot in slots]
        chain = copy.copy(self)
        chain.is_in_eager_order = True
        if has_fixed_order(self.step.convention):
            arrivals = []
        chain.arrange([(slot,) for slot in dict.fromkeys((*arrivals, *slots))])
        return chain

    def at(self, plan: SizedPlan, eager_peak: int) -> "Chain":
        """Returns a copy for one call's sizes."""
        chain = copy.copy(self)
        chain.step = self.step.at(plan, eager_peak)
        chain.strides = _strides(chain.step)
        return chain


def has_hooks(tensors: Iterable[Any]) -> bool:
    return any(map(any, map(compat.gradient_hooks, tensors)))


def has_fixed_order(convention: Convention) -> bool:
    """Returns whether a part hands over its gradients in the order that their sums need."""
    return any(each.has_later_use or each.is_cast for each in convention.arguments.differentiable)


def _merged_stages(step: Step) -> list[tuple[int, ...]]:
    """A link takes as long as several small ops. Some plans count on prompt hand-overs."""
    is_prompt = step.choice.options.shared or way_of(step.joint) is not Way.AFTER_BACKWARD
    most = 0 if is_prompt else _SHARE_IN_LINK * step.peak
    merged: list[tuple[int, ...]] = []
    total = 0
    for stage in step.passes.stages:
        nbytes = sum(
            int(view.value.nbytes) for slot in stage for view in step.joint.gradients[slot]
        )
        if merged and total + nbytes < most and len(merged[-1]) < _MOST_IN_LINK:
            merged[-1], total = merged[-1] + stage, total + nbytes
        else:
            merged, total = [*merged, stage], nbytes
    return merged


def _links(
    step: Step, exits: list[list[int]], stages: Sequence[Sequence[int]]
) -> list[tuple[frozenset[int], tuple[int, ...]]]:
    convention = step.convention
    groups, outputs = convention.lineage.groups, convention.returns.outputs
    without_gradient = set(range(len(convention.arguments.differentiable))).difference(*stages)
    # Cotangents for several devices arrive on several threads, and a link must wait for all.
    is_threaded = len({outputs[n].views[0].layout.device for each in exits for n in each}) > 1
    links = []
    for stage in (*stages, sorted(without_gradient)):
        by_exits: dict[frozenset[int], list[int]] = {}
        for slot in stage:
            leading = (i for i, group in enumerate(groups) if is_threaded or slot in group.sources)
            by_exits.setdefault(frozenset(leading), []).append(slot)
        links += [(leading_here, tuple(slots)) for leading_here, slots in by_exits.items()]
    return links


def _strides(step: Step) -> list[Any]:
    return [each.stride if type(each) is Layout else each for each in step.cotangents]
