#include "fuzz/case/logits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

// `fraction` is the token id divided by the vocabulary size.
double generate_pattern_value(LogitPattern pattern, double fraction, Random& random) {
  switch (pattern) {
    case LogitPattern::normal:
    case LogitPattern::peaked: break;
    case LogitPattern::ties: return std::round(random.next_normal());
    case LogitPattern::ascending: return 8 * fraction - 4;
    case LogitPattern::descending: return 4 - 8 * fraction;
  }
  return random.next_normal();
}

}  // namespace

std::vector<float> generate_logits(const SamplerCase& sampler, uint64_t seed) {
  Random random(seed, "logits");
  const auto convert_to_logit = [&](double value) {
    return static_cast<float>(value * sampler.logit_scale + sampler.logit_offset);
  };
  std::vector<float> logits(sampler.vocabulary_size);
  for (size_t token = 0; token < logits.size(); ++token) {
    const double fraction = static_cast<double>(token) / static_cast<double>(logits.size());
    logits[token] = convert_to_logit(generate_pattern_value(sampler.pattern, fraction, random));
  }
  for (int peak = 0; sampler.pattern == LogitPattern::peaked && peak < 12; ++peak) {
    // Special tokens are at the end of a vocabulary, where a vectorized loop has its remainder.
    const size_t span = peak % 3 == 0 ? std::min<size_t>(logits.size(), 8) : logits.size();
    const size_t token = logits.size() - 1 - random.next_below(span);
    logits[token] = convert_to_logit(12 + random.next_normal());
  }
  return logits;
}

std::vector<int32_t> generate_history(const SamplerCase& sampler, std::span<const float> logits,
                                      uint64_t seed) {
  constexpr size_t kMaxFavouriteCount = 24;
  if (sampler.history_length == 0) return {};
  Random random(seed, "history");
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const size_t favourite_count = std::min(tokens.size(), kMaxFavouriteCount);
  std::ranges::partial_sort(tokens, tokens.begin() + static_cast<ptrdiff_t>(favourite_count), {},
                            [&](int32_t token) { return std::pair(-logits[token], token); });
  std::vector<int32_t> history(sampler.history_length);
  for (size_t age = 0; age < history.size(); ++age) {
    // Two favourites for each doubling of the age.
    Random age_random(seed, static_cast<uint64_t>(std::bit_width(age)) * 2 + random.next_below(2));
    history[history.size() - 1 - age] =
        random.next_bool(0.7) ? tokens[age_random.next_below(favourite_count)]
                              : static_cast<int32_t>(random.next_below(logits.size()));
  }
  return history;
}

}  // namespace temper::fuzz
