// The exact integer dot product of a group of codes with activations, four bytes per lane and step.
// Highway has no such operation, so this is the only file with processor-specific intrinsics.
#if defined(TEMPER_CPU_BYTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_BYTE_DOT_INL_H
#undef TEMPER_CPU_BYTE_DOT_INL_H
#else
#define TEMPER_CPU_BYTE_DOT_INL_H
#endif

#include <algorithm>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<int16_t> kI16;
using Shorts = hn::Vec<decltype(kI16)>;

// multiply_add_pairs: the sums of adjacent products of bytes, for `left` in 0..127.
// add_pairs: the sums of adjacent 16-bit lanes.
#if HWY_TARGET <= HWY_AVX2

#if HWY_TARGET == HWY_AVX2
HWY_INLINE Shorts multiply_add_pairs(Integers left, Integers right) {
  return {_mm256_maddubs_epi16(left.raw, right.raw)};
}
#else
HWY_INLINE Shorts multiply_add_pairs(Integers left, Integers right) {
  return {_mm512_maddubs_epi16(left.raw, right.raw)};
}
#endif
HWY_INLINE Integers add_pairs(Shorts pairs) {
  Integers unused = hn::Zero(kI32);
  return hn::ReorderWidenMulAccumulate(kI32, pairs, hn::Set(kI16, 1), hn::Zero(kI32), unused);
}

#elif HWY_TARGET == HWY_NEON

HWY_INLINE Shorts multiply_add_pairs(Integers left, Integers right) {
  const int8x16_t a = vreinterpretq_s8_s32(left.raw);
  const int8x16_t b = vreinterpretq_s8_s32(right.raw);
  return Shorts(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
HWY_INLINE Integers add_pairs(Shorts pairs) { return Integers(vpaddlq_s16(pairs.raw)); }

#else

HWY_INLINE Shorts multiply_add_pairs(Integers left, Integers right) {
  const Shorts a = hn::BitCast(kI16, left);
  const Shorts b = hn::BitCast(kI16, right);
  const Shorts even =
      hn::Mul(hn::ShiftRight<8>(hn::ShiftLeft<8>(a)), hn::ShiftRight<8>(hn::ShiftLeft<8>(b)));
  return hn::Add(even, hn::Mul(hn::ShiftRight<8>(a), hn::ShiftRight<8>(b)));
}
HWY_INLINE Integers add_pairs(Shorts pairs) {
  const Integers both = hn::BitCast(kI32, pairs);
  return hn::Add(hn::ShiftRight<16>(hn::ShiftLeft<16>(both)), hn::ShiftRight<16>(both));
}

#endif

// A digit's dot product starts from get_initial_sum(), calls accumulate() with get_digit(codes) for
// each word, and ends with widen_sums(). If there are two digits, the second starts from 0 and has
// 1/16 of the weight. Together they give the sum of (code - kCentre) * activation.
// get_initial_sum() takes two sums of the group's activations: of the first two bytes of every
// word, and of the last two.
#if HWY_TARGET == HWY_AVX3_DL

template <class Block>
struct ByteDot {
  static constexpr int kDigitCount = 1;
  static constexpr int kCentre = Block::kLevelBias;

  static int32_t get_initial_sum(int first, int last) { return -kCentre * (first + last); }
  static HWY_INLINE Integers get_digit(Integers codes, int /*digit*/) { return codes; }
  // In assembly because Highway does not enable the 512-bit intrinsic for this target.
  static HWY_INLINE Integers accumulate(Integers sums, Integers codes, Integers activations) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(activations.raw));
    return sums;
  }
  static HWY_INLINE Integers widen_sums(Integers sums) { return sums; }
};

#else

// Sums stay in 16 bits until the group ends. They may wrap temporarily, because centred codes bring
// the total back into range. 8-bit codes never fit, and are processed as two nibbles, which is
// still faster than widening at every step.
template <class Block>
struct ByteDot {
  static constexpr int kDigitCount = Block::kLevelBits == 8 ? 2 : 1;
  static constexpr int kCentre =
      Block::kLevelBits > 4 ? 1 << (Block::kLevelBits - 1) : Block::kLevelBias;
  static constexpr int kDigitCentre = kDigitCount == 2 ? kCentre / 16 : kCentre;
  static_assert(Block::kGroupSize / 2 * std::max(kDigitCentre, 15) * 127 <= INT16_MAX);

  static int32_t get_initial_sum(int first, int last) {
    return static_cast<int32_t>(static_cast<uint16_t>(-kDigitCentre * first) |
                                static_cast<uint32_t>(-kDigitCentre * last) << 16);
  }
  static HWY_INLINE Integers get_digit(Integers codes, int digit) {
    if constexpr (kDigitCount == 1) return codes;
    return hn::And(digit == 0 ? hn::ShiftRight<4>(codes) : codes, hn::Set(kI32, 0x0f0f0f0f));
  }
  static HWY_INLINE Integers accumulate(Integers sums, Integers codes, Integers activations) {
    sums =
        hn::BitCast(kI32, hn::Add(hn::BitCast(kI16, sums), multiply_add_pairs(codes, activations)));
    pin_to_register(sums);
    return sums;
  }
  static HWY_INLINE Integers widen_sums(Integers sums) {
    return add_pairs(hn::BitCast(kI16, sums));
  }
};

#endif

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
