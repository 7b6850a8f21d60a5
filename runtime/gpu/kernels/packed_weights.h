// The layout of quantized weights in GPU memory, derived for each format from its block traits.
//
// A matrix is a sequence of tiles of 16 rows. A tile is divided into slices of 64 columns, and a
// slice into 8 row pairs (rows g and g + 8). Rows and columns are padded with zeros. A tile stores
//
//   codes          [slice][kCodeBits][pair]   16 bytes each
//   slice factors  [slice][pair]              4, 8 or 16 bytes each
//   block factors  [slice / 4][pair]          4 or 8 bytes each; only for blocks of 256 values
//
// The codes of a row pair are four fragments. Fragment t has columns 16 * step + 4 * t to + 3 for
// steps 0 to 3, which is the left operand of lane 4g + t in mma.m16n8k16. A dp4a kernel takes all
// four fragments in one thread instead. Either way a warp's loads cover complete 32-byte sectors.
// Codes are split into a low and a high bit plane, whose widths are powers of two.
#pragma once

#include <bit>
#include <cstddef>

#include "runtime/base/arithmetic.h"
#include "runtime/gpu/kernels/device_intrinsics.h"
#include "runtime/graph/blocks/block.h"

namespace temper::gpu::kernels {

inline constexpr int kSubBlockSize = 32;  // The weights that one activation block multiplies.
inline constexpr int kSubBlockWordCount = 8;
inline constexpr int kTileRowCount = 16;
inline constexpr int kRowPairCount = 8;
inline constexpr int kSliceSize = 64;
inline constexpr int kFragmentCount = 4;
// How far a block prefetches ahead of its loads. All resident blocks together then fit in L2.
inline constexpr int kPrefetchSliceCount = 64;

constexpr int64_t get_slice_count(int64_t sub_block_count) { return (sub_block_count + 1) / 2; }

// weight = scale * half_scales[half] * code + minimum * half_minimums[half]
struct alignas(16) SubBlockScales {
  float scale;
  float minimum;
  int16_t half_scales[2];
  int16_t half_minimums[2];
};

// Subtracts kBias from each byte of `codes`, with no borrow between bytes.
template <int kBias>
constexpr uint32_t subtract_bias(uint32_t codes) {
  if (kBias == 0) return codes;
  return ((codes & 0x7f7f7f7fU) + (128U - kBias) * 0x01010101U) ^ (~codes & 0x80808080U);
}

// Byte i of the result is the byte of `high`:`low` whose index is in bits 4i to 4i + 2 of
// `selector`.
TEMPER_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= static_cast<uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
#endif
}

// Four consecutive levels of a codebook, as signed bytes.
template <class Block, int kFirstCode>
inline constexpr uint32_t kLevelWord = [] {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= uint32_t{static_cast<uint8_t>(Block::get_level(kFirstCode + i))} << 8 * i;
  return word;
}();

// Replaces the code in each byte of `codes` by its level, as a signed byte.
template <class Block>
TEMPER_DEVICE uint32_t look_up_levels(uint32_t codes) {
  const uint32_t nibbles = permute_bytes(codes | codes >> 4, 0, 0x4420);
  const uint32_t selector = nibbles & 0x7777;
  return permute_bytes(permute_bytes(kLevelWord<Block, 0>, kLevelWord<Block, 4>, selector),
                       permute_bytes(kLevelWord<Block, 8>, kLevelWord<Block, 12>, selector),
                       0x3210 | (nibbles & 0x8888) >> 1);
}

// Returns words[index] by comparisons, because a run-time index would move `words` to local memory.
template <int kCount>
TEMPER_DEVICE uint32_t select_word(const uint32_t* words, int index) {
  uint32_t word = words[0];
  TEMPER_UNROLL
  for (int i = 1; i < kCount; ++i) word = index == i ? words[i] : word;
  return word;
}

// The location of a bit field in an array of 32-bit words.
struct BitField {
  int word;
  int shift;
};

// The sizes of one matrix's tiles, which PackedLayout::make_tile_layout() computes.
struct TileLayout {
  int64_t slice_count;
  int64_t slice_factor_offset;
  int64_t block_factor_offset;
  int64_t tile_bytes;
};

// The addresses of the three parts of a slice.
template <class Address>
struct SliceLocation {
  Address codes;
  Address slice_factors;
  Address block_factors;
};

template <class Block>
struct PackedLayout {
  static constexpr bool kHasBlockFactors = Block::kBlockSize > kSliceSize;
  static constexpr int kSlicesPerBlock = max_value(Block::kBlockSize / kSliceSize, 1);
  static constexpr int kGroupsPerSlice = kSliceSize / Block::kGroupSize;

  static constexpr int kLowBits = std::bit_floor(unsigned{Block::kCodeBits});
  static constexpr int kHighBits = Block::kCodeBits - kLowBits;
  // 8-bit codes are stored signed, so that every stored code is a valid signed byte.
  static constexpr int kBias = Block::kCodeBits == 8 ? 0 : Block::kCodeBias;

