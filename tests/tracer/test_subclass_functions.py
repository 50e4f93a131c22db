"""Tensor subclasses that override only `__torch_function__`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracesplit
from tests.oracles import BUDGETS, assert_identical, rand, same_story


class Scaled(nn.Parameter):
    """A weight that `linear` multiplies by an attribute, and that `mm` must never see."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        assert getattr(func, "__name__", "").partition(".")[0] not in ("mm", "addmm")
        return result * args[1].scale if func is F.linear else result


class Tagged(torch.Tensor):
    """Its results are of its class too, and their `sin` is doubled."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is torch.Tensor.sin else result


@BUDGETS
def test_a_weight_that_changes_what_a_function_does(budget):
    def story(wrap):
        model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU())
        for layer in model[::2]:
            layer.weight = Scaled(layer.weight.data)
        run, seen = wrap(model), []
        for rows, scale in ((64, 2.0), (48, 2.0), (56, 2.0), (56, 3.0)):
            model[0].weight.scale = model[2].weight.scale = scale
            (loss := run(torch.randn(rows, 32)).square().mean()).backward()
            seen.append(loss)
        return seen, [weight.grad for weight in model.parameters()]

    same_story(story, budget, ["traced"])


@BUDGETS
def test_results_keep_the_class_and_their_attributes(budget, traces):
    def story(wrap):
        def function(x):
            hidden = (x @ weight).sin().tanh_()
            hidden.note = type(hidden).__name__, isinstance(x + 1, Tagged)
            return hidden, hidden, hidden.as_subclass(torch.Tensor).sin().sum()

        run, weight, seen = wrap(function), rand(16, 16), []
        for rows in (8, 12, 20):
            hidden, again, loss = run(torch.randn(rows, 16).as_subclass(Tagged))
            (loss + hidden.sin().sum()).backward()
            seen += [hidden.as_subclass(torch.Tensor), type(hidden), type(loss), hidden.note]
            assert again is hidden
        return seen, weight.grad

    same_story(story, budget, ["traced"])
    assert len(traces()) == 2


def test_a_plain_tensor_and_a_subclass_get_a_trace_each():
    fast, x = tracesplit.compile(lambda x: x.sin(), mode="traced"), rand(4)
    for given, factor in ((x, 1), (x.as_subclass(Tagged), 2), (x, 1)):
        assert_identical(fast(given).as_subclass(torch.Tensor), x.sin() * factor)


@pytest.mark.filterwarnings("ignore:.*This call runs live")
@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("off", ["DisableTorchFunction", "DisableTorchFunctionSubclass"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_with_torch_functions_off(is_inside, off, is_leaf):
    def story(wrap):
        def function(x):
            x = x if is_leaf else x.cos()
            if not is_inside:
                return x.sin()
            with getattr(torch._C, off)():
                return x.sin()

        run, x = wrap(function), torch.randn(4).as_subclass(Tagged).requires_grad_()
        run(x).sum().backward()
        with getattr(torch._C, off)():
            run(x).sum().backward()
        return x.grad.as_subclass(torch.Tensor)

    same_story(story, None, ["auto"])


@pytest.mark.filterwarnings("ignore:.*This call runs live")
@pytest.mark.parametrize("forward", [torch.round, lambda x: x], ids=["new", "given"])
def test_a_custom_functions_result_keeps_its_class(forward):
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return grad

    def story(wrap):
        run = wrap(lambda x: Through.apply(x * weight).sin().as_subclass(torch.Tensor).sum())
        weight = rand(8)
        return torch.autograd.grad(run(torch.randn(8).as_subclass(Tagged)), weight)

    same_story(story, None, ["auto"])
