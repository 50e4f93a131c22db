"""Finalizers and registries of classes act on a compiled call as they do on eager."""

import abc
import collections.abc
import gc
import types
import weakref

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.oracles import rand, same_story

pytestmark = pytest.mark.filterwarnings("ignore:.*This call runs live")


@pytest.mark.parametrize("way", ["stores", "is temporary", "drops", "finalize"])
def test_a_finalizer_runs_as_often_and_as_early_as_in_eager(way):
    def story(wrap):
        state = types.SimpleNamespace(closed=0, current=None)

        def close(*_):
            state.closed += 1

        scope, plain = type("Scope", (), {"__del__": close}), type("Plain", (), {})

        def stores():
            state.current = scope()

        def drops():
            state.current = None

        def finalize():
            state.current = plain()
            weakref.finalize(state.current, close)

        act = {"stores": stores, "is temporary": scope, "drops": drops, "finalize": finalize}[way]

        def function(x):
            act()
            return x * state.closed

        run, seen = wrap(function), []
        for rows in (3, 3, 4, 5):
            if way == "drops":
                state.current = scope()
            seen.append((run(rand(rows)), state.closed))
        return seen

    same_story(story, None, ["auto"])


@pytest.mark.parametrize("is_own_base", [False, True])
@pytest.mark.parametrize(
    "asks",
    [
        lambda thing, base: isinstance(thing, base),
        lambda thing, base: issubclass(type(thing), base),
    ],
)
def test_a_class_that_is_registered_between_steps(is_own_base, asks):
    def story(wrap):
        base = abc.ABCMeta("Base", (), {}) if is_own_base else collections.abc.Sized
        thing = type("Thing", (), {})()
        run = wrap(lambda x: x * (2 if asks(thing, base) else 1))
        seen = [run(rand(3)), run(rand(3))]
        base.register(type(thing))
        return [*seen, run(rand(3))]

    same_story(story, None, ["traced"])


def test_a_subclass_that_is_defined_between_steps():
    def story(wrap):
        base = type("Base", (), {})
        run = wrap(lambda x: x * len(base.__subclasses__()))
        return [(type("New", (base,), {}), run(rand(3))) for _ in range(3)]

    same_story(lambda wrap: [result for _, result in story(wrap)], None, ["traced"])


def test_a_weak_reference_is_to_the_object_of_its_own_call():
    def story(wrap):
        last, batches = {"batch": lambda: None}, [rand(4, 3) for _ in range(3)]

        def centred(x):
            if last["batch"]() is not x:
                last.update(batch=weakref.ref(x), mean=x.detach().mean(0))
            return x - last["mean"]

        run = wrap(centred)
        return [(run(x), last["batch"]() is x) for x in (*batches, *batches, batches[-1])]

    same_story(story, None, ["traced"])


@pytest.mark.parametrize(
    "keep",
    [
        lambda kept, thing: kept.keys.__setitem__(thing, 1),
        lambda kept, thing: kept.members.add(thing),
        lambda kept, thing: kept.others.append(weakref.ref(thing, lambda _: kept.others.pop())),
        lambda kept, thing: kept.others.append(weakref.proxy(thing, lambda _: kept.others.pop())),
    ],
    ids=["a weak dict", "a weak set", "a callback", "a proxy"],
)
def test_weak_containers_lose_their_entries_as_in_eager(keep):
    def story(wrap):
        kept = types.SimpleNamespace(keys=weakref.WeakKeyDictionary(), members=weakref.WeakSet())
        kept.others, seen = [], []
        run = wrap(lambda x, thing: (keep(kept, thing), x.sin())[1])
        for _ in range(4):
            run(rand(3), thing := type("Batch", (), {})())
            seen.append((thing in kept.keys, thing in kept.members, bool(kept.others)))
        del thing
        gc.collect()
        return seen, [len(each) for each in vars(kept).values()]

    same_story(story, None, ["auto"])


def test_a_bound_method_belongs_to_the_object_of_its_own_call():
    fast = tracesplit.compile(lambda x: (x.sin(), items := [], items.append))
    for _ in range(3):
        _, items, append = fast(rand(3))
        append(1)
        assert items == [1]


@pytest.mark.parametrize("period", [2, 100])
def test_a_generator_that_the_call_creates_and_keeps(period, device):
    def story(wrap):
        state = types.SimpleNamespace(generator=None)

        def noisy(x, is_new):
            if is_new:
                state.generator = torch.Generator(device).manual_seed(3)
            return x * torch.rand(3, generator=state.generator)

        run = wrap(noisy)
        return [run(rand(3), step % period == 0) for step in range(6)]

    same_story(story, None, ["auto"])


def test_a_numpy_generator_that_the_call_creates_is_new_each_time():
    fast = tracesplit.compile(lambda x: (x.sin(), numpy.random.default_rng(0)))
    assert len({fast(rand(3))[1].random() for _ in range(3)}) == 1


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_generator_of_the_users_own_under_a_checkpoint(is_made_inside, device):
    def story(wrap):
        outer = torch.Generator(device).manual_seed(1)

        def block(x):
            generator = torch.Generator(device).manual_seed(2) if is_made_inside else outer
            return x.sin() * torch.rand(4, generator=generator)

        run = wrap(lambda x: checkpoint(block, x, use_reentrant=False).square().sum())
        return [torch.autograd.grad(run(x), x) for x in (rand(4), rand(4))]

    same_story(story, None, ["traced" if is_made_inside else "auto"])
