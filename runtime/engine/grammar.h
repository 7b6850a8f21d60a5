// Constrained decoding with XGrammar: the tokens that keep a completion within a grammar.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/text/tokenizer.h"

namespace temper {

// The parse state of one completion.
class GrammarMatcher {
 public:
  ~GrammarMatcher();

  // Sets each of `logits` whose token cannot come next to negative infinity.
  void apply_mask(std::span<float> logits);
  // Returns whether `token` can come next, which is whether apply_mask() would retain it.
  bool is_allowed(Token token);
  // Returns whether apply_mask() may take far longer than some hundred calls of is_allowed().
  bool is_mask_slow() const;
  // Advances the state. `token` must be allowed.
  void accept_token(Token token);
  // Returns whether the accepted tokens are a complete sentence of the grammar.
  bool is_complete() const;

 private:
  friend class GrammarCompiler;
  struct State;

  explicit GrammarMatcher(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Compiles grammars for one vocabulary, and caches the results. Not thread-safe.
class GrammarCompiler {
 public:
  // `logit_count` is the size of the model's output, which may differ from that of `tokenizer`.
  GrammarCompiler(const Tokenizer& tokenizer, size_t logit_count);
  ~GrammarCompiler();

  // `grammar` is in XGrammar's EBNF; an error in it throws `invalid_argument`. The control tokens
  // in `visible_tokens` match their text, a stop token matches the end, and no other one matches.
  std::unique_ptr<GrammarMatcher> make_matcher(const std::string& grammar,
                                               std::span<const Token> visible_tokens);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace temper
