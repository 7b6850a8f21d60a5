// The time of a decoding pass as a function of its token count.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "runtime/base/units.h"

namespace temper {

// A pass of one token costs 1, and each further token adds `token_cost`: near 0 if the pass is
// bound by memory bandwidth, and near 1 if by arithmetic.
class PassCost {
 public:
  explicit PassCost(double token_cost) : token_cost_(token_cost) {}

  double get_token_cost() const { return token_cost_; }
  // `token_count` must be positive.
  double estimate_cost(size_t token_count) const {
    return 1 + token_cost_ * static_cast<double>(token_count - 1);
  }

  // Adjusts the token cost by one gradient step toward the ratio of `duration` to that of the
  // previous pass. Ratios of consecutive passes cancel slow changes in context length and load.
  void record_pass(size_t token_count, Seconds duration) {
    if (previous_duration_.count() > 0 && duration.count() > 0) {
      const double cost = estimate_cost(token_count);
      const double previous_cost = estimate_cost(previous_token_count_);
      const double error = std::log(duration / previous_duration_ * previous_cost / cost);
      // The derivative of log(cost / previous_cost) with respect to log(token_cost_).
      const double gradient = 1 / previous_cost - 1 / cost;
      // A preempted pass is an outlier, so the error is clipped.
      const double step = kLearningRate * gradient * std::clamp(error, -kMaxError, kMaxError);
      token_cost_ = std::clamp(token_cost_ * std::exp(step), kMinTokenCost, kMaxTokenCost);
    }
    previous_token_count_ = token_count;
    previous_duration_ = duration;
  }

 private:
  static constexpr double kLearningRate = 1;
  static constexpr double kMaxError = 0.3;
  // The upper limit leaves confident drafts worthwhile, so that measurements continue.
  static constexpr double kMinTokenCost = 0.02;
  static constexpr double kMaxTokenCost = 0.7;

  double token_cost_;
  size_t previous_token_count_ = 1;
  Seconds previous_duration_{};
};

}  // namespace temper
