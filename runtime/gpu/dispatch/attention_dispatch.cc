#include <algorithm>
#include <bit>
#include <optional>

#include "runtime/gpu/dispatch/kernel_selectors.h"

namespace temper::gpu::selectors {
namespace {

using kernels::AttentionProblem;
using kernels::FlashAttention;
using kernels::FlashTiling;

AttentionProblem make_attention_problem(const KernelRequest& request) {
  AttentionProblem problem{AttentionExtents::from_inputs(request.inputs)};
  problem.keys.type = problem.values.type = request.inputs[1].element;
  problem.scale = request.attributes.scale;
  problem.softcap = request.attributes.softcap;
  return problem;
}

// Returns a step that launches `kernel` on `grid` with the attention operands, and the workspace
// for split-KV results, bound to it.
template <class Kernel>
LaunchPlan::Step make_attention_step(Grid grid, const Kernel& kernel) {
  return make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    AttentionProblem& problem = bound.problem;
    problem.queries = pointers.get_input<float>(0);
    problem.keys.data = pointers.inputs[1];
    problem.values.data = pointers.inputs[2];
    problem.tables = pointers.get_input<int32_t>(3);
    problem.ranges = pointers.get_input<TokenRange>(4);
    problem.sinks = pointers.get_input<float>(get_sinks_position(Op::attention));
    problem.output = pointers.get_output<float>();
    if constexpr (requires { bound.partial; }) {
      if (bound.partial.split_count == 1) return;
      bound.partial.sums = reinterpret_cast<float*>(pointers.workspace);
      bound.partial.softmaxes = reinterpret_cast<kernels::RunningSoftmax*>(
          bound.partial.sums +
          problem.token_count * problem.head_count * problem.head_dim * bound.partial.split_count);
    }
  });
}

// Returns the largest tiling that fits in `shared_bytes`, reducing the positions per tile first and
// then the queries per block. Returns nullopt if none fits.
std::optional<FlashTiling> find_tiling(const AttentionProblem& problem, const Features& features) {
  const int shared_bytes = features.shared_bytes;
  // The positions per tile determine the rounding, so they must then not depend on the batch.
  const int64_t max_token_count = features.is_deterministic ? INT64_MAX : problem.token_count;
  if (problem.head_dim > shared_bytes / 4) return std::nullopt;
  for (int row_count = 16; row_count >= 1; row_count /= 2) {
    const auto head_count =
        static_cast<int>(std::min<int64_t>(problem.get_group_size(), row_count));
    const auto token_count =
        static_cast<int>(std::min<int64_t>(max_token_count, row_count / head_count));
    for (int position_count = 32; position_count >= 8; position_count /= 2) {
      const FlashTiling tiling{token_count, head_count, position_count,
                               static_cast<int>(problem.head_dim)};
      if (tiling.get_shared_bytes() <= shared_bytes) return tiling;
    }
  }
  return std::nullopt;
}

// Returns the number of KV splits that turns `block_count` blocks into about 256, each with at
// least `min_position_count` positions when the page tables are full.
int compute_split_count(const AttentionProblem& problem, int64_t block_count,
                        int min_position_count) {
  const int64_t max_split_count =
      std::min(256 / block_count, problem.get_position_capacity() / min_position_count);
  return static_cast<int>(
      std::clamp<int64_t>(max_split_count, 1, kernels::PartialAttention::kMaxSplitCount));
}

// Returns the plan that launches `kernel` on `grid`, and then merges its splits if it has several.
template <class Kernel>
LaunchPlan plan_attention(Grid grid, const Kernel& kernel, const DeviceInfo& device) {
  LaunchPlan plan{{make_attention_step(grid, kernel)}};
  if (kernel.partial.split_count == 1) return plan;
  const AttentionProblem& problem = kernel.problem;
  const kernels::MergeAttention merge{problem, kernel.partial};
  plan.steps.push_back(
      make_attention_step(make_grid_for_items(device, merge.get_output_count()), merge));
  plan.workspace_bytes =
      static_cast<size_t>(problem.token_count * problem.head_count * kernel.partial.split_count) *
      (problem.head_dim * sizeof(float) + sizeof(kernels::RunningSoftmax));
  return plan;
}

template <class Kernel>
std::pair<Grid, Kernel> make_decode_launch(const AttentionProblem& problem,
                                           const DeviceInfo& device) {
  const auto last_thread_rank = static_cast<uint32_t>(problem.head_dim / Kernel::kColumnCount - 1);
  Kernel kernel{problem, static_cast<int>(std::bit_width(last_thread_rank)),
                problem.get_group_size()};
  if (!device.features.is_deterministic) {
    kernel.partial.split_count =
        compute_split_count(problem, kernel.get_item_count(), kernel.get_tile_size());
  }
  const Grid grid = make_grid_for_blocks(device, kernel.get_item_count(), Kernel::kThreadCount,
                                         kernel.get_softmaxes().get_end_offset());
  return {grid, kernel};
}

