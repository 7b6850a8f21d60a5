// Checks the runtime's sampler against the reference's distribution.
#pragma once

#include <cstdint>
#include <span>

#include "fuzz/case/text_case.h"
#include "fuzz/check/result.h"
#include "runtime/engine/sampler.h"

namespace temper::fuzz {

// These return the runtime's form of `settings`.
SamplingOptions make_sampling_options(const reference::SamplerSettings& settings, uint64_t seed);
std::vector<TokenBias> make_token_biases(const reference::SamplerSettings& settings);

// Throws Failure unless `token` passes the filters of `settings`.
void check_token_support(const reference::SamplerSettings& settings, std::span<const float> logits,
                         std::span<const Token> history, Token token);

// Throws Failure, or `invalid_argument` if a setting is out of range. Each draw counts as a checked
// value in `result`.
void check_sampler(const SamplerCase& sampler, uint64_t seed, Result& result);

}  // namespace temper::fuzz
