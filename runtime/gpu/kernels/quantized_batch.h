// Quantized `linear` for two tokens or more, on integer tensor cores.
//
// Weights go from global memory straight into the left operands of mma.m16n8k16, and tokens are the
// instruction's 8 columns. A first kernel puts the activations in the order of the right operands.
// A block computes 32 rows for up to 32 tokens, so up to that batch size each weight is loaded
// once. Its warps divide the slices, and their sums are added in warp order: a token's result does
// not depend on the other tokens.
#pragma once

#include "runtime/gpu/kernels/projection.h"
#include "runtime/gpu/kernels/quantized.h"
#include "runtime/graph/fusion_limits.h"

namespace temper::gpu::kernels {

inline constexpr int kTokensPerMma = 8;

// The activations of 8 tokens in one slice, as lane 4g + t of a warp uses them.
struct ActivationFragments {
  using TokenPair = Pack<float, 2>;  // Of tokens 2t and 2t + 1.

  Vec4<uint32_t> codes[kWarpSize];  // Of token g, by step.
  Pack<TokenPair, 2> scales[4];     // [t][sub-block]
  Pack<TokenPair, 2> sums[4][2];    // [t][group / 2][group % 2]: the sum of a weight group's codes.
};

// Writes ActivationFragments[token block][slice][token tile] with one thread per lane, and pads
// with zeros.
struct ArrangeActivations {
  static constexpr int kMinSmVersion = 0;

  const ActivationBlock* activations;
  ActivationFragments* output;
  int64_t token_count;
  int64_t sub_block_count;
  int groups_per_sub_block;  // Of the weights: 1 or 2.
  int tiles_per_block;       // Token tiles, of 8 tokens each.

  constexpr int64_t get_fragment_count() const {
    return round_up(divide_rounding_up(token_count, kTokensPerMma), tiles_per_block) *
           get_slice_count(sub_block_count);
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_item(thread, get_fragment_count() * kWarpSize, [&](int64_t item) {
      const int64_t index = item / kWarpSize;
      const auto lane = static_cast<int>(item % kWarpSize);
      const auto [outer_index, tile] = split_index(index, tiles_per_block);
      const auto [token_block, slice] = split_index(outer_index, get_slice_count(sub_block_count));
      const int64_t first_token = (token_block * tiles_per_block + tile) * kTokensPerMma;
      const int64_t first_sub_block = 2 * slice;
      Vec4<uint32_t> codes{};
      TEMPER_UNROLL
      for (int step = 0; step < 4; ++step) {
        if (const auto* block = find_block(first_token + lane / 4, first_sub_block + step / 2)) {
          codes.values[step] = thread.load(&block->codes[step % 2 * kFragmentCount + lane % 4]);
        }
      }
      if (lane / 4 < 2 * groups_per_sub_block) {
        store_group(thread, output + index, first_token, first_sub_block, lane / 4, lane % 4);
      }
      thread.store(&output[index].codes[lane], codes);
    });
  }

  // Returns null for padding.
  constexpr const ActivationBlock* find_block(int64_t token, int64_t sub_block) const {
    if (token >= token_count || sub_block >= sub_block_count) return nullptr;
    return activations + token * sub_block_count + sub_block;
  }

  // Stores the scales and sums of `group` for tokens 2 * `pair` and 2 * `pair` + 1.
  TEMPER_DEVICE void store_group(auto& thread, ActivationFragments* fragments, int64_t first_token,
                                 int64_t first_sub_block, int group, int pair) const {
    const int sub_block = group / groups_per_sub_block;
    const bool has_first_half = group % groups_per_sub_block == 0;
    const bool has_second_half = (group + 1) % groups_per_sub_block == 0;
    ActivationFragments::TokenPair scales{};
    ActivationFragments::TokenPair sums{};
    TEMPER_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto* block = find_block(first_token + (2 * pair + i), first_sub_block + sub_block);
      if (block == nullptr) continue;
      const ActivationBlock::Scales x = thread.load(&block->scales);
      scales.values[i] = x.scale;
      sums.values[i] = static_cast<float>((has_first_half ? x.half_sums[0] : 0) +
                                          (has_second_half ? x.half_sums[1] : 0));
    }
    if (has_first_half) thread.store(&fragments->scales[pair].values[sub_block], scales);
    thread.store(&fragments->sums[pair][group / 2].values[group % 2], sums);
  }
};

// Matrices of one format and width that multiply the same activations.
struct BatchMatmulProblem {
  static constexpr int kRowCount = 2 * kTileRowCount;  // Per block.

  Projection matrices[kMaxBranchCount];  // Unused ones have no rows.
  const ActivationFragments* fragments = nullptr;
  int64_t token_count = 0;
  int64_t sub_block_count = 0;

  constexpr int64_t get_row_block_count(int matrix) const {
    return divide_rounding_up(matrices[matrix].row_count, kRowCount);
  }
  constexpr int get_token_tile_count() const { return token_count <= kTokensPerMma ? 1 : 4; }
};

