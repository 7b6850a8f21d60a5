#include "runtime/gpu/dispatch/dispatch.h"

#include <array>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/gpu/dispatch/float8_dot.h"
#include "runtime/gpu/dispatch/kernel_selectors.h"

namespace temper::gpu {
namespace {

// Ops that share their kernels.
enum class Family : uint8_t {
  elementwise,
  rows,
  rope,
  reduction,
  concat,
  top_k,
  take_along_axis,
  dense_attention,
  indexed_linear,
  gather,
  dot,
  quantized,
  cache_write,
  attention
};

constexpr auto kFamilyNames =
    std::to_array<std::string_view>({"elementwise", "rows", "rope", "reduction", "concat", "top_k",
                                     "take_along_axis", "dense_attention", "indexed_linear",
                                     "gather", "dot", "quantized", "cache_write", "attention"});
static_assert(kFamilyNames.size() == static_cast<size_t>(Family::attention) + 1);

Family get_family(const KernelRequest& request) {
  switch (request.op) {
    case Op::cast:
    case Op::add... Op::gelu_erf: return Family::elementwise;
    case Op::softmax:
    case Op::rms_norm:
    case Op::layer_norm: return Family::rows;
    case Op::sum... Op::cumsum: return Family::reduction;
    case Op::concat: return Family::concat;
    case Op::top_k: return Family::top_k;
    case Op::take_along_axis: return Family::take_along_axis;
    case Op::dense_attention: return Family::dense_attention;
    case Op::indexed_linear: return Family::indexed_linear;
    case Op::rope: return Family::rope;
    case Op::gather: return Family::gather;
    case Op::dot: return Family::dot;
    case Op::linear: return is_float(request.inputs[1].element) ? Family::dot : Family::quantized;
    case Op::cache_write: return Family::cache_write;
    case Op::attention: return Family::attention;
    case Op::input:
    case Op::weights:
    case Op::state:
    case Op::permute:
    case Op::slice:
    case Op::reshape: break;
  }
  fail(ErrorCode::internal, "{} is not computed, and has no kernel", get_name(request.op));
}

// Whether a `linear` or `attention` kernel is selected for any number of tokens in deterministic
// mode, and then computes each token's bits independently of the others. Portable kernels do.
enum class Invariance : uint8_t { batch_dependent, batch_invariant };
using enum Invariance;

struct KernelEntry {
  std::string_view name;
  Family family;
  std::optional<Feature> feature;
  KernelSelection (*select)(const KernelRequest&, const DeviceInfo&);
  Invariance invariance = batch_dependent;
};

// clang-format off
constexpr auto kKernelTable = std::to_array<KernelEntry>({
    {"float_matvec",           Family::dot,         Feature::warps,      selectors::select_float_matvec, batch_invariant},
    {"linear_scaled_f16",      Family::dot,         std::nullopt,        selectors::select_scaled_f16_linear},
    {"linear_bf16_pair",       Family::dot,         Feature::ampere_mma, selectors::select_bf16_pair_linear},
    {"dot_cublaslt_tcgen05",   Family::dot,         Feature::tcgen05,    selectors::select_cublaslt_tensor_core_dot},
    {"dot_cublaslt_wgmma",     Family::dot,         Feature::wgmma,      selectors::select_cublaslt_tensor_core_dot},
    {"dot_small_batched",      Family::dot,         Feature::ampere_mma, selectors::select_small_dot},
    {"dot_cublaslt_tf32x3",    Family::dot,         Feature::ampere_mma, selectors::select_cublaslt_tf32x3_dot},
    {"dot_mma_tf32x3",         Family::dot,         Feature::ampere_mma, selectors::select_tf32x3_dot},
    {"dot_mma_tf32",           Family::dot,         Feature::ampere_mma, selectors::select_tf32_dot},
    {"dot_mma_m16n8k16_bf16",  Family::dot,         Feature::ampere_mma, selectors::select_ampere_bf16_dot},
    {"dot_mma_m16n8k16_f16",   Family::dot,         Feature::ampere_mma, selectors::select_ampere_f16_dot},
    {"dot_mma_m16n8k8_f16",    Family::dot,         Feature::turing_mma, selectors::select_turing_f16_dot},
    {"dot_mma_m8n8k4_f16",     Family::dot,         Feature::volta_mma,  selectors::select_volta_f16_dot},
    {"dot_cublaslt_ieee",      Family::dot,         Feature::cublas,     selectors::select_cublaslt_ieee_dot},
    {"dot_fma",                Family::dot,         std::nullopt,        selectors::select_fma_dot},
    {"dot_vector",             Family::dot,         Feature::warps,      selectors::select_vector_dot, batch_invariant},
    {"quantized_cublaslt_f16", Family::quantized,   Feature::cublas,     selectors::select_dequantizing_linear},
    {"quantized_mma_m16n8k16", Family::quantized,   Feature::ampere_mma, selectors::select_ampere_int8_matmul, batch_invariant},
    {"quantized_mma_m8n8k16",  Family::quantized,   Feature::turing_mma, selectors::select_turing_int8_matmul},
    {"quantized_dp4a",         Family::quantized,   Feature::dp4a,       selectors::select_dp4a_matmul},
    {"quantized_dp4a_vector",  Family::quantized,   Feature::dp4a,       selectors::select_dp4a_matvec, batch_invariant},
    {"quantized_vector",       Family::quantized,   Feature::warps,      selectors::select_quantized_matvec, batch_invariant},
    {"attention_decode",       Family::attention,   Feature::warps,      selectors::select_decode_attention, batch_invariant},
    {"attention_mma",          Family::attention,   Feature::ampere_mma, selectors::select_mma_attention},
    {"attention_flash_split",  Family::attention,   std::nullopt,        selectors::select_split_flash_attention},
    {"attention_flash",        Family::attention,   std::nullopt,        selectors::select_flash_attention, batch_invariant},
    {"rope_vec4",              Family::rope,        std::nullopt,        selectors::select_vec4_rope},
    {"cache_write_vec4",       Family::cache_write, std::nullopt,        selectors::select_vec4_cache_write},
    {"row_teams",              Family::rows,        Feature::warps,      selectors::select_group_row_reduction},
    {"reduction_groups",       Family::reduction,   Feature::warps,      selectors::select_group_reduction},
    {"top_k_groups",           Family::top_k,       Feature::warps,      selectors::select_group_top_k},
    {"dense_attention_groups", Family::dense_attention, Feature::warps,  selectors::select_group_dense_attention},
    {"indexed_dp4a_vector",    Family::indexed_linear,  Feature::dp4a,   selectors::select_indexed_dp4a_matvec, batch_invariant},
    {"indexed_vector",         Family::indexed_linear,  Feature::warps,  selectors::select_indexed_matvec, batch_invariant},
    {"quantize_vec4",          Family::elementwise, Feature::warps,      selectors::select_vec4_quantization},
    {"elementwise_quads",      Family::elementwise, std::nullopt,        selectors::select_vec4_elementwise},
});
// clang-format on

// The fallback of every family. It requires no feature, no shared memory and only element
// alignment.
constexpr std::string_view kPortableKernelName = "portable";

LaunchPlan plan_portable_kernel(Family family, const KernelRequest& request,
                                const DeviceInfo& device) {
  switch (family) {
    case Family::elementwise: return selectors::plan_portable_elementwise(request, device);
    case Family::rows: return selectors::plan_portable_row_reduction(request, device);
    case Family::reduction: return selectors::plan_portable_reduction(request, device);
    case Family::concat: return selectors::plan_portable_concat(request, device);
    case Family::top_k: return selectors::plan_portable_top_k(request, device);
    case Family::take_along_axis: return selectors::plan_portable_take_along_axis(request, device);
    case Family::dense_attention: return selectors::plan_portable_dense_attention(request, device);
    case Family::indexed_linear: return selectors::plan_portable_indexed_linear(request, device);
    case Family::rope: return selectors::plan_portable_rope(request, device);
    case Family::gather: return selectors::plan_portable_gather(request, device);
    case Family::dot: return selectors::plan_portable_dot(request, device);
    case Family::quantized: return selectors::plan_portable_quantized_matmul(request, device);
    case Family::cache_write: return selectors::plan_portable_cache_write(request, device);
    case Family::attention: return selectors::plan_portable_attention(request, device);
  }
  fail(ErrorCode::internal, "{} has no kernel family", get_name(request.op));
}

LaunchPlan select_portable_kernel(Family family, const KernelRequest& request,
                                  const DeviceInfo& device) {
  LaunchPlan plan = plan_portable_kernel(family, request, device);
  plan.name = kPortableKernelName;
  plan.family = kFamilyNames[static_cast<size_t>(family)];
  return plan;
}

// Returns the plan of `entry`, or the reason why it does not apply.
std::variant<LaunchPlan, std::string> try_kernel(const KernelEntry& entry,
                                                 const KernelRequest& request,
                                                 const DeviceInfo& device) {
  if (entry.feature && !device.features.has(*entry.feature)) {
    return fmt::format("requires {}", get_name(*entry.feature));
  }
  // These kernels compute addresses before they test K, and empty weights have a null address.
  if (entry.family == Family::quantized && request.inputs[1].shape.back() == 0) {
    return "requires non-empty rows";
  }
  // The kernels of the other ops process each token by itself.
  if (device.features.is_deterministic && entry.invariance == batch_dependent &&
      (request.op == Op::linear || request.op == Op::attention)) {
    return "is excluded by --deterministic";
  }
  KernelSelection selection = entry.select(request, device);
  if (auto* plan = std::get_if<LaunchPlan>(&selection)) {
    plan->name = entry.name;
    return std::move(*plan);
  }
  return std::string(std::get<RejectionReason>(selection).reason);
}

}  // namespace

LaunchPlan select_kernel(const KernelRequest& request, const DeviceInfo& device,
                         std::vector<RejectedKernel>* rejected_kernels) {
  if (is_float8_dot(request)) {
    return widen_operands(request, device,
                          select_kernel(make_widened_request(request), device, rejected_kernels));
  }
  const Family family = get_family(request);
  for (const KernelEntry& entry : kKernelTable) {
    if (entry.family != family) continue;
    auto result = try_kernel(entry, request, device);
    if (auto* plan = std::get_if<LaunchPlan>(&result)) return std::move(*plan);
    if (rejected_kernels != nullptr) {
      rejected_kernels->push_back({entry.name, std::get<std::string>(result)});
    }
  }
  return select_portable_kernel(family, request, device);
}

std::vector<LaunchPlan> find_applicable_kernels(const KernelRequest& request,
                                                const DeviceInfo& device) {
  std::vector<LaunchPlan> plans;
  if (is_float8_dot(request)) {
    for (const LaunchPlan& plan : find_applicable_kernels(make_widened_request(request), device)) {
      plans.push_back(widen_operands(request, device, plan));
    }
    return plans;
  }
  const Family family = get_family(request);
  for (const KernelEntry& entry : kKernelTable) {
    if (entry.family != family) continue;
    auto result = try_kernel(entry, request, device);
    if (auto* plan = std::get_if<LaunchPlan>(&result)) plans.push_back(std::move(*plan));
  }
  plans.push_back(select_portable_kernel(family, request, device));
  return plans;
}

std::vector<std::string_view> get_family_names() {
  return {kFamilyNames.begin(), kFamilyNames.end()};
}

std::vector<std::string_view> get_kernel_names() {
  std::vector<std::string_view> names(kKernelTable.size() + 1, kPortableKernelName);
  for (size_t index = 0; index < kKernelTable.size(); ++index)
    names[index] = kKernelTable[index].name;
  return names;
}

}  // namespace temper::gpu
