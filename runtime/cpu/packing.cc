#include "runtime/cpu/packing.h"

#include <cstring>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/packed_block.h"
#include "runtime/graph/visit_type.h"

namespace temper::cpu {
namespace {

using PanelLane = PackedLayout::PanelLane;

template <class T>
T load_unaligned(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// Returns a row's entry in the field at `offset`, which is in bytes per row.
template <class T>
T load_field(const std::byte* panel, int64_t offset, PanelLane position) {
  return load_unaligned<T>(panel + offset * position.lane_count + position.lane * sizeof(T));
}

template <class T>
void store_field(T value, int64_t offset, PanelLane position, std::byte* panel) {
  std::memcpy(panel + offset * position.lane_count + position.lane * sizeof(T), &value, sizeof(T));
}

template <class T>
void pack_floats(const std::byte* row, int64_t count, PanelLane position, std::byte* panel) {
  constexpr int64_t kBytes = sizeof(T);
  for (int64_t offset = 0; offset < count * kBytes; offset += kBytes) {
    store_field(load_unaligned<T>(row + offset), offset, position, panel);
  }
}

template <class T>
void unpack_floats(const std::byte* panel, int64_t count, PanelLane position, float* row) {
  for (int64_t index = 0; index < count; ++index) {
    row[index] = to_float(load_field<T>(panel, index * sizeof(T), position));
  }
}

// Fully unrolled, so that every shift and address is a constant.
template <class Block>
void pack_codes(const Block& block, PanelLane position, std::byte* to) {
  using Packed = PackedBlock<Block>;
#pragma GCC unroll 8
  for (int slice = 0; slice < Packed::kSliceCount; ++slice) {
    uint32_t stored[Block::kCodeBits] = {};
#pragma GCC unroll 8
    for (int word = 0; word < kSliceWords; ++word) {
      const uint32_t codes = block.get_codes(slice * kSliceWords + word);
      stored[Packed::kLow.get_stored_word(word)] |= Packed::kLow.insert(codes, word);
      if constexpr (Packed::kHigh.bits > 0) {
        stored[Packed::kHigh.get_stored_word(word)] |= Packed::kHigh.insert(codes, word);
      }
    }
#pragma GCC unroll 8
    for (int word = 0; word < Block::kCodeBits; ++word) {
      store_field(stored[word], Packed::get_word_offset(slice, word), position, to);
    }
  }
}

template <class Block>
void pack_blocks(const std::byte* row, int64_t count, PanelLane position, std::byte* panel) {
  using Packed = PackedBlock<Block>;
  for (int64_t index = 0; index < count; ++index) {
    const auto block = load_unaligned<Block>(row + index * sizeof(Block));
    std::byte* to = panel + index * Packed::kBytes * position.lane_count;
    pack_codes(block, position, to);
    store_field(block.scale, Packed::kScaleOffset, position, to);
    if constexpr (Block::kHasMinimum)
      store_field(block.minimum, Packed::kMinimumOffset, position, to);
    if constexpr (Packed::kHasGroupScales) {
#pragma GCC unroll 16
      for (int group = 0; group < Packed::kGroupCount; ++group) {
        int scale = block.get_group_scale(group);
        if constexpr (Packed::kHasNibbles) scale |= -block.get_group_minimum(group) << 4;
        store_field(static_cast<int8_t>(scale), Packed::kGroupScalesOffset + group, position, to);
        if constexpr (Block::kHasMinimum && !Packed::kHasNibbles) {
          store_field(static_cast<int8_t>(-block.get_group_minimum(group)),
                      Packed::kGroupMinimumsOffset + group, position, to);
        }
      }
    }
  }
}

template <class Block>
void unpack_blocks(const std::byte* panel, int64_t count, PanelLane position, float* row) {
  using Packed = PackedBlock<Block>;
  constexpr int kGroupWords = Block::kGroupSize / 4;
  for (int64_t group_index = 0; group_index < count * Packed::kGroupCount; ++group_index) {
    const std::byte* block =
        panel + group_index / Packed::kGroupCount * Packed::kBytes * position.lane_count;
    const auto group = static_cast<int>(group_index % Packed::kGroupCount);
    const auto get_factor = [&](int64_t block_factor_offset, int64_t group_factor_offset) {
      int group_factor = Packed::kHasGroupScales
                             ? load_field<int8_t>(block, group_factor_offset + group, position)
                             : 1;
      if (Packed::kHasNibbles)
        group_factor = block_factor_offset == Packed::kScaleOffset ? group_factor & 15
                                                                   : group_factor >> 4 & 15;
      if (Packed::kHasGroupScales && block_factor_offset != Packed::kScaleOffset)
        group_factor = -group_factor;
      return to_float(load_field<typename Packed::Scale>(block, block_factor_offset, position)) *
             static_cast<float>(group_factor);
    };
    const auto get_plane_bits = [&](BitPlane plane, int word) {
      const int64_t offset =
          Packed::get_word_offset(word / kSliceWords, plane.get_stored_word(word % kSliceWords));
      return plane.extract(load_field<uint32_t>(block, offset, position), word % kSliceWords);
    };
    const float scale = get_factor(Packed::kScaleOffset, Packed::kGroupScalesOffset);
    // Adding -0 changes nothing, not even the sign of a zero.
    const float minimum = Block::kHasMinimum
                              ? get_factor(Packed::kMinimumOffset, Packed::kGroupMinimumsOffset)
                              : -0.0F;
    for (int word = group * kGroupWords; word < (group + 1) * kGroupWords; ++word) {
      uint32_t codes = get_plane_bits(Packed::kLow, word);
      if constexpr (Packed::kHigh.bits > 0) codes |= get_plane_bits(Packed::kHigh, word);
      for (int shift = 0; shift < 32; shift += 8) {
        const int code = static_cast<uint8_t>(codes >> shift);
        *row++ = scale * static_cast<float>(Block::get_level(code)) + minimum;
      }
    }
  }
}

template <class T>
BitMoves derive_float_moves() {
  constexpr int kBytes = 64;
  std::array<PackedField, kBytes / sizeof(T)> fields{};
  for (int offset = 0; PackedField & field : fields) {
    field = {offset, sizeof(T)};
    offset += field.bytes;
  }
  return {kBytes, fields, [](const std::byte* row, std::byte* panel) {
            pack_floats<T>(row, kBytes / sizeof(T), {0, 1}, panel);
          }};
}

template <class Block>
BitMoves derive_block_moves() {
  using Packed = PackedBlock<Block>;
  static_assert(Packed::kBytes <= BitMoves::kMaxBytes);
  std::array<PackedField, BitMoves::kMaxFields> fields{};
  size_t count = 0;
  for (int offset = 0; offset < Packed::kBytes; offset += fields[count++].bytes) {
    const int bytes = offset < Packed::kScaleOffset         ? 4
                      : offset < Packed::kGroupScalesOffset ? int{sizeof(typename Packed::Scale)}
                                                            : 1;
    fields.at(count) = {offset, bytes};
  }
  return {
      sizeof(Block), std::span(fields).first(count),
      [](const std::byte* row, std::byte* panel) { pack_blocks<Block>(row, 1, {0, 1}, panel); }};
}

template <BitMoves (*kDerive)()>
const BitMoves& get_cached_moves() {
  static const BitMoves moves = kDerive();
  return moves;
}

PackedLayout::Format get_format(ElementType type) {
  if (is_float(type)) {
    return visit_float(type, []<class T>(std::type_identity<T>) {
      return PackedLayout::Format{sizeof(T), pack_floats<T>, unpack_floats<T>,
                                  get_cached_moves<derive_float_moves<T>>};
    });
  }
  return visit_quantized(type, []<class Block>(std::type_identity<Block>) {
    return PackedLayout::Format{PackedBlock<Block>::kBytes, pack_blocks<Block>,
                                unpack_blocks<Block>, get_cached_moves<derive_block_moves<Block>>};
  });
}

}  // namespace

PackedLayout::PackedLayout(const TensorType& matrix, InstructionSet set)
    : format_(get_format(matrix.element)),
      set_(set),
      row_count_(matrix.shape[0]),
      width_(matrix.shape[1]),
      blocks_per_row_(width_ / get_block_size(matrix.element)),
      block_bytes_(get_block_bytes(matrix.element)),
      panel_width_(get_float_routines(set).panel_width),
      panel_count_(divide_rounding_up(row_count_, panel_width_)),
      panel_bytes_(blocks_per_row_ * format_.packed_bytes * panel_width_) {}

void PackedLayout::pack(const std::byte* from, std::byte* to, ThreadPool& pool) const {
  const int64_t grain = get_matmul_grain(panel_width_, width_, 1);
  pool.parallel_for(panel_count_, grain, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      pack_panel_range(from, panel, 0, blocks_per_row_, to + panel * panel_bytes_);
    }
  });
}

