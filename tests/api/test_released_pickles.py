"""What released commits saved must keep loading, with its weights and its options.

Each `.pt` file was written with the `tracesplit` of the commit in its name, and names that commit's
private modules. `saved_by_*.pt` holds `contents()`, and for 8256b6f the further objects that the
tests read. Never write one again with later code: it would then prove nothing.
"""

import dataclasses
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import tracesplit
from tests.oracles import assert_identical, rand

pytestmark = pytest.mark.only_on("cpu")

RELEASES = pytest.mark.parametrize("commit", ["72dc7c2", "8256b6f"])


def load(name):
    return torch.load(Path(__file__).with_name(f"{name}.pt"), weights_only=False)


def ramp(*shape):
    """Numbers that are the same in every version of torch, as random ones need not be."""
    return (torch.arange(torch.Size(shape).numel()) % 7 - 3).reshape(shape) / 8


def model():
    layers = nn.Sequential(
        nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 2)
    )
    layers.load_state_dict({name: ramp(*each.shape) for name, each in layers.named_parameters()})
    return layers


def portable(text):
    """Without the folder that torch is installed in."""
    return text.replace(f"{Path(torch.__file__).parents[1]}/", "")


def contents():
    """What the fixture holds."""
    plain, x = model(), ramp(3, 4).requires_grad_()
    module = tracesplit.compile(plain, budget="1MiB", saved_budget="min", save=["aten.tanh"])
    split = tracesplit.split(module, (x,))
    with pytest.raises(tracesplit.BudgetError) as refusal:
        tracesplit.split(plain, (x,), budget=1)
    error, value = refusal.value, split.saved_values[0]
    return {
        "module": module,
        "recomputing module": tracesplit.compile(plain, budget="200%", recompute=["1"]),
        "refused module": tracesplit.compile(plain, budget=1),
        "function": tracesplit.compile(functional.softsign, budget="64 kB", saved_budget=0),
        "refused function": tracesplit.compile(functional.softsign, budget=1),
        "inductor": tracesplit.compile(functional.linear, exact=False, executor="inductor"),
        "outputs": tracesplit.compile(functional.softsign, outputs=["loss"]),
        "verification": tracesplit.verify(module, x),
        "saved value": dataclasses.replace(value, source=portable(value.source)),
        "frontier plan": split.frontier[0],
        "gradients": split.backward(split.forward(x)[1], torch.ones(3, 2)),
        "budget error": tracesplit.BudgetError(
            portable(str(error)), error.min_peak_bytes, error.op, portable(error.source)
        ),
    }


@pytest.fixture(params=RELEASES.args[1])
def loaded(request):
    return load(f"saved_by_{request.param}")


def step(function, *args):
    output = function(*args)
    return output, torch.autograd.grad(output.sum(), args)


def trained(module, x):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    loss = module(x).square().sum()
    loss.backward()
    optimizer.step()
    return loss, module.state_dict()


def facts(compiled):
    return tracesplit.last_split(compiled).report().to_dict()


def saved_ops(compiled):
    return {value.op for value in tracesplit.last_split(compiled).saved_values}


def test_an_old_module_has_its_weights_and_trains_like_eager(loaded):
    module, x = loaded["module"], rand(3, 4)
    assert isinstance(module, nn.Sequential)
    assert_identical(module.state_dict(), model().state_dict())
    assert_identical(trained(module, x), trained(model(), x))
    assert tracesplit.last_split(module) is not None


def test_old_modules_keep_their_options(loaded):
    saving, recomputing = loaded["module"], loaded["recomputing module"]
    for module in (saving, recomputing):
        module(rand(3, 4))
    assert facts(saving)["budget_bytes"] == 2**20
    assert facts(saving)["saved_budget_bytes"] is not None
    assert "aten.tanh.default" in saved_ops(saving)
    assert facts(recomputing)["budget_bytes"] == 2 * facts(recomputing)["eager_peak_bytes"]
    assert "aten.tanh.default" not in saved_ops(recomputing)


def test_old_modules_of_one_model_still_share_it(loaded):
    assert loaded["module"][0].weight is loaded["recomputing module"][0].weight


def test_an_old_function_keeps_its_limits_and_gives_eagers_step(loaded):
    function, x = loaded["function"], rand(3, 4)
    assert_identical(step(function, x), step(functional.softsign, x))
    assert facts(function)["budget_bytes"] == 64_000
    assert facts(function)["saved_budget_bytes"] == facts(function)["saved_bytes"] == 0


@pytest.mark.parametrize("name", ["refused module", "refused function"])
def test_an_old_budget_that_is_too_small_is_still_refused(loaded, name):
    with pytest.raises(tracesplit.BudgetError):
        loaded[name](rand(3, 4))


def test_an_old_function_keeps_its_executor(loaded):
    function, args = loaded["inductor"], (rand(3, 4), rand(2, 4))
    torch.testing.assert_close(step(function, *args), step(functional.linear, *args))
    with pytest.raises(ValueError, match="inductor"):
        tracesplit.split(function, args, exact=True)


def test_an_old_function_keeps_its_outputs(loaded):
    with pytest.raises(TypeError, match="outputs"):  # It returns a tensor, which has no fields.
        loaded["outputs"](rand(3, 4))


def test_an_old_verification_is_whole(loaded):
    result = loaded["verification"]
    assert isinstance(result, tracesplit.Verification) and result and result.ok
    assert result.differences["output"] == result.differences["0.weight.grad"] == 0
    assert (result.measured_peak_bytes, result.predicted_peak_bytes) == (712, 712)
    assert str(result).startswith("ok")