  // Slice factors are the scales and minimums of 32-value blocks, or the integer scales and
  // negated minimums of the groups of larger blocks. Block factors are the latter's f16 values.
  static constexpr int kFactorKindCount = Block::kHasMinimum ? 2 : 1;
  static constexpr int kSliceFactorWordCount =
      kHasBlockFactors ? min_value(kFactorKindCount * kGroupsPerSlice / 2, 2)
                       : kFactorKindCount * int{sizeof(Block::scale)};
  static constexpr int kSliceFactorBits =
      kSliceFactorWordCount * 32 / (kFactorKindCount * 2 * kGroupsPerSlice);
  static constexpr int kBlockFactorWordCount = kFactorKindCount;

  static constexpr int kUnitBytes = kRowPairCount * 16;
  static constexpr int kCodeBytes = Block::kCodeBits * kUnitBytes;  // Per slice.
  static constexpr int kSliceFactorBytes = kRowPairCount * kSliceFactorWordCount * 4;
  static constexpr int kBlockFactorBytes =
      kHasBlockFactors ? kRowPairCount * kBlockFactorWordCount * 4 : 0;

  static constexpr TileLayout make_tile_layout(int64_t sub_block_count) {
    const int64_t slice_count = get_slice_count(sub_block_count);
    const int64_t block_factor_offset = slice_count * (kCodeBytes + kSliceFactorBytes);
    return {slice_count, slice_count * kCodeBytes, block_factor_offset,
            block_factor_offset + slice_count / kSlicesPerBlock * kBlockFactorBytes};
  }

  // Returns the location of row pair `pair` of `slice`, in the tile at `tile`.
  template <class Address>
  static constexpr SliceLocation<Address> locate_slice(const TileLayout& layout, Address tile,
                                                       int64_t slice, int pair) {
    const int codes = pair * 16;
    const int slice_factors = pair * kSliceFactorWordCount * 4;
    const int block_factors = pair * kBlockFactorWordCount * 4;
    return skip_slices<Address>({tile + codes, tile + layout.slice_factor_offset + slice_factors,
                                 tile + layout.block_factor_offset + block_factors},
                                slice);
  }

  // `count` must be a multiple of 4, unless `location` is the first slice of a block.
  template <class Address>
  static constexpr SliceLocation<Address> skip_slices(SliceLocation<Address> location,
                                                      int64_t count) {
    const auto block_count = static_cast<int64_t>(static_cast<uint64_t>(count) / kSlicesPerBlock);
    return {location.codes + count * kCodeBytes, location.slice_factors + count * kSliceFactorBytes,
            location.block_factors + block_count * kBlockFactorBytes};
  }

  // Returns the offset of `word` in a row pair's codes. The high plane follows the low plane.
  static constexpr int get_code_offset(int word) { return word / 4 * kUnitBytes + word % 4 * 4; }

  // Prefetches at most `count` slices of `tile`, from `first` on. Both are multiples of 4.
  static TEMPER_DEVICE void prefetch_slices(auto& thread, const TileLayout& layout,
                                            const std::byte* tile, int64_t first, int count) {
    if (first >= layout.slice_count) return;
    const auto size = static_cast<int>(min_value<int64_t>(layout.slice_count - first, count));
    const auto location = locate_slice(layout, tile, first, 0);
    thread.prefetch(location.codes, size * kCodeBytes);
    thread.prefetch(location.slice_factors, size * kSliceFactorBytes);
    if constexpr (kHasBlockFactors) {
      thread.prefetch(location.block_factors, size / kSlicesPerBlock * kBlockFactorBytes);
    }
  }

  // These locate fields. `row` is 0 or 1, within a pair. Code fields repeat in each byte of a word,
  // and their word index is relative to one fragment of a plane of `plane_bits`.
  static constexpr BitField get_code_field(int plane_bits, int step, int row) {
    const int bit = (2 * step + row) * plane_bits;
    return {bit / 8, bit % 8};
  }
  static constexpr BitField get_slice_factor_field(bool is_minimum, int row, int group) {
    const int bit = (((is_minimum ? 2 : 0) + row) * kGroupsPerSlice + group) * kSliceFactorBits;
    return {bit / 32, bit % 32};
  }
  static constexpr BitField get_block_factor_field(bool is_minimum, int row) {
    return {is_minimum ? 1 : 0, 16 * row};
  }
};

// kCount consecutive fragments of one row pair of one slice, with that pair's factors.
template <class Block, int kCount>
class SliceRegisters {
 public:
  using Layout = PackedLayout<Block>;

  // Loads the fragments from `first_fragment` on, with the widest loads that their size allows.
  // Without `loads_block_factors`, it keeps those of the previous slice, which is in the same
  // block.
  TEMPER_DEVICE void load(auto& thread, SliceLocation<const std::byte*> slice,
                          int first_fragment = 0, bool loads_block_factors = true) {
    load_plane<kCount * kLowBits>(thread, slice.codes, first_fragment * kLowBits, low_);
    if constexpr (kHighBits > 0) {
      const int first_word = kFragmentCount * kLowBits + first_fragment * kHighBits;
      load_plane<kCount * kHighBits>(thread, slice.codes, first_word, high_);
    }
    load_words<Layout::kSliceFactorWordCount>(thread, slice.slice_factors, slice_factors_);
    if constexpr (Layout::kHasBlockFactors) {
      if (!loads_block_factors) return;
      load_words<Layout::kBlockFactorWordCount>(thread, slice.block_factors, block_factors_);
    }
  }

