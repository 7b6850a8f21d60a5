// The memory layout of one block from each row of a panel, for any block format.
//
// Every field is an array with one entry per row, so that a vector load reads that field of
// consecutive rows. Offsets and sizes here are in bytes per row: multiply them by the panel width.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {

inline constexpr int kSliceWords = kSliceSize / 4;

// A bit field of every code of a slice. A plane of b bits takes b words, and word w of the slice is
// in field w / b of each byte of stored word w % b.
struct BitPlane {
  int bits;
  int lowest_bit;  // Also the number of words that lower planes take.

  constexpr int get_stored_word(int word) const { return lowest_bit + word % bits; }
  constexpr int get_shift(int word) const { return word / bits * bits; }
  constexpr uint32_t get_mask() const { return 0x01010101U * ((1U << bits) - 1); }

  // These move this plane's bits of the codes of `word` into its stored word, and back.
  constexpr uint32_t insert(uint32_t codes, int word) const {
    return (codes >> lowest_bit & get_mask()) << get_shift(word);
  }
  constexpr uint32_t extract(uint32_t stored, int word) const {
    return (stored >> get_shift(word) & get_mask()) << lowest_bit;
  }
};

// Whether a group's scale and its minimum, which is stored negated, fit in four bits each.
template <class Block>
constexpr bool has_nibble_factors() {
  if constexpr (Block::kHasMinimum) {
    std::array<uint8_t, sizeof(Block)> ones{};
    ones.fill(0xff);
    const auto largest = std::bit_cast<Block>(ones);
    return largest.get_group_scale(0) == 15 && largest.get_group_minimum(0) == -15;
  }
  return false;
}

template <class Block>
struct PackedBlock {
  static constexpr int kSliceCount = Block::kBlockSize / kSliceSize;
  static constexpr int kGroupCount = Block::kBlockSize / Block::kGroupSize;
  static constexpr int kGroupsPerSlice = kGroupCount / kSliceCount;
  static constexpr bool kHasGroupScales = kGroupCount > 1;
  // If so, they share a byte, with the scale in its low half.
  static constexpr bool kHasNibbles = has_nibble_factors<Block>();

  // Each plane's width is a power of two. The high one may be empty.
  static constexpr int kLowBits = std::bit_floor(unsigned{Block::kCodeBits});
  static constexpr BitPlane kLow{kLowBits, 0};
  static constexpr BitPlane kHigh{Block::kCodeBits - kLowBits, kLowBits};

  static constexpr int64_t get_word_offset(int slice, int stored_word) {
    return int64_t{4} * (slice * Block::kCodeBits + stored_word);
  }
  using Scale = decltype(Block::scale);
  static constexpr int64_t kScaleOffset = get_word_offset(kSliceCount, 0);  // Scale
  static constexpr int64_t kMinimumOffset = kScaleOffset + sizeof(Scale);   // Scale
  static constexpr int64_t kGroupScalesOffset =
      kMinimumOffset + (Block::kHasMinimum ? 2 : 0);  // int8_t
  static constexpr int64_t kGroupMinimumsOffset =
      kGroupScalesOffset + (kHasGroupScales && !kHasNibbles ? kGroupCount : 0);
  static constexpr int64_t kBytes =
      kGroupMinimumsOffset + (kHasGroupScales && Block::kHasMinimum ? kGroupCount : 0);
};

}  // namespace temper::cpu
