// The tokenizer keys of GGUF that its reader and its writer share.
//
// The standard tokenizer.ggml.* keys cannot express all of a Hugging Face tokenizer. A converted
// file has their closest values, for other programs, and the rest under the two keys below.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "runtime/text/vocabulary.h"

namespace temper::gguf {

// A JSON object. "normalizer", "pre_tokenizer", "model" and "added_tokens" follow the schema of
// tokenizer.json. The other members are "model_token_count", "named_tokens" and "token_overrides",
// which lists each token whose text or kind tokenizer.ggml.tokens does not give.
inline constexpr std::string_view kPipelineKey = "tokenizer.temper.pipeline";
// The merges of a BPE model that is not byte-level: for each, the id of the result and the size in
// bytes of its left part.
inline constexpr std::string_view kMergesKey = "tokenizer.temper.merges";

inline std::string make_tokenizer_key(std::string_view name) {
  return fmt::format("tokenizer.ggml.{}", name);
}

// Returns the WordPiece token that GGUF writes as `text`. GGUF marks the start of a word with
// kSpaceMark, where the token has `continuation_prefix` on the other pieces.
inline std::string decode_word_piece(std::string_view text, std::string_view continuation_prefix) {
  return text.starts_with(kSpaceMark) ? std::string(text.substr(kSpaceMark.size()))
                                      : std::string(continuation_prefix).append(text);
}

}  // namespace temper::gguf
