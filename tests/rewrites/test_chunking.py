"""`exact=False` and `outputs`: rounding may change, and nothing else."""

import collections
import copy
import dataclasses
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import distance, is_close_below, on_cpu_only, rand, rng_states, step_peak

BATCH, LENGTH, WIDTH, WORDS = 3, 67, 16, 1500  # No chunk size divides 67.
LOGITS = BATCH * LENGTH * WORDS * 4


@pytest.fixture(autouse=True)
def at_any_speed(monkeypatch):
    """On steps this small a loop's calls outweigh its work, and timing must not decide a test."""
    monkeypatch.setattr("tracesplit.planner.choice.SLOWEST", 1e3)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def gathered(logits, labels):
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
    sums = (chosen.squeeze(-1) * (labels[:, 1:] >= 0)).sum(-1)
    return -F.logsigmoid(0.1 * (sums[0] - sums[1:])).mean()


def distilled(x, weight, bias, labels):
    with torch.no_grad():
        teacher = F.linear(x.flip(-1), weight.flip(0))
    student = F.log_softmax(F.linear(x, weight) / 2, -1)
    return F.kl_div(student, F.softmax(teacher / 2, -1), reduction="batchmean")


def on_logits(loss):
    return lambda x, weight, bias, labels: loss(F.linear(x, weight), labels)


def class_weights(like):
    return torch.linspace(0.5, 2, WORDS, dtype=like.dtype)


HEADS = {
    "plain": on_logits(flat),
    "summed": on_logits(lambda z, y: flat(z, y, reduction="sum") / 7),
    "per token": on_logits(lambda z, y: (flat(z, y, reduction="none") * (y.flatten() % 3)).mean()),
    "shifted": on_logits(lambda z, y: flat(z[:, :-1].contiguous(), y[:, 1:])),
    "completion only": on_logits(lambda z, y: flat(z[:, 20:-1], y[:, 21:])),
    "classes in the middle": on_logits(lambda z, y: F.cross_entropy(z.transpose(1, 2), y)),
    "smoothed": on_logits(lambda z, y: flat(z, y, label_smoothing=0.1)),
    "weighted": on_logits(lambda z, y: flat(z, y, weight=class_weights(z))),
    "smoothed and weighted": on_logits(
        lambda z, y: flat(z, y, weight=class_weights(z), label_smoothing=0.1)
    ),
    "capped": on_logits(lambda z, y: flat(torch.tanh(z / 3) * 3, y)),
    "upcast": on_logits(lambda z, y: flat(z.to(torch.promote_types(z.dtype, torch.float32)), y)),
    "z-loss": on_logits(lambda z, y: flat(z, y) + 1e-2 * z.logsumexp(-1).square().mean()),
    "scaled": on_logits(lambda z, y: flat(z, y) * 1000),
    "bias": lambda x, weight, bias, y: flat(F.linear(x, weight, bias), y),
    "tied": lambda x, weight, bias, y: flat(F.linear(x + weight[y.abs()], weight), y),
    "frozen": lambda x, weight, bias, y: flat(F.linear(x, weight.detach()), y),
    "preference": on_logits(gathered),
    "distillation": distilled,
}
OTHER_SPELLINGS = {
    "indexed": lambda z, y: (
        z.flatten(0, 1).log_softmax(-1)[torch.arange(y.numel()), y.flatten()].mean()
    ),
    "stacked": lambda z, y: (
        z.gather(-1, y.abs()[..., None])[..., 0] - torch.stack([row.logsumexp(-1) for row in z])
    ).mean(),
    "one of the sequences again": lambda z, y: gathered(z, y) + flat(z[:1, :-1], y[:1, 1:]),
    "with a logged maximum": lambda z, y: flat(z, y) + z.detach().max(),
    "padded": lambda z, y: flat(F.pad(z, (0, 5)), y),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, z.detach().cos().abs()),
    "squared": lambda z, y: F.mse_loss(z, z.detach().cos()) + F.huber_loss(z, z.detach() * 3),
    "maximum": lambda z, y: z.amax(-1).mean(),
}


