// A tokenizer's regular expression, JIT-compiled by PCRE2.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/pipeline.h"

struct pcre2_real_code_8;

namespace temper {

// No match spans an invalid UTF-8 byte. Excessive backtracking throws `limit_exceeded`.
class Pattern {
 public:
  // Throws `invalid_model` if `source` is malformed, and `unsupported` for Oniguruma syntax that
  // has no PCRE2 equivalent.
  explicit Pattern(const PatternSource& source);

  // Splits each of `words` at its matches, or at the gaps between them if `invert` is set. An
  // invalid UTF-8 byte becomes a separate word.
  std::vector<std::string_view> split_words(std::span<const std::string_view> words,
                                            SplitBehavior behavior, bool invert) const;

  // Returns `text` with each match replaced by `content`. Throws `limit_exceeded` if the result
  // exceeds `max_size` bytes.
  std::string replace_matches(std::string_view text, std::string_view content,
                              size_t max_size) const;

  // Returns the size in bytes of the match at the start of `text`, or 0.
  size_t get_leading_match_size(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace temper
