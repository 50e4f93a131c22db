"""The modules of a live call that can be traced are, with eager's bits and inside its budget."""

import random
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.live.steps import ROWS, WIDTH, assert_trains_inside, rows, trained
from tests.oracles import assert_identical, distance, forced_chunking, rand, same_story, step_peak

pytestmark = pytest.mark.filterwarnings("ignore:.*This call runs live")


class Block(nn.Module):
    """Uses its input three times, so that the order of its gradients' sum shows."""

    def __init__(self, inner=lambda x: x, width=WIDTH):
        super().__init__()
        self.a, self.b, self.inner = nn.Linear(WIDTH, width), nn.Linear(WIDTH, width), inner
        self.out = nn.Linear(width, WIDTH)

    def forward(self, x):
        return self.out(self.inner(self.a(x).tanh() * self.b(x).sin())) * x.cos()


class Net(nn.Module):
    """Python that cannot be traced lies between its blocks."""

    def __init__(self, between=lambda x: x * random.random(), block=Block, depth=4):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(block() for _ in range(depth)), between

    def forward(self, x):
        for block in self.blocks:
            x = self.between(x + block(x) + x.sin())
        return x.square().mean()


class Headed(nn.Module):
    """One large part, and a head that picks rows by a mask."""

    def __init__(self, block=Block):
        super().__init__()
        self.body = nn.Sequential(*(block() for _ in range(6)))

    def forward(self, x):
        return (self.body(x) + x)[x[:, 0] > 0].exp().sin().mean()


