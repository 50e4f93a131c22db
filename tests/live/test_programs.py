"""What no trace can hold gives eager's results in a live call, inside the budget."""

import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import tracesplit
from benchmarks.raw_kernels import raw
from tests.live.steps import ROWS, WIDTH, Chain, assert_trains_inside, rows, trained
from tests.oracles import BUDGETS, assert_identical, on_cpu_only, rand, same_story

ON_HOST_MEMORY = pytest.mark.only_on("cpu", "standin")


class RawSine(torch.autograd.Function):
    """Fills an empty tensor through its pointer, as a Triton kernel does."""

    calls = 0

    @staticmethod
    def forward(ctx, x):
        RawSine.calls += 1
        ctx.save_for_backward(x)
        result = torch.empty_like(x)
        numpy.sin(raw(x), out=raw(result))
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + torch.rand_like(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


@torch.library.custom_op(
    "live_tests::swish", mutates_args=(), tags=[torch.Tag.nondeterministic_bitwise]
)
def swish(x: torch.Tensor) -> torch.Tensor:
    """Its tag keeps it from counting as pure."""
    swish.calls += 1
    return x * x.sigmoid()


swish.calls = 0
swish.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].sigmoid(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("live_tests::halve_", mutates_args=("x",))
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


class Tagged(torch.Tensor):
    """Has only `__torch_function__`, as MONAI's and torchvision's tensors."""


class Boxed(torch.Tensor):
    """Wraps a tensor, and cannot be taken apart."""

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Boxed, lambda t: t.inner, (args, kwargs or {}))
        return op(*args, **kwargs)


class Flattenable(Boxed):
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Flattenable(inner["inner"])


def hooked(x):
    x.register_hook(lambda grad: grad.clamp(-1e-5, 1e-5))
    return x


def retained(x):
    x[0].retain_grad()
    return x


def penalised(x):
    return x + torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)[0]


def sparse(x):
    ends = torch.arange(ROWS)
    matrix = torch.sparse_coo_tensor(
        torch.stack([ends, ends.roll(1)]), torch.rand(ROWS), check_invariants=True
    )
    return torch.sparse.mm(matrix, x)


def nested(x, layout):
    return torch.cat(torch.nested.as_nested_tensor([x[:9], x[9:]], layout=layout).relu().unbind())


def changed_by_a_custom_op(x):
    scale = x.detach().abs()
    before = (x + scale).sin()
    halve_(scale)
    return before * scale


def changed_through_numpy(x):
    scale = x.detach().abs()
    before = (x + scale).sin()
    scale.numpy()[0] = 3
    return before * scale


def under_own_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        return x.sin()


def under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, x[:WIDTH]).tanh().float()


def reseeded(x):
    with torch.random.fork_rng([]):
        noise = torch.rand(WIDTH, device="cpu").to(x.device)
    return F.dropout(x * noise, 0.2)


