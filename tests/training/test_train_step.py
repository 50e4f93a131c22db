"""`train_step` equals the loop by hand, within a budget that counts the weights and the state."""

import copy
import dataclasses
import functools
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracesplit
from benchmarks.memory import peak_of, storage_bytes
from tests.oracles import assert_identical, in_sweeps
from tests.training.loops import (
    ADAMW,
    WAYS,
    Net,
    assert_trains_as_by_hand,
    batches,
    budget_for,
    by_hand,
    grouped,
    resident,
    state_of,
    way_of,
)

MODES = pytest.mark.parametrize("mode", ["traced", "live"])
EARLY = pytest.mark.parametrize("max_norm", [None, 0.05])
pytestmark = pytest.mark.filterwarnings("error:tracesplit", "error:Detected call of")


def tight(model, make=ADAMW):
    return budget_for(model, make, "tight", *batches(4))


@MODES
@pytest.mark.parametrize("way", WAYS)
def test_each_way_equals_the_loop_by_hand_at_changing_sizes(way, mode):
    (max_norm, size), model, inputs = WAYS[way], Net(), batches(4, 6, 5, 3)
    budget = budget_for(model, ADAMW, size, inputs[0])
    step = assert_trains_as_by_hand(model, ADAMW, inputs, max_norm, budget, mode=mode)
    assert way_of(step) == way.partition(",")[0]


@MODES
@pytest.mark.parametrize("way", ["after backward, clipped", "in a second backward"])
def test_only_forward_runs_under_autocast(way, mode, device):
    (max_norm, size), model, inputs = WAYS[way], Net(), batches(4, 4)
    budget = budget_for(model, ADAMW, 0.8 if size == "tight" else size, inputs[0])
    around = functools.partial(torch.autocast, device.type, torch.bfloat16)
    step = assert_trains_as_by_hand(model, ADAMW, inputs, max_norm, budget, around, mode=mode)
    assert way_of(step) == way.partition(",")[0]


@MODES
def test_16_bit_weights_are_clipped_and_stepped_as_by_hand(mode):
    model = Net().bfloat16()
    model.blocks[0].float()
    model.blocks[0].register_forward_pre_hook(lambda _, args: args[0].float())
    model.blocks[0].register_forward_hook(lambda _, args, result: result.bfloat16())
    budget = budget_for(model, ADAMW, 0.9, *batches(4))
    step = assert_trains_as_by_hand(model, ADAMW, batches(4, 4), 0.05, budget, mode=mode)
    assert way_of(step) == "in a second backward"


@EARLY
def test_the_way_follows_the_size_of_the_batch(max_norm):
    model, inputs = Net(), batches(4, 6, 130, 5)
    budget, ways = budget_for(model, ADAMW, 1.5, inputs[0]), []
    for count in (3, 4):
        step = assert_trains_as_by_hand(model, ADAMW, inputs[:count], max_norm, budget)
        ways.append(way_of(step))
    assert ways[1] == "after backward"
    assert max_norm is not None or ways[0] == "in backward"


OPTIMIZERS = {
    "AdamW foreach": grouped(torch.optim.AdamW, foreach=True),
    "Adam fused": grouped(torch.optim.Adam, fused=True, amsgrad=True),
    "SGD": grouped(torch.optim.SGD, momentum=0.9, weight_decay=0.1, nesterov=True),
    "Adafactor": grouped(torch.optim.Adafactor),
    "RAdam": grouped(torch.optim.RAdam),
    **{
        name: grouped(getattr(torch.optim, name))
        for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop")
    },
}


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("name", in_sweeps(OPTIMIZERS, but=list(OPTIMIZERS)[:5]))
def test_torchs_optimizers_step_early(name):
    model, make, inputs = Net(), OPTIMIZERS[name], batches(*[4] * (7 if name == "RAdam" else 2))
    step = assert_trains_as_by_hand(model, make, inputs, 0.05, tight(model, make))
    assert way_of(step) == "in a second backward"


def test_an_optimizer_steps_in_groups_if_its_temporaries_do_not_fit():
    model, make = Net(), OPTIMIZERS["AdamW foreach"]
    budget = budget_for(model, make, 1.4, *batches(4))
    assert way_of(assert_trains_as_by_hand(model, make, batches(4, 4), 1.0, budget)).endswith(
        "after backward"
    )


