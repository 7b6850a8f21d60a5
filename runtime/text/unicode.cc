#include "runtime/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>

namespace temper::unicode {
namespace {

const utf8proc_uint8_t* to_utf8proc_bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

void append_normalized(std::string& normalized, std::string_view valid_text, Form form) {
  const int options =
      UTF8PROC_STABLE |
      (form == Form::nfc || form == Form::nfkc ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form == Form::nfkc || form == Form::nfkd ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(to_utf8proc_bytes(valid_text), std::ssize(valid_text),
                                             &result, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  if (size < 0) throw std::bad_alloc();
  normalized.append(reinterpret_cast<const char*>(result), static_cast<size_t>(size));
}

// Returns the size in bytes of the first character of `text` and the non-ASCII characters after it.
// Sorting combining marks takes quadratic time, so a run of them is split at a length that no
// language reaches.
size_t get_composable_run_size(std::string_view text) {
  constexpr int kMaxMarks = 64;
  size_t size = decode_first_character(text).bytes;
  for (int mark_count = 0; size < text.size() && mark_count < kMaxMarks;) {
    const Character next = decode_first_character(text.substr(size));
    if (next.code < 0x80) break;
    mark_count = is_mark(next.code) ? mark_count + 1 : 0;
    size += next.bytes;
  }
  return size;
}

}  // namespace

Character decode_multibyte(std::string_view text) {
  int32_t code = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(to_utf8proc_bytes(text), std::ssize(text), &code);
  return size > 0 ? Character{code, static_cast<size_t>(size)} : Character{kInvalid, 1};
}

Character decode_last_character(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(4, text.size()); ++size) {
    const Character last = decode_first_character(text.substr(text.size() - size));
    if (last.code != kInvalid && last.bytes == size) return last;
  }
  return {kInvalid, 1};
}

void append_code_point(std::string& text, int32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t size = utf8proc_encode_char(code, bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(size));
}

size_t get_valid_prefix_size(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Character next = decode_first_character(text.substr(size));
    if (next.code == kInvalid) break;
    size += next.bytes;
  }
  return size;
}

bool is_space(int32_t code) {
  if (code < 0xa0) return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_mark(int32_t code) {
  if (code < 0x300) return false;
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME;
}

bool is_word_character(int32_t code) {
  if (code == kInvalid) return false;
  const utf8proc_category_t category = utf8proc_category(code);
  const bool is_join_control = code == 0x200c || code == 0x200d;
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || is_join_control;
}

std::string_view trim_start(std::string_view text) {
  while (!text.empty() && is_space(decode_first_character(text).code)) {
    text.remove_prefix(decode_first_character(text).bytes);
  }
  return text;
}

std::string_view trim_end(std::string_view text) {
  while (!text.empty() && is_space(decode_last_character(text).code)) {
    text.remove_suffix(decode_last_character(text).bytes);
  }
  return text;
}

std::string normalize_text(std::string_view text, Form form) {
  std::string normalized;
  normalized.reserve(text.size());
  while (!text.empty()) {
    // ASCII does not change, but its last character may combine with what follows.
    const auto* non_ascii =
        std::ranges::find_if(text, [](char byte) { return (byte & 0x80) != 0; });
    const auto ascii_size = static_cast<size_t>(non_ascii - text.begin());
    size_t size = ascii_size == text.size() ? ascii_size : std::max<size_t>(ascii_size, 1) - 1;
    if (size == 0 && decode_first_character(text).code == kInvalid) size = 1;
    if (size > 0) {
      normalized += text.substr(0, size);
    } else {
      size = get_composable_run_size(text);
      append_normalized(normalized, text.substr(0, size), form);
    }
    text.remove_prefix(size);
  }
  return normalized;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (size_t offset = text.find(from); offset != std::string_view::npos;
       offset = text.find(from)) {
    result.append(text.substr(0, offset)).append(to);
    text.remove_prefix(offset + from.size());
  }
  return result.append(text);
}

}  // namespace temper::unicode
