#include "fuzz/generate/extents.h"

#include "fuzz/generate/random_choices.h"

namespace temper::fuzz {
namespace {

// The mean cost of a case is much less than its budget unless some extents are drawn again.
constexpr int kMaxRedrawCount = 4;
// A production case may exceed its budget up to this cost, for one extent to have a real value.
constexpr double kMaxRealValueCost = 1.5e8;
constexpr double kMinProductionBudget = 1e6;

// Returns the largest extent of `range` within `budget`, or its minimum. It changes the value.
int64_t find_largest_extent(const ExtentRange& range, double budget,
                            const std::function<double()>& estimate_cost) {
  int64_t low = range.minimum;
  for (int64_t high = range.maximum; low < high;) {
    *range.value = low + (high - low + 1) / 2;
    if (estimate_cost() <= budget) {
      low = *range.value;
    } else {
      high = *range.value - 1;
    }
  }
  return low;
}

int64_t draw_extent_between(Random& random, const ExtentRange& range, int64_t low, int64_t high) {
  int64_t extent = draw_log_uniform(random, low, high);
  const uint64_t kind = random.next_below(3);
  if (kind == 0) {
    std::vector<int64_t> real_values = *range.real_values;
    std::erase_if(real_values, [&](int64_t value) { return value < low || value > high; });
    if (!real_values.empty()) extent = random.choose(real_values);
  } else if (kind == 1) {
    const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(extent)));
    extent = std::min(power + range.step * pick_one(random, {-1, 0, 1, 1}), high);
  }
  return std::max(extent / range.step * range.step, range.minimum);
}

// Fixes `range` at one of the larger real values that cost at most `max_cost`, if there is one.
void fix_at_real_value(Random& random, ExtentRange& range, double max_cost,
                       const std::function<double()>& estimate_cost) {
  const int64_t high = find_largest_extent(range, max_cost, estimate_cost);
  std::vector<int64_t> values = *range.real_values;
  std::erase_if(values, [&](int64_t value) { return value < range.minimum || value > high; });
  if (!values.empty()) {
    const int64_t first = random.choose(values);
    const int64_t value = std::max(first, random.choose(values));
    range.minimum = range.maximum = std::max(value / range.step * range.step, range.minimum);
  }
  *range.value = range.minimum;
}

}  // namespace

const std::vector<int64_t> RealExtents::kTokenCounts = {1,  2,   4,   8,   16,  32,   40,   64,
                                                        96, 128, 256, 384, 512, 1024, 2048, 4096};
const std::vector<int64_t> RealExtents::kHiddenSizes = {
    256,  384,  576,  768,  896,  1024, 1152,  1536,  2048,  2560,  2880,  3072,  3584,  3840,
    4096, 4864, 5120, 5376, 6912, 8192, 10240, 11008, 12288, 14336, 15360, 18944, 21504, 28672};
const std::vector<int64_t> RealExtents::kVocabularySizes = {30522,  32000,  32064,  32768,  49152,
                                                            50257,  128256, 151936, 152064, 201088,
                                                            256000, 262144, 262208};
const std::vector<int64_t> RealExtents::kOutputSizes = [] {
  std::vector<int64_t> sizes = kHiddenSizes;
  sizes.insert(sizes.end(), kVocabularySizes.begin(), kVocabularySizes.end());
  return sizes;
}();
const std::vector<int64_t> RealExtents::kContextLengths = {128,  512,   1024,  2048,  4096,
                                                           8192, 32768, 40960, 131072};
const std::vector<int64_t> RealExtents::kHeadDims = {32, 64, 80, 96, 112, 128, 192, 256, 512, 576};
const std::vector<int64_t> RealExtents::kSmallCounts = {2,  3,  4,  5,  6,  7,  8,  12, 16, 24,
                                                        28, 32, 36, 40, 48, 62, 64, 80, 96, 128};

void draw_extents(Random& random, std::vector<ExtentRange> ranges, double budget,
                  const std::function<double()>& estimate_cost) {
  for (const ExtentRange& range : ranges) *range.value = range.minimum;
  shuffle(random, ranges);
  if (budget >= kMinProductionBudget && random.next_bool(0.4)) {
    fix_at_real_value(random, ranges.back(), std::max(budget, kMaxRealValueCost), estimate_cost);
    budget = std::max(budget, estimate_cost() + budget / 2);
  }
  const double fixed_cost = estimate_cost();
  // An earlier extent may leave most of the budget to the later ones.
  const double reserve_factor = pick_one(random, {1.0, 2.0, 4.0});
  for (size_t index = 0; index < ranges.size(); ++index) {
    double share = 1;
    for (size_t later = index + 1; later < std::min<size_t>(ranges.size(), 3); ++later) {
      share /= reserve_factor;
    }
    const ExtentRange& range = ranges[index];
    const int64_t high =
        find_largest_extent(range, fixed_cost + (budget - fixed_cost) * share, estimate_cost);
    const bool is_large = random.next_bool(0.4);
    *range.value =
        draw_extent_between(random, range, std::max(is_large ? high / 4 : 0, range.minimum), high);
  }
  for (int redraw = 0; redraw < kMaxRedrawCount && estimate_cost() < budget / 3; ++redraw) {
    const ExtentRange& range = ranges[random.next_below(ranges.size())];
    const int64_t low = *range.value;
    const int64_t high = std::max(low, find_largest_extent(range, budget, estimate_cost));
    *range.value = std::max(low, draw_extent_between(random, range, std::max(high / 2, low), high));
  }
}

}  // namespace temper::fuzz
