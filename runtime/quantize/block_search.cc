// One search serves every block format. Each vector lane is a block, so nothing is summed across
// lanes, and the code reads as if it were for one.
//
// A group's values are rounded to a grid, `step * code + origin`. Given the grid, the best codes
// are the nearest; given the codes, the best grid is a least-squares line. Alternating the two
// soon sticks in a local minimum, so several starting grids are tried. In a K format the groups'
// grids are then expressed in the block's two scales: each group tries the nearest integer
// multiples, and the scales are refitted to the winners.
//
// The squares are weighted by their columns' importance. Without that, they are weighted towards a
// group's larger values, which in a trained model tend to meet the larger activations.
#include "runtime/quantize/block_search.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/quantize/block_search.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMaxValueCount = 256;
constexpr int kMaxGroupCount = 16;
constexpr int kMaxWordCount = 128;
// No format's scale can represent a larger value, and the sums could overflow.
constexpr float kMaxMagnitude = 1e9F;

HWY_INLINE Floats zero() { return hn::Zero(kF32); }
HWY_INLINE Floats splat_count(int count) { return splat(static_cast<float>(count)); }

// Returns the midpoint of interval `part` of `part_count` equal intervals of 0..1.
float get_interval_midpoint(int part, int part_count) {
  return (static_cast<float>(part) + 0.5F) / static_cast<float>(part_count);
}

HWY_INLINE Floats inverse(Floats value) {
  return hn::IfThenZeroElse(hn::Abs(value) < splat(1e-30F), splat(1) / value);
}

HWY_INLINE Floats round_to_f16(Floats value) {
  Float16 halves[kLanes];
  store(value, halves);
  return load(halves);
}

// The blocks that are searched together: one from each of `count` rows, in the same columns.
struct Tile {
  const float* values;
  int64_t value_stride;
  const float* importance;  // May be null.
  std::byte* blocks;
  int64_t block_stride;
  int64_t count;

  // Spare lanes repeat the last block.
  void transpose(int length, Floats* lanes) const {
    const float* rows[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      rows[lane] = values + std::min(lane, count - 1) * value_stride;
    }
    for (int at = 0; at < length; at += 4) {
      load_columns(kF32, [&](int64_t row) { return rows[row] + at; }, lanes + at);
    }
  }

  // Stores the low 16 bits of each lane of `words` in that lane's block, eight words at a time. The
  // last eight may overlap.
  void scatter(const Integers* words, int64_t length) const {
    for (int64_t next = 0; next < length; next += 8) {
      const int64_t at = std::min(next, length - 8);
      const auto word = [from = words + at](int64_t index) HWY_ATTR {
        return from[2 * index] | hn::ShiftLeft<16>(from[2 * index + 1]);
      };
      Integers transposed[4];
      transpose_4x4_blocks(word(0), word(1), word(2), word(3), transposed);
      std::byte* to = blocks + 2 * at;
      const int64_t stride = block_stride;
      const int64_t lane_count = count;
      TEMPER_UNROLL
      for (int64_t lane = 0; lane < kLanes; ++lane, to += stride) {
        if (lane == lane_count) break;
        std::memcpy(to, reinterpret_cast<const std::byte*>(transposed + lane % 4) + lane / 4 * 16,
                    16);
      }
    }
  }
};

// The range of integers that a field can represent.
struct Range {
  float low;
  float high;

  explicit Range(const BitField& field)
      // Some kernels negate 8-bit codes, which overflows for -128.
      : low(static_cast<float>(std::max(field.low, -127))), high(static_cast<float>(field.high)) {}

