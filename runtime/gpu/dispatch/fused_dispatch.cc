#include "runtime/gpu/dispatch/fused_dispatch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

#include "runtime/gpu/dispatch/fused_operands.h"
#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/gpu/weight_packing.h"

namespace temper::gpu {
namespace {

using Role = FusionRole;
using kernels::FusedMatvecArguments;
using Pairing = FusedMatvecArguments::Pairing;
// The steps of a plan share one copy.
using SharedFusion = std::shared_ptr<const Fusion>;

// The kernels index within a row, a head or a page in 32 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 28;

const Layout& get_weights(const Fusion& fusion, size_t branch) {
  return fusion.nodes[fusion.get_node_index(Role::linear, branch)].request.inputs[1];
}

int get_width(const Fusion& fusion) {
  return static_cast<int>(fusion.nodes[0].get_value_layout().shape.back());
}

// Returns whether the kernels support the extents of `node`, and its type of cache.
bool is_supported(const FusedNode& node) {
  const auto is_small = [](int64_t extent) { return extent <= kMaxExtent; };
  const Layout& output = node.request.output;
  if (node.role == Role::cache_write && !is_float(output.element)) return false;
  if (node.role >= Role::head_norm && node.role <= Role::cache_write) {
    return std::ranges::all_of(output.shape, is_small);
  }
  return is_small(output.shape.back()) && is_small(node.get_value_layout().shape.back());
}

bool is_prologue_aligned(const Fusion& fusion) {
  const auto is_aligned = [](const Layout& input) {
    return (input.offset | input.shape.back()) % 4 == 0;
  };
  return is_aligned(fusion.nodes[0].get_value_layout()) &&
         std::ranges::all_of(std::span(fusion.nodes).first(fusion.get_prologue_size()),
                             [&](const FusedNode& node) {
                               return std::ranges::all_of(node.request.inputs, is_aligned);
                             });
}

// Returns a power of two, as the reductions of the norms require.
int choose_reduction_block_size(int64_t thread_count) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(choose_block_size(thread_count))));
}

// Plans the attention that ends `fusion`, if there is one, as the steps after the first. Returns
// nullopt if it cannot be fused.
std::optional<selectors::MergingAttentionPlan> plan_attention(const Fusion& fusion,
                                                              const DeviceInfo& device) {
  if (!fusion.has_role(Role::attention)) return selectors::MergingAttentionPlan{};
  return selectors::plan_merging_attention(fusion.nodes.back().request, device);
}

// Returns the plan of `attention` with a first step, which launches `kernel` and clears the
// attention's counters. bind(kernel, operands) sets its other pointers.
template <class Kernel, class Bind>
LaunchPlan prepend_launch(selectors::MergingAttentionPlan attention, const SharedFusion& fusion,
                          Grid grid, Kernel kernel, Bind bind) {
  kernel.split_counters.count = attention.counter_count;
  const auto bind_all = [fusion, bind, offset = attention.counter_offset](
                            Kernel& bound, const OperandPointers& pointers) {
    bound.split_counters.counters = reinterpret_cast<int32_t*>(pointers.workspace + offset);
    bind(bound, *fusion, FusedOperands(*fusion, pointers));
  };
  attention.plan.steps.insert(attention.plan.steps.begin(),
                              make_launch_step(grid, kernel, bind_all));
  return std::move(attention.plan);
}

// Returns the branch of `fusion` that branch `index` of FusedMatvec computes. The gate is first.
size_t get_matvec_branch(const Fusion& fusion, size_t index) {
  const auto activation = fusion.find_first_node(Role::activation);
  return activation ? index ^ fusion.nodes[*activation].branch : index;
}

// Returns how the blocks of `branch` pair their rows, or nullopt if they cannot compute its RoPE.
std::optional<Pairing> find_pairing(const Fusion& fusion, size_t branch) {
  if (fusion.has_role(Role::product)) {
    return branch == get_matvec_branch(fusion, 0) ? Pairing::gate : Pairing::none;
  }
  const auto rope = fusion.find_node(Role::rope, branch);
  if (!rope) return Pairing::none;
  const KernelRequest& request = fusion.nodes[*rope].request;
  const int64_t head_dim = request.output.shape[2];
  const int64_t pair_count = request.inputs[1].shape[1];
  if (request.attributes.pairing == RopePairing::adjacent) {
    return head_dim % 2 == 0 ? std::optional(Pairing::none) : std::nullopt;
  }
  if (head_dim != 2 * pair_count || pair_count % kernels::kTileRowCount != 0) return std::nullopt;
  return Pairing::rope_halves;
}

