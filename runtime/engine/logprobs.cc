#include "runtime/engine/logprobs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "runtime/cpu/simd/routines.h"

namespace temper {

double compute_log_sum_exp(std::span<const float> logits) {
  const cpu::VectorRoutines& routines = cpu::get_fastest_vector_routines();
  const float max_logit = routines.reduce_max(logits.data(), std::ssize(logits));
  std::array<float, 1024> exponentials;
  double total = 0;
  for (size_t first = 0; first < logits.size(); first += exponentials.size()) {
    const auto count = static_cast<int64_t>(std::min(exponentials.size(), logits.size() - first));
    total += routines.exponentiate(&logits[first], count, max_logit, exponentials.data());
  }
  return std::log(total) + max_logit;
}

std::vector<TokenLogprob> compute_logprobs(Token token, std::span<const float> logits,
                                           size_t top_count) {
  std::vector<TokenLogprob> result;  // Sorted. It contains logits until the end.
  for (Token index = 0; index < std::ssize(logits); ++index) {
    const float logit = logits[index];
    if (result.size() == top_count && (top_count == 0 || logit <= result.back().logprob)) continue;
    result.insert(std::ranges::upper_bound(result, logit, std::greater(), &TokenLogprob::logprob),
                  {index, logit});
    if (result.size() > top_count) result.pop_back();
  }
  result.insert(result.begin(), {token, logits[token]});
  const double offset = compute_log_sum_exp(logits);
  for (TokenLogprob& entry : result) entry.logprob = static_cast<float>(entry.logprob - offset);
  return result;
}

}  // namespace temper
