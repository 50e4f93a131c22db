"""What an update needs to know of the forward that has run. A live one is a `LiveStepping`."""

import math
from typing import Protocol

import torch
from torch import Tensor

from tracesplit import compat
from tracesplit.kernels.storages import storages_of
from tracesplit.limits import Limit
from tracesplit.options import Training, Way
from tracesplit.planner.stepping import way_of
from tracesplit.runtime.step import Step
from tracesplit.tracer import Call
from tracesplit.tracer.python import fields


class Forward(Protocol):
    way: Way
    training: Training
    is_repeatable: bool
    """Whether a second backward is known to give the gradients of the first."""

    def is_final(self, weight: Tensor) -> bool:
        """Whether nothing will read the weight again, once autograd has delivered its gradient."""

    def spare(self) -> float:
        """Returns the bytes that the optimizer's temporaries may take once backward has ended."""

    def make_room(self, device: torch.device, nbytes: int) -> None:
        """The optimizer is about to take these bytes."""

    def end(self) -> None:
        """The step is over."""


class PlainForward:
    """A forward with no budget, after which the step is the loop by hand."""

    is_repeatable = True

    def __init__(self, training: Training) -> None:
        self.way, self.training = Way.AFTER_BACKWARD, training

    def is_final(self, weight: Tensor) -> bool:
        return False

    def spare(self) -> float:
        return math.inf

    def make_room(self, device: torch.device, nbytes: int) -> None:
        """A plan has the room already, and a step with no budget needs none."""

    def end(self) -> None:
        """Only a live call has figures to complete."""


class TracedForward(PlainForward):
    def __init__(self, step: Step, training: Training, budget: Limit | None, call: Call) -> None:
        self.way, self.training, self.step, self.budget = way_of(step.joint), training, step, budget
        with compat.no_torch_function():
            arguments = fields.arguments_in(call.args, call.kwargs)
            others = [each for each in arguments if id(each) not in training.workspaces]
            self.given = set(storages_of(others))
        """An argument may be an alias of a weight, although the traced one was not."""

    def is_final(self, weight: Tensor) -> bool:
        stepping = self.step.joint.stepping
        assert stepping is not None
        return id(weight) not in stepping.late and self.given.isdisjoint(storages_of([weight]))

    def spare(self) -> float:
        target = self.budget.at(self.step.eager_peak).target if self.budget else 0
        return max(target, self.step.peak) - self.step.left
