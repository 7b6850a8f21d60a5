#include "runtime/cpu/bit_moves.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace temper::cpu {
namespace {

using Bytes = std::array<std::byte, BitMoves::kMaxBytes>;

uint32_t read_field(const Bytes& packed, PackedField field) {
  uint32_t value = 0;
  std::memcpy(&value, &packed[field.offset], field.bytes);
  return value;
}

}  // namespace

BitMoves::BitMoves(int bytes, std::span<const PackedField> fields, PackRow pack)
    : source_bytes(bytes), target_count(fields.size()) {
  Bytes source{};
  Bytes packed_zeros{};
  pack(source.data(), packed_zeros.data());
  for (size_t index = 0; index < fields.size(); ++index) {
    targets.at(index) = {fields[index], read_field(packed_zeros, fields[index])};
    packed_bytes += fields[index].bytes;
  }

  // Moves are kept sorted by target.
  const auto add = [&](size_t target, const Move& move) {
    const auto first = moves.begin() + (target == 0 ? 0 : targets[target - 1].moves_end);
    const auto end = moves.begin() + targets[target].moves_end;
    const auto same = std::find_if(first, end, [&](const Move& other) {
      return other.word == move.word && other.shift == move.shift;
    });
    if (same != end) {
      same->mask |= move.mask;
      return;
    }
    const int32_t count = targets[target_count - 1].moves_end;
    moves.at(count) = move;
    std::rotate(end, moves.begin() + count, moves.begin() + count + 1);
    for (; target < target_count; ++target) ++targets[target].moves_end;
  };

  for (int bit = 0; bit < 8 * bytes; ++bit) {
    Bytes packed{};
    source[bit / 8] = std::byte{1} << bit % 8;
    pack(source.data(), packed.data());
    source[bit / 8] = {};
    const int chunk =
        bit / 8 >= bytes - kChunkBytes ? get_chunk_count() - 1 : bit / 8 / kChunkBytes;
    const int source_bit = bit + 8 * (chunk * kChunkBytes - get_chunk_offset(chunk));
    for (size_t target = 0; target < target_count; ++target) {
      uint32_t changed = read_field(packed, fields[target]) ^ targets[target].initial_value;
      for (; changed != 0; changed &= changed - 1) {
        const int to = std::countr_zero(changed);
        add(target, {static_cast<int16_t>(source_bit / 32),
                     static_cast<int16_t>(to - source_bit % 32), uint32_t{1} << to});
      }
    }
  }
}

}  // namespace temper::cpu
