"""What `verify` must know of a call: the tensors that get gradients, and how to undo a step."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from tracesplit import _torch, kernels
from tracesplit._torch import pytree
from tracesplit.errors import TraceSplitError
from tracesplit.ir import primitives
from tracesplit.ir.randomness import default_generator, restored_after
from tracesplit.kernels.devices import CPU
from tracesplit.tracer import Call, Program
from tracesplit.tracer.observer import Observer
from tracesplit.tracer.state import effects, objects
from tracesplit.tracer.state.nodes import Kind
from tracesplit.tracer.state.snapshot import Snapshot


class Scene(Protocol):
    devices: tuple[torch.device, ...]
    sources: dict[str, Tensor]
    """What requires a gradient."""
    generators: list[torch.Generator]
    given: set[int]
    """The ids of what existed before the call."""
    dtypes: set[torch.dtype]

    def stepping(self) -> contextlib.AbstractContextManager[tuple[Any, dict[str, Tensor]]]:
        """Gives the arguments and the inputs that the call changes, and then undoes all it did."""


class TracedScene:
    def __init__(self, call: Call, program: Program) -> None:
        self.call, self.convention = call, program.convention
        self.bound = bound = program.convention.bind(call)
        arguments, ops = program.convention.arguments, program.forward.forward
        self.devices = kernels.devices_of(ops)
        self.sources = {source.name: bound[source.position] for source in arguments.differentiable}
        self.generators = [bound[at] for at, _ in arguments.generators if at is not None]
        self.given = set(map(id, bound))
        self.dtypes = {value.layout.dtype for op in ops for value in op.defines}

    @contextlib.contextmanager
    def stepping(self) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        changes, bound = self.convention.effects, self.bound
        copied = {update.position for update in changes.updates if update.has_history}
        sources = [s for s in self.convention.arguments.plain if s.values[0] in changes.mutated]
        changed = {s.name: bound[s.position] for s in sources if s.position not in copied}
        state = [(kind, bound[position]) for kind, position in changes.sites]
        backups = [_Backup(tensor) for tensor in changed.values()]
        before = [(kind, thing, effects.read(kind, thing)) for kind, thing in state]
        try:
            with restored_after([*map(default_generator, self.devices), *self.generators]):
                yield _with_copies(self.call, [bound[position] for position in copied]), changed
        finally:
            for kind, thing, contents in before:
                effects.restore(kind, thing, contents)
            for position, flag in changes.flags:
                bound[position].requires_grad_(not flag)
            for backup in backups:
                backup.restore()


def _with_copies(call: Call, tensors: list[Tensor]) -> Any:
    """Gradient history cannot be put back, so arguments that would get new history are copied."""
    copies = {id(tensor): tensor.clone() for tensor in tensors}
    if not copies:
        return call[:2]
    if not copies.keys() <= set(map(id, pytree.tree_leaves(call[:2]))):
        raise TraceSplitError("verify cannot undo an in-place op that gives a buffer a gradient.")
    return pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), call[:2])


class _Backup:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.memory, self.version = tensor, tensor.data, _torch.version(tensor)
        self.contents = tensor.detach().clone()

    def restore(self) -> None:
        primitives.write_back(self.memory, self.contents, bump_version=False)
        self.tensor.data = self.memory
        _torch.set_version(self.tensor, self.version)


class LiveScene:
    """Runs one eager forward, and follows the state that its code names, as the tracer does."""

    wait_names: frozenset[str] = frozenset()
    refusal: Exception | None = None

    def __init__(self, call: Call) -> None:
        self.call, self.seen = call, 0
        self.backups: dict[str, _Backup] = {}
        self.grads: list[tuple[Tensor, Tensor | None]] = []
        self.sources: dict[str, Tensor] = {}
        self.generators: list[torch.Generator] = []
        self.states: list[tuple[Any, Any]] = [(random.setstate, random.getstate())]
        if numpy := sys.modules.get("numpy.random"):
            self.states.append((numpy.set_state, numpy.get_state()))
        for generator in map(default_generator, [CPU, *_torch.accelerators_in_use()]):
            self.states.append((generator.set_state, generator.get_state()))
        self.snapshot = Snapshot(call)
        self.note_state()
        observer = Observer(self.snapshot, self)
        following = contextlib.closing(observer.follower)
        with self.stepping() as ((args, kwargs), _), following, observer.watching():
            call[2](*args, **kwargs)
        things = [node.thing for node in self.snapshot.nodes]
        tensors = [thing for thing in things if isinstance(thing, Tensor)]
        self.devices = tuple({t.device for t in tensors if t.device != CPU}) or (CPU,)
        self.given, self.dtypes = set(map(id, things)), {tensor.dtype for tensor in tensors}

    def note_state(self) -> None:
        """The snapshot has grown, and the code that names its new objects has not run yet."""
        nodes, self.seen = self.snapshot.nodes[self.seen :], len(self.snapshot.nodes)
        for node in (node for node in nodes if node.kind is Kind.OBJECT):
            thing = node.thing
            if isinstance(thing, Tensor):
                self.note_tensor(node.path, thing)
            elif isinstance(thing, torch.Generator):
                self.generators.append(thing)
                self.states.append((thing.set_state, thing.get_state()))
            elif isinstance(thing, random.Random):
                self.states.append((thing.setstate, thing.getstate()))
            elif node.state is not None:
                self.states.append((lambda s, t=thing: objects.set_numpy_state(t, s), node.state))

    def note_tensor(self, path: str, tensor: Tensor) -> None:
        if tensor.requires_grad:
            self.sources[path] = tensor
        if tensor.requires_grad and tensor.is_leaf:
            self.grads.append((tensor, tensor.grad))
            if tensor.grad is not None and _torch.is_ordinary(tensor.grad):
                self.backups[f"{path}.grad, as it was"] = _Backup(tensor.grad)
        if _torch.is_ordinary(tensor):
            self.backups[path] = _Backup(tensor)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        buffers = {name: b.tensor for name, b in self.backups.items() if name not in self.sources}
        try:
            yield self.call[:2], buffers
        finally:
            effects.undo(self.snapshot)
            for put, state in self.states:
                put(state)
            with torch.no_grad(), _torch.no_torch_function():
                for backup in self.backups.values():
                    backup.restore()
                for tensor, grad in self.grads:
                    tensor.grad = grad

    def refuse(self, problem: str) -> Any:
        """What a trace cannot do is no problem here."""

    def note_lists(self, things: list[Any]) -> None: ...

    def reseed(self, generator: torch.Generator) -> None: ...

    def note_waits(self, *event: Any) -> None: ...