def test_an_old_saved_value_is_whole(loaded):
    value = loaded["saved value"]
    assert isinstance(value, tracesplit.SavedValue) and value.name in repr(value)
    assert (value.shape, value.dtype, value.nbytes) == ((3, 8), torch.float32, 96)
    assert (value.op, value.module) == ("aten.tanh.default", "1")
    assert ".py:" in value.source and "save=" in value.reason


def test_an_old_frontier_plan_is_whole(loaded):
    plan = loaded["frontier plan"]
    assert type(plan) is type(tracesplit.split(torch.sin, (rand(3),)).frontier[0])
    assert plan.peak_bytes == 712 and plan.relative_time >= 1


def test_old_gradients_are_eagers(loaded):
    gradients, plain, x = loaded["gradients"], model(), ramp(3, 4).requires_grad_()
    plain(x).sum().backward()
    assert isinstance(gradients, tracesplit.Gradients) and gradients.kwargs == {}
    # They were computed on another machine, whose kernels may round differently.
    torch.testing.assert_close(gradients.args, (x.grad,))
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(gradients.captured, expected)


def test_an_old_budget_error_is_whole(loaded):
    error = loaded["budget error"]
    assert isinstance(error, tracesplit.BudgetError) and str(error).startswith("No plan fits")
    assert f"({error.min_peak_bytes:,} bytes)" in str(error)
    assert error.op.startswith("aten.") and f"{error.op} in " in str(error)
    assert ".py:" in error.source and error.source in str(error)


@RELEASES
@pytest.mark.filterwarnings("ignore:tracesplit")  # These models are too small for their limits.
def test_an_old_checkpoint_trains_like_eager(commit):
    loaded = load(f"checkpoint_by_{commit}")
    modules = [each for each in (*loaded.values(), *loaded.get("shared", ())) if callable(each)]
    assert len(modules) >= 2
    assert any(torch.equal(m[0].weight, loaded["weight"]) for m in modules if hasattr(m, "0"))
    for module in modules:
        x = rand(64, 4)
        plain = nn.Sequential(*module) if isinstance(module, nn.Module) else module.__wrapped__
        assert_identical(step(module, x), step(plain, x))
        assert tracesplit.last_split(module) is not None


def test_old_callables_keep_their_shared_budget_and_their_mode():
    loaded, x = load("saved_by_8256b6f"), rand(3, 4)
    first, second = loaded["sharing"]
    assert_identical(step(lambda x: second(first(x)), x), step(model(), x))
    copies = pickle.loads(pickle.dumps([each.__reduce_ex__(2)[1][1] for each in (first, second)]))
    assert copies[0]["budget"] is copies[1]["budget"]
    for name, mode in (("live", "live"), ("in place", "traced")):
        assert_identical(step(loaded[name], x), step(model(), x))
        assert tracesplit.last_split(loaded[name]).mode == mode


def test_an_old_report_error_and_saved_tree_are_whole():
    loaded, plain, x = load("saved_by_8256b6f"), model(), ramp(3, 4).requires_grad_()
    assert loaded["report"].to_dict()["saved_bytes"] == 0 and "<svg" in loaded["report"].html()
    assert "peak" in str(loaded["report"]).lower()
    assert (type(error := loaded["trace error"]), str(error)) == (tracesplit.TraceError, "why")
    split = tracesplit.split(plain, (x,), saved_budget="min")
    gradients = split.backward(loaded["saved"], torch.ones(3, 2))
    assert_identical(gradients.args, torch.autograd.grad(plain(x).sum(), x))


def test_public_records_pickle_under_the_packages_own_name():
    loaded = load("saved_by_8256b6f")
    for name in loaded.keys() - {"saved"}:
        assert b"tracesplit." not in pickle.dumps(loaded[name]), name


def test_the_old_file_loads_before_tracesplit_is_imported():
    script = """
import sys, torch
assert "tracesplit" not in sys.modules
loaded = torch.load(sys.argv[1], weights_only=False)
for name in ("module", "function"):
    x = torch.ones(3, 4, requires_grad=True)
    output = loaded[name](x)
    output.sum().backward()
    assert output.grad_fn.name() == "SplitBackward" and x.grad.any()
"""
    file = Path(__file__).with_name("saved_by_72dc7c2.pt")
    command = [sys.executable, "-c", script, str(file)]
    done = subprocess.run(command, cwd=file.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_what_was_loaded_can_be_saved_again(loaded):
    file, x = io.BytesIO(), rand(3, 4)
    torch.save(loaded, file)
    file.seek(0)
    again = torch.load(file, weights_only=False)
    assert_identical(trained(again["module"], x), trained(model(), x))
    assert facts(again["module"])["budget_bytes"] == 2**20
    for name in ("verification", "saved value", "frontier plan"):
        assert again[name] == loaded[name]


def test_a_new_pickle_names_no_submodule_and_so_survives_a_move():
    x = rand(3, 4)
    for plain in (model(), functional.softsign):
        # Protocol 2 is that of torch.save.
        for protocol in (2, pickle.HIGHEST_PROTOCOL):
            data = pickle.dumps(tracesplit.compile(plain, budget="1MiB"), protocol)
            fast = pickle.loads(data)
            assert_identical(step(fast, x), step(plain, x))
            assert facts(fast)["budget_bytes"] == 2**20
            assert b"tracesplit." not in data
