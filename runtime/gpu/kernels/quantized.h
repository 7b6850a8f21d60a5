// Matmuls of quantized weights and 8-bit activations. The integer dot of each sub-block is exact.
#pragma once

#include "runtime/base/arithmetic.h"
#include "runtime/gpu/kernels/thread_group.h"
#include "runtime/gpu/kernels/weight_sub_block.h"
#include "runtime/graph/blocks/q8_activation.h"

namespace temper::gpu::kernels {

// A Q8Activation as aligned 32-bit words.
struct alignas(8) ActivationBlock {
  struct alignas(8) Scales {
    float scale;
    int16_t half_sums[2];
  };

  Scales scales;
  uint32_t codes[kSubBlockWordCount];
};
static_assert(sizeof(ActivationBlock) == sizeof(blocks::Q8Activation));
static_assert(offsetof(ActivationBlock, codes) == offsetof(blocks::Q8Activation, values));

// output[token, row] = activations[token] . weights[row]
struct QuantizedMatmulProblem {
  const ActivationBlock* activations;
  PackedMatrix weights;
  float* output;
  int64_t token_count;
  int64_t row_count;
};

// Returns `sum` plus the dot of one sub-block, given the integer dots of its two halves.
TEMPER_DEVICE float accumulate_sub_block(float sum, SubBlockScales weights,
                                         ActivationBlock::Scales activations, int first_dot,
                                         int second_dot) {
  const int scaled = weights.half_scales[0] * first_dot + weights.half_scales[1] * second_dot;
  const int minimum_sum = weights.half_minimums[0] * activations.half_sums[0] +
                          weights.half_minimums[1] * activations.half_sums[1];
  const float sub_block_sum = fmaf(weights.scale, static_cast<float>(scaled),
                                   weights.minimum * static_cast<float>(minimum_sum));
  return fmaf(activations.scale, sub_block_sum, sum);
}

// One thread group per output, whose threads process one sub-block at a time. Adjacent groups share
// a weight row, so a few tokens read the matrix once.
struct GroupQuantizedMatvec {
  static constexpr int kMinSmVersion = 0;

  QuantizedMatmulProblem problem;
  ThreadGroups groups;

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, problem.token_count * problem.row_count,
                    [&](int64_t item, int thread_rank, bool is_active) {
                      const int64_t token = item % problem.token_count;
                      const int64_t row = item / problem.token_count;
                      const float sum = groups.reduce_sum(
                          thread, is_active ? multiply_row(thread, token, row, thread_rank) : 0);
                      if (is_active && thread_rank == 0)
                        thread.store(problem.output + token * problem.row_count + row, sum);
                    });
  }

  // Returns the share of the thread `thread_rank` of the product of `token` and `row`.
  TEMPER_DEVICE float multiply_row(auto& thread, int64_t token, int64_t row,
                                   int thread_rank) const {
    float sum = 0;
    for (int64_t i = thread_rank; i < problem.weights.sub_block_count; i += groups.size) {
      const WeightSubBlock sub_block = load_sub_block(thread, problem.weights, row, i);
      const ActivationBlock x =
          thread.load(problem.activations + token * problem.weights.sub_block_count + i);
      int dots[2] = {};
      TEMPER_UNROLL
      for (int word = 0; word < kSubBlockWordCount; ++word) {
        dots[word / 4] = accumulate_byte_dot(sub_block.codes[word], x.codes[word], dots[word / 4]);
      }
      sum = accumulate_sub_block(sum, sub_block.scales, x.scales, dots[0], dots[1]);
    }
    return sum;
  }

  static TEMPER_DEVICE int accumulate_byte_dot(uint32_t left, uint32_t right, int sum) {
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) sum += get_signed_byte(left, i) * get_signed_byte(right, i);
    return sum;
  }
};

// Sixteen weight rows and eight tokens in shared memory, with the offsets of the first word of a
// half sub-block. An atom gives lane 4g + t the dots of rows g and g + 8 with tokens 2t and 2t + 1,
// in row-major order.
struct CodePanels {
  static constexpr int kSubBlockCount = 4;
  // With this padding, four words of each of eight rows occupy 32 different banks.
  static constexpr int kPitch = kSubBlockCount * kSubBlockWordCount + 4;

