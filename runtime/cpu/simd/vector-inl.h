// Loads, stores and exp for whole vectors of f32. Like all of Highway's "-inl.h" files, it is
// included once for each target.
#if defined(TEMPER_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_VECTOR_INL_H
#undef TEMPER_CPU_VECTOR_INL_H
#else
#define TEMPER_CPU_VECTOR_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "runtime/base/float16.h"
#include "runtime/graph/blocks/q8_0.h"

// Unrolling keeps a tile in registers. The portable target has none to keep it in.
#undef TEMPER_UNROLL
#if HWY_TARGET == HWY_EMU128
#define TEMPER_UNROLL
#else
#define TEMPER_UNROLL _Pragma("GCC unroll 16")
#endif

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
using Floats = hn::Vec<decltype(kF32)>;
using Integers = hn::Vec<decltype(kI32)>;

inline constexpr int64_t kLanes = hn::MaxLanes(kF32);
inline constexpr int64_t kPanelWidth = 2 * kLanes;
// Zen 3 reaches its highest memory bandwidth with four streams, and Zen 5 with one.
inline constexpr int64_t kStreamCount = HWY_TARGET <= HWY_AVX3 ? 1 : 4;
// Prefetch distances in bytes: for a single stream, and for each of kStreamCount streams.
inline constexpr int64_t kSingleStreamPrefetchDistance = 2560;
inline constexpr int64_t kStreamPrefetchDistance =
    kStreamCount == 1 ? kSingleStreamPrefetchDistance : 256;
inline constexpr bool kHas32Registers = HWY_TARGET <= HWY_AVX3 || HWY_TARGET == HWY_NEON;

// The height of a register tile of float sums that is one panel wide.
inline constexpr int kTileRows = kHas32Registers ? 8 : 6;

// Returns how many of `row_count` rows go into full tiles. Two tiles of four rows are faster than
// one of six and one of two, which is latency-bound.
HWY_INLINE int64_t count_full_tile_rows(int64_t row_count) {
  const bool ends_with_two_rows = kTileRows == 6 && row_count % 6 == 2 && row_count > 2;
  return (row_count / kTileRows - (ends_with_two_rows ? 1 : 0)) * kTileRows;
}

// The tag for as many lanes of the narrower type T as a vector has floats.
template <class T>
inline constexpr hn::Rebind<T, decltype(kF32)> kNarrow;

// Forces `vector` into a register at this point. The compiler then neither reloads it at each use
// nor reassociates a chain of integer sums through it, which would spill a tile.
template <class Vector>
HWY_INLINE void pin_to_register([[maybe_unused]] Vector& vector) {
#if HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#elif HWY_TARGET == HWY_NEON
  asm("" : "+w"(vector.raw));
#endif
}

inline constexpr int64_t kCacheLine = 64;

// Prefetches kBytes at from + offset. The address may be invalid, so it is computed as an integer.
template <int64_t kBytes>
HWY_INLINE void prefetch(const std::byte* from, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + offset;
  TEMPER_UNROLL
  for (int64_t byte = 0; byte < kBytes; byte += kCacheLine) {
    hwy::Prefetch(std::bit_cast<const std::byte*>(address + byte));
  }
}

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }

HWY_INLINE Floats load(const BFloat16* from) {
  const auto bits = hn::LoadU(kNarrow<uint16_t>, reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kU32, bits)));
}

// Highway's portable f16 conversions know no infinity or NaN, and do not round to nearest.
HWY_INLINE Floats load(const Float16* from) {
#if HWY_TARGET == HWY_EMU128
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = to_float(from[lane]);
  return load(lanes);
#else
  const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
  return hn::PromoteTo(kF32, hn::LoadU(kNarrow<hwy::float16_t>, halves));
#endif
}

HWY_INLINE Floats load(const int8_t* from) {
  return hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(kNarrow<int8_t>, from)));
}

// The second term is larger only for the two subnormal scales.
HWY_INLINE Floats load(const PowerOfTwoScale* from) {
  const Integers bits =
      hn::PromoteTo(kI32, hn::LoadU(kNarrow<uint8_t>, reinterpret_cast<const uint8_t*>(from)));
  const Integers one = hn::Set(kI32, 1);
  return hn::BitCast(
      kF32, hn::Max(hn::ShiftLeft<23>(hn::Sub(bits, one)), hn::ShiftLeft<21>(hn::Add(bits, one))));
}

