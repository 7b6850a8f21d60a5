#include "fuzz/check/sampler_check.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "fuzz/case/logits.h"
#include "fuzz/check/failure.h"
#include "reference/text/sampler.h"

namespace temper::fuzz {
namespace {

using reference::TokenDistribution;
using reference::TokenProbability;

// A correct sampler fails one comparison with a probability below exp(-kMaxSurprisal). A case makes
// up to 2^21 of them, so it fails less than once in 10^15 cases.
constexpr double kMaxSurprisal = 50;
// The rounding error of a cumulative probability.
constexpr double kCumulativeError = 0x1p-30;
constexpr uint64_t kMaxSeededDrawCount = 16;

struct Draws {
  std::map<Token, double> counts;  // Of consecutive draws from one sampler.
  double total = 0;
  // The first draw of each of several samplers, by seed.
  std::map<uint64_t, Token> seeded_tokens;
};

bool contains_token(const TokenDistribution& distribution, Token token) {
  return std::ranges::binary_search(distribution, token, {}, &TokenProbability::token);
}

Failure make_support_failure(const TokenDistribution& distribution, Token token) {
  return {Check::sampler_support,
          fmt::format("token {} was drawn, but is not among the {} that pass the filters, of which "
                      "the most probable is {}",
                      token, distribution.size(),
                      std::ranges::max(distribution, {}, &TokenProbability::probability).token)};
}

// Applies the Chernoff bound to `count` successes in `total` trials of `probability`.
void check_frequency(double count, double total, double probability, std::string_view event,
                     Token token) {
  const auto compute_term = [total](double observed, double expected) {
    if (observed == 0) return 0.0;
    return observed * std::log(observed / (total * std::max(expected, kCumulativeError)));
  };
  if (compute_term(count, probability) + compute_term(total - count, 1 - probability) >
      kMaxSurprisal) {
    throw Failure(Check::sampler_distribution,
                  fmt::format("{} {}: {} of {} draws, but the probability is {:.4g}", event, token,
                              count, total, probability));
  }
}

// Tests each token, and each set of the most probable tokens.
void check_frequencies(TokenDistribution distribution, const Draws& draws) {
  constexpr size_t kMaxTestedCount = 4096;
  const auto tested_end =
      distribution.begin() + static_cast<ptrdiff_t>(std::min(distribution.size(), kMaxTestedCount));
  std::ranges::partial_sort(distribution, tested_end, std::greater(),
                            &TokenProbability::probability);
  double cumulative_count = 0;
  double cumulative_probability = 0;
  for (const auto& [token, probability] : std::span(distribution.begin(), tested_end)) {
    const auto entry = draws.counts.find(token);
    const double count = entry == draws.counts.end() ? 0 : entry->second;
    check_frequency(count, draws.total, probability, "token", token);
    check_frequency(cumulative_count += count, draws.total, cumulative_probability += probability,
                    "the tokens at least as probable as", token);
  }
}

// A seed must keep giving the same text. So the draw is fixed: it inverts the cumulative
// distribution, in order of token id, at the first uniform number of the seed.
void check_seeded_draw(const TokenDistribution& distribution, uint64_t seed, Token token) {
  const double point = Random(seed).next_unit();
  double end = 0;
  Token expected = distribution.back().token;
  for (const TokenProbability& entry : distribution) {
    const double start = std::exchange(end, end + entry.probability);
    if (start > point + kCumulativeError) break;
    if (end < point - kCumulativeError) continue;
    if (entry.token == token) return;
    expected = entry.token;
  }
  throw Failure(Check::seeded_draw,
                fmt::format("seed {} gave token {}; expected token {}, where the cumulative "
                            "probability reaches {:.6f}",
                            seed, token, expected, point));
}

// Gives `sampler` only as many of the largest `logits` as it asks for, as a GPU does.
Token sample_from_candidates(Sampler& sampler, std::span<const float> logits,
                             std::span<const Token> history) {
  const size_t count = sampler.get_candidate_count();
  if (count == 0 || count >= logits.size()) return sampler.sample(logits, history);
  std::vector<Token> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::partial_sort(tokens, tokens.begin() + static_cast<ptrdiff_t>(count), {},
                            [&](Token token) { return std::pair(-logits[token], token); });
  tokens.resize(count);
  std::vector<float> largest(count);
  std::ranges::transform(tokens, largest.begin(), [&](Token token) { return logits[token]; });
  return sampler.sample_candidates(tokens, largest, history);
}

void check_draws(const TokenDistribution& distribution, const Draws& draws) {
  for (const auto& [token, count] : draws.counts) {
    if (!contains_token(distribution, token)) throw make_support_failure(distribution, token);
  }
  check_frequencies(distribution, draws);
  for (const auto& [seed, token] : draws.seeded_tokens)
    check_seeded_draw(distribution, seed, token);
}

}  // namespace

SamplingOptions make_sampling_options(const reference::SamplerSettings& settings, uint64_t seed) {
  return {.repeat_last_n = settings.repeat_last_n,
          .repeat_penalty = settings.repeat_penalty,
          .presence_penalty = settings.presence_penalty,
          .frequency_penalty = settings.frequency_penalty,
          .top_k = settings.top_k,
          .temperature = settings.temperature,
          .typical_p = settings.typical_p,
          .top_p = settings.top_p,
          .min_p = settings.min_p,
          .seed = seed};
}

std::vector<TokenBias> make_token_biases(const reference::SamplerSettings& settings) {
  std::vector<TokenBias> biases;
  biases.reserve(settings.logit_bias.size());
  for (const auto& [token, bias] : settings.logit_bias) {
    biases.push_back({static_cast<Token>(token), static_cast<float>(bias)});
  }
  return biases;
}

void check_token_support(const reference::SamplerSettings& settings, std::span<const float> logits,
                         std::span<const Token> history, Token token) {
  const std::vector<TokenDistribution> distributions =
      compute_token_distributions(settings, logits, history);
  const auto has_token = [&](const auto& distribution) {
    return contains_token(distribution, token);
  };
  if (std::ranges::none_of(distributions, has_token)) {
    throw make_support_failure(distributions.back(), token);
  }
}

void check_sampler(const SamplerCase& sampler, uint64_t seed, Result& result) {
  const std::vector<float> logits = generate_logits(sampler, seed);
  const std::map<int64_t, double>& biases = sampler.settings.logit_bias;
  if (!biases.empty() && biases.rbegin()->first >= std::ssize(logits)) {
    fail(ErrorCode::invalid_argument, "logit_bias has token {}, but the vocabulary has {} tokens",
         biases.rbegin()->first, logits.size());
  }
  const std::vector<Token> history = generate_history(sampler, logits, seed);
  const auto make_sampler = [&](uint64_t sampler_seed) {
    return Sampler(make_sampling_options(sampler.settings, sampler_seed),
                   make_token_biases(sampler.settings));
  };

  Draws draws{.total = static_cast<double>(sampler.draw_count)};
  Sampler reused_sampler = make_sampler(seed);
  // An earlier call with other arguments must leave nothing behind.
  reused_sampler.sample(generate_logits(sampler, seed + 1),
                        std::span(history).first(history.size() / 2));
  for (uint64_t draw = 0; draw < sampler.draw_count; ++draw) {
    ++draws.counts[reused_sampler.sample(logits, history)];
    if (draw >= kMaxSeededDrawCount) continue;
    const uint64_t draw_seed = Random(seed, draw).next();
    Sampler new_sampler = make_sampler(draw_seed);
    draws.seeded_tokens[draw_seed] = draw == 1
                                         ? sample_from_candidates(new_sampler, logits, history)
                                         : new_sampler.sample(logits, history);
  }

  const std::vector<TokenDistribution> distributions =
      compute_token_distributions(sampler.settings, logits, history);
  for (const TokenDistribution& distribution : distributions) {
    try {
      check_draws(distribution, draws);
      break;
    } catch (const Failure&) {
      if (&distribution == &distributions.back()) throw;
    }
  }
  result.checked_value_count += sampler.draw_count + draws.seeded_tokens.size();
}

}  // namespace temper::fuzz
