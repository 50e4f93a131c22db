"""A call with gradients off keeps a budget in bytes, and stays plain PyTorch where that fits."""

import warnings

import pytest
import torch
from torch import nn

import tracesplit
from benchmarks.memory import peak_of
from tests.oracles import assert_identical, distance, mlp, on_cpu_only

pytestmark = pytest.mark.filterwarnings("error:tracesplit")
MIB = 2**20
OFF = pytest.mark.parametrize("off", [torch.no_grad, on_cpu_only(torch.inference_mode)])
"""The stand-in cannot take views of weights in inference mode."""


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 4096)

    def forward(self, x, y=None):
        logits = self.linear(x)
        loss = None if y is None else nn.functional.cross_entropy(logits, y)
        return {"loss": loss, "logits": logits}


def batch(rows):
    return torch.randn(rows, 32), torch.randint(4096, (rows,))


def measured(function, *args):
    results = []
    return peak_of(lambda: results.append(function(*args))), results[0]


@OFF
@pytest.mark.parametrize("budget", [8 * MIB, tracesplit.Budget(8 * MIB)], ids=["bytes", "shared"])
def test_a_call_that_would_pass_the_budget_is_chunked(off, budget):
    model = Head()
    head = lambda x, y: {"loss": model(x, y)["loss"]}  # noqa: E731
    fast = tracesplit.compile(head, budget=budget, exact=False)
    with off():
        for rows in (1024, 1500, 700, 1100):
            peak, result = measured(fast, *(args := batch(rows)))
            assert peak <= 8 * MIB and not result["loss"].requires_grad
            assert distance(result["loss"], head(*args)["loss"]) < 1e-5
        assert tracesplit.last_split(fast).peak_bytes <= 8 * MIB
        assert_identical(fast(*(args := batch(16))), head(*args))
    fast(*batch(1024))["loss"].backward()
    assert model.linear.weight.grad is not None


@OFF
@pytest.mark.parametrize("mode", ["auto", "traced", "live"])
def test_calls_that_fit_run_the_programs_own_python(off, mode, traces, capsys):
    model = mlp(dropout=0.5)

    def noisy(x):
        print("ran")
        return model(x)

    fast = tracesplit.compile(noisy, budget="4MiB", mode=mode)
    with off():
        fast(torch.randn(40, 64))
        capsys.readouterr()
        for rows in range(1, 60):
            torch.manual_seed(rows)
            result = fast(x := torch.ones(rows, 64))
            torch.manual_seed(rows)
            assert_identical(result, model(x))
    assert capsys.readouterr().out.count("ran") == 59
    assert not traces() and tracesplit.last_split(fast) is None


def test_the_effects_of_a_call_that_fits_happen_once():
    model, calls = nn.BatchNorm1d(4), []
    fast = tracesplit.compile(lambda x: calls.append(1) or model(x), budget="1MiB")
    with torch.no_grad():
        fast(torch.randn(8, 4))
    assert calls == [1] and model.num_batches_tracked == 1


def test_tensors_that_python_holds_on_to_are_counted():
    def keeps_all(x):
        states = [x]
        for _ in range(16):
            states.append(states[-1].sin())
        return states[-1].sum()

    x, fast = torch.randn(2**16), tracesplit.compile(keeps_all, budget=MIB)
    with torch.no_grad():
        peak, result = measured(fast, x)
        assert peak <= MIB < peak_of(lambda: keeps_all(x))
    assert_identical(result, keeps_all(x))


@OFF
@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_call_that_cannot_fit_warns_and_returns_all_its_fields(off, mode):
    fast = tracesplit.compile(head := Head(), budget=8 * MIB, mode=mode, outputs=["loss"])
    with off():
        fast(*batch(8))
        with pytest.warns(UserWarning, match=r"gradients off has passed budget=8\.0 MiB"):
            assert_identical(fast(*(args := batch(1024))), head(*args))


