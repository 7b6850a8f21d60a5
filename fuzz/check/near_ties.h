// Rounding decides a near-tie between experts, and so all later outputs of the model. Only
// `verify`, which sees the runtime's choice, can check those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

namespace temper::fuzz {

// A callback for ForwardSettings::on_routing.
class NearTieFinder {
 public:
  // `tolerance` is absolute: router scores have unit variance in a synthetic model.
  NearTieFinder(size_t token_count, double tolerance)
      : token_count_(token_count), determined_token_count_(token_count), tolerance_(tolerance) {}

  void operator()(std::span<const double> scores, std::span<const int32_t> experts) {
    const size_t expert_count = scores.size() / token_count_;
    const size_t used_count = experts.size() / token_count_;
    for (size_t token = 0; token < determined_token_count_; ++token) {
      const std::span row = scores.subspan(token * expert_count, expert_count);
      const double threshold = row[experts[(token + 1) * used_count - 1]] - tolerance_;
      const auto count =
          std::ranges::count_if(row, [&](double score) { return score >= threshold; });
      if (std::cmp_greater(count, used_count)) determined_token_count_ = token;
    }
  }

  // Returns the number of tokens before the first for which an unused expert scores within the
  // tolerance of a used one.
  size_t get_determined_token_count() const { return determined_token_count_; }

 private:
  size_t token_count_;
  size_t determined_token_count_;
  double tolerance_;
};

}  // namespace temper::fuzz
