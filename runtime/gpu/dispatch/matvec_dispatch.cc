#include <algorithm>

#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu::selectors {
namespace {

template <class Kernel>
LaunchPlan plan_float_matvec(const Kernel& kernel, const DeviceInfo& device) {
  const Grid grid =
      make_grid_for_blocks(device, kernel.item_count, choose_block_size(kernel.load_count),
                           Kernel::Reduction::get_warp_sums().get_end_offset());
  return {{make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    bound.problem.activations = pointers.get_input<float>(0);
    bound.problem.weights = pointers.inputs[1];
    bound.problem.output = pointers.get_output<float>();
  })}};
}

}  // namespace

KernelSelection select_float_matvec(const KernelRequest& request, const DeviceInfo& device) {
  const Layout& x = request.inputs[0];
  const Layout& weights = request.inputs[1];
  if (request.op != Op::linear || x.element != ElementType::f32) {
    return RejectionReason{"requires a linear op with f32 activations"};
  }
  const kernels::FloatMatvecProblem problem{
      .token_count = request.output.get_element_count() / weights.shape[0],
      .row_count = weights.shape[0],
      .column_count = weights.shape[1]};
  if (problem.token_count > kMaxDecodeTokenCount && !device.features.is_deterministic) {
    return RejectionReason{"requires at most 32 tokens"};
  }
  if (problem.row_count < 8 || problem.column_count < 64 || problem.column_count % 8 != 0 ||
      x.offset % 4 != 0) {
    return RejectionReason{"requires 8 rows of at least 64 values, aligned to 8"};
  }
  return visit_float(weights.element, [&]<class T>(std::type_identity<T>) {
    return problem.token_count == 1
               ? plan_float_matvec(kernels::FloatMatvec<T, 1>{problem}, device)
               : plan_float_matvec(kernels::FloatMatvec<T, 4>{problem}, device);
  });
}

}  // namespace temper::gpu::selectors