@OFF
def test_the_parts_of_an_untraceable_call_are_chunked(off):
    class Loss(Head):
        def forward(self, x, y):
            return super().forward(x, y)["loss"]

    head = Loss()
    loss = lambda x, y: head(x[y > 10], y[y > 10])  # noqa: E731
    fast = tracesplit.compile(loss, budget=8 * MIB, exact=False)
    with off():
        for rows in (1024, 1024, 1200):
            peak, result = measured(fast, *(args := batch(rows)))
            assert peak <= 8 * MIB and distance(result, loss(*args)) < 1e-5


@pytest.mark.parametrize("budget", [None, "min", "10%", "auto"])
def test_other_budgets_leave_evaluation_alone(budget):
    fast = tracesplit.compile(head := Head(), budget=budget, outputs=["loss"])
    with torch.no_grad():
        assert_identical(fast(*(args := batch(256))), head(*args))


@OFF
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("budget", [1, 2**18, MIB])
def test_modules_take_the_kernels_that_they_take_with_gradients_off(off, budget):
    layer = nn.TransformerEncoderLayer(32, 2, 256, batch_first=True)
    encoder, lstm = nn.TransformerEncoder(layer, 2).eval(), nn.LSTM(32, 32)
    x, mask = torch.randn(8, 64, 32), torch.arange(64) > torch.arange(30, 62, 4)[:, None]
    padded = lambda x: encoder(x, src_key_padding_mask=mask)  # noqa: E731
    for target in (padded, encoder, lstm, lambda x: (x.sin(), torch.is_grad_enabled())):
        with off(), warnings.catch_warnings(action="ignore"):
            assert_identical(tracesplit.compile(target, budget=budget)(x), target(x))


@pytest.mark.parametrize("dropout", [0.0, on_cpu_only(0.1)])
def test_a_call_stays_plain_just_within_the_budget(dropout, traces):
    """An accelerator's dropout is given more workspace than this budget has to spare."""
    model, x = mlp(24, dropout=dropout), torch.randn(512, 64)
    with torch.no_grad():
        budget = int(1.3 * peak_of(lambda: model(x)))
        tracesplit.compile(model, budget=budget)(x)
    assert not traces()


@pytest.mark.parametrize(
    ("small", "large"),
    [((8,), (2**16,)), (8.0, 2.0**16), (["a b"], ["a b" * 2**14]), (8, 0), (2**16, 1)],
    ids=["a tuple", "a float", "a text", "zero for all", "a divisor"],
)
def test_a_size_may_come_from_any_argument(small, large):
    def keeps_all(size):
        if isinstance(size, int):
            rows = 2**16 // size if small > 8 else size or 2**16
        else:
            rows = len(size[0]) if isinstance(size, list) else int(torch.tensor(size).sum())
        states = [torch.ones(rows)]
        for _ in range(16):
            states.append(states[-1].sin())
        return states[-1].sum()

    fast = tracesplit.compile(keeps_all, budget=MIB)
    with torch.no_grad():
        fast(small)
        assert peak_of(lambda: fast(large)) <= MIB < peak_of(lambda: keeps_all(large))


@pytest.mark.only_on("cpu")
def test_a_call_takes_one_batch_from_a_loader():
    model, batches = nn.Linear(4, 4), iter(torch.utils.data.DataLoader(torch.arange(9.0)))
    loss = lambda: model(next(batches).expand(4)).sum()  # noqa: E731
    with torch.no_grad():
        tracesplit.compile(loss, budget=MIB)()
    assert next(batches) == 1
    with pytest.warns(UserWarning, match="uses the iterator batches"):
        tracesplit.train_step(loss, torch.optim.SGD(model.parameters()))()
    assert next(batches) == 3
    fast = tracesplit.compile(loss)
    with pytest.warns(UserWarning, match="runs live"):
        assert_identical([fast(), fast()], [model(torch.full((4,), n)).sum() for n in (4.0, 5.0)])