  SharedArray<uint32_t> words;
  int weight_offset;
  int token_offset;
};

struct Dp4aAtom {
  static constexpr int kMinSmVersion = 61;

  static TEMPER_DEVICE void multiply(auto& thread, CodePanels panels, int (&dots)[4]) {
    const int lane = thread.get_index() % kWarpSize;
    TEMPER_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8;
      const int token = lane % 4 * 2 + i % 2;
      const auto a =
          thread.load_vec4(panels.words, panels.weight_offset + row * CodePanels::kPitch);
      const auto b =
          thread.load_vec4(panels.words, panels.token_offset + token * CodePanels::kPitch);
      TEMPER_UNROLL
      for (int word = 0; word < 4; ++word)
        dots[i] = thread.dp4a(a.values[word], b.values[word], dots[i]);
    }
  }
};

struct TuringInt8Atom {
  using Shape = M8n8k16S8;
  static constexpr int kMinSmVersion = Shape::kMinSmVersion;

  static TEMPER_DEVICE void multiply(auto& thread, CodePanels panels, int (&dots)[4]) {
    const int lane_offset =
        thread.get_index() % kWarpSize / 4 * CodePanels::kPitch + thread.get_index() % 4;
    const uint32_t a[] = {
        thread.load(panels.words, panels.weight_offset + lane_offset),
        thread.load(panels.words, panels.weight_offset + lane_offset + 8 * CodePanels::kPitch)};
    const uint32_t b[] = {thread.load(panels.words, panels.token_offset + lane_offset)};
    thread.mma(Shape{}, a, b, dots);
    thread.mma(Shape{}, a + 1, b, dots + 2);
  }
};

// A block of four warps computes 64 rows for 32 tokens. Each step decodes four sub-blocks per row
// into shared memory as signed bytes, so the decoding cost is shared by the 32 tokens.
template <class Atom>
struct TiledQuantizedMatmul {
  static constexpr int kMinSmVersion = Atom::kMinSmVersion;
  static constexpr int kThreadCount = 4 * kWarpSize;
  static constexpr int kRowCount = 64;
  static constexpr int kTokenCount = 32;
  static constexpr int kSubBlockCount = CodePanels::kSubBlockCount;

  // The codes of the weight rows, followed by those of the tokens.
  static constexpr SharedArray<uint32_t> get_codes() {
    return {0, (kRowCount + kTokenCount) * CodePanels::kPitch};
  }
  static constexpr SharedArray<SubBlockScales> get_row_scales() {
    return {get_codes().get_end_offset(), kRowCount * kSubBlockCount};
  }
  static constexpr SharedArray<ActivationBlock::Scales> get_token_scales() {
    return {get_row_scales().get_end_offset(), kTokenCount * kSubBlockCount};
  }
  static constexpr int get_shared_bytes() { return get_token_scales().get_end_offset(); }

  struct Tile {
    int64_t row;
    int64_t token;
    int row_count;
    int token_count;
  };
  using Sums = float[kTokenCount / 8][4];

  QuantizedMatmulProblem problem;

  constexpr int64_t get_token_tile_count() const {
    return divide_rounding_up(problem.token_count, kTokenCount);
  }
  constexpr int64_t get_tile_count() const {
    return divide_rounding_up(problem.row_count, kRowCount) * get_token_tile_count();
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    for (int64_t index = thread.get_block_index(); index < get_tile_count();
         index += thread.get_block_count()) {
      Tile tile{index / get_token_tile_count() * kRowCount,
                index % get_token_tile_count() * kTokenCount};
      tile.row_count =
          static_cast<int>(min_value<int64_t>(problem.row_count - tile.row, kRowCount));
      tile.token_count =
          static_cast<int>(min_value<int64_t>(problem.token_count - tile.token, kTokenCount));
      const bool has_outputs = thread.get_index() / kWarpSize * 16 < tile.row_count;
      Sums sums = {};
      for (int64_t first = 0; first < problem.weights.sub_block_count; first += kSubBlockCount) {
        const int sub_block_count = static_cast<int>(
            min_value<int64_t>(problem.weights.sub_block_count - first, kSubBlockCount));
        load_tile(thread, tile, first, sub_block_count);
        thread.barrier();
        for (int sub_block = 0; has_outputs && sub_block < sub_block_count; ++sub_block)
          multiply(thread, tile, sub_block, sums);
        thread.barrier();
      }
      store_tile(thread, tile, sums);
    }
  }

