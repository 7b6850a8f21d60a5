#include "runtime/engine/sampler.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>

#include "runtime/base/error_testing.h"

namespace temper {
namespace {

constexpr SamplingOptions kUnfiltered{.top_k = 0, .temperature = 1, .top_p = 1, .seed = 1};

// Checks how often each of four tokens, with probabilities 0.1 to 0.4, is drawn.
void expect_frequencies(const SamplingOptions& options, std::vector<double> weights) {
  constexpr int kDrawCount = 4000;
  const std::vector<float> logits = {std::log(0.1F), std::log(0.2F), std::log(0.3F),
                                     std::log(0.4F)};
  Sampler sampler(options);
  std::vector<double> frequencies(4);
  for (int draw = 0; draw < kDrawCount; ++draw)
    frequencies[sampler.sample(logits, {})] += 1.0 / kDrawCount;
  const double total = std::reduce(weights.begin(), weights.end());
  for (size_t token = 0; token < 4; ++token) {
    EXPECT_NEAR(frequencies[token], weights[token] / total, weights[token] == 0 ? 0 : 0.03)
        << token;
  }
}

template <class Value>
SamplingOptions make_options_with(Value SamplingOptions::* option,
                                  std::type_identity_t<Value> value) {
  SamplingOptions options = kUnfiltered;
  options.*option = value;
  return options;
}

TEST(Sampler, CandidatesGiveTheTokensOfWholeRows) {
  for (const SamplingOptions& options :
       {SamplingOptions{.seed = 1},
        {.temperature = 0},
        {.repeat_last_n = 8, .repeat_penalty = 3, .temperature = 0},
        {.repeat_last_n = 8, .presence_penalty = 5, .top_k = 3, .typical_p = 0.9, .seed = 2}}) {
    Sampler whole(options);
    Sampler reduced(options);
    // Few distinct values, so that there are ties.
    Random random(1, 2);
    std::vector<float> logits(300);
    for (float& logit : logits)
      logit = std::round(static_cast<float>(4 * random.next_normal())) / 4;
    std::vector<Token> tokens(logits.size());
    std::iota(tokens.begin(), tokens.end(), 0);
    std::ranges::stable_sort(tokens, std::greater(), [&](Token token) { return logits[token]; });
    tokens.resize(reduced.get_candidate_count());
    std::vector<float> largest(tokens.size());
    std::ranges::transform(tokens, largest.begin(), [&](Token token) { return logits[token]; });
    std::vector<Token> history;
    while (history.size() < 50) {
      const Token token = reduced.sample_candidates(tokens, largest, history);
      ASSERT_EQ(token, whole.sample(logits, history)) << "token " << history.size();
      history.push_back(token);
    }
  }
  for (const SamplingOptions& options : {SamplingOptions{.top_k = 0},
                                         {.repeat_penalty = 0.5},
                                         {.repeat_last_n = -1, .repeat_penalty = 2}}) {
    EXPECT_EQ(Sampler(options).get_candidate_count(), 0);
  }
}

TEST(Sampler, EachOptionShapesTheDistribution) {
  expect_frequencies(kUnfiltered, {1, 2, 3, 4});
  expect_frequencies(make_options_with(&SamplingOptions::temperature, 0.5), {1, 4, 9, 16});
  expect_frequencies(make_options_with(&SamplingOptions::temperature, 1e-300), {0, 0, 0, 1});
  expect_frequencies(make_options_with(&SamplingOptions::top_k, 3), {0, 2, 3, 4});
  expect_frequencies(make_options_with(&SamplingOptions::top_p, 0.6), {0, 0, 3, 4});
  expect_frequencies(make_options_with(&SamplingOptions::top_p, 0), {0, 0, 0, 1});
  expect_frequencies(make_options_with(&SamplingOptions::min_p, 0.3), {0, 2, 3, 4});
  // The entropy is 1.28, and the surprisals are 2.30, 1.61, 1.20 and 0.92.
  expect_frequencies(make_options_with(&SamplingOptions::typical_p, 0.45), {0, 2, 3, 0});
}

TEST(Sampler, TemperatureAppliesAfterTheFilters) {
  const auto with_temperature = [](SamplingOptions options, double temperature) {
    options.temperature = temperature;
    return options;
  };
  const SamplingOptions min_p = make_options_with(&SamplingOptions::min_p, 0.6);
  const SamplingOptions top_p = make_options_with(&SamplingOptions::top_p, 0.6);
  const SamplingOptions typical_p = make_options_with(&SamplingOptions::typical_p, 0.45);
  expect_frequencies(with_temperature(min_p, 1000), {0, 0, 1, 1});
  expect_frequencies(with_temperature(top_p, 1000), {0, 0, 1, 1});
  expect_frequencies(with_temperature(top_p, 0.25), {0, 0, 81, 256});
  expect_frequencies(with_temperature(typical_p, 0), {0, 0, 1, 0});
}

TEST(Sampler, PenalisesRecentTokens) {
  const std::vector<Token> history = {0, 0, 0, 1};
  const auto sample_greedily = [&](SamplingOptions options, const std::vector<float>& logits) {
    options.temperature = 0;
    return Sampler(options).sample(logits, history);
  };
  EXPECT_EQ(sample_greedily({}, {3, 3, 2}), 0);
  EXPECT_EQ(sample_greedily({.repeat_penalty = 2}, {3, 3, 2}), 2);
  EXPECT_EQ(sample_greedily({.repeat_penalty = 2}, {-2, -2, -3}), 2);
  EXPECT_EQ(sample_greedily({.repeat_last_n = 1, .repeat_penalty = 2}, {3, 4, 2}), 0);
  EXPECT_EQ(sample_greedily({.presence_penalty = 0.6}, {3, 3, 2}), 0);
  EXPECT_EQ(sample_greedily({.frequency_penalty = 0.6}, {3, 3, 2}), 1);
}

TEST(Sampler, RetainsExactlyTheTopTokensOfALargeVocabulary) {
  Random random(3);
  std::vector<float> logits(10007, -30);
  std::map<Token, int> top_tokens;
  for (const Token token : {0, 10006}) top_tokens[token];
  while (top_tokens.size() < 100) top_tokens[static_cast<Token>(random.next_below(logits.size()))];
  for (const auto& [token, count] : top_tokens) logits[token] = 1;
  for (const SamplingOptions& options :
       {SamplingOptions{.top_k = 100, .temperature = 1e6, .top_p = 1, .seed = 1},
        make_options_with(&SamplingOptions::top_p, 0.995)}) {
    Sampler sampler(options);
    std::map<Token, int> drawn;
    for (int draw = 0; draw < 1200; ++draw) drawn[sampler.sample(logits, {})];
    EXPECT_EQ(drawn, top_tokens);
  }
}

TEST(Sampler, RejectsNonFiniteLogitsAndInvalidOptions) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const size_t index : {0, 40, 99}) {
      std::vector<float> logits(100);
      logits[index] = bad;
      EXPECT_THAT([&] { Sampler({.temperature = 0}).sample(logits, {}); },
                  FailsWith(ErrorCode::invalid_model, fmt::format("output {} ", index)));
    }
  }
  EXPECT_THAT([] { validate({.temperature = -1}); },
              FailsWith(ErrorCode::invalid_argument, "temperature"));
  EXPECT_THAT([] { validate({.top_p = NAN}); }, FailsWith(ErrorCode::invalid_argument, "top_p"));
}

}  // namespace
}  // namespace temper
