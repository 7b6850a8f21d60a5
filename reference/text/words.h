// Splits text into words as each tokenizer family does, without regular expressions.
#pragma once

#include <string_view>
#include <vector>

#include "reference/text/settings.h"

namespace temper::reference {

// Returns parts of `text`, in order. Only `word_piece` drops characters: the whitespace.
std::vector<std::u32string_view> split_into_words(std::u32string_view text, TokenizerFamily family);

}  // namespace temper::reference
