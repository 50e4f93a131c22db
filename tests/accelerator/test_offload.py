"""`offload` parks saved values on the host, within its limit, where that beats a rerun."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, distance, rng_states
from tests.standin import capacity, waits_of
from tests.training.loops import ADAMW, assert_trains_as_by_hand
from tracesplit.kernels import measuring, offloading

pytestmark = pytest.mark.only_on("standin", "cuda")
MODES = pytest.mark.parametrize("mode", ["traced", "live"])
ROWS, WIDTH = 256, 32
LAYER = ROWS * WIDTH * 4
"""The bytes of one block's input."""
TIGHT = 20 * LAYER


class Deep(nn.Module):
    def __init__(self, depth=40):
        super().__init__()
        block = lambda: (nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))  # noqa: E731
        self.blocks = nn.ModuleList(nn.Sequential(*block()) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x.flip(0).t().contiguous().t())
        return x.square().mean()


def link(bytes_per_second):
    """Measuring finds this speed for the copies. Live calls time their own."""
    measured = measuring._run

    def run(op, real):
        cost = measured(op, real)
        is_copy = op.target in (offloading.to_host, offloading.from_host)
        return cost._replace(time=op.defines[0].nbytes / bytes_per_second) if is_copy else cost

    return mock.patch.object(measuring, "_run", run)


@pytest.fixture
def slabs():
    """A weak reference to each pinned allocation, and the most bytes that were pinned at once."""
    allocate, made = offloading._allocate, mock.Mock(references=[], most=0)

    def counted(nbytes, is_pinned):
        memory = allocate(nbytes, is_pinned)
        made.references += [weakref.ref(memory)] * is_pinned
        sizes = (len(each()) for each in made.references if each() is not None)
        made.most = max(made.most, sum(2 ** (n - 1).bit_length() for n in sizes))
        return memory

    with mock.patch.object(offloading, "_allocate", counted):
        yield made


def offloaded(compiled):
    return sum(value.host_bytes for value in tracesplit.last_split(compiled).saved_values)


def assert_same_within(limit, model, fast, sizes=(ROWS,), calls=1):
    def steps(run):
        torch.manual_seed(1)
        for rows in sizes:
            model.zero_grad()
            inputs = [torch.randn(rows, WIDTH) for _ in range(calls)]
            peak = peak_of(lambda inputs=inputs: sum(map(run, inputs)).backward())
            assert run is model or peak <= limit
            yield [p.grad.cpu() for p in model.parameters()], rng_states()

    ours, eager = list(steps(fast)), list(steps(model))
    if calls == 1:
        assert_identical(ours, eager)
    for (got, _), (wanted, _) in zip(ours, eager, strict=True):
        assert max(map(distance, got, wanted)) < 1e-5


@MODES
def test_changing_sizes_keep_the_budget_and_every_bit(mode, slabs):
    model = Deep()
    fast = tracesplit.compile(model, budget=TIGHT, offload="8MiB", mode=mode)
    assert_same_within(TIGHT, model, fast, (ROWS, 200, 131, 255, ROWS))
    assert 0 < offloaded(fast) <= 2**23 and 0 < slabs.most <= 2**23
    report, split = tracesplit.last_split(fast).report(), tracesplit.last_split(fast)
    assert "offloaded to the host" in str(report) and "offloaded to the host" in report.html()
    facts = report.to_dict()
    assert facts["offloaded_bytes"] == offloaded(fast) and split.saved_bytes <= TIGHT
    assert min(facts["at_peak"]["bytes_by_kind"].values()) > 0


@pytest.mark.parametrize(("speed", "offloads"), [(1e13, True), (1e7, False)])
def test_a_plan_offloads_on_a_fast_link_and_reruns_on_a_slow_one(speed, offloads):
    with link(speed):
        split = tracesplit.split(Deep(), (torch.randn(ROWS, WIDTH),), budget="40%", offload="1GiB")
    assert any(value.host_bytes for value in split.saved_values) == offloads
    assert ("aten.addmm" in str(split.backward_trace)) != offloads


