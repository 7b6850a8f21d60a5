// Given a group's scale, its best codes are those of the nearest levels, and given the codes, the
// best scale is a least-squares fit. So each format tries a few scales that it can store, around
// those that map the largest value to the end of the codebook. The squares are weighted as in
// block_search.cc.
#include "runtime/quantize/codebook_search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "runtime/graph/visit_type.h"

namespace temper {
namespace {

using blocks::IQ4_NL;
using blocks::IQ4_XS;
using blocks::Mxfp4;

constexpr int kGroupSize = 32;
// No f16 scale can represent a larger value, and the sums could overflow.
constexpr float kMaxMagnitude = 1e9F;

// The nearest level changes only at multiples of 1/2, so a table over those finds it.
template <class Block>
struct NearestLevels {
  static constexpr int kSize = 4 * Block::kLevelBias;

  constexpr NearestLevels() {
    for (int entry = 0; entry < kSize; ++entry) {
      const auto get_distance = [&](int code) {
        const int quarters = 4 * (Block::get_level(code) + Block::kLevelBias) - (2 * entry + 1);
        return quarters < 0 ? -quarters : quarters;
      };
      for (uint8_t code = 0; code < 16; ++code) {
        if (get_distance(code) < get_distance(codes[entry])) codes[entry] = code;
      }
      levels[entry] = static_cast<float>(Block::get_level(codes[entry]));
    }
  }

  static int get_entry(float level) {
    // In this order of arguments, NaN from a scale that overflowed gives 0.
    return static_cast<int>(std::min(std::max(0.0F, 2 * level + kSize / 2.0F), kSize - 1.0F));
  }

  std::array<uint8_t, kSize> codes{};
  std::array<float, kSize> levels{};
};

// The weighted sums over a group's codes from which the error of any scale follows.
struct Fit {
  float squares = 0;   // Of the levels.
  float products = 0;  // Of the levels and the values.

  float get_best_scale() const { return squares > 0 ? products / squares : 0; }
  // Returns the squared error, minus the values' own sum of squares.
  float get_error(float scale) const { return scale * (scale * squares - 2 * products); }
};

template <class Block>
class Group {
 public:
  // `importance` may be null.
  void load(const float* values, const float* importance) {
    values_ = values;
    float total = 0;
    extreme_ = 0;
    for (int index = 0; index < kGroupSize; ++index) {
      total += std::abs(values[index]);
      if (std::abs(values[index]) > std::abs(extreme_)) extreme_ = values[index];
    }
    const float per_mean = kGroupSize * invert(total);
    for (int index = 0; index < kGroupSize; ++index) {
      weights_[index] =
          importance != nullptr ? importance[index] : 1 + std::abs(values[index]) * per_mean;
    }
  }

  // Returns the value of the largest magnitude.
  float get_extreme() const { return extreme_; }

  Fit fit_codes(float scale) const {
    const std::array<int, kGroupSize> entries = find_entries(scale);
    // Four independent sums vectorize.
    std::array<float, 4> squares{};
    std::array<float, 4> products{};
    for (int first = 0; first < kGroupSize; first += 4) {
      for (int lane = 0; lane < 4; ++lane) {
        const float level = kNearest.levels[entries[first + lane]];
        const float weighted = weights_[first + lane] * level;
        squares[lane] += weighted * level;
        products[lane] += weighted * values_[first + lane];
      }
    }
    return {squares[0] + squares[1] + squares[2] + squares[3],
            products[0] + products[1] + products[2] + products[3]};
  }

  // Returns the integer in [low, high] for which get_scale(integer) has the least error.
  template <class GetScale>
  int choose_scale(int low, int high, const GetScale& get_scale) const {
    int best = low;
    float min_error = INFINITY;
    for (int candidate = low; candidate <= high; ++candidate) {
      const float scale = get_scale(candidate);
      const float error = fit_codes(scale).get_error(scale);
      if (error < min_error) best = candidate;
      min_error = std::min(min_error, error);
    }
    return best;
  }

  // Returns the best real scale. The codebook is not symmetric, so the extreme value is tried near
  // both of its ends.
  float search_scale() const {
    float best = 0;
    float min_error = 0;
    const auto try_scale = [&](float start) {
      const Fit fit = fit_codes(start);
      const float error = fit.get_error(fit.get_best_scale());
      if (error < min_error) best = fit.get_best_scale();
      min_error = std::min(min_error, error);
    };
    for (const int end : {Block::get_level(0), Block::get_level(15)}) {
      for (const float reach : {0.82F, 0.89F, 0.95F, 1.0F, 1.05F, 1.11F, 1.18F}) {
        try_scale(extreme_ / (static_cast<float>(end) * reach));
      }
    }
    try_scale(best);
    return best;
  }

