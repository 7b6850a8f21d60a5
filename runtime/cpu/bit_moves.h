// Packing only permutes the bits of a block and inverts some. So a format's scalar packer can be
// probed with one set bit at a time, and the resulting table applied to whole vectors of rows.
// Formats then need no SIMD code of their own, and packing runs at memory bandwidth.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace temper::cpu {

// An array in a panel, with one entry of 1, 2 or 4 bytes for each row.
struct PackedField {
  int offset;  // Unit: bytes per row.
  int bytes;
};

struct BitMoves {
  // The source is read in chunks of four words. The last chunk overlaps the previous one if
  // necessary.
  static constexpr int kChunkBytes = 16;
  static constexpr int kMaxBytes = 256;
  static constexpr size_t kMaxFields = 96;

  // XORs (source word << shift & mask) into a field. A negative shift is to the right.
  struct Move {
    int16_t word;
    int16_t shift;
    uint32_t mask;
  };
  struct Target {
    PackedField field;
    uint32_t initial_value;  // The field's value for an all-zero source.
    int32_t moves_end;
  };

  using PackRow = void (*)(const std::byte* source, std::byte* packed);
  // Derives the table of `pack`, which converts `bytes` bytes (at least one chunk) into a one-row
  // panel with `fields`.
  BitMoves(int bytes, std::span<const PackedField> fields, PackRow pack);

  int get_chunk_count() const { return (source_bytes + kChunkBytes - 1) / kChunkBytes; }
  int get_chunk_offset(int chunk) const {
    return chunk + 1 < get_chunk_count() ? chunk * kChunkBytes : source_bytes - kChunkBytes;
  }

  int source_bytes;
  int packed_bytes = 0;
  size_t target_count;
  std::array<Target, kMaxFields> targets{};
  std::array<Move, 512> moves{};
};

}  // namespace temper::cpu
