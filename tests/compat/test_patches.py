"""Each row of the table of patches, against the torch that is installed."""

import contextlib
import functools
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tracesplit
from tests.oracles import rand
from tracesplit import compat
from tracesplit.api.callables import parts_of
from tracesplit.compat import PATCHES, PLACES, When

pytestmark = pytest.mark.only_on("cpu")


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def checkpointed():
    return checkpoint(torch.sin, rand(3), use_reentrant=False)


def grad():
    return torch.func.grad(torch.sum)(rand(3))


def symbolic_size():
    from torch.fx.experimental.proxy_tensor import make_fx

    make_fx(lambda x: x.view(-1).shape[0], tracing_mode="symbolic")(torch.ones(2, 3))


def interpolate():
    modes = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}
    for dimensions, smooth in modes.items():
        for mode in ("nearest", "nearest-exact", *smooth):
            F.interpolate(rand(1, 1, *[2] * dimensions), scale_factor=2.0, mode=mode)


def attend():
    x = rand(1, 2, 4)
    with torch.no_grad():
        nn.MultiheadAttention(4, 2, batch_first=True).eval()(x, x, x)


def touch_tensor():
    x = torch.ones(2)
    x.data_ptr(), x.__array__(), torch.from_dlpack(x)
    x.apply_(abs).map_(x, max).map2_(x, x, max)


def touch_storage():
    storage = torch.ones(2).untyped_storage()
    storage.data_ptr(), storage.resize_(0)


def hook():
    y = rand(3).sin()
    y.register_hook(torch.neg), y.retain_grad()


def cond():
    """Stops where Dynamo would start to compile, which takes seconds."""
    with pytest.raises(InterruptedError), pytest.MonkeyPatch.context() as patch:

        def stop(*args, **kwargs):
            raise InterruptedError

        patch.setattr(torch, "compile", stop)
        torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(3),))


USES = {
    "function_apply": lambda: Double.apply(rand(3)),
    "checkpoint": checkpointed,
    "autocast": lambda: torch.autocast("cpu"),
    "vmap_inputs": lambda: torch.vmap(torch.sin)(rand(3)),
    "grad_inputs": grad,
    "symbolic_sizes": symbolic_size,
    "subclass_results": lambda: rand(3).as_subclass(type("Sub", (torch.Tensor,), {})).sin(),
    "upsampling": interpolate,
    "fast_paths": attend,
    "tensor_memory": touch_tensor,
    "storage_memory": touch_storage,
    "gradient_hooks": hook,
    "generator_state": checkpointed,
    "control_flow": cond,
    "forbidden_hooks": grad,
    "allowed_hooks": grad,
    "module_calls": lambda: torch.nn.Identity()(rand(3)),
    "inner_backward": lambda: rand(3).sum().backward(),
}
"""For each temporary row, a use of torch's public API that must pass through the patch."""


def is_tensor(thing):
    return isinstance(thing, torch.Tensor)


def is_upsampling(name, x, size, *rest):
    return is_tensor(x) and size is None and len(rest) == 2 - ("nearest" in name)


FITS = {
    "function_apply": lambda name, function, x: function is Double and is_tensor(x),
    "vmap_inputs": lambda name, x, *rest: is_tensor(x),
    "grad_inputs": lambda name, x, *rest: is_tensor(x),
    "symbolic_sizes": lambda name, self, node: isinstance(self, torch.SymInt),
    "subclass_results": lambda name, x, kind: is_tensor(x) and issubclass(kind, torch.Tensor),
    "upsampling": is_upsampling,
    "fast_paths": lambda name, args: all(each is None or is_tensor(each) for each in args),
    "generator_state": lambda name: True,
    "control_flow": lambda name: True,
    "allowed_hooks": lambda name: True,
}
"""The arguments that our replacement relies on. The other replacements pass theirs on."""


def test_every_row_has_a_test():
    assert PATCHES.keys() == USES.keys() | {
        "dynamo_stance",
        "one_hot",
        "attention_masks",
        "dropout",
    }