  // Returns four codes, one per byte, from which Layout::kBias has yet to be subtracted. For a
  // codebook they are its levels, as signed bytes.
  TEMPER_DEVICE uint32_t get_codes(int fragment, int step, int row) const {
    uint32_t codes = get_plane_codes<kLowBits>(&low_[fragment * kLowBits], step, row);
    if constexpr (kHighBits > 0) {
      codes |= get_plane_codes<kHighBits>(&high_[fragment * kHighBits], step, row) << kLowBits;
    }
    if constexpr (Block::kHasCodebook) codes = look_up_levels<Block>(codes);
    return codes;
  }

  // Returns the block's scale or minimum of `row` in `sub_block` (0 or 1) of the slice.
  TEMPER_DEVICE float get_f16_factor(auto& thread, bool is_minimum, int row, int sub_block) const {
    const BitField field = Layout::get_block_factor_field(is_minimum, row);
    const uint32_t bits = Layout::kHasBlockFactors ? block_factors_[field.word] >> field.shift
                                                   : get_slice_factor(is_minimum, row, sub_block);
    if constexpr (std::is_same_v<decltype(Block::scale), PowerOfTwoScale>) {
      return to_float(PowerOfTwoScale{static_cast<uint8_t>(bits)});
    } else {
      return thread.f16_to_f32(Float16{static_cast<uint16_t>(bits)});
    }
  }

  // Returns the integer that multiplies that scale or minimum in `group` of the slice.
  TEMPER_DEVICE int get_group_factor(bool is_minimum, int row, int group) const {
    if (!Layout::kHasBlockFactors) return 1;
    const uint32_t bits = get_slice_factor(is_minimum, row, group);
    if (!Block::kHasMinimum) return static_cast<int>(bits << 24) >> 24;
    const auto magnitude = static_cast<int>(bits & ((1U << Layout::kSliceFactorBits) - 1));
    return is_minimum ? -magnitude : magnitude;
  }

  // Returns the scales of `row` in `sub_block` (0 or 1) of the slice.
  TEMPER_DEVICE SubBlockScales get_scales(auto& thread, int row, int sub_block) const {
    SubBlockScales scales{.scale = get_f16_factor(thread, false, row, sub_block)};
    if constexpr (Block::kHasMinimum) scales.minimum = get_f16_factor(thread, true, row, sub_block);
    TEMPER_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int group = (2 * sub_block + half) * Layout::kGroupsPerSlice / 4;
      scales.half_scales[half] = static_cast<int16_t>(get_group_factor(false, row, group));
      if constexpr (Block::kHasMinimum) {
        scales.half_minimums[half] = static_cast<int16_t>(get_group_factor(true, row, group));
      }
    }
    return scales;
  }

 private:
  static constexpr int kLowBits = Layout::kLowBits;
  static constexpr int kHighBits = Layout::kHighBits;

  template <int kWordCount>
  static TEMPER_DEVICE void load_words(auto& thread, const std::byte* address, uint32_t* words) {
    const auto pack =
        thread.load_streaming(reinterpret_cast<const Pack<uint32_t, kWordCount>*>(address));
    TEMPER_UNROLL
    for (int i = 0; i < kWordCount; ++i) words[i] = pack.values[i];
  }

  template <int kWordCount>
  static TEMPER_DEVICE void load_plane(auto& thread, const std::byte* codes, int first_word,
                                       uint32_t* words) {
    TEMPER_UNROLL
    for (int word = 0; word < kWordCount; word += 4) {
      load_words<min_value(kWordCount, 4)>(
          thread, codes + Layout::get_code_offset(first_word + word), words + word);
    }
  }

  template <int kBits>
  static TEMPER_DEVICE uint32_t get_plane_codes(const uint32_t* words, int step, int row) {
    const BitField field = Layout::get_code_field(kBits, step, row);
    return select_word<kBits>(words, field.word) >> field.shift & 0x01010101U * ((1U << kBits) - 1);
  }

  // The field is in the low bits of the result, which is not masked.
  TEMPER_DEVICE uint32_t get_slice_factor(bool is_minimum, int row, int group) const {
    const BitField field = Layout::get_slice_factor_field(is_minimum, row, group);
    return select_word<Layout::kSliceFactorWordCount>(slice_factors_, field.word) >> field.shift;
  }

  uint32_t low_[kCount * kLowBits] = {};
  uint32_t high_[max_value(kCount * kHighBits, 1)] = {};
  uint32_t slice_factors_[Layout::kSliceFactorWordCount] = {};
  uint32_t block_factors_[Layout::kBlockFactorWordCount] = {};
};

}  // namespace temper::gpu::kernels
