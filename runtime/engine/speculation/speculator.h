// Chooses the draft tokens that a decoding pass verifies: those that maximize the expected number
// of generated tokens per unit of time. Drafts never affect which tokens are generated.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "runtime/engine/speculation/draft.h"
#include "runtime/engine/speculation/draft_model.h"
#include "runtime/engine/speculation/ngram_lookup.h"
#include "runtime/engine/speculation/options.h"
#include "runtime/engine/speculation/pass_cost.h"

namespace temper {

// Not thread-safe. A step calls begin_step(), add_sequence() for each decoding request,
// choose_drafts() and, after the pass, record_generated() and record_pass().
class Speculator {
 public:
  Speculator(const Model& model, const SpeculationOptions& options);

  // Discards the statistics of the previous request of `sequence`.
  void reset_sequence(size_t sequence) { states_[sequence] = {}; }

  void begin_step() { active_.clear(); }
  // `tokens` end with one that is not cached yet, and must stay valid until choose_drafts()
  // returns. At most `max_length` tokens are drafted after them.
  void add_sequence(size_t sequence, std::span<const Token> tokens, size_t max_length);
  // If the draft model fails, logs the error and continues without it.
  void choose_drafts();

  // Returns the last token of `sequence` followed by its chosen draft tokens.
  std::span<const Token> get_pass_tokens(size_t sequence) const;

  // `generated` are the tokens that `sequence` gained in this step.
  void record_generated(size_t sequence, std::span<const Token> generated);
  void record_pass(size_t token_count, Seconds duration);

 private:
  struct SequenceState {
    // Returns the probability that the model accepts the first `length` tokens of `draft`.
    double estimate_survival(size_t length) const;

    NgramLookup lookup;
    AcceptanceRates rates;
    // The mean acceptance rate of the draft model's tokens.
    double model_rate = 0.7;

    // The rest is of the current step.
    std::span<const Token> tokens;
    size_t max_length = 0;
    Draft ngram_draft;
    Draft draft;  // `ngram_draft`, or the draft model's.
    bool uses_model = false;
    size_t chosen_length = 0;
    std::array<Token, kMaxDraftLength + 1> pass_tokens{};
  };

  double select_lengths(double draft_cost);
  double run_draft_model();
  void list_continuations(size_t length, double min_gain);

  DraftModel* draft_model_;
  PassCost cost_;
  bool measures_cost_;
  size_t row_count_;
  size_t max_length_;
  std::vector<SequenceState> states_;  // By sequence.
  std::vector<size_t> active_;         // The sequences of the current step.
  std::vector<DraftModel::Continuation> continuations_;
};

}  // namespace temper
