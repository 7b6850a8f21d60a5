// VectorRoutines. A partial last vector goes through a padded copy and the same arithmetic, so a
// value's result does not depend on its index.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "runtime/cpu/scalar_conversion.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/cpu/simd/targets.h"
#include "runtime/graph/visit_type.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/vectors.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

// Reduces with `step` in four independent chains, which hides its latency, and combines them with
// `join`.
template <class Step, class Join>
HWY_INLINE Floats reduce(const float* from, int64_t count, float start, float padding, Step step,
                         Join join) {
  Floats chains[] = {splat(start), splat(start), splat(start), splat(start)};
  int64_t index = 0;
  for (; index + 4 * kLanes <= count; index += 4 * kLanes) {
    TEMPER_UNROLL
    for (int chain = 0; chain < 4; ++chain) {
      chains[chain] = step(chains[chain], load(from + index + chain * kLanes));
    }
  }
  Floats all = join(join(chains[0], chains[1]), join(chains[2], chains[3]));
  for (; index + kLanes <= count; index += kLanes) all = step(all, load(from + index));
  return index < count ? step(all, load_first(from + index, count - index, padding)) : all;
}

struct Identity {
  HWY_INLINE Floats operator()(Floats x) const { return x; }
};

void shift_and_scale(const float* from, int64_t count, float shift, float factor, float* to) {
  const auto step = [=](Floats x)
                        HWY_ATTR { return hn::Mul(hn::Sub(x, splat(shift)), splat(factor)); };
  transform(count, to, step, from);
}

float reduce_sum(const float* from, int64_t count) {
  return sum_lanes(reduce(from, count, 0, 0, Plus{}, Plus{}));
}

float reduce_max(const float* from, int64_t count) {
  const Floats lanes = reduce(from, count, -kInfinity, -kInfinity, Maximum{}, Maximum{});
  return hn::GetLane(hn::MaxOfLanes(kF32, lanes));
}

float reduce_sum_of_squares(const float* from, int64_t count, float centre) {
  const auto step = [=](Floats total, Floats x) HWY_ATTR {
    const Floats distance = hn::Sub(x, splat(centre));
    return hn::MulAdd(distance, distance, total);
  };
  return sum_lanes(reduce(from, count, 0, centre, step, Plus{}));
}

float exponentiate(const float* from, int64_t count, float maximum, float* to) {
  const auto step = [=](Floats x)
                        HWY_ATTR { return exp_below_overflow(hn::Sub(x, splat(maximum))); };
  transform(count, to, step, from);
  return reduce_sum(to, count);
}

constexpr hn::Full128<float> kFourFloats;

// Stores each of four blocks' largest magnitude divided by 127, or NaN for a block that is not
// finite.
HWY_INLINE void find_scales(const float* const (&blocks)[4], float* scales) {
  Integers largest[4];
  TEMPER_UNROLL
  for (int block = 0; block < 4; ++block) {
    largest[block] = hn::Zero(kI32);
    TEMPER_UNROLL
    for (int64_t index = 0; index < kSliceSize; index += kLanes) {
      const Floats magnitudes = hn::Abs(load(blocks[block] + index));
      largest[block] = hn::Max(largest[block], hn::BitCast(kI32, magnitudes));
    }
  }
  const auto magnitudes = hn::BitCast(kFourFloats, reduce_four(largest, Maximum{}));
  hn::StoreU(
      hn::IfThenElse(hn::Lt(magnitudes, hn::Set(kFourFloats, kInfinity)),
                     hn::Div(magnitudes, hn::Set(kFourFloats, 127.0F)), hn::NaN(kFourFloats)),
      kFourFloats, scales);
}

// Rounds `factor` times half a block to int8 codes at `to`. Returns a vector whose lanes sum to
// their sum.
HWY_INLINE Integers round_half_block(const float* from, float factor, int8_t* to) {
  Integers total = hn::Zero(kI32);
  TEMPER_UNROLL
  for (int64_t index = 0; index < kSliceSize / 2; index += kLanes) {
    const Floats exact = hn::Mul(load(from + index), splat(factor));
    const Floats rounded =
        hn::Add(hn::Clamp(exact, splat(-127.0F), splat(127.0F)), splat(kRoundingConstant));
    const Integers codes =
        hn::Sub(hn::BitCast(kI32, rounded), hn::BitCast(kI32, splat(kRoundingConstant)));
    hn::StoreU(hn::DemoteTo(kNarrow<int8_t>, codes), kNarrow<int8_t>, to + index);
    total = hn::Add(total, codes);
  }
  return total;
}

HWY_INLINE void quantize(const float* from, float scale, blocks::Q8Activation& to) {
  if (!std::isnormal(scale)) {
    to = {.scale = std::isnan(scale) ? scale : 0};
    return;
  }
  to.scale = scale;
  const Integers first = round_half_block(from, 1 / scale, to.values);
  const Integers last = round_half_block(from + 16, 1 / scale, to.values + 16);
  // Both sums share one reduction, as the halves of a word.
  const int32_t both = hn::GetLane(hn::SumOfLanes(kI32, hn::Add(first, hn::ShiftLeft<16>(last))));
  to.half_sums[0] = static_cast<int16_t>(both);
  to.half_sums[1] = static_cast<int16_t>((both - to.half_sums[0]) >> 16);
}

