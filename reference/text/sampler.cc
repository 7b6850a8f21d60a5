#include "reference/text/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace temper::reference {
namespace {

// The rounding error of a sum of 2^20 probabilities in doubles.
constexpr double kMassError = 0x1p-33;

struct Candidate {
  int32_t token;
  double logit;
  double probability = 0;
  double rank = 0;
};
using Candidates = std::vector<Candidate>;

// A logit is stored as an f32 after each change, which decides the ties.
double round_logit(double logit) {
  constexpr double kMaxFloat = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(logit, -kMaxFloat, kMaxFloat));
}

Candidates adjust_logits(const SamplerSettings& settings, std::span<const float> logits,
                         std::span<const int32_t> history) {
  Candidates candidates;
  candidates.reserve(logits.size());
  for (const float logit : logits) {
    candidates.push_back({static_cast<int32_t>(candidates.size()), logit});
  }
  for (const auto& [token, bias] : settings.logit_bias) {
    candidates[token].logit = round_logit(candidates[token].logit + round_logit(bias));
  }
  std::map<int32_t, double> counts;
  for (int64_t age = 1; age <= std::ssize(history); ++age) {
    if (settings.repeat_last_n >= 0 && age > settings.repeat_last_n) break;
    ++counts[history[history.size() - age]];
  }
  for (const auto& [token, count] : counts) {
    double& logit = candidates[token].logit;
    logit = logit > 0 ? logit / settings.repeat_penalty : logit * settings.repeat_penalty;
    logit = round_logit(logit - (settings.presence_penalty + count * settings.frequency_penalty));
  }
  return candidates;
}

bool has_lower_rank(const Candidate& left, const Candidate& right) {
  return left.rank != right.rank ? left.rank < right.rank : left.token < right.token;
}

// Keeps the `count` highest logits, in descending order.
void keep_highest_logits(Candidates& candidates, size_t count) {
  for (Candidate& candidate : candidates) candidate.rank = -candidate.logit;
  if (count < candidates.size()) {
    std::ranges::nth_element(candidates, candidates.begin() + static_cast<ptrdiff_t>(count),
                             has_lower_rank);
    candidates.resize(count);
  }
  if (!std::ranges::is_sorted(candidates, has_lower_rank)) {
    std::ranges::sort(candidates, has_lower_rank);
  }
}

void compute_softmax(Candidates& candidates, double temperature) {
  const double max_logit = std::ranges::max(candidates, {}, &Candidate::logit).logit;
  double total = 0;
  for (Candidate& candidate : candidates) {
    total += candidate.probability = std::exp((candidate.logit - max_logit) / temperature);
  }
  for (Candidate& candidate : candidates) candidate.probability /= total;
}

// Returns each prefix of `candidates` that may be the shortest with a probability of `mass`.
std::vector<Candidates> list_prefixes(const Candidates& candidates, double mass) {
  std::vector<Candidates> prefixes;
  double total = 0;
  for (auto end = candidates.begin(); end != candidates.end() && total <= mass + kMassError;) {
    total += end++->probability;
    if (total >= mass - kMassError) prefixes.emplace_back(candidates.begin(), end);
  }
  return prefixes;
}

// Ranks the tokens by the distance of their surprisal from the entropy.
std::vector<Candidates> apply_typical_p(Candidates candidates, double typical_p) {
  if (typical_p >= 1) return {std::move(candidates)};
  compute_softmax(candidates, 1);
  double entropy = 0;
  for (const Candidate& candidate : candidates) {
    if (candidate.probability > 0)
      entropy -= candidate.probability * std::log(candidate.probability);
  }
  for (Candidate& candidate : candidates) {
    candidate.rank = std::abs(-std::log(candidate.probability) - entropy);
  }
  std::ranges::sort(candidates, has_lower_rank);
  return list_prefixes(candidates, typical_p);
}

std::vector<Candidates> apply_top_p(Candidates candidates, double top_p) {
  if (top_p >= 1) return {std::move(candidates)};
  keep_highest_logits(candidates, candidates.size());
  compute_softmax(candidates, 1);
  return list_prefixes(candidates, top_p);
}

TokenDistribution apply_min_p_and_temperature(Candidates candidates,
                                              const SamplerSettings& settings) {
  if (settings.temperature == 0) {
    keep_highest_logits(candidates, 1);
    return {{candidates.front().token, 1}};
  }
  const double max_logit = std::ranges::max(candidates, {}, &Candidate::logit).logit;
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return settings.min_p > 0 && std::exp(candidate.logit - max_logit) < settings.min_p;
  });
  compute_softmax(candidates, settings.temperature);
  TokenDistribution distribution;
  distribution.reserve(candidates.size());
  for (const Candidate& candidate : candidates) {
    distribution.push_back({candidate.token, candidate.probability});
  }
  std::ranges::sort(distribution, {}, &TokenProbability::token);
  return distribution;
}

}  // namespace

std::vector<TokenDistribution> compute_token_distributions(const SamplerSettings& settings,
                                                           std::span<const float> logits,
                                                           std::span<const int32_t> history) {
  Candidates candidates = adjust_logits(settings, logits, history);
  if (settings.top_k > 0) keep_highest_logits(candidates, static_cast<size_t>(settings.top_k));
  std::vector<TokenDistribution> distributions;
  for (Candidates& typical : apply_typical_p(std::move(candidates), settings.typical_p)) {
    for (Candidates& nucleus : apply_top_p(std::move(typical), settings.top_p)) {
      distributions.push_back(apply_min_p_and_temperature(std::move(nucleus), settings));
    }
  }
  return distributions;
}

}  // namespace temper::reference
