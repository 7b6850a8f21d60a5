#include "runtime/engine/grammar.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/engine/open_model.h"
#include "runtime/engine/sampler.h"
#include "runtime/text/output/output_format.h"

namespace temper {
namespace {

// Each string has a character budget: over all characters, over few, and over one of two branches.
constexpr std::string_view kSchema = R"({"type":"array","minItems":3,"maxItems":3,"prefixItems":[
    {"type":"string","maxLength":12}, {"type":"string","pattern":"^[01]{0,9}$"},
    {"anyOf":[{"type":"string","maxLength":8},{"type":"string","pattern":"^[a-z]{0,10}!$"}]}]})";

class GrammarTest : public testing::Test {
 protected:
  std::unique_ptr<GrammarMatcher> make_matcher() {
    return compiler.make_matcher(make_output_grammar({.schema = std::string(kSchema)}), {});
  }

  // Returns logits with many ties, which favor escapes.
  std::vector<float> draw_logits(Random& random) const {
    std::vector<float> logits(tokenizer->size());
    for (Token token = 0; token < std::ssize(logits); ++token) {
      const float bias = tokenizer->decode_token(token) == "\\" ? 4 : 0;
      logits[token] = bias + std::round(4 * static_cast<float>(random.next_normal())) / 4;
    }
    return logits;
  }

  std::unique_ptr<const Tokenizer> tokenizer =
      load_tokenizer(open_model("synthetic:tiny-llama:f32"));
  GrammarCompiler compiler{*tokenizer, static_cast<size_t>(tokenizer->size())};
};

TEST_F(GrammarTest, TestingTokensEqualsMasking) {
  int slow_mask_count = 0;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const SamplingOptions options{.top_k = std::array{1, 5, 40, 0}[seed % 4], .seed = seed};
    Sampler constrained(options, {}, make_matcher());
    Sampler unconstrained(options);
    const auto masking = make_matcher();
    const auto testing = make_matcher();
    Random random(seed);
    for (Token token = -1; token < 0 || !tokenizer->is_stop_token(token);) {
      const std::vector<float> logits = draw_logits(random);
      std::vector<float> masked = logits;
      masking->apply_mask(masked);
      slow_mask_count += testing->is_mask_slow() ? 1 : 0;
      for (Token candidate = 0; candidate < std::ssize(masked); ++candidate) {
        ASSERT_EQ(testing->is_allowed(candidate), std::isfinite(masked[candidate]))
            << "seed " << seed << ", token " << candidate;
        masked[candidate] = std::max(masked[candidate], -1e30F);
      }
      token = constrained.sample(logits, {});
      ASSERT_EQ(token, unconstrained.sample(masked, {})) << "seed " << seed;
      masking->accept_token(token);
      testing->accept_token(token);
    }
  }
  EXPECT_GT(slow_mask_count, 50);
}

}  // namespace
}  // namespace temper
