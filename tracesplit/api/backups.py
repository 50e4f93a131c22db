"""What `verify` must know of a call: the tensors that get gradients, and how to undo a step."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from tracesplit import compat, kernels
from tracesplit.compat import pytree
from tracesplit.errors import TraceSplitError
from tracesplit.ir import primitives
from tracesplit.ir.randomness import default_generator, restored_after
from tracesplit.kernels.devices import CPU
from tracesplit.tracer import Call, Program
from tracesplit.tracer.python import effects, objects
from tracesplit.tracer.python.nodes import Kind
from tracesplit.tracer.python.observer import Observer
from tracesplit.tracer.python.snapshot import Snapshot


class StateBackup(Protocol):
    devices: tuple[torch.device, ...]
    sources: dict[str, Tensor]
    """The tensors that require a gradient, by name."""
    generators: list[torch.Generator]
    given: set[int]
    """The ids of what existed before the call."""
    dtypes: set[torch.dtype]

    def restored_after_step(
        self,
    ) -> contextlib.AbstractContextManager[tuple[Any, dict[str, Tensor]]]:
        """Yields the call's arguments and the inputs that it changes, and then undoes the step."""


class TracedBackup:
    """Learns from a trace what the call reads and changes."""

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
    def restored_after_step(self) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        changes, bound = self.convention.effects, self.bound
        copied = {update.position for update in changes.updates if update.has_history}
        sources = [s for s in self.convention.arguments.plain if s.values[0] in changes.mutated]
        changed = {s.name: bound[s.position] for s in sources if s.position not in copied}
        state = [(kind, bound[position]) for kind, position in changes.sites]
        backups = [_TensorBackup(tensor) for tensor in changed.values()]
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
        return (call.args, call.kwargs)
    if not copies.keys() <= set(map(id, pytree.tree_leaves((call.args, call.kwargs)))):
        raise TraceSplitError("verify cannot undo an in-place op that gives a buffer a gradient.")
    return pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), (call.args, call.kwargs))


class _TensorBackup:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.memory, self.version = tensor, tensor.data, compat.version(tensor)
        self.contents = tensor.detach().clone()

    def restore(self) -> None:
        primitives.write_back(self.memory, self.contents, bump_version=False)
        self.tensor.data = self.memory
        compat.set_version(self.tensor, self.version)


class LiveBackup:
    """Runs one eager forward, and follows the state that its code names, as the tracer does."""

    wait_names: frozenset[str] = frozenset()
    refusal: Exception | None = None
    may_go_live, reentrant, ops = False, (), ()

    def __init__(self, call: Call) -> None:
        self.call, self.seen = call, 0
        self.backups: dict[str, _TensorBackup] = {}
        self.grads: list[tuple[Tensor, Tensor | None]] = []
        self.sources: dict[str, Tensor] = {}
        self.generators: list[torch.Generator] = []
        self.states: list[tuple[Any, Any]] = [(random.setstate, random.getstate())]
        if numpy := sys.modules.get("numpy.random"):
            self.states.append((numpy.set_state, numpy.get_state()))
        for generator in map(default_generator, [CPU, *compat.accelerators_in_use()]):
            self.states.append((generator.set_state, generator.get_state()))
        self.snapshot = Snapshot(call)
        self.note_state()
        observer = Observer(self.snapshot, self)
        following = contextlib.closing(observer.follower)
        with self.restored_after_step() as ((args, kwargs), _), following, observer.watching():
            call.function(*args, **kwargs)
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
            elif node.state is not None:
                self.states.append((lambda s, t=thing: objects.set_random_state(t, s), node.state))

    def note_tensor(self, path: str, tensor: Tensor) -> None:
        if tensor.requires_grad:
            self.sources[path] = tensor
        if tensor.requires_grad and tensor.is_leaf:
            self.grads.append((tensor, tensor.grad))
            if tensor.grad is not None and compat.is_ordinary(tensor.grad):
                self.backups[f"{path}.grad, as it was"] = _TensorBackup(tensor.grad)
        if compat.is_ordinary(tensor):
            self.backups[path] = _TensorBackup(tensor)

    @contextlib.contextmanager
    def restored_after_step(self) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        buffers = {name: b.tensor for name, b in self.backups.items() if name not in self.sources}
        try:
            yield (self.call.args, self.call.kwargs), buffers
        finally:
            effects.undo(self.snapshot)
            for put, state in self.states:
                put(state)
            with torch.no_grad(), compat.no_torch_function():
                for backup in self.backups.values():
                    backup.restore()
                for tensor, grad in self.grads:
                    tensor.grad = grad

    def refuse(self, problem: str) -> Any:
        """Ignores the refusal, since this run is eager's and no trace is kept."""

    def note_lists(self, things: list[Any]) -> None: ...

    def reseed(self, generator: torch.Generator) -> None: ...

    def note_waits(self, *event: Any) -> None: ...
