"""Real tensors become inputs as the program touches them.

Nothing is swapped inside the user's objects: the program runs on its own arguments and parameters,
and each real tensor is replaced by its hollow twin on the way into a torch function.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tracesplit import _torch
from tracesplit.errors import Untraceable
from tracesplit.ir import Layout, Value, primitives
from tracesplit.ir.randomness import default_generator
from tracesplit.tracer import wrappers
from tracesplit.tracer.hollow import Hollow, hollow, layout_of
from tracesplit.tracer.state.guards import Question
from tracesplit.tracer.state.nodes import Node
from tracesplit.tracer.state.snapshot import Snapshot
from tracesplit.tracer.storages import Storages
from tracesplit.tracer.symbols.table import Symbols

UNKNOWN = (
    "The program uses a tensor that was made out of the tracer's sight, as by as_subclass, "
    "nn.Parameter or DLPack, or that it found in a way that cannot be followed. Pass it in as an "
    "argument"
)


@dataclass(eq=False)
class Input:
    node: Node
    twin: Tensor
    values: tuple[Value, ...]
    """Its own value, or for a subclass those of its inner tensors."""
    layout: Layout
    edge: GradientEdge | None = None
    version: int = 0
    offset_matters: bool = False
    is_literal: bool = False
    is_viewed: bool = False
    is_operand: bool = False

    @property
    def is_plain(self) -> bool:
        return isinstance(self.twin, Hollow)


class _WithHistory(torch.autograd.Function):
    """Makes a twin a non-leaf, as its real tensor is, so that it can be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, twin: list[Tensor]) -> Tensor:
        return twin[0]


