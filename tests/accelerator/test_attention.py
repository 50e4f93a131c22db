"""Models stay traced with each of CUDA's attention kernels, on ragged and padded batches."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tracesplit
from benchmarks.memory import peak_of
from benchmarks.peers import checkpointed
from tests import standin
from tests.oracles import BUDGETS, assert_identical, empty_caches, rand, rng_states, same_steps

pytestmark = pytest.mark.only_on("standin", "cuda")

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
LENGTHS = (40, 57, 96, 23, 64, 71, 33, 88, 90)


def preferring(kernel):
    """The other kernels stay allowed, as they are for a user: flash attention takes no mask."""
    return sdpa_kernel(list(dict.fromkeys([KERNELS[kernel], *KERNELS.values()])), True)


def assert_as_eager(actual, expected, device):
    """On a real GPU, fused attention's backward adds in any order."""
    if device.type == standin.NAME:
        assert_identical(actual, expected)
    else:
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.01)


def ragged_steps(loss_of, weights, batches):
    """Returns each step's results, and its peak."""
    torch.manual_seed(1)
    seen, peaks = [], []

    def step(batch):
        with torch.autocast(weights[0].device.type, torch.bfloat16):
            loss = loss_of(**batch)
        loss.backward()
        seen.append(loss.detach().cpu())

    for batch in batches:
        peaks.append(peak_of(lambda batch=batch: step(batch)))
        seen.append([weight.grad.cpu() for weight in weights])
        for weight in weights:
            weight.grad = None
    return (seen, rng_states()), peaks


def text(length, is_padded):
    ids = torch.randint(3, 256, (4, length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 5], [9], [length]])
    mask = mask.long() if is_padded else torch.ones_like(ids)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize(
    ("kernel", "is_padded"), [("flash", False), ("cudnn", True), ("efficient", True)]
)
def test_ragged_llama_with_lora_is_traced_inside_checkpoints_peak(
    kernel, is_padded, device, traces
):
    hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 192, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = hf.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes, **heads)
    lora = peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), lora).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    batches = [text(length, is_padded) for length in LENGTHS]

    def loss(**batch):
        return model(**batch).loss

    with preferring(kernel):
        by_block = checkpointed(loss, model, ("LlamaDecoderLayer",))
        budget = max(ragged_steps(by_block, weights, batches)[1])
        empty_caches()
        fast = tracesplit.compile(loss, budget=budget)
        actual, peaks = ragged_steps(fast, weights, batches)
        assert_as_eager(actual, ragged_steps(loss, weights, batches)[0], device)
    split = tracesplit.last_split(fast)
    assert split.mode == "traced" and len(traces()) <= 3
    assert f"_scaled_dot_product_{kernel}_attention" in str(split.forward_trace)
    assert max(peaks) <= budget


MASKS = {
    "none": lambda bias, n: None,
    "boolean": lambda bias, n: torch.ones(n, n, dtype=torch.bool).tril(),
    "of keys": lambda bias, n: torch.arange(n).expand(3, 1, 1, n) < n - 2,
    "a slice": lambda bias, n: bias.detach()[:, :, :n, :n].bfloat16(),
    "trained": lambda bias, n: bias[:, :, :n, :n] * 2,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_takes_each_mask_at_any_length(kernel, mask, device, traces):
    bias, weight = rand(1, 2, 128, 128), rand(32, 32)

    def loss(x):
        heads = (x @ weight).unflatten(2, (2, 16)).transpose(1, 2)
        given = MASKS[mask](bias, x.shape[1])
        attended = F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), given, 0.1)
        return attended.square().mean()

    weights = [weight, bias] if mask == "trained" else [weight]
    batches = [{"x": torch.randn(3, length, 32)} for length in LENGTHS]
    fast = tracesplit.compile(loss, budget="min")
    with preferring(kernel):
        results = [ragged_steps(run, weights, batches)[0] for run in (fast, loss)]
    assert_as_eager(*results, device)
    assert tracesplit.last_split(fast).mode == "traced" and len(traces()) <= 4


@pytest.mark.only_on("standin")
@BUDGETS
@pytest.mark.parametrize("wraps", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_rerun_of_attention_draws_the_same_dropout(wraps, budget):
    def two_equal_layers(x):
        with wraps():
            frozen = F.scaled_dot_product_attention(x, x, x, torch.zeros(32, 32), 0.1)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x.sin(), x, frozen.clone(), None, 0.1)
        return x.square().mean()

    same_steps(two_equal_layers, rand(2, 2, 32, 16), budget=budget)


@pytest.mark.only_on("standin")
def test_a_first_attention_that_reorders_the_kernels_is_traced(traces):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64) for _ in range(2))).bfloat16()
    x, results = torch.randn(32, 4, 32).bfloat16(), []
    fast = tracesplit.compile(copy.deepcopy(model), budget="min")
    for run in (fast, model):
        with standin.first_attention_prefers_cudnn():
            torch.manual_seed(0)
            results.append([torch.autograd.grad(run(x).std(), [*run.parameters()]) for _ in "ab"])
    assert_identical(*results)
    assert len(traces()) == 1 and "cudnn_attention" in str(
        tracesplit.last_split(fast).forward_trace
    )
