// `linear` for one token or a few, at the speed of memory. Each weight is loaded once, in 16 bytes.
//
// A block computes a few rows, and its threads divide the columns. Weights do not depend on the
// preceding kernel, so a block prefetches its rows into L2 and issues its first loads while that
// kernel still runs. The order of summation depends only on the column count, so a token's result
// does not depend on the other tokens.
#pragma once

#include "runtime/gpu/kernels/quantized.h"

namespace temper::gpu::kernels {

// Sums kCount values per thread over the threads of a block whose lanes are equal modulo
// kLaneStride.
template <int kCount, int kLaneStride>
struct BlockReduction {
  static constexpr SharedArray<float> get_warp_sums() { return {0, kMaxThreadsPerBlock}; }

  // Calls store(index, lane % kLaneStride, sum) once for each sum, and overwrites `values`.
  static TEMPER_DEVICE void reduce(auto& thread, float (&values)[kCount], auto store) {
    const int lane = thread.get_index() % kWarpSize;
    reduce_in_warp<kWarpSize / 2>(thread, values);
    thread.store(get_warp_sums(), thread.get_index(), values[0]);
    thread.barrier();
    constexpr int kLanesPerValue = kWarpSize / kCount;
    if (thread.get_index() < kWarpSize && lane % kLanesPerValue < kLaneStride) {
      float sum = values[0];
      TEMPER_UNROLL
      for (int first = kWarpSize; first < kMaxThreadsPerBlock; first += kWarpSize) {
        if (first < thread.get_thread_count()) sum += thread.load(get_warp_sums(), first + lane);
      }
      store(lane / kLanesPerValue, lane % kLaneStride, sum);
    }
    thread.barrier();
  }

 private:
  // In each step two lanes exchange halves of their values, which takes about one shuffle per value
  // in all. A lane ends with the sum that the high bits of its index select, in values[0].
  template <int kMask>
  static TEMPER_DEVICE void reduce_in_warp(auto& thread, float (&values)[kCount]) {
    constexpr int kHalfCount = kCount * kMask / kWarpSize;
    const bool is_upper = (thread.get_index() & kMask) != 0;
    TEMPER_UNROLL
    for (int i = 0; i < max_value(kHalfCount, 1); ++i) {
      const float lower = values[i];
      const float upper = values[i + kHalfCount];
      values[i] = (is_upper ? upper : lower) + thread.shuffle_xor(is_upper ? lower : upper, kMask);
    }
    if constexpr (kMask > kLaneStride) reduce_in_warp<kMask / 2>(thread, values);
  }
};

// A block computes one tile for one token. Each group of 8 threads takes one slice at a time, and a
// block has fewer than the maximum threads only if it has a group for every slice.
template <class Block>
struct QuantizedMatvec {
  static constexpr int kMinSmVersion = 61;
  static constexpr int kMinBlocksPerMultiprocessor = Block::kCodeBits <= 4 ? 4 : 3;
  static constexpr bool kWaitsExplicitly = true;

  static constexpr int kSliceStride = kMaxThreadsPerBlock / kRowPairCount;

  using Layout = PackedLayout<Block>;
  using Registers = SliceRegisters<Block, kFragmentCount>;
  using Reduction = BlockReduction<2, kRowPairCount>;

  QuantizedMatmulProblem problem;
  TileLayout layout = Layout::make_tile_layout(problem.weights.sub_block_count);
  int64_t item_count = divide_rounding_up(problem.row_count, kTileRowCount) * problem.token_count;

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, item_count, [&](int64_t item) {
      const auto [tile_index, token] = split_index(item, problem.token_count);
      compute_tile(thread, tile_index, token);
    });
  }

  TEMPER_DEVICE void compute_tile(auto& thread, int64_t tile_index, int64_t token) const {
    const std::byte* tile = problem.weights.data + tile_index * layout.tile_bytes;
    const int first_slice = thread.get_index() / kRowPairCount;
    auto location =
        Layout::locate_slice(layout, tile, first_slice, thread.get_index() % kRowPairCount);
    const ActivationBlock* activations =
        problem.activations + token * problem.weights.sub_block_count + int64_t{2} * first_slice;
    int64_t remaining_count =
        problem.weights.sub_block_count - int64_t{2} * first_slice;  // Sub-blocks.

    Registers weights;
    if (remaining_count > 0) weights.load(thread, location);
    if (thread.get_index() == 0)
      Layout::prefetch_slices(thread, layout, tile, kSliceStride, kPrefetchSliceCount);
    thread.wait_for_dependencies();

    float sums[2] = {};
    while (remaining_count > 0) {
      const ActivationBlock first = thread.load(activations);
      ActivationBlock second{};
      if (Layout::kHasBlockFactors || remaining_count > 1) second = thread.load(activations + 1);
      accumulate(thread, weights, 0, first, sums);
      accumulate(thread, weights, 1, second, sums);
      remaining_count -= int64_t{2} * kSliceStride;
      activations += int64_t{2} * kSliceStride;
      location = Layout::skip_slices(location, kSliceStride);
      if (remaining_count > 0) weights.load(thread, location);
    }
    Reduction::reduce(thread, sums, [&](int row_in_pair, int row_pair, float sum) {
      const int64_t row = tile_index * kTileRowCount + (row_in_pair * kRowPairCount + row_pair);
      if (row < problem.row_count) {
        thread.store(problem.output + token * problem.row_count + row, sum);
      }
    });
  }

  // Adds the dots of `x` with `sub_block` (0 or 1) of both rows of `weights` to `sums`.
  static TEMPER_DEVICE void accumulate(auto& thread, const Registers& weights, int sub_block,
                                       const ActivationBlock& x, float (&sums)[2]) {
    TEMPER_UNROLL
    for (int row = 0; row < 2; ++row) {
      constexpr int kBias = Layout::kBias;
      int dots[2] = {-kBias * x.scales.half_sums[0], -kBias * x.scales.half_sums[1]};
      TEMPER_UNROLL
      for (int word = 0; word < kSubBlockWordCount; ++word) {
        const int half = word / kFragmentCount;
        const uint32_t codes = weights.get_codes(word % kFragmentCount, 2 * sub_block + half, row);
        dots[half] = thread.dp4a(codes, x.codes[word], dots[half]);
      }
      sums[row] = accumulate_sub_block(sums[row], weights.get_scales(thread, row, sub_block),
                                       x.scales, dots[0], dots[1]);
    }
  }
};