  static constexpr int get_row(int thread, int sum) {
    return thread / kWarpSize * 16 + thread % kWarpSize / 4 + sum / 2 * 8;
  }
  static constexpr int get_token(int thread, int group, int sum) {
    return group * 8 + thread % 4 * 2 + sum % 2;
  }

  // Copies `sub_block_count` sub-blocks of each row and token, from index `first`, to shared
  // memory. Padding rows that an atom reads are zero.
  TEMPER_DEVICE void load_tile(auto& thread, Tile tile, int64_t first, int sub_block_count) const {
    const auto store_codes = [&](int tile_row, int sub_block,
                                 const uint32_t(&words)[kSubBlockWordCount]) {
      TEMPER_UNROLL
      for (int i = 0; i < kSubBlockWordCount; ++i) {
        thread.store(get_codes(),
                     tile_row * CodePanels::kPitch + sub_block * kSubBlockWordCount + i, words[i]);
      }
    };
    for_each_in_block(thread, round_up(tile.row_count, 16) * kSubBlockCount, [&](int item) {
      const int row = item / kSubBlockCount;
      if (item % kSubBlockCount >= sub_block_count) return;
      const int64_t index = first + item % kSubBlockCount;
      const WeightSubBlock sub_block =
          row < tile.row_count ? load_sub_block(thread, problem.weights, tile.row + row, index)
                               : WeightSubBlock{};
      store_codes(row, item % kSubBlockCount, sub_block.codes);
      thread.store(get_row_scales(), item, sub_block.scales);
    });
    for_each_in_block(thread, round_up(tile.token_count, 8) * kSubBlockCount, [&](int item) {
      const int token = item / kSubBlockCount;
      if (item % kSubBlockCount >= sub_block_count) return;
      const int64_t index =
          (tile.token + token) * problem.weights.sub_block_count + first + item % kSubBlockCount;
      ActivationBlock x{};
      if (token < tile.token_count) x = thread.load(problem.activations + index);
      store_codes(kRowCount + token, item % kSubBlockCount, x.codes);
      thread.store(get_token_scales(), item, x.scales);
    });
  }

  static TEMPER_DEVICE void multiply(auto& thread, Tile tile, int sub_block, Sums& sums) {
    const int thread_index = thread.get_index();
    const SubBlockScales weight_scales[] = {
        thread.load(get_row_scales(), get_row(thread_index, 0) * kSubBlockCount + sub_block),
        thread.load(get_row_scales(), get_row(thread_index, 2) * kSubBlockCount + sub_block)};
    TEMPER_UNROLL
    for (int group = 0; group < kTokenCount / 8; ++group) {
      if (group * 8 >= tile.token_count) break;
      int dots[2][4] = {};
      TEMPER_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int word = sub_block * kSubBlockWordCount + half * 4;
        const CodePanels panels{get_codes(),
                                thread_index / kWarpSize * 16 * CodePanels::kPitch + word,
                                (kRowCount + group * 8) * CodePanels::kPitch + word};
        Atom::multiply(thread, panels, dots[half]);
      }
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto token = thread.load(
            get_token_scales(), get_token(thread_index, group, i) * kSubBlockCount + sub_block);
        sums[group][i] = accumulate_sub_block(sums[group][i], weight_scales[i / 2], token,
                                              dots[0][i], dots[1][i]);
      }
    }
  }

  TEMPER_DEVICE void store_tile(auto& thread, Tile tile, const Sums& sums) const {
    TEMPER_UNROLL
    for (int i = 0; i < kTokenCount / 2; ++i) {
      const int row = get_row(thread.get_index(), i % 4);
      const int token = get_token(thread.get_index(), i / 4, i % 4);
      if (row >= tile.row_count || token >= tile.token_count) continue;
      thread.store(problem.output + (tile.token + token) * problem.row_count + tile.row + row,
                   sums[i / 4][i % 4]);
    }
  }
};

using Dp4aMatmul = TiledQuantizedMatmul<Dp4aAtom>;
using TuringInt8Matmul = TiledQuantizedMatmul<TuringInt8Atom>;

}  // namespace temper::gpu::kernels
