"""The two passes of a step, run by hand, with the saved pytree between them."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.errors import TraceError, TraceSplitError
from tracesplit.ir import Layout
from tracesplit.ir.modes import Diverged
from tracesplit.ir.randomness import default_generator
from tracesplit.kernels.checksums import VersionStamp
from tracesplit.reconstructor import Saved, environment
from tracesplit.runtime import backward
from tracesplit.runtime.backward import Gradient, Run
from tracesplit.runtime.replay import Replay
from tracesplit.runtime.step import Step
from tracesplit.tracer import Bound, Call
from tracesplit.tracer.python import objects
from tracesplit.tracer.recording import wrappers


class Gradients(NamedTuple):
    """`args` and `kwargs` are shaped like the call, with None where there is no gradient."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    captured: dict[str, Gradient]
    """The gradients of parameters and closed-over tensors, by name."""


class _Versions:
    """The version stamps of the saved tensors.

    All instances are equal, so that the saved pytrees of two calls have the same structure.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # The references are weak, since the user may replace the tree's leaves to free them.
        self.seen = [
            (n, weakref.ref(t), VersionStamp(weakref.proxy(t))) for n, t in tensors.items()
        ]

    def check(self, saved: Saved) -> None:
        for name, reference, stamp in self.seen:
            tensor = saved.activations.get(name, saved.inputs.get(name))
            if tensor is reference() and stamp.is_stale:
                raise TraceSplitError(
                    f"The saved value {name} was modified by an inplace operation."
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Versions)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Versions, ({},)


def saved_spec(step: Step) -> Saved:
    """Returns the step's saved values, with its reserve for a backward from other outputs."""
    spec, labels = step.passes.spec, step.labels
    activations = {v.name: v for v in step.joint.reserve if v not in labels}
    inputs = {labels[v]: v for v in step.joint.reserve if v in labels}
    return Saved(spec.activations | activations, spec.inputs | inputs)


def forward(step: Step, call: Call) -> tuple[Any, Saved]:
    convention, arguments = step.convention, step.convention.arguments
    if problem := convention.guard.explain(call):
        raise TraceError(f"The call does not fit this split: {problem}. Split it again.")
    bound: Any = convention.guard.check(call)
    if bound.sizes != step.sized.values:
        raise TraceError("The call does not fit this split: it has other sizes. Split it again.")
    if any(bound[s.position].device != s.values[0].layout.device for s in arguments.plain):
        raise TraceError("This split was planned on the meta device, and has no data to run on.")
    with torch.no_grad():
        try:
            outputs, saved, reserve, rng = step.forward(bound)
        except Diverged as fork:
            expected, origin = convention.branches[fork.index]
            raise TraceError(
                f"The call does not fit this split: the tensor value read at {origin.source} is "
                f"{fork.actual}, not {expected}. Split it again."
            ) from None
        outputs = [output.detach() for output in outputs]
        step.update_inputs(bound, outputs)
    values = (*step.passes.saved, *step.joint.reserve)
    tensors = dict(zip(values, (*saved, *reserve), strict=True))
    slots = {id(bound[source.position]): i for i, source in enumerate(arguments.differentiable)}
    constants: dict[str, Any] = {
        "draws": {
            key: (slot, str(state.device), bytes(state.get_state().tolist()))
            for key, (slot, state) in rng.states.items()
        },
        "subclasses": {s.name: _attributes(s.structure) for s in arguments.subclasses},
        "call": _outline((call.args, call.kwargs), slots),
    }
    if bound.floats:
        constants["floats"] = bound.floats
    spec = saved_spec(step)
    activations = {name: tensors[value] for name, value in spec.activations.items()}
    inputs = {name: tensors[value] for name, value in spec.inputs.items()}
    constants["versions"] = _Versions(activations | inputs)
    return step.result(bound, outputs), Saved(activations, inputs, constants)


def backward_by_hand(step: Step, saved: Saved, cotangents: Any) -> Gradients:
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must be what forward returned, not {type(saved).__name__}.")
    arguments = step.convention.arguments
    with torch.no_grad():
        kept = environment(saved_spec(step), saved)
        saved.constants["versions"].check(saved)
        given, direct = _sorted_cotangents(step, cotangents)
        leaves, structures = backward.describe(given)
        rng = _replay_of(step, saved.constants)
        if (planned := step.as_planned(leaves, structures)) is not None:
            needed = [kept[value] for value in step.passes.saved]
            run = Run.of(step, needed, planned, rng)
        else:
            run, _ = backward.resume(step.resumer, kept, rng, given, step.dtype)
        grads = run.take(range(len(arguments.differentiable)))
        run.finish()
        for slot, source in enumerate(arguments.differentiable):
            if (extra := direct.get(source.position)) is not None:
                grads[slot] = extra if (own := grads[slot]) is None else own + extra
    unplaced = dict(enumerate(grads))

    def place(slot: int) -> Gradient:
        unplaced.pop(slot, None)
        return grads[slot]

    args, kwargs = _filled(saved.constants["call"], place)
    return Gradients(
        args, kwargs, {arguments.differentiable[i].name: g for i, g in unplaced.items()}
    )