  // Rounds `left * right` to the nearest integer in range, in the low bits. Clamping as integers
  // keeps the multiply units free.
  HWY_INLINE Integers round_to_bits(Floats left, Floats right) const {
    const auto bits = [](Floats value) HWY_ATTR { return hn::BitCast(kI32, value); };
    const Integers rounded = bits(hn::MulAdd(left, right, splat(kRoundingConstant)));
    return hn::Min(hn::Max(rounded, bits(splat(kRoundingConstant + low))),
                   bits(splat(kRoundingConstant + high)));
  }
  HWY_INLINE Floats round(Floats left, Floats right) const {
    return hn::BitCast(kF32, round_to_bits(left, right)) - splat(kRoundingConstant);
  }
  float get_extreme() const { return -low > high ? low : high; }
};

// A grid for a group, with the weighted sums over its codes from which its error and its refinement
// follow.
struct Fit {
  Floats step;
  Floats origin;
  Floats codes;
  Floats squares;
  Floats products;
};

// Grids are tried this many at a time, which shares the loads and hides the sums' latency.
constexpr int kGridCount = 4;

// Tracks, in each lane, the candidate pair with the minimum error.
struct Best {
  Floats first;
  Floats second;
  Floats error;

  HWY_INLINE Best() : first(zero()), second(zero()), error(splat(INFINITY)) {}

  HWY_INLINE void consider(Floats candidate_first, Floats candidate_second,
                           Floats candidate_error) {
    const auto is_better = candidate_error < error;
    first = hn::IfThenElse(is_better, candidate_first, first);
    second = hn::IfThenElse(is_better, candidate_second, second);
    error = hn::IfThenElse(is_better, candidate_error, error);
  }
};

// Without kHasMinimum, every origin is 0.
template <bool kHasMinimum>
struct Group {
  const Floats* values;
  const Floats* weights;
  int count;
  Floats weight;  // The sum of `weights`.
  Floats sum;     // Of the weighted values.

  HWY_INLINE Floats subtract_origin(Floats origin, int index) const {
    return kHasMinimum ? values[index] - origin : values[index];
  }

  // Rounds the values to each grid of `fits`, and stores the weighted sums in it.
  template <int kCount>
  HWY_INLINE void round(Range range, Fit (&fits)[kCount]) const {
    Floats per_step[kCount];
    TEMPER_UNROLL
    for (int grid = 0; grid < kCount; ++grid) {
      per_step[grid] = inverse(fits[grid].step);
      fits[grid].codes = fits[grid].squares = fits[grid].products = zero();
    }
    for (int index = 0; index < count; ++index) {
      TEMPER_UNROLL
      for (int grid = 0; grid < kCount; ++grid) {
        Fit& fit = fits[grid];
        const Floats nearest = range.round(subtract_origin(fit.origin, index), per_step[grid]);
        const Floats weighted = nearest * weights[index];
        if constexpr (kHasMinimum) fit.codes = fit.codes + weighted;
        fit.squares = hn::MulAdd(weighted, nearest, fit.squares);
        fit.products = hn::MulAdd(weighted, values[index], fit.products);
      }
    }
  }

  // Refits each grid of `fits` to its codes, and passes it to `best`.
  template <int kCount>
  HWY_INLINE void refine(Range range, Fit (&fits)[kCount], Floats max_origin, Best& best) const {
    round(range, fits);
    TEMPER_UNROLL
    for (int grid = 0; grid < kCount; ++grid) {
      const Fit fit = refit(fits[grid], max_origin);
      best.consider(fit.step, fit.origin, compute_error(fit));
    }
  }

  // Returns the least-squares grid for the codes of `fit`, with an origin of at most `max_origin`.
  HWY_INLINE Fit refit(Fit fit, Floats max_origin) const {
    if constexpr (kHasMinimum) {
      const Floats determinant = weight * fit.squares - fit.codes * fit.codes;
      const Floats unconstrained =
          (fit.squares * sum - fit.codes * fit.products) * inverse(determinant);
      fit.origin =
          hn::Min(hn::IfThenElse(determinant > zero(), unconstrained, fit.origin), max_origin);
    }
    fit.step = (fit.products - fit.origin * fit.codes) * inverse(fit.squares);
    return fit;
  }

