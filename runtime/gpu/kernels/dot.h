// Batched float matmuls, for `dot` and for `linear` with float weights.
#pragma once

#include "runtime/gpu/kernels/elements.h"
#include "runtime/gpu/kernels/thread_group.h"

namespace temper::gpu::kernels {

// One matmul operand. The outer axis is M for the left operand and N for the right; the depth axis
// is K.
struct MatmulOperand {
  Source source;
  int64_t outer_extent;
  int64_t outer_stride;
  int64_t depth_stride;
};

// output[batch, row, column] = sum over the depth of left[batch, row, k] * right[batch, column, k]
struct MatmulProblem {
  MatmulOperand left;
  MatmulOperand right;
  float* output;
  int64_t depth;
  int64_t batch_count;
  StridedAxes batch_axes;

  constexpr int64_t get_output_count() const {
    return batch_count * left.outer_extent * right.outer_extent;
  }
};

// One thread group per output, whose threads load kVectorWidth values along the depth at a time.
// Adjacent groups share a column of the right operand, so a matmul with few rows reads that matrix
// once.
template <int kVectorWidth>
struct GroupDot {
  static constexpr int kMinSmVersion = 0;

  MatmulProblem problem;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    const MatmulOperand& left = problem.left;
    const MatmulOperand& right = problem.right;
    groups.for_each(
        thread, problem.get_output_count(), [&](int64_t item, int thread_rank, bool is_active) {
          const int64_t row = item % left.outer_extent;
          const int64_t column = item / left.outer_extent % right.outer_extent;
          const int64_t batch = item / left.outer_extent / right.outer_extent;
          const StridedAxes::Offsets start = problem.batch_axes.get_offsets(batch);
          const int64_t left_start = start.first + row * left.outer_stride;
          const int64_t right_start = start.second + column * right.outer_stride;
          const int64_t step = int64_t{groups.size} * kVectorWidth;
          float sum = 0;
          for (int64_t k = int64_t{thread_rank} * kVectorWidth; is_active && k < problem.depth;
               k += step) {
            const auto a =
                load_floats<kVectorWidth>(thread, left.source, left_start + k * left.depth_stride);
            const auto b = load_floats<kVectorWidth>(thread, right.source,
                                                     right_start + k * right.depth_stride);
            TEMPER_UNROLL
            for (int i = 0; i < kVectorWidth; ++i) sum = fmaf(a.values[i], b.values[i], sum);
          }
          sum = groups.reduce_sum(thread, sum);
          if (is_active && thread_rank == 0) {
            thread.store(
                problem.output + (batch * left.outer_extent + row) * right.outer_extent + column,
                sum);
          }
        });
  }
};

}  // namespace temper::gpu::kernels
