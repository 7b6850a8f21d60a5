#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu::selectors {
namespace {

kernels::QuantizedMatmulProblem make_quantized_problem(const KernelRequest& request) {
  const Layout& weights = request.inputs[1];
  return {.weights = {.type = weights.element,
                      .sub_block_count = weights.shape[1] / kernels::kSubBlockSize},
          .token_count = request.output.get_element_count() / weights.shape[0],
          .row_count = weights.shape[0]};
}

template <class Kernel>
LaunchPlan plan_matmul(Grid grid, const Kernel& kernel) {
  return {{make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    bound.problem.activations = pointers.get_input<kernels::ActivationBlock>(0);
    bound.problem.weights.data = pointers.inputs[1];
    bound.problem.output = pointers.get_output<float>();
  })}};
}

// Integer tensor cores are exact, so these plans do not set `tensor_cores`, which selects a wider
// error bound.
template <class Kernel>
KernelSelection select_tiled_kernel(const KernelRequest& request, const DeviceInfo& device) {
  const Kernel kernel{make_quantized_problem(request)};
  if (kernel.problem.token_count < 5) return RejectionReason{"requires at least 5 tokens"};
  static_assert(Kernel::get_shared_bytes() <= Features::kGuaranteedSharedBytes);
  return plan_matmul(make_grid_for_blocks(device, kernel.get_tile_count(), Kernel::kThreadCount,
                                          Kernel::get_shared_bytes()),
                     kernel);
}

LaunchPlan plan_group_matvec(const KernelRequest& request, const DeviceInfo& device,
                             int max_group_size) {
  const kernels::QuantizedMatmulProblem problem = make_quantized_problem(request);
  const kernels::ThreadGroups thread_groups =
      choose_thread_groups(problem.weights.sub_block_count, 2, max_group_size);
  return plan_matmul(
      make_grid_for_groups(device, request.output.get_element_count(), thread_groups),
      kernels::GroupQuantizedMatvec{problem, thread_groups});
}

template <class Kernel>
LaunchPlan::Step make_batch_step(const Kernel& kernel, const DeviceInfo& device,
                                 const BatchMatmulBinder& bind) {
  const int thread_count =
      choose_block_size(kernel.layout.slice_count / Kernel::kRunLength * kernels::kWarpSize);
  const int shared_bytes = kernel.get_warp_sums(thread_count / kernels::kWarpSize).get_end_offset();
  return make_launch_step(
      make_grid_for_blocks(device, kernel.item_count, thread_count, shared_bytes), kernel,
      [bind](Kernel& bound, const OperandPointers& pointers) { bind(bound.problem, pointers); });
}

}  // namespace

std::optional<int> count_summed_groups(ElementType type) {
  return visit_quantized(type, []<class Block>(std::type_identity<Block>) {
    return Block::kHasMinimum ? std::optional(kernels::kSubBlockSize / Block::kGroupSize)
                              : std::nullopt;
  });
}

LaunchPlan::Step make_batch_matmul_step(ElementType type,
                                        const kernels::BatchMatmulProblem& problem,
                                        const DeviceInfo& device, const BatchMatmulBinder& bind) {
  return visit_quantized(type, [&]<class Block>(std::type_identity<Block>) {
    return problem.get_token_tile_count() == 1
               ? make_batch_step(kernels::QuantizedBatchMatmul<Block, 1>{problem}, device, bind)
               : make_batch_step(kernels::QuantizedBatchMatmul<Block, 4>{problem}, device, bind);
  });
}

KernelSelection select_ampere_int8_matmul(const KernelRequest& request, const DeviceInfo& device) {
  const kernels::QuantizedMatmulProblem problem = make_quantized_problem(request);
  if (problem.token_count < 2 && !device.features.is_deterministic) {
    return RejectionReason{"requires at least 2 tokens"};
  }
  const kernels::BatchMatmulProblem batch{.matrices = {{.row_count = problem.row_count}},
                                          .token_count = problem.token_count,
                                          .sub_block_count = problem.weights.sub_block_count};
  const kernels::ArrangeActivations arrange{
      .token_count = batch.token_count,
      .sub_block_count = batch.sub_block_count,
      .groups_per_sub_block = count_summed_groups(problem.weights.type).value_or(1),
      .tiles_per_block = batch.get_token_tile_count()};
  LaunchPlan plan;
  plan.workspace_bytes = arrange.get_fragment_count() * sizeof(kernels::ActivationFragments);
  plan.steps.push_back(make_launch_step(
      make_grid_for_items(device, arrange.get_fragment_count() * kernels::kWarpSize), arrange,
      [](kernels::ArrangeActivations& bound, const OperandPointers& pointers) {
        bound.activations = pointers.get_input<kernels::ActivationBlock>(0);
        bound.output = reinterpret_cast<kernels::ActivationFragments*>(pointers.workspace);
      }));
  plan.steps.push_back(make_batch_matmul_step(
      problem.weights.type, batch, device,
      [](kernels::BatchMatmulProblem& bound, const OperandPointers& pointers) {
        bound.matrices[0].weights = pointers.inputs[1];
        bound.matrices[0].output = pointers.get_output<float>();
        bound.fragments = reinterpret_cast<const kernels::ActivationFragments*>(pointers.workspace);
      }));
  return plan;
}

KernelSelection select_turing_int8_matmul(const KernelRequest& request, const DeviceInfo& device) {
  return select_tiled_kernel<kernels::TuringInt8Matmul>(request, device);
}

KernelSelection select_dp4a_matmul(const KernelRequest& request, const DeviceInfo& device) {
  return select_tiled_kernel<kernels::Dp4aMatmul>(request, device);
}

KernelSelection select_dp4a_matvec(const KernelRequest& request, const DeviceInfo& device) {
  const kernels::QuantizedMatmulProblem problem = make_quantized_problem(request);
  const int thread_count = choose_block_size(
      kernels::get_slice_count(problem.weights.sub_block_count) * kernels::kRowPairCount);
  return visit_quantized(problem.weights.type, [&]<class Block>(std::type_identity<Block>) {
    using Kernel = kernels::QuantizedMatvec<Block>;
    const Kernel kernel{problem};
    return plan_matmul(make_grid_for_blocks(device, kernel.item_count, thread_count,
                                            Kernel::Reduction::get_warp_sums().get_end_offset()),
                       kernel);
  });
}

KernelSelection select_quantized_matvec(const KernelRequest& request, const DeviceInfo& device) {
  return plan_group_matvec(request, device, kernels::kWarpSize);
}

LaunchPlan plan_portable_quantized_matmul(const KernelRequest& request, const DeviceInfo& device) {
  return plan_group_matvec(request, device, 1);
}

}  // namespace temper::gpu::selectors
