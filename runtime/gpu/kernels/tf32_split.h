// Splits one operand of a 3xTF32 dot into its high and low TF32 terms, for cuBLASLt.
#pragma once

#include "runtime/base/arithmetic.h"
#include "runtime/gpu/kernels/dot.h"
#include "runtime/gpu/kernels/mma_atoms.h"

namespace temper::gpu::kernels {

// Writes [batches, rows, 2, padded_depth]. A left operand has its low terms first, and a right one
// its high terms, so the product of two whole rows is low * high + high * low. A tile passes
// through shared memory, so that loads and stores coalesce whichever axis of the operand is
// contiguous.
struct SplitIntoTf32Terms {
  static constexpr int kMinSmVersion = 80;
  static constexpr int kTileSize = kWarpSize;
  static constexpr int kPitch = kTileSize + 1;
  static constexpr int kThreadCount = kMaxThreadsPerBlock;
  static constexpr int kValuesPerThread = kTileSize * kTileSize / kThreadCount;

  MatmulProblem problem;
  bool is_left;
  uint32_t* terms;

  static constexpr SharedArray<float> get_tile() { return {0, kTileSize * kPitch}; }
  constexpr MatmulOperand get_operand() const { return is_left ? problem.left : problem.right; }
  // A multiple of 16 bytes.
  constexpr int64_t get_padded_depth() const { return round_up(problem.depth, 4); }
  constexpr int64_t get_term_count() const {
    return problem.batch_count * get_operand().outer_extent * 2 * get_padded_depth();
  }
  constexpr int64_t get_tile_count() const {
    return problem.batch_count * divide_rounding_up(get_operand().outer_extent, kTileSize) *
           divide_rounding_up(problem.depth, kTileSize);
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    const int64_t depth_tile_count = divide_rounding_up(problem.depth, kTileSize);
    const int64_t row_tile_count = divide_rounding_up(get_operand().outer_extent, kTileSize);
    for_each_block_item(thread, get_tile_count(), [&](int64_t tile) {
      const int64_t batch = tile / depth_tile_count / row_tile_count;
      const int64_t first_row = tile / depth_tile_count % row_tile_count * kTileSize;
      const int64_t first_k = tile % depth_tile_count * kTileSize;
      load_tile(thread, batch, first_row, first_k);
      thread.barrier();
      store_terms(thread, batch, first_row, first_k);
      thread.barrier();
    });
  }

  static TEMPER_DEVICE Position get_position(auto& thread, int index) {
    return {(index * kThreadCount + thread.get_index()) / kTileSize,
            thread.get_index() % kTileSize};
  }

  TEMPER_DEVICE void load_tile(auto& thread, int64_t batch, int64_t first_row,
                               int64_t first_k) const {
    const MatmulOperand operand = get_operand();
    const StridedAxes::Offsets start = problem.batch_axes.get_offsets(batch);
    const float* matrix = reinterpret_cast<const float*>(operand.source.data) +
                          (is_left ? start.first : start.second);
    TEMPER_UNROLL
    for (int i = 0; i < kValuesPerThread; ++i) {
      Position position = get_position(thread, i);
      if (operand.depth_stride > operand.outer_stride) position = {position.column, position.row};
      const int64_t row = first_row + position.row;
      const int64_t k = first_k + position.column;
      const bool is_read = row < operand.outer_extent && k < problem.depth;
      thread.store(get_tile(), position.row * kPitch + position.column,
                   is_read
                       ? thread.load(matrix + row * operand.outer_stride + k * operand.depth_stride)
                       : 0);
    }
  }

  TEMPER_DEVICE void store_terms(auto& thread, int64_t batch, int64_t first_row,
                                 int64_t first_k) const {
    const int64_t row_count = get_operand().outer_extent;
    TEMPER_UNROLL
    for (int i = 0; i < kValuesPerThread; ++i) {
      const Position position = get_position(thread, i);
      const int64_t row = first_row + position.row;
      const int64_t k = first_k + position.column;
      if (row >= row_count || k >= get_padded_depth()) continue;
      const float value = thread.load(get_tile(), position.row * kPitch + position.column);
      const auto [high, low] =
          Tf32x3Arithmetic::convert_operand(thread, std::bit_cast<uint32_t>(value));
      uint32_t* first_term = terms + (batch * row_count + row) * 2 * get_padded_depth() + k;
      thread.store(first_term, is_left ? low : high);
      thread.store(first_term + get_padded_depth(), is_left ? high : low);
    }
  }
};

}  // namespace temper::gpu::kernels
