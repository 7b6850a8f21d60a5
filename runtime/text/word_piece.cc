// BERT's model: greedily matches the longest token from the start of each word.
#include <algorithm>

#include "runtime/text/segmenter.h"
#include "runtime/text/unicode.h"
#include "runtime/text/word_cache.h"

namespace temper {
namespace {

class WordPiece final : public Segmenter {
 public:
  explicit WordPiece(const Vocabulary& vocabulary) : Segmenter(vocabulary) {
    for (const std::string_view text : vocabulary.tokens) {
      max_token_size_ = std::max(max_token_size_, text.size());
    }
  }

  void encode_words(std::span<const std::string_view> words,
                    std::vector<Token>& tokens) const override {
    WordCache cache(tokens);
    std::string buffer;
    for (const std::string_view word : words) {
      cache.append_word(word, [&] {
        const size_t previous_count = tokens.size();
        if (!is_too_long(word) && match_word(word, buffer, tokens)) return;
        tokens.resize(previous_count);
        if (get_vocabulary().unknown) tokens.push_back(*get_vocabulary().unknown);
      });
    }
  }

  std::string decode_token(Token token) const override {
    const std::string_view text = get_vocabulary().tokens[token];
    const std::string_view prefix = get_vocabulary().continuation_prefix;
    return text.starts_with(prefix) ? std::string(text.substr(prefix.size()))
                                    : std::string(" ").append(text);
  }

 private:
  bool is_too_long(std::string_view word) const {
    const auto is_lead_byte = [](char byte) { return (byte & 0xc0) != 0x80; };
    return static_cast<size_t>(std::ranges::count_if(word, is_lead_byte)) >
           get_vocabulary().max_word_length;
  }

  // Appends the greedy longest-match tokens of `word`. Returns false if a part of it has no token.
  bool match_word(std::string_view word, std::string& buffer, std::vector<Token>& tokens) const {
    for (std::string_view prefix; !word.empty(); prefix = get_vocabulary().continuation_prefix) {
      std::string_view candidate = buffer.assign(prefix).append(word.substr(0, max_token_size_));
      Token token = kNoToken;
      while (candidate.size() > prefix.size() && (token = find_token(candidate)) == kNoToken) {
        candidate.remove_suffix(unicode::decode_last_character(candidate).bytes);
      }
      if (token == kNoToken) return false;
      tokens.push_back(token);
      word.remove_prefix(candidate.size() - prefix.size());
    }
    return true;
  }

  size_t max_token_size_ = 0;
};

}  // namespace

std::unique_ptr<Segmenter> make_word_piece(const Vocabulary& vocabulary) {
  return std::make_unique<WordPiece>(vocabulary);
}

}  // namespace temper
