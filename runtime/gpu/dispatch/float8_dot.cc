#include "runtime/gpu/dispatch/float8_dot.h"

#include "runtime/gpu/dispatch/kernel_selectors.h"

namespace temper::gpu {

bool is_float8_dot(const KernelRequest& request) {
  return request.op == Op::dot && is_float8(request.inputs[0].element);
}

KernelRequest make_widened_request(KernelRequest request) {
  for (Layout& input : request.inputs) {
    input = Layout::make_contiguous({ElementType::f16, input.shape});
  }
  return request;
}

LaunchPlan widen_operands(const KernelRequest& request, const DeviceInfo& device, LaunchPlan plan) {
  const KernelRequest widened = make_widened_request(request);
  std::vector<LaunchPlan::Step> steps;
  std::array<size_t, 2> offsets{};
  for (size_t position = 0; position < offsets.size(); ++position) {
    const Layout& operand = widened.inputs[position];
    if (operand.get_element_count() == 0) continue;
    const size_t offset = round_up(plan.workspace_bytes, Gemm::kWorkspaceAlignment);
    offsets[position] = offset;
    plan.workspace_bytes = offset + operand.get_size_bytes();
    const LaunchPlan cast = selectors::plan_portable_elementwise(
        {.op = Op::cast, .inputs = {request.inputs[position]}, .output = operand}, device);
    steps.emplace_back([step = cast.steps[0], position, offset](const OperandPointers& pointers) {
      return step({.inputs = {pointers.inputs[position]}, .output = pointers.workspace + offset});
    });
  }
  for (const LaunchPlan::Step& step : plan.steps) {
    steps.emplace_back([step, offsets](OperandPointers pointers) {
      pointers.inputs = {pointers.workspace + offsets[0], pointers.workspace + offsets[1]};
      return step(pointers);
    });
  }
  plan.steps = std::move(steps);
  return plan;
}

}  // namespace temper::gpu
