// Finds added tokens in text: the leftmost match first, and the longest at each offset.
#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <functional>
#include <string_view>
#include <vector>

#include "runtime/text/vocabulary.h"

namespace temper {

// Follows the first character of a control token that must be encoded as text. It is a
// noncharacter, which Unicode reserves for internal use.
inline constexpr std::string_view kEscapeMarker = "\ufdd0";

class AddedTokenMatcher {
 public:
  // Makes `text` match `token`. A later token with the same text replaces an earlier one.
  void add_token(std::string_view text, const AddedToken& token, bool is_control);

  // Appends each added token in `text` to `tokens`, and calls `encode_gap` in between with each
  // non-empty gap.
  void encode_text(std::string_view text, ControlTokens control, std::vector<Token>& tokens,
                   const std::function<void(std::string_view gap)>& encode_gap) const;

  // Returns whether `text`, which must not be empty, starts with a control token.
  bool starts_with_control_token(std::string_view text) const;

  bool has_control_tokens() const { return has_control_tokens_; }

 private:
  struct Entry {
    AddedToken token;
    bool is_control;
    size_t size;
  };
  static constexpr int32_t kNoEntry = -1;

  static uint64_t make_edge_key(size_t node, char byte) {
    return node << 8 | static_cast<uint8_t>(byte);
  }
  // Returns the longest entry that is a prefix of `text`, or null.
  const Entry* find_longest_prefix(std::string_view text, bool only_control) const;

  // A trie over bytes.
  std::array<bool, 256> is_first_byte_{};
  boost::unordered_flat_map<uint64_t, size_t> edges_;
  std::vector<int32_t> entry_by_node_ = {kNoEntry};
  std::vector<Entry> entries_;
  bool has_control_tokens_ = false;
};

}  // namespace temper
