// Splits normalized text into the words that a tokenizer's model encodes separately.
#pragma once

#include <forward_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/pattern.h"
#include "runtime/text/pipeline.h"

namespace temper {

struct WordList {
  std::vector<std::string_view> words;  // Views of the input text or of `storage`.
  std::forward_list<std::string> storage;
};

class PreTokenizer {
 public:
  explicit PreTokenizer(std::span<const PreTokenizerStep> steps);

  // Returns the words of `text`, which must not be empty. Its first `origin_size` bytes derive from
  // the first character of the input. The conversion to the byte-level alphabet is left to the
  // model.
  WordList split_text(std::string_view text, size_t origin_size) const;

 private:
  struct CompiledStep {
    PreTokenizerStep step;
    std::optional<Pattern> pattern;
  };

  std::vector<CompiledStep> steps_;
};

}  // namespace temper
