"""`estimate` answers for any module or function, with nothing run and nothing changed."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, mlp, rng_states

MIB, GIB = 2**20, 2**30


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def activations(function, *args, device="cuda"):
    return tracesplit.estimate(function, args, memory="1TiB", device=device).rows[0].total_bytes


def test_a_function_with_weights_in_its_closure_is_counted_and_left_alone():
    model, x = mlp(6, 128), torch.randn(512, 128)
    optimizer = torch.optim.AdamW(model.parameters())
    before = copy.deepcopy(model.state_dict()), rng_states()
    estimate = tracesplit.estimate(
        lambda x: model(x).sum(), (x,), memory="1GiB", optimizer=optimizer, max_grad_norm=1.0
    )
    assert_identical((model.state_dict(), rng_states()), before)
    assert not optimizer.state and all(p.grad is None for p in model.parameters())
    assert [row.name for row in estimate.rows] == ["eager", "exact", "chunked", "offloaded"]
    weights = sum(p.nbytes for p in model.parameters())
    for row in estimate.rows:
        assert row.fits and row.weight_bytes == weights <= row.state_bytes / 2
        parts = row.weight_bytes, row.state_bytes, row.gradient_bytes, row.activation_bytes
        assert sum(parts) == row.total_bytes
    facts = json.loads(json.dumps(estimate.to_dict()))
    assert facts["rows"][1]["total_bytes"] == estimate.rows[1].total_bytes
    assert "is an estimate" in str(estimate) and str(estimate).endswith("max_grad_norm=1.0)")


@pytest.mark.only_on("cpu")
def test_the_line_of_code_runs_within_the_memory():
    model, x = mlp(12, 128), torch.randn(2048, 128)
    eager = tracesplit.estimate(model, (x,), memory="1GiB", device="cpu").rows[0]
    memory = eager.total_bytes // 2
    estimate = tracesplit.estimate(model, (x,), memory=memory, device="cpu")
    assert [row.fits for row in estimate.rows] == [False, True, True, True]
    exec(estimate.code, names := {"tracesplit": tracesplit, "model": model})
    cotangent = torch.ones_like(x)
    assert eager.weight_bytes + peak_of(lambda: names["model"](x).backward(cotangent)) <= memory


def test_a_model_far_larger_than_this_machine_does_not_fit():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**17, 2**17, bias=False) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    estimate = tracesplit.estimate(
        lambda x: model(x).sum(), (meta(8, 2**17),), memory="80GiB", optimizer=optimizer
    )
    assert estimate.rows[0].weight_bytes == 256 * GIB and estimate.rows[0].state_bytes >= 512 * GIB
    assert not any(row.fits for row in estimate.rows)
    assert estimate.code == "" and "Nothing fits" in str(estimate)


def test_cuda_leaves_room_for_its_context_and_for_fragmentation():
    x = meta(2**28)
    total = activations(torch.sin, x)
    fits = lambda memory: tracesplit.estimate(torch.sin, (x,), memory=memory).rows[0].fits  # noqa: E731
    assert not fits(total + GIB) and fits(2 * total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_with_dropout_is_fused_on_cuda_only(dtype):
    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1).sum()

    query, scores = meta(1, 4, 4096, 64, dtype=dtype), 4 * 4096**2 * dtype.itemsize
    assert (
        activations(attend, query) < scores / 4 < scores < activations(attend, query, device="cpu")
    )


def test_dropout_saves_a_mask_of_booleans_on_cuda_only():
    def dropouts(x):
        for _ in range(40):
            x = functional.dropout(x, 0.1)
        return x.sum()

    x = meta(MIB)
    assert 40 * MIB < activations(dropouts, x) < 60 * MIB
    assert activations(dropouts, x, device="cpu") > 160 * MIB


@pytest.mark.filterwarnings("error:.*Disabling autocast")
def test_a_step_that_is_written_for_cuda_is_followed():
    def step(x, weight):
        with torch.autocast("cuda", torch.bfloat16):
            return (x.cuda() @ weight.to("cuda") + torch.ones((), device="cuda")).softmax(1).sum()

    def by_hand(x, weight):
        return (
            (x.bfloat16() @ weight.bfloat16() + torch.ones((), device="cpu"))
            .float()
            .softmax(1)
            .sum()
        )

    args = meta(4096, 512), meta(512, 8192)
    assert activations(step, *args) == activations(by_hand, *args)


def test_a_tensor_in_a_closure_and_the_arguments_take_their_share():
    table, x = torch.empty(2048, 2048, device="meta"), meta(8, 2048)
    estimate = tracesplit.estimate(lambda x: (x @ table).sum(), (x,), memory=8 * MIB, device="cpu")
    assert estimate.rows[0].weight_bytes == table.nbytes and not estimate.rows[0].fits
    assert estimate.budget_bytes == 8 * MIB - x.nbytes


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    ("layer", "shape", "dtype"),
    [
        (nn.Conv1d, (1, 8, 2000), torch.float32),
        (nn.Conv2d, (4, 8, 32, 32), torch.float64),
        (nn.Conv3d, (1, 8, 16, 16, 16), torch.float32),
        (nn.ConvTranspose2d, (8, 8, 32, 32), torch.float32),
    ],
)
def test_a_convolutions_workspace_counts_on_the_cpu(layer, shape, dtype):
    model = nn.Sequential(layer(8, 8, 3), nn.ReLU(), layer(8, 8, 3)).to(dtype)
    loss, x = lambda x: model(x).square().mean(), torch.randn(shape, dtype=dtype)
    eager = tracesplit.estimate(loss, (x,), memory="1GiB", device="cpu").rows[0]
    peak = peak_of(lambda: loss(x).backward())
    assert eager.total_bytes - eager.weight_bytes == pytest.approx(peak, rel=0.05)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    ("function", "most"),
    [
        *((each, 1.05) for each in (torch.square, torch.rsqrt, torch.erf, torch.std)),
        (lambda x: x.logsumexp(1), 1.05),
        (functional.normalize, 1.2),
    ],
)
def test_eager_keeps_the_temporaries_of_a_backward_formula(function, most):
    layer = nn.Linear(64, 64)
    loss, x = lambda x: function(layer(x)).mean(), torch.randn(4096, 64)
    eager = tracesplit.estimate(loss, (x,), memory="1GiB", device="cpu").rows[0]
    peak = peak_of(lambda: loss(x).backward())
    assert 0.999 * peak <= eager.total_bytes - eager.weight_bytes <= most * peak


def test_a_custom_backward_frees_its_temporaries_as_it_goes():
    def repeating(count):
        class Repeated(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)

            @staticmethod
            def backward(ctx, gradient):
                for _ in range(count):
                    gradient = gradient * 2
                return gradient

        return activations(lambda x: Repeated.apply(x).sum(), meta(512, 512))

    assert repeating(20) == repeating(3)


def test_an_estimate_leaves_dropout_as_it_was():
    def dropped():
        torch.manual_seed(0)
        return torch.dropout(x, 0.5, True), tracesplit.compile(nn.Dropout())(x)

    x = torch.randn(64, requires_grad=True)
    before = dropped()
    activations(nn.Dropout(), meta(64))
    assert_identical(dropped(), before)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"memory": "plenty"}, ValueError, "is not a size"),
        ({"memory": "50%"}, ValueError, "is not a size"),
        ({"memory": None}, ValueError, "is not a size"),
        ({"device": "tpu"}, ValueError, "device must be"),
        ({"budget": "1GiB"}, TypeError, "no option budget"),
        ({"optimizer": "adamw"}, TypeError, "Expected a torch.optim.Optimizer"),
        ({"max_grad_norm": 1.0}, TypeError, "Expected a torch.optim.Optimizer"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        tracesplit.estimate(torch.sin, (meta(4),), **{"memory": "1GiB"} | options)


def test_code_that_needs_data_is_refused():
    with pytest.raises(tracesplit.TraceError):
        activations(lambda x: x[x > 0].sum(), meta(4))


def test_an_optimizer_from_before_the_move_to_the_meta_device_is_refused():
    model, x = nn.Linear(8, 8), torch.empty(4, 8, device="meta")
    optimizer = torch.optim.AdamW(model.parameters())
    model.to("meta")
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        tracesplit.estimate(lambda x: model(x).sum(), (x,), memory="1GiB", optimizer=optimizer)


@pytest.mark.parametrize("convolves", [False, True])
def test_it_says_what_it_assumes_of_cudnn(convolves):
    model = nn.Conv1d(8, 8, 3) if convolves else nn.Linear(8, 8)
    estimate = tracesplit.estimate(model, (torch.randn(2, 8, 8),), memory="1GiB")
    assert ("cuDNN" in str(estimate)) == convolves
