// LayoutRoutines: transposition between rows and lanes.
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/layout.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

using Words = hn::Vec<decltype(kU32)>;

template <class T>
HWY_INLINE void store_field(const Words (&halves)[2], std::byte* to) {
  TEMPER_UNROLL
  for (int half = 0; half < 2; ++half) {
    T* entries = reinterpret_cast<T*>(to) + half * kLanes;
    if constexpr (sizeof(T) == 4) {
      hn::StoreU(halves[half], kU32, entries);
    } else {
      hn::StoreU(hn::DemoteTo(kNarrow<T>, hn::BitCast(kI32, halves[half])), kNarrow<T>, entries);
    }
  }
}

void move_block(const BitMoves& table, const std::byte* rows, int64_t row_bytes, std::byte* to) {
  Words source[2][BitMoves::kMaxBytes / 4];
  for (int chunk = 0; chunk < table.get_chunk_count(); ++chunk) {
    for (int half = 0; half < 2; ++half) {
      const std::byte* from = rows + half * kLanes * row_bytes + table.get_chunk_offset(chunk);
      load_columns(
          kU32, [&](int64_t row) { return from + row * row_bytes; },
          &source[half][int64_t{4} * chunk]);
    }
  }
  const BitMoves::Move* move = table.moves.data();
  for (const BitMoves::Target& target : std::span(table.targets).first(table.target_count)) {
    Words halves[2] = {hn::Set(kU32, target.initial_value), hn::Set(kU32, target.initial_value)};
    for (; move < table.moves.data() + target.moves_end; ++move) {
      TEMPER_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Words word = source[half][move->word];
        const Words moved = move->shift >= 0 ? hn::ShiftLeftSame(word, move->shift)
                                             : hn::ShiftRightSame(word, -move->shift);
        halves[half] = hn::Xor(halves[half], hn::And(moved, hn::Set(kU32, move->mask)));
      }
    }
    std::byte* field = to + target.field.offset * kPanelWidth;
    switch (target.field.bytes) {
      case 1: store_field<uint8_t>(halves, field); break;
      case 2: store_field<uint16_t>(halves, field); break;
      default: store_field<uint32_t>(halves, field);
    }
  }
}

void move_bits(const BitMoves& table, const std::byte* rows, int64_t row_bytes, int64_t block_count,
               std::byte* panel) {
  // There are too many rows for the hardware prefetcher, so the next panel's rows are prefetched
  // here.
  const int64_t read_bytes = block_count * table.source_bytes;
  int64_t prefetch_row_offset = kPanelWidth * row_bytes;
  int64_t prefetch_offset = 0;
  for (int64_t block = 0; block < block_count; ++block) {
    for (int64_t byte = 0; byte < table.source_bytes * kPanelWidth; byte += kCacheLine) {
      prefetch<kCacheLine>(rows, prefetch_row_offset + prefetch_offset);
      prefetch_offset += kCacheLine;
      if (prefetch_offset < read_bytes) continue;
      prefetch_offset -= read_bytes;
      prefetch_row_offset += row_bytes;
    }
    move_block(table, rows + block * table.source_bytes, row_bytes,
               panel + block * table.packed_bytes * kPanelWidth);
  }
}

void transpose(const float* from, int64_t from_stride, int64_t row_count, int64_t column_count,
               float* to, int64_t to_stride) {
  const int64_t full_rows = row_count / kLanes * kLanes;
  const int64_t full_columns = column_count / 4 * 4;
  for (int64_t row = 0; row < full_rows; row += kLanes) {
    for (int64_t column = 0; column < full_columns; column += 4) {
      Floats four[4];
      load_columns(
          kF32, [&](int64_t lane) { return from + (row + lane) * from_stride + column; }, four);
      TEMPER_UNROLL
      for (int index = 0; index < 4; ++index) {
        store(four[index], to + (column + index) * to_stride + row);
      }
    }
  }
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t column = row < full_rows ? full_columns : 0; column < column_count; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

const LayoutRoutines& get_routines() {
  static constexpr LayoutRoutines kRoutines{move_bits, transpose};
  return kRoutines;
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

const LayoutRoutines& get_layout_routines(InstructionSet set) {
  return TEMPER_VERSION_FOR(set, get_routines)();
}

}  // namespace temper::cpu
#endif
