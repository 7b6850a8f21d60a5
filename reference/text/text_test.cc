#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "reference/text/characters.h"
#include "reference/text/sampler.h"
#include "reference/text/tokenizer.h"
#include "reference/text/words.h"

namespace temper::reference {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::FieldsAre;

auto has_probability(int32_t token, double probability) {
  return FieldsAre(token, DoubleNear(probability, 1e-6));
}

// The probabilities are 0.1, 0.4, 0.2 and 0.3.
TokenDistribution compute_distribution(const SamplerSettings& settings,
                                       const std::vector<int32_t>& history = {}) {
  const std::vector logits = {std::log(1.0F), std::log(4.0F), std::numbers::ln2_v<float>,
                              std::log(3.0F)};
  const auto distributions = compute_token_distributions(settings, logits, history);
  EXPECT_EQ(distributions.size(), 1);
  return distributions.front();
}

TEST(ReferenceSampler, FiltersBeforeApplyingTheTemperature) {
  EXPECT_THAT(compute_distribution({.top_p = 0.6, .temperature = 0.5}),
              ElementsAre(has_probability(1, 16.0 / 25), has_probability(3, 9.0 / 25)));
  EXPECT_THAT(compute_distribution({.min_p = 0.6, .temperature = 1}),
              ElementsAre(has_probability(1, 4.0 / 7), has_probability(3, 3.0 / 7)));
}

TEST(ReferenceSampler, RenormalizesAfterTopK) {
  EXPECT_THAT(compute_distribution({.top_k = 2, .top_p = 0.5, .temperature = 1}),
              ElementsAre(has_probability(1, 1)));
}

// The entropy is 1.28, and the surprisals are 2.30, 0.92, 1.61 and 1.20.
TEST(ReferenceSampler, TypicalPMayDropTheMostProbableToken) {
  EXPECT_THAT(compute_distribution({.typical_p = 0.4, .temperature = 1}),
              ElementsAre(has_probability(2, 0.4), has_probability(3, 0.6)));
}

TEST(ReferenceSampler, PenalizesOnlyItsWindow) {
  EXPECT_THAT(compute_distribution({.repeat_last_n = 1, .presence_penalty = 5}, {3, 1}),
              ElementsAre(has_probability(3, 1)));
  EXPECT_THAT(compute_distribution({.repeat_last_n = -1, .repeat_penalty = 3}, {3, 1}),
              ElementsAre(has_probability(2, 1)));
}

TEST(ReferenceSampler, PermitsBothCutsAtATie) {
  const std::vector<float> logits(4);
  EXPECT_EQ(compute_token_distributions({.top_p = 0.5, .temperature = 1}, logits, {}).size(), 2);
}

std::vector<std::string> split(std::string_view text, TokenizerFamily family) {
  const std::u32string characters = decode_utf8(text);
  std::vector<std::string> words;
  for (const auto word : split_into_words(characters, family)) words.push_back(encode_utf8(word));
  return words;
}

TEST(ReferenceTokenizer, SplitsWordsAsEachFamilyDoes) {
  using enum TokenizerFamily;
  constexpr std::string_view kText = "I'LL  pay 1234!\n\n(ok)";
  EXPECT_THAT(split(kText, gpt2),
              ElementsAre("I", "'", "LL", " ", " pay", " 1234", "!", "\n", "\n", "(", "ok", ")"));
  EXPECT_THAT(split(kText, llama3),
              ElementsAre("I", "'LL", " ", " pay", " ", "123", "4", "!\n\n", "(ok", ")"));
  EXPECT_THAT(split(kText, word_piece),
              ElementsAre("I", "'", "LL", "pay", "1234", "!", "(", "ok", ")"));
}

TEST(ReferenceTokenizer, MergesByRankAndThenFromTheLeft) {
  const TokenizerSpec spec{.tokens = {"a", "b", "aa", "ab", "\u0120"},
                           .merges = {{"a", "b"}, {"a", "a"}},
                           .added_tokens = {{.content = "<x>", .strips_left = true}}};
  EXPECT_THAT(Tokenizer(spec).encode("aaaab <x> a", true), ElementsAre(2, 0, 3, 5, 4, 0));
}

}  // namespace
}  // namespace temper::reference
