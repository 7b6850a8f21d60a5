#include "reference/text/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "reference/text/characters.h"
#include "reference/text/words.h"

namespace temper::reference {
namespace {

constexpr int64_t kNoMerge = -1;
constexpr size_t kMaxWordPieceLength = 100;

// GPT-2 numbers the bytes that are not printable in Latin-1 from U+0100, in ascending order.
char32_t get_byte_character(uint8_t byte) {
  if (byte <= 0x20) return 0x100 + byte;
  if (byte >= 0x7f && byte <= 0xa0) return 0x121 + byte - 0x7f;
  return byte == 0xad ? 0x143 : byte;
}

char get_character_byte(char32_t code) {
  uint8_t byte = 0;
  while (get_byte_character(byte) != code && byte < UINT8_MAX) ++byte;
  return static_cast<char>(byte);
}

// Returns the index of the longest of `contents` that `text` starts with, or their count.
size_t find_longest_prefix(const std::vector<std::u32string>& contents, std::u32string_view text) {
  size_t longest = contents.size();
  for (size_t index = 0; index < contents.size(); ++index) {
    if (!text.starts_with(contents[index])) continue;
    if (longest == contents.size() || contents[index].size() > contents[longest].size()) {
      longest = index;
    }
  }
  return longest;
}

bool is_next_to_word(std::u32string_view text, size_t start, size_t end) {
  return (start > 0 && is_word_character(text[start - 1])) ||
         (end < text.size() && is_word_character(text[end]));
}

}  // namespace

std::vector<std::string> split_into_symbols(std::string_view text, TokenizerFamily family) {
  std::vector<std::string> symbols;
  if (is_byte_level(family)) {
    for (const char byte : text) {
      symbols.push_back(
          encode_utf8(std::u32string{get_byte_character(static_cast<uint8_t>(byte))}));
    }
    return symbols;
  }
  for (const char32_t code : decode_utf8(text)) {
    symbols.push_back(code == ' ' ? std::string(kWordStartMark) : encode_utf8({&code, 1}));
  }
  return symbols;
}

std::string format_byte_token(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

Tokenizer::Tokenizer(const TokenizerSpec& spec) : spec_(spec) {
  ids_.reserve(spec.tokens.size());
  for (int32_t id = 0; const std::string& token : spec.tokens) ids_[token] = id++;
  ranks_by_left_symbol_.reserve(spec.merges.size());
  for (int64_t rank = 0; const auto& merge : spec.merges) {
    ranks_by_left_symbol_.emplace(merge.first, rank++);
  }
}

std::vector<int32_t> Tokenizer::encode(std::string_view utf8, bool parses_special_tokens) const {
  const std::u32string characters = decode_utf8(utf8);
  const std::u32string_view text = characters;
  std::vector<std::u32string> contents;
  contents.reserve(spec_.added_tokens.size());
  for (const AddedTokenSettings& added : spec_.added_tokens) {
    contents.push_back(decode_utf8(added.content));
  }
  std::vector<int32_t> tokens;
  size_t plain_start = 0;
  for (size_t next = 0; next < text.size();) {
    const size_t index = find_longest_prefix(contents, text.substr(next));
    size_t start = next;
    next += index == contents.size() ? 1 : contents[index].size();
    if (index == contents.size()) continue;
    const AddedTokenSettings& added = spec_.added_tokens[index];
    if (added.is_special && !parses_special_tokens) continue;
    if (added.is_single_word && is_next_to_word(text, start, next)) continue;

    while (added.strips_left && start > 0 && is_whitespace(text[start - 1])) --start;
    if (plain_start < start)
      encode_plain_text(text.substr(plain_start, start - plain_start), tokens);
    tokens.push_back(static_cast<int32_t>(spec_.tokens.size() + index));
    plain_start = next;
    while (added.strips_right && plain_start < text.size() && is_whitespace(text[plain_start])) {
      ++plain_start;
    }
  }
  if (plain_start < text.size()) encode_plain_text(text.substr(plain_start), tokens);
  return tokens;
}

std::string Tokenizer::decode_token(int32_t token) const {
  const auto id = static_cast<size_t>(token);
  if (id >= spec_.tokens.size()) {
    const AddedTokenSettings& added = spec_.added_tokens[id - spec_.tokens.size()];
    const bool starts_word = spec_.family == TokenizerFamily::word_piece && !added.is_special;
    return (starts_word ? " " : "") + added.content;
  }
  const std::string& spelling = spec_.tokens[id];
  if (spec_.family == TokenizerFamily::word_piece) {
    if (spelling == kUnknownWordPiece) return spelling;
    return spelling.starts_with("##") ? spelling.substr(2) : ' ' + spelling;
  }
  if (!is_byte_level(spec_.family) && spelling.starts_with("<0x")) {
    return {static_cast<char>(std::stoi(spelling.substr(3), nullptr, 16))};
  }
  std::string bytes;
  for (const char32_t code : decode_utf8(spelling)) {
    const std::string character = encode_utf8({&code, 1});
    if (is_byte_level(spec_.family)) {
      bytes += get_character_byte(code);
    } else {
      bytes += character == kWordStartMark ? " " : character;
    }
  }
  return bytes;
}

void Tokenizer::encode_plain_text(std::u32string_view text, std::vector<int32_t>& tokens) const {
  const bool is_word_piece = spec_.family == TokenizerFamily::word_piece;
  const bool is_uncased = is_word_piece && spec_.normalization == Normalization::lowercase;
  std::u32string normalized =
      normalize(text, is_uncased ? Normalization::none : spec_.normalization);
  if (is_word_piece) normalized = normalize_as_bert(normalized, is_uncased);
  // SentencePiece adds its space even before another one.
  if (spec_.adds_prefix_space && !(is_byte_level(spec_.family) && normalized.starts_with(' '))) {
    normalized.insert(0, 1, ' ');
  }
  for (const std::u32string_view word : split_into_words(normalized, spec_.family)) {
    if (is_word_piece) {
      std::ranges::copy(encode_by_longest_match(word), std::back_inserter(tokens));
    } else {
      encode_by_merges(encode_utf8(word), tokens);
    }
  }
}

int64_t Tokenizer::find_merge_rank(const std::string& left, const std::string& right) const {
  if (spec_.merges.empty()) {
    const auto merged = ids_.find(left + right);
    return merged == ids_.end() ? kNoMerge : merged->second;
  }
  for (auto [entry, end] = ranks_by_left_symbol_.equal_range(left); entry != end; ++entry) {
    if (spec_.merges[entry->second].second == right) return entry->second;
  }
  return kNoMerge;
}

void Tokenizer::encode_by_merges(const std::string& word, std::vector<int32_t>& tokens) const {
  std::map<size_t, std::string> symbols;  // By the index of their first character.
  std::string spelling;
  for (const std::string& symbol : split_into_symbols(word, spec_.family)) {
    symbols.emplace_hint(symbols.end(), symbols.size(), symbol);
    spelling += symbol;
  }
  // Llama 3 does not merge a word that is a token.
  if (spec_.family == TokenizerFamily::llama3 && ids_.contains(spelling)) symbols = {{0, spelling}};

  // The rank and the index of each symbol that can merge with the next.
  std::set<std::pair<int64_t, size_t>> pairs;
  const auto set_listed = [&](auto left, bool is_listed) {
    if (left == symbols.end() || std::next(left) == symbols.end()) return;
    const int64_t rank = find_merge_rank(left->second, std::next(left)->second);
    pairs.erase({rank, left->first});
    if (is_listed && rank != kNoMerge) pairs.emplace(rank, left->first);
  };
  for (auto symbol = symbols.begin(); symbol != symbols.end(); ++symbol) set_listed(symbol, true);
  while (!pairs.empty()) {
    const auto left = symbols.find(pairs.begin()->second);
    const auto previous = left == symbols.begin() ? symbols.end() : std::prev(left);
    for (const auto changed : {previous, left, std::next(left)}) set_listed(changed, false);
    left->second += std::next(left)->second;
    symbols.erase(std::next(left));
    for (const auto changed : {previous, left}) set_listed(changed, true);
  }

  for (const auto& [index, symbol] : symbols) {
    if (ids_.contains(symbol)) {
      tokens.push_back(ids_.at(symbol));
      continue;
    }
    for (const char byte : symbol) {
      tokens.push_back(ids_.at(format_byte_token(static_cast<uint8_t>(byte))));
    }
  }
}

std::vector<int32_t> Tokenizer::encode_by_longest_match(std::u32string_view word) const {
  if (word.size() > kMaxWordPieceLength) return {ids_.at(kUnknownWordPiece)};
  std::vector<int32_t> tokens;
  while (!word.empty()) {
    const auto spell = [&](size_t length) {
      return (tokens.empty() ? "" : "##") + encode_utf8(word.substr(0, length));
    };
    size_t length = word.size();
    while (length > 0 && !ids_.contains(spell(length))) --length;
    if (length == 0) return {ids_.at(kUnknownWordPiece)};
    tokens.push_back(ids_.at(spell(length)));
    word.remove_prefix(length);
  }
  return tokens;
}

}  // namespace temper::reference
