"""Makes each real tensor an input of the trace when the program first uses it.

Nothing is swapped inside the user's objects. The program runs on its own arguments and parameters,
and each real tensor is replaced by its stand-in, a hollow tensor, on the way into a torch function.
A result that the program casts to a subclass gets a *disguise*, an instance which is swapped too.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tracesplit import compat
from tracesplit.errors import Untraceable
from tracesplit.ir import Layout, Value, primitives
from tracesplit.ir.randomness import default_generator
from tracesplit.tracer.hollow import Hollow, hollow, layout_of
from tracesplit.tracer.python.guards import Question
from tracesplit.tracer.python.nodes import StateNode
from tracesplit.tracer.python.snapshot import Snapshot
from tracesplit.tracer.recording import wrappers
from tracesplit.tracer.recording.storages import Storages
from tracesplit.tracer.symbols.table import Symbols

UNKNOWN = (
    "The program uses a tensor that was made out of the tracer's sight, as by "
    "nn.Parameter or DLPack, or that it found in a way that cannot be followed. Pass it in as an "
    "argument"
)


@dataclass(eq=False)
class Input:
    node: StateNode
    """The place of the real tensor in the snapshot."""
    stand_in: Tensor
    """The stand-in tensor."""
    values: tuple[Value, ...]
    """The input's value, or the values of a subclass's inner tensors."""
    layout: Layout
    edge: GradientEdge | None
    version: int
    """The stand-in's version before the program wrote to it."""
    offset_matters: bool = False
    """Whether the trace depends on the storage offset, so that the guard must check it."""
    is_literal: bool = False
    """Whether the program made the tensor from Python data, as with `torch.tensor`."""
    is_viewed: bool = False
    """Whether forward takes a view of the input."""
    is_operand: bool = False
    """Whether forward passes the input itself to an op that is not a view."""

    @property
    def is_plain(self) -> bool:
        return isinstance(self.stand_in, Hollow)