  // Stores the nearest codes for `scale` in the 16 bytes at `nibbles`.
  void store_codes(float scale, uint8_t* nibbles) const {
    const std::array<int, kGroupSize> entries = find_entries(scale);
    for (int index = 0; index < kGroupSize / 2; ++index) {
      nibbles[index] = static_cast<uint8_t>(kNearest.codes[entries[index]] |
                                            kNearest.codes[entries[index + kGroupSize / 2]] << 4);
    }
  }

 private:
  static constexpr NearestLevels<Block> kNearest{};

  static float invert(float value) { return std::abs(value) < 1e-36F ? 0 : 1 / value; }

  std::array<int, kGroupSize> find_entries(float scale) const {
    const float inverse = invert(scale);
    std::array<int, kGroupSize> entries;
    for (int index = 0; index < kGroupSize; ++index) {
      entries[index] = kNearest.get_entry(values_[index] * inverse);
    }
    return entries;
  }

  const float* values_ = nullptr;
  std::array<float, kGroupSize> weights_{};
  float extreme_ = 0;
};

// Values that are already in the format are reproduced: it tries the scale that puts the extreme
// value between 8 and 16, and that scale's two neighbors.
void encode_block(std::span<const Group<Mxfp4>, 1> groups, Mxfp4& block) {
  // The errors of tiny values would underflow, and so would all be equal.
  constexpr float kMinSearchedMagnitude = 1e-15F;
  const Group<Mxfp4>& group = groups[0];
  const auto get_scale = [](int bits) {
    return to_float(PowerOfTwoScale{static_cast<uint8_t>(bits)});
  };
  block.scale = from_float<PowerOfTwoScale>(group.get_extreme() / 8);
  if (std::abs(group.get_extreme()) > kMinSearchedMagnitude) {
    block.scale.bits = static_cast<uint8_t>(
        group.choose_scale(block.scale.bits - 1, block.scale.bits + 1, get_scale));
  }
  group.store_codes(to_float(block.scale), block.low);
}

void encode_block(std::span<const Group<IQ4_NL>, 1> groups, IQ4_NL& block) {
  block.scale = from_float<Float16>(groups[0].search_scale());
  groups[0].store_codes(to_float(block.scale), block.low);
}

void encode_block(std::span<const Group<IQ4_XS>, 8> groups, IQ4_XS& block) {
  constexpr int kBias = IQ4_XS::kGroupScaleBias;
  std::array<float, 8> scales{};
  std::ranges::transform(groups, scales.begin(), &Group<IQ4_XS>::search_scale);
  const float extreme = std::ranges::max(scales, {}, [](float scale) { return std::abs(scale); });
  block.scale = from_float<Float16>(extreme / -kBias);
  const float unit = to_float(block.scale);
  const auto get_scale = [&](int multiple) { return unit * static_cast<float>(multiple); };
  for (size_t index = 0; index < groups.size(); ++index) {
    const float exact = std::isnormal(unit) ? scales[index] / unit : 0;
    const auto below = static_cast<int>(std::clamp<float>(std::floor(exact), -kBias, kBias - 2));
    const int multiple = groups[index].choose_scale(below, below + 1, get_scale);
    groups[index].store_codes(get_scale(multiple), block.low + index * kGroupSize / 2);
    block.group_low_bits[index / 2] |= ((multiple + kBias) & 15) << index % 2 * 4;
    block.group_high_bits |= (multiple + kBias) >> 4 << 2 * index;
  }
}

template <class Block>
bool encode_blocks(std::span<const float> values, std::span<const float> importance,
                   std::byte* bytes) {
  const auto is_in_range = [](float value) { return std::abs(value) < kMaxMagnitude; };
  if (!std::ranges::all_of(values, is_in_range)) return false;
  std::array<Group<Block>, Block::kBlockSize / kGroupSize> groups;
  for (size_t offset = 0; offset < values.size(); bytes += sizeof(Block)) {
    for (Group<Block>& group : groups) {
      group.load(&values[offset],
                 importance.empty() ? nullptr : &importance[offset % importance.size()]);
      offset += kGroupSize;
    }
    Block block{};
    encode_block(groups, block);
    if (!std::isfinite(to_float(block.scale))) return false;
    std::memcpy(bytes, &block, sizeof(Block));
  }
  return true;
}

}  // namespace

bool has_codebook(ElementType type) {
  return is_quantized_weight(type) &&
         visit_quantized(type, []<class T>(std::type_identity<T>) { return T::kHasCodebook; });
}

bool search_codebook_blocks(ElementType type, std::span<const float> values,
                            std::span<const float> importance, std::byte* blocks) {
  return visit_quantized(type, [&]<class Block>(std::type_identity<Block>) -> bool {
    if constexpr (Block::kHasCodebook) {
      return encode_blocks<Block>(values, importance, blocks);
    } else {
      fail(ErrorCode::internal, "{} has no codebook", get_name(type));
    }
  });
}

}  // namespace temper
