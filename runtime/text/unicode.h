// Handles possibly invalid UTF-8, and the Unicode properties that tokenizers and templates need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace temper::unicode {

inline constexpr int32_t kInvalid = -1;

struct Character {
  int32_t code;  // The code point, or kInvalid for a byte that starts no valid character.
  size_t bytes;
};

Character decode_multibyte(std::string_view text);

// Decodes the first character of `text`, which must not be empty.
inline Character decode_first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  return lead < 0x80 ? Character{lead, 1} : decode_multibyte(text);
}

Character decode_last_character(std::string_view text);
// Appends the UTF-8 encoding of `code` to `text`.
void append_code_point(std::string& text, int32_t code);
// Returns the size in bytes of the longest prefix of `text` that is valid UTF-8.
size_t get_valid_prefix_size(std::string_view text);

// Calls `on_valid` with each maximal run of valid UTF-8 in `text`, and `on_invalid` with each other
// byte, in order.
template <class OnValid, class OnInvalid>
void visit_valid_runs(std::string_view text, const OnValid& on_valid, const OnInvalid& on_invalid) {
  while (!text.empty()) {
    const size_t size = get_valid_prefix_size(text);
    size > 0 ? on_valid(text.substr(0, size)) : on_invalid(text.substr(0, 1));
    text.remove_prefix(size > 0 ? size : 1);
  }
}

// Returns the number of characters that start in `text`.
inline int64_t count_characters(std::string_view text) {
  int64_t count = 0;
  for (const char byte : text) count += (byte & 0xc0) != 0x80 ? 1 : 0;
  return count;
}

bool is_space(int32_t code);
// Returns whether `code` is a combining mark (general category M).
bool is_mark(int32_t code);
// Returns whether `code` is a letter, a mark, a decimal digit or a connector, as \w is in Unicode.
bool is_word_character(int32_t code);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);

enum class Form { nfc, nfd, nfkc, nfkd };

// Returns `text` in the normalization `form`. Invalid bytes are copied unchanged.
std::string normalize_text(std::string_view text, Form form);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace temper::unicode
