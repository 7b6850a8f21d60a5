// Draft tokens, and the estimate of how often the model accepts them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/text/tokenizer.h"

namespace temper {

inline constexpr size_t kMaxDraftLength = 15;

struct DraftToken {
  Token token = 0;
  // Identifies the evidence for the token, such as the length of the matching n-gram. Below
  // AcceptanceRates::kClassCount.
  uint8_t evidence_class = 0;
  // The expected acceptance rate of that class, before any observation.
  float prior_rate = 0;
};

// Predicted next tokens of one sequence.
class Draft {
 public:
  void clear() { size_ = 0; }
  // Requires size() < kMaxDraftLength.
  void push_back(const DraftToken& token) { tokens_[size_++] = token; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const DraftToken& operator[](size_t index) const { return tokens_[index]; }

 private:
  std::array<DraftToken, kMaxDraftLength> tokens_;
  size_t size_ = 0;
};

// Exponentially weighted acceptance rates by evidence class, for one request.
class AcceptanceRates {
 public:
  static constexpr size_t kClassCount = 32;

  // Returns the probability that the model generates `token`, if it generated the draft's earlier
  // tokens.
  double estimate_rate(const DraftToken& token) const {
    const Counts& counts = counts_[token.evidence_class];
    return (counts.accepted + kPriorWeight * token.prior_rate) / (counts.total + kPriorWeight);
  }

  // Compares `draft` with the `generated` tokens, up to the first difference.
  void record_outcome(const Draft& draft, std::span<const Token> generated) {
    for (size_t index = 0; index < draft.size() && index < generated.size(); ++index) {
      const bool is_accepted = draft[index].token == generated[index];
      Counts& counts = counts_[draft[index].evidence_class];
      counts = {kDecay * counts.accepted + (is_accepted ? 1 : 0), kDecay * counts.total + 1};
      if (!is_accepted) return;
    }
  }

 private:
  static constexpr double kPriorWeight = 4;  // In observations.
  static constexpr double kDecay = 0.97;

  struct Counts {
    double accepted = 0;
    double total = 0;
  };

  std::array<Counts, kClassCount> counts_{};
};

}  // namespace temper
