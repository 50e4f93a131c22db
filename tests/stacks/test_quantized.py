"""bitsandbytes' layers, prepared as PEFT's guide says, are traced with no option."""

import pytest
import torch
import transformers as hf

import tracesplit
from benchmarks.memory import peak_of
from examples import tiny, with_qlora
from tests.oracles import assert_identical, brief_search, distance, empty_caches, in_sweeps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def trained(wrap, bits, intermediate_size=96):
    torch.manual_seed(0)
    sizes = {"intermediate_size": intermediate_size, "hidden_size": 64, "num_hidden_layers": 2}
    base = hf.LlamaForCausalLM(hf.LlamaConfig(**tiny.llama().config.to_dict() | sizes))
    model, peaks = wrap(with_qlora.quantized(base, bits)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in tiny.batches(5):
        optimizer.zero_grad()
        peaks.append(peak_of(lambda batch=batch: model(**batch).loss.backward()))
        optimizer.step()
    return (
        model,
        torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]),
        peaks,
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_training_is_identical_inside_checkpoints_peak(bits, traces):
    _, expected, theirs = trained(lambda model: model, bits)
    empty_caches()
    with brief_search():
        model, actual, peaks = trained(tracesplit.compile(budget=max(theirs)), bits)
    assert_identical(actual, expected)
    assert max(peaks) <= max(theirs)
    assert tracesplit.last_split(model).mode == "traced" and len(traces()) <= 3


@pytest.mark.parametrize("bits", in_sweeps([4, 8], but=[4]))
def test_a_wide_mlp_is_chunked(bits):
    _, expected, theirs = trained(lambda model: model, bits, 1024)
    empty_caches()
    budget = max(theirs) // (3 if bits == 4 else 2)
    with brief_search():
        _, actual, peaks = trained(tracesplit.compile(budget=budget, exact=False), bits, 1024)
    assert distance(actual, expected) < 1e-4 and max(peaks) <= budget