def _attributes(structure: Any) -> dict[str, Any]:
    inner = {n: _attributes(s) for n, s in structure.inner.items() if not isinstance(s, Layout)}
    return structure.attributes | inner


def _replay_of(step: Step, constants: Mapping[str, Any]) -> Replay:
    generators = [default_generator(each.device) for each in step.convention.arguments.generators]
    rng = Replay(generators, step.convention.settings, constants.get("floats", ()))
    for key, (slot, device, state) in constants["draws"].items():
        generator = torch.Generator(device)
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        rng.states[key] = slot, generator
    return rng


def _outline(thing: Any, slots: dict[int, int]) -> Any:
    """Returns a call's structure without its objects: a slot, None, or a node with children."""
    if isinstance(thing, Tensor):
        return slots.get(id(thing))
    if node := compat.pytree_node(thing):
        children, context = node.flatten_fn(thing)
        return (node.unflatten_fn, context), tuple(_outline(child, slots) for child in children)
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        fields = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
        return type(thing), (_outline(fields, slots),)
    return None


def _filled(outline: Any, place: Callable[[int], Gradient]) -> Any:
    """Rebuilds the structure that `_outline` recorded, with a gradient in each slot."""
    if not isinstance(outline, tuple):
        return None if outline is None else place(outline)
    kind, children = outline[0], [_filled(child, place) for child in outline[1]]
    if not isinstance(kind, type):
        return kind[0](children, kind[1])
    made: Any = object.__new__(kind)
    for name, child in children[0].items():
        object.__setattr__(made, name, child)
    return made


class _Marker(NamedTuple):
    """A placeholder for an output, or for an object of the call that is returned as it is."""

    number: int
    is_output: bool


class _Passthrough(Bound):
    """A stand-in for `bound` that holds only the sizes, and gives a marker for all else."""

    def __getitem__(self, position: Any) -> Any:
        return super().__getitem__(0) if position == -1 else _Marker(position, False)


def _sorted_cotangents(step: Step, cotangents: Any) -> tuple[list[Gradient], dict[int, Tensor]]:
    """Returns the cotangents of the differentiable outputs, and of the inputs that are returned."""
    returns = step.convention.returns
    shape = returns.build(
        _Passthrough([step.sized.values]), [_Marker(n, True) for n in returns.used], {}
    )
    by_marker: dict[_Marker, Tensor] = {}
    _match(shape, cotangents, "cotangents", by_marker)
    given = [by_marker.get(_Marker(number, True)) for number in returns.differentiable]
    for number, cotangent in zip(returns.differentiable, given, strict=True):
        structure = returns.outputs[number].structure
        layout = structure.layout if isinstance(structure, wrappers.Wrapper) else structure
        expected = layout.shape, layout.dtype
        if cotangent is not None and (cotangent.shape, cotangent.dtype) != expected:
            raise ValueError(f"A cotangent is {Layout.of(cotangent)}, but its output is {layout}.")
    direct = {m.number: tensor for m, tensor in by_marker.items() if not m.is_output}
    for update in step.convention.effects.updates:
        if update.has_history and update.position in direct:
            slot = returns.differentiable.index(update.output)
            given[slot] = direct.pop(update.position)
    return given, direct


def _match(shape: Any, given: Any, path: str, by_marker: dict[_Marker, Tensor]) -> None:
    if given is None or objects.is_value(shape) or objects.is_opaque(shape):
        return
    if isinstance(shape, _Marker):
        if isinstance(given, Tensor):
            by_marker[shape] = by_marker[shape] + given if shape in by_marker else given
        elif shape.is_output:
            raise TypeError(f"{path} must be a tensor or None, not {type(given).__name__}.")
        return
    parts = objects.children(shape)
    if isinstance(shape, list | tuple):
        if not isinstance(given, Sequence) or len(given) != len(parts):
            raise ValueError(f"{path} must be a sequence of {len(parts)}, as the output is.")
    elif isinstance(given, Tensor) or not objects.children(given).keys() <= parts.keys():
        raise ValueError(f"{path} must be shaped like the output, which has {list(parts)}.")
    for key, item in objects.children(given).items():
        _match(parts[key], item, f"{path}[{key!r}]", by_marker)