// Divides the rows of each branch into blocks of about `block_row_count`, a multiple of 16, and
// returns the number of blocks.
int divide_rows(const Fusion& fusion, int block_row_count, FusedMatvecArguments& kernel) {
  int block_count = 0;
  for (size_t index = 0; index < fusion.get_branch_count(); ++index) {
    FusedMatvecArguments::Branch& branch = kernel.branches[index];
    auto row_count = static_cast<int>(branch.projection.row_count);
    const int unit =
        fusion.has_role(Role::quantization) ? kernels::kSubBlockSize : kernels::kTileRowCount;
    branch.segment_size = branch.pairing == Pairing::none
                              ? block_row_count
                              : std::max(block_row_count / 2 / unit, 1) * unit;
    if (branch.pairing == Pairing::rope_halves) {
      const FusedNode& rope = fusion.nodes[fusion.get_node_index(Role::rope, index)];
      while (rope.request.inputs[1].shape[1] % branch.segment_size != 0)
        branch.segment_size -= unit;
      row_count /= 2;
    }
    branch.first_block = block_count;
    block_count += divide_rounding_up(row_count, branch.segment_size);
    if (branch.pairing == Pairing::gate) break;
  }
  return block_count;
}

void bind_matvec(FusedMatvecArguments& kernel, const Fusion& fusion,
                 const FusedOperands& operands) {
  kernel.prologue = operands.make_prologue();
  if (fusion.nodes[0].get_value_layout().element == ElementType::q8_activation) {
    kernel.quantized_input = operands.get_value_input<kernels::ActivationBlock>(0);
  }
  for (size_t index = 0; index < fusion.get_branch_count(); ++index) {
    kernel.branches[index].projection = operands.make_projection(get_matvec_branch(fusion, index));
    kernel.branches[index].heads = operands.make_head_epilogue(index);
  }
  kernel.gate = operands.make_gate();
}

std::optional<LaunchPlan> select_matvec(const SharedFusion& shared, const DeviceInfo& device) {
  const Fusion& fusion = *shared;
  const Features& features = device.features;
  if (!fusion.has_role(Role::linear) || fusion.has_role(Role::head_norm) ||
      fusion.get_row_count() != 1 || !is_prologue_aligned(fusion)) {
    return std::nullopt;
  }
  const bool is_quantized = !is_float(get_weights(fusion, 0).element);
  const int width = get_width(fusion);
  if (is_quantized ? !features.has(Feature::dp4a) : width % 8 != 0) return std::nullopt;
  // Two blocks must fit in a multiprocessor, whose shared memory is at least the limit for one.
  const kernels::StagedInput input = FusedMatvecArguments::get_staged_input(width);
  const int shared_bytes =
      is_quantized ? input.get_scales().get_end_offset() : input.get_values().get_end_offset();
  if (shared_bytes > std::max(features.shared_bytes / 2, Features::kGuaranteedSharedBytes)) {
    return std::nullopt;
  }

  FusedMatvecArguments kernel;
  for (size_t index = 0; index < fusion.get_branch_count(); ++index) {
    const Layout& weights = get_weights(fusion, get_matvec_branch(fusion, index));
    const std::optional<Pairing> pairing = find_pairing(fusion, get_matvec_branch(fusion, index));
    if (!pairing) return std::nullopt;
    kernel.branches[index] = {
        .projection = {.row_count = weights.shape[0]},
        .type = weights.element,
        .tile_bytes =
            static_cast<int>(get_packed_bytes({weights.element, {kernels::kTileRowCount, width}})),
        .pairing = *pairing};
  }
  // Where launches overlap, half of each multiprocessor is left to the next kernel.
  const int max_block_count = features.multiprocessor_count * (features.overlaps_launches ? 1 : 2);
  int block_count = 0;
  for (int row_count = kernels::kTileRowCount; row_count <= FusedMatvecArguments::kThreadCount;
       row_count += kernels::kTileRowCount) {
    block_count = divide_rows(fusion, row_count, kernel);
    if (block_count <= max_block_count) break;
  }

  auto attention = plan_attention(fusion, device);
  if (!attention) return std::nullopt;
  const Grid grid{block_count, FusedMatvecArguments::kThreadCount, shared_bytes};
  return is_quantized ? prepend_launch(std::move(*attention), shared, grid,
                                       kernels::FusedMatvec<true>{kernel}, bind_matvec)
                      : prepend_launch(std::move(*attention), shared, grid,
                                       kernels::FusedMatvec<false>{kernel}, bind_matvec);
}

