#include "runtime/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using Kind = NormalizerStep::Kind;

// Calls `append(code, bytes, result)` for each character of `text`, and returns the result.
template <class Append>
std::string map_characters(std::string_view text, const Append& append) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto [code, size] = unicode::decode_first_character(text);
    append(code, text.substr(0, size), result);
    text.remove_prefix(size);
  }
  return result;
}

void append_bytes(std::string_view bytes, std::string& result) {
  bytes.size() == 1 ? result.push_back(bytes.front()) : static_cast<void>(result.append(bytes));
}

void append_lowercase(int32_t code, std::string_view bytes, std::string& result) {
  constexpr int32_t kCapitalIWithDot = 0x130;  // The only one whose lower case has two characters.
  if (code < 0x80) {
    result += code >= 'A' && code <= 'Z' ? static_cast<char>(code - 'A' + 'a') : bytes.front();
  } else if (code == kCapitalIWithDot) {
    result += "i\u0307";
  } else {
    unicode::append_code_point(result, utf8proc_tolower(code));
  }
}

void append_unless_mark(int32_t code, std::string_view bytes, std::string& result) {
  if (!unicode::is_mark(code)) append_bytes(bytes, result);
}

// Control characters other than whitespace, U+FFFD and invalid bytes.
bool is_dropped_by_bert(int32_t code) {
  if (code == '\t' || code == '\n' || code == '\r') return false;
  if (code < 0x80) return code < ' ' || code == 0x7f;
  return code == 0xfffd || utf8proc_category(code) >= UTF8PROC_CATEGORY_CC;
}

bool is_cjk_ideograph(int32_t code) {
  constexpr std::array<std::pair<int32_t, int32_t>, 7> kRanges = {{{0x3400, 0x4dbf},
                                                                   {0x4e00, 0x9fff},
                                                                   {0xf900, 0xfaff},
                                                                   {0x20000, 0x2a6df},
                                                                   {0x2a700, 0x2b81f},
                                                                   {0x2b920, 0x2ceaf},
                                                                   {0x2f800, 0x2fa1f}}};
  return code >= kRanges.front().first && std::ranges::any_of(kRanges, [code](const auto& range) {
           return code >= range.first && code <= range.second;
         });
}

std::string normalize_run_as_bert(const NormalizerStep& step, std::string_view text) {
  std::string cleaned =
      map_characters(text, [&](int32_t code, std::string_view bytes, std::string& result) {
        if (step.clean_text && is_dropped_by_bert(code)) return;
        if (step.clean_text && unicode::is_space(code)) return result.push_back(' ');
        const std::string_view padding =
            step.handle_chinese_chars && is_cjk_ideograph(code) ? " " : "";
        result.append(padding).append(bytes).append(padding);
      });
  if (step.strip_accents) cleaned = unicode::normalize_text(cleaned, unicode::Form::nfd);
  return map_characters(cleaned, [&](int32_t code, std::string_view bytes, std::string& result) {
    if (step.strip_accents && code >= 0x80 && utf8proc_category(code) == UTF8PROC_CATEGORY_MN) {
      return;
    }
    step.lowercase ? append_lowercase(code, bytes, result) : append_bytes(bytes, result);
  });
}

// Copies the runs of printable ASCII, which are most of a text, without decoding them.
std::string normalize_as_bert(const NormalizerStep& step, std::string_view text) {
  const auto is_plain = [](char byte) { return (byte >= ' ' && byte <= '~') || byte == '\n'; };
  const char newline = step.clean_text ? ' ' : '\n';
  const char case_offset = step.lowercase ? 'a' - 'A' : 0;
  const auto normalize_byte = [=](char byte) {
    return byte == '\n' ? newline
                        : static_cast<char>(byte + (byte >= 'A' && byte <= 'Z' ? case_offset : 0));
  };
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto plain_size = std::ranges::find_if_not(text, is_plain) - text.begin();
    result += text.substr(0, plain_size);
    std::transform(result.end() - plain_size, result.end(), result.end() - plain_size,
                   normalize_byte);
    text.remove_prefix(plain_size);
    const auto other_size = std::ranges::find_if(text, is_plain) - text.begin();
    result += normalize_run_as_bert(step, text.substr(0, other_size));
    text.remove_prefix(other_size);
  }
  return result;
}

}  // namespace

Normalizer::Normalizer(std::span<const NormalizerStep> steps) {
  for (const NormalizerStep& step : steps) {
    CompiledStep& compiled = steps_.emplace_back(step, std::nullopt);
    if (step.kind == Kind::replace) compiled.pattern.emplace(step.pattern);
  }
}

std::string Normalizer::CompiledStep::apply_step(std::string_view text, size_t max_size) const {
  switch (step.kind) {
    case Kind::nfc: return unicode::normalize_text(text, unicode::Form::nfc);
    case Kind::nfd: return unicode::normalize_text(text, unicode::Form::nfd);
    case Kind::nfkc: return unicode::normalize_text(text, unicode::Form::nfkc);
    case Kind::nfkd: return unicode::normalize_text(text, unicode::Form::nfkd);
    case Kind::lowercase: return map_characters(text, append_lowercase);
    case Kind::strip_accents: return map_characters(text, append_unless_mark);
    case Kind::prepend: return std::string(step.content).append(text);
    case Kind::replace:
      // Every SentencePiece pipeline has this step, which is much quicker without PCRE2.
      if (step.pattern == PatternSource{" ", false} && step.content == kSpaceMark) {
        return unicode::replace_all(text, " ", kSpaceMark);
      }
      return pattern->replace_matches(text, step.content, max_size);
    case Kind::bert: return normalize_as_bert(step, text);
    case Kind::strip: break;
  }
  if (step.strip_left) text = unicode::trim_start(text);
  return std::string(step.strip_right ? unicode::trim_end(text) : text);
}

size_t Normalizer::CompiledStep::map_origin_size(std::string_view text, size_t origin_size,
                                                 size_t max_size) const {
  const std::string_view origin = text.substr(0, origin_size);
  if (step.kind == Kind::strip)
    return step.strip_left ? unicode::trim_start(origin).size() : origin_size;
  // A replacement derives from the last character of its match.
  if (step.kind == Kind::replace && pattern->get_leading_match_size(text) > origin_size) return 0;
  return apply_step(origin, max_size).size();
}

std::string Normalizer::normalize_text(std::string_view text, size_t* origin_size) const {
  // Without a limit, a sequence of Replace steps could grow the text exponentially.
  const size_t max_size = 64 * text.size() + 4096;
  std::string result(steps_.empty() ? text : "");
  for (const CompiledStep& step : steps_) {
    if (text.empty()) break;
    if (origin_size != nullptr && *origin_size > 0) {
      *origin_size = step.map_origin_size(text, *origin_size, max_size);
    }
    text = result = step.apply_step(text, max_size);
  }
  return result;
}

}  // namespace temper
