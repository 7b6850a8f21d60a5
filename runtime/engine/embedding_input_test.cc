#include "runtime/engine/embedding_input.h"

#include "runtime/base/error_testing.h"
#include "runtime/engine/embeddings.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

using Windows = std::vector<std::vector<Token>>;

// BOS is token 1 and EOS is token 2, and a window has 6 tokens.
class EmbeddingWindows : public testing::Test {
 protected:
  EmbeddingInput make_input(std::vector<Token> tokens, OverflowPolicy policy,
                            int64_t context_length = 512) const {
    return make_embedding_input(std::move(tokens), *tokenizer, config, context_length, policy);
  }

  ModelFile file = edit_model(make_synthetic_model("tiny-bert", "f32"), [](Metadata& keys, auto&) {
    keys.set("tokenizer.ggml.add_eos_token", true);
    keys.set("bert.temper.embedding_window", uint32_t{6});
    keys.set("bert.temper.embedding_dimensions", uint32_t{16});
  });
  ModelConfig config = read_model_config(file);
  std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
};

TEST_F(EmbeddingWindows, SplitsTruncatesOrRejectsALongText) {
  const std::vector<Token> text = {10, 11, 12, 13, 14};
  const EmbeddingInput input = make_input(text, OverflowPolicy::split);
  EXPECT_EQ(input.windows, (Windows{{1, 10, 11, 12, 13, 2}, {1, 14, 2}}));
  EXPECT_EQ(input.count_tokens(), 9);

  const EmbeddingInput truncated = make_input(text, OverflowPolicy::truncate, 4);
  EXPECT_EQ(truncated.windows, (Windows{{1, 10, 11, 2}}));
  EXPECT_EQ(truncated.dropped_token_count, 3);

  EXPECT_EQ(make_input({1, 10, 11, 12, 13, 2}, OverflowPolicy::reject).windows,
            Windows{input.windows.front()});
  EXPECT_THAT([&] { make_input(text, OverflowPolicy::reject); },
              FailsWith(ErrorCode::limit_exceeded, "7 tokens, and the limit is 6"));
  EXPECT_THAT([&] { make_input(text, OverflowPolicy::split, 2); },
              FailsWith(ErrorCode::limit_exceeded, "the limit is 2"));
}

TEST_F(EmbeddingWindows, RepeatsTheDefaultPromptInEachWindow) {
  config.embedding.prompt = "q:";
  const std::vector<Token> prompt = tokenizer->encode_prompt("q:", ControlTokens::as_text);
  const EmbeddingInput input = make_embedding_input("12345", *tokenizer, config, 512);
  ASSERT_EQ(input.windows.size(), 3);
  std::string text;
  for (const std::span<const Token> window : input.windows) {
    EXPECT_TRUE(std::equal(prompt.begin(), prompt.end() - 1, window.begin()));
    text += tokenizer->decode(window.subspan(prompt.size() - 1, window.size() - prompt.size()));
  }
  EXPECT_EQ(text, "12345");
}

TEST_F(EmbeddingWindows, AveragesTheWindowsByTokenCount) {
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  Model model(file, rig.devices(), {.context_length = 6, .sequence_count = 2});
  const std::vector<EmbeddingInput> inputs = {
      make_input({10, 11, 12, 13, 14}, OverflowPolicy::split),
      make_input({14}, OverflowPolicy::split)};
  const std::vector<Embedding> windows = embed(model, inputs.front().windows);
  std::vector<double> expected(16);
  for (size_t index = 0; index < expected.size(); ++index) {
    expected[index] = 0.8 * windows[0][index] + 0.2 * windows[1][index];
  }
  const std::vector<Embedding> embeddings = embed(model, inputs);
  EXPECT_LT(compute_relative_error(embeddings.at(0), expected), 1e-3);
  EXPECT_LT(compute_relative_error(embeddings.at(1), windows[1]), 1e-3);
}

}  // namespace
}  // namespace temper
