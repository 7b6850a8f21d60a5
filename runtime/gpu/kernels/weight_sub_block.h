// Decodes packed weights of every block format into one representation, for kernels that are not
// specialized by format. A sub-block is 32 consecutive weights of a row and corresponds to one
// activation block.
#pragma once

#include "runtime/gpu/kernels/elements.h"
#include "runtime/gpu/kernels/packed_weights.h"

namespace temper::gpu::kernels {

// Quantized weights in the layout of packed_weights.h.
struct PackedMatrix {
  const std::byte* data;
  ElementType type;
  int64_t sub_block_count;  // Per row.
};

struct WeightSubBlock {
  uint32_t codes[kSubBlockWordCount];  // Signed bytes.
  SubBlockScales scales;
};

constexpr int get_signed_byte(uint32_t word, int byte) {
  return static_cast<int>(word << (24 - 8 * byte)) >> 24;
}

template <class Block>
TEMPER_DEVICE WeightSubBlock unpack_sub_block(auto& thread, PackedMatrix matrix, int64_t row,
                                              int64_t index) {
  const TileLayout layout = PackedLayout<Block>::make_tile_layout(matrix.sub_block_count);
  const std::byte* tile = matrix.data + row / kTileRowCount * layout.tile_bytes;
  const auto row_in_tile = static_cast<int>(row & (kTileRowCount - 1));
  const int row_in_pair = row_in_tile / kRowPairCount;
  const auto index_in_slice = static_cast<int>(index & 1);
  SliceRegisters<Block, kFragmentCount> slice;
  slice.load(thread, PackedLayout<Block>::locate_slice(layout, tile, index / 2,
                                                       row_in_tile % kRowPairCount));
  WeightSubBlock sub_block{.scales = slice.get_scales(thread, row_in_pair, index_in_slice)};
  TEMPER_UNROLL
  for (int word = 0; word < kSubBlockWordCount; ++word) {
    sub_block.codes[word] = subtract_bias<PackedLayout<Block>::kBias>(slice.get_codes(
        word % kFragmentCount, 2 * index_in_slice + word / kFragmentCount, row_in_pair));
  }
  return sub_block;
}

// Loads sub-block `index` of `row`. Rows r and r + 8 of a tile, and sub-blocks 2j and 2j + 1, are
// stored together, so a warp's loads coalesce when it covers 16 rows and two sub-blocks.
TEMPER_DEVICE WeightSubBlock load_sub_block(auto& thread, PackedMatrix matrix, int64_t row,
                                            int64_t index) {
  WeightSubBlock sub_block{};
  visit_element_type(matrix.type, [&]<class T>(std::type_identity<T>) {
    if constexpr (WeightBlock<T>) sub_block = unpack_sub_block<T>(thread, matrix, row, index);
  });
  return sub_block;
}

// Returns weights 4 * `word` to 4 * `word` + 3 of `sub_block`, each rounded once.
TEMPER_DEVICE Vec4<float> dequantize_word(const WeightSubBlock& sub_block, int word) {
  const int half = word / 4;
  const SubBlockScales& scales = sub_block.scales;
  const float offset = scales.minimum * static_cast<float>(scales.half_minimums[half]);
  Vec4<float> weights;
  TEMPER_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int code = scales.half_scales[half] * get_signed_byte(sub_block.codes[word], i);
    weights.values[i] = fmaf(scales.scale, static_cast<float>(code), offset);
  }
  return weights;
}

}  // namespace temper::gpu::kernels
