#include <algorithm>
#include <climits>
#include <optional>

#include "runtime/gpu/dispatch/kernel_selectors.h"
#include "runtime/gpu/dispatch/plan_composition.h"

namespace temper::gpu::selectors {
namespace {

using kernels::MatmulOperand;
using kernels::MatmulProblem;

// With fewer rows or columns than this, most of a tile would be padding.
constexpr int64_t kMinTiledExtent = 5;

// Describes `layout` as an operand of NumPy's matmul. `outer_axis` and `depth_axis` index its last
// two axes. A vector has outer extent 1 and no batch axes.
MatmulOperand make_operand(const Layout& layout, size_t outer_axis, size_t depth_axis) {
  const kernels::Source source{.type = layout.element};
  if (layout.get_rank() == 1) return {source, 1, 0, layout.strides[0]};
  const size_t first = layout.get_rank() - 2;
  return {source, layout.shape[first + outer_axis], layout.strides[first + outer_axis],
          layout.strides[first + depth_axis]};
}

Extents get_batch_strides(Layout layout, const Extents& batch) {
  const size_t rank = layout.get_rank() - std::min<size_t>(layout.get_rank(), 2);
  layout.shape = layout.shape.first(rank);
  layout.strides = layout.strides.first(rank);
  return get_broadcast_strides(layout, batch);
}

MatmulProblem make_matmul_problem(const KernelRequest& request) {
  const Layout& left = request.inputs[0];
  const Layout& right = request.inputs[1];
  const int64_t depth = left.shape.back();
  if (request.op == Op::linear) {
    const int64_t row_count = right.shape[0];
    return {
        .left = {{.type = left.element}, request.output.get_element_count() / row_count, depth, 1},
        .right = {{.type = right.element}, row_count, depth, 1},
        .depth = depth,
        .batch_count = 1};
  }
  const size_t matrix_axis_count = (left.get_rank() > 1 ? 1 : 0) + (right.get_rank() > 1 ? 1 : 0);
  const Extents batch = request.output.shape.first(request.output.get_rank() - matrix_axis_count);
  return {.left = make_operand(left, 0, 1),
          .right = make_operand(right, 1, 0),
          .depth = depth,
          .batch_count = batch.get_product(),
          .batch_axes =
              merge_axes(batch, get_batch_strides(left, batch), get_batch_strides(right, batch))};
}

template <class Kernel>
LaunchPlan plan_matmul(Grid grid, const Kernel& kernel) {
  return {{make_launch_step(grid, kernel, [](Kernel& bound, const OperandPointers& pointers) {
    bound.problem.left.source.data = pointers.inputs[0];
    bound.problem.right.source.data = pointers.inputs[1];
    bound.problem.output = pointers.get_output<float>();
  })}};
}

bool has_operand_type(const KernelRequest& request, ElementType type) {
  return request.inputs[0].element == type && request.inputs[1].element == type;
}

// Returns whether `request` is an f32 `dot` that asks for `precision`. No other request has a
// precision.
bool allows_precision(const KernelRequest& request, Precision precision) {
  return request.op == Op::dot && has_operand_type(request, ElementType::f32) &&
         request.precision == precision;
}

template <class Kernel>
KernelSelection select_tiled_kernel(const KernelRequest& request, const DeviceInfo& device,
                                    bool tensor_cores, Precision precision = Precision::ieee) {
  const Kernel kernel{make_matmul_problem(request)};
  if (std::min(kernel.problem.left.outer_extent, kernel.problem.right.outer_extent) <
      kMinTiledExtent) {
    return RejectionReason{"requires 5 rows and 5 columns"};
  }
  static_assert(Kernel::get_shared_bytes() <= Features::kGuaranteedSharedBytes);
  LaunchPlan plan =
      plan_matmul(make_grid_for_blocks(device, kernel.get_tile_count(), Kernel::kThreadCount,
                                       Kernel::get_shared_bytes()),
                  kernel);
  plan.precision = precision;
  plan.uses_tensor_cores = tensor_cores;
  return plan;
}

template <class Kernel>
KernelSelection select_tiled_f16_kernel(const KernelRequest& request, const DeviceInfo& device) {
  if (!has_operand_type(request, ElementType::f16)) return RejectionReason{"requires f16 operands"};
  return select_tiled_kernel<Kernel>(request, device, true);
}

// Returns the largest power of two, up to `max_alignment`, that divides the element offset of every
// row or column of both operands, in every batch.
int64_t get_stride_alignment(const KernelRequest& request, const MatmulProblem& problem,
                             int64_t max_alignment) {
  int64_t strides = request.inputs[0].offset | request.inputs[1].offset;
  for (const MatmulOperand& operand : {problem.left, problem.right}) {
    if (operand.outer_extent > 1)
      strides |= operand.outer_stride == 1 ? operand.depth_stride : operand.outer_stride;
  }
  for (int axis = 0; axis < problem.batch_axes.rank; ++axis) {
    const kernels::StridedAxes::Offsets& stride = problem.batch_axes.axes[axis].stride;
    strides |= stride.first | stride.second;
  }
  return get_alignment(strides, max_alignment);
}

// Describes `operand` as a column-major matrix, transposed if its depth axis is contiguous. Returns
// nullopt if neither axis is contiguous or the leading dimension is out of range.
std::optional<Gemm::Matrix> to_column_major(const MatmulOperand& operand, int64_t depth,
                                            int64_t batch_stride, uint32_t alignment) {
  const bool is_depth_contiguous = operand.depth_stride == 1;
  const int64_t leading_dimension =
      is_depth_contiguous ? operand.outer_stride : operand.depth_stride;
  if (!is_depth_contiguous && operand.outer_stride != 1) return std::nullopt;
  if (leading_dimension < (is_depth_contiguous ? depth : operand.outer_extent) ||
      leading_dimension > INT_MAX)
    return std::nullopt;
  return Gemm::Matrix{nullptr, is_depth_contiguous, static_cast<int>(leading_dimension),
                      batch_stride, alignment};
}

// Selects cuBLASLt with `math`. The row-major output C = A B is computed as the column-major
// product B^T A^T.
KernelSelection select_cublaslt_gemm(const KernelRequest& request, const DeviceInfo& device,
                                     Gemm::Math math) {
  const MatmulProblem problem = make_matmul_problem(request);
  const ElementType type = request.inputs[1].element;
  const auto [min_extent, max_extent] =
      std::minmax({problem.left.outer_extent, problem.right.outer_extent, problem.depth});
  if (!has_operand_type(request, type)) return RejectionReason{"requires operands of one type"};
  const Thresholds& thresholds = device.features.thresholds;
  if (min_extent < thresholds.min_cublaslt_extent)
    return RejectionReason{"requires larger M, N and K"};
  if (max_extent > INT_MAX || problem.batch_count > Gemm::kMaxBatchCount ||
      problem.batch_axes.rank > 1) {
    return RejectionReason{"requires 32-bit extents, and at most 65535 evenly spaced batches"};
  }
  const kernels::StridedAxes::Offsets batch_stride = problem.batch_axes.axes[0].stride;
  const int64_t element_bytes = get_block_bytes(type);
  const auto alignment = static_cast<uint32_t>(
      get_stride_alignment(request, problem, 16 / element_bytes) * element_bytes);
  const auto a = to_column_major(problem.right, problem.depth, batch_stride.second, alignment);
  const auto b = to_column_major(problem.left, problem.depth, batch_stride.first, alignment);
  if (!a || !b) return RejectionReason{"requires contiguous rows or columns"};
  if ((alignment < 16 || problem.right.outer_extent % 4 != 0) &&
      max_extent < thresholds.min_unaligned_cublaslt_extent) {
    return RejectionReason{"requires 16-byte alignment, or larger matrices"};
  }

  Gemm gemm{.type = type,
            .math = math,
            .m = static_cast<int>(problem.right.outer_extent),
            .n = static_cast<int>(problem.left.outer_extent),
            .k = static_cast<int>(problem.depth),
            .batch_count = static_cast<int>(problem.batch_count),
            .a = *a,
            .b = *b};
  // op(b) is k x n, so b is not transposed when its depth axis is contiguous.
  gemm.b.is_transposed = !gemm.b.is_transposed;
  return select_gemm(gemm, gemm.m, device);
}

template <class Kernel>
KernelSelection select_small_kernel(const MatmulProblem& problem, const DeviceInfo& device,
                                    bool tensor_cores, Precision precision = Precision::ieee) {
  const Kernel kernel{problem};
  const int shared_bytes = kernel.get_right_matrix().get_end_offset();
  if (shared_bytes >
      std::min(device.features.shared_bytes, device.features.thresholds.max_small_dot_bytes)) {
    return RejectionReason{"requires both matrices to fit in shared memory"};
  }
  const int thread_count =
      choose_block_size(int64_t{kernel.get_warp_tile_count()} * kernels::kWarpSize);
  LaunchPlan plan = plan_matmul(
      make_grid_for_blocks(device, problem.batch_count, thread_count, shared_bytes), kernel);
  plan.precision = precision;
  plan.uses_tensor_cores = tensor_cores;
  return plan;
}

// Appends the launch of `split`, and returns where it stores the terms.
Location append_tf32_split(const kernels::SplitIntoTf32Terms& split, const DeviceInfo& device,
                           PlanComposer& composer) {
  const Location terms = composer.allocate(split.get_term_count() * sizeof(float));
  const Grid grid = make_grid_for_blocks(device, split.get_tile_count(),
                                         kernels::SplitIntoTf32Terms::kThreadCount,
                                         kernels::SplitIntoTf32Terms::get_tile().get_end_offset());
  composer.append_launch(grid, split, [terms](auto& bound, const OperandPointers& pointers) {
    bound.problem.left.source.data = pointers.inputs[0];
    bound.problem.right.source.data = pointers.inputs[1];
    bound.terms = terms.resolve<uint32_t>(pointers);
  });
  return terms;
}

template <int kWidth>
LaunchPlan plan_group_dot(const MatmulProblem& problem, const DeviceInfo& device,
                          kernels::ThreadGroups thread_groups) {
  return plan_matmul(make_grid_for_groups(device, problem.get_output_count(), thread_groups),
                     kernels::GroupDot<kWidth>{problem, thread_groups});
}

}  // namespace

KernelSelection select_cublaslt_tensor_core_dot(const KernelRequest& request,
                                                const DeviceInfo& device) {
  if (allows_precision(request, Precision::tf32))
    return select_cublaslt_gemm(request, device, Gemm::Math::tf32);
  if (request.inputs[0].element == ElementType::f32)
    return RejectionReason{"requires 16-bit operands, or tf32"};
  return select_cublaslt_gemm(request, device, Gemm::Math::half);
}

KernelSelection select_cublaslt_ieee_dot(const KernelRequest& request, const DeviceInfo& device) {
  if (!has_operand_type(request, ElementType::f32)) return RejectionReason{"requires f32 operands"};
  return select_cublaslt_gemm(request, device, Gemm::Math::pedantic);
}

KernelSelection select_small_dot(const KernelRequest& request, const DeviceInfo& device) {
  if (request.op != Op::dot) return RejectionReason{"requires a dot op"};
  const MatmulProblem problem = make_matmul_problem(request);
  const Thresholds& thresholds = device.features.thresholds;
  const auto [min_extent, max_extent] =
      std::minmax({problem.left.outer_extent, problem.right.outer_extent, problem.depth});
  if (problem.batch_count < thresholds.min_small_dot_batch_count || min_extent < kMinTiledExtent ||
      max_extent > thresholds.max_small_dot_extent) {
    return RejectionReason{"requires a batch of small matrices"};
  }
  for (const MatmulOperand& operand : {problem.left, problem.right}) {
    if (std::max(operand.outer_stride, operand.depth_stride) >
        INT32_MAX / (2 * thresholds.max_small_dot_extent)) {
      return RejectionReason{"requires 32-bit offsets within a matrix"};
    }
  }
  if (has_operand_type(request, ElementType::f16))
    return select_small_kernel<kernels::SmallF16Dot>(problem, device, true);
  if (has_operand_type(request, ElementType::bf16))
    return select_small_kernel<kernels::SmallBf16Dot>(problem, device, true);
  if (!has_operand_type(request, ElementType::f32))
    return RejectionReason{"requires f32, f16 or bf16 operands"};
  switch (request.precision) {
    case Precision::tf32:
      return select_small_kernel<kernels::SmallTf32Dot>(problem, device, true, Precision::tf32);
    case Precision::tf32x3:
      return select_small_kernel<kernels::SmallTf32x3Dot>(problem, device, true, Precision::tf32x3);
    case Precision::ieee: break;
  }
  return select_small_kernel<kernels::SmallFmaDot>(problem, device, false);
}

KernelSelection select_cublaslt_tf32x3_dot(const KernelRequest& request, const DeviceInfo& device) {
  // Tensor cores truncate their sums, which biases a long one. So the products of the high terms
  // are summed in parts of this depth, which cuBLASLt adds with rounding to nearest.
  constexpr int64_t kMaxPartDepth = 1024;

  if (!allows_precision(request, Precision::tf32x3))
    return RejectionReason{"requires f32 operands and tf32x3"};
  if (!device.features.has(Feature::wgmma) && !device.features.has(Feature::tcgen05))
    return RejectionReason{"requires wgmma or tcgen05"};
  const MatmulProblem problem = make_matmul_problem(request);
  const Thresholds& thresholds = device.features.thresholds;
  if (std::min({problem.left.outer_extent, problem.right.outer_extent, problem.depth}) <
      thresholds.min_split_tf32_extent) {
    return RejectionReason{"requires larger M, N and K"};
  }
  const int64_t depth = round_up(problem.depth, 4);
  const double term_bytes =
      8.0 * static_cast<double>(problem.batch_count) * static_cast<double>(depth) *
      static_cast<double>(problem.left.outer_extent + problem.right.outer_extent);
  if (term_bytes > static_cast<double>(thresholds.max_split_tf32_bytes))
    return RejectionReason{"requires split operands within the workspace limit"};

  PlanComposer composer;
  const Location left = append_tf32_split({problem, true}, device, composer);
  const Location right = append_tf32_split({problem, false}, device, composer);
  RowProduct product{.type = ElementType::f32,
                     .batch_count = problem.batch_count,
                     .left_row_count = problem.left.outer_extent,
                     .right_row_count = problem.right.outer_extent,
                     .depth = 2 * depth,
                     .operand_stride = 2 * depth,
                     .output_stride = problem.right.outer_extent};
  composer.append(select_row_product(product, device), {left, right}, Location::output());
  product.accumulates = true;
  for (int64_t first = 0; first < depth; first += kMaxPartDepth) {
    product.depth = std::min(depth - first, kMaxPartDepth);
    composer.append(select_row_product(product, device),
                    {left + 4 * (depth + first), right + 4 * first}, Location::output());
  }
  return std::move(composer).finish(Precision::tf32x3, OperandRounding::none);
}

KernelSelection select_tf32x3_dot(const KernelRequest& request, const DeviceInfo& device) {
  if (!allows_precision(request, Precision::tf32x3))
    return RejectionReason{"requires f32 operands and tf32x3"};
  return select_tiled_kernel<kernels::Tf32x3Dot>(request, device, true, Precision::tf32x3);
}

KernelSelection select_tf32_dot(const KernelRequest& request, const DeviceInfo& device) {
  if (!allows_precision(request, Precision::tf32))
    return RejectionReason{"requires f32 operands and tf32"};
  return select_tiled_kernel<kernels::Tf32Dot>(request, device, true, Precision::tf32);
}

KernelSelection select_ampere_bf16_dot(const KernelRequest& request, const DeviceInfo& device) {
  if (!has_operand_type(request, ElementType::bf16))
    return RejectionReason{"requires bf16 operands"};
  return select_tiled_kernel<kernels::AmpereBf16Dot>(request, device, true);
}

KernelSelection select_ampere_f16_dot(const KernelRequest& request, const DeviceInfo& device) {
  return select_tiled_f16_kernel<kernels::AmpereF16Dot>(request, device);
}

KernelSelection select_turing_f16_dot(const KernelRequest& request, const DeviceInfo& device) {
  return select_tiled_f16_kernel<kernels::TuringF16Dot>(request, device);
}

KernelSelection select_volta_f16_dot(const KernelRequest& request, const DeviceInfo& device) {
  return select_tiled_f16_kernel<kernels::VoltaF16Dot>(request, device);
}

KernelSelection select_fma_dot(const KernelRequest& request, const DeviceInfo& device) {
  return select_tiled_kernel<kernels::FmaDot>(request, device, false);
}

KernelSelection select_vector_dot(const KernelRequest& request, const DeviceInfo& device) {
  const MatmulProblem problem = make_matmul_problem(request);
  const kernels::ThreadGroups thread_groups =
      choose_thread_groups(problem.depth, 16, kernels::kWarpSize);
  if (thread_groups.size == 1) return RejectionReason{"requires K of at least 32"};
  if (problem.left.depth_stride != 1 || problem.right.depth_stride != 1) {
    return RejectionReason{"requires both operands to be contiguous along K"};
  }
  const bool is_vec4_aligned =
      problem.depth % 4 == 0 && get_stride_alignment(request, problem, 4) == 4;
  return is_vec4_aligned ? plan_group_dot<4>(problem, device, thread_groups)
                         : plan_group_dot<1>(problem, device, thread_groups);
}

LaunchPlan plan_portable_dot(const KernelRequest& request, const DeviceInfo& device) {
  return plan_group_dot<1>(make_matmul_problem(request), device, {});
}

}  // namespace temper::gpu::selectors
