#include "runtime/engine/embedding_input.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"

namespace temper {
namespace {

// Splits `tokens` into windows of `window_length`. Each window repeats the first `prompt_length`
// tokens, or at least a leading BOS, and a trailing EOS.
EmbeddingInput split_into_windows(std::vector<Token> tokens, size_t prompt_length,
                                  const SpecialTokens& special, size_t window_length,
                                  OverflowPolicy policy) {
  EmbeddingInput input;
  if (tokens.empty()) return input;
  if (tokens.size() <= window_length) {
    input.weights.push_back(tokens.size());
    input.windows.push_back(std::move(tokens));
    return input;
  }
  const size_t prefix_length =
      std::max<size_t>(prompt_length, special.add_bos && tokens.front() == special.bos ? 1 : 0);
  const size_t suffix_length = special.add_eos && tokens.back() == special.eos ? 1 : 0;
  if (policy == OverflowPolicy::reject || prefix_length + suffix_length >= window_length) {
    fail(ErrorCode::limit_exceeded,
         "the input length exceeds the context length: it has {} tokens, and the limit is {}",
         tokens.size(), window_length);
  }

  const std::span<const Token> prefix = std::span(tokens).first(prefix_length);
  std::span<const Token> text =
      std::span(tokens).subspan(prefix_length, tokens.size() - prefix_length - suffix_length);
  do {
    const auto part =
        text.first(std::min(text.size(), window_length - prefix_length - suffix_length));
    std::vector<Token>& window = input.windows.emplace_back(prefix.begin(), prefix.end());
    window.insert(window.end(), part.begin(), part.end());
    if (suffix_length > 0) window.push_back(tokens.back());
    input.weights.push_back(part.size());
    text = text.subspan(part.size());
  } while (!text.empty() && policy == OverflowPolicy::split);
  input.dropped_token_count = text.size();
  return input;
}

}  // namespace

size_t EmbeddingInput::count_tokens() const {
  size_t count = 0;
  for (const std::vector<Token>& window : windows) count += window.size();
  return count;
}

EmbeddingInput make_embedding_input(std::string_view text, const Tokenizer& tokenizer,
                                    const ModelConfig& config, int64_t context_length,
                                    OverflowPolicy policy) {
  const std::string& prompt = config.embedding.prompt;
  std::vector<Token> tokens =
      tokenizer.encode_prompt(prompt + std::string(text), ControlTokens::as_text);
  // The end of the prompt may merge with the start of the text.
  const std::vector<Token> prompt_tokens = tokenizer.encode_prompt(prompt, ControlTokens::as_text);
  const size_t prompt_length = std::ranges::mismatch(tokens, prompt_tokens).in1 - tokens.begin();
  return split_into_windows(std::move(tokens), prompt_length, tokenizer.get_special_tokens(),
                            std::min(context_length, config.embedding.window_length), policy);
}

EmbeddingInput make_embedding_input(std::vector<Token> tokens, const Tokenizer& tokenizer,
                                    const ModelConfig& config, int64_t context_length,
                                    OverflowPolicy policy) {
  const SpecialTokens& special = tokenizer.get_special_tokens();
  if (special.add_bos && special.bos && (tokens.empty() || tokens.front() != special.bos)) {
    tokens.insert(tokens.begin(), *special.bos);
  }
  if (special.add_eos && special.eos && (tokens.empty() || tokens.back() != special.eos)) {
    tokens.push_back(*special.eos);
  }
  return split_into_windows(std::move(tokens), 0, special,
                            std::min(context_length, config.embedding.window_length), policy);
}

Embedding average_windows(const EmbeddingInput& input,
                          std::span<const Embedding> window_embeddings) {
  if (input.windows.empty()) fail(ErrorCode::invalid_argument, "an input has no tokens");
  const auto total_weight =
      static_cast<double>(std::reduce(input.weights.begin(), input.weights.end()));
  std::vector<double> mean(window_embeddings.front().size());
  for (size_t window = 0; window < input.weights.size(); ++window) {
    const double weight = static_cast<double>(input.weights[window]) / total_weight;
    for (size_t index = 0; index < mean.size(); ++index) {
      mean[index] += weight * window_embeddings[window][index];
    }
  }
  return {mean.begin(), mean.end()};
}

}  // namespace temper
