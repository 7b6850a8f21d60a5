// Applies a tokenizer's normalizer steps.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/pattern.h"
#include "runtime/text/pipeline.h"

namespace temper {

class Normalizer {
 public:
  explicit Normalizer(std::span<const NormalizerStep> steps);

  // Returns `text` after all steps. Invalid UTF-8 bytes pass through, unless BERT's step drops
  // them.
  // `*origin_size`, if given, is the number of leading bytes that derive from the first character
  // of the input, which PrependScheme::first depends on. It is updated for the result.
  std::string normalize_text(std::string_view text, size_t* origin_size = nullptr) const;

  bool empty() const { return steps_.empty(); }

 private:
  struct CompiledStep {
    NormalizerStep step;
    std::optional<Pattern> pattern;

    std::string apply_step(std::string_view text, size_t max_size) const;
    size_t map_origin_size(std::string_view text, size_t origin_size, size_t max_size) const;
  };

  std::vector<CompiledStep> steps_;
};

}  // namespace temper
