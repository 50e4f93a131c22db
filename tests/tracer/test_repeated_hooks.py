"""A module gains one more copy of a forward hook before each step."""

import pytest
import torch
from torch import nn

import tracesplit
from tests.oracles import assert_identical, backward, same_story

calls = []


def needs_gradient():
    def hook(module, inputs, output):
        output.requires_grad_(True)

    return hook


def doubles():
    return lambda module, inputs, output: output * 2


def doubles_in_place():
    def hook(module, inputs, output):
        output.mul_(2)

    return hook


def toggles():
    def hook(module, inputs, output):
        output.requires_grad_(not output.requires_grad)

    return hook


def logs():
    def hook(module, inputs, output):
        calls.append(1)

    return hook


def counts():
    def hook(module, inputs, output):
        module.count += 1

    return hook


def calls_a_module():
    def hook(module, inputs, output):
        return HOOKED(output) * 2

    return hook


HOOKED = nn.Identity()
HOOKED.register_forward_hook(lambda *_: None)


def train(wrap, hooks):
    model = nn.Sequential(nn.Embedding(8, 8).requires_grad_(False), nn.Linear(8, 8))
    run, seen, model[0].count = wrap(model), [], 0
    calls.clear()
    model[1].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].requires_grad))
    outputs = []
    for hook in hooks:
        model[0].register_forward_hook(hook())
        seen.clear()
        backward(output := run(torch.arange(4)))
        outputs.append((output, list(seen), len(calls), model[0].count))
    return outputs, model[1].weight.grad


def test_more_copies_of_a_hook_that_does_nothing_more_share_a_trace(traces):
    results = []
    for wrap in (tracesplit.compile, lambda model: model):
        torch.manual_seed(0)
        results.append(train(wrap, [needs_gradient] * 8))
    assert_identical(*results)
    assert len(traces()) == 2


@pytest.mark.parametrize("hook", [doubles, doubles_in_place, toggles, logs, counts, calls_a_module])
def test_each_copy_of_any_other_hook_runs(hook):
    same_story(lambda wrap: train(wrap, [hook] * 4), None, ["traced"])


def test_another_hook_after_the_copies_runs():
    same_story(lambda wrap: train(wrap, [needs_gradient] * 3 + [doubles]), None, ["traced"])


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_hook_that_the_call_adds_to_an_empty_table_stays_as_in_eager(is_removed):
    def story(wrap):
        layer, handles = nn.Linear(4, 4), []

        def function(x):
            handles.append(layer.register_forward_hook(lambda module, args, y: y.sin()))
            y = layer(x)
            if is_removed:
                handles.pop().remove()
            return y

        fast = wrap(function)
        return [(fast(torch.ones(4)), layer(torch.ones(4))) for _ in range(3)]

    same_story(story, None)


def test_a_first_hook_or_buffer_is_noticed_on_any_module():
    def story(wrap):
        model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
        fast = wrap(lambda x: model(x) * len([*model.buffers()]) + model(x))
        for change in (
            lambda: None,
            lambda: model[1].register_forward_pre_hook(lambda module, args: args[0] * 2),
            lambda: model[1].register_buffer("new", torch.ones(1)),
        ):
            change()
            seen.append(fast(torch.ones(4)))
        return seen

    same_story(story, None)
