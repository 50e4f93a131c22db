"""Eager PyTorch and the allocator, as judges."""

import contextlib
import copy
import functools
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tracesplit
from benchmarks.memory import peak_of
from tracesplit.planner import StepPlanner

CACHE = type(functools.cache(len))
BUDGETS = pytest.mark.parametrize("budget", [None, "min"])


def brief_search():
    """Sweeps over thousands of programs test that plans are right, not that they are the best."""
    return mock.patch("tracesplit.partitioner.frontier._EXPLORATION", 500)


@contextlib.contextmanager
def forced_chunking(version):
    """Chunks values of any size, and leaves the limits only one chunked version to choose."""
    rewritten = StepPlanner.rewritten

    def only_one(planner):
        plain, *chunked = rewritten(planner)
        return [chunked[version % len(chunked)] if chunked else plain]

    with (
        mock.patch("tracesplit.rewrites.chunking._SMALLEST", 256),
        mock.patch.object(StepPlanner, "rewritten", only_one),
    ):
        yield


def rand(*shape, **options):
    return torch.randn(*shape, **options).requires_grad_()


def mlp(depth=6, width=64, dropout=0.1):
    layers = [[nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)] for _ in range(depth)]
    return nn.Sequential(*(layer for block in layers for layer in block))


def tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_identical(actual, expected):
    leaves, spec = pytree.tree_flatten(actual)
    wanted, wanted_spec = pytree.tree_flatten(expected)
    assert spec == wanted_spec
    for got, want in zip(leaves, wanted, strict=True):
        if isinstance(want, torch.Tensor):
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
            assert got.requires_grad == want.requires_grad
        else:
            assert got == want


def distance(actual, expected):
    """Relative L2 error."""
    if actual is None or expected is None:
        return 0.0 if actual is expected else float("inf")
    actual, expected = actual.detach().double(), expected.detach().double()
    return (
        0.0
        if torch.equal(actual, expected)
        else float((actual - expected).norm() / expected.norm())
    )


def backward(outputs, inputs=None):
    """From the scalar outputs, or from all, with seeded cotangents. Into `.grad` by default."""
    roots = [tensor for tensor in dict.fromkeys(tensors(outputs)) if tensor.requires_grad]
    roots = [tensor for tensor in roots if tensor.dim() == 0] or roots
    generators = {root.device: torch.Generator(root.device).manual_seed(7) for root in roots}
    cotangents = [torch.empty_like(r).normal_(generator=generators[r.device]) for r in roots]
    if roots and inputs:
        return torch.autograd.grad(roots, inputs, cotangents, allow_unused=True)
    return torch.autograd.backward(roots, cotangents) if roots else None


def is_close_below(measured, predicted, share):
    """An accelerator's workspace is known only as a bound, so there a prediction has more slack."""
    is_cpu = torch.get_default_device().type == "cpu"
    return (1 - (share if is_cpu else 0.2)) * predicted <= measured <= predicted


def in_sweeps(cases, but=()):
    """Test parameters that run only with `--sweep`, except for those in `but`."""
    return [each if each in but else pytest.param(each, marks=pytest.mark.sweep) for each in cases]


def on_cpu_only(*values):
    return pytest.param(*values, marks=pytest.mark.only_on("cpu"))


def rng_states():
    """Those of the CPU and of the device under test."""
    device = torch.get_default_device()
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def empty_caches():
    """For where eager must run first, to give a budget. The compiled run then starts cold too."""
    for thing in gc.get_objects():
        if type(thing) is CACHE and not str(thing.__module__).startswith(("torch.", "tracesplit")):
            thing.cache_clear()


def same_story(story, budget, modes=("traced", "live")):
    """`story(wrap)` builds its own objects. It must observe the same with and without compile."""

    def observed(wrap):
        torch.manual_seed(0)
        return story(wrap), rng_states()

    # Eager runs last, since it would fill caches and so hide what a trace leaves in them.
    seen = [observed(functools.partial(tracesplit.compile, budget=budget, mode=m)) for m in modes]
    expected = observed(lambda target: target)
    for each in seen:
        assert_identical(each, expected)


def same_steps(target, *args, budget, steps=2, modes=("traced", "live")):
    """Outputs, gradients, buffers and arguments equal eager's, over several steps."""

    def story(wrap):
        own, inputs = copy.deepcopy((target, args))
        run, seen = wrap(own), []
        state = [*own.parameters(), *own.buffers()] if isinstance(own, nn.Module) else []
        for _ in range(steps):
            outputs = run(*inputs)
            backward(outputs)
            watched = [*tensors(inputs), *state]
            grads = [tensor.grad for tensor in watched if tensor.is_leaf]
            seen.append(pytree.tree_map_only(torch.Tensor, torch.clone, (outputs, watched, grads)))
        assert run is own or tracesplit.last_split(run) is not None
        return seen

    same_story(story, budget, modes)


def step_peak(function, *args, **kwargs):
    return peak_of(lambda: backward(function(*args, **kwargs)))
