#include "reference/text/words.h"

#include <algorithm>

#include "reference/text/characters.h"

namespace temper::reference {
namespace {

using Text = std::u32string_view;

bool is_line_break(char32_t code) { return code == '\r' || code == '\n'; }
bool is_symbol(char32_t code) {
  return !is_whitespace(code) && !is_letter(code) && !is_number(code);
}

// Returns the index of the first character of `text`, from `start`, that is not in the class.
size_t skip_class(Text text, size_t start, bool (*is_in_class)(char32_t)) {
  while (start < text.size() && is_in_class(text[start])) ++start;
  return start;
}

// Each match_*() returns the length of its match at the start of `text`, or 0.

size_t match_contraction(Text text, bool ignores_case) {
  if (!text.starts_with('\'')) return 0;
  std::u32string start(text.substr(0, 3));
  for (char32_t& code : start) {
    if (ignores_case && code >= 'A' && code <= 'Z') code += 'a' - 'A';
    if (ignores_case && code == U'\u017f') code = 's';  // Case folding includes the long s.
  }
  for (const Text contraction : {U"'s", U"'t", U"'re", U"'ve", U"'m", U"'ll", U"'d"}) {
    if (start.starts_with(contraction)) return contraction.size();
  }
  return 0;
}

// An optional space, and then one or more characters of the class.
size_t match_run_after_space(Text text, bool (*is_in_class)(char32_t)) {
  const size_t start = text.starts_with(' ') ? 1 : 0;
  const size_t end = skip_class(text, start, is_in_class);
  return end > start ? end : 0;
}

// The last character of a run of whitespace is left for the word that follows.
size_t match_whitespace(Text text) {
  const size_t end = skip_class(text, 0, is_whitespace);
  return end > 1 && end < text.size() ? end - 1 : end;
}

size_t match_gpt2_word(Text text) {
  if (const size_t length = match_contraction(text, false)) return length;
  for (const auto is_in_class : {is_letter, is_number, is_symbol}) {
    if (const size_t length = match_run_after_space(text, is_in_class)) return length;
  }
  return match_whitespace(text);
}

size_t match_llama3_word(Text text, size_t max_digit_count) {
  if (const size_t length = match_contraction(text, true)) return length;
  if (is_number(text[0])) return skip_class(text.substr(0, max_digit_count), 0, is_number);
  const size_t letters_end = skip_class(text, 1, is_letter);
  if (is_letter(text[0]) || (letters_end > 1 && !is_line_break(text[0]))) return letters_end;
  if (const size_t length = match_run_after_space(text, is_symbol)) {
    return skip_class(text, length, is_line_break);
  }
  const size_t last_break =
      text.substr(0, skip_class(text, 0, is_whitespace)).find_last_of(U"\r\n");
  return last_break != Text::npos ? last_break + 1 : match_whitespace(text);
}

// SmolLM isolates each digit, and then applies GPT-2's rule to the text between digits.
size_t match_smollm_part(Text text) {
  return std::max<size_t>(skip_class(text, 0, [](char32_t code) { return !is_number(code); }), 1);
}

size_t match_bert_word(Text text) {
  const auto is_in_word = [](char32_t code) {
    return !is_whitespace(code) && !is_bert_punctuation(code);
  };
  return std::max<size_t>(skip_class(text, 0, is_in_word), 1);
}

template <class Match>
void append_matches(Text text, const Match& match, std::vector<Text>& words) {
  while (!text.empty()) {
    words.push_back(text.substr(0, match(text)));
    text.remove_prefix(words.back().size());
  }
}

}  // namespace

std::vector<Text> split_into_words(Text text, TokenizerFamily family) {
  std::vector<Text> words;
  switch (family) {
    case TokenizerFamily::gpt2: append_matches(text, match_gpt2_word, words); break;
    case TokenizerFamily::smollm: {
      std::vector<Text> parts;
      append_matches(text, match_smollm_part, parts);
      for (const Text part : parts) append_matches(part, match_gpt2_word, words);
      break;
    }
    case TokenizerFamily::llama3:
    case TokenizerFamily::qwen2: {
      const size_t digit_count = family == TokenizerFamily::llama3 ? 3 : 1;
      append_matches(text, [&](Text rest) { return match_llama3_word(rest, digit_count); }, words);
      break;
    }
    case TokenizerFamily::sentence_piece: words.push_back(text); break;
    case TokenizerFamily::word_piece:
      append_matches(text, match_bert_word, words);
      std::erase_if(words, [](Text word) { return is_whitespace(word.front()); });
  }
  return words;
}

}  // namespace temper::reference