def ragged():
    return {"x": torch.randn(int(torch.randint(ROWS // 2, 2 * ROWS, ())), WIDTH)}


def python_runs(step, method=Block.forward):
    """Returns how often a method's Python runs in a step."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        step()
    finally:
        sys.setprofile(None)
    return calls.count(method.__code__)


def is_traced(fast, batch=rows):
    inputs = batch()
    fast(**inputs).backward()
    return python_runs(lambda: fast(**inputs).backward()) == 0


@pytest.mark.parametrize("share", [1.1, 0.55])
@pytest.mark.parametrize("model", [Net, Headed])
def test_parts_have_eagers_bits_inside_the_budget_at_changing_sizes(model, share, traces):
    fast = assert_trains_inside(share, model, ragged, steps=6, mode="auto")
    assert is_traced(fast) and tracesplit.last_split(fast).mode == "live"
    # Each part has a trace with symbols and one without. Only the first block's input has no grad.
    assert len(traces()) == (5 if model is Net else 3)


@pytest.mark.parametrize("budget", [None, "60%", "min", "auto", tracesplit.Budget("70%")], ids=str)
def test_parts_serve_every_kind_of_budget(budget):
    models = [(torch.manual_seed(0), Headed())[1] for _ in range(2)]
    fast = tracesplit.compile(models[0], budget=budget)
    actual, peaks = trained(models[0], fast, steps=4)
    expected, eager_peaks = trained(models[1], models[1], steps=4)
    assert_identical(actual, expected)
    assert is_traced(fast)
    if share := {None: 1, "60%": 0.6, "min": 0.5, "auto": 0}.get(budget, 0.7):
        assert peaks[-1] <= share * max(eager_peaks)


def test_the_warning_and_the_report_name_the_parts_and_the_line():
    def draw(x):
        return x * random.random()

    fast = tracesplit.compile(Net(draw), budget="70%")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            fast(**rows()).backward()
    (message,) = (str(each.message) for each in caught)
    for text in (message, str(tracesplit.last_split(fast).report())):
        assert "traced: blocks.*." in text
        assert f"test_parts.py:{draw.__code__.co_firstlineno + 1}" in text


def test_a_function_that_calls_modules_has_parts():
    body = nn.Sequential(Block(), Block())
    fast = tracesplit.compile(lambda x: body(x)[x[:, 0] > 0].sum(), budget="auto")
    fast(**rows()).backward()
    assert is_traced(fast)


def test_one_refusal_rules_out_the_modules_around_it_and_their_equals(traces):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Block(), Block(lambda x: x * x[x > 0].mean())

        def forward(self, x):
            return self.second(self.first(x) + x)

    class Masked(Block):
        pass

    def layer():
        made = Layer()
        made.second.__class__ = Masked
        return made

    fast = assert_trains_inside(0.6, lambda: Net(lambda x: x, layer), steps=3, mode="auto")
    assert [line.split(":")[0] for line in traces()[1:]] == ["tracing the part Block"] * 2
    assert "blocks.*.first" in str(tracesplit.last_split(fast).report())


@pytest.mark.parametrize(
    "between",
    [lambda x: x * len(range(x.shape[0])) / 300, lambda x: x / x.abs().max().item()],
    ids=["a pinned size", "a changing value"],
)
def test_parts_take_over_after_two_unused_traces(between, traces):
    fast = assert_trains_inside(0.7, lambda: Net(between), ragged, steps=6, mode="auto")
    assert sum("Net.forward" in line for line in traces()) == 2
    assert is_traced(fast, ragged)


def test_a_part_that_pins_its_size_gives_way_to_its_submodules():
    class Pinning(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            return self.block(x) * len(range(x.shape[0])) / 300

    fast = assert_trains_inside(0.7, lambda: Net(block=Pinning), ragged, steps=6, mode="auto")
    assert is_traced(fast, ragged)


@pytest.mark.parametrize("autocast", [False, True])
def test_shared_weights_add_their_gradients_in_eagers_order(autocast):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.other = Block(), Block()
            self.block.b = self.block.a

        def forward(self, x):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                for _ in range(3):
                    x = self.other(self.block(x) + x) + x * random.random()
                    x = x + F.linear(x, self.block.a.weight).tanh()
            return x.square().mean()

    assert is_traced(assert_trains_inside(0.8, Tied, ragged, steps=4, mode="auto"))


@pytest.mark.parametrize("model", [Net, Headed])
def test_a_part_that_is_run_again_draws_the_same_numbers_and_counts_a_batch_once(model):
    def block():
        return Block(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)))

    fast = assert_trains_inside(
        0.6, lambda: model(block=block), steps=4, mode="auto", saved_budget="min"
    )
    assert is_traced(fast)


def test_the_input_of_a_part_may_be_changed_afterwards():
    class Shifted(Block):
        def forward(self, x):
            return super().forward(x + 1)

    class Overwriting(Net):
        def forward(self, x):
            x = x * random.random()
            for block in self.blocks:
                x += block(x)
            return x.square().mean()

    fast = assert_trains_inside(0.55, lambda: Overwriting(block=Shifted), steps=4, mode="auto")
    assert is_traced(fast)


def test_a_rerun_of_a_part_refuses_weights_that_have_changed():
    for depth in (2, 12):  # The larger part checks its outputs, and not each weight.
        body = nn.Sequential(*(Block(width=256) for _ in range(depth)))
        fast = tracesplit.compile(lambda x, f=body: f(x)[x[:, 0] > 0].sum(), saved_budget=0)
        fast(**rows()).backward()
        loss = fast(**rows())
        body[-1].out.weight.data.add_(1)
        with pytest.raises(tracesplit.TraceSplitError, match="modified between forward and"):
            loss.backward()


def test_parts_are_chunked_from_the_first_call():
    models = [
        (torch.manual_seed(0), Net(block=lambda: Block(width=1024), depth=2))[1] for _ in "ab"
    ]
    budget = 2 * 4 * 4 * ROWS * 1024

    def batch():
        return {"x": torch.randn(4 * ROWS, WIDTH)}

    with pytest.raises(tracesplit.BudgetError):
        trained(models[0], tracesplit.compile(models[0], budget=budget), batch, steps=1)
    with forced_chunking(-1):
        fast = tracesplit.compile(models[0], budget=budget, exact=False)
        actual, peaks = trained(models[0], fast, batch)
    assert max(peaks) <= budget
    expected = trained(models[1], models[1], batch)[0]
    assert max(map(distance, actual[-1][1], expected[-1][1])) < 1e-5


def test_a_call_with_a_backward_inside_has_no_parts():
    class Penalty(Net):
        def forward(self, x):
            loss = super().forward(x := x.detach().requires_grad_())
            return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    assert not is_traced(assert_trains_inside(0.7, Penalty, steps=3, mode="auto"))


def test_a_later_step_may_ask_for_second_derivatives():
    def slopes(wrap):
        torch.manual_seed(0), random.seed(0)
        model, x = Net(), rand(ROWS, WIDTH)
        fast = wrap(model)
        fast(x).backward()
        slope = torch.autograd.grad(fast(x), x, create_graph=True)[0]
        return torch.autograd.grad(slope.square().sum(), [*model.parameters()])

    with pytest.warns(match="create_graph"):
        actual = slopes(tracesplit.compile(budget="200%"))
    assert max(map(distance, actual, slopes(lambda model: model))) < 1e-5


def test_a_hook_on_a_tensor_that_a_part_would_hide_keeps_that_module_live():
    class Pair(Block):
        def forward(self, x):
            return (inner := super().forward(x)), inner.sin()

    def story(wrap):
        pair, seen = Pair(), []

        def function(x):
            inner, outer = pair(x)
            inner.register_hook(seen.append)
            return outer.sum()

        fast = wrap(function)
        return [torch.autograd.grad(fast(x := rand(8, WIDTH)), x) for _ in range(3)], seen

    same_story(story, "200%", modes=["auto"])


def test_a_graph_with_parts_can_be_retained_and_two_calls_can_share_a_backward():
    def story(wrap):
        random.seed(0)
        model = Net()
        fast, grads = wrap(model), []
        for _ in range(3):
            loss = fast(**rows())
            grads.append(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True))
            grads.append(torch.autograd.grad(loss + fast(**rows()), [*model.parameters()]))
        return grads

    same_story(story, "min", modes=["auto"])


def test_the_modules_under_a_checkpoint_are_parts_too():
    class Checkpointed(Net):
        def forward(self, x):
            for block in self.blocks:
                x = (
                    checkpoint(lambda x, f=block: f(x) * x[x > 0].mean(), x, use_reentrant=False)
                    + x
                )
            return x.square().mean()

    assert is_traced(assert_trains_inside(1.0, Checkpointed, steps=4, mode="auto"))


def test_parts_leave_nothing_allocated_after_a_step():
    model = Headed()
    fast, batch, losses = tracesplit.compile(model, budget="60%"), rows(), []
    for _ in range(3):
        fast(**batch).backward()
    one = step_peak(fast, **batch)

    def three_steps():
        for _ in range(3):
            losses.append(fast(**batch))
            losses[-1].backward()
        return losses[-1].detach().requires_grad_()

    assert step_peak(three_steps) <= one + 4096


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_small_result_of_a_large_frozen_op_is_kept_when_gradients_leave_no_room_for_it(mode):
    class Features(Headed):
        def __init__(self):
            super().__init__(lambda: Block(width=512))
            self.first = nn.Linear(WIDTH, WIDTH)
            self.register_buffer("wide", torch.randn(WIDTH, 4096))

        def forward(self, x):
            return super().forward(self.first((x @ self.wide)[:, :WIDTH].tanh()))

    budget = 4 * ROWS * (4096 + 2 * WIDTH)
    models = [(torch.manual_seed(0), Features())[1] for _ in range(2)]
    fast = tracesplit.compile(models[0], budget=budget, mode=mode)
    actual, peaks = trained(models[0], fast, steps=5)
    assert_identical(actual, trained(models[1], models[1], steps=5)[0])
    assert max(peaks) <= budget


class Mlp(nn.Module):
    def __init__(self, wrap=lambda layer: layer):
        super().__init__()
        self.norm, self.a = nn.LayerNorm(WIDTH), wrap(nn.Linear(WIDTH, 4 * WIDTH))
        self.b = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.b(F.gelu(self.a(self.norm(x)))), 0.1)


class HeavyMlp(Mlp):
    """Its gradients are large beside its activations."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(WIDTH, ROWS), nn.Tanh(), nn.Linear(ROWS, WIDTH))

    def forward(self, x):
        return super().forward(x) + self.wide(x.mean(0))


class Stack(nn.Module):
    def __init__(self, block, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.call = nn.Linear(WIDTH, WIDTH), call
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        hidden = self.first(x)
        for block in self.blocks:
            hidden = self.call(block, hidden)
        return hidden[x[:, 0] > 0].square().mean()


def normalised_mlp():
    return Mlp(nn.utils.parametrizations.spectral_norm)


@pytest.mark.parametrize("block", [Mlp, HeavyMlp, normalised_mlp])
def test_parts_never_lose_a_budget_that_a_wholly_live_call_meets(block):
    def train(**options):
        model = (torch.manual_seed(0), Stack(block))[1]
        return trained(model, tracesplit.compile(model, **options), ragged, steps=5)

    expected, least = train(budget="min", mode="live")
    actual, peaks = train(budget=(budget := int(1.06 * max(least))))
    assert_identical(actual, expected)
    assert max(peaks) <= budget


class Wrapped(nn.Module):
    """Runs one large part under autocast."""

    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.part(x * random.random()).float().square().mean()


@pytest.mark.parametrize("share", [0.7, 0.85, 1.02])
def test_a_part_leaves_room_for_the_casts_of_its_weights(share):
    def build():
        return Wrapped(nn.Sequential(*(HeavyMlp() for _ in range(6))))

    assert_trains_inside(share, build, ragged, steps=5, mode="auto")


def test_a_weight_that_is_used_before_its_cast_adds_its_gradients_in_eagers_order():
    class Tied(Mlp):
        def forward(self, x):
            row = self.a.weight[:WIDTH]
            return super().forward(x * row.sum(0) + self.a.weight.sin().mean(0))

    assert_trains_inside(1.2, lambda: Wrapped(Tied()), ragged, steps=3, mode="auto")


def test_a_checkpoint_that_stops_restoring_its_generator_draws_as_in_eager():
    def call(block, x):
        return checkpoint(block, x, use_reentrant=False, preserve_rng_state=random.random() > 0.2)

    assert_trains_inside(1.3, lambda: Stack(Mlp, call), ragged, steps=5, mode="auto")


@pytest.mark.parametrize("model", [Headed, lambda: Stack(Mlp)])
def test_a_share_with_parts_is_of_eagers_measured_peak(model):
    eager, compiled = ((torch.manual_seed(0), model())[1] for _ in range(2))
    fast = tracesplit.compile(compiled, budget="70%")
    _, peaks = trained(compiled, fast, ragged, steps=5)
    _, eager_peaks = trained(eager, eager, ragged, steps=5)
    assert all(peak <= 0.7 * max(eager_peaks[: n + 1]) for n, peak in enumerate(peaks))
    assert tracesplit.last_split(fast).eager_peak_bytes == pytest.approx(eager_peaks[-1], rel=0.03)


def test_the_hooks_of_weights_that_a_part_would_cast_fire_in_eagers_order():
    def build():
        model = Wrapped(nn.Sequential(Mlp(), Mlp()))
        for weight in model.parameters():
            weight.register_hook(lambda grad: grad + 0.01 * random.random())
        return model

    assert_trains_inside(1.2, build, ragged, steps=3, mode="auto")


@pytest.mark.parametrize("share", [0.45, 0.55, 0.65])
def test_a_part_leaves_room_for_the_outputs_that_its_backward_reads(share):
    class Wide(Mlp):
        def forward(self, x):
            wide = F.gelu(self.a(self.norm(x)))
            return x + self.b(wide * wide.sigmoid()), wide.softmax(-1), wide.tanh()

    def call(block, x):
        x, weights, gate = block(x)
        return x + weights[:, 0].sum() * 1e-3 + gate.mean()

    assert_trains_inside(share, lambda: Stack(Wide, call), steps=5, mode="auto")