template <class Kernel>
MergingAttentionPlan plan_merging_kernel(const AttentionProblem& problem,
                                         const DeviceInfo& device) {
  const auto [grid, kernel] = make_decode_launch<Kernel>(problem, device);
  MergingAttentionPlan merging{plan_attention(grid, kernel, device)};
  if (kernel.partial.split_count == 1) return merging;
  LaunchPlan& plan = merging.plan;
  merging.counter_offset = plan.workspace_bytes;
  merging.counter_count = static_cast<int>(kernel.get_item_count() / kernel.partial.split_count);
  plan.workspace_bytes += merging.counter_count * sizeof(int32_t);
  plan.steps = {[step = plan.steps.front(),
                 offset = merging.counter_offset](const OperandPointers& pointers) {
    LaunchPlan::Work work = step(pointers);
    std::get<Kernel>(std::get<KernelLaunch>(work).kernel).counters =
        reinterpret_cast<int32_t*>(pointers.workspace + offset);
    return work;
  }};
  return merging;
}

template <class Kernel>
LaunchPlan plan_decode_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  const auto [grid, kernel] = make_decode_launch<Kernel>(problem, device);
  return plan_attention(grid, kernel, device);
}

template <class Kernel>
KernelSelection select_mma_kernel(const AttentionProblem& problem, const DeviceInfo& device) {
  const int shared_bytes = Kernel::get_query_fragments().get_end_offset();
  if (shared_bytes > device.features.shared_bytes)
    return RejectionReason{"requires more shared memory"};
  Kernel kernel{problem};
  // Tokens of different sequences share no keys, so each gets its own block if there are few.
  const auto tokens_per_block =
      divide_rounding_up<int64_t>(Kernel::kRowCount, problem.get_group_size());
  if (problem.sequence_count > 1) {
    kernel.split_count = static_cast<int>(std::clamp<int64_t>(
        device.features.max_block_count / kernel.get_block_count(), 1, tokens_per_block));
  }
  const Grid grid{kernel.get_block_count(), Kernel::kThreadCount, shared_bytes};
  const Grid query_grid = make_grid_for_items(device, problem.token_count * problem.head_count);
  return LaunchPlan{
      .steps = {make_attention_step(grid, kernel),
                make_attention_step(query_grid, kernels::RecomputeNanQueries{{problem}})},
      .uses_tensor_cores = true,
      .operand_rounding = OperandRounding::scaled_f16};
}

KernelSelection select_flash_kernel(const KernelRequest& request, const DeviceInfo& device,
                                    bool is_split) {
  const AttentionProblem problem = make_attention_problem(request);
  if ((problem.head_dim | request.inputs[1].offset | request.inputs[2].offset) % 4 != 0) {
    return RejectionReason{"requires 4-element alignment"};
  }
  const std::optional<FlashTiling> tiling = find_tiling(problem, device.features);
  if (!tiling) return RejectionReason{"requires a tile of 8 positions to fit in shared memory"};
  FlashAttention kernel{problem, *tiling};
  if (is_split) {
    kernel.partial.split_count =
        compute_split_count(problem, kernel.get_query_tile_count(), 2 * tiling->position_count);
    if (kernel.partial.split_count == 1)
      return RejectionReason{"requires few queries and long page tables"};
  }

  const Grid grid = make_grid_for_blocks(device, kernel.get_query_tile_count(),
                                         FlashAttention::kThreadCount, tiling->get_shared_bytes());
  return plan_attention(grid, kernel, device);
}

}  // namespace

KernelSelection select_decode_attention(const KernelRequest& request, const DeviceInfo& device) {
  const AttentionProblem problem = make_attention_problem(request);
  if (problem.token_count > kMaxDecodeTokenCount && !device.features.is_deterministic) {
    return RejectionReason{"requires at most 32 tokens"};
  }
  if (problem.head_dim < 32 || problem.head_dim > 256) {
    return RejectionReason{"requires a head dimension from 32 to 256"};
  }
  if ((problem.head_dim | request.inputs[1].offset | request.inputs[2].offset) % 8 != 0 ||
      request.inputs[0].offset % 4 != 0) {
    return RejectionReason{"requires 16-byte alignment"};
  }
  if (problem.keys.type == ElementType::f16) {
    return plan_decode_attention<kernels::DecodeAttention<Float16>>(problem, device);
  }
  if (problem.keys.type == ElementType::bf16) {
    return plan_decode_attention<kernels::DecodeAttention<BFloat16>>(problem, device);
  }
  return RejectionReason{"requires an f16 or bf16 cache"};
}

