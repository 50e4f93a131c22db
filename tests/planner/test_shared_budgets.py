"""One `Budget` bounds all the calls of a step, from the first step on."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, distance, mlp, on_cpu_only, tensors

MODES = pytest.mark.parametrize("mode", ["traced", "live"])
ROWS = 512

pytestmark = pytest.mark.filterwarnings("error:tracesplit")


def block():
    return nn.Sequential(
        nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), mlp(1, 128), nn.Linear(128, 32)
    )


def blocks(count=12):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(count)))


def each_under(budget, model, mode="traced"):
    return nn.Sequential(*(tracesplit.compile(each, budget=budget, mode=mode) for each in model))


def trained(model, step, sizes):
    """`step` takes a size and runs both passes."""
    grads, peaks = [], []
    for number, size in enumerate(sizes):
        torch.manual_seed(number)
        model.zero_grad()
        peaks.append(peak_of(step(size)))
        grads.append([p.grad for p in model.parameters()])
    return grads, peaks


def chain(run):
    def step(rows):
        x = torch.randn(rows, 32)
        return lambda: run(x).square().mean().backward()

    return step


def reruns(model):
    return sum(
        tracesplit.last_split(each).report().to_dict()["relative_time"] - 1 for each in model
    )


@pytest.mark.parametrize("modes", [["traced"], ["live"], ["traced", "live"]], ids=str)
@pytest.mark.parametrize(
    "sizes", [[ROWS] * 3, on_cpu_only([300, ROWS, 100, 400])], ids=["fixed", "ragged"]
)
def test_twelve_blocks_keep_one_budget_and_use_it(modes, sizes):
    model = blocks()
    expected, eager = trained(model, chain(model), sizes)
    budget = tracesplit.Budget(limit := max(eager) // 3)
    fast = nn.Sequential(
        *(
            tracesplit.compile(b, budget=budget, mode=modes[i % len(modes)])
            for i, b in enumerate(model)
        )
    )
    actual, peaks = trained(model, chain(fast), sizes)
    assert_identical(actual, expected)
    assert max(peaks) <= limit and peaks[-1] > 0.7 * limit


@pytest.mark.only_on("cpu")
def test_blocks_rerun_about_as_much_as_the_whole_model():
    model = blocks()
    limit = trained(model, chain(model), [ROWS])[1][0] // 2
    whole, parts = (
        tracesplit.compile(model, budget=limit),
        each_under(tracesplit.Budget(limit), model),
    )
    for fast in (whole, parts):
        trained(model, chain(fast), [ROWS] * 2)
    assert reruns(parts) / len(parts) <= reruns([whole]) + 0.03


def contrastive(run):
    def step(lengths):
        batches = [torch.randn(length, 32) for length in lengths]
        return lambda: torch.stack([run(x).mean(0) for x in batches]).prod(0).sum().backward()

    return step


@MODES
def test_the_forwards_of_a_contrastive_loss_even_if_one_more_comes(mode):
    model, two = blocks(6), (ROWS, ROWS)
    sizes = [two, two, two, (ROWS,) * 3, (ROWS,) * 3, (100, ROWS), two, (ROWS,)]
    expected, eager = trained(model, contrastive(model), sizes)
    fast = tracesplit.compile(model, budget=tracesplit.Budget(limit := eager[0] // 2), mode=mode)
    actual, peaks = trained(model, contrastive(fast), sizes)
    assert max(peaks) <= limit and peaks[2] > 0.6 * limit
    assert max(map(distance, tensors(actual), tensors(expected))) < 1e-5


@MODES
def test_backwards_in_the_order_of_their_forwards(mode):
    def first_in_first_out(run):
        def step(rows):
            batches = [torch.randn(rows, 32) for _ in range(2)]
            return lambda: [loss.backward() for loss in [run(x) for x in batches]]

        return step

    model = blocks(6)
    loss = lambda x: model(x).square().mean()  # noqa: E731
    expected, eager = trained(model, first_in_first_out(loss), [ROWS] * 3)
    fast = tracesplit.compile(loss, budget=tracesplit.Budget(limit := eager[0] // 2), mode=mode)
    actual, peaks = trained(model, first_in_first_out(fast), [ROWS] * 3)
    assert_identical(actual, expected)
    assert max(peaks) <= limit


@MODES
def test_a_share_is_of_all_the_calls(mode):
    model = blocks(8)
    eager = trained(model, chain(model), [ROWS])[1][0]
    peaks = trained(model, chain(each_under(tracesplit.Budget("50%"), model, mode)), [ROWS] * 3)[1]
    assert max(peaks) <= 0.53 * eager and peaks[-1] > 0.3 * eager


@MODES
def test_a_budget_that_cannot_be_met_raises_and_a_smaller_batch_then_runs(mode):
    model = blocks(6)
    fast = each_under(tracesplit.Budget(2**21), model, mode)
    with pytest.raises(tracesplit.BudgetError, match=r" out of memory\."):
        chain(fast)(4 * ROWS)()
    assert max(trained(model, chain(fast), [128] * 2)[1]) <= 2**21


def test_forwards_without_a_backward_give_their_room_back():
    model = blocks(4)
    fast = each_under(tracesplit.Budget(2**22), model)
    for _ in range(60):
        fast(torch.randn(ROWS, 32))
    assert max(trained(model, chain(fast), [ROWS] * 2)[1]) <= 2**22


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_around_each_call(reentrant):
    def under_checkpoints(model):
        def run(x):
            x.requires_grad_()
            for each in model:
                x = checkpoint(each, x, use_reentrant=reentrant)
            return x

        return chain(run)

    model = blocks(4)
    fast = each_under(tracesplit.Budget(2**23), model)
    assert_identical(*(trained(model, under_checkpoints(m), [ROWS] * 3)[0] for m in (fast, model)))


@pytest.mark.only_on("cpu")
def test_the_graphs_of_dynamo():
    model = blocks(4)

    def function(x):
        y = model[:2](x)
        torch._dynamo.graph_break()
        return model[2:](y)

    expected, eager = trained(model, chain(model), [ROWS] * 3)
    options = {"budget": tracesplit.Budget(limit := eager[0] // 2)}
    fast = torch.compile(function, backend="tracesplit", options=options)
    actual, peaks = trained(model, chain(fast), [ROWS] * 3)
    assert_identical(actual, expected)
    assert max(peaks) <= limit


def test_copies_and_pickles_go_on_sharing():
    fast = each_under(tracesplit.Budget(2**22), blocks())
    for own in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert max(trained(own, chain(own), [ROWS] * 2)[1]) <= 2**22


def test_split_and_verify_take_a_shared_budget():
    model, x = blocks(4), torch.randn(ROWS, 32)
    assert tracesplit.split(model, (x,), budget=tracesplit.Budget("3MiB")).peak_bytes <= 3 * 2**20
    assert tracesplit.split(model, (x,), budget="auto").peak_bytes
    assert tracesplit.verify(tracesplit.compile(model, budget="auto"), x)


@pytest.mark.parametrize("limit", [None, 0, 0.5, "lots"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises((TypeError, ValueError)):
        tracesplit.Budget(limit)


@MODES
def test_calls_that_together_pass_a_plain_budget_warn_once(mode):
    model = blocks(4)
    limit = trained(model, chain(model), [ROWS])[1][0] * 3 // 4
    fast = tracesplit.compile(model, budget=limit, mode=mode)
    trained(model, chain(fast), [ROWS] * 2)
    trained(model, contrastive(fast), [(8, 8)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained(model, contrastive(fast), [(ROWS,) * 3] * 2)
    assert sum("tracesplit.Budget" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["traced", "live"])
def test_with_no_limit_a_program_keeps_the_peak_of_its_own_checkpoints(mode, reentrant):
    model = blocks(8)

    def run(x):
        x = model[0](x)
        for each in model[1:]:
            x = checkpoint(each, x, use_reentrant=reentrant)
        return x

    expected, theirs = trained(model, chain(run), [ROWS] * 2)
    actual, ours = trained(model, chain(fast := tracesplit.compile(run, mode=mode)), [ROWS] * 2)
    assert_identical(actual, expected)
    assert max(ours) <= max(theirs) * (1 if mode == "traced" else 1.01)
    assert mode == "live" or tracesplit.last_split(fast).eager_peak_bytes > 2 * max(theirs)


@MODES
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_earlier_calls_give_way_to_one_that_was_not_expected(mode, norm):
    def story(run):
        """One backward is skipped while its loss lives on, and later a step has two calls."""
        seen, peaks = [], []
        for number, count in enumerate((1, 1, 0, 1, 1, 1, 2, 2, 2)):
            torch.manual_seed(number)
            model.zero_grad()
            batches = [torch.randn(ROWS, 32) for _ in range(count or 1)]

            def step(batches=batches, count=count):
                losses[0] = sum(run(x).square().mean() for x in batches)
                return losses[0].backward() if count else None

            peaks.append(peak_of(step))
            seen.append([p.grad for p in model.parameters()])
        return seen, peaks

    model, losses = nn.Sequential(*blocks(6), norm(32)), [None]
    expected, eager = story(model)
    limit = eager[0] * 2 // 3
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*more calls than the last")
        actual, peaks = story(tracesplit.compile(model, budget=tracesplit.Budget(limit), mode=mode))
    assert max(map(distance, tensors(actual), tensors(expected))) < 1e-5
    assert max(peaks[:6] + peaks[7:]) <= limit and peaks[1] > 0.8 * limit


def test_a_call_that_has_given_way_notices_a_changed_input():
    model = blocks(6)
    limit = trained(model, chain(model), [ROWS])[1][0] * 2 // 3
    fast = tracesplit.compile(model, budget=tracesplit.Budget(limit))
    trained(model, chain(fast), [ROWS] * 2)
    first, _ = (fast(torch.randn(ROWS, 32)).square().mean() for _ in range(2))
    del _
    model[0][1].weight.data.mul_(2)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="modified"):
        first.backward()


def test_live_blocks_drop_again_when_the_graph_is_retained():
    model, x = blocks(8), torch.randn(ROWS, 32)
    limit = trained(model, chain(model), [ROWS])[1][0] // 2
    fast = each_under(tracesplit.Budget(limit), model, "live")
    model.zero_grad()
    assert peak_of(lambda: fast(x).square().mean().backward(retain_graph=True)) <= limit
