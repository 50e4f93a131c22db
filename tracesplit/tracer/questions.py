"""What a program can ask about its inputs, beyond their layout. A twin would answer differently.

The real tensor answers, and the guard asks again at each call.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tracesplit import _torch
from tracesplit.tracer.autograd_nodes import ancestors
from tracesplit.tracer.hollow import Hollow
from tracesplit.tracer.recorder import Recorder
from tracesplit.tracer.state import objects
from tracesplit.tracer.state.guards import Question
from tracesplit.tracer.state.nodes import Kind
from tracesplit.tracer.state.snapshot import Snapshot

_ADDRESSES = range(2**32, 2**57)


def answer(recorder: Recorder, ask: Any, tensor: Tensor) -> Any:
    """`ask` is one of `_torch.ABOUT_STORAGE`, which a view shares, or of `_torch.ABOUT_TENSOR`."""
    inputs, source = recorder.inputs, recorder.slot(tensor).input
    if ask in _torch.ABOUT_STORAGE:
        each = next((each for each in inputs.by_real.values() if source in each.values), None)
    else:
        each = inputs.by_twin.get(id(tensor))
    if each is None or each.is_literal:
        return ask(tensor)
    real = ask(each.node.thing)
    if isinstance(real, Tensor):
        recorder.refuse(f"The program uses the tensor of which {each.node.path} is a view")
    inputs.questions.add(Question(ask, (each.node,), "the version, or another property,"))
    return real + ask(tensor) - each.version if type(real) is int else real


def check_targets(recorder: Recorder, targets: Iterable[Tensor]) -> None:
    """For `autograd.grad` inside the call, which in eager also sees what happened outside it."""
    inputs = recorder.inputs
    with_history = [each.node for each in inputs.by_real.values() if not each.node.thing.is_leaf]
    for target in targets:
        if (each := inputs.by_twin.get(id(target))) is None or each.edge is None:
            continue
        nodes = (each.node, *(node for node in with_history if node is not each.node))
        if _is_entangled(*(node.thing for node in nodes)):
            recorder.refuse(
                f"The program differentiates with respect to {each.node.path}, which has a hook, "
                "or from which another input was computed. Compute that input inside the call"
            )
        inputs.questions.add(Question(_is_entangled, nodes, "the hooks or the descendants"))


def _is_entangled(target: Tensor, *others: Tensor) -> bool:
    if _torch.watches_gradient(target):
        return True
    return any(
        node is target.grad_fn or getattr(node, "variable", None) is target
        for node in ancestors(other.grad_fn for other in others)
    )


def about_ids(recorder: Recorder, snapshot: Snapshot, things: Iterable[Any], made: Any) -> None:
    """The `id` of these things was taken. That matters if the state or `made` has such numbers."""
    things = list(things)
    state = [
        (*part.before, *part.before.values())
        if part.kind is Kind.ITEMS
        else tuple(part.before[key] for key in part.followed)
        for part in (snapshot.nodes if things else ())
    ]
    numbers = set(objects.integers_in([state, made])) if things else set()
    if not any(number in _ADDRESSES for number in numbers):
        return
    for thing in map(recorder.inputs.original, things):
        if node := snapshot.find(thing):
            recorder.inputs.questions.add(Question(id, (node,), "the id"))
        elif type(thing) is Hollow and id(thing) in numbers:
            recorder.refuse("The program keeps the id of a tensor that it has computed")
