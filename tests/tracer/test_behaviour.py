"""Programs on which tracing and recomputation tend to go wrong. Eager is the judge."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.oracles import BUDGETS, backward, mlp, on_cpu_only, rand, same_steps, same_story


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0], grad.sum(0)


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda ctx, grad: grad * 3)


def through_views(x):
    y = x * 2
    y[1:].mul_(x[:-1].sin())
    y.t()[0].zero_()
    y.diagonal().add_(1)
    return y.relu_().view(-1).exp()


def mixed_outputs(x):
    with torch.no_grad():
        frozen = x.exp()
    return x.sin() * frozen, frozen, x.detach() + 1, x.argmax(0), torch.ones(2), 3, None, "text"


def autocast_inside(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = (x @ x).sin()
        with torch.autocast("cpu", enabled=False):
            return y.float() @ x


def reseeds(x):
    private = torch.Generator(torch.get_default_device()).manual_seed(3)
    torch.manual_seed(5)
    return F.dropout(x.exp()) * torch.randn(x.shape, generator=private)


def residual(reentrant):
    return lambda x: (
        x.cos() + checkpoint(lambda y: F.dropout(y.sin() * y) + y, x, use_reentrant=reentrant)
    )


def out_arguments(x):
    scratch = torch.empty(0)
    torch.mul(x.detach(), 2, out=scratch)
    return x * scratch.unsqueeze_(0) * torch.tensor([1.0, 2.0]).add_(1).sum()


inner = tracesplit.compile(lambda x: F.dropout(x.sin()))
dynamo = torch.compile(lambda x: x.sin() * 2, backend="eager")

FUNCTIONS = {
    "dropout": lambda x: F.dropout(F.dropout(x.sin()).exp()).square(),
    "transposed dropout": lambda x: F.dropout(x.t().sin().t().t(), 0.3).exp(),
    "rrelu": lambda x: F.rrelu(x.sin(), training=True).exp(),
    "attention dropout": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.2),
    "randn": lambda x: (x * torch.randn(32, 32)).sin() * torch.rand_like(x),
    "unused draw": lambda x: (torch.rand(5), x.sin())[1],
    "reseeds": reseeds,
    "through views": through_views,
    "mixed outputs": mixed_outputs,
    "custom op": lambda x: noisy(x.sin()).sin().exp(),
    "custom function": lambda x: Reverse.apply(x, x[0].cos()),
    "autocast inside": autocast_inside,
    "checkpoint": residual(False),
    "reentrant checkpoint": residual(True),
    "compiled inside": lambda x: inner(x).exp() + dynamo(x),
    "out arguments": out_arguments,
    "empty and 0-d": lambda x: (x[:0].sin().sum() + x[0, 0].exp(), x[:0] * 2),
    "complex": lambda x: torch.view_as_real(torch.fft.fft(x).conj().exp() * x.to(torch.cfloat)),
    "half": lambda x: x.half().sin().bfloat16().exp().double().cos() @ x.double(),
    "item": lambda x: x.sin() * x.max().item() * len(x.sum(0).tolist()),
    "tensor of tensors": lambda x: x * torch.tensor([x[0, 0].detach(), x[1, 1].detach()]).sum(),
    "penalty": lambda x: torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)[0].exp(),
    "func.grad inside": lambda x: torch.func.grad(lambda y: y.sin().square().sum())(x),
    "masks": lambda x: torch.where(x > 0, x.relu().exp(), x.masked_fill(x < -1, 2).sin()),
    "small view": lambda x: x.repeat(8, 8).exp().log()[:3, ::2].sin(),
}


@BUDGETS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, budget):
    same_steps(FUNCTIONS[name], rand(32, 32), budget=budget)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(16))
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("replaced", torch.zeros(16))

    def forward(self, x):
        y = (x * (self.level + 1)).sin() + self.mean + self.replaced
        self.level += 1
        self.mean.data = 0.9 * self.mean.data + x.detach().mean(0)
        self.replaced = y.detach().mean(0)
        return y.exp()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 16, max_norm=1.0), nn.Linear(16, 16)
        self.norm, self.unused = nn.BatchNorm1d(16), nn.Linear(2, 2)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.norm(self.norm(self.embed(x.argmax(1)) * x).relu()))


def convnet():
    layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.Dropout2d())


MODULES = {
    "convnet": (convnet, (4, 4, 16, 16)),
    "channels last": (lambda: convnet().to(memory_format=torch.channels_last), (4, 4, 16, 16)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), (8, 16)),
    "old spectral norm": (lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(16, 4))), (8, 16)),
    "overwritten buffers": (Running, (64, 16)),
    "tied and shared": (Twice, (64, 16)),
    "lstm": (lambda: nn.LSTM(16, 16, 2, dropout=0.2, bidirectional=True), (5, 4, 16)),
    "gru": (lambda: nn.GRU(16, 16, 2, batch_first=True), (5, 4, 16)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32), (5, 4, 16)),
}


@BUDGETS
@pytest.mark.parametrize("name", [on_cpu_only(n) if n in ("lstm", "gru") else n for n in MODULES])
def test_modules_called_several_times_before_one_backward(name, budget):
    make, shape = MODULES[name]

    def story(wrap):
        model = make()
        run, inputs = wrap(model), [rand(*shape), rand(shape[0] + 1, *shape[1:]), rand(*shape)]
        outputs = run(inputs[0])
        backward(outputs)
        first = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        later = [run(x) for x in inputs[1 : 2 if name == "tied and shared" else 3]]
        torch.rand(3)  # The caller draws between the passes.
        backward(later)
        return outputs, first, later, [x.grad for x in inputs], model.state_dict()

    same_story(story, budget)


@BUDGETS
def test_a_private_generator_and_a_closed_over_parameter(budget):
    def story(wrap):
        generator, weight, x = (
            torch.Generator(torch.get_default_device()).manual_seed(1),
            rand(64),
            rand(64, 64),
        )
        run = wrap(
            lambda x: (Reverse.apply(x, weight) * torch.randn(64, 64, generator=generator)).sin()
        )
        for _ in range(2):
            backward(run(x))
        return x.grad, weight.grad, generator.get_state()

    same_story(story, budget)


@BUDGETS
@pytest.mark.parametrize("history", [False, True])
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_mutated_inputs(budget, history):
    def function(x, w):
        before = (x + 1).sin()
        x[1:].mul_(2)
        x.add_(w)
        return before * w + x.cos(), x, x[0]

    def story(wrap):
        leaf, w = rand(8, 64), rand(64)
        x = leaf * 2 if history else torch.randn(8, 64)
        y, same, row = wrap(function)(x, w)
        (y.sum() + row.exp().sum()).backward()
        return same is x, row.data_ptr() == x.data_ptr(), x, leaf.grad, w.grad

    same_story(story, budget)


@BUDGETS
@pytest.mark.filterwarnings("ignore:tracesplit")
def test_outputs_alias_and_can_be_changed(budget):
    def story(wrap):
        leaf = rand(8, 64)
        x = leaf + 0
        y, row, given = wrap(lambda x: ((y := x.exp().sin() + 1), y[0], x.t()))(x)
        row.mul_(3)
        (y.square().sum() + given.sum()).backward()
        return y, given.data_ptr() == x.data_ptr(), leaf.grad

    same_story(story, budget)


@BUDGETS
def test_one_tensor_in_two_slots_and_then_two(budget):
    def story(wrap):
        run, a, b = wrap(lambda x, y: x.sin() * y + (x is y)), rand(8), rand(8)
        outputs = [run(a, a), run(a, b), run(b, b)]
        backward(outputs)
        return (
            outputs,
            a.grad is not None,
            b.grad is not None,
            torch.autograd.grad(run(a, b).sum(), b),
        )

    same_story(story, budget)


@BUDGETS
def test_modes_outside_apply_to_forward_only(budget):
    def story(wrap):
        model, x, seen = mlp(), rand(64, 64), []
        run = wrap(lambda x: model(x).float().square().sum() + torch.ones(1).sum() * x.sum())
        for forward_cast in (True, False):
            with torch.autocast("cpu", torch.bfloat16, enabled=forward_cast):
                loss = run(x)
            is_compiled = "Split" in loss.grad_fn.name()
            with torch.autocast("cpu", torch.bfloat16, enabled=is_compiled):
                seen.append((loss, torch.autograd.grad(loss, [x, model[0].weight])))
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("cpu"):
                seen.append(run(x))
        finally:
            torch.set_default_dtype(torch.float32)
        return seen

    same_story(story, budget)


@BUDGETS
def test_each_call_follows_its_own_data(budget):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layers = nn.BatchNorm1d(64), nn.ModuleList(mlp(1) for _ in range(2))

        def forward(self, x):
            x = self.norm(x) if x.sum() > 0 else self.norm(-x)
            for layer in self.layers:
                if torch.rand(()) < 0.5:
                    x = layer(x)
            return x.sin()

    def story(wrap):
        model = Dropping()
        run = wrap(model)
        for _ in range(12):
            backward(run(torch.randn(8, 64)))
        return model.state_dict(), [p.grad for p in model.parameters()]

    same_story(story, budget)


def test_slices_of_a_dataset_share_a_trace_unless_their_offset_matters(traces):
    data, w = torch.randn(32), rand(4)
    fast = tracesplit.compile(lambda x: x[1:] * w)
    for start in (0, 5, 9):
        assert torch.equal(fast(data[start : start + 5]), data[start + 1 : start + 5] * w)
    assert len(traces()) == 1
    absolute = tracesplit.compile(lambda x: x.as_strided((4,), (1,), 2) * w)
    for start in (0, 1):
        assert torch.equal(absolute(data[start:]), data[2:6] * w)


@BUDGETS
def test_a_broken_history_of_an_argument_is_an_error_only_in_backward(budget):
    def function(x):
        x[1:].add_(x[:-1].sin())  # Overwrites what `sin` has saved.
        return x.detach() * 2

    def story(wrap):
        x = torch.randn(4, requires_grad=True) * 2
        result = wrap(function)(x)
        with pytest.raises(RuntimeError, match="inplace operation"):
            x.sum().backward()
        return result, x

    same_story(story, budget)
