#include "reference/text/characters.h"

#include <utf8proc.h>

#include <array>
#include <cctype>
#include <cstdlib>
#include <memory>
#include <new>

namespace temper::reference {
namespace {

// Returns the general category of `code`, such as "Lu".
std::string_view get_category(char32_t code) {
  return utf8proc_category_string(static_cast<utf8proc_int32_t>(code));
}

bool is_ideograph(char32_t code) {
  const auto is_within = [code](char32_t first, char32_t last) {
    return first <= code && code <= last;
  };
  return is_within(0x4e00, 0x9fff) || is_within(0x3400, 0x4dbf) || is_within(0xf900, 0xfaff) ||
         is_within(0x20000, 0x2a6df) || is_within(0x2a700, 0x2b81f) ||
         is_within(0x2b920, 0x2ceaf) || is_within(0x2f800, 0x2fa1f);
}

std::u32string convert_to_lowercase(std::u32string_view text) {
  std::u32string result;
  for (const char32_t code : text) {
    result += static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
    if (code == U'\u0130') result += U'\u0307';  // The full case mapping keeps the dot.
  }
  return result;
}

}  // namespace

std::u32string decode_utf8(std::string_view text) {
  std::u32string result;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t size = utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
    result += size > 0 ? static_cast<char32_t>(code) : U'\ufffd';
    text.remove_prefix(size > 0 ? size : 1);
  }
  return result;
}

std::string encode_utf8(std::u32string_view text) {
  std::string result;
  for (const char32_t code : text) {
    std::array<utf8proc_uint8_t, 4> bytes{};
    const utf8proc_ssize_t size =
        utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
    result.append(bytes.begin(), bytes.begin() + size);
  }
  return result;
}

bool is_letter(char32_t code) { return get_category(code).starts_with('L'); }

bool is_number(char32_t code) { return get_category(code).starts_with('N'); }

bool is_whitespace(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == 0x85 || get_category(code).starts_with('Z');
}

bool is_word_character(char32_t code) {
  const std::string_view category = get_category(code);
  return is_letter(code) || category.starts_with('M') || category == "Nd" || category == "Pc";
}

bool is_bert_punctuation(char32_t code) {
  return code < 0x80 ? std::ispunct(static_cast<int>(code)) != 0
                     : get_category(code).starts_with('P');
}

std::u32string normalize(std::u32string_view text, Normalization normalization) {
  using enum Normalization;
  if (normalization == none) return std::u32string(text);
  if (normalization == lowercase) return convert_to_lowercase(text);
  const bool is_composed = normalization == nfc || normalization == nfkc;
  const bool is_compatibility = normalization == nfkc || normalization == nfkd;
  const int options = UTF8PROC_STABLE | (is_composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (is_compatibility ? UTF8PROC_COMPAT : 0);
  const std::string input = encode_utf8(text);
  utf8proc_uint8_t* output = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(input.data()), std::ssize(input),
                   &output, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<void, void (*)(void*)> owner(output, std::free);
  if (size < 0) throw std::bad_alloc();
  return decode_utf8({reinterpret_cast<const char*>(output), static_cast<size_t>(size)});
}

std::u32string normalize_as_bert(std::u32string_view text, bool is_uncased) {
  std::u32string result;
  for (const char32_t code : text) {
    const bool is_control =
        get_category(code).starts_with('C') && code != '\t' && code != '\n' && code != '\r';
    if (is_control || code == U'\ufffd') continue;
    result += is_ideograph(code) ? std::u32string{' ', code, ' '} : std::u32string{code};
  }
  if (!is_uncased) return result;
  result = normalize(result, Normalization::nfd);
  std::erase_if(result, [](char32_t code) { return get_category(code) == "Mn"; });
  return convert_to_lowercase(result);
}

}  // namespace temper::reference