def head_inputs(dtype=torch.float32):
    torch.manual_seed(0)
    labels = torch.randint(WORDS, (BATCH, LENGTH))
    labels[:, 25:50] = labels[1] = -100  # Whichever way the rows are cut, a chunk is all ignored.
    shapes = (BATCH, LENGTH, WIDTH), (WORDS, WIDTH), (WORDS,)
    tensors = [(torch.randn(shape) / 2).bfloat16().to(dtype).requires_grad_() for shape in shapes]
    return (*tensors, labels)


def step(function, *args, scale=0.37):
    """The loss and the gradients, and the measured peak."""
    leaves = [x for x in args if x.requires_grad]
    leaves += [p for p in function.parameters()] if isinstance(function, nn.Module) else []
    seen, cotangent = [], torch.tensor(scale)

    def run():
        loss = function(*args)
        seen.extend([loss, *torch.autograd.grad(loss, leaves, cotangent, allow_unused=True)])

    torch.manual_seed(1)
    peak = peak_of(run)
    return [*seen, *rng_states()], peak


def check(function, *args, share, most=2**60):
    expected, eager_peak = step(function, *args)
    budget = int(min(share * eager_peak, most))
    fast = tracesplit.compile(function, budget=budget, exact=False)
    for _ in range(2):
        actual, peak = step(fast, *args)
        assert peak <= budget
        assert max(map(distance, actual, expected)) < 1e-5
    split = tracesplit.last_split(fast)
    assert is_close_below(peak, split.peak_bytes, 1 - 1 / 1.05)
    assert "for chunk in range(" in str(split.forward_trace)
    return split


@pytest.mark.parametrize("name", HEADS)
def test_a_head_runs_in_less_than_its_logits(name):
    check(HEADS[name], *head_inputs(), share=0.2, most=LOGITS * 1.3 - 1)


@pytest.mark.parametrize("name", OTHER_SPELLINGS)
def test_other_spellings_of_a_loss(name):
    check(on_logits(OTHER_SPELLINGS[name]), *head_inputs(), share=0.25, most=LOGITS - 1)


@pytest.mark.filterwarnings("ignore:tracesplit")
@pytest.mark.parametrize(
    "pick", [lambda z: z.amax(-1), lambda z: (z * (z == z.amax(-1, True))).sum(-1)]
)
def test_a_maximum_is_still_found_when_backward_rounds_differently(pick):
    def function(x, weight):
        return pick(x @ weight.t())

    args = rand(1, 257, 64), rand(2000, 64)
    actual, expected = (
        torch.autograd.grad(run(*args).sum(), args, create_graph=True)
        for run in (tracesplit.compile(function, budget="min", exact=False), function)
    )
    assert max(map(distance, actual, expected)) < 1e-5


def test_one_operand_read_against_two_windows_of_the_rows():
    def function(x, weight, target):
        z = (x @ weight).log_softmax(-1)
        return F.mse_loss(z[1:], target) + 2 * F.mse_loss(z[:-1], target)

    check(function, rand(201, 16), rand(16, 1500), torch.randn(1500, 200).t(), share=0.25)


def test_a_loss_that_is_summed_outside_keeps_the_budget_on_the_first_step():
    args, budget = head_inputs(), LOGITS
    per_token = on_logits(lambda z, y: flat(z, y, reduction="none"))
    fast = tracesplit.compile(per_token, budget=budget, exact=False)
    actual, peak = step(lambda *args: fast(*args).sum(), *args)
    expected, _ = step(lambda *args: per_token(*args).sum(), *args)
    assert peak <= budget and max(map(distance, actual, expected)) < 1e-5


