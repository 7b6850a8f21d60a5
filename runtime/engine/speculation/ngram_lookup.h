// Drafts by n-gram lookup: text that repeats a part of its context probably continues as that did.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/engine/speculation/draft.h"

namespace temper {

// The evidence classes below this are those of NgramLookup.
inline constexpr uint8_t kNgramClassCount = 24;

// One request's lookup. It keeps no index: scanning 100,000 tokens takes under 1% of a pass that
// attends to them.
class NgramLookup {
 public:
  // Finds the longest suffix of `tokens` that also occurs earlier, and returns what followed it.
  // Of equally long matches it takes the first one after the text that was last copied, since an
  // edit resumes there, and otherwise the latest.
  Draft find_continuation(std::span<const Token> tokens);

 private:
  size_t copy_position_ = 0;  // Where the latest long match ended, or 0.
};

}  // namespace temper
