// Unicode text as code points: its character classes, and its normalization.
#pragma once

#include <string>
#include <string_view>

#include "reference/text/settings.h"

namespace temper::reference {

// `text` must be valid UTF-8.
std::u32string decode_utf8(std::string_view text);
std::string encode_utf8(std::u32string_view text);

// \p{L}, \p{N}, \s and \w.
bool is_letter(char32_t code);
bool is_number(char32_t code);
bool is_whitespace(char32_t code);
bool is_word_character(char32_t code);
// The general category P, and every ASCII symbol.
bool is_bert_punctuation(char32_t code);

std::u32string normalize(std::u32string_view text, Normalization normalization);
// Removes control characters, and puts spaces around CJK ideographs. If `is_uncased`, it also
// removes accents and converts to lower case.
std::u32string normalize_as_bert(std::u32string_view text, bool is_uncased);

}  // namespace temper::reference
