// A tiled matmul for any strides and ragged edges.
//
// A block of four warps computes 64 x 64 outputs. In each step it copies 16 words along the depth
// of each operand into shared memory, with adjacent threads along the contiguous axis, and an MMA
// atom multiplies them. Each value is read from global memory once per 64 outputs that use it.
#pragma once

#include "runtime/base/arithmetic.h"
#include "runtime/gpu/kernels/dot.h"
#include "runtime/gpu/kernels/mma_atoms.h"

namespace temper::gpu::kernels {

// Stores the products of the panels `left` and `right`, whose tiles start at `row` and `column`.
template <class Atom>
TEMPER_DEVICE void store_warp_tile(auto& thread, const MatmulProblem& problem, int64_t batch,
                                   int64_t row, int64_t column, Panel left, Panel right,
                                   const LaneAccumulators& sums) {
  const int64_t output_stride = problem.right.outer_extent;
  const int64_t tile_offset =
      (batch * problem.left.outer_extent + row + left.first_row) * output_stride + column +
      right.first_row;
  TEMPER_UNROLL
  for (int i = 0; i < 32; ++i) {
    const Position position = Atom::get_position(thread.get_index() % kWarpSize, i);
    if (position.row < left.active_row_count && position.column < right.active_row_count) {
      thread.store(problem.output + tile_offset + position.row * output_stride + position.column,
                   sums[i]);
    }
  }
}

template <class Atom>
struct TiledDot {
  static constexpr int kMinSmVersion = Atom::kMinSmVersion;
  static constexpr int kThreadCount = 4 * kWarpSize;
  static constexpr int kTileSize = 64;
  static constexpr int kTileDepth = Panel::kWordCount * Atom::kValuesPerWord;

  static constexpr SharedArray<uint32_t> get_left_tile() { return {0, kTileSize * Panel::kPitch}; }
  static constexpr SharedArray<uint32_t> get_right_tile() {
    return {get_left_tile().get_end_offset(), kTileSize * Panel::kPitch};
  }
  static constexpr int get_shared_bytes() { return get_right_tile().get_end_offset(); }

  MatmulProblem problem;

  constexpr int64_t get_row_tile_count() const {
    return divide_rounding_up(problem.left.outer_extent, kTileSize);
  }
  constexpr int64_t get_column_tile_count() const {
    return divide_rounding_up(problem.right.outer_extent, kTileSize);
  }
  constexpr int64_t get_tile_count() const {
    return problem.batch_count * get_row_tile_count() * get_column_tile_count();
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for (int64_t tile = thread.get_block_index(); tile < get_tile_count();
         tile += thread.get_block_count()) {
      compute_tile(thread, tile / get_row_tile_count() / get_column_tile_count(),
                   tile % get_row_tile_count() * kTileSize,
                   tile / get_row_tile_count() % get_column_tile_count() * kTileSize);
    }
  }

  TEMPER_DEVICE void compute_tile(auto& thread, int64_t batch, int64_t row, int64_t column) const {
    const int row_count =
        static_cast<int>(min_value<int64_t>(problem.left.outer_extent - row, kTileSize));
    const int column_count =
        static_cast<int>(min_value<int64_t>(problem.right.outer_extent - column, kTileSize));
    const int warp = thread.get_index() / kWarpSize;
    const Panel left{get_left_tile(), warp / 2 * 32, row_count - warp / 2 * 32};
    const Panel right{get_right_tile(), warp % 2 * 32, column_count - warp % 2 * 32};
    const bool has_outputs = left.active_row_count > 0 && right.active_row_count > 0;
    const StridedAxes::Offsets start = problem.batch_axes.get_offsets(batch);

    LaneAccumulators sums = {};
    for (int64_t k = 0; k < problem.depth; k += kTileDepth) {
      const int depth = static_cast<int>(min_value<int64_t>(problem.depth - k, kTileDepth));
      load_tile(thread, problem.left, left.words, start.first, row, k, row_count, depth);
      load_tile(thread, problem.right, right.words, start.second, column, k, column_count, depth);
      thread.barrier();
      for (int word = 0; has_outputs && word * Atom::kValuesPerWord < depth;
           word += Atom::kStepWords) {
        Atom::accumulate(thread, left, right, word, sums);
      }
      thread.barrier();
    }
    store_warp_tile<Atom>(thread, problem, batch, row, column, left, right, sums);
  }

  // Copies `row_count` x `depth` values of `operand` into `words`, and pads with zeros to a
  // multiple of 32 rows and the full tile depth.
  static TEMPER_DEVICE void load_tile(auto& thread, const MatmulOperand& operand,
                                      SharedArray<uint32_t> words, int64_t start, int64_t first_row,
                                      int64_t first_k, int row_count, int depth) {
    const int64_t tile_offset =
        start + first_row * operand.outer_stride + first_k * operand.depth_stride;
    const bool is_depth_innermost = operand.depth_stride <= operand.outer_stride;
    for_each_in_block(thread, round_up(row_count, 32) * Panel::kWordCount, [&](int item) {
      constexpr int kPanelItems = 32 * Panel::kWordCount;
      const int row =
          is_depth_innermost ? item / Panel::kWordCount : item / kPanelItems * 32 + item % 32;
      const int word = is_depth_innermost ? item % Panel::kWordCount : item % kPanelItems / 32;
      uint32_t bits = 0;
      TEMPER_UNROLL
      for (int part = 0; part < Atom::kValuesPerWord; ++part) {
        const int k = word * Atom::kValuesPerWord + part;
        if (row >= row_count || k >= depth) break;
        const int64_t index = tile_offset + row * operand.outer_stride + k * operand.depth_stride;
        bits |= load_bits(thread, operand.source, index) << 16 * part;
      }
      thread.store(words, row * Panel::kPitch + word, bits);
    });
  }

  static TEMPER_DEVICE uint32_t load_bits(auto& thread, Source source, int64_t index) {
    if constexpr (Atom::kValuesPerWord == 2) {
      return load_pack<uint16_t, 1>(thread, source.data, index).values[0];
    } else {
      return std::bit_cast<uint32_t>(load_float(thread, source, index));
    }
  }
};

using FmaDot = TiledDot<FmaAtom>;
using Tf32Dot = TiledDot<MmaAtom<Tf32Arithmetic>>;
using Tf32x3Dot = TiledDot<MmaAtom<Tf32x3Arithmetic>>;
using VoltaF16Dot = TiledDot<VoltaMmaAtom>;
using TuringF16Dot = TiledDot<MmaAtom<HalfArithmetic<M16n8k8F16>>>;
using AmpereF16Dot = TiledDot<MmaAtom<HalfArithmetic<M16n8k16F16>>>;
using AmpereBf16Dot = TiledDot<MmaAtom<HalfArithmetic<M16n8k16Bf16>>>;

}  // namespace temper::gpu::kernels
