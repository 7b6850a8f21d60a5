// A naive tokenizer that works on strings, with the rules of Hugging Face `tokenizers`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reference/text/settings.h"

namespace temper::reference {

inline constexpr std::string_view kWordStartMark = "\u2581";
inline constexpr std::string_view kUnknownWordPiece = "[UNK]";

struct TokenizerSpec {
  TokenizerFamily family = TokenizerFamily::gpt2;
  // For `word_piece`, `lowercase` also removes accents.
  Normalization normalization = Normalization::none;
  bool adds_prefix_space = false;  // To each text between added tokens.
  // As tokenizer.json spells them. They include what the family falls back to: a token for each
  // byte, or kUnknownWordPiece.
  std::vector<std::string> tokens;
  // The first has the highest priority. If there is none, any two symbols that form a token merge,
  // the lowest id first.
  std::vector<std::pair<std::string, std::string>> merges;
  std::vector<AddedTokenSettings> added_tokens;  // Their ids follow those of `tokens`.
};

// Returns the symbols that merging starts from: for each byte of `text` its character in GPT-2's
// alphabet, or else each character, with kWordStartMark for a space.
std::vector<std::string> split_into_symbols(std::string_view text, TokenizerFamily family);
// Returns "<0x0A>" for 10.
std::string format_byte_token(uint8_t byte);

class Tokenizer {
 public:
  // `spec` must outlive the tokenizer.
  explicit Tokenizer(const TokenizerSpec& spec);

  // `text` must be valid UTF-8. Unless `parses_special_tokens` is set, those are ordinary text.
  std::vector<int32_t> encode(std::string_view text, bool parses_special_tokens) const;
  // Returns the bytes that `token` adds to a text.
  std::string decode_token(int32_t token) const;

 private:
  void encode_plain_text(std::u32string_view text, std::vector<int32_t>& tokens) const;
  void encode_by_merges(const std::string& word, std::vector<int32_t>& tokens) const;
  std::vector<int32_t> encode_by_longest_match(std::u32string_view word) const;
  int64_t find_merge_rank(const std::string& left, const std::string& right) const;

  const TokenizerSpec& spec_;
  std::unordered_map<std::string_view, int32_t> ids_;
  std::unordered_multimap<std::string_view, int64_t> ranks_by_left_symbol_;
};

}  // namespace temper::reference
