// The decisions that torch makes differently for a CUDA tensor: autocast, and attention's kernel.
#pragma once
#include <ATen/autocast_mode.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

namespace like_cuda {
using at::Tensor;
constexpr auto kDevice = c10::DeviceType::PrivateUse1;

// Autocast

enum Cast { kLower, kFloat, kFloatResult, kWidest };

template <Cast cast>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard off(c10::DispatchKey::AutocastPrivateUse1);
  const auto& parameters = op.schema().arguments();
  auto arguments = stack->end() - parameters.size();
  auto dtype = cast == kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kDevice);
  auto is_eligible = [](const c10::IValue& value) {
    return value.isTensor() && at::autocast::is_eligible(value.toTensor(), kDevice);
  };
  for (size_t i = 0; i < parameters.size(); i++) {
    if (cast == kWidest && is_eligible(arguments[i])) {
      dtype = at::autocast::prioritize(dtype, arguments[i].toTensor(), kDevice);
    }
    bool is_unset = parameters[i].name() == "dtype" && arguments[i].isNone();
    if (cast == kFloatResult && is_unset && is_eligible(arguments[0])) arguments[i] = at::kFloat;
  }
  // CUDA's wheels are built with GCC, which evaluates the casts from the last argument to the first.
  for (size_t i = parameters.size(); cast != kFloatResult && i--;) {
    if (arguments[i].isTensor()) {
      arguments[i] = at::autocast::cached_cast(dtype, arguments[i].toTensor(), kDevice);
    } else if (arguments[i].isTensorList()) {
      auto list = arguments[i].toTensorVector();
      for (auto& each : list) each = at::autocast::cached_cast(dtype, each, kDevice);
      arguments[i] = list;
    }
  }
  op.callBoxed(stack);
}

// The lists of ops are torch's own. Each entry is a name, perhaps followed by an overload.
template <Cast cast>
void add(torch::Library& library, std::string name) {
  if (auto comma = name.find(", "); comma != name.npos) name.replace(comma, 2, ".");
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&autocast<cast>>());
}

#define LOWER(...) add<kLower>(library, #__VA_ARGS__);
#define FLOAT(...) add<kFloat>(library, #__VA_ARGS__);
#define FLOAT_RESULT(...) add<kFloatResult>(library, #__VA_ARGS__);
#define WIDEST(...) add<kWidest>(library, #__VA_ARGS__);

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
  // CUDA calls another overload of these, for the same float32 result.
  FLOAT(norm, Scalar) FLOAT(norm, ScalarOpt_dim)
}

// Attention, by the rules of sdp_utils.cpp for compute capability 8.0 and later

inline bool prefers_cudnn_from_next_choice = false;

inline int64_t choose_attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
    double, bool is_causal, std::optional<double>, bool is_grouped) {
  using at::SDPBackend;
  auto& context = at::globalContext();
  if (std::exchange(prefers_cudnn_from_next_choice, false)) context.setSDPPriorityOrder({3, 1, 2, 0});

  auto is_dense = [](const Tensor& t) { return t.dim() == 4 && !t.is_nested() && t.sym_stride(3) == 1; };
  bool is_half = query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16;
  bool is_fusable = is_dense(query) && is_dense(key) && is_dense(value) &&
                    query.sym_size(0) == key.sym_size(0) && (!mask || mask->sym_stride(-1) == 1) &&
                    (is_grouped || query.sym_size(1) == key.sym_size(1));
  auto widths_divide_by = [&](int64_t n) {
    return query.sym_size(3) % n == 0 && value.sym_size(3) % n == 0;
  };
  auto can_use = [&](SDPBackend backend) {
    switch (backend) {
      case SDPBackend::flash_attention:
        return context.userEnabledFlashSDP() && is_fusable && is_half && !mask &&
               query.sym_size(3) == value.sym_size(3) && query.sym_size(3) <= 256 &&
               (!is_causal || query.sym_size(2) == key.sym_size(2));
      case SDPBackend::efficient_attention:
        return context.userEnabledMemEfficientSDP() && is_fusable &&
               (is_half || query.scalar_type() == at::kFloat) && widths_divide_by(is_half ? 8 : 4) &&
               query.sym_size(1) == key.sym_size(1);
      case SDPBackend::cudnn_attention:
        return context.userEnabledCuDNNSDP() && is_fusable && is_half && widths_divide_by(8) &&
               query.sym_size(3) <= 128 && key.sym_size(2) != 1 && !context.deterministicAlgorithms() &&
               (!mask || (!mask->requires_grad() && mask->dim() != 3));
      default:
        return backend == SDPBackend::math && context.userEnabledMathSDP();
    }
  };
  for (SDPBackend backend : context.sDPPriorityOrder()) {
    if (can_use(backend)) return static_cast<int64_t>(backend);
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}
}  // namespace like_cuda

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &like_cuda::choose_attention);
}
