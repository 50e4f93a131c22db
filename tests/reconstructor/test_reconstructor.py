import weakref

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tracesplit
from tests.oracles import BUDGETS, assert_identical, mlp, on_cpu_only, rand
from tracesplit.ir import Value
from tracesplit.reconstructor.saved import proxify


def test_only_tensors_are_proxified():
    lengths = [2, 3]
    tree = proxify({"x": torch.ones(2), "dim": 1, "flag": True, "lengths": lengths})
    assert isinstance(tree.pop("x"), Value)
    assert tree == {"dim": 1, "flag": True, "lengths": lengths} and tree["flag"] is True


def test_constants_saved_by_a_function_reach_backward_unchanged():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim, flip, lengths):
            ctx.constants = dim, flip, lengths
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            dim, flip, lengths = ctx.constants
            assert (type(dim), flip, lengths) == (int, True, [1, 2])
            return torch.cat(grad.split(lengths, dim)[::-1], dim), None, None, None

    x, g = rand(2, 3), torch.randn(2, 3)
    split = tracesplit.split(lambda x: Scale.apply(x, 1, True, [1, 2]), (x,))
    _, saved = split.forward(x)
    assert pytree.tree_leaves(saved) == []
    assert_identical(split.backward(saved, g).args[0], g.roll(-1, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat(2, 3),
        lambda x: x.expand(2, 8, 8) + 1,
        lambda x: x.sum(0),
        lambda x: x.mean(),
        lambda x: torch.cat([x, x]),
        lambda x: x[1:, ::2] + 1,
        on_cpu_only(lambda x: nn.functional.avg_pool2d(x[None], 2)),
    ],
)
def test_a_backward_that_needs_only_metadata_saves_nothing(function):
    leaf, fast = rand(8, 8), tracesplit.compile(function)
    x = leaf + 0
    output, reference = fast(x), weakref.ref(x)
    split = tracesplit.last_split(fast)
    assert split.saved_bytes == 0 and pytree.tree_leaves(split.forward(x)[1]) == []
    del x
    assert reference() is None
    expected = torch.autograd.grad(function(leaf).sum(), leaf)
    assert_identical(torch.autograd.grad(output.sum(), leaf), expected)


class Keyed:
    def __init__(self, values, keys, lengths):
        self.values, self.keys, self.lengths = values, keys, lengths

    def __getitem__(self, key):
        return self.values.split(self.lengths, 1)[self.keys.index(key)]


pytree.register_pytree_node(
    Keyed, lambda k: ([k.values], (k.keys, k.lengths)), lambda v, context: Keyed(v[0], *context)
)


def test_a_pytree_context_is_part_of_the_cache_key(traces):
    def function(keyed):
        return keyed["a"].sin().sum() + keyed["b"].cos().sum()

    fast, x = tracesplit.compile(function), rand(2, 5)
    for keys, lengths in [("ab", [2, 3]), ("ab", [2, 3]), ("ab", [1, 4]), ("ba", [2, 3])]:
        keyed = Keyed(x, list(keys), lengths)
        assert_identical(*(torch.autograd.grad(f(keyed), x) for f in (fast, function)))
    assert len(traces()) == 3


@BUDGETS
def test_the_passes_run_by_hand_on_a_copied_pytree(budget):
    model, x, g = mlp(), rand(128, 64), torch.randn(128, 64)
    split = tracesplit.split(model, (x,), budget=budget)
    torch.manual_seed(1)
    output, saved = split.forward(x)
    held = sum(t.untyped_storage().nbytes() for t in saved.activations.values())
    assert held == split.saved_bytes == sum(value.nbytes for value in split.saved_values)
    assert saved.inputs["0.weight"] is model[0].weight
    moved = pytree.tree_map(lambda t: t.mT.contiguous().mT if t.dim() > 1 else t.clone(), saved)
    gradients = split.backward(moved, g)
    torch.manual_seed(1)
    expected = model(x)
    expected.backward(g)
    assert_identical((output, gradients.args), (expected.detach(), (x.grad,)))
    assert_identical(
        sorted(gradients.captured.items()), sorted((n, p.grad) for n, p in model.named_parameters())
    )
    moved.inputs["0.weight"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"0\.weight"):
        split.backward(moved, g)
    with pytest.raises(tracesplit.TraceError, match="shape"):
        split.forward(rand(3, 64))


def test_gradients_are_shaped_like_the_call():
    def function(pair, n, *, extra):
        return {"a": pair[0].sin() * n, "b": extra["k"].exp(), "same": pair[1]}

    args, kwargs = ([rand(3), torch.ones(3)], 2), {"extra": {"k": rand(3)}}
    split = tracesplit.split(function, args, kwargs)
    _, saved = split.forward(*args, **kwargs)
    grads = split.backward(saved, {"a": torch.ones(3), "b": None, "same": None})
    assert_identical(grads.args, ([args[0][0].detach().cos() * 2, None], None))
    assert grads.kwargs == {"extra": {"k": None}}


def test_traces_name_the_users_lines_and_keep_their_text_as_text():
    name = "a\nraise SystemExit('injected') #"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    fast = tracesplit.compile(lambda x: model(x).tanh())
    fast(rand(2, 4)).sum().backward()
    split = tracesplit.last_split(fast)
    assert "test_reconstructor.py" in str(split.forward_trace)
    for trace in (split.forward_trace, split.backward_trace):
        assert "\nraise" not in str(trace)
        compile(str(trace), "trace", "exec")


def test_by_hand_a_modules_own_hooks_run_and_changed_tensors_are_noticed():
    model, x = nn.utils.spectral_norm(nn.Linear(4, 4)), rand(2, 4)
    assert tracesplit.verify(tracesplit.compile(model), x)
    split = tracesplit.split(model, (x,))
    output, saved = split.forward(x)
    assert "weight_orig" in split.backward(saved, output).captured
    x.detach().zero_()
    with pytest.raises(tracesplit.TraceSplitError, match="inplace"):
        split.backward(saved, output)
