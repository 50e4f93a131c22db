"""What frameworks do to a compiled module must never switch its budget off in silence."""

import copy
import functools
import gc
import inspect
import pickle
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import assert_identical, mlp, step_peak

IN_PLACE = pytest.mark.parametrize("inplace", [False, True])

pytestmark = pytest.mark.filterwarnings("error:tracesplit")


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(8, dropout=0.0)

    def forward(self, x):
        return self.decode(x).square().mean()

    def decode(self, x):
        return self.body(x)

    def twice(self, x):
        return self(x) * 2

    def first_weight(self):
        return self.body[0].weight.t()


def batch():
    return torch.randn(512, 64)


def compiled(inplace, share=0.5):
    model = Coder()
    budget = int(share * step_peak(model, batch()))
    model.zero_grad()
    return tracesplit.compile(model, budget=budget, inplace=inplace), budget


def add_head(model):
    """In one kind of call it goes around the forward that it replaces."""
    before = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, x, fused=False):
        return self.body(x).abs().mean() if fused else before(x)

    model.forward = types.MethodType(forward, model)


def add_counter(model, calls):
    before = model.forward
    model.forward = lambda *args, **kwargs: (calls.append(1), before(*args, **kwargs))[1]


@IN_PLACE
def test_a_forward_that_bypasses_the_compiled_one_is_compiled(inplace, traces):
    (model, budget), calls, x = compiled(inplace), [], batch()
    add_head(model), add_counter(model, calls)
    for fused in (True, False) * 3:
        model.zero_grad()
        assert step_peak(model, x, **{"fused": True} if fused else {}) <= budget
    assert len(calls) == 6 and len(traces()) == 2  # The counter has stayed outside.
    assert_identical(model(x, fused=True), model.body(x).abs().mean())


@IN_PLACE
def test_a_bypass_cannot_train_on_one_byte(inplace):
    add_head(model := tracesplit.compile(Coder(), budget=1, inplace=inplace))
    with pytest.raises(tracesplit.BudgetError):
        model(batch(), fused=True)


def test_a_bypass_that_cannot_be_traced_runs_live():
    model, budget = compiled(False)
    model.forward = lambda x: (y := model.body(x))[y > 1].mean()
    with pytest.warns(UserWarning, match="runs live"):
        assert step_peak(model, batch()) <= budget


def test_a_bypass_that_shows_only_as_it_runs_warns_and_is_then_compiled():
    (model, budget), x = compiled(False), batch()
    model.forward = lambda x: model.body(x[x[:, 0] > -9]).mean()
    with pytest.warns(UserWarning, match="had no budget"):
        model(x)
    with pytest.warns(UserWarning, match="runs live"):
        assert step_peak(model, x) <= budget


@IN_PLACE
def test_another_method_warns_once_with_a_cure_that_works(inplace):
    (model, budget), x = compiled(inplace, 0.6), batch()
    model.twice(x), model.first_weight()
    with torch.no_grad():
        model.decode(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.decode(x), model.decode(x)
    assert ["compile(model.decode" in str(each.message) for each in caught] == [True]
    assert step_peak(tracesplit.compile(model.decode, budget=budget), x) <= budget
    assert inspect.signature(model.decode) == inspect.signature(Coder().decode)


def test_in_place_changes_the_module_that_others_hold():
    model, x = Coder(), batch()
    expected, budget, names = model(x), step_peak(model, x) // 2, list(model.state_dict())
    assert tracesplit.compile(model, budget=budget, inplace=True) is model
    assert type(model).__name__ == "Coder" and list(model.state_dict()) == names
    assert_identical(model(x), expected)
    for own in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        own.zero_grad()
        assert step_peak(own, x) <= budget and tracesplit.last_split(own) is not None
    assert tracesplit.verify(model, x)
    with pytest.raises(tracesplit.BudgetError):
        tracesplit.compile(model, budget=1, inplace=True)(x)


def test_in_place_code_sees_the_module_itself_and_its_state():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * gains[self] * (1 + self.training)

    model, x = Scaled(2, 2), torch.randn(2)
    gains, plain = {model: 3}, nn.Linear.forward(model, x)
    tracesplit.compile(model, inplace=True, mode="traced")
    assert_identical((model(x), model.eval()(x)), (plain * 3 * 2, plain * 3))


def test_in_place_keeps_a_forward_that_was_assigned_before():
    add_head(model := Coder())
    x, budget = batch(), step_peak(model, batch(), fused=True) // 2
    model.zero_grad()
    assert (
        step_peak(tracesplit.compile(model, budget=budget, inplace=True), x, fused=True) <= budget
    )


def test_a_module_that_was_compiled_in_place_can_be_freed():
    (model := compiled(True)[0])(batch()).backward()
    weight = weakref.ref(model.body[0].weight)
    del model
    gc.collect(), gc.collect()
    assert weight() is None


def test_in_place_needs_a_module():
    with pytest.raises(TypeError, match="needs a module"):
        tracesplit.compile(torch.sin, inplace=True)


@IN_PLACE
def test_a_copy_has_the_forward_that_was_assigned_and_its_own_weights(inplace):
    model, x = compiled(inplace)[0], batch()
    add_head(model)
    other = copy.deepcopy(model)
    assert_identical(other(x, fused=True).item(), model(x, fused=True).item())
    other(x, fused=True).backward()
    assert model.body[0].weight.grad is None and tracesplit.last_split(other) is not None


def test_a_wrapper_that_answers_from_a_cache_is_no_bypass():
    (model, _), cache = compiled(False), []
    before = model.forward
    model.forward = lambda x: cache[0] * 2 if cache else (cache.append(before(x)), cache[0])[1]
    x = batch()
    assert_identical(model(x) * 2, model(x))


def test_a_wrapper_from_before_can_be_removed_in_place():
    model, x = Coder(), batch()
    plain, expected = model.forward, model(x)
    model.forward = lambda x: plain(x) * 2
    tracesplit.compile(model, inplace=True).forward = plain
    assert_identical(model(x), expected)


def test_a_lazy_module_is_refused_in_place_and_a_parametrized_one_can_be_copied():
    with pytest.raises(TypeError, match="lazy"):
        tracesplit.compile(nn.LazyLinear(2), inplace=True)
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(64, 2)), batch()
    assert_identical(copy.deepcopy(tracesplit.compile(model, inplace=True))(x), model(x))