STEPS = {
    "a boolean index": lambda x: x * x[x > 0].mean(),
    "nonzero": lambda x: x.index_add(
        0, *(lambda i: (i, x[i].sin()))((x[:, 0] > 0).nonzero()[:, 0])
    ),
    "item": lambda x: x / x.abs().max().item(),
    "random": lambda x: x * random.random(),
    "numpy.random": lambda x: x * torch.tensor(numpy.random.rand(WIDTH), dtype=x.dtype),
    "a restored generator": reseeded,
    "a hook": hooked,
    "retain_grad": retained,
    "autograd.grad": penalised,
    "torch.func.grad": lambda x: x + torch.func.grad(lambda y: y.sin().sum())(x[0]),
    "vmap": lambda x: torch.vmap(lambda row: row.softmax(0) * row)(x),
    "a subclass": lambda x: x.as_subclass(Tagged).sin().as_subclass(torch.Tensor),
    "an opaque wrapper": lambda x: (x * Boxed(torch.rand(WIDTH))).sin(),
    "a wrapper": lambda x: (x * Flattenable(x.detach().cos())).sin(),
    "a custom op": swish,
    "a custom op that writes": changed_by_a_custom_op,
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.sin(), 0.2), x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "saved-tensor hooks": under_own_hooks,
    "autocast": under_autocast,
    "a compiled function": tracesplit.compile(lambda x: x.sin().exp(), mode="live"),
}
CPU_STEPS = {
    "a sparse tensor": sparse,
    "a nested tensor": lambda x: nested(x, torch.strided),
    "a jagged tensor": lambda x: nested(x, torch.jagged),
    "a write through NumPy": changed_through_numpy,
    "torch.compile": lambda x: torch.compile(torch.sin, backend="aot_eager", fullgraph=True)(x),
    "a complex tensor": lambda x: (torch.fft.fft(x).conj() * x).imag.tanh(),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", [*STEPS, *map(on_cpu_only, CPU_STEPS)])
def test_a_program_trains_in_part_of_eagers_memory(name):
    assert_trains_inside(0.7, lambda: Chain((STEPS | CPU_STEPS)[name]))


@ON_HOST_MEMORY
def test_a_raw_kernel_runs_once():
    RawSine.calls = 0
    assert_trains_inside(0.7, lambda: Chain(RawSine.apply), steps=1)
    assert RawSine.calls == 2 * 8


@pytest.mark.parametrize(
    ("counted", "step", "pattern"),
    [
        pytest.param(RawSine, lambda x: RawSine.apply(x), RawSine, marks=ON_HOST_MEMORY),
        (swish, swish, torch.ops.live_tests.swish),
    ],
    ids=["a Function", "an op"],
)
def test_custom_code_that_recompute_names_runs_again(counted, step, pattern):
    def build():
        return Chain(lambda x: step(step(step(x))), depth=16)

    with pytest.raises(tracesplit.BudgetError):
        assert_trains_inside(0.3, build, steps=1)
    counted.calls = 0
    assert_trains_inside(0.3, build, steps=1, recompute=[pattern])
    assert counted.calls > 2 * 3 * 16


def test_a_function_that_runs_again_draws_the_same_numbers():
    assert_trains_inside(0.5, lambda: Chain(lambda x: Noisy.apply(x).sin()), recompute=[Noisy])


@BUDGETS
def test_hooks_run_once_and_retained_gradients_are_eagers(budget):
    def story(wrap):
        seen, kept = [], []

        def step(x):
            x.register_hook(lambda grad: seen.append(grad.clone()))
            x.retain_grad()
            kept.append(x)
            return x

        fast = wrap(Chain(step))
        for _ in range(3):
            fast(**rows()).backward()
        return seen, [x.grad for x in kept]

    same_story(story, budget, modes=["live"])


def test_batch_norm_is_updated_once_and_rerun_as_forward_saw_it():
    assert_trains_inside(0.5, lambda: Chain(nn.BatchNorm1d(WIDTH)))

    def story(wrap):
        model = Chain(nn.BatchNorm1d(WIDTH))
        fast = wrap(model)
        losses = [fast.train(is_training)(**rows()) for is_training in (False, True)]
        return torch.autograd.grad(losses[0], [*model.parameters()])

    same_story(story, "min", modes=["live"])


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.rnn = Chain(depth=24), kind(WIDTH, 4, 2, dropout=0.1)

        def forward(self, x):
            return self.rnn(x.view(8, -1, WIDTH) * self.before(x))[0].square().mean()

    assert_trains_inside(0.6, Recurrent)


@pytest.mark.slow
@pytest.mark.only_on("cpu")
def test_what_a_branch_of_cond_allocates_counts():
    def wide(x):
        return x.repeat(4, 1).sin().cos()[:ROWS].clone()

    def step(x):
        return torch.cond(x.sum() > 0, wide, wide, (x,))

    with pytest.warns(match="torch.cond copies its operands"):
        assert_trains_inside(0.8, lambda: Chain(step, depth=6), steps=1)


def test_a_small_buffer_may_change_unseen_before_backward():
    def story(wrap):
        book, x = torch.randn(16, WIDTH), rand(ROWS, WIDTH)
        loss = wrap(lambda x: (x + book[torch.arange(ROWS) % 16]).sin().sum())(x)
        book.data.mul_(2)
        return torch.autograd.grad(loss, x)

    assert_identical(
        *(
            (torch.manual_seed(0), story(wrap))[1]
            for wrap in (tracesplit.compile(saved_budget="min", mode="live"), lambda f: f)
        )
    )


def test_tied_weights_add_their_gradients_in_place():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.body = nn.Embedding(8192, WIDTH), Chain()

        def forward(self, x):
            hidden = self.table(torch.arange(ROWS)) * x
            return self.body(hidden) + F.linear(hidden[:2], self.table.weight).square().mean()

    assert_trains_inside(1.01, Tied)


@BUDGETS
def test_second_derivatives_and_a_retained_graph(budget):
    def story(wrap):
        model, x = Chain(depth=3), rand(ROWS, WIDTH)
        loss = wrap(model)(x)
        first = torch.autograd.grad(loss, x, retain_graph=True)
        slope = torch.autograd.grad(loss, x, create_graph=True)[0]
        return first, torch.autograd.grad(slope.square().sum(), [*model.parameters()])

    with pytest.warns(match="Move autograd.grad inside") if budget else torch.enable_grad():
        same_story(story, budget, modes=["live"])


@BUDGETS
def test_changing_a_saved_tensor_raises_as_in_eager(budget):
    def function(x):
        y = x.exp()
        loss = y.sum()
        y += 1
        return loss

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tracesplit.compile(function, budget=budget, mode="live")(rand(64)).backward()


def test_changing_an_input_that_a_rerun_reads_raises():
    x, shift = rand(128, 64), torch.randn(128, 64)
    loss = tracesplit.compile(lambda: (x + shift).sin().sum(), saved_budget=0, mode="live")()
    shift += 1
    with pytest.raises(RuntimeError, match=r"aten.add.*test_prog.*modified.*inplace"):
        loss.backward()


@BUDGETS
def test_the_caller_may_change_an_output(budget):
    def story(wrap):
        x = rand(64, 64)
        middle, loss = wrap(lambda x: (y := x + 1, (y + 2).sin().cos().sum()))(x)
        middle.detach().zero_()
        return torch.autograd.grad(loss, x)

    same_story(story, budget, modes=["live"])


def test_an_error_in_the_program_leaves_torch_as_it_was():
    before = torch.Tensor.data_ptr, torch.get_rng_state, torch.Tensor.register_hook
    model = Chain()
    fast = tracesplit.compile(model, budget="min", mode="live")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(4, WIDTH + 1))
    assert before == (torch.Tensor.data_ptr, torch.get_rng_state, torch.Tensor.register_hook)
    twin = Chain()
    twin.load_state_dict(model.state_dict())
    assert_identical(trained(model, fast)[0], trained(twin, twin)[0])
