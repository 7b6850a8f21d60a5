// Generates the inputs of a sampler case.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fuzz/case/text_case.h"

namespace temper::fuzz {

std::vector<float> generate_logits(const SamplerCase& sampler, uint64_t seed);

// Returns earlier tokens. Most have high `logits`, so that penalizing them changes the
// distribution, and each age has favourites of its own, so that the penalties' window does too.
std::vector<int32_t> generate_history(const SamplerCase& sampler, std::span<const float> logits,
                                      uint64_t seed);

}  // namespace temper::fuzz
