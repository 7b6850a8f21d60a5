#include "runtime/base/error_testing.h"
#include "runtime/formats/encoding.h"
#include "runtime/text/vocabulary.h"

namespace temper {
namespace {

using testing::ElementsAre;

// Protobuf's encodings, for small numbers and short strings.
std::string encode_number_field(int number, int value) {
  return {static_cast<char>(number << 3), static_cast<char>(value)};
}

std::string encode_bytes_field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string encode_piece(const std::string& text, float score, TokenKind kind = TokenKind::normal) {
  std::string fields = encode_bytes_field(1, text) + static_cast<char>(2 << 3 | 5);
  encoding::append_value(fields, score);
  return encode_bytes_field(1, fields + encode_number_field(3, static_cast<int>(kind)));
}

std::string encode_model(int algorithm = 2,
                         const std::string& normalizer = encode_number_field(4, 0)) {
  return encode_piece("<unk>", 0, TokenKind::unknown) + encode_piece("<s>", 0, TokenKind::control) +
         encode_piece("</s>", 0, TokenKind::control) + encode_piece("<0x21>", 0, TokenKind::byte) +
         encode_piece("\u2581a", -2) + encode_piece("ab", -1) + encode_piece("\u2581", -3) +
         encode_piece("a", -4) + encode_piece("b", -5) +
         encode_bytes_field(2, encode_number_field(3, algorithm)) +
         encode_bytes_field(3, normalizer);
}

class SentencePieceModelTest : public testing::Test {
 protected:
  std::unique_ptr<const Tokenizer> load_model(std::string_view bytes = encode_model()) const {
    write_file_atomically(directory / "tokenizer.model", bytes);
    return load_tokenizer(open_model_metadata(directory.get_path()));
  }

  TemporaryDirectory directory;
};

TEST_F(SentencePieceModelTest, MergesByScore) {
  write_file_atomically(directory / "tokenizer_config.json", R"({"add_bos_token": true})");
  EXPECT_THAT(load_model()->encode_prompt("ab a!?</s>a", ControlTokens::parsed),
              ElementsAre(1, 6, 5, 4, 3, 0, 2, 4));
  EXPECT_THAT(load_model(encode_model(2, encode_number_field(3, 0) + encode_number_field(4, 0)))
                  ->encode("a", ControlTokens::as_text),
              ElementsAre(7));
}

TEST_F(SentencePieceModelTest, ReadsTokensAndSettingsFromAuxiliaryFiles) {
  write_file_atomically(directory / "added_tokens.json", R"({"<tool>": 9})");
  EXPECT_THAT(load_model()->encode("<tool>", ControlTokens::as_text), ElementsAre(9));
  write_file_atomically(directory / "tokenizer_config.json", R"({
    "added_tokens_decoder": {"9": {"content": "<end>", "special": true},
                             "10": {"content": "<tool>"}},
    "add_bos_token": false, "eos_token": "<end>", "legacy": false})");
  const auto tokenizer = load_model();
  EXPECT_THAT(tokenizer->encode_prompt("a<end>a<tool>", ControlTokens::parsed),
              ElementsAre(4, 9, 7, 10));
  EXPECT_TRUE(tokenizer->is_control_token(9));
  EXPECT_EQ(tokenizer->get_special_tokens().eos, 9);
}

TEST_F(SentencePieceModelTest, RejectsTruncatedOrUnsupportedModel) {
  EXPECT_THAT([&] { load_tokenizer(open_model_metadata(directory.get_path())); },
              FailsWith(ErrorCode::invalid_model, "save_pretrained"));
  const std::string complete_file = encode_model();
  for (size_t size = 0; size < complete_file.size(); ++size) {
    EXPECT_THAT([&] { load_model(complete_file.substr(0, size)); },
                FailsWith(ErrorCode::invalid_model, "truncated"));
  }
  EXPECT_THAT([&] { load_model(encode_model(1)); },
              FailsWith(ErrorCode::unsupported, "other than BPE"));
  EXPECT_THAT([&] { load_model(encode_model(2, "")); },
              FailsWith(ErrorCode::unsupported, "remove_extra_whitespaces"));
  EXPECT_THAT([&] { load_model(encode_model(2, encode_bytes_field(2, "rules"))); },
              FailsWith(ErrorCode::unsupported, "precompiled_charsmap"));
}

}  // namespace
}  // namespace temper
