#include "runtime/text/pre_tokenizer.h"

#include <utf8proc.h>

#include <functional>

#include "runtime/text/unicode.h"

namespace temper {
namespace {

using Kind = PreTokenizerStep::Kind;

// Includes the ASCII symbols, as in BERT.
bool is_punctuation(int32_t code) {
  if (code < 0x80) {
    const bool is_letter = (code | 0x20) >= 'a' && (code | 0x20) <= 'z';
    return code > ' ' && code < 0x7f && !is_letter && (code < '0' || code > '9');
  }
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
}

// Splits `words` at whitespace, and makes each punctuation character a separate word.
std::vector<std::string_view> split_as_bert(std::span<const std::string_view> words) {
  std::vector<std::string_view> parts;
  for (const std::string_view word : words) {
    size_t start = 0;
    for (size_t offset = 0; offset < word.size();) {
      if (word[offset] >= 'a' && word[offset] <= 'z') {  // Most of a text.
        ++offset;
        continue;
      }
      const auto [code, size] = unicode::decode_first_character(word.substr(offset));
      const bool is_isolated = is_punctuation(code);
      if (is_isolated || unicode::is_space(code)) {
        if (start < offset) parts.push_back(word.substr(start, offset - start));
        if (is_isolated) parts.push_back(word.substr(offset, size));
        start = offset + size;
      }
      offset += size;
    }
    if (start < word.size()) parts.push_back(word.substr(start));
  }
  return parts;
}

// Applies the prepend scheme of a `byte_level` or `metaspace` step, and the latter's replacement of
// spaces. PrependScheme::first applies to the words that start inside `origin`.
void rewrite_spaces(const PreTokenizerStep& step, std::string_view origin, WordList& list) {
  const bool is_metaspace = step.kind == Kind::metaspace;
  if (!is_metaspace && step.prepend_scheme == PrependScheme::never) return;
  const std::string_view space = is_metaspace ? kSpaceMark : " ";
  for (std::string_view& word : list.words) {
    const bool is_first = std::less_equal()(origin.data(), word.data()) &&
                          std::less()(word.data(), origin.data() + origin.size());
    std::string& rewritten = list.storage.emplace_front(unicode::replace_all(word, " ", space));
    const bool needs_space = step.prepend_scheme == PrependScheme::always ||
                             (step.prepend_scheme == PrependScheme::first && is_first);
    if (needs_space && !rewritten.starts_with(space)) rewritten.insert(0, space);
    word = rewritten;
  }
}

}  // namespace

PreTokenizer::PreTokenizer(std::span<const PreTokenizerStep> steps) {
  for (const PreTokenizerStep& step : steps) {
    CompiledStep& compiled = steps_.emplace_back(step, std::nullopt);
    if (step.kind == Kind::split) {
      compiled.pattern.emplace(step.pattern);
    } else if (step.kind == Kind::byte_level && step.use_builtin_split) {
      compiled.pattern.emplace(PatternSource{std::string(kByteLevelPattern)});
    } else if (step.kind == Kind::metaspace && step.use_builtin_split) {
      compiled.pattern.emplace(PatternSource{std::string(kSpaceMark), false});
      compiled.step.behavior = SplitBehavior::merged_with_next;
    }
  }
}

WordList PreTokenizer::split_text(std::string_view text, size_t origin_size) const {
  WordList list = {.words = {text}};
  for (const auto& [step, pattern] : steps_) {
    if (step.kind == Kind::byte_level || step.kind == Kind::metaspace) {
      rewrite_spaces(step, text.substr(0, origin_size), list);
    }
    if (step.kind == Kind::bert) list.words = split_as_bert(list.words);
    if (pattern) list.words = pattern->split_words(list.words, step.behavior, step.invert);
  }
  return list;
}

}  // namespace temper
