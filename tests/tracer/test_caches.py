"""No symbol outlives its trace, and a cache gives a compiled call what it gives eager."""

import copy
import functools
import gc
import math
import types

import einops
import pytest
import torch
from einops.layers.torch import Rearrange, Reduce
from torch import nn

import tracesplit
from tests.oracles import assert_identical, backward, rand, same_story

SIZES = (12, 20, 14, 12, 31, 20)
GOES_LIVE = pytest.mark.filterwarnings("ignore:.*This call runs live")


def symbols_alive():
    gc.collect()
    return {id(thing) for thing in gc.get_objects() if issubclass(type(thing), torch.SymInt)}


def at_changing_sizes(run):
    inputs = [rand(rows, 8) for rows in SIZES]
    return [((loss := run(x)).detach(), torch.autograd.grad(loss, x)) for x in inputs]


class Counter:
    def __init__(self):
        self.method = functools.partial(Counter.count, self)

    def count(self, shape):
        return shape[0] * shape[1]


def owned_by_a_class(wrapper, decorate=lambda cached: cached):
    return type("Owner", (), {"count": decorate(functools.cache(wrapper))})()


PLACES = {
    "a cell": lambda: functools.lru_cache(math.prod),
    "a small cache": lambda: functools.lru_cache(1)(lambda shape: shape[0] * shape[1]),
    "a method": lambda: (
        lambda shape, own=owned_by_a_class(Counter.count): own.count(shape)  # noqa: B008
    ),
    "a static method": lambda: (
        lambda shape, own=owned_by_a_class(math.prod, staticmethod): own.count(shape)  # noqa: B008
    ),
    "keywords": lambda: (
        lambda shape, own=types.SimpleNamespace(f=functools.cache(lambda *, n: 8 * n)): own.f(  # noqa: B008
            n=shape[0]
        )
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_cache_keyed_on_a_shape_takes_two_traces_and_keeps_no_symbol(place, traces):
    before = symbols_alive()

    def story(wrap):
        count = PLACES[place]()

        def loss(x):
            return x.square().sum() / count(x.shape)

        seen = at_changing_sizes(wrap(loss)), at_changing_sizes(loss)
        assert symbols_alive() <= before
        return seen

    same_story(story, None, ["auto"])
    assert len(traces()) == 2


def in_a_tuple(count):
    return lambda shape, counts=(count,): counts[0](shape)


def by_an_object(count):
    box = functools.cache(lambda shape: types.SimpleNamespace(n=count(shape)))
    return lambda shape: box(shape).n


def in_an_exception(count):
    kept = types.SimpleNamespace(error=None)

    def failing(shape):
        kept.error = ValueError(shape[0])
        return kept.error.args[0]

    return failing


@GOES_LIVE
@pytest.mark.parametrize("hide", [in_a_tuple, functools.partial, by_an_object, in_an_exception])
def test_a_size_in_a_place_that_cannot_be_watched(hide):
    before = symbols_alive()

    def story(wrap):
        count = hide(functools.lru_cache(lambda shape: shape[0] * shape[1]))

        def loss(x):
            return x.square().sum() / count(x.shape)

        seen = at_changing_sizes(wrap(loss)), at_changing_sizes(loss)
        assert symbols_alive() <= before
        return seen

    same_story(story, None, ["auto"])


def test_an_error_that_the_caller_gets_has_plain_sizes():
    def function(x):
        if len(x.shape) == 2 and x.shape[0] > 15:
            raise ValueError(x.shape[0])
        return x.sum()

    fast = tracesplit.compile(function)
    fast(rand(12, 8))
    with pytest.raises(ValueError) as caught:
        fast(rand(20, 8))
    assert type(caught.value.args[0]) is int


@GOES_LIVE
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    "compute",
    [
        lambda settings, n: settings.scale * n,
        lambda settings, n: torch.full((n, 1), settings.scale),
        lambda settings, n: torch.rand(n, 1),
        lambda settings, n: settings.fills.append(1) or len(settings.fills),
    ],
    ids=["a number", "a tensor", "a random tensor", "an effect"],
)
def test_an_entry_goes_stale_and_is_cleared_as_in_eager(compute, is_warm):
    def story(wrap):
        settings = types.SimpleNamespace(scale=2.0, fills=[])
        factor = functools.cache(lambda n: compute(settings, n))
        if is_warm:
            factor(12)
        run, seen = wrap(lambda x: (x * factor(x.shape[0])).sum()), []
        for change in (list, lambda: setattr(settings, "scale", 3.0), factor.cache_clear):
            change()
            seen += [run(rand(rows, 8)) for rows in (12, 12, 20, 12)]
        return seen, settings.fills

    same_story(story, None, ["auto"])


def test_a_cached_constant_tensor_is_traced_at_changing_sizes(traces):
    def story(wrap):
        ramp = functools.cache(lambda n: torch.arange(n)[:, None])
        return at_changing_sizes(wrap(lambda x: (x * ramp(x.shape[0])).sum()))

    same_story(story, None, ["auto"])
    assert len(traces()) == 2


@GOES_LIVE
@pytest.mark.parametrize(
    "use",
    [lambda f: f(3).add_(1)[0], lambda f: f.cache_clear() or f(3)[0], lambda f: f(0).pop()],
    ids=["changes a tensor", "clears", "changes a list"],
)
def test_a_program_that_changes_its_cache(use):
    def story(wrap):
        cached = functools.cache(lambda n: torch.rand(()) + torch.ones(n) if n else [1, 2, 3, 4])
        run = wrap(lambda x: x * use(cached))
        return [run(rand(3)) for _ in range(4)]

    same_story(story, None, ["auto"])


def outer_table(n):
    return torch.einsum("i,j->ij", torch.arange(n) / 7, torch.arange(8) / 3)


@GOES_LIVE
@pytest.mark.parametrize("table", [outer_table, lambda n: outer_table(n) @ outer_table(8)])
@pytest.mark.parametrize("evaluates", [False, True])
def test_an_entry_stays_as_it_was_made_under_another_autocast(table, evaluates, device):
    def story(wrap):
        cached, seen = functools.cache(table), []
        run = wrap(lambda x: (cached(x.shape[0]) * x).sum())
        for step, rows in enumerate((6, 9, 6, 9)):
            with torch.autocast(device.type, torch.bfloat16, enabled=step >= 2 and not evaluates):
                seen.append(run(rand(rows, 8)))
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=evaluates):
                seen.append(run(rand(rows, 8)))
        return seen

    same_story(story, None, ["auto"])