// A warp takes runs of consecutive slices, one block of the format each, so that it alone loads
// their block factors. A block has fewer than the maximum warps only if it has one for every run.
template <class Block, int kTokenTileCount>
struct QuantizedBatchMatmul {
  static constexpr int kMinSmVersion = M16n8k16S8::kMinSmVersion;
  // The most that leave enough registers. Q2_K has twice as many sums of codes.
  static constexpr int kMinBlocksPerMultiprocessor =
      kTokenTileCount > 1 ? 1 : (Block::kHasMinimum&& Block::kGroupSize == 16 ? 2 : 3);
  static constexpr bool kWaitsExplicitly = true;
  static constexpr int kTileCount = 2;  // Weight tiles per block.
  static constexpr int kRunLength = PackedLayout<Block>::kSlicesPerBlock;
  static constexpr int kRunStride = kMaxThreadsPerBlock / kWarpSize * kRunLength;
  static constexpr int kRowCount = BatchMatmulProblem::kRowCount;
  static constexpr int kTokenCount = kTokenTileCount * kTokensPerMma;

  using Layout = PackedLayout<Block>;
  using Registers = SliceRegisters<Block, 1>;
  using Sums = float[kTileCount][kTokenTileCount][4];
  static constexpr int kGroupsPerSubBlock = Layout::kGroupsPerSlice / 2;

  // One lane's part of an ActivationFragments.
  struct Operand {
    Vec4<uint32_t> codes;
    Pack<ActivationFragments::TokenPair, 2> scales;
    Pack<ActivationFragments::TokenPair, 2> sums[kGroupsPerSubBlock];
  };

  BatchMatmulProblem problem;
  TileLayout layout = Layout::make_tile_layout(problem.sub_block_count);
  int64_t token_block_count = divide_rounding_up(problem.token_count, kTokenCount);
  int64_t second_matrix_start = problem.get_row_block_count(0);  // These two count row blocks.
  int64_t third_matrix_start = second_matrix_start + problem.get_row_block_count(1);
  int64_t item_count = (third_matrix_start + problem.get_row_block_count(2)) * token_block_count;

