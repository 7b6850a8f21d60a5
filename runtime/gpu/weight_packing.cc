#include "runtime/gpu/weight_packing.h"

#include <array>
#include <cstring>

#include "runtime/gpu/kernels/packed_weights.h"
#include "runtime/graph/visit_type.h"

namespace temper::gpu {
namespace {

using kernels::BitField;
using kernels::kFragmentCount;
using kernels::kRowPairCount;
using kernels::kSliceSize;
using kernels::kTileRowCount;

template <class Block>
kernels::TileLayout get_layout(const TensorType& matrix) {
  return kernels::PackedLayout<Block>::make_tile_layout(matrix.shape[1] / kernels::kSubBlockSize);
}

// The packed words of one row pair of one slice.
template <class Block>
class SliceWords {
 public:
  using Layout = kernels::PackedLayout<Block>;

  // Adds `sub_block` (0 or 1) of `row` (0 or 1), which starts at `first_value` of `block`.
  void add_sub_block(const Block& block, int first_value, int row, int sub_block) {
#pragma GCC unroll 8
    for (int word = 0; word < kernels::kSubBlockWordCount; ++word) {
      const uint32_t codes = kernels::subtract_bias<Block::kCodeBias - Layout::kBias>(
          block.get_codes(first_value / 4 + word));
      const int step = 2 * sub_block + word / kFragmentCount;
      add_codes<Layout::kLowBits>(codes, 0, word % kFragmentCount, step, row);
      add_codes<Layout::kHighBits>(codes >> Layout::kLowBits, kFragmentCount * Layout::kLowBits,
                                   word % kFragmentCount, step, row);
    }
    add_f16_factor(block.scale, false, row, sub_block);
    if constexpr (Block::kHasMinimum) add_f16_factor(block.minimum, true, row, sub_block);
    if constexpr (Layout::kHasBlockFactors) {
      constexpr int kGroupCount = Layout::kGroupsPerSlice / 2;
      for (int index = 0; index < kGroupCount; ++index) {
        const int block_group = first_value / Block::kGroupSize + index;
        const int group = sub_block * kGroupCount + index;
        add_slice_factor(block.get_group_scale(block_group), false, row, group);
        if constexpr (Block::kHasMinimum) {
          add_slice_factor(-block.get_group_minimum(block_group), true, row, group);
        }
      }
    }
  }

  void store(kernels::SliceLocation<std::byte*> slice) const {
    for (int word = 0; word < std::ssize(codes_); word += 4) {
      std::memcpy(slice.codes + Layout::get_code_offset(word), &codes_[word], 16);
    }
    std::memcpy(slice.slice_factors, slice_factors_.data(), sizeof(slice_factors_));
    if constexpr (Layout::kHasBlockFactors) {
      std::memcpy(slice.block_factors, block_factors_.data(), sizeof(block_factors_));
    }
  }

 private:
  template <int kBits>
  void add_codes(uint32_t codes, int plane_start, int fragment, int step, int row) {
    if constexpr (kBits > 0) {
      const BitField field = Layout::get_code_field(kBits, step, row);
      codes_[plane_start + fragment * kBits + field.word] |=
          (codes & 0x01010101U * ((1U << kBits) - 1)) << field.shift;
    }
  }

  void add_slice_factor(int value, bool is_minimum, int row, int group) {
    const BitField field = Layout::get_slice_factor_field(is_minimum, row, group);
    slice_factors_[field.word] |=
        (static_cast<uint32_t>(value) & ((1U << Layout::kSliceFactorBits) - 1)) << field.shift;
  }

  void add_f16_factor(decltype(Block::scale) value, bool is_minimum, int row, int sub_block) {
    if constexpr (Layout::kHasBlockFactors) {
      const BitField field = Layout::get_block_factor_field(is_minimum, row);
      block_factors_[field.word] |= uint32_t{value.bits} << field.shift;
    } else {
      add_slice_factor(value.bits, is_minimum, row, sub_block);
    }
  }

  std::array<uint32_t, size_t{kFragmentCount} * Block::kCodeBits> codes_{};
  std::array<uint32_t, Layout::kSliceFactorWordCount> slice_factors_{};
  std::array<uint32_t, Layout::kBlockFactorWordCount> block_factors_{};
};

// Writes rows `first_row` and `first_row` + 8 of `matrix` to `tile`, as zeros if they do not exist.
template <class Block>
void pack_row_pair(const TensorType& matrix, const std::byte* rows, int64_t first_row,
                   std::byte* tile) {
  const auto layout = get_layout<Block>(matrix);
  const int64_t row_count = matrix.shape[0];
  const int64_t column_count = matrix.shape[1];
  std::array<Block, 2> blocks{};  // Copies, because `rows` need not be aligned.
  for (int64_t slice = 0; slice < layout.slice_count; ++slice) {
    SliceWords<Block> words;
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
      const int row = index % 2;
      const int sub_block = index / 2;
      const int64_t matrix_row = first_row + int64_t{row} * kRowPairCount;
      const int64_t column = slice * kSliceSize + int64_t{sub_block} * kernels::kSubBlockSize;
      if (matrix_row >= row_count || column >= column_count) continue;
      const auto first_value = static_cast<int>(column % Block::kBlockSize);
      if (first_value == 0) {
        const int64_t block_index = (matrix_row * column_count + column) / Block::kBlockSize;
        std::memcpy(&blocks[row], rows + block_index * sizeof(Block), sizeof(Block));
      }
      words.add_sub_block(blocks[row], first_value, row, sub_block);
    }
    const auto pair = static_cast<int>(first_row % kTileRowCount);
    words.store(kernels::PackedLayout<Block>::locate_slice(layout, tile, slice, pair));
  }
}

}  // namespace

size_t get_tile_bytes(const TensorType& matrix) {
  return visit_quantized(matrix.element, [&]<class Block>(std::type_identity<Block>) {
    return static_cast<size_t>(get_layout<Block>(matrix).tile_bytes);
  });
}

size_t get_packed_bytes(const TensorType& matrix) {
  if (is_float(matrix.element)) return matrix.get_size_bytes();
  return divide_rounding_up(matrix.shape[0], kTileRowCount) * get_tile_bytes(matrix);
}

void pack_tiles(const TensorType& matrix, const std::byte* rows, int64_t first_tile,
                std::span<std::byte> tiles) {
  const size_t tile_bytes = get_tile_bytes(matrix);
  visit_quantized(matrix.element, [&]<class Block>(std::type_identity<Block>) {
    int64_t first_row = first_tile * kTileRowCount;
    for (size_t offset = 0; offset < tiles.size(); offset += tile_bytes) {
      for (int pair = 0; pair < kRowPairCount; ++pair) {
        pack_row_pair<Block>(matrix, rows, first_row + pair, &tiles[offset]);
      }
      first_row += kTileRowCount;
    }
  });
}

}  // namespace temper::gpu