  // Returns the squared error of `fit`, minus the values' own sum of squares.
  HWY_INLINE Floats compute_error(const Fit& fit) const {
    const Floats cross = fit.origin * fit.codes - fit.products;
    return fit.step * (fit.step * fit.squares + cross + cross) +
           fit.origin * (fit.origin * weight - sum - sum);
  }
};

template <bool kHasMinimum>
class Search {
 public:
  explicit Search(const BlockLayout& layout)
      : layout_(layout),
        range_(layout.codes.front()),
        group_count_(static_cast<int>(layout.group_scales.size())),
        group_size_(static_cast<int>(layout.codes.size()) / group_count_),
        side_(layout.is_grouped() ? kGridCount : 2) {
    for (int index = 0; index < side_ * side_; ++index) starts_[index] = compute_start(index);
  }

  bool encode(const Tile& tile) {
    tile.transpose(group_count_ * group_size_, values_);
    max_magnitude_ = zero();
    for (int index = 0; index < group_count_; ++index) fit_group(index, tile.importance);
    if (layout_.is_grouped()) {
      fit_scales();
    } else {
      scale_ = steps_[0] = round_to_f16(steps_[0]);
      minimum_ = origins_[0] = round_to_f16(origins_[0]);
    }
    write(tile);
    return hn::AllTrue(kF32, hn::And(max_magnitude_ < splat(kMaxMagnitude),
                                     hn::IsFinite(hn::Abs(scale_) + hn::Abs(minimum_))));
  }

 private:
  struct Start {
    float step;   // As a fraction of the values' range.
    float inset;  // From the minimum value to the origin, in steps.
  };

  Start compute_start(int index) const {
    if constexpr (kHasMinimum) {
      // Each end of the grid lies a fraction of a step inside or outside the values.
      const auto inset = [&](int part) { return 1.1F * get_interval_midpoint(part, side_) - 0.5F; };
      const float bottom = inset(index / side_);
      return {1 / (range_.high + bottom + inset(index % side_)), bottom};
    }
    // The largest value goes to the longer side of the range, near its end.
    const float reach = std::clamp(-0.11F * range_.low, 2.0F, 3.5F);
    return {1 / (range_.low - 0.8F + reach * get_interval_midpoint(index, side_ * side_)), 0};
  }

  int64_t get_group_offset(int index) const { return int64_t{index} * group_size_; }

  HWY_INLINE Group<kHasMinimum> get_group(int index) const {
    const int64_t first = get_group_offset(index);
    return {values_ + first, weights_ + first, group_size_, group_weights_[index], sums_[index]};
  }

  void fit_group(int index, const float* importance) {
    const Floats* values = values_ + get_group_offset(index);
    Floats min_value = values[0];
    Floats max_value = values[0];
    for (int at = 0; at < group_size_; at += 2) {
      min_value = hn::Min(min_value, hn::Min(values[at], values[at + 1]));
      max_value = hn::Max(max_value, hn::Max(values[at], values[at + 1]));
    }
    compute_weights(index, importance);
    max_magnitude_ = hn::Max(max_magnitude_, hn::Max(max_value, hn::Neg(min_value)));
    const Best best = kHasMinimum ? search_affine_grid(get_group(index), min_value, max_value)
                                  : search_symmetric_grid(get_group(index), min_value, max_value);
    steps_[index] = best.first;
    origins_[index] = best.second;
  }