class Normalised(torch.optim.Optimizer):
    """Each parameter's update depends on all gradients."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        groups = self.param_groups
        pairs = [(p, g["lr"]) for g in groups for p in g["params"] if p.grad is not None]
        norm = sum(p.grad.norm() for p, _ in pairs)
        for p, lr in pairs:
            self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad / norm, 0.1)
            p.sub_(self.state[p]["mean"], alpha=lr)


class Subclass(torch.optim.AdamW):
    pass


@MODES
@pytest.mark.parametrize("kind", [Normalised, Subclass])
def test_another_optimizer_runs_after_backward(kind, mode):
    model, make = Net(), grouped(kind)
    budget = budget_for(model, make, 3, *batches(4))
    assert_trains_as_by_hand(model, make, batches(4, 4), None, budget, mode=mode)
    step = tracesplit.train_step(model, make(model), budget=tight(model, make), mode=mode)
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(tracesplit.BudgetError, match=f"after backward, since this {kind.__name__}"):
        step(*batches(4)[0])
    assert_identical(list(model.parameters()), before)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("budget", [None, "min", "auto", "90%", tracesplit.Budget("1GiB")], ids=str)
@MODES
def test_any_spelling_of_a_budget_serves(budget, mode):
    make = grouped(torch.optim.AdamW, foreach=False)
    step = assert_trains_as_by_hand(Net(), make, batches(4, 4, 4), None, budget, mode=mode)
    split = tracesplit.last_split(step)
    assert (way_of(step) == "in backward") == (budget in ("min", "90%"))
    assert budget != "90%" or split.peak_bytes <= 0.9 * split.eager_peak_bytes


@EARLY
def test_a_refusal_names_the_smallest_budget_for_the_whole_step(max_norm):
    model = Net()
    step = tracesplit.train_step(model, ADAMW(model), max_grad_norm=max_norm, budget="1KiB")
    with pytest.raises(tracesplit.BudgetError, match=r"budget=1\.0 KiB.* of optimizer state") as e:
        step(*batches(4)[0])
    least = e.value.min_peak_bytes
    assert 3 < least / storage_bytes(model.parameters()) < 3.4 and f"{least:,}" in str(e.value)
    assert_trains_as_by_hand(model, ADAMW, batches(4, 4), max_norm, least)


@MODES
def test_the_report_adds_up_to_the_measured_step(mode):
    model, (batch,) = Net(), batches(4)
    step = tracesplit.train_step(model, optimizer := ADAMW(model), budget=tight(model), mode=mode)
    step(*batch)
    measured = resident(model, optimizer) + peak_of(lambda: step(*batch))
    split = tracesplit.last_split(step)
    facts = split.report().to_dict()
    parts = {key: n for key, n in facts["train_step"].items() if key.endswith("_bytes")}
    assert sum(parts.values()) == facts["peak_bytes"] == split.peak_bytes
    assert measured <= split.peak_bytes <= 1.06 * measured
    assert parts["state_bytes"] == pytest.approx(storage_bytes(optimizer.state.values()), rel=0.03)
    for text in (str(split.report()), split.report().html()):
        assert "optimizer state" in text and "The optimizer runs in backward" in text


@EARLY
def test_a_run_resumes_from_a_checkpoint_within_its_budget(max_norm):
    model, inputs, file = Net(), batches(4, 4), io.BytesIO()
    tracesplit.train_step(model, first := ADAMW(model), budget=tight(model))(*inputs[0])
    torch.save(first.state_dict(), file)

    def resumed(own):
        optimizer = ADAMW(own)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return optimizer

    assert_trains_as_by_hand(model, resumed, inputs, max_norm, tight(model))


@EARLY
def test_a_function_counts_the_frozen_weights_that_it_reaches(max_norm):
    def trained(is_ours):
        torch.manual_seed(0)
        holder = dataclasses.make_dataclass("Holder", ["net", "frozen"])(Net(), Net().eval())
        holder.frozen.requires_grad_(False)
        optimizer, (ids,) = ADAMW(holder.net), batches(4)[0]

        def loss(ids):
            return (holder.net.hidden(ids) - holder.frozen.hidden(ids)).square().mean()

        loss.parameters = holder.net.parameters
        budget = int(4.6 * storage_bytes(holder.net.parameters()))
        step = tracesplit.train_step(loss, optimizer, max_grad_norm=max_norm, budget=budget)
        step = step if is_ours else by_hand(loss, optimizer, max_norm)
        seen = state_of(holder.net, optimizer, step, step(ids))
        assert not is_ours or way_of(step) != "after backward"
        return seen

    assert_identical(trained(True), trained(False))


def test_parameters_that_are_unfrozen_later_are_counted():
    model, (batch,) = Net(), batches(4)
    budget, optimizer = tight(model), ADAMW(model)
    model.blocks.requires_grad_(False)
    step = tracesplit.train_step(model, optimizer, budget=budget)
    step(*batch)
    assert way_of(step) == "after backward"
    model.blocks.requires_grad_(True)
    assert resident(model, optimizer) + peak_of(lambda: step(*batch)) <= budget


class ReadsEarly(Net):
    """The last block's weight is read with no gradient before it is read with one."""

    def hidden(self, ids):
        x = self.embedding(ids)
        x = x + self.early(x)
        for block in self.blocks:
            x = x + block(x)
        return x

    def early(self, x):
        return (x @ self.blocks[-1][0].weight.data).tanh()


