// The reductions, the selections and `dense_attention`, which all read any strides.
#include <algorithm>
#include <bit>

#include "runtime/gpu/dispatch/kernel_selectors.h"

namespace temper::gpu::selectors {
namespace {

using kernels::ThreadGroups;

// Returns a step for a kernel whose operands are the Source `x` and the Destination `output`.
template <class Kernel>
LaunchPlan::Step make_unary_step(Grid grid, const Kernel& kernel, size_t position = 0) {
  return make_launch_step(grid, kernel, [position](Kernel& bound, const OperandPointers& pointers) {
    bound.x.data = pointers.inputs[position];
    bound.output.data = pointers.output;
  });
}

size_t get_axis(const KernelRequest& request) {
  return resolve_axis(request.attributes.axis, request.output.get_rank());
}

// Returns the extents of the elements that one item of a reduction or a `cumsum` combines.
Extents get_term_extents(const KernelRequest& request) {
  return get_reduced_extents(request.inputs[0].shape, request.op == Op::cumsum
                                                          ? Extents{request.attributes.axis}
                                                          : request.attributes.axes);
}

template <class Value>
LaunchPlan plan_cumsum(const KernelRequest& request, const DeviceInfo& device,
                       ThreadGroups thread_groups) {
  const Layout& x = request.inputs[0];
  const size_t axis = get_axis(request);
  Extents lines = x.shape;
  lines[axis] = 1;
  const kernels::Cumsum<Value> kernel{
      .x = {.type = x.element},
      .output = {.type = request.output.element},
      .line_count = lines.get_product(),
      .length = x.shape[axis],
      .step = {x.strides[axis], request.output.strides[axis]},
      .line_axes = merge_axes(lines, x.strides, request.output.strides),
      .groups = thread_groups};
  return {
      {make_unary_step(make_grid_for_groups(device, kernel.line_count, thread_groups), kernel)}};
}

template <class Value>
LaunchPlan plan_reduction_in(const KernelRequest& request, const DeviceInfo& device,
                             ThreadGroups thread_groups) {
  if (request.op == Op::cumsum) return plan_cumsum<Value>(request, device, thread_groups);
  const Layout& x = request.inputs[0];
  const Extents terms = get_term_extents(request);
  const kernels::AxisReduction<Value> kernel{
      .op = request.op,
      .x = {.type = x.element},
      .output = {.type = request.output.element},
      .output_count = request.output.get_element_count(),
      .term_count = terms.get_product(),
      .output_axes = merge_axes(request.output.shape, x.strides, {}),
      .term_axes = merge_axes(terms, x.strides, {}),
      .groups = thread_groups};
  return {
      {make_unary_step(make_grid_for_groups(device, kernel.output_count, thread_groups), kernel)}};
}

LaunchPlan plan_reduction(const KernelRequest& request, const DeviceInfo& device,
                          ThreadGroups thread_groups) {
  return is_integral(request.output.element)
             ? plan_reduction_in<int32_t>(request, device, thread_groups)
             : plan_reduction_in<float>(request, device, thread_groups);
}

kernels::TopKProblem make_top_k_problem(const KernelRequest& request) {
  const Layout& x = request.inputs[0];
  const Extents rows = x.shape.first(x.get_rank() - 1);
  return {.x = {.type = x.element},
          .row_count = rows.get_product(),
          .width = x.shape.back(),
          .stride = x.strides.back(),
          .k = request.attributes.k,
          .row_axes = merge_axes(rows, x.strides, {})};
}

template <class Kernel>
LaunchPlan plan_top_k(Grid grid, const Kernel& kernel) {
  return {{make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    bound.problem.x.data = pointers.inputs[0];
    bound.problem.output = pointers.get_output<int32_t>();
  })}};
}

// Each launch reduces every tile of a row to k keys, which it appends to the workspace.
LaunchPlan plan_sorting_top_k(const kernels::TopKProblem& problem, const DeviceInfo& device) {
  using Kernel = kernels::SortingTopK;
  const auto round_to_power = [](int64_t count) {
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(count)));
  };
  LaunchPlan plan;
  std::optional<size_t> input_offset;
  for (int64_t key_count = problem.width;;) {
    const Kernel kernel{problem, key_count,
                        round_to_power(std::min<int64_t>(key_count, Kernel::kMaxTileSize)),
                        round_to_power(problem.k)};
    const bool is_last = kernel.get_tile_count() == 1;
    const size_t output_offset = plan.workspace_bytes;
    plan.steps.push_back(make_launch_step(
        make_grid_for_blocks(device, problem.row_count * kernel.get_tile_count(),
                             kernels::kMaxThreadsPerBlock, kernel.get_keys().get_end_offset()),
        kernel, [=](Kernel& bound, const OperandPointers& pointers) {
          bound.problem.x.data = pointers.inputs[0];
          bound.problem.output = pointers.get_output<int32_t>();
          const auto get_keys = [&](size_t offset) {
            return reinterpret_cast<uint64_t*>(pointers.workspace + offset);
          };
          if (input_offset) bound.input_keys = get_keys(*input_offset);
          if (!is_last) bound.output_keys = get_keys(output_offset);
        }));
    if (is_last) return plan;
    key_count = kernel.get_tile_count() * problem.k;
    input_offset = output_offset;
    plan.workspace_bytes += problem.row_count * key_count * sizeof(uint64_t);
  }
}