// The scalar packer handles only a partial last panel and the last few floats of each row.
void PackedLayout::pack_panel_range(const std::byte* from, int64_t panel, int64_t first,
                                    int64_t count, std::byte* to) const {
  const int64_t row_bytes = blocks_per_row_ * block_bytes_;
  const int64_t lanes = std::min(panel_width_, row_count_ - panel * panel_width_);
  from += panel * panel_width_ * row_bytes + first * block_bytes_;
  int64_t done = 0;
  if (lanes == panel_width_) {
    const BitMoves& moves = format_.get_bit_moves();
    const int64_t source_count = count * block_bytes_ / moves.source_bytes;
    get_layout_routines(set_).move_bits(moves, from, row_bytes, source_count, to);
    done = source_count * moves.source_bytes / block_bytes_;
  } else {
    std::memset(to, 0, count * format_.packed_bytes * panel_width_);
  }
  for (int64_t lane = 0; lane < lanes && done < count; ++lane) {
    format_.pack(from + lane * row_bytes + done * block_bytes_, count - done, {lane, panel_width_},
                 to + done * format_.packed_bytes * panel_width_);
  }
}

const std::byte* PackedLayout::get_packed_panels(const std::byte* packed, UnpackedRows unpacked,
                                                 int64_t first, int64_t count,
                                                 std::byte* buffer) const {
  if ((first + count) * panel_width_ <= unpacked.first_row) return packed + first * panel_bytes_;
  for (int64_t panel = 0; panel < count; ++panel) {
    pack_panel_range(unpacked.matrix, first + panel, 0, blocks_per_row_,
                     buffer + panel * panel_bytes_);
  }
  return buffer;
}

void PackedLayout::decode_row(const std::byte* packed, UnpackedRows unpacked, int64_t row,
                              float* to) const {
  if (row < unpacked.first_row) {
    return format_.unpack(packed + row / panel_width_ * panel_bytes_, blocks_per_row_,
                          {row % panel_width_, panel_width_}, to);
  }
  // Pack and decode in chunks, through a one-row panel.
  std::array<std::byte, BitMoves::kMaxBytes> buffer;
  const int64_t max_block_count = std::ssize(buffer) / format_.packed_bytes;
  for (int64_t first = 0; first < blocks_per_row_; first += max_block_count) {
    const int64_t count = std::min(max_block_count, blocks_per_row_ - first);
    format_.pack(unpacked.matrix + (row * blocks_per_row_ + first) * block_bytes_, count, {0, 1},
                 buffer.data());
    format_.unpack(buffer.data(), count, {0, 1}, to + first * (width_ / blocks_per_row_));
  }
}

}  // namespace temper::cpu
