// A model's complete tokenizer description, independent of the model format.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/pipeline.h"
#include "runtime/text/tokenizer.h"

namespace temper {

// The enumerators have GGUF's numeric values.
enum class TokenKind : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

// Advice for a directory whose tokenizer files are not supported.
inline constexpr std::string_view kHowToGetTokenizerJson =
    "in transformers, AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR) writes a "
    "tokenizer.json";

// A token that is matched in the text before the model runs.
struct AddedToken {
  Token id = 0;
  bool lstrip = false;       // Consumes the whitespace before it.
  bool rstrip = false;       // Consumes the whitespace after it.
  bool single_word = false;  // Does not match next to a word character.
  bool normalized = false;   // Is matched after normalization, not before.
};

struct Vocabulary {
  static constexpr int64_t kMaxTokenCount = int64_t{1} << 22;

  enum class Algorithm { bpe, word_piece };
  struct Merge {
    std::string_view left;
    std::string_view right;
  };

  // Sets the text and the kind of token `id`. Any new tokens below `id` are unused.
  void set_token(Token id, std::string_view text, TokenKind kind);
  // Returns a copy of `text` that lives as long as this vocabulary.
  std::string_view store_text(std::string text);

  std::vector<std::shared_ptr<const void>> owners;  // Keep all the string_views valid.
  std::vector<std::string_view> tokens;
  std::vector<TokenKind> kinds;
  // The model produces only tokens below this id. Unset if the file does not say.
  std::optional<Token> model_token_count;
  std::vector<AddedToken> added_tokens;
  std::optional<Token> unknown;
  SpecialTokens special;

  Pipeline pipeline;
  Algorithm algorithm = Algorithm::bpe;

  // BPE. Pairs merge in the order of `merges`, or else by the highest score of the result.
  std::vector<Merge> merges;
  std::vector<double> scores;
  bool ignore_merges = false;  // A word that is itself a token is not merged.
  bool fuse_unknown = false;   // Consecutive unknown characters become one token.

  // WordPiece.
  std::string_view continuation_prefix = "##";
  size_t max_word_length = 100;  // In characters. A longer word is unknown.
};

inline void Vocabulary::set_token(Token id, std::string_view text, TokenKind kind) {
  const auto index = static_cast<size_t>(id);
  if (index >= tokens.size()) {
    tokens.resize(index + 1);
    kinds.resize(index + 1, TokenKind::unused);
    if (!scores.empty()) scores.resize(index + 1);
  }
  tokens[index] = text;
  kinds[index] = kind;
}

inline std::string_view Vocabulary::store_text(std::string text) {
  const auto stored = std::make_shared<const std::string>(std::move(text));
  owners.push_back(stored);
  return *stored;
}

Vocabulary read_gguf_vocabulary(const Metadata& metadata);
Vocabulary read_hugging_face_vocabulary(const ModelFile& model);

// Sets the tokenizer.* keys of `metadata` so that read_gguf_vocabulary() returns an equivalent of
// `vocabulary`. The token list has `row_count` entries, as llama.cpp requires.
void write_gguf_vocabulary(const Vocabulary& vocabulary, int64_t row_count, Metadata& metadata);

}  // namespace temper
