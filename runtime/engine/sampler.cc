#include "runtime/engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "runtime/base/error.h"
#include "runtime/store/parameters.h"

namespace temper {
namespace {

// has_match_in_stride() tests kStride values. The fixed count and lack of branches let it be
// vectorized.
constexpr size_t kStride = 32;
template <class Test>
bool has_match_in_stride(const float* values, const Test& predicate) {
  int32_t any = 0;
  for (size_t index = 0; index < kStride; ++index) any |= predicate(values[index]) ? -1 : 0;
  return any != 0;
}

// Calls `visit` with the index of each of `values` that satisfies `predicate`. `visit` may tighten
// the predicate.
template <class Test, class Visit>
void for_each_where(std::span<const float> values, const Test& predicate, const Visit& visit) {
  for (size_t first = 0; first < values.size(); first += kStride) {
    const size_t end = std::min(first + kStride, values.size());
    if (end - first == kStride && !has_match_in_stride(&values[first], predicate)) continue;
    for (size_t index = first; index < end; ++index) {
      if (predicate(values[index])) visit(index);
    }
  }
}

// The sort key of a candidate: the highest logit first, and of equal ones the lowest token id.
constexpr auto kByDescendingLogit = [](const auto& candidate) {
  return std::pair(-candidate.logit, candidate.token);
};

}  // namespace

void require_finite(std::span<const float> outputs) {
  constexpr int32_t kExponent = 0x7f800000;
  for_each_where(
      outputs, [](float value) { return (std::bit_cast<int32_t>(value) & kExponent) == kExponent; },
      [&](size_t index) {
        fail(ErrorCode::invalid_model,
             "the model's output {} is {}, so its weights are probably corrupted; `temper verify` "
             "names the first layer with a wrong result",
             index, outputs[index]);
      });
}

void validate(const SamplingOptions& options) {
  check_parameter_range("repeat_last_n", static_cast<double>(options.repeat_last_n));
  check_parameter_range("repeat_penalty", options.repeat_penalty);
  check_parameter_range("presence_penalty", options.presence_penalty);
  check_parameter_range("frequency_penalty", options.frequency_penalty);
  check_parameter_range("temperature", options.temperature);
  check_parameter_range("typical_p", options.typical_p);
  check_parameter_range("top_p", options.top_p);
  check_parameter_range("min_p", options.min_p);
}

Sampler::Sampler(const SamplingOptions& options, std::vector<TokenBias> biases,
                 std::unique_ptr<GrammarMatcher> grammar)
    : options_(options),
      random_(options.seed ? *options.seed : std::random_device()()),
      biases_(std::move(biases)),
      grammar_(std::move(grammar)) {
  validate(options);
}

Token Sampler::sample(std::span<const float> logits, std::span<const Token> history) {
  require_finite(logits);
  if (!biases_.empty()) {
    logits = copy_logits(logits);
    for (const auto& [token, bias] : biases_) penalized_[token] += bias;
  }
  logits = apply_penalties(logits, history);
  if (!grammar_) return choose_token(logits);
  const size_t top_count = get_top_count(logits.size());
  if (!grammar_->is_mask_slow() || !select_allowed_top_k(logits, top_count)) {
    grammar_->apply_mask(copy_logits(logits));
    select_top_k(penalized_, top_count);
  }
  const Token token = choose_candidate();
  grammar_->accept_token(token);
  return token;
}

size_t Sampler::get_candidate_count() const {
  if (grammar_ || !biases_.empty()) return 0;
  const size_t count = options_.temperature == 0 && options_.typical_p == 1 ? 1 : options_.top_k;
  if (count == 0 || !has_penalties()) return count;
  // Each penalized token may give way to one more, provided that no penalty raises a logit.
  const bool lowers_logits = options_.repeat_penalty >= 1 && options_.presence_penalty >= 0 &&
                             options_.frequency_penalty >= 0;
  return lowers_logits && options_.repeat_last_n >= 0 ? count + options_.repeat_last_n : 0;
}

// The candidates, in order of their tokens, act as a smaller vocabulary.
Token Sampler::sample_candidates(std::span<const Token> tokens, std::span<const float> logits,
                                 std::span<const Token> history) {
  require_finite(logits);
  std::vector<Token> vocabulary(tokens.begin(), tokens.end());
  std::ranges::sort(vocabulary);
  const auto find_index = [&](Token token) {
    return std::ranges::lower_bound(vocabulary, token) - vocabulary.begin();
  };
  penalized_.resize(tokens.size());
  for (size_t rank = 0; rank < tokens.size(); ++rank)
    penalized_[find_index(tokens[rank])] = logits[rank];
  std::vector<Token> recent;
  for (const Token token : get_penalized_history(history)) {
    if (std::ranges::binary_search(vocabulary, token))
      recent.push_back(static_cast<Token>(find_index(token)));
  }
  return vocabulary[choose_token(apply_penalties(penalized_, recent))];
}

bool Sampler::has_penalties() const {
  return options_.repeat_penalty != 1 || options_.presence_penalty != 0 ||
         options_.frequency_penalty != 0;
}

std::span<const Token> Sampler::get_penalized_history(std::span<const Token> history) const {
  if (!has_penalties()) return {};
  if (options_.repeat_last_n < 0) return history;
  return history.last(std::min<size_t>(history.size(), options_.repeat_last_n));
}

// Returns `penalized_` with the values of `logits`, which may already be that vector.
std::span<float> Sampler::copy_logits(std::span<const float> logits) {
  if (logits.data() != penalized_.data()) penalized_.assign(logits.begin(), logits.end());
  return penalized_;
}

// Returns how many of `logit_count` logits reach the filters.
size_t Sampler::get_top_count(size_t logit_count) const {
  // Only typical_p can filter out the most probable token.
  if (options_.temperature == 0 && options_.typical_p == 1) return 1;
  return options_.top_k > 0 ? std::min<size_t>(options_.top_k, logit_count) : logit_count;
}

Token Sampler::choose_token(std::span<const float> logits) {
  select_top_k(logits, get_top_count(logits.size()));
  return choose_candidate();
}

Token Sampler::choose_candidate() {
  if (candidates_.empty()) {
    fail(ErrorCode::unsupported, "no token of the model's vocabulary continues the grammar");
  }
  if (candidates_.size() == 1) return candidates_.front().token;

  if (options_.typical_p < 1 || options_.top_p < 1 || options_.min_p > 0) {
    apply_probability_filters();
  }
  if (options_.temperature == 0) return std::ranges::min(candidates_, {}, kByDescendingLogit).token;
  compute_weights(options_.temperature);
  return draw_token();
}

// Applies `typical_p`, `top_p` and `min_p` to the probabilities at temperature 1.
void Sampler::apply_probability_filters() {
  compute_weights(1);
  if (options_.typical_p < 1) apply_typical_p();
  if (options_.top_p < 1) {
    for (Candidate& candidate : candidates_) candidate.rank = -candidate.logit;
    retain_probability_mass(options_.top_p);
  }
  const double min_weight =
      options_.min_p * std::ranges::max(candidates_, {}, &Candidate::weight).weight;
  std::erase_if(candidates_,
                [&](const Candidate& candidate) { return candidate.weight < min_weight; });
}

std::span<const float> Sampler::apply_penalties(std::span<const float> logits,
                                                std::span<const Token> history) {
  history = get_penalized_history(history);
  if (history.empty()) return logits;
  std::vector<Token> recent(history.begin(), history.end());
  std::ranges::sort(recent);
  copy_logits(logits);
  for (auto run = recent.begin(); run != recent.end();) {
    const auto run_end = std::upper_bound(run, recent.end(), *run);
    double logit = logits[*run];
    logit = logit > 0 ? logit / options_.repeat_penalty : logit * options_.repeat_penalty;
    logit -=
        options_.presence_penalty + options_.frequency_penalty * static_cast<double>(run_end - run);
    constexpr double kMaxFloat = std::numeric_limits<float>::max();
    penalized_[*run] = static_cast<float>(std::clamp(logit, -kMaxFloat, kMaxFloat));
    run = run_end;
  }
  return penalized_;
}

// Sets `candidates_` to what select_top_k() finds after the grammar's mask, by testing tokens in
// order of descending logit. Returns false if fewer than `count` of the highest logits are allowed.
bool Sampler::select_allowed_top_k(std::span<const float> logits, size_t count) {
  constexpr size_t kMaxTestCount = 8192;
  std::vector<Candidate> allowed;
  size_t rank = 0;
  for (size_t rank_count = 2 * count; rank_count <= kMaxTestCount; rank_count *= 4) {
    select_top_k(logits, rank_count);
    std::ranges::sort(candidates_, {}, kByDescendingLogit);
    for (; rank < candidates_.size() && allowed.size() < count; ++rank) {
      if (grammar_->is_allowed(candidates_[rank].token)) allowed.push_back(candidates_[rank]);
    }
    if (allowed.size() == count) {
      candidates_ = std::move(allowed);
      return true;
    }
  }
  return false;
}

// Sets `candidates_` to the `count` highest `logits` above negative infinity. Collects the logits
// above a threshold, and halves the collection and raises the threshold whenever it reaches
// 2 * `count`.
void Sampler::select_top_k(std::span<const float> logits, size_t count) {
  float threshold = -std::numeric_limits<float>::infinity();
  const auto retain_best = [&] {
    const auto last = candidates_.begin() + static_cast<ptrdiff_t>(count) - 1;
    std::ranges::nth_element(candidates_, last, {}, kByDescendingLogit);
    threshold = last->logit;
    candidates_.resize(count);
  };
  candidates_.clear();
  for_each_where(
      logits, [&](float logit) { return logit > threshold; },
      [&](size_t index) {
        candidates_.push_back({static_cast<Token>(index), logits[index]});
        if (candidates_.size() == 2 * count) retain_best();
      });
  if (candidates_.size() > count) retain_best();
}

void Sampler::compute_weights(double temperature) {
  const double max_logit = std::ranges::max(candidates_, {}, &Candidate::logit).logit;
  for (Candidate& candidate : candidates_) {
    candidate.weight = std::exp((candidate.logit - max_logit) / temperature);
  }
  std::erase_if(candidates_, [](const Candidate& candidate) { return candidate.weight == 0; });
}

// Locally typical sampling: ranks tokens by the distance of their surprisal from the entropy.
void Sampler::apply_typical_p() {
  const double total = sum_weights();
  double entropy = 0;
  for (Candidate& candidate : candidates_) {
    candidate.rank = std::log(total) - std::log(candidate.weight);
    entropy += candidate.weight / total * candidate.rank;
  }
  for (Candidate& candidate : candidates_) candidate.rank = std::abs(candidate.rank - entropy);
  retain_probability_mass(options_.typical_p);
}

// Retains the smallest set of lowest-ranked candidates that has `fraction` of the total weight. The
// set is usually small, so the sort is incremental.
void Sampler::retain_probability_mass(double fraction) {
  const auto order = [](const Candidate& candidate) {
    return std::pair(candidate.rank, candidate.token);
  };
  double remaining_weight = fraction * sum_weights();
  const auto begin = candidates_.begin();
  ptrdiff_t retained_count = 0;
  ptrdiff_t sorted_count = 0;
  do {
    if (retained_count == sorted_count) {
      sorted_count = std::min(std::ssize(candidates_), 8 * retained_count + 64);
      std::ranges::partial_sort(begin + retained_count, begin + sorted_count, candidates_.end(), {},
                                order);
    }
    remaining_weight -= begin[retained_count++].weight;
  } while (remaining_weight > 0 && retained_count < std::ssize(candidates_));
  candidates_.resize(retained_count);
}

double Sampler::sum_weights() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

// Samples one candidate by weight. Iterates in token id order, so that a seed gives the same token
// under every standard library, and almost always after small changes to the logits.
Token Sampler::draw_token() {
  if (!std::ranges::is_sorted(candidates_, {}, &Candidate::token)) {
    std::ranges::sort(candidates_, {}, &Candidate::token);
  }
  double point = random_.next_unit() * sum_weights();
  for (const Candidate& candidate : candidates_) {
    point -= candidate.weight;
    if (point < 0) return candidate.token;
  }
  return candidates_.back().token;
}

}  // namespace temper
