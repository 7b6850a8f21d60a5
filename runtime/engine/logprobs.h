// The log probabilities of a generated token and of its most probable alternatives.
#pragma once

#include <span>
#include <vector>

#include "runtime/text/tokenizer.h"

namespace temper {

// Returns the logarithm of the softmax denominator. `logits` must be finite, and not empty.
double compute_log_sum_exp(std::span<const float> logits);

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

// Returns `token`, and then the `top_count` most probable tokens in descending order. The values
// are the log-softmax of `logits`, which must be finite.
std::vector<TokenLogprob> compute_logprobs(Token token, std::span<const float> logits,
                                           size_t top_count);

}  // namespace temper
