"""Tensor subclasses and containers, from the real libraries."""

import pytest
import torch
import transformers
from torch import nn

import tracesplit
from benchmarks import workloads
from tests.oracles import BUDGETS, in_sweeps, mlp, rand, same_story, step_peak

pytestmark = pytest.mark.slow


def checked_step(run, target, *args, roots=lambda outputs: outputs, **kwargs):
    """Runs both passes, and returns the outputs. A compiled step must keep its predicted peak."""
    held = []
    peak = step_peak(lambda: held.append(run(*args, **kwargs)) or roots(held[0]))
    if run is not target:
        assert peak <= tracesplit.last_split(run).peak_bytes
    return held[0]


class LoRA(nn.Module):
    def __init__(self, width):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

        super().__init__()
        self.linear = linear_nf4
        self.weight = nn.Parameter(to_nf4(torch.randn(width, width) / 16), requires_grad=False)
        self.down, self.up = nn.Linear(width, 4), nn.Linear(4, width)

    def forward(self, x):
        return (self.linear(x, self.weight) + self.up(self.down(x))).tanh()


@BUDGETS
def test_lora_on_nf4_holds_no_dequantised_weight(budget):
    def story(wrap):
        model = nn.Sequential(*(LoRA(256) for _ in range(4)))
        run = wrap(model)
        output = checked_step(run, model, torch.randn(8, 256))
        if run is not model:
            split = tracesplit.last_split(run)
            assert split.saved_bytes < 256 * 256
            assert split.mode == "live" or "weight_quantized_data" in str(split.backward_trace)
        return output, [p.grad for p in model.parameters()]

    same_story(story, budget)


@BUDGETS
def test_int8_training(budget):
    from torchao import quantize_
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    def story(wrap):
        model = mlp(3)
        quantize_(model, int8_weight_only_quantized_training())
        run = wrap(model)
        for _ in range(2):
            output = checked_step(run, model, torch.randn(32, 64))
        return output, [p.grad for p in model.parameters()]

    same_story(story, budget)


@BUDGETS
def test_nested_subclasses_as_inputs_outputs_and_gradients(budget):
    from torch.testing._internal.two_tensor import TwoTensor

    def function(x):
        return x.sin().exp() * 2

    def story(wrap):
        x = TwoTensor(*(TwoTensor(torch.randn(64), torch.randn(64)) for _ in range(2)))
        run = wrap(function)
        checked_step(run, function, x.requires_grad_())
        x.grad = None
        (output := run(x)).square().sum().backward()
        return type(output), output.a.b.detach(), x.grad.b.a

    same_story(story, budget)


@BUDGETS
def test_tensordict(budget):
    from tensordict import TensorDict

    def function(batch):
        batch["hidden"] = batch["x"].sin() * batch["nested", "w"]
        return TensorDict({"y": batch["hidden"].exp()}, batch.batch_size)

    def story(wrap):
        run, seen = wrap(function), []
        for _ in range(2):
            batch = TensorDict({"x": rand(4, 3), "nested": {"w": rand(4, 1)}}, [4])
            result = checked_step(
                run, function, batch, roots=lambda r, b=batch: [r["y"], b["hidden"]]
            )
            seen.append((type(result), result.batch_size, result["y"], batch["x"].grad))
        return seen

    same_story(story, budget)


@BUDGETS
def test_torchrec(budget):
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

    def function(dense, sparse, table):
        pooled = table[sparse["u"].values()].sum(0) * dense["a"].sin().sum()
        return KeyedTensor(
            ["p", "b"], [3, dense["b"].shape[1]], torch.cat([pooled[None], dense["b"]], 1)
        )

    def story(wrap):
        run, table, seen = wrap(function), rand(9, 3), []
        for keys, sizes, lengths in [
            ("ab", [2, 3], [1, 2]),
            ("ab", [1, 4], [2, 1]),
            ("ba", [2, 3], [1, 2]),
        ]:
            dense = KeyedTensor(list(keys), sizes, rand(1, 5))
            sparse = KeyedJaggedTensor(
                ["u", "v"], torch.randint(9, (3,)), lengths=torch.tensor(lengths)
            )
            result = checked_step(run, function, dense, sparse, table, roots=KeyedTensor.values)
            seen.append((result.keys(), result["b"], dense.values().grad, table.grad.clone()))
        return seen

    same_story(story, budget)


@BUDGETS
def test_a_key_value_cache_is_filled_with_real_tensors(budget):
    def story(wrap):
        model, ids = workloads.llama(small=True).model, torch.randint(512, (2, 8))
        run, cache = wrap(model), transformers.DynamicCache()
        run(ids, past_key_values=cache, use_cache=True)
        options = {"labels": ids, "past_key_values": cache, "use_cache": True}
        output = checked_step(run, model, ids, **options, roots=lambda _: [])
        assert output.past_key_values is cache
        fresh = run(ids, use_cache=True, output_hidden_states=True)
        return (
            type(output),
            output.loss,
            cache.layers[2].keys,
            fresh.past_key_values.layers[0].values,
            fresh.hidden_states,
        )

    same_story(story, budget)


def test_lora_adapters_and_gradient_checkpointing():
    import peft

    def story(wrap):
        workload = workloads.llama(small=True)
        workload.model.gradient_checkpointing_enable()
        config = peft.LoraConfig(
            target_modules=["q_proj"], lora_dropout=0.1, init_lora_weights=False
        )
        model = peft.get_peft_model(workload.model, config).train()
        run, seen = wrap(model), []
        for change in (
            model.train,
            lambda: model.add_adapter("b", config),
            lambda: model.set_adapter("b"),
        ):
            change()
            model.zero_grad()
            loss = checked_step(run, model, **workload.batch).loss
            seen.append((loss, [p.grad for p in model.parameters()]))
        return seen

    same_story(story, "min")


@pytest.mark.parametrize("name", in_sweeps(workloads.WORKLOADS, but=["llama", "resnet50"]))
def test_workloads_train_like_eager_inside_their_budgets(name):
    def story(wrap):
        workload = workloads.build(name, small=True)
        model, run, losses = workload.model, wrap(workload.loss), []
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            peak = step_peak(lambda: (losses.append(run(**workload.batch)), losses[-1])[1])
            optimizer.step()
            if run != workload.loss:
                predicted = tracesplit.last_split(run).peak_bytes
                assert 0.97 * predicted <= peak <= predicted
        return losses, model.state_dict(), [p.grad for p in model.parameters()]

    for budget in (None, "50%", "min"):
        same_story(story, budget)


@pytest.mark.parametrize("name", [name for name in workloads.WORKLOADS if name != "unet"])
def test_models_compiled_as_modules_return_logits_inside_the_budget(name):
    workload = workloads.build(name, small=True)
    budget = step_peak(workload.model, **workload.batch) * 6 // 10
    workload.model.zero_grad()
    fast, outputs = tracesplit.compile(workload.model, budget=budget), []
    assert step_peak(lambda: (outputs.append(fast(**workload.batch)), outputs[0])[1]) <= budget
    assert outputs[0].logits.requires_grad


@pytest.mark.parametrize("name", ["pinn", "gradient_penalty"])
def test_gradients_inside_the_loss_fit_in_half_of_eagers_peak(name):
    def story(wrap):
        workload = workloads.build(name, small=True)
        points = torch.rand(2048, workload.batch["points"].shape[1], requires_grad=True)
        peaks.append(step_peak(wrap(workload.model), points))
        return [p.grad for p in workload.model.parameters()]

    peaks = []
    same_story(story, "50%", ["traced"])
    assert peaks[0] <= peaks[1] / 2
