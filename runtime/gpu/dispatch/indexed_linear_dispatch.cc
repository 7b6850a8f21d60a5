#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu::selectors {
namespace {

kernels::IndexedLinearProblem make_indexed_problem(const KernelRequest& request) {
  const Extents& experts = request.inputs[1].shape;
  const int64_t output_row_count = request.inputs[2].get_element_count();
  return {.x = {.type = request.inputs[0].element},
          .weights = {.type = request.inputs[1].element},
          .output_row_count = output_row_count,
          .outputs_per_x_row = output_row_count / flatten_to_matrix(request.inputs[0]).shape[0],
          .expert_count = experts[0],
          .row_count = experts[1],
          .width = experts[2]};
}

template <class Kernel>
LaunchPlan plan_indexed_linear(Grid grid, const Kernel& kernel) {
  return {{make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    bound.problem.x.data = pointers.inputs[0];
    bound.problem.weights.data = pointers.inputs[1];
    bound.problem.ids = pointers.get_input<int32_t>(2);
    bound.problem.output = pointers.get_output<float>();
  })}};
}

LaunchPlan plan_group_indexed_linear(const KernelRequest& request, const DeviceInfo& device,
                                     int max_group_size) {
  const kernels::IndexedLinearProblem problem = make_indexed_problem(request);
  const kernels::ThreadGroups thread_groups = choose_thread_groups(
      problem.width, is_float(problem.weights.type) ? 16 : 2 * kernels::kSubBlockSize,
      max_group_size);
  return plan_indexed_linear(
      make_grid_for_groups(device, request.output.get_element_count(), thread_groups),
      kernels::GroupIndexedLinear{problem, thread_groups});
}

}  // namespace

KernelSelection select_indexed_dp4a_matvec(const KernelRequest& request, const DeviceInfo& device) {
  const kernels::IndexedLinearProblem problem = make_indexed_problem(request);
  if (is_float(problem.weights.type)) return RejectionReason{"requires quantized weights"};
  if (problem.row_count % kernels::kTileRowCount != 0 || problem.width == 0) {
    return RejectionReason{"requires experts with a multiple of 16 non-empty rows"};
  }
  const int thread_count = choose_block_size(
      kernels::get_slice_count(problem.width / kernels::kSubBlockSize) * kernels::kRowPairCount);
  return visit_quantized(problem.weights.type, [&]<class Block>(std::type_identity<Block>) {
    using Kernel = kernels::IndexedQuantizedMatvec<Block>;
    const Kernel kernel{problem};
    return plan_indexed_linear(
        make_grid_for_blocks(device, kernel.tile_count * problem.output_row_count, thread_count,
                             Kernel::Matvec::Reduction::get_warp_sums().get_end_offset()),
        kernel);
  });
}

KernelSelection select_indexed_matvec(const KernelRequest& request, const DeviceInfo& device) {
  return plan_group_indexed_linear(request, device, kernels::kWarpSize);
}

LaunchPlan plan_portable_indexed_linear(const KernelRequest& request, const DeviceInfo& device) {
  return plan_group_indexed_linear(request, device, 1);
}

}  // namespace temper::gpu::selectors
