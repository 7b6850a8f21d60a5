// Measures a model's throughput and perplexity.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "runtime/engine/speculation/options.h"
#include "runtime/model/model.h"

namespace temper {

// Token counts of a benchmark, per sequence.
struct Workload {
  int64_t depth = 0;  // Tokens in the KV cache before each measurement.
  int64_t prompt_token_count = 512;
  int64_t decode_token_count = 64;

  int64_t get_context_length() const;
};

// Rates summed over all sequences. A rate is absent if its token count is 0.
struct Speed {
  std::optional<double> prefill_tokens_per_second;
  std::optional<double> decode_tokens_per_second;
};

// Times `workload` on random tokens, in all of the model's sequences at once, after one untimed
// token. Decoding also starts at `depth`, and includes greedy sampling.
Speed measure_speed(Model& model, const Workload& workload);

struct SpeculativeSpeed {
  double tokens_per_second = 0;  // Summed over all sequences.
  double tokens_per_pass = 0;    // For one sequence.
};

inline constexpr int64_t kSpeculationPromptLength = 128;

// Times the engine's greedy decoding of `token_count` tokens in each sequence, after a prompt that
// begins to repeat a paragraph. Returns nullopt if the context is too short for that, or the model
// stops at once.
std::optional<SpeculativeSpeed> measure_speculation(Model& model, const Tokenizer& tokenizer,
                                                    const SpeculationOptions& options,
                                                    int64_t token_count);

struct Perplexity {
  size_t token_count = 0;  // The number of scored tokens.
  double value = 0;
  double standard_error = 0;
};

// Splits `text` into windows of the context length, each starting with `bos` if given, and scores
// the second half of each, as llama.cpp does. A text shorter than the context is one window.
// `progress` receives the running result after each window.
Perplexity measure_perplexity(Model& model, std::span<const Token> text, std::optional<Token> bos,
                              const std::function<void(const Perplexity&)>& progress = {});

}  // namespace temper