KernelSelection select_mma_attention(const KernelRequest& request, const DeviceInfo& device) {
  const AttentionProblem problem = make_attention_problem(request);
  if (problem.token_count < device.features.thresholds.min_rounding_token_count)
    return RejectionReason{"requires more tokens"};
  if (problem.keys.type == ElementType::f32)
    return RejectionReason{"requires an f16, bf16 or q8_0 cache"};
  if (problem.head_dim < 16 || problem.head_dim > 256)
    return RejectionReason{"requires a head dimension from 16 to 256"};
  if ((problem.head_dim | request.inputs[1].offset | request.inputs[2].offset) % 8 != 0 ||
      request.inputs[0].offset % 2 != 0) {
    return RejectionReason{"requires 16-byte alignment"};
  }
  const int64_t cache_row_count = request.inputs[1].get_element_count() / problem.head_dim;
  if (!std::has_single_bit(static_cast<uint64_t>(problem.page_size)) || cache_row_count == 0 ||
      cache_row_count > INT32_MAX || problem.token_count * problem.head_count > INT32_MAX / 2) {
    return RejectionReason{"requires a page size that is a power of two, and 32-bit row indices"};
  }
  if (problem.head_dim <= 64) return select_mma_kernel<kernels::MmaAttention<64>>(problem, device);
  if (problem.head_dim <= 128)
    return select_mma_kernel<kernels::MmaAttention<128>>(problem, device);
  return select_mma_kernel<kernels::MmaAttention<256>>(problem, device);
}

std::optional<MergingAttentionPlan> plan_merging_attention(const KernelRequest& request,
                                                           const DeviceInfo& device) {
  if (std::holds_alternative<RejectionReason>(select_decode_attention(request, device))) {
    return std::nullopt;
  }
  const AttentionProblem problem = make_attention_problem(request);
  return problem.keys.type == ElementType::f16
             ? plan_merging_kernel<kernels::DecodeAttention<Float16>>(problem, device)
             : plan_merging_kernel<kernels::DecodeAttention<BFloat16>>(problem, device);
}

KernelSelection select_split_flash_attention(const KernelRequest& request,
                                             const DeviceInfo& device) {
  return select_flash_kernel(request, device, true);
}

KernelSelection select_flash_attention(const KernelRequest& request, const DeviceInfo& device) {
  return select_flash_kernel(request, device, false);
}

LaunchPlan plan_portable_attention(const KernelRequest& request, const DeviceInfo& device) {
  const kernels::PortableAttention kernel{make_attention_problem(request)};
  const int64_t query_count = kernel.problem.token_count * kernel.problem.head_count;
  return {{make_attention_step(make_grid_for_items(device, query_count), kernel)}};
}

namespace {

template <class Kernel>
LaunchPlan plan_cache_write(const KernelRequest& request, const DeviceInfo& device,
                            int64_t values_per_item) {
  // Up to this token count, scanning the later tokens for duplicate slots is cheaper than two more
  // launches.
  constexpr int64_t kMaxTokensToScan = 32;

  const Layout& cache = request.inputs[0];
  const kernels::CacheWrite write{.cache = {.type = cache.element},
                                  .token_count = request.inputs[1].shape[0],
                                  .head_count = cache.shape[1],
                                  .items_per_row = cache.shape[3] / values_per_item,
                                  .page_size = cache.shape[2],
                                  .slot_count = cache.shape[0] * cache.shape[2]};
  // `ClaimSlots` stores a token index in 32 bits.
  const bool uses_claim_pass =
      write.token_count > kMaxTokensToScan && write.token_count <= INT32_MAX;
  LaunchPlan plan;
  if (uses_claim_pass) {
    const size_t bytes = write.slot_count * sizeof(int32_t);
    const kernels::ClaimSlots claim{.token_count = write.token_count,
                                    .slot_count = write.slot_count};
    plan.workspace_bytes = bytes;
    plan.steps.emplace_back([bytes](const OperandPointers& pointers) -> LaunchPlan::Work {
      return Fill{pointers.workspace, std::byte{0xff}, bytes};
    });
    plan.steps.push_back(make_launch_step(make_grid_for_items(device, claim.token_count), claim,
                                          [](auto& bound, const OperandPointers& pointers) {
                                            bound.slots = pointers.get_input<int32_t>(2);
                                            bound.last_token_by_slot =
                                                reinterpret_cast<int32_t*>(pointers.workspace);
                                          }));
  }
  plan.steps.push_back(make_launch_step(
      make_grid_for_items(device, request.inputs[1].get_element_count() / values_per_item),
      Kernel{write}, [uses_claim_pass](auto& bound, const OperandPointers& pointers) {
        bound.rows = pointers.get_input<float>(1);
        bound.slots = pointers.get_input<int32_t>(2);
        if (uses_claim_pass)
          bound.last_token_by_slot = reinterpret_cast<int32_t*>(pointers.workspace);
        bound.cache.data = pointers.output;
      }));
  return plan;
}

}  // namespace

KernelSelection select_vec4_cache_write(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& cache = request.inputs[0];
  if (!is_float(cache.element)) return RejectionReason{"requires a float cache"};
  if ((cache.shape[3] | cache.offset | request.inputs[1].offset) % 4 != 0)
    return RejectionReason{"requires 4-element alignment"};
  return plan_cache_write<kernels::Vec4CacheWrite>(request, device, 4);
}

LaunchPlan plan_portable_cache_write(const KernelRequest& request, const DeviceInfo& device) {
  return plan_cache_write<kernels::CacheWrite>(
      request, device, is_float(request.inputs[0].element) ? 1 : kernels::kSubBlockSize);
}

}  // namespace temper::gpu::selectors