  HWY_INLINE void compute_weights(int index, const float* importance) {
    const Floats* values = values_ + get_group_offset(index);
    Floats* weights = weights_ + get_group_offset(index);
    if (importance != nullptr) {
      importance += get_group_offset(index);
      for (int at = 0; at < group_size_; ++at) weights[at] = splat(importance[at]);
    } else {
      Floats magnitudes = zero();
      for (int at = 0; at < group_size_; at += 2) {
        magnitudes = magnitudes + (hn::Abs(values[at]) + hn::Abs(values[at + 1]));
      }
      const Floats per_mean = splat_count(group_size_) * inverse(magnitudes);
      for (int at = 0; at < group_size_; ++at) {
        weights[at] = hn::MulAdd(hn::Abs(values[at]), per_mean, splat(1));
      }
    }
    Floats weight = zero();
    Floats sum = zero();
    for (int at = 0; kHasMinimum && at < group_size_; ++at) {
      weight = weight + weights[at];
      sum = sum + weights[at] * values[at];
    }
    group_weights_[index] = weight;
    sums_[index] = sum;
  }

  HWY_INLINE Best search_symmetric_grid(const Group<kHasMinimum>& group, Floats min_value,
                                        Floats max_value) const {
    const Floats extreme = hn::IfThenElse(hn::Neg(min_value) > max_value, min_value, max_value);
    Best best;
    for (int first = 0; first < side_ * side_; first += kGridCount) {
      Fit fits[kGridCount];
      TEMPER_UNROLL
      for (int grid = 0; grid < kGridCount; ++grid) {
        fits[grid].step = extreme * splat(starts_[first + grid].step);
        fits[grid].origin = zero();
      }
      group.refine(range_, fits, zero(), best);
    }
    return best;
  }

  HWY_INLINE Best search_affine_grid(const Group<kHasMinimum>& group, Floats min_value,
                                     Floats max_value) const {
    // A K format's group origins cannot be positive.
    const Floats max_origin = splat(layout_.is_grouped() ? 0 : INFINITY);
    min_value = hn::Min(min_value, max_origin);
    Best best;
    for (int first = 0; first < side_ * side_; first += kGridCount) {
      Fit fits[kGridCount];
      TEMPER_UNROLL
      for (int grid = 0; grid < kGridCount; ++grid) {
        const Start start = starts_[first + grid];
        fits[grid].step = (max_value - min_value) * splat(start.step);
        fits[grid].origin = hn::MulAdd(splat(start.inset), fits[grid].step, min_value);
      }
      group.refine(range_, fits, max_origin, best);
    }
    Fit refined[] = {{best.first, best.second}};
    group.refine(range_, refined, max_origin, best);
    return best;
  }

  void fit_scales() {
    Floats extreme_step = zero();
    Floats min_origin = zero();
    for (int index = 0; index < group_count_; ++index) {
      extreme_step = hn::IfThenElse(hn::Abs(steps_[index]) > hn::Abs(extreme_step), steps_[index],
                                    extreme_step);
      min_origin = hn::Min(min_origin, origins_[index]);
    }
    scale_ = extreme_step / splat(Range(layout_.group_scales.front()).get_extreme());
    minimum_ = zero();
    if constexpr (kHasMinimum) {
      minimum_ = hn::Neg(min_origin) / splat(Range(layout_.group_offsets.front()).high);
    }
    for (int index = 0; index < group_count_; ++index) choose_multiples(index);
    refit_scales();
    for (int index = 0; index < group_count_; ++index) {
      steps_[index] = scale_ * multiples_[index];
      origins_[index] = hn::Neg(minimum_) * offsets_[index];
    }
  }

