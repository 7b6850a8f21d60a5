// Byte-pair encoding, in its byte-level and SentencePiece forms.
//
// In the byte-level form each word is first converted to an alphabet of one printable character per
// byte. A word starts as a list of characters, and the best adjacent pair is merged until none is
// left. A heap makes this O(n log n) in the word length.
#include <algorithm>
#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <charconv>

#include "runtime/text/segmenter.h"
#include "runtime/text/unicode.h"
#include "runtime/text/word_cache.h"

namespace temper {
namespace {

// GPT-2's byte-to-code-point table: printable Latin-1 bytes map to themselves, the others to U+0100
// and up.
constexpr std::array<int32_t, 256> kByteCodePoints = [] {
  std::array<int32_t, 256> code_points{};
  int32_t next = 0x100;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    code_points[byte] = is_printable ? byte : next++;
  }
  return code_points;
}();

std::optional<uint8_t> parse_byte_token(std::string_view token) {  // "<0x0A>"
  uint8_t byte = 0;
  if (token.size() != 6 || std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5])
    return {};
  return byte;
}

// A node of the linked list of symbols, stored at the byte offset in the word where it starts.
struct Symbol {
  uint32_t previous;
  uint32_t size;  // 0 after it is merged into the previous symbol.
  Token token;
};

struct Candidate {
  float rank;
  uint32_t start;
  uint32_t size;
  Token token;

  // The heap yields its maximum, which must be the lowest rank, leftmost first.
  bool operator<(const Candidate& other) const {
    return rank != other.rank ? rank > other.rank : start > other.start;
  }
};

struct Workspace {
  std::string word;
  std::vector<Symbol> symbols;
  std::vector<Candidate> heap;
};

class PairMerger final : public Segmenter {
 public:
  explicit PairMerger(const Vocabulary& vocabulary)
      : Segmenter(vocabulary), is_byte_level_(vocabulary.pipeline.is_byte_level()) {
    byte_tokens_.fill(kNoToken);
    for (Token id = 0; id < std::ssize(vocabulary.tokens); ++id) {
      if (vocabulary.kinds[id] != TokenKind::byte) continue;
      if (const auto byte = parse_byte_token(vocabulary.tokens[id])) byte_tokens_[*byte] = id;
    }
    drops_characters_ = !vocabulary.unknown && std::ranges::count(byte_tokens_, kNoToken) > 0;
    is_byte_level_ ? init_byte_level_alphabet() : find_space_boundaries();
    ranks_.reserve(vocabulary.merges.size());
    std::string merged;
    for (size_t rank = 0; const auto& [left, right] : vocabulary.merges) {
      const Token token = find_token(merged.assign(left).append(right));
      if (token != kNoToken)
        ranks_[make_merge_key(token, left.size())] = static_cast<float>(rank++);
    }
  }

  void encode_words(std::span<const std::string_view> words,
                    std::vector<Token>& tokens) const override {
    WordCache cache(tokens);
    Workspace workspace;
    for (std::string_view remaining : words) {
      while (!remaining.empty()) {
        const std::string_view word = remaining.substr(0, find_space_boundary(remaining));
        cache.append_word(word, [&] { encode_word(word, workspace, tokens); });
        remaining.remove_prefix(word.size());
      }
    }
  }

  std::string decode_token(Token token) const override {
    std::string_view spelling = get_vocabulary().tokens[token];
    const TokenKind kind = get_vocabulary().kinds[token];
    if (const auto byte = parse_byte_token(spelling); byte && kind == TokenKind::byte) {
      return {static_cast<char>(*byte)};
    }
    if (!is_byte_level_) return unicode::replace_all(spelling, kSpaceMark, " ");
    // An added token is plain text, unless it is also one of the model's.
    if (kind != TokenKind::normal && token >= get_vocabulary().model_token_count.value_or(0)) {
      return std::string(spelling);
    }
    std::string bytes;
    while (!spelling.empty()) {
      const unicode::Character next = unicode::decode_first_character(spelling);
      const auto* code_point = std::ranges::find(kByteCodePoints, next.code);
      if (code_point == kByteCodePoints.end()) {
        bytes += spelling.substr(0, next.bytes);
      } else {
        bytes += static_cast<char>(code_point - kByteCodePoints.begin());
      }
      spelling.remove_prefix(next.bytes);
    }
    return bytes;
  }

 private:
  // Identifies a merge by its result and the size of its left part, so loading one takes a single
  // lookup.
  static uint64_t make_merge_key(Token merged, size_t left_size) {
    return static_cast<uint64_t>(merged) << 32 | left_size;
  }

  void init_byte_level_alphabet() {
    bool has_every_byte = true;
    for (size_t byte = 0; byte < 256; ++byte) {
      unicode::append_code_point(byte_encodings_[byte], kByteCodePoints[byte]);
      has_every_byte &= find_token(byte_encodings_[byte]) != kNoToken;
    }
    drops_characters_ &= !has_every_byte;
  }

  // SentencePiece has no words, but splitting before a space that no token can span does not change
  // its result, and lets WordCache work.
  void find_space_boundaries() {
    if (get_vocabulary().ignore_merges || drops_characters_ || find_token(kSpaceMark) == kNoToken) {
      return;
    }
    has_space_boundaries_ = true;
    for (const std::string_view token : get_vocabulary().tokens) {
      for (size_t offset = 0;
           (offset = token.find(kSpaceMark, offset + 1)) != std::string_view::npos;) {
        precedes_space_in_token_[static_cast<uint8_t>(token[offset - 1])] = true;
      }
    }
  }

