// The settings of the reference's sampler and tokenizer. Case files store them.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace temper::reference {

// The members have the meaning of the API options with the same names. The defaults are greedy
// sampling with no penalty and no filter.
struct SamplerSettings {
  std::map<int64_t, double> logit_bias;  // By token id.
  int64_t repeat_last_n = 64;
  double repeat_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  int64_t top_k = 0;
  double typical_p = 1;
  double top_p = 1;
  double min_p = 0;
  double temperature = 0;

  bool operator==(const SamplerSettings&) const = default;
};

// The first four are byte-level BPE, with the pre-tokenizer of the model family of that name.
enum class TokenizerFamily : uint8_t { gpt2, smollm, llama3, qwen2, sentence_piece, word_piece };
inline constexpr TokenizerFamily kLastTokenizerFamily = TokenizerFamily::word_piece;

constexpr bool is_byte_level(TokenizerFamily family) {
  return family < TokenizerFamily::sentence_piece;
}

enum class Normalization : uint8_t { none, nfc, nfd, nfkc, nfkd, lowercase };
inline constexpr Normalization kLastNormalization = Normalization::lowercase;

// A token that is matched in the text before normalization, with the flags of tokenizer.json.
struct AddedTokenSettings {
  std::string content;
  bool is_special = false;
  bool strips_left = false;
  bool strips_right = false;
  bool is_single_word = false;

  bool operator==(const AddedTokenSettings&) const = default;
};

}  // namespace temper::reference
