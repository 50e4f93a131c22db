"""Inductor and FX, and what keeps Dynamo out of traces and live calls.

Importing Inductor takes seconds, so these functions import what they need when they are called.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from tracesplit.compat.binding import dynamo_stance_class, missing_for_live_calls, needed
from tracesplit.compat.modes import no_autocast, no_dispatch_modes
from tracesplit.compat.patch_table import PATCHES
from tracesplit.compat.transforms import no_transforms

INDUCTOR_KEEPS_CASTS = torch.__version__ >= "2.13"

is_tracing_with_dynamo = torch.compiler.is_dynamo_compiling
_set_strategy = needed("torch._C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = needed("torch._C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = needed("torch._C._dynamo.eval_frame._FrameAction.SKIP")


def generated_forward(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Returns the Python function of one of Dynamo's graphs, with ordinary checkpoints in it.

    Dynamo's own checkpoint op leaves it to the compiler to repeat random draws. Run as it is, it
    would give dropout another mask in backward.
    """
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = _plain_checkpoint
            module.recompile()
            getattr(module, "real_recompile", bool)()  # Dynamo's graphs recompile lazily.
    return graph.forward


def _plain_checkpoint(region: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    options["use_reentrant"] = False
    return torch.utils.checkpoint.checkpoint(region, *args, **options)


def has_cpp_compiler() -> bool:
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler
        from torch._inductor.exc import InvalidCxxCompiler
    except ImportError:
        return True  # If there is none, `inductor` fails, and its caller leaves the ops unfused.
    try:
        return bool(get_cpp_compiler())
    except InvalidCxxCompiler:
        return False


def functional_batch_norm(*args: Any) -> Any:
    return torch.ops.aten._native_batch_norm_legit_functional(*args)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def inductor(
    function: Callable[..., Any], layouts: Callable[..., Sequence[Any]], sizes: Sequence[int]
) -> tuple[Any, Callable[[Sequence[int]], bool]]:
    """Compiles `function(sizes, tensors)` with symbolic sizes, and allocates no tensor.

    `layouts(sizes)` gives the shapes, strides, dtypes and devices. The results are a function
    of `(*sizes, *tensors)`, and a test of the sizes for which that is valid.
    """
    from torch._dynamo.source import ConstantSource
    from torch._inductor import compile_fx, config
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import proxy_tensor, symbolic_shapes

    env, count = symbolic_shapes.ShapeEnv(), len(sizes)

    def symbol(number: int, value: int) -> Any:
        source, kind = ConstantSource(f"s{number}"), symbolic_shapes.DimDynamic.DYNAMIC
        make = env.create_symbol if value > 1 else env.create_unspecified_symbol
        return env.create_symintnode(make(value, source, kind), hint=value, source=source)

    # By default Inductor drops a cast to 16 bits and back, which a program may depend on.
    settings = config.patch(pattern_matcher=False, emulate_precision_casts=True)
    with settings, no_transforms(), no_autocast(), no_dispatch_modes(), torch.no_grad():
        with FakeTensorMode(shape_env=env, static_shapes=True):
            symbols = [symbol(*pair) for pair in enumerate(sizes)]
            fakes = [
                torch.empty_strided(a, b, dtype=c, device=d) for a, b, c, d in layouts(symbols)
            ]
            record = proxy_tensor.make_fx(lambda *row: function(row[:count], row[count:]))
            graph = record(*symbols, *fakes)
        compiled = compile_fx.compile_fx(graph, [*symbols, *fakes])
    guards = compile(env.produce_guards_expression(symbols) or "True", "<tracesplit>", "eval")
    return compiled, lambda values: env.evaluate_guards_expression(guards, values[:count])  # type: ignore[arg-type]


class _DynamoState(threading.local):
    is_disabled = False


dynamo_state = _DynamoState()


@functools.cache
def _make_stance_local(stance_class: Any) -> None:
    """Makes the stance depend on the thread, since `torch.compiler.set_stance` acts on all."""

    def get(stance: Any) -> str:
        return "force_eager" if dynamo_state.is_disabled else vars(stance)[name]

    (name,) = PATCHES["dynamo_stance"].attributes
    setattr(stance_class, name, property(get, lambda stance, new: vars(stance).update({name: new})))


@contextlib.contextmanager
def dynamo_disabled(is_disabled: bool = True) -> Iterator[None]:
    """Makes functions that went through `torch.compile` run as plain Python, on this thread."""
    if (stance_class := dynamo_stance_class()) is not None:
        _make_stance_local(stance_class)
    before = dynamo_state.is_disabled
    try:
        dynamo_state.is_disabled = is_disabled
        yield
    finally:
        dynamo_state.is_disabled = before


def hidden_from_dynamo(function: Any) -> Any:
    """Makes Dynamo skip the function and all that it calls, without an import or a wrapper."""
    if not missing_for_live_calls:  # As a decorator, this runs during `import tracesplit`.
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function