// output[token, row] = activations[token] . weights[row], with 16-byte aligned rows in both, and at
// least 8 rows of weights.
struct FloatMatvecProblem {
  const float* activations;
  const std::byte* weights;
  float* output;
  int64_t token_count;
  int64_t row_count;
  int64_t column_count;
};

// A block computes 8 rows of row-major weights for kTokenCount tokens, in IEEE f32.
template <class Weight, int kTokenCount>
struct FloatMatvec {
  static constexpr int kMinSmVersion = 30;
  static constexpr int kMinBlocksPerMultiprocessor = kTokenCount == 1 ? 4 : 2;
  static constexpr bool kWaitsExplicitly = true;
  static constexpr int kRowCount = 8;
  static constexpr int kValuesPerLoad = 16 / sizeof(Weight);
  static constexpr int kMaxPrefetchBytes = 64 << 10;

  using Reduction = BlockReduction<kTokenCount * kRowCount, 1>;

  FloatMatvecProblem problem;

  int64_t token_tile_count = divide_rounding_up(problem.token_count, kTokenCount);
  int64_t item_count = divide_rounding_up(problem.row_count, kRowCount) * token_tile_count;
  int64_t load_count = problem.column_count / kValuesPerLoad;  // Per row.

  TEMPER_DEVICE void operator()(auto& thread) const {
    for_each_block_item(thread, item_count, [&](int64_t item) {
      const auto [row_tile, token_tile] = split_index(item, token_tile_count);
      compute_tile(thread, row_tile * kRowCount, token_tile * kTokenCount);
    });
  }

  // A tile that would extend beyond the last row starts earlier instead, and tokens beyond the last
  // one repeat it. Those extra sums are discarded.
  TEMPER_DEVICE void compute_tile(auto& thread, int64_t first_own_row, int64_t first_token) const {
    const int64_t first_row = min_value(first_own_row, problem.row_count - kRowCount);
    const auto* tile =
        reinterpret_cast<const Vec4<uint32_t>*>(problem.weights) + first_row * load_count;
    Vec4<uint32_t> weights[kRowCount] = {};
    const auto load_weights = [&](int64_t index) {
      if (index >= load_count) return;
      const Vec4<uint32_t>* source = tile + index;
      TEMPER_UNROLL
      for (int row = 0; row < kRowCount; ++row, source += load_count)
        weights[row] = thread.load_streaming(source);
    };

    load_weights(thread.get_index());
    if (thread.get_index() == 0 && load_count > kMaxThreadsPerBlock) {
      thread.prefetch(tile, static_cast<int>(min_value<int64_t>(load_count * kRowCount * 16,
                                                                kMaxPrefetchBytes)));
    }
    thread.wait_for_dependencies();

    float sums[kTokenCount * kRowCount] = {};
    for (int64_t index = thread.get_index(); index < load_count;) {
      TEMPER_UNROLL
      for (int offset = 0; offset < kValuesPerLoad; offset += 4) {
        Vec4<float> x[kTokenCount];
        TEMPER_UNROLL
        for (int i = 0; i < kTokenCount; ++i) {
          const int64_t token =
              i == 0 ? first_token : min_value(first_token + i, problem.token_count - 1);
          x[i] = load_pack<float, 4>(thread, problem.activations,
                                     (token * load_count + index) * kValuesPerLoad + offset);
        }
        accumulate(thread, weights, offset, x, sums);
      }
      index += thread.get_thread_count();
      load_weights(index);
    }
    Reduction::reduce(thread, sums, [&](int index, int /*lane*/, float sum) {
      const int64_t token = first_token + index / kRowCount;
      const int64_t row = first_row + index % kRowCount;
      if (token < problem.token_count && row >= first_own_row) {
        thread.store(problem.output + token * problem.row_count + row, sum);
      }
    });
  }

  // Adds to sums[token * kRowCount + row] the dot of x[token] with four values of weights[row],
  // from `offset` on.
  static TEMPER_DEVICE void accumulate(auto& thread, const Vec4<uint32_t> (&weights)[kRowCount],
                                       int offset, const Vec4<float> (&x)[kTokenCount],
                                       float (&sums)[kTokenCount * kRowCount]) {
    TEMPER_UNROLL
    for (int i = 0; i < 4 * kRowCount; ++i) {
      const float weight = unpack_float<Weight>(thread, weights[i / 4], offset + i % 4);
      TEMPER_UNROLL
      for (int token = 0; token < kTokenCount; ++token) {
        float& sum = sums[token * kRowCount + i / 4];
        sum = fmaf(weight, x[token].values[i % 4], sum);
      }
    }
  }
};

}  // namespace temper::gpu::kernels