  // Chooses the integer scale and offset of group `index`, from the neighbors of its unconstrained
  // grid.
  void choose_multiples(int index) {
    const Range multiples(layout_.group_scales.front());
    const Range offsets(kHasMinimum ? layout_.group_offsets.front() : BitField());
    const Floats half_side = splat((kGridCount - 1) / 2.0F);
    const Floats first_multiple = steps_[index] * inverse(scale_) - half_side;
    const Floats first_offset = hn::Neg(origins_[index]) * inverse(minimum_) - half_side;
    const Group<kHasMinimum> values = get_group(index);
    Best best;
    for (int row = 0; row < (kHasMinimum ? kGridCount : 1); ++row) {
      const Floats offset = offsets.round(first_offset + splat_count(row), splat(1));
      Floats tried[kGridCount];
      Fit fits[kGridCount];
      TEMPER_UNROLL
      for (int column = 0; column < kGridCount; ++column) {
        tried[column] = multiples.round(first_multiple + splat_count(column), splat(1));
        fits[column].step = scale_ * tried[column];
        fits[column].origin = hn::Neg(minimum_) * offset;
      }
      values.round(range_, fits);
      TEMPER_UNROLL
      for (int column = 0; column < kGridCount; ++column) {
        best.consider(tried[column], offset, values.compute_error(fits[column]));
      }
    }
    multiples_[index] = best.first;
    offsets_[index] = best.second;
  }

  // Least squares for value = scale * (multiple * code) - minimum * offset.
  void refit_scales() {
    Floats scale_scale = zero();
    Floats scale_minimum = zero();
    Floats minimum_minimum = zero();
    Floats scale_value = zero();
    Floats minimum_value = zero();
    for (int index = 0; index < group_count_; ++index) {
      const Floats multiple = multiples_[index];
      const Floats offset = hn::Neg(offsets_[index]);
      Fit fits[] = {{scale_ * multiple, minimum_ * offset}};
      get_group(index).round(range_, fits);
      const Fit& fit = fits[0];
      scale_scale = scale_scale + multiple * multiple * fit.squares;
      scale_minimum = scale_minimum + multiple * offset * fit.codes;
      minimum_minimum = minimum_minimum + offset * offset * group_weights_[index];
      scale_value = scale_value + multiple * fit.products;
      minimum_value = minimum_value + offset * sums_[index];
    }
    // If the system is nearly singular, the minimum is left unchanged.
    const Floats diagonal = scale_scale * minimum_minimum;
    const Floats determinant = diagonal - scale_minimum * scale_minimum;
    const Floats unconstrained =
        (minimum_value * scale_scale - scale_value * scale_minimum) / determinant;
    minimum_ = round_to_f16(
        hn::IfThenElse(determinant > splat(0x1p-10F) * diagonal, unconstrained, minimum_));
    scale_ = round_to_f16((scale_value - minimum_ * scale_minimum) * inverse(scale_scale));
  }

  // Returns `integers` in the form that BitRun::shift applies to.
  HWY_INLINE static Integers shift_into_high_bits(Integers integers, const BitField& field) {
    return hn::ShiftLeft<16>(integers - hn::Set(kI32, field.zero));
  }

  HWY_INLINE static Integers get_f16_bits(Floats value) {
    uint16_t bits[kLanes];
    store(value, reinterpret_cast<Float16*>(bits));
    return hn::PromoteTo(kI32, hn::LoadU(kNarrow<uint16_t>, bits));
  }

  void write(const Tile& tile) {
    const Range range = range_;
    const BitField code = layout_.codes.front();
    Integers* field = fields_;
    for (int index = 0; index < group_count_; ++index) {
      const Group<kHasMinimum> values = get_group(index);
      const Floats origin = origins_[index];
      const Floats per_step = inverse(steps_[index]);
      for (int at = 0; at < values.count; ++at) {
        *field++ = shift_into_high_bits(
            range.round_to_bits(values.subtract_origin(origin, at), per_step), code);
      }
    }
    for (int index = 0; layout_.is_grouped() && index < group_count_; ++index) {
      field[index] =
          shift_into_high_bits(hn::ConvertTo(kI32, multiples_[index]), layout_.group_scales[index]);
      if constexpr (kHasMinimum) {
        field[group_count_ + index] = shift_into_high_bits(hn::ConvertTo(kI32, offsets_[index]),
                                                           layout_.group_offsets[index]);
      }
    }

    Integers* word = words_;
    for (const std::vector<BitRun>& runs : layout_.word_runs) {
      Integers bits = hn::Zero(kI32);
      for (const BitRun& run : runs) {
        const Integers moved = hn::Shr(fields_[run.field], hn::Set(kI32, run.shift));
        bits = hn::OrAnd(bits, moved, hn::Set(kI32, run.mask));
      }
      *word++ = bits;
    }
    words_[layout_.scale_offset / 2] = get_f16_bits(scale_);
    if constexpr (kHasMinimum) words_[layout_.minimum_offset / 2] = get_f16_bits(minimum_);
    tile.scatter(words_, word - words_);
  }