class _WithHistory(torch.autograd.Function):
    """Makes a stand-in a non-leaf, as its real tensor is, so that in-place ops accept it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, stand_in: list[Tensor]) -> Tensor:
        return stand_in[0]


class Inputs:
    def __init__(self, snapshot: Snapshot, device: torch.device | None, symbols: Symbols) -> None:
        self.symbols = symbols
        self.snapshot: Snapshot | None = snapshot
        self.device, self.backward_id = device, compat.backward_id()
        self.storages = Storages()
        self.by_real: dict[int, Input] = {}
        self.by_stand_in: dict[int, Input] = {}
        self.generators: list[tuple[torch.Generator, StateNode | None]] = []
        """Each generator with its place in the snapshot, or with None if the call creates it."""
        self._nodes: dict[Value, StateNode] = {}
        self.questions: set[Question] = set()
        self._remembered: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        """Each disguise with its stand-in, by its id. After `close`, each real tensor too."""
        self._originals: dict[int, weakref.ref[Tensor]] = {}
        self.disguises: list[Tensor] = []
        self.sealed: list[tuple[range, list[weakref.ref[Tensor]]]] = []
        """The nodes of each reentrant checkpoint, by their sequence numbers, and its outputs."""
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}

    def close(self) -> None:
        """Drops the real objects. A backward that is traced later cannot add inputs."""
        self.snapshot = None
        self._remembered |= {
            k: (weakref.ref(i.node.thing), i.stand_in) for k, i in self.by_real.items()
        }
        self._originals = {id(stand_in): real for real, stand_in in self._remembered.values()}
        self.by_real, self.by_stand_in, self._nodes = {}, {}, {}
        self.questions = set()
        self.generators = [(g, None) for g, _ in self.generators]

    def swap(self, tensor: Tensor, is_from_cpp: bool = False) -> Tensor:
        """Returns the tensor's stand-in, and adds an input if the tensor is new to the trace."""
        if type(tensor) is Hollow:
            return tensor if is_from_cpp else self.outside_checkpoints(tensor)
        if known := self.by_real.get(id(tensor)):
            return known.stand_in
        if (remembered := self._remembered.get(id(tensor))) and remembered[0]() is tensor:
            if is_from_cpp and remembered[1].grad_fn is not None and torch.is_grad_enabled():
                raise Untraceable("The program uses a tensor subclass with torch functions off")
            return remembered[1] if is_from_cpp else self.outside_checkpoints(remembered[1])
        if compat.is_batched(tensor):
            inner = compat.unwrapped(tensor)
            stand_in = self.swap(inner)
            if stand_in is inner:
                return tensor
            return compat.add_batch_dim(stand_in, *compat.batch_position(tensor))
        if compat.is_transformed(tensor):
            return tensor
        if compat.is_wrapper_subclass(tensor) and not tensor.is_nested:
            node = self.snapshot.find(tensor) if self.snapshot else None
            return tensor if node is None else self._add(node).stand_in
        return self._add(self._locate(tensor, is_from_cpp)).stand_in

    def seal(self, nodes: range, outputs: list[Tensor]) -> None:
        self.sealed.append((nodes, [weakref.ref(self.stand_in_of(each)) for each in outputs]))

    def outside_checkpoints(self, tensor: Tensor) -> Tensor:
        """Detaches a tensor that has left a reentrant checkpoint other than as an output.

        Eager runs such a region without gradients, so a loss that is stored on the way has none.
        """
        if not self.sealed or tensor.grad_fn is None or compat.backward_id() != self.backward_id:
            return tensor
        number = compat.node_number(tensor.grad_fn)
        for nodes, outputs in self.sealed:
            if number in nodes and all(each() is not tensor for each in outputs):
                if id(tensor) not in self._detached:
                    self._detached[id(tensor)] = tensor, tensor.detach()
                return self._detached[id(tensor)][1]
        return tensor

    def disguised(self, stand_in: Tensor, kind: type) -> Tensor:
        """Returns an instance of a subclass, which is swapped for the stand-in as an input is."""
        if compat.intercepts_ops(kind):
            raise Untraceable(f"The program makes a {kind.__name__} with as_subclass")
        with compat.no_dispatch():
            disguise = compat.make_subclass(kind, stand_in)
        self.disguises.append(disguise)
        self._remembered[id(disguise)] = weakref.ref(disguise), stand_in
        self._originals[id(stand_in)] = weakref.ref(disguise)
        return disguise

    def literal(self, tensor: Tensor) -> Tensor:
        """Returns the stand-in of a tensor that the program has just made from Python data."""
        if type(tensor) is Hollow:
            return tensor
        if self.snapshot is None:
            raise Untraceable("A backward makes a tensor from Python data. Use torch.full")
        is_borrowed = not tensor.untyped_storage().resizable()
        kept = primitives.copy_storage(tensor) if is_borrowed else tensor
        added = self._add(self.snapshot.hold(kept, "literal"))
        added.is_literal = True
        return added.stand_in

    def stand_in_of(self, tensor: Tensor) -> Tensor:
        """Returns the stand-in of an input or a disguise, and any other tensor as it is."""
        known = self.by_real.get(id(tensor))
        return known.stand_in if known else self._remembered.get(id(tensor), (None, tensor))[1]

    def original(self, tensor: Any) -> Any:
        """Returns the real tensor behind a stand-in, and anything else as it is."""
        if known := self.by_stand_in.get(id(tensor)):
            return known.node.thing
        real = self._originals.get(id(tensor), lambda: None)()
        return tensor if real is None else real

    def guard_offset(self, value: Value | None) -> None:
        for each in self.by_real.values():
            each.offset_matters |= value in each.values

    def real(self, value: Value) -> Tensor:
        return self._nodes[value].thing

    def generator_slot(self, generator: torch.Generator, is_seeded: bool = False) -> int:
        """Returns the generator's position in `generators`, and adds it if it is new."""
        key = compat.identity(generator)
        for slot, (known, _) in enumerate(self.generators):
            if compat.identity(known) == key:
                return slot
        if self.snapshot is None:
            raise Untraceable("A backward draws from a new generator. Draw in forward")
        nodes = (n for n in self.snapshot.nodes if isinstance(n.thing, torch.Generator))
        node = next((n for n in nodes if compat.identity(n.thing) == key), None)
        if node is None and key == compat.identity(default_generator(generator.device)):
            node = self.snapshot.hold(default_generator(generator.device), "the default generator")
        if node is None and not is_seeded:
            raise Untraceable(
                "The program draws from a generator that it neither seeds nor finds among its "
                "arguments, attributes and globals. Pass the generator in as an argument"
            )
        self.generators.append((generator, node))
        return len(self.generators) - 1

    def _locate(self, tensor: Tensor, is_from_cpp: bool) -> StateNode:
        """Finds a tensor in the snapshot. Only C++, such as TorchScript, may bring in others."""
        if self.snapshot is None:
            raise Untraceable(
                "A backward uses a tensor from outside its forward. Save it with save_for_backward"
            )
        if node := self.snapshot.find(tensor):
            return node
        if is_from_cpp and tensor.layout == torch.strided:
            known = (n.thing for n in self.snapshot.nodes if issubclass(type(n.thing), Tensor))
            storages = (each.untyped_storage() for each in known if compat.is_ordinary(each))
            if all(storage is not tensor.untyped_storage() for storage in storages):
                return self.snapshot.hold(tensor, "constant")
        raise Untraceable(UNKNOWN)

    def _add(self, node: StateNode) -> Input:
        real = node.thing
        _check_supported(real, node.path)
        with compat.no_transforms(), torch.inference_mode(False), torch.enable_grad():
            if compat.is_wrapper_subclass(real):
                leaves, structure = wrappers.flatten(real)
                stand_ins = [self.swap(leaf) for leaf in leaves]
                values = tuple(self.storages.slot(stand_in).value for stand_in in stand_ins)
                with torch.no_grad():
                    stand_in = wrappers.unflatten(structure, iter(stand_ins))
            else:
                stand_in, span = self._hollow_like(node)
                values = (self.storages.add(stand_in, node.path, span, is_input=True),)
                self._nodes[values[0]] = node
            if not real.is_leaf:
                with compat.no_dispatch_modes():
                    anchor = torch.empty(0, requires_grad=True, device="cpu")
                stand_in = compat.direct_apply(_WithHistory)(anchor, [stand_in])
            else:
                stand_in.requires_grad = real.requires_grad
                if real.requires_grad and real.grad_dtype is not real.dtype:
                    stand_in.grad_dtype = real.grad_dtype
            edge = get_gradient_edge(stand_in) if real.requires_grad else None
        added = Input(node, stand_in, values, layout_of(stand_in), edge, compat.version(stand_in))
        self.by_real[id(real)] = self.by_stand_in[id(stand_in)] = added
        return added

    def _hollow_like(self, node: StateNode) -> tuple[Tensor, int]:
        """Returns a hollow tensor like the node's, and the bytes that it spans."""
        real, layout = node.thing, Layout.of(node.thing)
        if real.is_meta and self.device is not None:
            layout = layout._replace(device=self.device)
        nbytes = max(real.untyped_storage().nbytes(), layout.span)
        if _may_change_shape(node):
            layout = self.symbols.layout(node.path, layout)
            nbytes = nbytes if type(layout.span) is int else layout.span
        return hollow(layout, nbytes, real.storage_offset()), layout.span


def _may_change_shape(node: StateNode) -> bool:
    """Returns whether the tensor's sizes may become symbols.

    Parameters and constants keep theirs. So does a tensor inside a subclass, whose outer shape
    would not follow.
    """
    holder = node.parent and node.parent.parent
    is_inner = holder is not None and isinstance(holder.thing, Tensor)
    return bool(holder) and not is_inner and not isinstance(node.thing, torch.nn.Parameter)


def _check_supported(tensor: Tensor, path: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Untraceable(f"{path} is a sparse, nested or quantized tensor. Pass a dense one")
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise Untraceable(f"{path} belongs to a lazy module. Call the model once before compiling")
    if compat.intercepts_ops(kind) and not compat.is_wrapper_subclass(tensor):
        raise Untraceable(
            f"{path} is a {kind.__name__}, a tensor subclass without __tensor_flatten__. "
            "Pass .as_subclass(torch.Tensor), or define that method"
        )


def overrides_functions(kind: type) -> bool:
    """Returns whether a tensor subclass acts in `__torch_function__`, and only there."""
    if kind is Tensor or not issubclass(kind, Tensor) or compat.intercepts_ops(kind):
        return False
    return kind.__torch_function__ is not compat.disabled_torch_function
