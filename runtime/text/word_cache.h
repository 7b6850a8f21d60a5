// Appends the tokens of one text's words to a vector. A repeated word is copied from its first
// occurrence.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstddef>
#include <string_view>
#include <vector>

#include "runtime/text/tokenizer.h"

namespace temper {

class WordCache {
 public:
  explicit WordCache(std::vector<Token>& tokens) : tokens_(tokens) {}

  // Appends the tokens of `word`, calling `encode()` to append them on a cache miss. `word` must
  // outlive the cache.
  template <class Encode>
  void append_word(std::string_view word, const Encode& encode) {
    const auto [entry, is_new] = range_by_word_.try_emplace(word);
    TokenRange& range = entry->second;
    if (is_new) {
      range.first = tokens_.size();
      encode();
      range.end = tokens_.size();
    } else {
      for (size_t index = range.first; index < range.end; ++index)
        tokens_.push_back(tokens_[index]);
    }
  }

 private:
  struct TokenRange {
    size_t first;
    size_t end;
  };

  std::vector<Token>& tokens_;
  boost::unordered_flat_map<std::string_view, TokenRange, std::hash<std::string_view>>
      range_by_word_;
};

}  // namespace temper
