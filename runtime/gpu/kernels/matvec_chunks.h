// The inner loop of FusedMatvec for each weight type.
//
// A chunk is the columns of a tile of 16 rows that a warp loads at once. Each struct here has
//
//   get_chunk_count(), get_tile_bytes()
//   load(thread, tile, row_count, chunk, registers)    of a tile with `row_count` rows or more
//   accumulate(thread, registers, chunk, sums)
//   reduce(thread, sums, store)    calls store(row of the tile, sum), and clears `sums`
#pragma once

#include "runtime/gpu/kernels/matvec.h"

namespace temper::gpu::kernels {

// Returns the sum over this lane and lane ^ `mask` of `upper` if the lane has that bit, and
// otherwise of `lower`.
TEMPER_DEVICE float reduce_pair(auto& thread, float lower, float upper, int mask) {
  const bool is_upper = (thread.get_index() & mask) != 0;
  return (is_upper ? upper : lower) + thread.shuffle_xor(is_upper ? lower : upper, mask);
}

// One token's activations in shared memory, from `offset` on: as f32, or quantized and padded to
// whole slices.
struct StagedInput {
  int offset;
  int width;

  constexpr int get_slice_count() const { return divide_rounding_up(width, kSliceSize); }
  constexpr SharedArray<float> get_values() const { return {offset, round_up(width, 8)}; }
  constexpr SharedArray<uint32_t> get_codes() const {
    return {offset, get_slice_count() * 2 * kSubBlockWordCount};
  }
  constexpr SharedArray<ActivationBlock::Scales> get_scales() const {
    return {get_codes().get_end_offset(), get_slice_count() * 2};
  }

  // Swaps adjacent vectors in every other group of eight, so that lanes that read every second
  // vector use different banks.
  static constexpr int get_value_index(int column) { return column ^ (column >> 3 & 4); }

  TEMPER_DEVICE void store_block(auto& thread, int index, const ActivationBlock& block) const {
    thread.store(get_scales(), index, block.scales);
    TEMPER_UNROLL
    for (int word = 0; word < kSubBlockWordCount; word += 4) {
      const uint32_t* codes = &block.codes[word];
      thread.store_vec4(get_codes(), index * kSubBlockWordCount + word,
                        {{codes[0], codes[1], codes[2], codes[3]}});
    }
  }

  TEMPER_DEVICE ActivationBlock load_block(auto& thread, int index) const {
    ActivationBlock block{thread.load(get_scales(), index)};
    TEMPER_UNROLL
    for (int word = 0; word < kSubBlockWordCount; word += 4) {
      const Vec4<uint32_t> codes = thread.load_vec4(get_codes(), index * kSubBlockWordCount + word);
      TEMPER_UNROLL
      for (int i = 0; i < 4; ++i) block.codes[word + i] = codes.values[i];
    }
    return block;
  }
};

// A chunk is four slices. Lane 8s + g takes row pair g of slice s.
template <class Block>
struct QuantizedChunks {
  static constexpr int kSliceCount = kWarpSize / kRowPairCount;
  using Matvec = QuantizedMatvec<Block>;
  using Registers = typename Matvec::Registers;
  using Sums = float[2];

  StagedInput input;
  TileLayout layout = Matvec::Layout::make_tile_layout(input.width / kSubBlockSize);

  constexpr int get_chunk_count() const {
    return divide_rounding_up(input.get_slice_count(), kSliceCount);
  }
  constexpr int get_tile_bytes() const { return static_cast<int>(layout.tile_bytes); }

  static TEMPER_DEVICE int get_slice(auto& thread, int chunk) {
    return chunk * kSliceCount + thread.get_index() % kWarpSize / kRowPairCount;
  }

  TEMPER_DEVICE void load(auto& thread, const std::byte* tile, int /*row_count*/, int chunk,
                          Registers& weights) const {
    const int slice = get_slice(thread, chunk);
    if (slice >= input.get_slice_count()) return;
    weights.load(thread, Matvec::Layout::locate_slice(layout, tile, slice,
                                                      thread.get_index() % kRowPairCount));
  }