// Returns the step that computes the prologue of `fusion`. With `has_fragments`, it writes them to
// the workspace.
LaunchPlan::Step make_rows_step(const SharedFusion& fusion, kernels::FusedRows kernel,
                                bool has_fragments, const DeviceInfo& device) {
  constexpr int kVec4sPerBlock = 4 * kernels::kMaxThreadsPerBlock;
  const int width = get_width(*fusion);
  kernel.prologue.width = width;
  kernel.row_count = fusion->get_row_count();
  // Few rows occupy more multiprocessors in small parts.
  const int max_part_size = kernel.row_count <= selectors::kMaxDecodeTokenCount
                                ? kVec4sPerBlock
                                : kVec4sPerBlock * kernels::RowPrologue::kLoadCount;
  const bool has_norm = fusion->has_role(Role::input_norm) || fusion->has_role(Role::row_norm);
  kernel.part_size = has_norm ? width : std::min(width, max_part_size);
  const Grid grid = make_grid_for_blocks(device, kernel.get_item_count(has_fragments),
                                         choose_reduction_block_size(kernel.part_size / 4),
                                         kernels::RmsNormOperands::get_shared_bytes());
  return make_launch_step(
      grid, kernel,
      [fusion, has_fragments](kernels::FusedRows& bound, const OperandPointers& pointers) {
        bound.prologue = FusedOperands(*fusion, pointers).make_prologue();
        if (!has_fragments) return;
        bound.fragments = reinterpret_cast<kernels::ActivationFragments*>(pointers.workspace);
      });
}

std::optional<LaunchPlan> select_rows(const SharedFusion& fusion, const DeviceInfo& device) {
  if (fusion->get_last_role() >= Role::linear || !is_prologue_aligned(*fusion)) return std::nullopt;
  return LaunchPlan{{make_rows_step(fusion, {}, false, device)}};
}

// Returns the step that computes the linears of `branches`, which have one format.
LaunchPlan::Step make_matmul_step(const SharedFusion& fusion, const std::vector<size_t>& branches,
                                  kernels::BatchMatmulProblem problem, const DeviceInfo& device) {
  for (size_t index = 0; index < branches.size(); ++index) {
    problem.matrices[index].row_count = get_weights(*fusion, branches[index]).shape[0];
  }
  return selectors::make_batch_matmul_step(
      get_weights(*fusion, branches.front()).element, problem, device,
      [fusion, branches](kernels::BatchMatmulProblem& bound, const OperandPointers& pointers) {
        for (size_t index = 0; index < branches.size(); ++index) {
          bound.matrices[index] = FusedOperands(*fusion, pointers).make_projection(branches[index]);
        }
        bound.fragments = reinterpret_cast<const kernels::ActivationFragments*>(pointers.workspace);
      });
}

// One launch for the prologue, and one for the linears of each format.
std::optional<LaunchPlan> select_batch_matmul(const SharedFusion& shared,
                                              const DeviceInfo& device) {
  const Fusion& fusion = *shared;
  if (!fusion.has_role(Role::input_quantization) || !fusion.has_role(Role::linear) ||
      fusion.get_last_role() > Role::addition || !is_prologue_aligned(fusion) ||
      fusion.get_row_count() > selectors::kMaxDecodeTokenCount ||
      get_width(fusion) % kernels::kSliceSize != 0) {
    return std::nullopt;
  }
  // Only formats with minimums read the fragments' sums, and they must agree on the group size.
  std::optional<int> group_count;
  std::vector<std::vector<size_t>> branches_by_format;
  for (size_t branch = 0; branch < fusion.get_branch_count(); ++branch) {
    const ElementType type = get_weights(fusion, branch).element;
    if (const std::optional<int> count = selectors::count_summed_groups(type)) {
      if (group_count.value_or(*count) != *count) return std::nullopt;
      group_count = count;
    }
    const auto same_format = std::ranges::find(branches_by_format, type, [&](const auto& branches) {
      return get_weights(fusion, branches.front()).element;
    });
    (same_format == branches_by_format.end() ? branches_by_format.emplace_back() : *same_format)
        .push_back(branch);
  }

  const kernels::BatchMatmulProblem problem{
      .token_count = fusion.get_row_count(),
      .sub_block_count = get_width(fusion) / kernels::kSubBlockSize};
  LaunchPlan plan{{make_rows_step(shared,
                                  {.tiles_per_block = problem.get_token_tile_count(),
                                   .groups_per_sub_block = group_count.value_or(1)},
                                  true, device)}};
  for (const std::vector<size_t>& branches : branches_by_format) {
    plan.steps.push_back(make_matmul_step(shared, branches, problem, device));
  }
  plan.workspace_bytes = sizeof(kernels::ActivationFragments) * problem.get_token_tile_count() *
                         kernels::get_slice_count(problem.sub_block_count);
  return plan;
}

