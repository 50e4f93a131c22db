"""All that follows a step's forward: backward, clipping and the optimizer, in one of three ways."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from tracesplit import compat
from tracesplit.errors import TraceSplitError
from tracesplit.ir.randomness import default_generator, restored_after
from tracesplit.kernels.devices import CPU
from tracesplit.kernels.host_memory import trim_if_grown
from tracesplit.kernels.storages import storages_of
from tracesplit.options import Way
from tracesplit.tracer.recording.autograd_nodes import ancestors
from tracesplit.training import optimizers
from tracesplit.training.forwards import Forward

_ROUNDING = 0.02
"""Two backwards may differ by this share of the norm, since some kernels add in any order."""


class Update:
    def __init__(
        self,
        optimizer: Optimizer,
        parameters: Sequence[Tensor],
        max_norm: float | None,
        forward: Forward,
    ) -> None:
        """`parameters` are the optimizer's, in the order in which their norms are added up."""
        self.optimizer, self.parameters, self.training = optimizer, parameters, forward.training
        self.max_norm, self.forward = max_norm, forward
        self.norm: Tensor | None = None
        self.stepped = 0
        """The number of parameters that the optimizer has been given."""
        self.batch: list[Tensor] = []
        self.batch_bytes = 0
        self.norms: dict[int, Tensor] = {}
        """The norm of each gradient in the running backward, by its parameter's id."""

    def run(self, loss: Tensor, can_split: bool) -> None:
        """With `can_split`, the optimizer may be called for some parameters at a time."""
        if self.forward.way is Way.AFTER_BACKWARD:
            loss.backward()
            if self.max_norm is not None:
                self.norm = clip_grad_norm_(self.parameters, self.max_norm)
            self._step_after_backward(can_split)
        else:
            if self.forward.way is Way.IN_SECOND_BACKWARD:
                self._measure(loss)
            optimizers.step_without_gradients(self.optimizer, lambda: self._step_early(loss))
        self.forward.end()

    def _with_gradients(self) -> list[Tensor]:
        return [each for each in self.parameters if each.grad is not None]

    def _workspace(self, parameters: Sequence[Tensor]) -> int:
        return sum(self.training.workspaces.get(id(each), 0) for each in parameters)

    def _step_after_backward(self, can_split: bool) -> None:
        parameters, spare = self._with_gradients(), self.forward.spare()
        if not parameters or not can_split or self.training.eager_workspace <= spare:
            if parameters:
                self.forward.make_room(parameters[0].device, self.training.eager_workspace)
            self.stepped = len(parameters)
            self.optimizer.step()
            return

        def in_batches() -> None:
            with optimizers.without_gradients(self.parameters) as gradients:
                for each, gradient in gradients.items():
                    if self.batch and self.batch_bytes + self._workspace([each]) > spare:
                        self._step_batch()
                    each.grad = gradient
                    self.batch.append(each)
                    self.batch_bytes += self._workspace([each])
                self._step_batch()

        compat.as_one_step(self.optimizer, in_batches)

    def _step_batch(self) -> None:
        """Steps the parameters that have been waiting, and frees their gradients."""
        batch, self.batch, self.batch_bytes = self.batch, [], 0
        if not batch:
            return
        self.forward.make_room(batch[0].device, self._workspace(batch))
        if self.forward.way is Way.IN_SECOND_BACKWARD:
            assert self.max_norm is not None and self.norm is not None
            self._note_norms([] if self.forward.is_repeatable else batch)
            clip_grads_with_norm_(batch, self.max_norm, self.norm)
        self.stepped += len(batch)
        optimizers.step_only(self.optimizer, batch)
        for each in batch:
            each.grad = None
        trim_if_grown()

    def _note_norms(self, parameters: Sequence[Tensor]) -> None:
        """torch's total norm is the norm of all gradients' norms, grouped by device and dtype."""
        for each in parameters:
            assert each.grad is not None
            self.norms[id(each)] = get_total_norm([each.grad]).to(each.grad.dtype)

    def _total_norm(self) -> Tensor:
        norms, self.norms = self.norms, {}
        return get_total_norm([norms[id(each)] for each in self.parameters if id(each) in norms])

    def _measure(self, loss: Tensor) -> None:
        """Runs a first backward, which leaves nothing behind but the norm."""

        def measure(parameter: Tensor) -> None:
            self._note_norms([parameter])
            parameter.grad = None

        tensors = list(_leaves_of(loss))
        generators = [*map(default_generator, {CPU, loss.device})]
        with optimizers.without_gradients(tensors), restored_after(generators):
            self._backward(loss, measure, retains=True)
            self._note_norms(self._with_gradients())
            for each in tensors:
                each.grad = None
        self.norm = self._total_norm()

    def _step_early(self, loss: Tensor) -> None:
        self._backward(loss, self._add_to_batch, retains=False)
        self._step_batch()
        for each in self._with_gradients():
            self._add_to_batch(each)
        self._step_batch()
        if self.norm is not None and not self.forward.is_repeatable:
            first, second = (float(norm) for norm in (self.norm, self._total_norm()))
            if math.isfinite(first) and not math.isclose(first, second, rel_tol=_ROUNDING):
                raise TraceSplitError(
                    f"Two backwards gave gradients with the norms {first:.4g} and {second:.4g}, so "
                    "some custom backward cannot run twice. Raise the budget until all gradients "
                    "fit, or do not clip."
                )

    def _add_to_batch(self, parameter: Tensor) -> None:
        self.batch.append(parameter)
        assert parameter.grad is not None
        held = sum(each.nbytes() for each in storages_of([parameter.grad]))
        self.batch_bytes += held + self._workspace([parameter])
        if self.batch_bytes > self.training.batch:
            self._step_batch()

    def _backward(self, loss: Tensor, use: Callable[[Tensor], None], retains: bool) -> None:
        """Runs backward, and calls `use` on each parameter that it is done with.

        A node's hook runs after any hook that the user has put on the parameter. A reentrant
        checkpoint runs a backward of its own, which delivers only a part of a gradient.
        """
        outer: list[int] = []

        def hook(parameter: Tensor, *gradients: object) -> None:
            if compat.backward_id() == outer[0] and parameter.grad is not None:
                with compat.no_dispatch_modes():
                    use(parameter)

        with torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as hooks:
            root = get_gradient_edge(loss).node
            hooks.enter_context(root.register_prehook(lambda _: outer.append(compat.backward_id())))
            for weight, node in _leaves_of(loss).items():
                if id(weight) in self.training.workspaces and self.forward.is_final(weight):
                    hooks.enter_context(node.register_hook(functools.partial(hook, weight)))
            loss.backward(retain_graph=retains)


def _leaves_of(loss: Tensor) -> dict[Tensor, Any]:
    """Maps each tensor that gets a gradient from the loss to the node that stores that gradient."""
    nodes = ancestors([get_gradient_edge(loss).node])
    return {node.variable: node for node in nodes if compat.is_leaf_node(node)}