class Inputs:
    def __init__(self, snapshot: Snapshot, device: torch.device | None, symbols: Symbols) -> None:
        self.symbols = symbols
        self.snapshot: Snapshot | None = snapshot
        self.device = device
        self.storages = Storages()
        self.by_real: dict[int, Input] = {}
        self.by_twin: dict[int, Input] = {}
        self.generators: list[tuple[torch.Generator, Node | None]] = []
        """Each generator with its place in the state. It has none if the call creates it."""
        self._nodes: dict[Value, Node] = {}
        self.questions: set[Question] = set()
        self._remembered: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._originals: dict[int, weakref.ref[Tensor]] = {}

    def close(self) -> None:
        """Lets go of the real objects. A backward that is traced later can use no new ones."""
        self.snapshot = None
        self._remembered = {k: (weakref.ref(i.node.thing), i.twin) for k, i in self.by_real.items()}
        self._originals = {id(twin): real for real, twin in self._remembered.values()}
        self.by_real, self.by_twin, self._nodes = {}, {}, {}
        self.questions = set()
        self.generators = [(g, None) for g, _ in self.generators]

    def swap(self, tensor: Tensor, is_from_cpp: bool = False) -> Tensor:
        if type(tensor) is Hollow:
            return tensor
        if known := self.by_real.get(id(tensor)):
            return known.twin
        if (remembered := self._remembered.get(id(tensor))) and remembered[0]() is tensor:
            return remembered[1]
        if _torch.is_batched(tensor):
            inner = _torch.unwrapped(tensor)
            twin = self.swap(inner)
            if twin is inner:
                return tensor
            return _torch.add_batch_dim(twin, *_torch.batch_position(tensor))
        if _torch.is_transformed(tensor):
            return tensor
        if _torch.is_wrapper_subclass(tensor) and not tensor.is_nested:
            node = self.snapshot.find(tensor) if self.snapshot else None
            return tensor if node is None else self._add(node).twin
        return self._add(self._locate(tensor, is_from_cpp)).twin

    def literal(self, tensor: Tensor) -> Tensor:
        """The twin of a tensor that the program has just made from Python data."""
        if type(tensor) is Hollow:
            return tensor
        if self.snapshot is None:
            raise Untraceable("A backward makes a tensor from Python data. Use torch.full")
        is_borrowed = not tensor.untyped_storage().resizable()
        kept = primitives.copy_storage(tensor) if is_borrowed else tensor
        added = self._add(self.snapshot.hold(kept, "literal"))
        added.is_literal = True
        return added.twin

    def original(self, tensor: Any) -> Any:
        if known := self.by_twin.get(id(tensor)):
            return known.node.thing
        real = self._originals.get(id(tensor), lambda: None)()
        return tensor if real is None else real

    def guard_offset(self, value: Value | None) -> None:
        for each in self.by_real.values():
            each.offset_matters |= value in each.values

    def real(self, value: Value) -> Tensor:
        return self._nodes[value].thing

    def real_generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self.generators]

    def generator_slot(self, generator: torch.Generator, is_seeded: bool = False) -> int:
        key = _torch.identity(generator)
        for slot, (known, _) in enumerate(self.generators):
            if _torch.identity(known) == key:
                return slot
        if self.snapshot is None:
            raise Untraceable("A backward draws from a new generator. Draw in forward")
        nodes = (n for n in self.snapshot.nodes if isinstance(n.thing, torch.Generator))
        node = next((n for n in nodes if _torch.identity(n.thing) == key), None)
        if node is None and key == _torch.identity(default_generator(generator.device)):
            node = self.snapshot.hold(default_generator(generator.device), "the default generator")
        if node is None and not is_seeded:
            raise Untraceable(
                "The program draws from a generator that it neither seeds nor finds among its "
                "arguments, attributes and globals. Pass the generator in as an argument"
            )
        self.generators.append((generator, node))
        return len(self.generators) - 1

    def _locate(self, tensor: Tensor, is_from_cpp: bool) -> Node:
        """C++ has constants of its own, as TorchScript does. Python's are all in the snapshot."""
        if self.snapshot is None:
            raise Untraceable(
                "A backward uses a tensor from outside its forward. Save it with save_for_backward"
            )
        if node := self.snapshot.find(tensor):
            return node
        if is_from_cpp and tensor.layout == torch.strided:
            known = (n.thing for n in self.snapshot.nodes if issubclass(type(n.thing), Tensor))
            storages = (each.untyped_storage() for each in known if _torch.is_ordinary(each))
            if all(storage is not tensor.untyped_storage() for storage in storages):
                return self.snapshot.hold(tensor, "constant")
        raise Untraceable(UNKNOWN)

    def _add(self, node: Node) -> Input:
        real = node.thing
        _check_supported(real, node.path)
        with _torch.no_transforms(), torch.inference_mode(False), torch.enable_grad():
            if _torch.is_wrapper_subclass(real):
                leaves, structure = wrappers.flatten(real)
                twins = [self.swap(leaf) for leaf in leaves]
                values = tuple(self.storages.slot(twin).value for twin in twins)
                with torch.no_grad():
                    twin = wrappers.unflatten(structure, iter(twins))
            else:
                layout = Layout.of(real)
                if real.is_meta and self.device is not None:
                    layout = layout._replace(device=self.device)
                offset = real.storage_offset()
                nbytes = max(real.untyped_storage().nbytes(), layout.span)
                if _may_change_shape(node):
                    layout = self.symbols.layout(node.path, layout)
                    nbytes = nbytes if type(layout.span) is int else layout.span
                twin = hollow(layout, nbytes, offset)
                values = (self.storages.add(twin, node.path, layout.span, is_input=True),)
                self._nodes[values[0]] = node
            if not real.is_leaf:
                with _torch.no_dispatch_modes():
                    anchor = torch.empty(0, requires_grad=True, device="cpu")
                twin = _torch.direct_apply(_WithHistory)(anchor, [twin])
            else:
                twin.requires_grad = real.requires_grad
                if real.requires_grad and real.grad_dtype is not real.dtype:
                    twin.grad_dtype = real.grad_dtype
            edge = get_gradient_edge(twin) if real.requires_grad else None
        added = Input(node, twin, values, layout_of(twin), edge, _torch.version(twin))
        self.by_real[id(real)] = self.by_twin[id(twin)] = added
        return added


def _may_change_shape(node: Node) -> bool:
    """Not weights, constants, or what is inside another tensor, whose shape would not follow."""
    holder = node.parent and node.parent.parent
    is_inner = holder is not None and isinstance(holder.thing, Tensor)
    return bool(holder) and not is_inner and not isinstance(node.thing, torch.nn.Parameter)


def _check_supported(tensor: Tensor, path: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Untraceable(f"{path} is a sparse, nested or quantized tensor. Pass a dense one")
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise Untraceable(f"{path} belongs to a lazy module. Call the model once before compiling")
    is_passive = kind.__torch_function__ is _torch.disabled_torch_function or kind is Tensor
    if not _torch.is_wrapper_subclass(tensor) and (not is_passive or _torch.intercepts_ops(tensor)):
        raise Untraceable(
            f"{path} is a {kind.__name__}, a tensor subclass without __tensor_flatten__. "
            "Pass .as_subclass(torch.Tensor), or define that method"
        )