// Returns the index of the first node of `branch`.
size_t find_branch_start(const Fusion& fusion, size_t branch) {
  return std::ranges::find(fusion.nodes, branch, &FusedNode::branch) - fusion.nodes.begin();
}

void bind_heads(kernels::FusedHeads& kernel, const Fusion& fusion, const FusedOperands& operands) {
  for (size_t index = 0; index < fusion.get_branch_count(); ++index) {
    kernels::FusedHeads::Branch& branch = kernel.branches[index];
    branch.x = operands.get_value_input<float>(find_branch_start(fusion, index));
    branch.norm = operands.make_norm(Role::head_norm, index);
    branch.heads = operands.make_head_epilogue(index);
  }
}

std::optional<LaunchPlan> select_heads(const SharedFusion& shared, const DeviceInfo& device) {
  const Fusion& fusion = *shared;
  if (fusion.nodes[0].role < Role::head_norm) return std::nullopt;
  const int64_t token_count = fusion.nodes[0].get_value_layout().shape[0];
  if (token_count > selectors::kMaxDecodeTokenCount) return std::nullopt;
  kernels::FusedHeads kernel{.token_count = static_cast<int>(token_count)};
  int64_t max_head_dim = 0;
  for (size_t branch = 0; branch < fusion.get_branch_count(); ++branch) {
    const Extents& shape = fusion.nodes[find_branch_start(fusion, branch)].get_value_layout().shape;
    kernel.branches[branch].first_item = kernel.item_count;
    kernel.item_count += token_count * shape[1];
    max_head_dim = std::max(max_head_dim, shape[2]);
  }
  auto attention = plan_attention(fusion, device);
  if (!attention) return std::nullopt;
  const Grid grid =
      make_grid_for_blocks(device, kernel.item_count, choose_reduction_block_size(max_head_dim),
                           kernels::RmsNormOperands::get_shared_bytes());
  return prepend_launch(std::move(*attention), shared, grid, kernel, bind_heads);
}

struct FusedKernelEntry {
  std::string_view name;
  Feature feature;
  std::optional<LaunchPlan> (*select)(const SharedFusion&, const DeviceInfo&);
};

constexpr auto kFusedKernelTable = std::to_array<FusedKernelEntry>({
    {"fused_matvec", Feature::warps, select_matvec},
    {"fused_batch_matmul", Feature::ampere_mma, select_batch_matmul},
    {"fused_rows", Feature::warps, select_rows},
    {"fused_heads", Feature::warps, select_heads},
});

}  // namespace

std::optional<LaunchPlan> select_fused_kernel(const Fusion& fusion, const DeviceInfo& device) {
  // Which nodes are fused depends on the batch, and with it the rounding.
  if (device.features.is_deterministic || !std::ranges::all_of(fusion.nodes, is_supported)) {
    return std::nullopt;
  }
  const auto shared = std::make_shared<const Fusion>(fusion);
  for (const FusedKernelEntry& entry : kFusedKernelTable) {
    if (!device.features.has(entry.feature)) continue;
    std::optional<LaunchPlan> plan = entry.select(shared, device);
    if (!plan) continue;
    plan->name = entry.name;
    return plan;
  }
  return std::nullopt;
}

std::vector<std::string_view> get_fused_kernel_names() {
  std::vector<std::string_view> names(kFusedKernelTable.size());
  std::ranges::transform(kFusedKernelTable, names.begin(), &FusedKernelEntry::name);
  return names;
}

}  // namespace temper::gpu