LaunchPlan plan_dense_attention(const KernelRequest& request, const DeviceInfo& device,
                                ThreadGroups thread_groups) {
  const DenseAttentionProblem problem(request.inputs);
  const auto& strides = problem.batch_strides;
  const kernels::DenseAttention kernel{
      .extents = problem.extents,
      .scale = request.attributes.scale,
      .softcap = request.attributes.softcap,
      .row_count = request.output.get_element_count() / problem.extents.value_dim,
      .query_and_mask_batches = merge_axes(problem.batch_shape, strides[0], strides[3]),
      .key_and_value_batches = merge_axes(problem.batch_shape, strides[1], strides[2]),
      .groups = thread_groups};
  const Grid grid = make_grid_for_groups(device, kernel.row_count * kernel.get_column_tile_count(),
                                         thread_groups);
  return {{make_launch_step(grid, kernel, [](auto& bound, const OperandPointers& pointers) {
    bound.queries = pointers.inputs[0];
    bound.keys = pointers.inputs[1];
    bound.values = pointers.inputs[2];
    bound.mask = pointers.inputs[3];
    bound.sinks = pointers.get_input<float>(get_sinks_position(Op::dense_attention));
    bound.output = pointers.output;
  })}};
}

}  // namespace

KernelSelection select_group_reduction(const KernelRequest& request, const DeviceInfo& device) {
  const Extents terms = get_term_extents(request);
  // If consecutive outputs read consecutive inputs, a thread for each output coalesces best.
  const bool is_coalesced = keeps_innermost_axis(request.inputs[0].shape, terms);
  const ThreadGroups thread_groups = choose_thread_groups(
      terms.get_product(), is_coalesced ? 64 : 8,
      request.op == Op::cumsum ? kernels::kWarpSize : kernels::kMaxThreadsPerBlock);
  if (thread_groups.size == 1) {
    return RejectionReason{"requires 16 terms, or 128 if the innermost axis is not reduced"};
  }
  return plan_reduction(request, device, thread_groups);
}

LaunchPlan plan_portable_reduction(const KernelRequest& request, const DeviceInfo& device) {
  return plan_reduction(request, device, {});
}

KernelSelection select_group_top_k(const KernelRequest& request, const DeviceInfo& device) {
  const kernels::TopKProblem problem = make_top_k_problem(request);
  if (problem.width > kernels::SortingTopK::kMaxTileSize / 2 &&
      problem.k <= kernels::SortingTopK::kMaxK) {
    return plan_sorting_top_k(problem, device);
  }
  const ThreadGroups thread_groups =
      choose_thread_groups(problem.width, 4, kernels::kMaxThreadsPerBlock);
  // Each round scans one thread's values, which for a larger k is slower than a heap.
  if (thread_groups.size == 1 || problem.k > int64_t{4} * kernels::kMaxThreadsPerBlock) {
    return RejectionReason{"requires rows of at least 8 values, and a k of at most 1024"};
  }
  return plan_top_k(make_grid_for_groups(device, problem.row_count, thread_groups),
                    kernels::GroupTopK{problem, thread_groups});
}

LaunchPlan plan_portable_top_k(const KernelRequest& request, const DeviceInfo& device) {
  const kernels::HeapTopK kernel{make_top_k_problem(request)};
  return plan_top_k(make_grid_for_items(device, kernel.problem.row_count), kernel);
}

LaunchPlan plan_portable_concat(const KernelRequest& request, const DeviceInfo& device) {
  const size_t axis = get_axis(request);
  LaunchPlan plan;
  int64_t output_offset = 0;
  for (size_t position = 0; position < request.inputs.size(); ++position) {
    const Layout& x = request.inputs[position];
    if (x.get_element_count() == 0) continue;
    const kernels::StridedCopy kernel{
        .x = {.type = x.element},
        .output = {.type = x.element},
        .output_offset = output_offset,
        .value_count = x.get_element_count(),
        .axes = merge_axes(x.shape, x.strides, request.output.strides)};
    plan.steps.push_back(
        make_unary_step(make_grid_for_items(device, kernel.value_count), kernel, position));
    output_offset += x.shape[axis] * request.output.strides[axis];
  }
  return plan;
}

LaunchPlan plan_portable_take_along_axis(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& x = request.inputs[0];
  const Extents& shape = request.output.shape;
  const size_t axis = get_axis(request);
  const kernels::TakeAlongAxis kernel{
      .x = {.type = x.element},
      .output = {.type = x.element},
      .value_count = shape.get_product(),
      .extent = x.shape[axis],
      .stride = x.strides[axis],
      .axes = merge_axes(shape, get_take_strides(x, axis, shape),
                         get_broadcast_strides(request.inputs[1], shape))};
  return {{make_launch_step(make_grid_for_items(device, kernel.value_count), kernel,
                            [](auto& bound, const OperandPointers& pointers) {
                              bound.x.data = pointers.inputs[0];
                              bound.indices = pointers.get_input<int32_t>(1);
                              bound.output.data = pointers.output;
                            })}};
}

KernelSelection select_group_dense_attention(const KernelRequest& request,
                                             const DeviceInfo& device) {
  const ThreadGroups thread_groups = choose_thread_groups(
      std::max(request.inputs[0].shape.back(), request.output.shape.back()), 4, kernels::kWarpSize);
  if (thread_groups.size == 1) return RejectionReason{"requires heads of at least 8 values"};
  return plan_dense_attention(request, device, thread_groups);
}

LaunchPlan plan_portable_dense_attention(const KernelRequest& request, const DeviceInfo& device) {
  return plan_dense_attention(request, device, {});
}

}  // namespace temper::gpu::selectors
