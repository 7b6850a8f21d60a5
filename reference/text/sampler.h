// The distribution from which a sampler must draw, computed with full sorts and no shortcut.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "reference/text/settings.h"

namespace temper::reference {

struct TokenProbability {
  int32_t token;
  double probability;
};

// The tokens that pass every filter, in ascending order.
using TokenDistribution = std::vector<TokenProbability>;

// Applies `logit_bias`, the penalties, `top_k`, `typical_p`, `top_p`, `min_p` and `temperature`, in
// this order. Of tokens with equal logits, the lowest id ranks first.
//
// Returns one distribution, unless the mass of some tokens is within rounding error of `typical_p`
// or `top_p`: then there is one for each permitted cut. `logits` must be finite, and each token of
// `history` and of `logit_bias` must be an index into it.
std::vector<TokenDistribution> compute_token_distributions(const SamplerSettings& settings,
                                                           std::span<const float> logits,
                                                           std::span<const int32_t> history);

}  // namespace temper::reference