  // Returns the first offset above 0 at which `text` may be split, or npos.
  size_t find_space_boundary(std::string_view text) const {
    if (!has_space_boundaries_) return std::string_view::npos;
    size_t offset = text.find(kSpaceMark, 1);
    while (offset != std::string_view::npos &&
           precedes_space_in_token_[static_cast<uint8_t>(text[offset - 1])]) {
      offset = text.find(kSpaceMark, offset + 1);
    }
    return offset;
  }

  bool has_byte_tokens(std::string_view character) const {
    return std::ranges::none_of(
        character, [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)] == kNoToken; });
  }

  // Returns `word` without the characters that cannot be encoded, as in Hugging Face `tokenizers`.
  std::string drop_unknown_characters(std::string_view word) const {
    std::string result;
    while (!word.empty()) {
      const std::string_view character =
          word.substr(0, unicode::decode_first_character(word).bytes);
      if (find_token(character) != kNoToken || has_byte_tokens(character)) result += character;
      word.remove_prefix(character.size());
    }
    return result;
  }

  void encode_word(std::string_view text, Workspace& workspace, std::vector<Token>& tokens) const {
    std::string& word = workspace.word;
    word.assign(is_byte_level_ ? "" : text);
    if (is_byte_level_) {
      for (const char byte : text) word += byte_encodings_[static_cast<uint8_t>(byte)];
    }
    if (const Token word_token = get_vocabulary().ignore_merges ? find_token(word) : kNoToken;
        word_token != kNoToken) {
      return tokens.push_back(word_token);
    }
    if (drops_characters_) word = drop_unknown_characters(word);
    merge_symbols(workspace);
    bool follows_unknown = false;
    for (size_t start = 0; start < word.size(); start += workspace.symbols[start].size) {
      const Symbol& symbol = workspace.symbols[start];
      const std::string_view spelling = std::string_view(word).substr(start, symbol.size);
      const Token token = symbol.token != kNoToken ? symbol.token : find_token(spelling);
      const bool is_unknown = token == kNoToken && !has_byte_tokens(spelling);
      if (token != kNoToken) {
        tokens.push_back(token);
      } else if (!is_unknown) {
        for (const char byte : spelling) tokens.push_back(byte_tokens_[static_cast<uint8_t>(byte)]);
      } else if (get_vocabulary().unknown && !(follows_unknown && get_vocabulary().fuse_unknown)) {
        tokens.push_back(*get_vocabulary().unknown);
      }
      follows_unknown = is_unknown;
    }
  }

  void merge_symbols(Workspace& workspace) const {
    const auto size = static_cast<uint32_t>(workspace.word.size());
    std::vector<Symbol>& symbols = workspace.symbols;
    symbols.resize(size);
    for (uint32_t start = 0, previous = 0; start < size; start += symbols[start].size) {
      const size_t bytes =
          unicode::decode_first_character(std::string_view(workspace.word).substr(start)).bytes;
      symbols[start] = {previous, static_cast<uint32_t>(bytes), kNoToken};
      if (start > 0) push_candidate(workspace, previous);
      previous = start;
    }
    while (!workspace.heap.empty()) {
      std::ranges::pop_heap(workspace.heap, std::less());
      const Candidate best = workspace.heap.back();
      workspace.heap.pop_back();
      Symbol& left = symbols[best.start];
      // Symbols only grow, so a candidate is stale unless the sizes still add up.
      if (left.size == 0 || left.size >= best.size) continue;
      Symbol& right = symbols[best.start + left.size];
      if (left.size + right.size != best.size) continue;
      right.size = 0;
      left.size = best.size;
      left.token = best.token;
      if (best.start > 0) push_candidate(workspace, left.previous);
      if (best.start + best.size < size) {
        symbols[best.start + best.size].previous = best.start;
        push_candidate(workspace, best.start);
      }
    }
  }

  // Pushes the merge of the symbol at `start` with its successor onto the heap, if that merge
  // exists.
  void push_candidate(Workspace& workspace, uint32_t start) const {
    const uint32_t left_size = workspace.symbols[start].size;
    const uint32_t size = left_size + workspace.symbols[start + left_size].size;
    const Token token = find_token(std::string_view(workspace.word).substr(start, size));
    if (token == kNoToken) return;
    if (!get_vocabulary().scores.empty()) {
      workspace.heap.push_back(
          {-static_cast<float>(get_vocabulary().scores[token]), start, size, token});
    } else if (const auto rank = ranks_.find(make_merge_key(token, left_size));
               rank != ranks_.end()) {
      workspace.heap.push_back({rank->second, start, size, token});
    } else {
      return;
    }
    std::ranges::push_heap(workspace.heap, std::less());
  }

  bool is_byte_level_;
  bool drops_characters_ =
      false;  // Whether a character can have no token, not even an unknown one.
  bool has_space_boundaries_ = false;
  std::array<std::string, 256> byte_encodings_;  // Each byte in the byte-level alphabet.
  std::array<Token, 256> byte_tokens_{};         // For characters that have no token.
  // Whether any token has a space after this byte.
  std::array<bool, 256> precedes_space_in_token_{};
  boost::unordered_flat_map<uint64_t, float> ranks_;
};

}  // namespace

std::unique_ptr<Segmenter> make_pair_merger(const Vocabulary& vocabulary) {
  return std::make_unique<PairMerger>(vocabulary);
}

}  // namespace temper