@pytest.mark.parametrize("name", [name for name in HEADS if name != "preference"])
def test_a_scalar_loss_repeats_no_matmul(name):
    split = tracesplit.split(HEADS[name], head_inputs(), budget="25%", exact=False)
    assert not re.search(r"mm_?\.default", str(split.backward_trace))


@pytest.mark.parametrize("scales", [[1.0], [0.37, 1 / 3, 0.1, 0.7, 5.0]], ids=str)
@pytest.mark.parametrize("name", HEADS)
def test_bfloat16_is_about_as_accurate_as_eager(name, scales):
    """How a cotangent happens to round can halve eager's error, so several are taken together."""
    fast = tracesplit.compile(HEADS[name], budget="35%", exact=False)

    def gradients(function, dtype):
        steps = [step(function, *head_inputs(dtype), scale=scale)[0][1:3] for scale in scales]
        return [
            torch.stack([g.double() / scale for g, scale in zip(grads, scales, strict=True)])
            for grads in zip(*steps, strict=True)
            if grads[0] is not None
        ]

    exact, eager = (gradients(HEADS[name], dtype) for dtype in (torch.float64, torch.bfloat16))
    for got, usual, want in zip(gradients(fast, torch.bfloat16), eager, exact, strict=True):
        assert distance(got, want) <= 2 * distance(usual, want)
    assert "for chunk" in str(tracesplit.last_split(fast).forward_trace)


def test_float16_gradients_are_scaled_before_they_can_underflow():
    def function(*args):
        return HEADS["upcast"](*args) / 1024

    expected, _ = step(function, *head_inputs(torch.float16), scale=2.0**20)
    fast = tracesplit.compile(function, budget="min", exact=False)
    actual, _ = step(fast, *head_inputs(torch.float16), scale=2.0**20)
    assert max(map(distance, actual, expected)) < 2e-3


def test_a_backward_that_is_not_linear_gets_the_real_cotangent():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.clamp(-1e-5, 1e-5))

    check(on_logits(lambda z, y: flat(Clipped.apply(z), y)), *head_inputs(), share=0.25)


def test_all_labels_ignored_gives_eagers_nan():
    *tensors, labels = head_inputs()
    labels = torch.full_like(labels, -100)
    fast = tracesplit.compile(HEADS["plain"], budget="min", exact=False)
    actual, expected = (step(f, *tensors, labels)[0] for f in (fast, HEADS["plain"]))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_retain_graph_and_create_graph_after_one_sweep():
    def story(function):
        x, weight, bias, labels = head_inputs()
        loss = function(x, weight, bias, labels)
        first = torch.autograd.grad(loss * 2, weight, retain_graph=True)
        (again,) = torch.autograd.grad(loss, weight, create_graph=True)
        return [*first, again, *torch.autograd.grad(again.square().sum(), x)]

    with pytest.warns(UserWarning, match="create_graph"):
        actual = story(tracesplit.compile(HEADS["bias"], budget="25%", exact=False))
    assert max(map(distance, actual, story(HEADS["bias"]))) < 1e-5


def test_a_wide_gated_mlp():
    def function(x, gate, up, down):
        return ((F.silu(x @ gate) * (x @ up)) @ down).cumsum(1).square().mean()

    check(function, rand(5, 101, 8), rand(8, 512), rand(8, 512), rand(512, 8), share=0.15)


@pytest.mark.parametrize("dropout", [0.0, on_cpu_only(0.2)])
def test_attention_that_materialises_its_scores(dropout):
    def function(query, key, value, mask):
        scores = (query @ key.transpose(-1, -2) / 3).masked_fill(mask, -1e9)
        return (F.dropout(scores.softmax(-1), dropout) @ value).cumsum(2).square().mean()

    mask = torch.ones(203, 203, dtype=torch.bool).triu(1)
    check(function, *(rand(2, 3, 203, 4) for _ in range(3)), mask, share=0.25)


def test_batch_norm_stays_whole():
    model = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 2))
    fast = tracesplit.compile(model, budget="min", exact=False)
    assert tracesplit.verify(fast, torch.randn(500, 8))


