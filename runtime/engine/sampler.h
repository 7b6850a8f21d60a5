// Chooses the next token from logits.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/engine/grammar.h"
#include "runtime/text/tokenizer.h"

namespace temper {

// Ollama's options and defaults. As in llama.cpp, the penalties apply first, then `top_k`,
// `typical_p`, `top_p` and `min_p`, and `temperature` last.
struct SamplingOptions {
  int64_t repeat_last_n = 64;  // Trailing tokens that the penalties consider; -1 is all.
  double repeat_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  int64_t top_k = 40;        // 0 is no limit.
  double temperature = 0.8;  // 0 is greedy; ties go to the lowest token id.
  double typical_p = 1;
  double top_p = 0.9;
  double min_p = 0;
  std::optional<uint64_t> seed;  // If unset, the seed is random.
};

// Throws `invalid_argument` if a field of `options` is out of range, as Sampler's constructor does.
void validate(const SamplingOptions& options);

struct TokenBias {
  Token token = 0;
  float bias = 0;  // Added to the token's logit.
};

// Applies the biases, the penalties and the grammar's mask, in this order, before the filters.
class Sampler {
 public:
  // Each token of `biases` must be an index into the logits. `grammar` may be null.
  explicit Sampler(const SamplingOptions& options, std::vector<TokenBias> biases = {},
                   std::unique_ptr<GrammarMatcher> grammar = nullptr);

  // Returns the next token. `history` is all previous tokens, each an index into `logits`. Throws
  // `invalid_model` if a logit is not finite. With `top_k`, the cost is one pass of comparisons.
  // The token advances the grammar, so the caller must append it to the completion.
  Token sample(std::span<const float> logits, std::span<const Token> history);
  // Returns how many of the largest logits determine the next token, or 0 if all may.
  size_t get_candidate_count() const;
  // Like sample(), given only at least get_candidate_count() of the largest `logits` and their
  // `tokens`.
  Token sample_candidates(std::span<const Token> tokens, std::span<const float> logits,
                          std::span<const Token> history);
  // Returns false if the grammar requires more tokens.
  bool can_stop() const { return !grammar_ || grammar_->is_complete(); }

 private:
  struct Candidate {
    Token token;
    float logit;
    double weight = 0;  // Unnormalized probability.
    double rank = 0;    // Sort key of a filter: lower ranks are retained first.
  };

  bool has_penalties() const;
  std::span<const Token> get_penalized_history(std::span<const Token> history) const;
  std::span<const float> apply_penalties(std::span<const float> logits,
                                         std::span<const Token> history);
  std::span<float> copy_logits(std::span<const float> logits);
  size_t get_top_count(size_t logit_count) const;
  Token choose_token(std::span<const float> logits);
  Token choose_candidate();
  bool select_allowed_top_k(std::span<const float> logits, size_t count);
  void select_top_k(std::span<const float> logits, size_t count);
  void apply_probability_filters();
  void compute_weights(double temperature);
  void apply_typical_p();
  void retain_probability_mass(double fraction);
  double sum_weights() const;
  Token draw_token();

  SamplingOptions options_;
  Random random_;
  std::vector<TokenBias> biases_;
  std::unique_ptr<GrammarMatcher> grammar_;
  std::vector<float> penalized_;
  std::vector<Candidate> candidates_;
};

// Throws `invalid_model` unless every value of `outputs` is finite.
void require_finite(std::span<const float> outputs);

}  // namespace temper