def test_a_slow_link_serves_if_nothing_else_fits():
    class Unrepeatable(nn.Module):
        def forward(self, x):
            for _ in range(30):
                x = (x + torch.randn_like(x)).sin()
            return x.sum()

    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    options = {"budget": 8 * LAYER, "save": ["aten.randn_like", "aten.add"]}
    with link(1e7):
        with pytest.raises(tracesplit.BudgetError, match="With offload="):
            tracesplit.compile(Unrepeatable(), **options)(x)
        fast = tracesplit.compile(Unrepeatable(), **options, offload="4MiB")
        assert peak_of(lambda: fast(x).backward()) <= 8 * LAYER


def test_a_refusal_names_an_offload_that_meets_the_budget():
    model = Deep()
    least = tracesplit.split(model, (torch.randn(ROWS, WIDTH),), budget="min").peak_bytes
    with pytest.raises(tracesplit.BudgetError, match="With offload='") as caught:
        tracesplit.compile(model, budget=least * 9 // 10)(torch.randn(ROWS, WIDTH))
    size = str(caught.value).partition("offload='")[2].partition("'")[0]
    fast = tracesplit.compile(model, budget=least * 9 // 10, offload=size)
    assert_same_within(least * 9 // 10, model, fast)


def test_a_live_call_parks_what_it_may_not_rerun():
    model, options = Deep(), {"budget": TIGHT, "mode": "live", "save": ["blocks"]}
    with pytest.raises(tracesplit.BudgetError, match="With offload"):
        tracesplit.compile(model, **options)(torch.randn(ROWS, WIDTH))
    assert_same_within(
        TIGHT, model, tracesplit.compile(model, **options, offload="8MiB"), [ROWS] * 2
    )


@MODES
def test_a_small_host_limit_holds_with_its_rounding(mode, slabs):
    model, limit = Deep(), 5 * LAYER + 1000
    with link(1e13):
        fast = tracesplit.compile(model, budget=2 * TIGHT, offload=limit, mode=mode)
        assert_same_within(2 * TIGHT, model, fast, (ROWS, 250, 100))
    assert offloaded(fast) <= limit and slabs.most <= limit
    assert mode == "live" or slabs.most > 0


@MODES
def test_pinned_memory_is_reused_and_is_freed_with_the_callable(mode, slabs):
    model = Deep()
    fast = tracesplit.compile(model, budget=TIGHT, offload="16MiB", mode=mode)
    for rows in (ROWS, ROWS - 1, ROWS):
        fast(torch.randn(rows, WIDTH)).backward()
    count = len(slabs.references)
    for rows in range(ROWS - 40, ROWS, 9):
        fast(torch.randn(rows, WIDTH)).backward()
    assert 0 < count == len(slabs.references)
    del fast
    gc.collect()
    assert not any(each() is not None for each in slabs.references)


@MODES
def test_plain_memory_serves_if_pinning_fails(mode):
    allocate, model = offloading._allocate, Deep()

    def failing(nbytes, is_pinned):
        if is_pinned:
            raise RuntimeError("CUDA error: out of memory")
        return allocate(nbytes, is_pinned)

    with mock.patch.object(offloading, "_allocate", failing):
        fast = tracesplit.compile(model, budget=TIGHT, offload="8MiB", mode=mode)
        assert_same_within(TIGHT, model, fast)
    assert offloaded(fast)


@MODES
def test_calls_that_share_a_budget_share_the_host_too(mode):
    model, limit, most = Deep(), 2 * TIGHT, []
    fast = tracesplit.compile(model, budget=tracesplit.Budget(limit), offload="1MiB", mode=mode)

    def call(x):
        loss = fast(x)
        most.append(sum(most[len(most) // 3 * 3 :][-1:]) + offloaded(fast))
        return loss

    with link(1e13):
        assert_same_within(limit, model, call, [ROWS] * 2, calls=3)
    assert 0 < max(most) <= 2**20


def test_a_call_without_room_on_the_host_still_finds_its_small_plans():
    model, limit = Deep(), 22 * LAYER
    with link(1e13):
        fast = tracesplit.compile(model, budget=tracesplit.Budget(limit), offload=4 * LAYER)
        assert_same_within(limit, model, fast, calls=3)


def test_both_runs_of_a_checkpoint_take_the_same_plan():
    model = Deep()
    fast = tracesplit.compile(model, budget=TIGHT, offload=48 * LAYER)

    def twice(x):
        return fast(x) + fast(x.sin())

    def gradients(run):
        torch.manual_seed(0)
        return torch.autograd.grad(run(torch.randn(ROWS, WIDTH)), [*model.parameters()])

    with link(1e13):
        ours = gradients(lambda x: checkpoint(twice, x, use_reentrant=False))
    assert offloaded(fast)
    assert_identical(ours, gradients(lambda x: model(x) + model(x.sin())))


def test_saved_values_outlive_their_callable(slabs):
    fast = tracesplit.compile(Deep(), budget=TIGHT, offload="8MiB")
    loss = fast(torch.randn(ROWS, WIDTH))
    del fast
    gc.collect()
    loss.backward()
    del loss
    gc.collect()
    assert slabs.references and not any(each() is not None for each in slabs.references)


@pytest.mark.only_on("standin")
@MODES
def test_auto_offloads_on_a_small_device(mode):
    model = Deep()
    fast, x = (
        tracesplit.compile(model, budget="auto", offload="8MiB", mode=mode),
        torch.randn(ROWS, WIDTH),
    )
    with capacity(TIGHT), link(1e13):
        for _ in range(2):
            model.zero_grad()
            fast(x).backward()
    assert offloaded(fast)


@MODES
@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_a_train_step_offloads(mode, max_norm):
    inputs, options = [(torch.randn(rows, WIDTH),) for rows in (ROWS, 250)], {"mode": mode}
    step = assert_trains_as_by_hand(
        Deep(), ADAMW, inputs, max_norm, 36 * LAYER, offload="8MiB", **options
    )
    assert offloaded(step)


def test_chunks_and_offloading_work_together():
    model, head = Deep(), nn.Linear(WIDTH, 2048)

    def loss(x, y):
        for block in model.blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(head(x), y)

    x, y = torch.randn(ROWS, WIDTH), torch.randint(2048, (ROWS,))
    with link(1e13):
        fast = tracesplit.compile(loss, budget="min", exact=False, offload="8MiB")
        result = tracesplit.verify(fast, x, y)
    logits = ROWS * 2048 * 4
    assert result and result.measured_peak_bytes <= logits / 2 and offloaded(fast)


@MODES
def test_a_retained_graph_and_other_cotangents_find_their_values(mode):
    model, x = Deep(), torch.randn(ROWS, WIDTH, requires_grad=True)

    def gradients(run):
        torch.manual_seed(0)
        output = run(x)
        (first,) = torch.autograd.grad(output, x, retain_graph=True)
        return first, torch.autograd.grad(output.sin(), x)

    fast = tracesplit.compile(model, budget="min", offload="8MiB", mode=mode)
    assert_identical(gradients(fast), gradients(model))
    assert offloaded(fast)


@pytest.mark.only_on("standin")
def test_copies_do_not_make_the_host_wait():
    model, x = Deep(), torch.randn(ROWS, WIDTH)
    fast = tracesplit.compile(model, budget=TIGHT, offload="8MiB")
    fast(x).backward()
    assert offloaded(fast) and waits_of(lambda: fast(x).backward()) <= 1


def lora_llama(layers):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, vocab_size=64, use_cache=False, **sizes
    )
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).train()


@pytest.mark.slow
def test_a_deep_llama_takes_half_of_checkpoints_peak_at_any_depth():
    from benchmarks.peers import checkpointed

    ids, peaks = torch.randint(64, (1, 512)), {}
    for layers in (16, 32):
        model = lora_llama(layers)
        loss = lambda ids, model=model: model(ids, labels=ids).loss  # noqa: E731
        weights = [p for p in model.parameters() if p.requires_grad]

        def measured(run, weights=weights):
            grads = []
            peak = peak_of(lambda: grads.extend(torch.autograd.grad(run(ids), weights)))
            return peak, [each.cpu() for each in grads]

        peak, grads = measured(tracesplit.compile(loss, budget="min", offload="1GiB"))
        theirs, expected = measured(checkpointed(loss, model, ("LlamaDecoderLayer",)))
        assert_identical(grads, expected)
        peaks[layers] = peak - sum(max(each.nbytes, 512) for each in weights)
    assert peak <= theirs / 2 and peaks[32] <= 1.02 * peaks[16]
