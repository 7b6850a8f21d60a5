// A matmul for large batches of small matrices, with any strides and ragged extents.
//
// A block copies both matrices of one product into shared memory, with all its loads in flight
// together, and after one barrier each warp computes 32 x 32 outputs at a time. Only the depth is
// padded, so a ragged edge costs no memory traffic.
#pragma once

#include "runtime/gpu/kernels/dot_tiles.h"

namespace temper::gpu::kernels {

// Offsets within one matrix must fit 32 bits.
template <class Atom>
struct SmallDot {
  static constexpr int kMinSmVersion = 80;
  // Left to itself, the compiler spills to fit a third block.
  static constexpr int kMinBlocksPerMultiprocessor = 1;
  static constexpr int kWarpTileSize = 32;

  MatmulProblem problem;

  constexpr int get_row_count() const { return static_cast<int>(problem.left.outer_extent); }
  constexpr int get_column_count() const { return static_cast<int>(problem.right.outer_extent); }
  constexpr int get_row_tile_count() const {
    return divide_rounding_up(get_row_count(), kWarpTileSize);
  }
  constexpr int get_warp_tile_count() const {
    return get_row_tile_count() * divide_rounding_up(get_column_count(), kWarpTileSize);
  }
  constexpr int get_word_count() const {
    return round_up(divide_rounding_up(static_cast<int>(problem.depth), Atom::kValuesPerWord),
                    Atom::kStepWords);
  }
  // An odd number of vec4s, so that four words of each of eight rows occupy 32 different banks.
  constexpr int get_pitch() const { return get_word_count() | 4; }
  constexpr SharedArray<uint32_t> get_left_matrix() const {
    return {0, get_row_count() * get_pitch()};
  }
  constexpr SharedArray<uint32_t> get_right_matrix() const {
    return {get_left_matrix().get_end_offset(), get_column_count() * get_pitch()};
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, problem.batch_count, [&](int64_t batch) {
      const StridedAxes::Offsets start = problem.batch_axes.get_offsets(batch);
      load_matrix(thread, problem.left, start.first, get_left_matrix());
      load_matrix(thread, problem.right, start.second, get_right_matrix());
      thread.wait_for_copies();
      thread.barrier();
      for (int tile = thread.get_index() / kWarpSize; tile < get_warp_tile_count();
           tile += thread.get_thread_count() / kWarpSize) {
        const int row = tile % get_row_tile_count() * kWarpTileSize;
        const int column = tile / get_row_tile_count() * kWarpTileSize;
        const Panel left{get_left_matrix(), row, get_row_count() - row, get_pitch()};
        const Panel right{get_right_matrix(), column, get_column_count() - column, get_pitch()};
        LaneAccumulators sums = {};
        for (int word = 0; word < get_word_count(); word += Atom::kStepWords)
          Atom::accumulate(thread, left, right, word, sums);
        store_warp_tile<Atom>(thread, problem, batch, 0, 0, left, right, sums);
      }
      thread.barrier();
    });
  }

  // A warp takes 32 words of one row if the depth is innermost, and else 4 words of each of 8 rows.
  TEMPER_DEVICE void load_matrix(auto& thread, const MatmulOperand& operand, int64_t start,
                                 SharedArray<uint32_t> words) const {
    const int lane = thread.get_index() % kWarpSize;
    const int warp = thread.get_index() / kWarpSize;
    const int warp_count = thread.get_thread_count() / kWarpSize;
    const bool is_depth_innermost = operand.depth_stride <= operand.outer_stride;
    const RowRange rows{is_depth_innermost ? warp : lane % 8, is_depth_innermost ? warp_count : 8,
                        static_cast<int>(operand.outer_extent)};
    for (int word = is_depth_innermost ? lane : 4 * warp + lane / 8; word < get_word_count();
         word += is_depth_innermost ? kWarpSize : 4 * warp_count) {
      if constexpr (Atom::kValuesPerWord == 1) {
        copy_f32_column(thread, operand, start, words, rows, word);
      } else {
        copy_16_bit_column(thread, operand, start, words, rows, word);
      }
    }
  }

  struct RowRange {
    int first;
    int step;
    int end;
  };

  TEMPER_DEVICE void copy_f32_column(auto& thread, const MatmulOperand& operand, int64_t start,
                                     SharedArray<uint32_t> words, RowRange rows, int word) const {
    const bool is_read = word < problem.depth;
    const auto* column = reinterpret_cast<const Pack<uint32_t, 1>*>(operand.source.data) + start +
                         (is_read ? word * operand.depth_stride : 0);
    for (int row = rows.first; row < rows.end; row += rows.step) {
      const int offset = row * static_cast<int>(operand.outer_stride);
      thread.copy_async(words, row * get_pitch() + word, column + offset, is_read);
    }
  }

  // cp.async needs 4-byte alignment, so the values pass through registers, several at a time.
  TEMPER_DEVICE void copy_16_bit_column(auto& thread, const MatmulOperand& operand, int64_t start,
                                        SharedArray<uint32_t> words, RowRange rows,
                                        int word) const {
    constexpr int kRowsPerBatch = 8;
    const auto* matrix = reinterpret_cast<const uint16_t*>(operand.source.data) + start;
    for (int first = rows.first; first < rows.end; first += kRowsPerBatch * rows.step) {
      uint32_t values[kRowsPerBatch][2] = {};
      TEMPER_UNROLL
      for (int i = 0; i < 2 * kRowsPerBatch; ++i) {
        const int row = first + i / 2 * rows.step;
        const int k = 2 * word + i % 2;
        if (row >= rows.end || k >= problem.depth) continue;
        const int offset = row * static_cast<int>(operand.outer_stride) +
                           k * static_cast<int>(operand.depth_stride);
        values[i / 2][i % 2] = thread.load(matrix + offset);
      }
      TEMPER_UNROLL
      for (int i = 0; i < kRowsPerBatch; ++i) {
        const int row = first + i * rows.step;
        if (row < rows.end)
          thread.store(words, row * get_pitch() + word, values[i][0] | values[i][1] << 16);
      }
    }
  }
};

using SmallFmaDot = SmallDot<FmaAtom>;
using SmallTf32Dot = SmallDot<MmaAtom<Tf32Arithmetic>>;
using SmallTf32x3Dot = SmallDot<MmaAtom<Tf32x3Arithmetic>>;
using SmallF16Dot = SmallDot<MmaAtom<HalfArithmetic<M16n8k16F16>>>;
using SmallBf16Dot = SmallDot<MmaAtom<HalfArithmetic<M16n8k16Bf16>>>;

}  // namespace temper::gpu::kernels