  // [token][warp][row]
  constexpr SharedArray<float> get_warp_sums(int warp_count) const {
    return {0, get_active_token_count(0) * get_token_pitch(warp_count)};
  }
  // With this padding, the accumulators that a warp stores together occupy 32 different banks.
  static constexpr int get_token_pitch(int warp_count) { return warp_count * kRowCount + 4; }
  constexpr int get_active_token_count(int64_t first_token) const {
    return static_cast<int>(min_value<int64_t>(problem.token_count - first_token, kTokenCount));
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, item_count, [&](int64_t item) {
      const auto [index, token_block] = split_index(item, token_block_count);
      const int matrix = index >= third_matrix_start ? 2 : (index >= second_matrix_start ? 1 : 0);
      const int64_t row_block =
          index - (matrix == 2 ? third_matrix_start : (matrix == 1 ? second_matrix_start : 0));
      Sums sums = {};
      multiply(thread, problem.matrices[matrix], row_block, token_block, sums);
      store_sums(thread, problem.matrices[matrix], row_block * kRowCount, token_block * kTokenCount,
                 sums);
    });
  }

  // Accumulates this warp's slices. A tile beyond the last row repeats the first tile.
  TEMPER_DEVICE void multiply(auto& thread, const Projection& matrix, int64_t row_block,
                              int64_t token_block, Sums& sums) const {
    const std::byte* tile = matrix.weights + row_block * kTileCount * layout.tile_bytes;
    const int64_t tile_stride =
        row_block * kRowCount + kTileRowCount < matrix.row_count ? layout.tile_bytes : 0;
    const int lane = thread.get_index() % kWarpSize;
    int slice = thread.get_index() / kWarpSize * kRunLength;
    Registers weights[kTileCount];
    const auto load_weights = [&] {
      if (slice >= layout.slice_count) return;
      TEMPER_UNROLL
      for (int i = 0; i < kTileCount; ++i) {
        weights[i].load(thread,
                        Layout::locate_slice(layout, tile + i * tile_stride, slice, lane / 4),
                        lane % 4, (slice & (kRunLength - 1)) == 0);
      }
    };
    const auto prefetch_weights = [&](int64_t first_slice, int count) {
      Layout::prefetch_slices(thread, layout, tile, first_slice, count);
      Layout::prefetch_slices(thread, layout, tile + tile_stride, first_slice, count);
    };

    load_weights();
    if (thread.get_index() == 0) prefetch_weights(0, kPrefetchSliceCount);
    thread.wait_for_dependencies();

    while (slice < layout.slice_count) {
      const ActivationFragments* source =
          problem.fragments + (token_block * layout.slice_count + slice) * kTokenTileCount;
      Operand operands[kTokenTileCount];
      TEMPER_UNROLL
      for (int i = 0; i < kTokenTileCount; ++i) operands[i] = load_operand(thread, source + i);
      TEMPER_UNROLL
      for (int i = 0; i < kTileCount * Layout::kGroupsPerSlice; ++i) {
        accumulate_group(thread, weights[i % kTileCount], i / kTileCount, operands,
                         sums[i % kTileCount]);
      }
      if (lane == 0 && (slice & 31) == 0) prefetch_weights(slice + kPrefetchSliceCount, 32);
      ++slice;
      if ((slice & (kRunLength - 1)) == 0) slice += kRunStride - kRunLength;
      load_weights();
    }
  }

  static TEMPER_DEVICE Operand load_operand(auto& thread, const ActivationFragments* source) {
    const int lane = thread.get_index() % kWarpSize;
    Operand operand{thread.load(&source->codes[lane]), thread.load(&source->scales[lane % 4])};
    if constexpr (Block::kHasMinimum) {
      TEMPER_UNROLL
      for (int i = 0; i < kGroupsPerSubBlock; ++i) {
        operand.sums[i] = thread.load(&source->sums[lane % 4][i]);
      }
    }
    return operand;
  }

  // Adds the products of `group` of one tile's slice with the block's tokens to `sums`.
  static TEMPER_DEVICE void accumulate_group(auto& thread, const Registers& weights, int group,
                                             const Operand (&operands)[kTokenTileCount],
                                             float (&sums)[kTokenTileCount][4]) {
    // The bits of kOffset + dot are those of kOffset plus dot, which saves a conversion.
    constexpr float kOffset = 0x1.8p23F;
    constexpr int kOffsetBits = 0x4b400000;
    constexpr int kStepCount = 4 / Layout::kGroupsPerSlice;
    const int sub_block = group / kGroupsPerSubBlock;

    uint32_t codes[kStepCount][2];
    float scales[2];  // These have at most 19 significant bits, so kOffset * scale is exact.
    float minimums[2];
    TEMPER_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto get_factor = [&](bool is_minimum) {
        return weights.get_f16_factor(thread, is_minimum, row, sub_block) *
               static_cast<float>(weights.get_group_factor(is_minimum, row, group));
      };
      scales[row] = get_factor(false);
      minimums[row] = Block::kHasMinimum ? get_factor(true) : 0;
      TEMPER_UNROLL
      for (int i = 0; i < kStepCount; ++i) {
        codes[i][row] =
            subtract_bias<Layout::kBias>(weights.get_codes(0, group * kStepCount + i, row));
      }
    }
    TEMPER_UNROLL
    for (int tile = 0; tile < kTokenTileCount; ++tile) {
      const Operand& x = operands[tile];
      int dots[4] = {kOffsetBits, kOffsetBits, kOffsetBits, kOffsetBits};
      TEMPER_UNROLL
      for (int i = 0; i < kStepCount; ++i) {
        thread.mma(M16n8k16S8{}, codes[i], &x.codes.values[group * kStepCount + i], dots);
      }
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i) {
        float sum = fmaf(std::bit_cast<float>(dots[i]), scales[i / 2], -kOffset * scales[i / 2]);
        if constexpr (Block::kHasMinimum) {
          sum = fmaf(minimums[i / 2], x.sums[group / 2].values[group % 2].values[i % 2], sum);
        }
        sums[tile][i] = fmaf(x.scales.values[sub_block].values[i % 2], sum, sums[tile][i]);
      }
    }
  }

  // Adds the warps' sums through shared memory, and stores the outputs.
  TEMPER_DEVICE void store_sums(auto& thread, const Projection& matrix, int64_t first_row,
                                int64_t first_token, const Sums& sums) const {
    const int warp_count = thread.get_thread_count() / kWarpSize;
    const int lane = thread.get_index() % kWarpSize;
    const int token_count = get_active_token_count(first_token);
    const int pitch = get_token_pitch(warp_count);
    const SharedArray<float> warp_sums = get_warp_sums(warp_count);
    TEMPER_UNROLL
    for (int i = 0; i < kTileCount * kTokenTileCount * 4; ++i) {
      const int tile = i / 4 / kTokenTileCount;
      const int token_tile = i / 4 % kTokenTileCount;
      const int token = token_tile * kTokensPerMma + lane % 4 * 2 + i % 2;
      const int row = tile * kTileRowCount + i % 4 / 2 * kRowPairCount + lane / 4;
      if (token >= token_count) continue;
      thread.store(warp_sums, token * pitch + thread.get_index() / kWarpSize * kRowCount + row,
                   sums[tile][token_tile][i % 4]);
    }
    thread.barrier();
    for_each_in_block(thread, token_count * kRowCount, [&](int item) {
      const int token = item / kRowCount;
      const int row = item % kRowCount;
      if (first_row + row >= matrix.row_count) return;
      const float addend = matrix.load_addend(thread, first_token + token, first_row + row);
      float sum = 0;
      for (int warp = 0; warp < warp_count; ++warp) {
        sum += thread.load(warp_sums, token * pitch + warp * kRowCount + row);
      }
      matrix.store(thread, first_token + token, first_row + row, sum, addend);
    });
    thread.barrier();
  }
};

}  // namespace temper::gpu::kernels
