// A tokenizer's model: the algorithm that encodes single words.
#pragma once

#include <boost/unordered/unordered_flat_set.hpp>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/unicode.h"
#include "runtime/text/vocabulary.h"

namespace temper {

// Refers to its vocabulary, which must outlive it.
class Segmenter {
 public:
  explicit Segmenter(const Vocabulary& vocabulary);
  virtual ~Segmenter() = default;

  // Appends the tokens of each of `words` to `tokens`.
  virtual void encode_words(std::span<const std::string_view> words,
                            std::vector<Token>& tokens) const = 0;
  // Returns the text of `token`, which must be neither a control token nor unused.
  virtual std::string decode_token(Token token) const = 0;

 protected:
  static constexpr Token kNoToken = -1;

  // Returns the token with `text` (the last, if there are duplicates), or kNoToken. It is not a
  // control token, so no text can merge into one, unless that is the only token for a character.
  Token find_token(std::string_view text) const {
    const auto found = ids_.find(text);
    return found == ids_.end() ? kNoToken : *found;
  }
  const Vocabulary& get_vocabulary() const { return vocabulary_; }

 private:
  // Hashes and compares token ids by their text, so the table needs four bytes per token.
  struct TokenTextHasher {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): the library's name.
    const Vocabulary* vocabulary;

    std::string_view get_text(Token token) const { return vocabulary->tokens[token]; }
    static std::string_view get_text(std::string_view text) { return text; }
    size_t operator()(auto key) const { return std::hash<std::string_view>()(get_text(key)); }
    bool operator()(auto left, auto right) const { return get_text(left) == get_text(right); }
  };

  const Vocabulary& vocabulary_;
  boost::unordered_flat_set<Token, TokenTextHasher, TokenTextHasher> ids_;
};

std::unique_ptr<Segmenter> make_pair_merger(const Vocabulary& vocabulary);
std::unique_ptr<Segmenter> make_word_piece(const Vocabulary& vocabulary);

inline Segmenter::Segmenter(const Vocabulary& vocabulary)
    : vocabulary_(vocabulary), ids_(0, TokenTextHasher{&vocabulary}, TokenTextHasher{&vocabulary}) {
  const auto token_count = static_cast<Token>(vocabulary.tokens.size());
  ids_.reserve(vocabulary.tokens.size());
  for (Token id = std::min(token_count, vocabulary.model_token_count.value_or(token_count));
       id-- > 0;) {
    const TokenKind kind = vocabulary.kinds[id];
    const std::string_view text = vocabulary.tokens[id];
    const bool is_control_character = kind == TokenKind::control && !text.empty() &&
                                      unicode::decode_first_character(text).bytes == text.size();
    if (kind == TokenKind::normal || kind == TokenKind::user_defined || is_control_character) {
      ids_.insert(id);
    }
  }
}

}  // namespace temper