@GOES_LIVE
def test_a_cached_tensor_gets_its_gradient():
    def story(wrap):
        prompt = functools.cache(lambda task: torch.zeros(8, requires_grad=True))
        run = wrap(lambda x: (x + prompt("a")).square().sum())
        for rows in SIZES:
            run(rand(rows, 8)).backward()
        return prompt("a").grad

    same_story(story, None, ["auto"])


@GOES_LIVE
def test_a_cached_tensor_that_is_returned_is_the_caches_own():
    def story(wrap):
        weights = functools.cache(lambda n: torch.ones(n))
        run, seen = wrap(lambda x: ((x * weights(8)).sum(), weights(8)[:4])), []
        for rows in SIZES:
            loss, part = run(rand(rows, 8))
            seen.append(loss)
            part.mul_(0.5)
        return seen

    same_story(story, None, ["auto"])


@GOES_LIVE
def test_a_cache_that_is_cold_at_every_size_stops_the_tracing(traces):
    noise = functools.cache(lambda n: torch.rand(n, 1))
    fast = tracesplit.compile(lambda x: (x * noise(x.shape[0])).sum())
    for rows in range(2, 14):
        fast(rand(rows, 8))
    assert len(traces()) == 5


class Attention(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.is_causal = is_causal

    def forward(self, x):
        q, k, v = einops.rearrange(self.qkv(self.norm(x)), "b n (s h d) -> s b h n d", s=3, h=2)
        scores = einops.einsum(q, k, "b h i d, b h j d -> b h i j") / 8**0.5
        if self.is_causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            scores = scores.masked_fill(future, -math.inf)
        return x + self.out(einops.rearrange(scores.softmax(-1) @ v, "b h n d -> b n (h d)"))


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4)
        self.embed, self.first = nn.Sequential(patches, nn.Linear(48, 16)), nn.Parameter(rand(16))
        self.blocks = nn.Sequential(*(Attention(False) for _ in range(2)))
        self.head = nn.Sequential(Reduce("b n d -> b d", "mean"), nn.Linear(16, 5))

    def forward(self, images):
        first = einops.repeat(self.first, "d -> b d", b=images.shape[0])
        x, places = einops.pack([first, self.embed(images)], "b * d")
        _, patches = einops.unpack(self.blocks(x), places, "b * d")
        return self.head(patches).square().mean()

    def batch(self, step):
        return torch.randn(2 + step % 3, 3, 8 + 4 * step, 8 + 4 * (step % 4))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.blocks = nn.Sequential(*(Attention(True) for _ in range(2)))

    def forward(self, tokens):
        logits = einops.rearrange(self.head(self.blocks(self.embed(tokens))), "b n v -> (b n) v")
        return nn.functional.cross_entropy(logits, einops.rearrange(tokens, "b n -> (b n)"))

    def batch(self, step):
        return torch.randint(20, (2 + step % 3, 9 + 3 * step))


@pytest.mark.parametrize("build", [VisionTransformer, Decoder])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="linear pins a non-contiguous input's sizes")
def test_a_model_written_with_einops_trains_at_changing_sizes(build, traces):
    model = build()

    def story(wrap):
        own = copy.deepcopy(model)
        run, optimizer, losses = wrap(own), torch.optim.SGD(own.parameters(), 0.1), []
        for step in range(10):
            optimizer.zero_grad()
            losses.append(run(own.batch(step)))
            backward(losses[-1])
            optimizer.step()
        return losses, own.state_dict()

    same_story(story, "min", ["auto"])
    assert len(traces()) <= 3


def test_a_custom_backward_that_uses_einops_leaves_its_cache_clean():
    class Flip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: einops.rearrange(x * 1, "a (b c) -> b a c", c=2))
        backward = staticmethod(lambda ctx, g: einops.rearrange(g, "b a c -> a (b c)") * 2)

    fast = tracesplit.compile(lambda x: Flip.apply(x))
    for rows in SIZES:
        x = rand(rows, 8)
        gradients = [torch.autograd.grad(f(x).sum(), x) for f in (fast, Flip.apply)]
        assert_identical(*gradients)