class Reentrant(ReadsEarly):
    def early(self, x):
        return checkpoint(self.blocks[-1], x, use_reentrant=True)


class Aliased(ReadsEarly):
    def early(self, x):
        return (x @ self.alias).tanh()

    def __deepcopy__(self, memo):
        made = Aliased()
        made.load_state_dict(self.state_dict())
        made.alias = made.blocks[-1][0].weight.data
        return made


@MODES
@pytest.mark.parametrize("kind", [ReadsEarly, Reentrant, Aliased])
def test_a_weight_is_not_stepped_while_backward_may_still_read_it(kind, mode):
    model = kind()
    step = assert_trains_as_by_hand(model, ADAMW, batches(4, 4), None, "min", mode=mode)
    assert way_of(step) == "in backward" or (kind, mode) == (ReadsEarly, "traced")


@MODES
def test_an_argument_gets_its_gradient_once(mode):
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(24)))
    x, optimizer = torch.randn(2, 96, requires_grad=True), ADAMW(model)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    x.grad = torch.ones_like(x)
    options = {"max_grad_norm": 1.0, "budget": "min", "mode": mode}
    step = tracesplit.train_step(lambda x: model(x).sum(), optimizer, **options)
    step(x)
    assert way_of(step) == "in a second backward"
    assert_identical(x.grad, 1 + expected)


@MODES
@EARLY
def test_gradient_hooks_fire_once_before_the_optimizer(mode, max_norm):
    calls = []

    def hooked(model):
        for p in model.blocks[5].parameters():
            p.register_hook(lambda grad: calls.append(None) or 2 * grad)
            p.register_post_accumulate_grad_hook(lambda p: p.grad.add_(1e-3) is None or None)
        return ADAMW(model)

    step = assert_trains_as_by_hand(Net(), hooked, batches(4, 4), max_norm, "min", mode=mode)
    assert len(calls) == 2 * 2 * 2
    assert way_of(step) == ("in backward" if max_norm is None else "after backward")


@MODES
@pytest.mark.parametrize("way", WAYS)
def test_step_hooks_fire_once_for_each_step(way, mode):
    (max_norm, size), model, calls = WAYS[way], Net(), []
    optimizer = ADAMW(model)
    optimizer.register_step_pre_hook(lambda *_: calls.append(len(optimizer.state)))
    optimizer.register_step_post_hook(lambda *_: calls.append(len(optimizer.state)))
    budget = budget_for(model, ADAMW, size, *batches(4))
    step = tracesplit.train_step(model, optimizer, max_grad_norm=max_norm, budget=budget, mode=mode)
    for batch in batches(4, 4):
        step(*batch)
    assert calls == [0, *[len(optimizer.state)] * 3]


def test_a_step_hook_gets_its_gradients_or_an_error():
    def with_hook(model):
        optimizer = ADAMW(model)
        optimizer.register_step_pre_hook(lambda *_: model.head.bias.grad.mul_(2) is None or None)
        return optimizer

    model = Net()
    assert_trains_as_by_hand(model, with_hook, batches(4), None, "min")
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(tracesplit.TraceSplitError, match=r"step hook .* reads the gradients"):
        tracesplit.train_step(model, with_hook(model), budget=tight(model))(*batches(4)[0])
    assert_identical(list(model.parameters()), before)


@MODES
def test_the_result_is_detached(mode):
    Result = dataclasses.make_dataclass("Result", ["loss", "extra"])
    model = nn.Linear(4, 4)

    def target(x):
        y = model(x)
        return Result(y.sum()[None], (y[0], {"other": y.square().mean()}))

    result = tracesplit.train_step(target, ADAMW(model), budget="1MiB", mode=mode)(torch.ones(2, 4))
    assert not any(
        t.requires_grad for t in (result.loss, result.extra[0], result.extra[1]["other"])
    )


