"""The table of op traits: all that is known about an op before its arguments are seen.

Tracing, live calls, estimates, rewrites and fusion all ask `traits_of(target)`. A trait comes from
the op's schema and tags where they tell, and from a list of names where they do not. Each trait is
worked out when it is first read, and is a plain attribute from then on.

A list of names holds glob patterns. `fill` stands for `fill` and `fill_`, and `fill_` only for the
in-place op. The lists also cover this package's own functions, such as `copy_storage`.
"""

import functools
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch

from tracesplit import compat

BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")

FILLS: dict[str, Any] = {
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), None),
    **dict.fromkeys(("zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), "fill_value"),
    "_efficientzerotensor": 0,
}
"""The ops that read at most a tensor's metadata, each with its fill or the argument that has it."""

_NO_WORKSPACE = (
    "sum mean cat stack clone copy_ _to_copy embedding embedding_dense_backward _softmax "
    "_log_softmax _softmax_backward_data _log_softmax_backward_data nll_loss_forward "
    "nll_loss_backward slice_backward select_backward bernoulli_ gather scatter_add index "
    "index_put native_layer_norm constant_pad_nd zeros ones full empty fill_ zero_"
)
_FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def _named(patterns: str) -> "cached_property[bool]":
    """Returns a trait of the listed ops. A custom op that shares a name does not have it."""
    return cached_property(lambda op: not op.is_foreign and op.matches(patterns))


def _named_like(patterns: str) -> "cached_property[bool]":
    """Returns a trait that is only a guess or a precaution, and so suits custom ops as well."""
    return cached_property(lambda op: op.matches(patterns))


class OpTraits:
    def __init__(self, name: str, overload: compat.OpOverload | None = None) -> None:
        """`overload` is None for a Python function or a higher-order op, which has no schema."""
        self.name, self.family, self.overload = name, name.removesuffix("_"), overload
        self.namespace = space = overload.namespace if overload else ""
        self.is_aten = space == "aten"
        self.is_foreign = space not in ("aten", "prims", "")
        """The op is a custom op or a collective, or belongs to the profiler."""
        self.is_functional_collective = space in _FUNCTIONAL_COLLECTIVES
        self.is_collective = self.is_functional_collective or "c10d" in space
        self.is_custom = self.is_foreign and not (self.is_collective or self.is_metadata_only)

        tags = overload.tags if overload else ()
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_inplace_view = torch.Tag.inplace_view in tags
        self.may_draw = torch.Tag.nondeterministic_seeded in tags
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in tags
        self.reads_data = not self.is_aten or torch.Tag.data_dependent_output in tags
        """If the op returns a Python value, that value may depend on its operands' data."""

        arguments = compat.schema(overload).arguments if overload else ()
        self.returns_nothing = overload is not None and not compat.schema(overload).returns
        self.arguments = [each.name for each in arguments]
        self.tensor_positions = [
            i for i, each in enumerate(arguments) if str(each.type) == "Tensor"
        ]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        """The names of the arguments that the op may change in place."""
        if self.updates_statistics:
            self.written += ["running_mean", "running_var"]

    def matches(self, patterns: str) -> bool:
        names = self.name, self.family
        return any(fnmatchcase(name, pattern) for pattern in patterns.split() for name in names)

    # The kind of op.

    is_backward = _named_like("*backward* *_gradient_in_tiles")
    is_matmul = _named_like("*mm")
    is_sum = _named_like("*sum *mean")
    is_convolution = _named_like("*convolution*")
    is_tiled = _named("*in_tiles")
    is_attention = _named_like("*scaled_dot_product*")
    is_norm = _named_like("*_norm*")
    is_upsampling = _named_like("*upsample*")
    is_unique = _named_like("*unique*")
    is_masked = _named_like("masked_*")
    is_batch_norm = _named(" ".join(BATCH_NORMS))
    is_copy = _named("copy _to_copy")
    is_put = _named("index_put _index_put_impl _unsafe_index_put put")
    is_control_flow = _named("cond while_loop map_impl scan")
    is_literal = _named("lift_fresh")
    """The op announces a tensor that was made from Python data."""
    is_library_rnn = _named(
        "_cudnn_rnn _cudnn_rnn_flatten_weight _cudnn_init_dropout_state miopen_rnn"
    )
    """The op draws from a dropout state that the library keeps, and reads weights by address."""

    # What the op reads and writes.

    is_fill = _named(" ".join(FILLS))
    is_uninitialised = _named("empty empty_strided empty_permuted empty_like new_empty*")
    overwrites = _named(
        "fill_ zero_ copy_ bernoulli_ uniform_ normal_ random_ exponential_ cauchy_ geometric_ "
        "log_normal_"
    )
    """The op reads nothing of its first operand."""
    reads_value = _named("_local_scalar_dense equal allclose is_nonzero")
    """The op gives Python a value to branch on."""
    takes_offset = _named("as_strided as_strided_copy as_strided_scatter")
    resizes = _named("resize_ resize_as_ _resize_output_")
    grows_its_state = _named("_fused_moving_avg_obs_fq_helper")
    """The kernel resizes empty operands, which its fake kernel does not."""
    updates_statistics = _named(
        " ".join(BATCH_NORMS) + " batch_norm_update_stats batch_norm_gather_stats_with_counts"
    )
    """The op changes its running statistics, although its schema does not say so."""
    is_undeclared_view = _named(
        "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk _reshape_alias"
    )

    @cached_property
    def is_view(self) -> bool:
        return self.is_undeclared_view or (self.overload is not None and self.overload.is_view)

    @cached_property
    def is_collective_alias(self) -> bool:
        return self.is_functional_collective and self.matches("wait_tensor _wrap_tensor_autograd")

    @cached_property
    def is_metadata_only(self) -> bool:
        is_listed = self.is_aten and self.matches("set_ record_stream is_same_size is_pinned")
        return is_listed or self.namespace in ("profiler", "prim")

    @cached_property
    def touches_no_data(self) -> bool:
        """Whether the op neither allocates nor changes data, so that a live call can ignore it."""
        if self.is_metadata_only or self.is_undeclared_view:
            return True
        if self.is_foreign or self.is_literal or self.resizes or self.overload is None:
            return False
        return (self.is_view or self.is_inplace_view) and not compat.is_composite(self.overload)

    @cached_property
    def may_write_any(self) -> bool:
        """Whether the op may write to any of its operands, whatever its schema says."""
        is_vague = self.name.endswith("_") or self.returns_nothing
        return self.namespace == "c10d" or (self.is_custom and is_vague and not self.written)

    @cached_property
    def may_write(self) -> bool:
        return self.may_write_any or (bool(self.written) and not self.is_metadata_only)

    @cached_property
    def is_in_place_in_eager(self) -> bool:
        """Whether eager's backward may run the op in place. Under a dispatch mode it does not."""
        sums = (
            "add scatter scatter_add index_put index_add index_copy put masked_scatter masked_fill"
        )
        return not self.is_foreign and self.name in sums.split()

    @cached_property
    def is_simple(self) -> bool:
        """Whether this is an ATen op that only computes new tensors from its operands' data."""
        is_special = self.may_write or self.may_draw or self.is_fill or self.is_uninitialised
        is_special = is_special or self.is_literal
        is_doubtful = self.is_copy or self.may_be_nondeterministic or self.needs_grad_mode
        return self.is_aten and not (is_special or is_doubtful or self.why_pinned_live)

    @cached_property
    def saves_scalars(self) -> bool:
        """Whether autograd may keep a Python number among the operands as a tensor on the host."""
        return self.is_pointwise and not self.is_foreign and self.name not in ("add", "add_", "sub")

    # Whether the op may be rerun. `pinning.py` adds the reasons that depend on its arguments.

    may_be_nondeterministic = _named(
        "index_put _index_put_impl _unsafe_index_put put scatter index_copy max_unpool[23]d "
        "median nanmedian kthvalue index_add scatter_add cumsum cumprod logcumsumexp histc "
        "bincount convolution nll_loss2d_forward scatter_reduce index_reduce"
    )
    """The list follows the documentation of `torch.use_deterministic_algorithms`."""

    @cached_property
    def may_be_pure(self) -> bool:
        """Whether this is a custom op that declares no write, no draw and no other effect."""
        if self.overload is None or not self.is_custom or self.may_write or self.may_draw:
            return False
        is_bitwise = torch.Tag.nondeterministic_bitwise not in self.overload.tags
        return is_bitwise and not compat.declares_effect(self.overload)

    @cached_property
    def why_pinned(self) -> str:
        """Returns the reason why the op must run exactly once, or an empty string."""
        if self.is_collective:
            return "a collective runs once, in the same order on every rank"
        return "the custom op was not seen to be pure" if self.is_foreign else ""

    @cached_property
    def why_pinned_live(self) -> str:
        """Returns `why_pinned`, or a reason that holds only without a trace's guards."""
        if self.overload is None:
            return "a higher-order op may have effects"
        if self.is_library_rnn:
            return "the library keeps a state of its own for an RNN"
        if self.resizes or self.takes_offset:
            return "it depends on the storage beyond its operand"
        return self.why_pinned

    # How the kernel can be run for a measurement, and where its fake kernel is wrong.

    takes_any_integers = _named(
        "_to_copy copy clone cat stack repeat flip roll constant_pad_nd tril triu fill zero "
        "masked_fill where native_dropout_backward sum mean cumsum any all max min amax amin "
        "argmax argmin _local_scalar_dense equal is_nonzero bernoulli _int_mm mm bmm eq ne lt le "
        "gt ge floor_divide bitwise_and bitwise_or"
    )
    """Integer and boolean operands are just data to the op, as they are to any pointwise op."""
    depends_on_floats = _named(
        "sort topk kthvalue median nanmedian mode searchsorted bucketize histc multinomial "
        "_assert_async grid_sampler_[23]d grid_sampler_[23]d_backward cudnn_grid_sampler "
        "*cholesky* *linalg_eig* *linalg_svd* *linalg_lu* *solve* *linalg_inv* *det*"
    )
    """The op's work, or its success, depends on the values of its float operands."""
    needs_grad_mode = _named("mkldnn_rnn_layer")
    """The op returns the workspace for its backward only in grad mode."""
    has_unsafe_fake = _named("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
    """The fake kernel claims an empty workspace, on which the real kernel crashes."""
    keeps_a_reserve = _named("cudnn_batch_norm _batch_norm_with_update")
    """On an accelerator, the op returns a buffer whose size only the real kernel knows."""
    takes_aligned_mask = _named("_scaled_dot_product_efficient_attention")
    has_seed_on_host = _named(
        "_scaled_dot_product_efficient_attention _efficient_attention_forward"
    )
    """Results 2 and 3 are on the CPU, where backward reads them, whatever the fake kernel says."""

    # The kernel's workspace.

    uses_blas = _named_like("*mm* *mv* *dot* *linalg* *convolution* *attention*")
    widens_operands = _named("sum mean prod cumsum")
    """The kernel converts narrower operands to its result's dtype, as pointwise kernels do."""
    copies_strided_operands = _named("gelu*")
    """The op is pointwise, and yet its kernel may make its operands contiguous first."""
    has_proportional_workspace = _named_like(
        "*_norm* *softmax* *scaled_dot_product* *pool* *dropout* *masked_fill*"
    )
    """The workspace is expected to grow no faster than the operands."""

    @cached_property
    def has_no_workspace(self) -> bool:
        """Whether the kernel takes no workspace if its operands are dense and of one dtype."""
        return self.name in _NO_WORKSPACE.split()

    @cached_property
    def only_copies(self) -> bool:
        """Whether any workspace consists of copies of operands or results, at every size."""
        is_listed = not {self.family, f"{self.family}_"}.isdisjoint(_NO_WORKSPACE.split())
        return is_listed or self.is_pointwise or (self.overload is None and not self.is_tiled)

    # What rewrites and fusion may do with the op.

    takes_input_for_layout = _named(
        "avg_pool[23]d_backward _adaptive_avg_pool[23]d_backward adaptive_max_pool[23]d_backward "
        "max_pool[23]d_with_indices_backward re*_pad[123]d_backward"
    )
    """The op's second operand is forward's input, of which it reads only the sizes and strides."""
    is_linear_in_first = _named("div neg sum mean clone _to_copy gather cumsum masked_fill relaid")
    picks_an_element = _named_like(
        "amax amin aminmax max min median nanmedian mode cummax cummin topk kthvalue sort"
    )
    never_rounds = _named(
        "clone copy copy_storage _to_copy cat stack repeat flip roll gather index index_select "
        "where masked_fill constant_pad_nd abs neg relu clamp clamp_min clamp_max maximum minimum"
    )
    compares = _named_like(
        "eq ne ge le gt lt sign sgn threshold_backward hardtanh_backward "
        "_segment_reduce_backward _cdist_backward _pdist_backward"
    )
    gains_from_fusion = _named(
        "_to_copy copy masked_fill cat sum mean _softmax _safe_softmax _softmax_backward_data "
        "_log_softmax _log_softmax_backward_data nll_loss_backward native_layer_norm* "
        "native_group_norm* native_batch_norm*"
    )
    """Pointwise ops gain as well, and are not listed. Matmuls and convolutions gain nothing."""


def traits_of(target: Any) -> OpTraits:
    """Returns the traits of an op's target, which is an operator or a Python callable."""
    if (traits := _by_overload.get(id(target))) is not None:
        return traits
    if isinstance(target, compat.OpOverload):
        return _by_overload.setdefault(id(target), OpTraits(target.overloadpacket.__name__, target))
    return _by_name(target.__name__)


_by_overload: dict[int, OpTraits] = {}
"""The traits by the id of the overload that they hold, whose own hash is slow."""
_by_name = functools.cache(OpTraits)
"""A callable is cached by its name, so that the cache keeps no loop or compiled kernel alive."""
