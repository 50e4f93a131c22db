"""Answers a program's questions about its inputs, where a stand-in would answer wrongly.

Examples are a tensor's version, its base and its `id`. The real tensor gives the answer, and the
guard asks again at each call.
"""

import collections
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tracesplit import compat
from tracesplit.ir import Layout
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.python import objects
from tracesplit.tracer.python.guards import Question
from tracesplit.tracer.python.nodes import Kind
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.recording.autograd_nodes import ancestors
from tracesplit.tracer.recording.recorder import Recorder

_ADDRESSES = range(2**32, 2**57)
"""The integers that could be the `id` of an object."""


def answer(recorder: Recorder, ask: Any, tensor: Tensor) -> Any:
    """Returns eager's answer to a query from `compat.ABOUT_STORAGE` or `compat.ABOUT_TENSOR`."""
    inputs, source = recorder.inputs, recorder.slot(tensor).input
    if ask in compat.ABOUT_STORAGE:
        each = next((each for each in inputs.by_real.values() if source in each.values), None)
    else:
        each = inputs.by_stand_in.get(id(tensor))
    if each is None or each.is_literal:
        return ask(tensor)
    real = ask(each.node.thing)
    if isinstance(real, Tensor):
        recorder.refuse(f"The program uses the tensor of which {each.node.path} is a view")
    inputs.questions.add(Question(ask, (each.node,), "the version, or another property,"))
    # The only integer is the version, which also counts the writes that the trace has recorded.
    return real + ask(tensor) - each.version if type(real) is int else real


def is_assigned_already(recorder: Recorder, target: Tensor, source: Tensor) -> bool:
    """Returns whether `target.data = source` would change nothing, and guards that it stays so.

    Some layers repeat that assignment in every call.
    """
    inputs = [recorder.inputs.by_stand_in.get(id(each)) for each in (target, source)]
    nodes = tuple(
        each.node
        for each in inputs
        if each and each.is_plain and recorder.slot(each.stand_in).value in each.values
    )
    if len(nodes) < 2 or not _share_data(*(node.thing for node in nodes)):
        return False
    recorder.inputs.questions.add(Question(_share_data, nodes, "the memory"))
    return True


def _share_data(first: Tensor, second: Tensor) -> bool:
    return compat.address(first) == compat.address(second) and Layout.of(first) == Layout.of(second)


def check_targets(recorder: Recorder, targets: Iterable[Tensor]) -> None:
    """Checks the inputs of an `autograd.grad` that the program calls.

    In eager, that call also runs their hooks, and follows history from before the traced call.
    """
    inputs = recorder.inputs
    with_history = [each.node for each in inputs.by_real.values() if not each.node.thing.is_leaf]
    for target in targets:
        if (each := inputs.by_stand_in.get(id(target))) is None or each.edge is None:
            continue
        nodes = (each.node, *(node for node in with_history if node is not each.node))
        if _is_entangled(*(node.thing for node in nodes)):
            recorder.refuse(
                f"The program differentiates with respect to {each.node.path}, which has a hook, "
                "or from which another input was computed. Compute that input inside the call"
            )
        inputs.questions.add(Question(_is_entangled, nodes, "the hooks or the descendants"))


def _is_entangled(target: Tensor, *others: Tensor) -> bool:
    if compat.watches_gradient(target):
        return True
    return any(
        node is target.grad_fn or getattr(node, "variable", None) is target
        for node in ancestors(other.grad_fn for other in others)
    )


def about_shared_weights(recorder: Recorder) -> None:
    """Guards that no hook is on a leaf that is used both in a reentrant checkpoint and elsewhere.

    Eager runs a backward for each such checkpoint, and so fires the hook once for each.
    """
    if not recorder.reentrant_regions:
        return
    region_of = {index: each for each in reversed(recorder.reentrant_regions) for index in each}
    users = collections.defaultdict(set)
    for index, op in enumerate(recorder.ops):
        for value in op.reads:
            users[value].add(region_of.get(index))
    for each in recorder.inputs.by_real.values():
        if each.edge and each.node.thing.is_leaf and len(users[each.values[0]]) > 1:
            if _has_hooks(each.node.thing):
                recorder.refuse(
                    f"{each.node.path} has a gradient hook, which fires for each reentrant "
                    "checkpoint that uses it. Pass use_reentrant=False"
                )
            recorder.inputs.questions.add(Question(_has_hooks, (each.node,), "a hook"))


def _has_hooks(leaf: Tensor) -> bool:
    return any(compat.gradient_hooks(leaf))


def about_ids(recorder: Recorder, snapshot: Snapshot, things: Iterable[Any], made: Any) -> None:
    """Guards the `id` of each of the things, if the state or `made` holds a number like an id."""
    if not (things := list(things)):
        return
    state = [
        (*part.before, *part.before.values())
        if part.kind is Kind.ITEMS
        else tuple(part.before[key] for key in part.followed)
        for part in snapshot.nodes
    ]
    numbers = set(objects.integers_in([state, made]))
    if not any(number in _ADDRESSES for number in numbers):
        return
    for thing in map(recorder.inputs.original, things):
        if node := snapshot.find(thing):
            recorder.inputs.questions.add(Question(id, (node,), "the id"))
        elif type(thing) is Hollow and id(thing) in numbers:
            recorder.refuse("The program keeps the id of a tensor that it has computed")
