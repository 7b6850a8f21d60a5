#include "runtime/gpu/dispatch/plan_composition.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "runtime/base/arithmetic.h"
#include "runtime/base/units.h"
#include "runtime/gpu/driver.h"

namespace temper::gpu {

Location PlanComposer::allocate(size_t bytes) {
  const size_t offset = round_up(plan_.workspace_bytes, Driver::kAlignment);
  plan_.workspace_bytes = offset + bytes;
  return {Location::Buffer::workspace, static_cast<int64_t>(offset)};
}

void PlanComposer::append(KernelSelection part, std::array<Location, 2> inputs, Location output) {
  auto* plan = std::get_if<LaunchPlan>(&part);
  if (plan == nullptr) {
    if (!rejection_) rejection_ = std::get<RejectionReason>(part);
    return;
  }
  if (plan->workspace_bytes > part_workspace_bytes_) {
    part_workspace_bytes_ = plan->workspace_bytes;
    part_workspace_ = allocate(part_workspace_bytes_);
  }
  plan_.uses_tensor_cores = plan_.uses_tensor_cores || plan->uses_tensor_cores;
  for (LaunchPlan::Step& step : plan->steps) {
    plan_.steps.emplace_back([step = std::move(step), inputs, output,
                              workspace = part_workspace_](const OperandPointers& pointers) {
      return step({.inputs = {inputs[0].resolve(pointers), inputs[1].resolve(pointers)},
                   .output = output.resolve(pointers),
                   .workspace = workspace.resolve(pointers)});
    });
  }
}

KernelSelection PlanComposer::finish(Precision precision, OperandRounding operand_rounding) && {
  if (rejection_) return *rejection_;
  plan_.precision = precision;
  plan_.operand_rounding = operand_rounding;
  return std::move(plan_);
}

KernelSelection select_gemm(Gemm gemm, int64_t output_stride, const DeviceInfo& device) {
  // The cuBLAS manual recommends 32 MiB from Hopper on. It holds the partial sums of a split depth.
  constexpr size_t kMaxWorkspaceBytes = 32 * kMiB;

  gemm.c = {nullptr, false, static_cast<int>(output_stride), output_stride * gemm.n,
            static_cast<uint32_t>(get_alignment(output_stride, 4) * sizeof(float))};
  const size_t output_bytes = sizeof(float) * gemm.batch_count * gemm.m * gemm.n;
  gemm.workspace_bytes = 4 * std::min(output_bytes, kMaxWorkspaceBytes / 4);
  if (!device.features.has(Feature::cublas) || !device.driver.supports_gemm(gemm))
    return RejectionReason{"requires cuBLASLt, with an algorithm for the shape"};
  const auto bind = [gemm](const OperandPointers& pointers) -> LaunchPlan::Work {
    Gemm bound = gemm;
    bound.a.data = pointers.inputs[1];
    bound.b.data = pointers.inputs[0];
    bound.c.data = pointers.output;
    bound.workspace = pointers.workspace;
    return bound;
  };
  return LaunchPlan{.steps = {bind},
                    .precision = gemm.math == Gemm::Math::tf32 ? Precision::tf32 : Precision::ieee,
                    .uses_tensor_cores = gemm.math != Gemm::Math::pedantic,
                    .workspace_bytes = gemm.workspace_bytes};
}

KernelSelection select_row_product(const RowProduct& product, const DeviceInfo& device) {
  if (std::max({product.left_row_count, product.output_stride, product.operand_stride}) > INT_MAX ||
      product.batch_count > Gemm::kMaxBatchCount) {
    return RejectionReason{"requires 32-bit extents, and at most 65535 batches"};
  }
  const auto make_matrix = [&](bool is_transposed, int64_t row_count) {
    return Gemm::Matrix{nullptr, is_transposed, static_cast<int>(product.operand_stride),
                        row_count * product.operand_stride, 16};
  };
  return select_gemm(
      {.type = product.type,
       .math = product.type == ElementType::f32 ? Gemm::Math::tf32 : Gemm::Math::half,
       .m = static_cast<int>(product.right_row_count),
       .n = static_cast<int>(product.left_row_count),
       .k = static_cast<int>(product.depth),
       .batch_count = static_cast<int>(product.batch_count),
       .a = make_matrix(true, product.right_row_count),
       .b = make_matrix(false, product.left_row_count),
       .accumulates = product.accumulates},
      product.output_stride, device);
}

}  // namespace temper::gpu