@pytest.mark.parametrize("value", [0, -1.0, float("nan"), "1", True, torch.tensor([1.0, 2.0])])
def test_a_bad_max_grad_norm_is_refused(value):
    model = nn.Linear(2, 2)
    with pytest.raises((TypeError, ValueError), match="max_grad_norm"):
        tracesplit.train_step(model, ADAMW(model), max_grad_norm=value)


@pytest.mark.parametrize(
    "pick", [lambda r: r["logits"], lambda r: {"out": r["loss"]}, lambda r: r["loss"].detach()]
)
def test_a_result_without_a_loss_changes_nothing(pick):
    model, (batch,) = Net(2), batches(4)
    step = tracesplit.train_step(lambda ids: pick(model(ids)), ADAMW(model))
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    with pytest.raises(TypeError, match="loss"):
        step(*batch)
    assert_identical((model.state_dict(), torch.get_rng_state()), before)


def test_existing_gradients_are_refused_and_kept():
    model, (batch,) = Net(2), batches(4)
    model(*batch)["loss"].backward()
    before = copy.deepcopy((model.state_dict(), model.head.bias.grad))
    with pytest.raises(tracesplit.TraceSplitError, match="already has a gradient"):
        tracesplit.train_step(model, ADAMW(model))(*batch)
    assert_identical((model.state_dict(), model.head.bias.grad), before)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_failure_says_whether_parameters_were_stepped(max_norm):
    model = Net()
    model.embedding.weight.register_hook(lambda grad: 1 / 0)
    step = tracesplit.train_step(model, ADAMW(model), max_grad_norm=max_norm, budget="min")
    with pytest.raises(Exception, match="division by zero") as caught:
        step(*batches(4)[0])
    assert ("parameters were stepped" in str(caught.value)) == (max_norm is None)
    assert all(p.grad is None for p in model.parameters())


def test_a_backward_that_cannot_run_twice_is_noticed():
    class Overwrites(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = 1.0
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.factor *= 2
            return grad * ctx.factor

    model = Net()
    options = {"max_grad_norm": 1.0, "budget": "min", "mode": "live"}
    step = tracesplit.train_step(
        lambda x: Overwrites.apply(model(x)["loss"]), ADAMW(model), **options
    )
    with pytest.raises(tracesplit.TraceSplitError, match="cannot run twice"):
        step(*batches(4)[0])


@EARLY
def test_traced_parts_of_a_live_call_step_early(max_norm):
    class Untraceable(Net):
        def __init__(self):
            super().__init__()
            inner = list(self.blocks)
            self.blocks = nn.ModuleList(nn.Sequential(*inner[i : i + 2]) for i in range(0, 24, 2))

        def forward(self, ids):
            logits = self.head(self.hidden(ids))
            return logits[logits > 0].mean()

    model = Untraceable()
    with pytest.warns(UserWarning, match="runs live"):
        step = assert_trains_as_by_hand(model, ADAMW, batches(4, 4, 4), max_norm, tight(model))
    assert "blocks.*" in tracesplit.last_split(step).report().to_dict()["why_live"]


def test_the_disabled_library_runs_the_loop_by_hand(monkeypatch):
    monkeypatch.setenv("TRACESPLIT_DISABLE", "1")
    step = assert_trains_as_by_hand(Net(2), ADAMW, batches(4, 4), 0.05, "min")
    assert tracesplit.last_split(step) is None


def test_a_live_step_is_refused_before_it_changes_a_weight():
    model = nn.Sequential(nn.Linear(2048, 64), *(nn.Linear(64, 64) for _ in range(4)))
    before, budget = copy.deepcopy(model.state_dict()), 5 * storage_bytes(model.parameters())
    step = tracesplit.train_step(lambda x: model(x).sum(), ADAMW(model), budget=budget, mode="live")
    step.optimizer.param_groups[1]["foreach"] = False
    with pytest.raises(tracesplit.BudgetError, match="largest parameter"):
        step(torch.ones(2, 2048))
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("is_argument", [False, True])
def test_frozen_weights_that_come_later_are_counted(is_argument):
    head, small = nn.Linear(8, 1), nn.Sequential(nn.Linear(8, 8)).requires_grad_(False)
    large = nn.Sequential(nn.Linear(8, 2**15), nn.Linear(2**15, 8)).requires_grad_(False)
    step = tracesplit.train_step(lambda body, x: head(body(x)).sum(), ADAMW(head), budget="1MiB")
    step(small, torch.ones(1, 8))
    with pytest.raises(tracesplit.BudgetError, match=r"2\.1 MiB of parameters"):
        step(large if is_argument else small.append(large), torch.ones(1, 8))
