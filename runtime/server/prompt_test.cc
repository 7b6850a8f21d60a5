#include "runtime/server/prompt.h"

#include "runtime/base/error_testing.h"
#include "runtime/model/synthetic/synthetic.h"

namespace temper::server {
namespace {

using testing::HasSubstr;
using testing::Not;

class PromptTest : public testing::Test {
 protected:
  Prompt build_prompt(const CompletionRequest& request,
                      const ContextBudget& budget = {.context_length = 1000}) const {
    return make_prompt(request, {.system = "be brief"}, model_, budget);
  }
  std::string decode(const Prompt& built) const { return model_.tokenizer->decode(built.tokens); }
  ptrdiff_t count_eos_tokens(const Prompt& built) const {
    return std::ranges::count(built.tokens, *model_.tokenizer->get_special_tokens().eos);
  }

  ModelInfo model_{make_synthetic_model("tiny-llama", "f16")};
};

TEST_F(PromptTest, ControlTokensStayTextUnlessThePromptIsRaw) {
  const ptrdiff_t baseline_count = count_eos_tokens(build_prompt({.messages = {{"user", "a"}}}));
  EXPECT_EQ(count_eos_tokens(build_prompt({.messages = {{"user", "a</s>"}}, .system = "</s>"})),
            baseline_count);
  EXPECT_EQ(count_eos_tokens(
                build_prompt({.messages = {{"user", "</s>"}}, .go_template = "{{.Prompt}}</s>"})),
            1);
  EXPECT_EQ(count_eos_tokens(build_prompt({.raw = "a</s>"})), 1);
}

TEST_F(PromptTest, OverlongPromptIsRejectedWithBothCounts) {
  const CompletionRequest request{.messages = {{"user", "one two three"}}};
  const size_t length = build_prompt(request).tokens.size();
  EXPECT_EQ(build_prompt(request, {.context_length = length, .allow_truncation = true})
                .dropped.token_count,
            0);
  EXPECT_THAT([&] { build_prompt(request, {length - 1}); },
              FailsWith(ErrorCode::limit_exceeded,
                        fmt::format("{} tokens, and the context holds {}", length, length - 1)));
}

TEST_F(PromptTest, TruncationDropsOldestMessagesAndReportsIt) {
  const CompletionRequest request{
      .messages = {{"user", std::string(100, '1')}, {"assistant", "old"}, {"user", "new"}}};
  const Prompt truncated = build_prompt(request, {.context_length = 60, .allow_truncation = true});
  EXPECT_EQ(truncated.dropped.message_count, 2);
  EXPECT_EQ(truncated.dropped.token_count + truncated.tokens.size(),
            build_prompt(request).tokens.size());
  EXPECT_THAT(decode(truncated),
              AllOf(HasSubstr("be brief"), HasSubstr("new"), Not(HasSubstr("old"))));
}

TEST_F(PromptTest, TruncationKeepsBothEndsAndReservesOutputTokens) {
  const CompletionRequest request{.raw = "AB" + std::string(100, '1') + "YZ"};
  const Prompt truncated = build_prompt(request, {.context_length = 16,
                                                  .allow_truncation = true,
                                                  .max_output_tokens = 4,
                                                  .keep_token_count = 4});
  EXPECT_EQ(truncated.tokens.size(), 12);
  EXPECT_THAT(decode(truncated), testing::EndsWith("AB111111YZ"));
  EXPECT_EQ(build_prompt(request, {1, 1, true, 99, 99}).tokens.size(), 1);
}

TEST_F(PromptTest, SystemMessageIsRejectedWithoutTemplate) {
  Metadata keys = model_.file.get_metadata();
  keys.erase("tokenizer.chat_template");
  model_.file = ModelFile(ModelFormat::gguf, keys);
  const CompletionRequest request{.messages = {{"user", "abc"}}};
  EXPECT_THAT(decode(make_prompt(request, {}, model_, {100})), testing::EndsWith("abc"));
  EXPECT_THAT([&] { build_prompt(request); },
              FailsWith(ErrorCode::unsupported, "no chat template"));
}

TEST_F(PromptTest, TruncationReservesOutputTokensForAPromptThatFits) {
  const CompletionRequest request{.raw = std::string(180, '1')};
  const auto count_tokens = [&](std::optional<size_t> max_output_tokens) {
    return build_prompt(request, {.context_length = 190,
                                  .allow_truncation = true,
                                  .max_output_tokens = max_output_tokens})
        .tokens.size();
  };
  EXPECT_EQ(count_tokens(50), 140);
  EXPECT_EQ(count_tokens(1000), 95);
  EXPECT_EQ(count_tokens(1), build_prompt(request).tokens.size());
  EXPECT_EQ(count_tokens(std::nullopt), build_prompt(request).tokens.size());
}

TEST_F(PromptTest, ErrorSuggestsNumCtxOnlyIfItCanHelp) {
  const auto build_within = [&](size_t max_context_length) {
    return [=, this] {
      build_prompt({.raw = std::string(100, '1')},
                   {.context_length = 50, .max_context_length = max_context_length});
    };
  };
  EXPECT_THAT(build_within(200), testing::ThrowsMessage<Error>(HasSubstr("num_ctx")));
  EXPECT_THAT(build_within(60), testing::ThrowsMessage<Error>(Not(HasSubstr("num_ctx"))));
}

TEST_F(PromptTest, OversizedTextIsRejectedFromItsPrefix) {
  const std::string text(size_t{3} << 20, '1');
  for (const CompletionRequest& request :
       {CompletionRequest{.raw = text}, CompletionRequest{.messages = {{"user", text}}}}) {
    EXPECT_THAT([&] { build_prompt(request); },
                FailsWith(ErrorCode::limit_exceeded, "it has more than"));
  }
  EXPECT_EQ(count_eos_tokens(build_prompt(
                {.messages = {{"user", text}}, .go_template = "{{ if .Messages }}</s>{{ end }}"})),
            1);
}

TEST_F(PromptTest, PlaceholderTemplateYieldsToJinjaExceptInARequest) {
  const CompletionRequest request{.messages = {{"user", "abc"}}};
  const auto render = [&](const std::string& go_template) {
    return decode(make_prompt(request, {.go_template = go_template}, model_, {100}));
  };
  EXPECT_EQ(render("{{ .Prompt }}"), render(""));
  EXPECT_NE(render("{{.Prompt}}"), render(""));
  EXPECT_EQ(decode(build_prompt({.messages = request.messages, .go_template = "{{ .Prompt }}"})),
            render("{{.Prompt}}"));
}

}  // namespace
}  // namespace temper::server
