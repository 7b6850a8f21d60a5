// `indexed_linear`. The experts are stored as one matrix, and each output row is computed by
// itself, so it does not depend on the other tokens.
#pragma once

#include "runtime/gpu/kernels/matvec.h"

namespace temper::gpu::kernels {

struct IndexedLinearProblem {
  Source x;
  Source weights;
  const int32_t* ids;
  float* output;
  int64_t output_row_count;
  int64_t outputs_per_x_row;
  int64_t expert_count;
  int64_t row_count;  // Of one expert.
  int64_t width;

  // Returns the expert of `output_row`, or -1 if its id is out of range.
  TEMPER_DEVICE int64_t find_expert(auto& thread, int64_t output_row) const {
    const int64_t id = thread.load(ids + output_row);
    return id >= 0 && id < expert_count ? id : -1;
  }

  // Returns the quantized `linear` of one token that computes `output_row` from `matrix`.
  TEMPER_DEVICE QuantizedMatmulProblem get_quantized_problem(int64_t output_row,
                                                             const std::byte* matrix) const {
    const int64_t sub_block_count = width / kSubBlockSize;
    return {reinterpret_cast<const ActivationBlock*>(x.data) +
                output_row / outputs_per_x_row * sub_block_count,
            {matrix, weights.type, sub_block_count},
            output + output_row * row_count,
            1,
            row_count};
  }
};

// One thread group per output, for weights of any type and shape.
struct GroupIndexedLinear {
  static constexpr int kMinSmVersion = 0;

  IndexedLinearProblem problem;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, problem.output_row_count * problem.row_count,
                    [&](int64_t item, int thread_rank, bool is_active) {
                      const float sum = groups.reduce_sum(
                          thread, is_active ? multiply_row(thread, item, thread_rank) : 0);
                      if (is_active && thread_rank == 0) thread.store(problem.output + item, sum);
                    });
  }

  // Returns the share of the thread `thread_rank` of output `item`.
  TEMPER_DEVICE float multiply_row(auto& thread, int64_t item, int thread_rank) const {
    const int64_t output_row = item / problem.row_count;
    const int64_t expert = problem.find_expert(thread, output_row);
    if (expert < 0) return kNan;
    const int64_t row = expert * problem.row_count + item % problem.row_count;
    if (!is_float(problem.weights.type)) {
      const GroupQuantizedMatvec matvec{
          problem.get_quantized_problem(output_row, problem.weights.data), groups};
      return matvec.multiply_row(thread, 0, row, thread_rank);
    }
    const int64_t x_start = output_row / problem.outputs_per_x_row * problem.width;
    float sum = 0;
    for (int64_t i = thread_rank; i < problem.width; i += groups.size) {
      sum = fmaf(load_float(thread, problem.x, x_start + i),
                 load_float(thread, problem.weights, row * problem.width + i), sum);
    }
    return sum;
  }
};

// A block computes one tile of one output row with the code of QuantizedMatvec. Each expert must be
// a whole number of tiles.
template <class Block>
struct IndexedQuantizedMatvec {
  using Matvec = QuantizedMatvec<Block>;
  static constexpr int kMinSmVersion = Matvec::kMinSmVersion;
  static constexpr int kMinBlocksPerMultiprocessor = Matvec::kMinBlocksPerMultiprocessor;

  IndexedLinearProblem problem;
  TileLayout layout = PackedLayout<Block>::make_tile_layout(problem.width / kSubBlockSize);
  int64_t tile_count = problem.row_count / kTileRowCount;  // Of one expert.

  // Consecutive blocks take the same tile of the output rows, so those of one expert meet in L2.
  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, tile_count * problem.output_row_count, [&](int64_t item) {
      const auto [tile, output_row] = split_index(item, problem.output_row_count);
      const int64_t expert = problem.find_expert(thread, output_row);
      if (expert >= 0) {
        const std::byte* matrix = problem.weights.data + expert * tile_count * layout.tile_bytes;
        Matvec{problem.get_quantized_problem(output_row, matrix), layout}.compute_tile(thread, tile,
                                                                                       0);
      } else if (thread.get_index() < kTileRowCount) {
        const int64_t row = tile * kTileRowCount + thread.get_index();
        thread.store(problem.output + output_row * problem.row_count + row, kNan);
      }
    });
  }
};

}  // namespace temper::gpu::kernels