@pytest.mark.parametrize("row", USES)
def test_torch_calls_the_patched_place_as_the_replacement_expects(row):
    reached = set()

    def spying(name, original):
        def spy(*args, **kwargs):
            reached.add(name)
            assert row not in FITS or FITS[row](name, *args, **kwargs)
            return original(*args, **kwargs)

        return spy

    with compat.patched(tuple((o, n, functools.partial(spying, n)) for o, n in PLACES[row])):
        USES[row]()
    expected = set(PATCHES[row].attributes)
    if row == "upsampling":  # Antialiasing has further functions, with the same arguments.
        assert len(reached) == 10 and reached <= expected
    else:
        assert reached == expected


def test_checkpoint_runs_the_region_at_the_only_yield_of_a_generator():
    ((owner, name),) = PLACES["checkpoint"]
    events = []

    def steps(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        events.append(given["context_fn"])
        yield
        events.append("after")

    def contexts():
        return contextlib.nullcontext(), contextlib.nullcontext()

    signature = inspect.signature(getattr(owner, name))
    with compat.patched(((owner, name, lambda _: steps),)):
        checkpoint(lambda: events.append("region"), use_reentrant=False, context_fn=contexts)
    assert events == [contexts, "region", "after"]


def test_dynamo_reads_its_stance_from_the_patched_field():
    graphs = []
    compiled = torch.compile(lambda x: x.tan(), backend=lambda g, _: graphs.append(g) or g)
    with compat.dynamo_disabled():
        compiled(torch.ones(3))
    with torch.compiler.set_stance("force_eager"):
        compiled(torch.ones(3))
    assert not graphs
    compiled(torch.ones(3))
    assert len(graphs) == 1


@pytest.mark.only_on("standin", "cuda")
def test_efficient_attention_pads_an_aligned_mask_unless_it_is_patched(monkeypatch):
    def attend(x, mask):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(x, x, x, mask)

    def count_traces():
        fast = tracesplit.compile(attend, mode="traced")
        for length in (8, 16, 24, 32):
            fast(rand(2, 2, length, 8), torch.zeros(length, length))
        return parts_of(fast)[0].times_traced

    assert count_traces() == 2
    monkeypatch.setattr("tracesplit.tracer.recording.attention._ALIGNMENT", 2**20)
    assert count_traces() == 4


def test_one_hot_checks_its_classes_in_a_live_call():
    compiled = tracesplit.compile(lambda x, y: x * F.one_hot(y, 3), mode="live")
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        compiled(rand(3), torch.tensor(3))


@pytest.mark.parametrize(("mode", "when"), [("traced", When.TRACING), ("auto", When.LIVE_CALLS)])
def test_a_call_patches_the_places_that_the_table_says(mode, when, monkeypatch):
    patched, set_patches = set(), compat.patching.set_patches

    def noting(patches):
        patched.update((owner, name) for owner, name, _ in patches)
        set_patches(patches)

    fast = tracesplit.compile(torch.sin if mode == "traced" else lambda x: x[x > 0], mode=mode)
    if mode == "auto":
        with pytest.warns(match="runs live"):
            fast(rand(3))
    monkeypatch.setattr(compat.patching, "set_patches", noting)
    fast(rand(3))
    assert patched == {p for name, row in PATCHES.items() if when in row.when for p in PLACES[name]}


def test_a_place_outside_the_table_cannot_be_patched():
    with (
        pytest.raises(AssertionError, match="table of patches"),
        compat.patched(((torch, "sin", lambda original: original),)),
    ):
        pass


UNTOUCHED = """
import sys, torch, torch._dynamo
def state():
    modules = [m for name, m in sys.modules.items() if name.partition(".")[0] == "torch" and m]
    classes = [c for m in modules for c in vars(m).values() if issubclass(type(c), type)]
    return {(id(o), n): v for o in modules + classes for n, v in list(vars(o).items())}
before, stance = state(), torch._dynamo.eval_frame.DynamoStance
import tracesplit
for mode in ("traced", "live"):
    tracesplit.compile(torch.sin, mode=mode)(torch.ones(3, requires_grad=True)).sum().backward()
is_code = lambda thing: callable(thing) or hasattr(type(thing), "__get__")
after, before = state(), {k: v for k, v in before.items() if v is not None}  # None is set lazily.
print([n for (o, n), v in before.items() if is_code(new := after.get((o, n), v)) and new is not v])
"""


@pytest.mark.slow
def test_no_function_of_torch_stays_replaced_but_the_permanent_rows():
    done = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True, text=True)
    assert done.stdout == "['stance']\n", done.stderr
