// Kernel selectors. A select_* function checks its kernel's preconditions for `request` on
// `device`, and returns either a launch plan or the precondition that failed. A plan_portable_*
// function has no preconditions and requires no feature.
#pragma once

#include <optional>

#include "runtime/gpu/dispatch/launch_plan.h"

namespace temper::gpu::selectors {

// Up to this many tokens, a pass is bound by the time to load weights and the KV cache.
inline constexpr int64_t kMaxDecodeTokenCount = 32;

// elementwise_dispatch.cc
KernelSelection select_vec4_quantization(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_vec4_elementwise(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_vec4_rope(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_group_row_reduction(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_elementwise(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_row_reduction(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_rope(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_gather(const KernelRequest& request, const DeviceInfo& device);

// tensor_op_dispatch.cc
KernelSelection select_group_reduction(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_group_top_k(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_group_dense_attention(const KernelRequest& request,
                                             const DeviceInfo& device);
LaunchPlan plan_portable_reduction(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_top_k(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_concat(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_take_along_axis(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_dense_attention(const KernelRequest& request, const DeviceInfo& device);

// indexed_linear_dispatch.cc
KernelSelection select_indexed_dp4a_matvec(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_indexed_matvec(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_indexed_linear(const KernelRequest& request, const DeviceInfo& device);

// dot_dispatch.cc: `dot`, and `linear` with float weights.
KernelSelection select_cublaslt_tensor_core_dot(const KernelRequest& request,
                                                const DeviceInfo& device);
KernelSelection select_cublaslt_ieee_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_tf32x3_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_tf32_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_ampere_bf16_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_ampere_f16_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_turing_f16_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_volta_f16_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_fma_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_vector_dot(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_small_dot(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_cublaslt_tf32x3_dot(const KernelRequest& request, const DeviceInfo& device);

// prefill_dispatch.cc: `linear` with many tokens, whose operands are rounded to 16 bits.
KernelSelection select_scaled_f16_linear(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_bf16_pair_linear(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_dequantizing_linear(const KernelRequest& request, const DeviceInfo& device);

// matvec_dispatch.cc: `linear` with float weights and few tokens.
KernelSelection select_float_matvec(const KernelRequest& request, const DeviceInfo& device);

// quantized_dispatch.cc: `linear` with quantized weights.

// Returns into how many sums the minimums of format `type` divide a block of activations, or
// nullopt if it has none.
std::optional<int> count_summed_groups(ElementType type);
// Returns the step that launches QuantizedBatchMatmul, after `bind` has set its pointers.
using BatchMatmulBinder = std::function<void(kernels::BatchMatmulProblem&, const OperandPointers&)>;
LaunchPlan::Step make_batch_matmul_step(ElementType type,
                                        const kernels::BatchMatmulProblem& problem,
                                        const DeviceInfo& device, const BatchMatmulBinder& bind);

KernelSelection select_ampere_int8_matmul(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_turing_int8_matmul(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_dp4a_matmul(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_dp4a_matvec(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_quantized_matvec(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_quantized_matmul(const KernelRequest& request, const DeviceInfo& device);

// attention_dispatch.cc

// The decoding kernel in one launch, which also merges its splits. An earlier launch must clear the
// `counter_count` 32-bit counters at `counter_offset` of the workspace.
struct MergingAttentionPlan {
  LaunchPlan plan;
  size_t counter_offset = 0;
  int counter_count = 0;
};
std::optional<MergingAttentionPlan> plan_merging_attention(const KernelRequest& request,
                                                           const DeviceInfo& device);

KernelSelection select_decode_attention(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_mma_attention(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_vec4_cache_write(const KernelRequest& request, const DeviceInfo& device);
KernelSelection select_split_flash_attention(const KernelRequest& request,
                                             const DeviceInfo& device);
KernelSelection select_flash_attention(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_attention(const KernelRequest& request, const DeviceInfo& device);
LaunchPlan plan_portable_cache_write(const KernelRequest& request, const DeviceInfo& device);

}  // namespace temper::gpu::selectors