HWY_INLINE Floats splat(Float16 value) {
#if HWY_TARGET == HWY_EMU128
  return splat(to_float(value));
#else
  const auto bits = hn::Set(kNarrow<uint16_t>, value.bits);
  return hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::float16_t>, bits));
#endif
}

// The vector that starts at value `index` of a row. In a row of blocks, that is a multiple of
// kLanes.
template <class T>
HWY_INLINE Floats load_at(const T* row, int64_t index) {
  return load(row + index);
}

HWY_INLINE Floats load_at(const blocks::Q8_0* row, int64_t index) {
  const blocks::Q8_0& block = row[static_cast<uint64_t>(index) / blocks::Q8_0::kBlockSize];
  const auto* codes = reinterpret_cast<const int8_t*>(block.twos_complement);
  return hn::Mul(load(codes + (index & (blocks::Q8_0::kBlockSize - 1))), splat(block.scale));
}

HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }

HWY_INLINE void store(Floats values, BFloat16* to) {
  const auto bits = hn::BitCast(kU32, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  const auto rounded = hn::Add(hn::Add(bits, hn::Set(kU32, 0x7fff)), odd);
  const auto quiet = hn::Or(bits, hn::Set(kU32, 0x400000));
  const auto chosen = hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(values)), quiet, rounded);
  hn::StoreU(hn::DemoteTo(kNarrow<uint16_t>, hn::BitCast(kI32, hn::ShiftRight<16>(chosen))),
             kNarrow<uint16_t>, reinterpret_cast<uint16_t*>(to));
}

HWY_INLINE void store(Floats values, Float16* to) {
#if HWY_TARGET == HWY_EMU128
  float lanes[kLanes];
  store(values, lanes);
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = from_float<Float16>(lanes[lane]);
#else
  hn::StoreU(hn::DemoteTo(kNarrow<hwy::float16_t>, values), kNarrow<hwy::float16_t>,
             reinterpret_cast<hwy::float16_t*>(to));
#endif
}

// These load and store only the first `count` lanes.
template <class T>
HWY_NOINLINE Floats load_first(const T* from, int64_t count, T padding = {}) {
  T lanes[kLanes];
  std::ranges::fill(lanes, padding);
  std::memcpy(lanes, from, count * sizeof(T));
  return load(lanes);
}

template <class T>
HWY_NOINLINE void store_first(Floats values, int64_t count, T* to) {
  T lanes[kLanes];
  store(values, lanes);
  std::memcpy(to, lanes, count * sizeof(T));
}

// Stores function(from[i]...) at to[i] for i in [0, count), one vector at a time.
template <class To, class Function, class... From>
HWY_INLINE void transform(int64_t count, To* to, Function function, const From*... from) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    store(function(load(from + index)...), to + index);
  }
  const int64_t remainder_count = count - index;
  if (remainder_count > 0)
    store_first(function(load_first(from + index, remainder_count)...), remainder_count,
                to + index);
}

HWY_INLINE float sum_lanes(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }

struct Plus {
  template <class Vector>
  HWY_INLINE Vector operator()(Vector left, Vector right) const {
    return hn::Add(left, right);
  }
};
struct Multiply {
  HWY_INLINE Floats operator()(Floats left, Floats right) const { return hn::Mul(left, right); }
};
struct Maximum {
  template <class Vector>
  HWY_INLINE Vector operator()(Vector left, Vector right) const {
    return hn::Max(left, right);
  }
};

// Reduces each 128-bit block of each of `four` vectors with `join`, as (0, 2) with (1, 3). Lane i
// of a block of the result comes from that block of vector i.
template <class Vector, class Join>
HWY_INLINE Vector reduce_blocks_of_four(const Vector* four, Join join) {
  const hn::DFromV<Vector> tag;
  const auto reduce_pairs = [&](Vector a, Vector b) HWY_ATTR {
    return join(hn::InterleaveLower(tag, a, b), hn::InterleaveUpper(tag, a, b));
  };
  return reduce_pairs(reduce_pairs(four[0], four[2]), reduce_pairs(four[1], four[3]));
}

