// Transposes rows into lanes, four words of each row at a time.
#if defined(TEMPER_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_TRANSPOSE_INL_H
#undef TEMPER_CPU_TRANSPOSE_INL_H
#else
#define TEMPER_CPU_TRANSPOSE_INL_H
#endif

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

// Transposes the 4x4 matrix that four vectors form in each of their 128-bit blocks.
template <class Vector>
HWY_INLINE void transpose_4x4_blocks(Vector first, Vector second, Vector third, Vector fourth,
                                     Vector* to) {
  constexpr hn::DFromV<Vector> kTag;
  const Vector low_even = hn::InterleaveLower(kTag, first, third);
  const Vector low_odd = hn::InterleaveLower(kTag, second, fourth);
  const Vector high_even = hn::InterleaveUpper(kTag, first, third);
  const Vector high_odd = hn::InterleaveUpper(kTag, second, fourth);
  to[0] = hn::InterleaveLower(kTag, low_even, low_odd);
  to[1] = hn::InterleaveUpper(kTag, low_even, low_odd);
  to[2] = hn::InterleaveLower(kTag, high_even, high_odd);
  to[3] = hn::InterleaveUpper(kTag, high_even, high_odd);
}

// Loads each 128-bit block from a different row: every fourth row, starting at `first`.
template <class Tag, class Locate>
HWY_INLINE hn::Vec<Tag> load_row_blocks(Tag tag, const Locate& get_row_address, int64_t first) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    const hn::Repartition<uint8_t, Tag> bytes;
    return hn::BitCast(tag,
                       hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(get_row_address(first))));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag,
                       load_row_blocks(half, get_row_address, first + int64_t{hn::MaxLanes(half)}),
                       load_row_blocks(half, get_row_address, first));
  }
}

// Loads four unaligned words from each row into four vectors, in which each lane is a row.
template <class Tag, class Locate>
HWY_INLINE void load_columns(Tag tag, const Locate& get_row_address, hn::Vec<Tag>* columns) {
  transpose_4x4_blocks(
      load_row_blocks(tag, get_row_address, 0), load_row_blocks(tag, get_row_address, 1),
      load_row_blocks(tag, get_row_address, 2), load_row_blocks(tag, get_row_address, 3), columns);
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
