"""Every private torch API that tracesplit uses. A new torch release should break this file only."""

import contextlib
import functools
import logging
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._higher_order_ops.utils
import torch.utils._pytree as pytree
import torch.utils.checkpoint
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils import _python_dispatch

__all__ = ["pytree"]

_C: Any = torch._C
_autograd = _C._autograd
_functorch = _C._functorch

# Operators

OpOverload = torch._ops.OpOverload
ScriptObject = torch.ScriptObject
ScriptModule = _C.ScriptModule
schema = operator.attrgetter("_schema")

_SAME_AS_BINDING = frozenset(
    {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")}
    | {
        f"aten.{name}.default"
        for name in ("neg", "abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos")
    }
    | {f"aten.{name}.default" for name in ("tanh", "sigmoid", "relu", "reciprocal", "mm", "bmm")}
    | {"aten.pow.Tensor_Scalar", "aten.mul.Scalar", "aten.div.Scalar", "aten.addmm.default"}
)


def kernel(op: OpOverload) -> Callable[..., Any]:
    """The quickest way to call the op. torch's own bindings take half the time of `torch.ops`."""
    return getattr(torch, op.overloadpacket.__name__) if str(op) in _SAME_AS_BINDING else op._op


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether the op is defined in terms of other ops, on devices that have no kernel for it."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def has_kernel(op: OpOverload, device: torch.device) -> bool:
    """A step that is planned on the meta device alone is planned as on the CPU."""
    key = _C._dispatch_key_for_device("cpu" if device.type == "meta" else device.type)
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def wait_for_collective(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


# Modes

no_dispatch = _C._DisableTorchDispatch
no_torch_function = _C.DisableTorchFunction
no_autocast = _C._DisableAutocast
below_autograd = _C._AutoDispatchBelowADInplaceOrView
no_dispatch_modes = _python_dispatch._disable_current_modes
no_transforms = temporarily_clear_interpreter_stack
disabled_torch_function = _C._disabled_torch_function_impl
function_mode_count = _C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack


_is_any_autocast_but_mps = _C._is_any_autocast_enabled
_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
_MPS_AUTOCAST = _C.DispatchKey.AutocastMPS


def any_autocast() -> bool:
    return _is_any_autocast_but_mps() or not _is_excluded(_MPS_AUTOCAST)


def autocast_device_types() -> list[str]:
    return _C._autocast_supported_devices()


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping imports Dynamo, and adds two frames to every op.


push_dispatch_mode = _C._push_on_torch_dispatch_stack
dispatch_mode_count = _C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack


@contextlib.contextmanager
def dispatch_mode(mode: Any) -> Iterator[None]:
    """As `with mode`, for a mode that several threads enter."""
    push_dispatch_mode(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


_BELOW_MODES = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)


def call_below_modes(op: OpOverload, tensors: Sequence[torch.Tensor], *call: Any) -> Any:
    """Runs the op's own kernel, so that the active modes see the ops which that calls."""
    keys = functools.reduce(operator.or_, map(_C._dispatch_keys, tensors))
    return op.redispatch(keys & _BELOW_MODES, *call[0], **call[1])


def attention_switches() -> tuple[Any, ...]:
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_overrideable_sdp_enabled(),
        _C._get_sdp_priority_order(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
    )


def _determinism() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


def _set_precision(library: str, op: str, precision: str) -> None:
    """The getter gives an inherited value, and what was inherited must stay so."""
    _C._set_fp32_precision_setter(library, op, "none")
    if _C._get_fp32_precision_getter(library, op) != precision:
        _C._set_fp32_precision_setter(library, op, precision)


SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "mkldnn": (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    "mkldnn.deterministic": (_C._get_mkldnn_deterministic, _C._set_mkldnn_deterministic),
    "nnpack": (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    "cudnn": (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    "cudnn.benchmark": (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    "cudnn.deterministic": (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    "deterministic": (
        _determinism,
        lambda flags: _C._set_deterministic_algorithms(flags[0], warn_only=flags[1]),
    ),
    **{
        f"{library}.{op}.precision": (
            functools.partial(_C._get_fp32_precision_getter, library, op),
            functools.partial(_set_precision, library, op),
        )
        for library in ("cuda", "mkldnn")
        for op in ("matmul", "conv", "rnn")
    },
}
"""The global switches by which an op picks its library and algorithm, with getters and setters."""

_GETTERS = [get for get, _ in SETTINGS.values()]


def settings() -> tuple[Any, ...]:
    return tuple(map(operator.call, _GETTERS))


def kernel_settings() -> dict[str, Any]:
    return dict(zip(SETTINGS, settings(), strict=True))


def numeric_switches(is_pointwise: bool) -> tuple[Any, ...]:
    """The default dtype, and then the first settings: all that can change the op's result."""
    if is_pointwise:
        return torch.get_default_dtype(), torch.get_num_threads(), _C._get_mkldnn_enabled()
    return torch.get_default_dtype(), *settings()


@functools.cache
def _the_fake_mode() -> Any:
    """Making one reads the source of every frame on the stack."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False)


@contextlib.contextmanager
def fake_mode(mode: Any = None) -> Iterator[None]:
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True  # It logs each error that it raises.
    try:
        with mode or _the_fake_mode():
            yield
    finally:
        logger.disabled = was_disabled


@functools.cache
def _the_symbolic_mode() -> Any:
    mode = type(_the_fake_mode())(allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


@contextlib.contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Fake kernels that are written in Python, and so take `SymInt`s."""
    with (
        no_transforms(),
        no_dispatch_modes(),
        no_autocast(),
        torch.no_grad(),
        fake_mode(_the_symbolic_mode()),
        _C._EnablePythonDispatcher(),
    ):
        yield


PACKING = (_C._VariableFunctions._pack_padded_sequence, _C._VariableFunctions._pad_packed_sequence)
assert_async = torch._assert_async
UPSAMPLERS = [(_C._nn, name) for name in dir(_C._nn) if "upsample_" in name]
"""What `F.interpolate` calls."""


def in_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_dynamic_shape_error(error: BaseException) -> bool:
    return type(error).__name__ in ("DynamicOutputShapeException", "DataDependentOutputException")


def dynamo_disabled() -> contextlib.AbstractContextManager[Any]:
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def hidden_from_dynamo(function: Any) -> Any:
    """Dynamo leaves it and all that it calls alone. This imports nothing, and adds no frame."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


is_tracing_with_dynamo = torch.compiler.is_dynamo_compiling

# Tensors

version = operator.attrgetter("_version")
view_base = operator.attrgetter("_base")
set_conj = _C._set_conj
set_neg = _C._set_neg
make_subclass: Any = torch.Tensor._make_subclass
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
share_storage = torch._functionalize_unsafe_set
has_symbols = operator.attrgetter("_has_symbolic_sizes_strides")
get_view_kind = _autograd._get_creation_meta
set_view_kind = _autograd._set_creation_meta
is_wrapper_subclass: Callable[[Any], bool] = _python_dispatch.is_traceable_wrapper_subclass


_Tensor: Any = torch.Tensor
ABOUT_STORAGE = {
    _Tensor._version.__get__,
    _Tensor.is_inference,
    _Tensor.is_shared,
    _Tensor.is_pinned,
}
ABOUT_TENSOR = {_Tensor._base.__get__, _Tensor._is_view, _Tensor.retains_grad.__get__}
"""As a function mode sees them."""


def hook_unseen(tensor: torch.Tensor, hook: Callable[..., None]) -> None:
    """A gradient hook that only the tensor's node holds, so that the tensor shows none."""
    tensor.register_hook(hook)
    tensor._backward_hooks = None


def watches_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and (tensor.retains_grad or bool(tensor._backward_hooks))


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def take_layout(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """For two hollow tensors on one storage. Only the meta kernel of `set_` takes symbols."""
    with no_dispatch(), below_autograd(), _C._IncludeDispatchKeyGuard(_C.DispatchKey.Meta):
        place = view.untyped_storage(), view.storage_offset(), view.shape, view.stride()
        torch.ops.aten.set_.source_Storage_storage_offset(tensor, *place)


def set_version(tensor: torch.Tensor, number: int) -> None:
    _autograd._unsafe_set_version_counter((tensor,), (number,))


def identity(thing: Any) -> int:
    """Identifies a storage or generator, whichever Python object stands for it."""
    return thing._cdata


_dispatch_keys = _C._dispatch_keys
_ORDINARY = {_dispatch_keys(torch.empty(0, device="cpu")).raw_repr()}


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a plain dense tensor: no subclass, batch, lazy conjugate or lazy negation."""
    if _dispatch_keys(tensor).raw_repr() in _ORDINARY:
        return True
    if not tensor.is_cpu:
        _ORDINARY.add(_dispatch_keys(torch.empty(0, device=tensor.device)).raw_repr())
    return _dispatch_keys(tensor).raw_repr() in _ORDINARY


def intercepts_ops(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_in_use(storage: torch.UntypedStorage) -> bool:
    """Whether a tensor has this storage. The Python object counts as one user."""
    return _C._storage_Use_Count(storage._cdata) > 1


def has_memory(tensor: torch.Tensor) -> bool:
    """A wrapper subclass, or a lazy zero, has a storage of some size with no memory behind it."""
    if not _C._has_storage(tensor) or tensor._is_zerotensor():
        return False
    try:
        return _C.StorageBase.data_ptr(tensor.untyped_storage()) != 0
    except RuntimeError:
        return False


def is_only_user(tensor: torch.Tensor) -> bool:
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same storage that has plain sizes and strides."""
    if not tensor.is_nested:
        return tensor
    with no_dispatch():
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
            tensor.untyped_storage()
        )


def sharing_version(tensor: torch.Tensor) -> torch.Tensor:
    """An alias without history that has the tensor's version counter, even below autograd."""
    with no_dispatch(), _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    with below_autograd(), no_dispatch():
        if tensor.layout == torch.sparse_coo:
            return tensor._indices(), tensor._values()
        if tensor.layout in _COMPRESSED_ROWS:
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


# Devices


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def accelerators_in_use() -> list[torch.device]:
    """None until the program has used one, since asking a device anything would start it up."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", bool)():
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


# Function transforms

is_batched = _functorch.is_batchedtensor
is_legacy_batched = _functorch.is_legacy_batchedtensor
is_transformed = _functorch.is_functorch_wrapped_tensor
unwrapped = _functorch.get_unwrapped
add_batch_dim = _functorch._add_batch_dim
transforms_active = _C._are_functorch_transforms_active


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    while is_transformed(tensor):
        tensor = unwrapped(tensor)
    return tensor


def batch_position(tensor: torch.Tensor) -> tuple[int, int]:
    """The batch dimension and the vmap level; (-1, -1) for a plain tensor."""
    return _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)


def vmap_levels() -> tuple[tuple[int, int, str], ...] | None:
    """Level, batch size and randomness of each enclosing vmap. None under any other transform."""
    levels = []
    for layer in _functorch.get_interpreter_stack() or ():
        if layer.key() != _functorch.TransformType.Vmap:
            return None
        vmap = _functorch.CVmapInterpreterPtr(layer)
        levels.append((vmap.level(), vmap.batchSize(), str(vmap.randomness())))
    return tuple(levels)


def forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _legacy_level(tensor: torch.Tensor) -> int:
    """The innermost. Removing a level that the tensor lacks gives a dimension of the given size."""
    levels = (n for n in range(1, 64) if torch._remove_batch_dim(tensor, n, 0, 0).shape[0])
    return max(levels, default=1)


@contextlib.contextmanager
def outside_vmap(
    tensors: Sequence[torch.Tensor | None],
) -> Iterator[tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]]:
    """Leaves the innermost vmap. Gives functions that move its dimension to the front, and back.

    `is_grads_batched` uses an older vmap than `torch.vmap`.
    """
    if batched := [t for t in tensors if t is not None and is_legacy_batched(t)]:
        # Its nesting is counted by thread, and an accelerator's backward runs on another one.
        level = max(map(_legacy_level, batched))
        is_nested = _C._vmapmode_increment_nesting() > 1
        for _ in range(1 + is_nested):
            _C._vmapmode_decrement_nesting()
        try:
            yield (
                lambda tensor: torch._remove_batch_dim(tensor, level, 1, 0),
                lambda tensor: torch._add_batch_dim(tensor, 0, level),
            )
        finally:
            if is_nested:
                _C._vmapmode_increment_nesting()
    else:
        level = _functorch.current_level()
        layer = _functorch.pop_dynamic_layer_stack()
        try:
            yield (
                lambda tensor: _functorch._remove_batch_dim(tensor, level, 1, 0),
                lambda tensor: add_batch_dim(tensor, 0, level),
            )
        finally:
            _functorch.push_dynamic_layer_stack(layer)


# Autograd

CustomNode = torch.autograd.function.BackwardCFunction
sequence_number = _autograd._get_sequence_nr
keeps_graph = _autograd._get_current_graph_task_keep_graph
backward_id = _C._current_graph_task_id
after_backward = torch.autograd.Variable._execution_engine.queue_callback


class AfterAnyBackward:
    """Calls `ends` once, with whether the running backward has failed.

    A backward that fails drops its callbacks uncalled, which is the only sign that it gives.
    """

    def __init__(self, ends: Callable[[bool], Any]) -> None:
        self.ends: Callable[[bool], Any] | None = ends
        after_backward(self)

    def __call__(self, has_failed: bool = False) -> None:
        ends, self.ends = self.ends, None
        if ends is not None:
            ends(has_failed)

    def __del__(self) -> None:
        self(has_failed=True)


def unboxed(grads: tuple[Any, ...]) -> list[Any]:
    """The cotangents of a Function with `boxed_grads_call`, which older versions ignore."""
    return grads[0] if type(grads[0]) is list else list(grads)


def will_run(node: Any) -> bool:
    """Whether the running backward includes this node, which may be gone."""
    return node is not None and _C._will_engine_execute_node(node)


def gets_gradient(node: Any) -> bool:
    try:
        return will_run(node)
    except RuntimeError:  # For a leaf that `autograd.grad` was asked about.
        return True


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


running_node = _C._current_autograd_node


def hook_count(handle: Any) -> int:
    """How many hooks are registered where this one is."""
    return len(handle.hooks_dict_ref() or ())


def saved_by(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each tensor that the node has saved, with the handle that takes hooks for it."""
    for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
        handles = getattr(node, name)
        for handle in handles if isinstance(handles, tuple) else [handles]:
            yield handle.data, handle


def is_leaf_node(node: Any) -> bool:
    return type(node) is _C._functions.AccumulateGrad


def node_number(node: Any) -> int:
    return node._sequence_nr()


def in_custom_forward() -> bool:
    """A Function's forward is the one place where both kinds of differentiation are off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def wraps_custom_op(function: type) -> bool:
    """Whether torch.library made this Function, to give an op its derivative."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def direct_apply(function: type) -> Callable[..., Any]:
    """`function.apply` without the Python wrapper that serves function transforms."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, function)


def name_node(function: Any, name: str) -> None:
    """Sets the name under which a Function's nodes show as `grad_fn`."""
    function._backward_cls.__name__ = function._backward_cls.__qualname__ = name


def run_backward(
    outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any], create_graph: bool
) -> tuple[torch.Tensor | None, ...]:
    """`autograd.grad` that keeps the graph and leaves torch function modes in force."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(cotangents), True, create_graph, tuple(inputs), True, False
    )


def running_grad_calls() -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
    """The outputs and inputs of each backward for named inputs that some thread is waiting in."""
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is torch.autograd.grad.__code__:
                yield _roots(frame.f_locals["outputs"]), _roots(frame.f_locals["inputs"])
            elif (
                frame.f_code is torch.autograd.backward.__code__
                and frame.f_locals["inputs"] is not None
            ):
                yield _roots(frame.f_locals["tensors"]), _roots(frame.f_locals["inputs"])


def _roots(given: Any) -> list[Any]:
    edge = torch.autograd.graph.GradientEdge
    return pytree.tree_leaves(given, is_leaf=lambda item: isinstance(item, edge))


def with_originals(function: Any, original: Callable[[Any], Any], swap: Any) -> Any:
    """A subclass of a custom Function whose code sees `original(t)` wherever autograd has `t`."""

    def taking_originals(method: Callable[..., Any]) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = method(
                *(tuple(map(original, a)) if type(a) is tuple else original(a) for a in args),
                **kwargs,
            )
            for name in ("to_save", "dirty_tensors", "non_differentiable"):
                if args and isinstance(args[0], CustomNode) and getattr(args[0], name):
                    setattr(args[0], name, swap(getattr(args[0], name)))
            return swap(result)

        return staticmethod(run)

    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        return tuple(map(original, _C._FunctionBase.saved_tensors.__get__(ctx)))

    own = (
        n
        for n in ("forward", "setup_context")
        if getattr(function, n) is not getattr(torch.autograd.Function, n)
    )
    methods = {name: taking_originals(getattr(function, name)) for name in own}
    subclass = type(function)(function.__name__, (function,), methods)
    subclass._backward_cls.saved_tensors = property(saved_tensors)
    return subclass


def saved_tensor_hooks() -> Any:
    return _autograd._top_saved_tensors_default_hooks(True)


@contextlib.contextmanager
def without_top_saved_tensor_hooks() -> Iterator[None]:
    hooks = saved_tensor_hooks()
    _autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)


allows_saved_tensor_hooks = _autograd._saved_tensors_hooks_is_enabled


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    popped = []
    try:
        while hooks := saved_tensor_hooks():
            _autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        yield
    finally:
        for hooks in reversed(popped):
            _autograd._push_saved_tensors_default_hooks(*hooks)


# Places that are patched while a call is traced or watched, as (owner, attribute)

# Up to 2.13 `Function.apply` is Python that calls its base's. From 2.14 it is the C function.
_IS_WRAPPED = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
FUNCTION_APPLY = (torch.autograd.Function.__mro__[_IS_WRAPPED], "apply")
_STEPS = "_checkpoint_without_reentrant_generator"
CHECKPOINT_STEPS = (
    torch.utils.checkpoint,
    f"{_STEPS}_impl" if hasattr(torch.utils.checkpoint, f"{_STEPS}_impl") else _STEPS,
)
SELECTIVE_CHECKPOINT = torch.utils.checkpoint._CachingTorchDispatchMode
CONTROL_FLOW_CAPTURE = (sys.modules["torch._higher_order_ops.utils"], "setup_compilation_env")
TRANSFORM_ENTRIES = (
    (sys.modules["torch._functorch.vmap"], "_add_batch_dim"),
    (sys.modules["torch._functorch.eager_transforms"], "_wrap_for_grad"),
)

# Modules

MODULE_CALL = torch.nn.Module._call_impl.__code__
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_STATE = (*MODULE_TABLES, "training", "_c")
GLOBAL_HOOKS = (
    vars(torch.nn.modules.module),
    (
        "_global_forward_hooks",
        "_global_forward_pre_hooks",
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
    ),
)


MODULE_WALKS = frozenset({"children", "named_children", "modules", "named_modules", "_modules"})
PROCESS_GROUPS = "torch.distributed.distributed_c10d"


def is_patchable(module: str) -> bool:
    """Whether people change the globals of this part of torch. The rest has caches of its own."""
    parts = ("nn.", "ao.", "distributions", "functional", "backends.mha")
    return module.startswith("torch.") and module.removeprefix("torch.").startswith(parts)


def world() -> tuple[int, int] | None:
    groups = torch.distributed
    return (groups.get_rank(), groups.get_world_size()) if groups.is_initialized() else None


def script_attributes(module: Any) -> tuple[Any, ...]:
    """All that the C++ object of a script module holds, and those of its submodules."""
    pairs = _C._jit_debug_module_iterators(module)["named_attributes_r"]
    return tuple(item for _, item in pairs if not isinstance(item, ScriptObject))


def pytree_node(thing: Any) -> Any:
    """The functions that flatten and unflatten one level of the object, if it is registered."""
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(thing))


# Compilers


def generated_forward(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    getattr(graph, "real_recompile", graph.recompile)()
    return graph.forward


INDUCTOR_KEEPS_CASTS = torch.__version__ >= "2.13"


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def functional_batch_norm(*args: Any) -> Any:
    return torch.ops.aten._native_batch_norm_legit_functional(*args)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def inductor(
    function: Callable[..., Any], layouts: Callable[..., Sequence[Any]], sizes: Sequence[int]
) -> tuple[Any, Callable[[Sequence[int]], bool]]:
    """Compiles `function(sizes, tensors)` for any sizes, and allocates no tensor.

    `layouts(sizes)` gives the shapes, strides, dtypes and devices. It returns a function of the
    sizes and tensors in a row, and a test of the sizes for which that is valid.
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


# The allocator

is_profiling = _autograd._profiler_enabled


@contextlib.contextmanager
def allocations() -> Iterator[list[int]]:
    """Fills the list, on exit, with this thread's CPU allocations (positive) and frees, in order.

    This is the legacy profiler: Kineto prints to stderr and erases the caller's own profile.
    """
    config = torch.autograd.ProfilerConfig(
        torch.autograd.ProfilerState.CPU,
        False,
        True,
        False,
        False,
        False,
        _C._profiler._ExperimentalConfig(),
    )
    sizes: list[int] = []
    _autograd._enable_profiler_legacy(config)
    try:
        yield sizes
    finally:
        events = [event for thread in _autograd._disable_profiler_legacy() for event in thread]
        sizes += [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]
