// Drafts by greedy decoding with a smaller model.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/engine/speculation/draft.h"
#include "runtime/model/model.h"

namespace temper {

// Throws `invalid_argument` unless the model in `draft` can draft for the one in `target`: it must
// predict tokens, and their ids must have the same texts.
void check_draft_compatibility(const ModelFile& draft, const ModelFile& target);

// Returns the options for the model in `draft`, if its target is loaded with `target_options`.
ModelOptions make_draft_options(const ModelFile& draft, const ModelOptions& target_options);

// Not thread-safe. A sequence of the draft model follows the target's sequence of the same index.
class DraftModel {
 public:
  // One sequence's part in a call of extend_drafts().
  struct Continuation {
    size_t sequence = 0;
    std::span<const Token> tokens;  // Those before the draft.
    Draft* draft = nullptr;
  };

  // Loads the model in `file`. `devices` must outlive this object; the files need not. Throws as
  // check_draft_compatibility() does.
  DraftModel(const ModelFile& file, const ModelFile& target, std::span<Device* const> devices,
             const ModelOptions& target_options);

  // Returns the estimated time of one pass, relative to one of the target.
  double get_relative_cost() const { return relative_cost_; }
  // Returns whether `sequence` exists in the draft model, with capacity for `token_count` tokens.
  bool can_continue(size_t sequence, size_t token_count) const;

  // Appends one token to each draft, in one pass. An empty draft first brings the sequence's KV
  // cache up to date with `tokens`.
  void extend_drafts(std::span<const Continuation> continuations);

 private:
  void prefill(size_t sequence, std::span<const Token> tokens);
  DraftToken choose_token(std::span<const float> logits) const;

  Model model_;
  // Both vocabularies have these ids. Embedding matrices are often padded differently.
  Token shared_token_count_;
  double relative_cost_;
  std::vector<std::vector<Token>> inputs_;  // By sequence.
  std::vector<Chunk> chunks_;
};

}  // namespace temper