  Floats values_[kMaxValueCount];
  Floats weights_[kMaxValueCount];
  Floats group_weights_[kMaxGroupCount];
  Floats sums_[kMaxGroupCount];
  Floats steps_[kMaxGroupCount];
  Floats origins_[kMaxGroupCount];
  Floats multiples_[kMaxGroupCount];
  Floats offsets_[kMaxGroupCount];
  Floats scale_;
  Floats minimum_;
  Floats max_magnitude_;
  Integers fields_[kMaxValueCount + 2 * kMaxGroupCount];
  Integers words_[kMaxWordCount];
  const BlockLayout& layout_;
  Range range_;
  int group_count_;
  int group_size_;
  int side_;  // Its square is the number of starting grids. K formats benefit from more.
  Start starts_[kGridCount * kGridCount];
};

// Prefetches the first `count` of `bytes` and returns the remainder.
std::span<const std::byte> prefetch(std::span<const std::byte> bytes, size_t count) {
  constexpr size_t kCacheLine = 64;
  count = std::min(count, bytes.size());
  for (size_t at = 0; at < count; at += kCacheLine) hwy::Prefetch(&bytes[at]);
  return bytes.subspan(count);
}

template <bool kHasMinimum>
bool search_all(const BlockLayout& layout, std::span<const float> values,
                std::span<const float> importance, std::byte* blocks,
                std::span<const std::byte> prefetch_bytes) {
  Search<kHasMinimum> search(layout);
  const int64_t length = std::ssize(layout.codes);
  const auto bytes = static_cast<int64_t>(layout.bytes);
  // Without per-column importance, each block is treated as a row.
  const int64_t column_count = importance.empty() ? length : std::ssize(importance);
  const int64_t row_count = std::ssize(values) / column_count;
  const int64_t row_bytes = column_count / length * bytes;
  const size_t prefetch_step =
      prefetch_bytes.size() / divide_rounding_up(row_count * column_count, kLanes * length);
  bool fits = true;
  for (int64_t row = 0; row < row_count; row += kLanes) {
    std::byte* to = blocks + row * row_bytes;
    for (int64_t column = 0; column < column_count; column += length, to += bytes) {
      prefetch_bytes = prefetch(prefetch_bytes, prefetch_step);
      fits &= search.encode({.values = &values[row * column_count + column],
                             .value_stride = column_count,
                             .importance = importance.empty() ? nullptr : &importance[column],
                             .blocks = to,
                             .block_stride = row_bytes,
                             .count = std::min(kLanes, row_count - row)});
    }
  }
  return fits;
}

bool search(const BlockLayout& layout, std::span<const float> values,
            std::span<const float> importance, std::byte* blocks,
            std::span<const std::byte> prefetch_bytes) {
  if (values.empty()) return true;
  return (layout.has_minimum() ? search_all<true> : search_all<false>)(layout, values, importance,
                                                                       blocks, prefetch_bytes);
}

}  // namespace
}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper {

bool search_blocks(InstructionSet set, const BlockLayout& layout, std::span<const float> values,
                   std::span<const float> importance, std::byte* blocks,
                   std::span<const std::byte> prefetch_bytes) {
  using namespace cpu;
  return TEMPER_VERSION_FOR(set, search)(layout, values, importance, blocks, prefetch_bytes);
}

}  // namespace temper
#endif
