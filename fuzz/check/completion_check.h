// Checks one request's completion, sharing only the tokenizer's pieces with the engine.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fuzz/check/model_fixture.h"
#include "runtime/engine/engine.h"

namespace temper::fuzz {

// Replaces each byte that is not part of a valid character with U+FFFD.
std::string replace_invalid_utf8(std::string_view bytes);

struct Completion {
  std::vector<Token> prompt;
  std::vector<Token> tokens;
  std::string text;
  FinishReason reason = FinishReason::stop;
  uint64_t seed = 0;          // Of the request's sampler.
  std::vector<float> logits;  // One row for each of the first tokens.
};

// Throws Failure unless `completion` has the expected length and finish reason, its text matches
// its tokens, its logits are the reference's, and each token was sampled from them as requested.
void check_completion(ModelFixture& fixture, const Tokenizer& tokenizer,
                      const TraceRequest& request, const Completion& completion);

// For an unfinished `completion`: throws Failure if it has emitted text that may begin a stop
// string.
void check_withheld_text(const Tokenizer& tokenizer, const TraceRequest& request,
                         const Completion& completion);

}  // namespace temper::fuzz