// Reduces the lanes of each of `four` vectors with `join`, at half the cost of four separate
// reductions.
template <class Vector, class Join>
HWY_INLINE hn::Vec128<hn::TFromV<Vector>> reduce_four(const Vector* four, Join join) {
  [[maybe_unused]] const hn::DFromV<Vector> tag;
  const Vector blocks = reduce_blocks_of_four(four, join);
  [[maybe_unused]] const hn::Full128<hn::TFromV<Vector>> block;
#if HWY_MAX_BYTES == 64
  const auto halves = join(hn::LowerHalf(blocks), hn::UpperHalf(hn::Half<decltype(tag)>(), blocks));
  return join(hn::LowerHalf(halves), hn::UpperHalf(block, halves));
#elif HWY_MAX_BYTES == 32
  return join(hn::LowerHalf(blocks), hn::UpperHalf(block, blocks));
#else
  return blocks;
#endif
}

// Adding this to a float below 2^22 rounds it to an integer, which the sum's low bits then hold.
inline constexpr float kRoundingConstant = 0x1.8p23F;

template <size_t kCount>
HWY_INLINE Floats evaluate_polynomial(Floats x, const float (&highest_first)[kCount]) {
  Floats result = splat(highest_first[0]);
  TEMPER_UNROLL
  for (size_t index = 1; index < kCount; ++index) {
    result = hn::MulAdd(result, x, splat(highest_first[index]));
  }
  return result;
}

// ln 2 in two parts. The product of the first with an exponent is exact.
inline constexpr float kLn2High = 355.0F / 512;
inline constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);

// Within 2 units in the last place for x up to 88.3, and 0 where the result would be subnormal.
//
// exp(x) = 2^n exp(r), with r = x - n ln 2 taken in two steps of which the first is exact. The
// polynomial is a minimax fit for |r| <= ln 2 / 2, with a relative error of 4e-9.
//
// It replaces kCount vectors in lockstep, because one alone is bound by the polynomial's latency.
template <int kCount>
HWY_INLINE void exp_below_overflow(Floats (&x)[kCount]) {
  static constexpr float kCoefficients[] = {
      0.00138145743F, 0.00836873986F, 0.041668389F, 0.166665211F, 0.49999994F, 1.0F, 1.0F};
  constexpr size_t kTermCount = std::size(kCoefficients);
  constexpr float kBiasedRoundingConstant = kRoundingConstant + 127;
  Floats biased[kCount];
  Floats r[kCount];
  Floats results[kCount];
  TEMPER_UNROLL
  for (int i = 0; i < kCount; ++i) {
    biased[i] =
        hn::MulAdd(x[i], splat(std::numbers::log2e_v<float>), splat(kBiasedRoundingConstant));
    const Floats n = hn::Sub(biased[i], splat(kBiasedRoundingConstant));
    r[i] = hn::MulAdd(n, splat(-kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x[i]));
    results[i] = splat(kCoefficients[0]);
  }
  TEMPER_UNROLL
  for (size_t term = 1; term < kTermCount; ++term) {
    TEMPER_UNROLL
    for (int i = 0; i < kCount; ++i) {
      results[i] = hn::MulAdd(results[i], r[i], splat(kCoefficients[term]));
      if constexpr (kCount > 1) pin_to_register(results[i]);
    }
  }
  TEMPER_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Floats power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, biased[i])));
    x[i] = hn::IfThenZeroElse(hn::Lt(x[i], splat(-87.33655F)), hn::Mul(results[i], power));
  }
}

HWY_INLINE Floats exp_below_overflow(Floats x) {
  Floats single[] = {x};
  exp_below_overflow(single);
  return single[0];
}

// Within 3 units in the last place. Near 0, where the quotient would cancel, it is the Taylor
// series.
HWY_INLINE Floats compute_tanh(Floats x) {
  static constexpr float kSeries[] = {6404582 / 10854718875.0F,
                                      -929569 / 638512875.0F,
                                      21844 / 6081075.0F,
                                      -1382 / 155925.0F,
                                      62 / 2835.0F,
                                      -17 / 315.0F,
                                      2 / 15.0F,
                                      -1 / 3.0F};
  const Floats one = splat(1.0F);
  const Floats magnitude =
      hn::IfThenElse(hn::Gt(hn::Abs(x), splat(20.0F)), splat(20.0F), hn::Abs(x));
  const Floats square = hn::Mul(magnitude, magnitude);
  const Floats series =
      hn::MulAdd(hn::Mul(square, evaluate_polynomial(square, kSeries)), magnitude, magnitude);
  const Floats power = exp_below_overflow(hn::Add(magnitude, magnitude));
  const Floats quotient = hn::Sub(one, hn::Div(splat(2.0F), hn::Add(power, one)));
  return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(magnitude, splat(0.55F)), series, quotient), x);
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