def language_model():
    hf = pytest.importorskip("transformers")
    config = hf.LlamaConfig(
        num_hidden_layers=2, hidden_size=16, intermediate_size=48, num_attention_heads=2
    )
    config.vocab_size, config.use_cache = 4000, False
    ids = torch.randint(4000, (2, 129))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def test_a_model_that_returns_only_its_loss_never_holds_the_logits():
    model, batch = language_model()
    budget = 2 * 129 * 4000 * 4 // 2
    fast = tracesplit.compile(model, budget=budget, exact=False, outputs=["loss"])
    held = []
    assert peak_of(lambda: (held.append(fast(**batch)), held[0].loss.backward())) <= budget
    assert type(held[0]) is type(model(**batch)) and held[0].logits is None
    assert held[0][0] is held[0]["loss"]
    assert tracesplit.verify(fast, **batch)
    with torch.no_grad():
        assert fast(**batch).logits is not None


def test_logits_that_are_returned_are_right_and_can_be_differentiated():
    model, batch = language_model()
    own = copy.deepcopy(model)
    outputs = [tracesplit.compile(own, budget="min", exact=False)(**batch), model(**batch)]
    with pytest.warns(UserWarning, match="other outputs"):
        for output in outputs:
            (output.loss + output.logits.square().mean()).backward()
    assert distance(outputs[0].logits, outputs[1].logits) < 1e-6
    pairs = zip(own.parameters(), model.parameters(), strict=True)
    assert max(distance(a.grad, b.grad) for a, b in pairs) < 1e-5


@pytest.mark.parametrize(
    ("logits", "advice"),
    [
        (2.2, "With exact=False the|With outputs=.'loss'. the"),
        (0.6, "exact=False and outputs=.'loss'."),
        (0.001, r"smaller batch\.$"),
    ],
)
@pytest.mark.only_on("cpu")
def test_a_refusal_names_the_options_that_would_meet_the_budget(logits, advice):
    model, batch = language_model()
    with pytest.raises(tracesplit.BudgetError, match=advice):
        tracesplit.compile(model, budget=int(logits * 2 * 129 * 4000 * 4))(**batch)


Pair = collections.namedtuple("Pair", "loss rest")
Frozen = dataclasses.make_dataclass("Frozen", ["loss", "rest"], frozen=True)


@pytest.mark.parametrize("kind", [dict, Pair, Frozen])
def test_outputs_selects_fields(kind):
    def function(x):
        return kind(loss=x.sum(), rest=x.exp())

    x = torch.ones(3, requires_grad=True)
    assert tracesplit.compile(function, outputs=["loss"])(x) == kind(loss=x.sum(), rest=None)
    with pytest.raises(ValueError, match="no 'los'"):
        tracesplit.compile(function, outputs=["los"])(x)


def test_outputs_needs_named_fields():
    with pytest.raises(TypeError, match="returned a tuple"):
        tracesplit.compile(lambda x: (x.sum(), x), outputs=["loss"])(rand(3))
    for bad in ({"outputs": "loss"}, {"outputs": []}, {"exact": 0}):
        with pytest.raises((TypeError, ValueError)):
            tracesplit.compile(**bad)


@pytest.mark.parametrize("read", [torch.isfinite, lambda loss: (loss > 0).item()])
@pytest.mark.parametrize("rows", [(512, 512), (512, 500, 490)])
def test_the_budget_holds_while_a_guard_on_a_chunked_value_is_worked_out(read, rows):
    head = nn.Linear(16, 2048)

    def function(x, labels):
        loss = nn.functional.cross_entropy(head(x), labels)
        assert read(loss)
        return loss

    fast = tracesplit.compile(function, budget=2**21, exact=False, mode="traced")
    for count in rows:
        head.zero_grad()
        assert step_peak(fast, torch.randn(count, 16), torch.randint(2048, (count,))) <= 2**21
