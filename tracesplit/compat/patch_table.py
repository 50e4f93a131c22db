"""The table of everything that tracesplit patches in torch.

A patch for traces or live calls lasts while the user's function runs, and only the thread that runs
it sees the patch. A permanent patch is made when it is first needed, and has no effect outside
traces and live calls. tests/compat/test_patches.py has a test for each row.

Tracing also puts shims into the globals of the Python code that it runs, the user's included, and
removes them when it ends. These depend on the program, so they have no rows:
- `tracer/python/shims.py` hides `getattr`, `hasattr`, `setattr`, `delattr`, `vars`, `id` and
  `open` to see what the program reads, and `type` and `isinstance` to answer as in eager.
- `tracer/caches.py` replaces each `functools.lru_cache` that the program reaches, so that no
  tensor or size from a trace stays in the cache.
"""

import enum
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from tracesplit.compat.binding import needed, needed_to_trace


class When(enum.Flag):
    TRACING = enum.auto()
    LIVE_CALLS = enum.auto()
    PERMANENT = enum.auto()


class PatchRow(NamedTuple):
    owner: str
    """The dotted path of a class or a module."""
    attributes: tuple[str, ...]
    when: When
    why: str


# Up to 2.13 `Function.apply` is Python that calls its base's. From 2.14 it is the C function.
_IS_APPLY_WRAPPED = isinstance(vars(torch.autograd.Function).get("apply"), classmethod)
_STEPS = "_checkpoint_without_reentrant_generator"

PATCHES = {
    "function_apply": PatchRow(
        "torch.autograd.Function.__base__" if _IS_APPLY_WRAPPED else "torch.autograd.Function",
        ("apply",),
        When.TRACING | When.LIVE_CALLS,
        "No mode sees a custom Function. A trace swaps its inputs, and a live call reruns it.",
    ),
    "checkpoint": PatchRow(
        "torch.utils.checkpoint",
        (f"{_STEPS}_impl" if hasattr(torch.utils.checkpoint, f"{_STEPS}_impl") else _STEPS,),
        When.TRACING | When.LIVE_CALLS,
        "The planner decides whether a checkpointed region is recomputed.",
    ),
    "module_calls": PatchRow(
        "torch.nn.Module",
        ("_call_impl",),
        When.LIVE_CALLS,
        "A live call runs the modules that can be traced as traced parts.",
    ),
    "inner_backward": PatchRow(
        "torch.autograd",
        ("_engine_run_backward",),
        When.LIVE_CALLS,
        "A call that runs a backward inside its forward must not have traced parts.",
    ),
    "autocast": PatchRow(
        "torch.autocast",
        ("__init__",),
        When.TRACING,
        "An estimate for CUDA must follow an autocast for CUDA, on a machine that has none.",
    ),
    "vmap_inputs": PatchRow(
        "torch._functorch.vmap",
        ("_add_batch_dim",),
        When.TRACING,
        "vmap wraps real tensors before a mode can swap them for hollow ones.",
    ),
    "grad_inputs": PatchRow(
        "torch._functorch.eager_transforms",
        ("_wrap_for_grad",),
        When.TRACING,
        "torch.func.grad wraps real tensors before a mode can swap them for hollow ones.",
    ),
    "symbolic_sizes": PatchRow(
        "torch.SymInt",
        ("__init__",),
        When.TRACING,
        "C++ hands a symbolic size to Python here. The program needs one that acts as an int.",
    ),
    "subclass_results": PatchRow(
        "torch.Tensor",
        ("as_subclass",),
        When.TRACING,
        "A subclass's __torch_function__ casts its results, and a hollow tensor keeps its class.",
    ),
    "upsampling": PatchRow(
        "torch._C._nn",
        tuple(name for name in dir(needed_to_trace("torch._C._nn")) if "upsample_" in name),
        When.TRACING,
        "F.interpolate computes its result's size in C++ that takes no symbols.",
    ),
    "fast_paths": PatchRow(
        "torch.overrides",
        ("has_torch_function",),
        When.TRACING,
        "Modules leave their fast paths under any mode, but a trace must take eager's branch.",
    ),
    "tensor_memory": PatchRow(
        "torch.Tensor",
        ("data_ptr", "numpy", "__dlpack__", "apply_", "map_", "map2_"),
        When.LIVE_CALLS,
        "These let a program change a tensor without an op, which would spoil a rerun.",
    ),
    "storage_memory": PatchRow(
        "torch.UntypedStorage",
        ("data_ptr", "resize_"),
        When.LIVE_CALLS,
        "These let a program change a storage without an op, which would spoil a rerun.",
    ),
    "gradient_hooks": PatchRow(
        "torch.Tensor",
        ("register_hook", "retain_grad"),
        When.LIVE_CALLS,
        "What the program's gradient hooks allocate must count towards the budget.",
    ),
    "generator_state": PatchRow(
        "torch",
        ("get_rng_state",),
        When.LIVE_CALLS,
        "checkpoint copies the generator's state into tensors that no op allocates.",
    ),
    "control_flow": PatchRow(
        "torch._higher_order_ops.utils",
        ("setup_compilation_env",),
        When.LIVE_CALLS,
        "torch.cond needs Dynamo, which is otherwise off in a live call.",
    ),
    "forbidden_hooks": PatchRow(
        "torch._C._autograd",
        ("_saved_tensors_hooks_disable",),
        When.LIVE_CALLS,
        "torch.func.grad raises under saved-tensor hooks, so a live call removes its own.",
    ),
    "allowed_hooks": PatchRow(
        "torch._C._autograd",
        ("_saved_tensors_hooks_enable",),
        When.LIVE_CALLS,
        "The live call puts its saved-tensor hooks back when torch.func.grad ends.",
    ),
    "dynamo_stance": PatchRow(
        "torch._dynamo.eval_frame.DynamoStance",
        ("stance",),
        When.PERMANENT,
        "Dynamo must be off on the thread of a trace or a live call, and stay on elsewhere.",
    ),
    "one_hot": PatchRow(
        "torch.ops.aten",
        ("one_hot",),
        When.PERMANENT,
        "one_hot skips its range checks under a dispatch mode. An extra kernel makes them.",
    ),
    "attention_masks": PatchRow(
        "torch.ops.aten",
        ("scaled_dot_product_attention",),
        When.PERMANENT,
        "It pads every mask of symbolic size. An extra kernel keeps it from padding aligned ones.",
    ),
    "dropout": PatchRow(
        "torch.ops.aten",
        ("dropout",),
        When.PERMANENT,
        "It is one kernel only on an accelerator. An estimate for CUDA needs that kernel anywhere.",
    ),
}


def _places(row: PatchRow) -> list[tuple[Any, str]]:
    bind = needed if When.LIVE_CALLS in row.when else needed_to_trace
    for attribute in row.attributes:
        bind(f"{row.owner}.{attribute}")
    return [(bind(row.owner), attribute) for attribute in row.attributes]


PLACES = {name: _places(row) for name, row in PATCHES.items() if row.when != When.PERMANENT}
"""The owners and attributes of each temporary row."""
UPSAMPLERS = PLACES["upsampling"]
