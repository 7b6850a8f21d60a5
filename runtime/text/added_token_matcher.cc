#include "runtime/text/added_token_matcher.h"

#include "runtime/text/unicode.h"

namespace temper {
namespace {

bool is_next_to_word(std::string_view before, std::string_view after) {
  return (!before.empty() &&
          unicode::is_word_character(unicode::decode_last_character(before).code)) ||
         (!after.empty() &&
          unicode::is_word_character(unicode::decode_first_character(after).code));
}

bool is_control_token_parsed(ControlTokens control, std::string_view after) {
  // The marker follows a control token that has only one character.
  return control == ControlTokens::parsed ||
         (control == ControlTokens::parsed_unless_escaped && !after.starts_with(kEscapeMarker));
}

}  // namespace

void AddedTokenMatcher::add_token(std::string_view text, const AddedToken& token, bool is_control) {
  if (text.empty()) return;
  is_first_byte_[static_cast<uint8_t>(text.front())] = true;
  size_t node = 0;
  for (const char byte : text) {
    node = edges_.try_emplace(make_edge_key(node, byte), entry_by_node_.size()).first->second;
    if (node == entry_by_node_.size()) entry_by_node_.push_back(kNoEntry);
  }
  entry_by_node_[node] = static_cast<int32_t>(entries_.size());
  entries_.push_back({token, is_control, text.size()});
  has_control_tokens_ |= is_control;
}

const AddedTokenMatcher::Entry* AddedTokenMatcher::find_longest_prefix(std::string_view text,
                                                                       bool only_control) const {
  const Entry* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto edge = edges_.find(make_edge_key(node, byte));
    if (edge == edges_.end()) break;
    node = edge->second;
    const int32_t index = entry_by_node_[node];
    if (index != kNoEntry && (!only_control || entries_[index].is_control)) {
      longest = &entries_[index];
    }
  }
  return longest;
}

bool AddedTokenMatcher::starts_with_control_token(std::string_view text) const {
  return is_first_byte_[static_cast<uint8_t>(text.front())] &&
         find_longest_prefix(text, true) != nullptr;
}

void AddedTokenMatcher::encode_text(std::string_view text, ControlTokens control,
                                    std::vector<Token>& tokens,
                                    const std::function<void(std::string_view)>& encode_gap) const {
  size_t gap_start = 0;
  size_t whitespace_end = 0;  // Of the last rstrip, so that a run of whitespace is scanned once.
  for (size_t offset = 0; !entries_.empty() && offset < text.size();) {
    const Entry* entry = is_first_byte_[static_cast<uint8_t>(text[offset])]
                             ? find_longest_prefix(text.substr(offset), false)
                             : nullptr;
    const std::string_view before = text.substr(0, offset);
    offset += entry == nullptr ? 1 : entry->size;
    if (entry == nullptr) continue;
    const std::string_view after = text.substr(offset);
    if (entry->is_control && !is_control_token_parsed(control, after)) continue;
    if (entry->token.single_word && is_next_to_word(before, after)) continue;

    std::string_view gap = before.substr(std::min(gap_start, before.size()));
    if (entry->token.lstrip) gap = unicode::trim_end(gap);
    if (!gap.empty()) encode_gap(gap);
    tokens.push_back(entry->token.id);
    if (entry->token.rstrip && whitespace_end < offset) {
      whitespace_end = text.size() - unicode::trim_start(after).size();
    }
    gap_start = entry->token.rstrip ? whitespace_end : offset;
  }
  if (gap_start < text.size()) encode_gap(text.substr(gap_start));
}

}  // namespace temper