HWY_INLINE void quantize(const float* from, float exact_scale, blocks::Q8_0& to) {
  to = {.scale = from_float<Float16>(exact_scale)};
  const float scale = to_float(to.scale);
  if (!std::isnormal(scale)) return;
  auto* codes = reinterpret_cast<int8_t*>(to.twos_complement);
  round_half_block(from, 1 / scale, codes);
  round_half_block(from + 16, 1 / scale, codes + 16);
}

// Computes the scales of a batch of blocks first, which hides the latency of each.
template <class Block>
void quantize(const float* from, int64_t count, std::byte* to) {
  constexpr int64_t kBlocksPerBatch = 32;
  for (int64_t first = 0, total = count / kSliceSize; first < total; first += kBlocksPerBatch) {
    const int64_t batch_size = std::min(kBlocksPerBatch, total - first);
    const auto values = [&](int64_t block) {
      return from + (first + std::min(block, batch_size - 1)) * kSliceSize;
    };
    float scales[kBlocksPerBatch];
    for (int64_t block = 0; block < batch_size; block += 4) {
      find_scales({values(block), values(block + 1), values(block + 2), values(block + 3)},
                  scales + block);
    }
    for (int64_t block = 0; block < batch_size; ++block) {
      quantize(values(block), scales[block], reinterpret_cast<Block*>(to)[first + block]);
    }
  }
}

template <class From, class To>
void convert(const From* from, int64_t count, To* to) {
  transform(count, to, Identity{}, from);
}

void convert_from_f32(ElementType type, const float* from, int64_t count, std::byte* to) {
  if (type == ElementType::q8_0) return quantize<blocks::Q8_0>(from, count, to);
  if (type == ElementType::q8_activation) return quantize<blocks::Q8Activation>(from, count, to);
  if (!is_float(type)) return convert_scalars_from_f32(type, from, count, to);
  visit_float(type, [&]<class T>(std::type_identity<T>) {
    convert(from, count, reinterpret_cast<T*>(to));
  });
}

void convert_to_f32(ElementType type, const std::byte* from, int64_t count, float* to) {
  if (type == ElementType::q8_0) {
    for (int64_t index = 0; index < count; index += kLanes) {
      store(load_at(reinterpret_cast<const blocks::Q8_0*>(from), index), to + index);
    }
    return;
  }
  if (!is_float(type)) return convert_scalars_to_f32(type, from, count, to);
  visit_float(type, [&]<class T>(std::type_identity<T>) {
    convert(reinterpret_cast<const T*>(from), count, to);
  });
}

void rotate_adjacent(const float* from, const float* cos_sin, int64_t pair_count, float* to) {
  const auto step = [](Floats x, Floats angle) HWY_ATTR {
    const Floats sines = hn::DupOdd(angle);
    const Floats crossed = hn::Mul(hn::Reverse2(kF32, x), hn::OddEven(sines, hn::Neg(sines)));
    return hn::Add(hn::Mul(x, hn::DupEven(angle)), crossed);
  };
  transform(2 * pair_count, to, step, from, cos_sin);
}

void rotate_halves(const float* from, const float* cos_sin, int64_t pair_count, float* to) {
  int64_t pair = 0;
  for (; pair + kLanes <= pair_count; pair += kLanes) {
    const Floats low = load(cos_sin + 2 * pair);
    const Floats high = load(cos_sin + 2 * pair + kLanes);
    const Floats cosines = hn::ConcatEven(kF32, high, low);
    const Floats sines = hn::ConcatOdd(kF32, high, low);
    const Floats a = load(from + pair);
    const Floats b = load(from + pair_count + pair);
    store(hn::Sub(hn::Mul(a, cosines), hn::Mul(b, sines)), to + pair);
    store(hn::Add(hn::Mul(a, sines), hn::Mul(b, cosines)), to + pair_count + pair);
  }
  for (; pair < pair_count; ++pair) {
    const float a = from[pair];
    const float b = from[pair_count + pair];
    to[pair] = a * cos_sin[2 * pair] - b * cos_sin[2 * pair + 1];
    to[pair_count + pair] = a * cos_sin[2 * pair + 1] + b * cos_sin[2 * pair];
  }
}

const VectorRoutines& get_routines() {
  static constexpr VectorRoutines kRoutines{
      .convert_to_f32 = convert_to_f32,
      .convert_from_f32 = convert_from_f32,
      .add = apply_binary<Plus>,
      .multiply = apply_binary<Multiply>,
      .get_elementwise_loop = get_elementwise_loop,
      .shift_and_scale = shift_and_scale,
      .exponentiate = exponentiate,
      .reduce_max = reduce_max,
      .reduce_sum = reduce_sum,
      .reduce_sum_of_squares = reduce_sum_of_squares,
      .rotate_adjacent = rotate_adjacent,
      .rotate_halves = rotate_halves,
  };
  return kRoutines;
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

const VectorRoutines& get_vector_routines(InstructionSet set) {
  return TEMPER_VERSION_FOR(set, get_routines)();
}

}  // namespace temper::cpu
#endif