  TEMPER_DEVICE void accumulate(auto& thread, const Registers& weights, int chunk,
                                Sums& sums) const {
    const int slice = get_slice(thread, chunk);
    if (slice >= input.get_slice_count()) return;
    Matvec::accumulate(thread, weights, 0, input.load_block(thread, 2 * slice), sums);
    Matvec::accumulate(thread, weights, 1, input.load_block(thread, 2 * slice + 1), sums);
  }

  static TEMPER_DEVICE void reduce(auto& thread, Sums& sums, auto store) {
    const int lane = thread.get_index() % kWarpSize;
    float sum = reduce_pair(thread, sums[0], sums[1], 16);
    sum += thread.shuffle_xor(sum, 8);
    if ((lane & 8) == 0) store(lane / 16 * kRowPairCount + lane % kRowPairCount, sum);
    sums[0] = sums[1] = 0;
  }
};

// A chunk is 256 bytes of each row. Lane 8r + p takes vectors p and p + 8 of rows r + 4i, so that
// eight lanes load one cache line and an activation serves four rows.
template <class Weight>
struct FloatChunks {
  static constexpr int kValuesPerLoad = 16 / sizeof(Weight);
  static constexpr int kRowCount = 4;
  static constexpr int kVectorCount = 2;
  struct Registers {
    Vec4<uint32_t> vectors[kVectorCount][kRowCount] = {};
  };
  using Sums = float[kRowCount];

  StagedInput input;

  constexpr int get_chunk_count() const {
    return divide_rounding_up(input.width, 8 * kVectorCount * kValuesPerLoad);
  }
  constexpr int get_row_bytes() const { return input.width * static_cast<int>(sizeof(Weight)); }
  constexpr int get_tile_bytes() const { return kTileRowCount * get_row_bytes(); }

  static TEMPER_DEVICE int get_column(auto& thread, int chunk, int vector) {
    return ((chunk * kVectorCount + vector) * 8 + thread.get_index() % 8) * kValuesPerLoad;
  }

  TEMPER_DEVICE void load(auto& thread, const std::byte* tile, int row_count, int chunk,
                          Registers& weights) const {
    TEMPER_UNROLL
    for (int i = 0; i < kVectorCount * kRowCount; ++i) {
      const int column = get_column(thread, chunk, i % kVectorCount);
      const int row = i / kVectorCount * 4 + thread.get_index() % kWarpSize / 8;
      if (column >= input.width || row >= row_count) continue;
      const int offset = row * get_row_bytes() + column * static_cast<int>(sizeof(Weight));
      weights.vectors[i % kVectorCount][i / kVectorCount] =
          thread.load_streaming(reinterpret_cast<const Vec4<uint32_t>*>(tile + offset));
    }
  }

  TEMPER_DEVICE void accumulate(auto& thread, const Registers& weights, int chunk,
                                Sums& sums) const {
    TEMPER_UNROLL
    for (int part = 0; part < kVectorCount * kValuesPerLoad; part += 4) {
      const int vector = part / kValuesPerLoad;
      const int offset = part % kValuesPerLoad;
      const int column = get_column(thread, chunk, vector);
      if (column >= input.width) continue;
      const Vec4<float> x =
          thread.load_vec4(input.get_values(), StagedInput::get_value_index(column + offset));
      TEMPER_UNROLL
      for (int i = 0; i < 4 * kRowCount; ++i) {
        const int row = i % kRowCount;
        const float weight =
            unpack_float<Weight>(thread, weights.vectors[vector][row], offset + i / kRowCount);
        sums[row] = fmaf(weight, x.values[i / kRowCount], sums[row]);
      }
    }
  }

  static TEMPER_DEVICE void reduce(auto& thread, Sums& sums, auto store) {
    const int lane = thread.get_index() % kWarpSize;
    const float even = reduce_pair(thread, sums[0], sums[2], 4);
    const float odd = reduce_pair(thread, sums[1], sums[3], 4);
    float sum = reduce_pair(thread, even, odd, 2);
    sum += thread.shuffle_xor(sum, 1);
    if (lane % 2 == 0) store(lane % 8 / 2 * 4 + lane / 8, sum);
    TEMPER_UNROLL
    for (float& value : sums) value = 0;
  }
};

}  // namespace temper::gpu::kernels
