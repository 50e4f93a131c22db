"""The shape of the chain of autograd Functions for one step, worked out once."""

import copy
from fractions import Fraction
from typing import Any, Protocol

import torch

from tracesplit.ir import Layout, primitives
from tracesplit.runtime.step import Step
from tracesplit.tracer import Cotangents


class Listener(Protocol):
    """Hears of a backward that ran outside its plan."""

    def unplanned(self, step: Step, cotangents: Cotangents, peak: int) -> None: ...

    def unbounded(self, cause: str) -> None: ...


class Chain:
    def __init__(self, step: Step, listener: Listener) -> None:
        self.step = step
        self.listener = listener
        convention, passes = step.convention, step.passes
        groups = convention.lineage.groups
        self.sources = [source.position for source in convention.arguments.differentiable]
        self.exits = [
            [convention.returns.differentiable[i] for i in group.outputs] for group in groups
        ]
        self.groups = groups
        self.links = _links(step, self.exits)
        """In backward's order: the exits that lead to a link, and the inputs that it serves."""
        self.is_single = len(groups) == 1
        self.first = self.links.pop(0)[1] if self.is_single and self.links else ()
        """The inputs whose gradients a single exit returns itself, which saves one link."""
        self.views = [
            (i, o.view_kind)
            for i, o in enumerate(convention.returns.outputs)
            if o.view_kind is not None
        ]
        rerun_from = {value for op in passes.reruns for value in op.reads}
        self.watched = [
            (i, value.name, step.labels[value], value in step.joint.protected)
            for i, (value, proxy) in enumerate(
                zip(passes.saved, passes.plain.parameters["saved"], strict=True)
            )
            if value in step.labels and (proxy in rerun_from or value not in step.joint.protected)
        ]
        """The saved inputs that backward reads as forward did, where eager's does not."""
        self.rebindable = [
            (
                i,
                value.name,
                step.labels[value],
                value in convention.viewed,
                value in convention.operands,
            )
            for i, value in enumerate(passes.saved)
            if value in step.labels
        ]
        """All saved inputs. An assignment to `.data` can give them other memory."""
        self.feeds: dict[int, list[int]] = {}
        for first, later in convention.lineage.feeds:
            self.feeds.setdefault(convention.returns.differentiable[first], []).append(later)
        last = passes.backward.ops[-1:]
        self.has_tail = any(op.target is not primitives.hand_over for op in last)
        """Whether backward has ops after its last gradient, which run for their effects."""
        self.strides = _strides(step)
        is_share = isinstance(step.choice.options.budget, Fraction)
        self.share = (is_share and step.choice.limit("peak")) or 0
        """In bytes, if the budget is a share."""
        devices = (source.values[0].layout.device for source in convention.arguments.differentiable)
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    def at(self, step: Step, share: int) -> "Chain":
        """For this chain's step at a call's sizes."""
        chain = copy.copy(self)
        chain.step, chain.strides, chain.share = step, _strides(step), share
        return chain


def _links(step: Step, exits: list[list[int]]) -> list[tuple[frozenset[int], tuple[int, ...]]]:
    convention, stages = step.convention, step.passes.stages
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
