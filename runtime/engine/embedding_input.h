// Splits a text of any length into the windows that a model embeds. It needs no loaded model.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/model/config.h"
#include "runtime/text/tokenizer.h"

namespace temper {

using Embedding = std::vector<float>;

// What to do with a text that exceeds the window length.
enum class OverflowPolicy : uint8_t {
  split,     // Embed all of it, in consecutive windows.
  truncate,  // Embed only the first window.
  reject,    // Throw `limit_exceeded`.
};

struct EmbeddingInput {
  // Each has the model's BOS, EOS and default prompt. Empty if the text has no tokens at all.
  std::vector<std::vector<Token>> windows;
  std::vector<size_t> weights;     // For each window, how many of its tokens come from the text.
  size_t dropped_token_count = 0;  // Under OverflowPolicy::truncate.

  // Returns the total length of the windows.
  size_t count_tokens() const;
};

// Tokenizes `text` into windows of at most `context_length` tokens, or of the model's own window
// length if that is shorter.
EmbeddingInput make_embedding_input(std::string_view text, const Tokenizer& tokenizer,
                                    const ModelConfig& config, int64_t context_length,
                                    OverflowPolicy policy = OverflowPolicy::split);
// As above, for a text that is already tokenized. Adds the model's BOS and EOS where `tokens` does
// not have them, but not its default prompt.
EmbeddingInput make_embedding_input(std::vector<Token> tokens, const Tokenizer& tokenizer,
                                    const ModelConfig& config, int64_t context_length,
                                    OverflowPolicy policy = OverflowPolicy::split);

// Returns the mean of `window_embeddings`, one for each window of `input`, weighted by token count.
Embedding average_windows(const EmbeddingInput& input,
                          std::span<const Embedding> window_embeddings);

}  // namespace temper
