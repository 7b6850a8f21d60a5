#include "runtime/text/tokenizer.h"

#include <fmt/format.h>

#include <sstream>

#include "runtime/base/error_testing.h"
#include "runtime/base/random.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/pre_tokenizer_names.h"
#include "runtime/text/unicode.h"
#include "runtime/text/vocabulary.h"

namespace temper {
namespace {

using testing::ElementsAre;
using Strings = std::vector<std::string>;

Metadata make_gguf_metadata(const std::string& model, const Strings& tokens) {
  Metadata metadata("test.gguf");
  metadata.set("tokenizer.ggml.model", model);
  metadata.set("tokenizer.ggml.tokens", tokens);
  return metadata;
}

std::unique_ptr<const Tokenizer> load_from_metadata(const Metadata& metadata) {
  return load_tokenizer({ModelFormat::gguf, metadata});
}

// Every byte, a few merges, "<|im_end|>" as a control token and "<think>" as a user-defined one.
Metadata make_byte_level_metadata(const std::string& pre_tokenizer) {
  Strings tokens(256);
  for (int32_t byte = 0, next = 0x100; byte < 256; ++byte) {
    const bool is_shifted = byte <= 0x20 || (byte >= 0x7f && byte <= 0xa0) || byte == 0xad;
    unicode::append_code_point(tokens[byte], is_shifted ? next++ : byte);
  }
  const Strings merges = {"b c",  "a b",   "a a",       "aa aa", "1 2",
                          "12 3", "123 4", "\u0120 ab", "ab C"};
  for (const std::string& merge : merges) tokens.push_back(unicode::replace_all(merge, " ", ""));
  tokens.insert(tokens.end(), {"xyz", "<think>", "<|im_end|>"});
  std::vector<int32_t> kinds(tokens.size(), 1);
  kinds.back() = 3;
  kinds.rbegin()[1] = 4;
  Metadata metadata = make_gguf_metadata("gpt2", tokens);
  metadata.set("tokenizer.ggml.merges", merges);
  metadata.set("tokenizer.ggml.token_type", kinds);
  metadata.set("tokenizer.ggml.pre", pre_tokenizer);
  return metadata;
}

// Encodes `text` and returns the decoded tokens joined by "|".
std::string join_pieces(const Tokenizer& tokenizer, std::string_view text,
                        ControlTokens control = ControlTokens::as_text) {
  Strings pieces;
  for (const Token token : tokenizer.encode(text, control))
    pieces.push_back(tokenizer.decode_token(token));
  return fmt::format("{}", fmt::join(pieces, "|"));
}

TEST(TokenizerTest, MergesByRankForEachPreTokenizer) {
  const std::pair<const char*, const char*> families[] = {
      {"gpt-2", "a|bc|\n|aa|a| ab|,|1234|\n|x|y|z|\n|abC"},
      {"smollm", "a|bc|\n|aa|a| ab|,|1|2|3|4|\n|x|y|z|\n|abC"},
      {"qwen2", "a|bc|\n|aa|a| ab|,|1|2|3|4|\n|x|y|z|\n|abC"},
      {"llama-bpe", "a|bc|\n|aa|a| ab|,|123|4|\n|xyz|\n|abC"},
      {"tekken", "a|bc|\n|aa|a| ab|,|1|2|3|4|\n|xyz|\n|ab|C"},
      {"gpt-4o", "a|bc|\n|aa|a| ab|,|123|4|\n|x|y|z|\n|ab|C"},
      {"deepseek-v3", "a|bc|\n|aa|a| ab|,|123|4|\n|x|y|z|\n|abC"}};
  for (const auto& [name, pieces] : families) {
    const auto tokenizer = load_from_metadata(make_byte_level_metadata(name));
    EXPECT_EQ(join_pieces(*tokenizer, "abc\naaa ab,1234\nxyz\nabC"), pieces) << name;
    // Quadratic work on these would take minutes.
    for (const std::string& text : {std::string(100'000, 'a'), std::string(100'000, ' ') + "a"}) {
      EXPECT_TRUE(tokenizer->decode(tokenizer->encode(text, ControlTokens::as_text)) == text)
          << name;
    }
  }
}

TEST(TokenizerTest, ArbitraryBytesRoundTrip) {
  const auto tokenizer = load_from_metadata(make_byte_level_metadata("llama-bpe"));
  Random random(1);
  for (int iteration = 0; iteration < 500; ++iteration) {
    std::string text(random.next_below(40), ' ');
    for (char& byte : text)
      byte = random.next_bool(0.5) ? random.choose("ab 1\n") : static_cast<char>(random.next());
    EXPECT_EQ(tokenizer->decode(tokenizer->encode(text, ControlTokens::parsed)), text);
  }
  EXPECT_EQ(tokenizer->decode_token(100'000), "");
}

TEST(TokenizerTest, ControlTokensAreParsedOnlyOnRequest) {
  const auto tokenizer = load_from_metadata(make_byte_level_metadata("qwen2"));
  EXPECT_EQ(join_pieces(*tokenizer, "<think><|im_end|>"), "<think>|<|||i|m|_|e|n|d|||>");
  EXPECT_THAT(tokenizer->encode("a<|im_end|>", ControlTokens::parsed), ElementsAre('a', 267));
  EXPECT_THAT(tokenizer->get_special_tokens().stop_tokens, ElementsAre(267));
}

TEST(TokenizerTest, ControlTokenInMessageIsEncodedAsText) {
  const auto tokenizer = load_from_metadata(make_byte_level_metadata("qwen2"));
  const ChatTemplate chat("a{{ messages[0].content | trim }}{{ eos_token }}", "", "<|im_end|>");
  std::vector<Token> expected = tokenizer->encode("ab<|im_end|>", ControlTokens::as_text);
  expected.push_back(267);
  EXPECT_EQ(chat.encode(*tokenizer, std::array{ChatMessage{"user", "b<|im_end|> "}}), expected);
}

TEST(TokenizerTest, SentencePieceMergesByScoreWithByteFallback) {
  Metadata metadata = make_gguf_metadata("llama", {"<unk>", "<s>", "<0xC3>", "<0xA9>", "\u2581",
                                                   "a", "b", "ab", "ba", "b\u2581", "a"});
  metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{2, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1});
  metadata.set("tokenizer.ggml.scores", std::vector<float>{0, 0, 0, 0, 0, 0, 0, -2, -1, -3, 0});
  const auto tokenizer = load_from_metadata(metadata);
  EXPECT_EQ(join_pieces(*tokenizer, "aba bb \u00e9z"), " |a|ba| |b|b |\xc3|\xa9|<unk>");
  EXPECT_THAT(tokenizer->encode_prompt("a", ControlTokens::parsed), ElementsAre(1, 4, 10));
  EXPECT_THAT(tokenizer->encode_prompt("<s>a", ControlTokens::parsed), ElementsAre(1, 4, 10));
  EXPECT_EQ(tokenizer->decode_token(5), "a");
}

TEST(TokenizerTest, RejectsInconsistentVocabulary) {
  const auto make_load_call = [](const char* key, const auto& value) {
    Metadata metadata = make_byte_level_metadata("gpt-2");
    metadata.set(std::string("tokenizer.ggml.") + key, value);
    return [metadata] { load_from_metadata(metadata); };
  };
  constexpr ErrorCode kInvalid = ErrorCode::invalid_model;
  EXPECT_THAT(make_load_call("token_type", std::vector<int32_t>{1}),
              FailsWith(kInvalid, "1 entries for 268 tokens"));
  EXPECT_THAT(make_load_call("eos_token_id", 268U), FailsWith(kInvalid, "eos_token_id' is 268"));
  EXPECT_THAT(make_load_call("merges", Strings{"ab"}), FailsWith(kInvalid, "not a pair"));
  EXPECT_THAT(make_load_call("pre", std::string("new")),
              FailsWith(ErrorCode::unsupported, "'new'"));
  EXPECT_THAT(make_load_call("model", std::string("t5")),
              FailsWith(ErrorCode::unsupported, "'t5'"));
}

TEST(TokenizerTest, ChatPromptHasExactlyOneBos) {
  Metadata metadata = make_gguf_metadata("llama", {"<unk>", "<s>", "\u2581", "a"});
  metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{2, 3, 1, 1});
  const auto encode_chat = [&](const std::string& source) {
    metadata.set("tokenizer.chat_template", source);
    const auto tokenizer = load_from_metadata(metadata);
    return load_chat_template({ModelFormat::gguf, metadata}, *tokenizer)->encode(*tokenizer, {});
  };
  EXPECT_THAT(encode_chat("a"), ElementsAre(1, 2, 3));
  EXPECT_THAT(encode_chat("{{ bos_token }}a"), ElementsAre(1, 2, 3));
  metadata.set("tokenizer.ggml.add_bos_token", false);
  EXPECT_THAT(encode_chat("a"), ElementsAre(2, 3));
}

TEST(TokenizerTest, OptionalGgufKeysTakeEffectOrAreRejected) {
  Metadata metadata = make_gguf_metadata("llama", {"<unk>", "<s>", "\u2581", "\u00e9", "<pad>"});
  metadata.set("tokenizer.ggml.token_type", std::vector<int32_t>{2, 3, 1, 1, 3});
  metadata.set("tokenizer.ggml.metaspace.prepend_scheme", std::string("first"));
  metadata.set("tokenizer.ggml.normalizer.nfc", true);
  metadata.set("tokenizer.ggml.fim_pad_token_id", 4U);
  const auto tokenizer = load_from_metadata(metadata);
  EXPECT_THAT(tokenizer->encode("e\u0301<s>\u00e9", ControlTokens::parsed),
              ElementsAre(2, 3, 1, 3));
  EXPECT_TRUE(tokenizer->is_stop_token(4));
  metadata.set("tokenizer.ggml.suppress_tokens", std::vector<int32_t>{2});
  EXPECT_THAT([&] { load_from_metadata(metadata); },
              FailsWith(ErrorCode::unsupported, "suppress_tokens"));
}

TEST(TokenizerTest, MissingPreTokenizerMustBeNamedByUser) {
  for (const char* name : {"", "default"}) {
    ModelFile model(ModelFormat::gguf, make_byte_level_metadata(name));
    EXPECT_TRUE(needs_pre_tokenizer(model));
    EXPECT_THAT([&] { load_tokenizer(model); },
                FailsWith(ErrorCode::unsupported, "--pre-tokenizer"));
    EXPECT_THAT([&] { set_pre_tokenizer(model, "gpt2"); },
                FailsWith(ErrorCode::invalid_argument, "gpt-2"));
    set_pre_tokenizer(model, "llama-bpe");
    EXPECT_FALSE(needs_pre_tokenizer(model));
    EXPECT_EQ(join_pieces(*load_tokenizer(model), "1234"), "123|4");
  }
  ModelFile sentence_piece(ModelFormat::gguf, make_gguf_metadata("llama", {"a"}));
  EXPECT_THAT([&] { set_pre_tokenizer(sentence_piece, "gpt-2"); },
              FailsWith(ErrorCode::invalid_argument, "does not apply"));
}

TEST(TokenizerTest, PassesThePublishedVectors) {
  const char* data = std::getenv("TEMPER_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "TEMPER_TEST_DATA is unset";
  for (const char* name : {"bert-bge", "gpt-2", "llama-bpe", "llama-spm"}) {
    const std::string path = fmt::format("{}/tokenizers/{}.gguf", data, name);
    const auto tokenizer = load_tokenizer(open_model_metadata(path));
    const std::string texts = read_file(path + ".inp");
    std::istringstream expected_lines(read_file(path + ".out"));
    constexpr std::string_view kEnd = "\n__ggml_vocab_test__\n";
    int case_count = 0;
    std::string line;
    for (size_t start = 0; std::getline(expected_lines, line); ++case_count) {
      const std::string text = texts.substr(start, texts.find(kEnd, start) - start);
      start += text.size() + kEnd.size();
      EXPECT_EQ(fmt::format("{}", fmt::join(tokenizer->encode(text, ControlTokens::as_text), " ")),
                unicode::trim_start(line))
          << name << ": " << text;
    }
    EXPECT_EQ(case_count, 46) << name;
  }
}

}  // namespace
}  // namespace temper
