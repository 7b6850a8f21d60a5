#include "runtime/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

std::string get_error_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Rewrites the constructs that have another meaning in Oniguruma, which `tokenizers` uses, than
// in PCRE2.
class RegexTranslator {
 public:
  explicit RegexTranslator(std::string_view source) : source_(source), remaining_(source) {}

  std::string translate_regex() && {
    while (!remaining_.empty()) {
      if (remaining_.starts_with('\\')) {
        translate_escape();
      } else if (is_in_class_) {
        translate_class_member();
      } else {
        translate_operator();
      }
    }
    return std::move(result_);
  }

 private:
  [[noreturn]] void throw_unsupported(std::string_view construct) const {
    fail(ErrorCode::unsupported, "the tokenizer's Regex '{}' uses {}, which is not supported",
         make_printable(source_), construct);
  }

  void replace_prefix(size_t size, std::string_view replacement) {
    result_ += replacement;
    remaining_.remove_prefix(std::min(size, remaining_.size()));
  }
  void copy_prefix(size_t size) { replace_prefix(size, remaining_.substr(0, size)); }

  void translate_escape() {
    constexpr std::string_view kWordMembers = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    const std::string_view escape = remaining_.substr(0, 2);
    if (escape == "\\s") return replace_prefix(2, "\\p{White_Space}");
    if (escape == "\\S") return replace_prefix(2, "\\P{White_Space}");
    if (escape == "\\v") return replace_prefix(2, "\\x0b");
    if (escape == "\\w" && is_in_class_) return replace_prefix(2, kWordMembers);
    if ((escape == "\\w" || escape == "\\W") && !is_in_class_) {
      return replace_prefix(2, fmt::format("[{}{}]", escape == "\\W" ? "^" : "", kWordMembers));
    }
    if (escape == "\\u") {
      return replace_prefix(6, fmt::format("\\x{{{}}}", remaining_.substr(2, 4)));
    }
    if (escape.find_first_of("WbBhHKQ") == 1) throw_unsupported(escape);
    // The braces of \p{L} and \x{3000} are not a quantifier.
    const bool has_braces = escape.find_first_of("pPx") == 1 && remaining_.substr(2, 1) == "{";
    copy_prefix(has_braces ? std::min(remaining_.find('}'), remaining_.size()) + 1 : 2);
  }

  void translate_class_member() {
    if (remaining_.starts_with('[')) throw_unsupported("a nested character class");
    if (remaining_.starts_with("&&")) throw_unsupported("&&");
    is_in_class_ = !remaining_.starts_with(']');
    copy_prefix(1);
  }

  void translate_operator() {
    if (remaining_.starts_with('[')) {
      is_in_class_ = true;
      copy_prefix(remaining_.starts_with("[^") ? 2 : 1);
      if (remaining_.starts_with(']')) copy_prefix(1);
      return;
    }
    if (remaining_.starts_with("}+")) throw_unsupported("{n,m}+");
    if (remaining_.starts_with("(?m")) return replace_prefix(3, "(?s");
    if (remaining_.starts_with("{,")) return replace_prefix(2, "{0,");
    copy_prefix(1);
  }

  std::string_view source_;
  std::string_view remaining_;
  std::string result_;
  bool is_in_class_ = false;
};

class Matcher {
 public:
  explicit Matcher(const pcre2_code* code) : code_(code) {
    if (!data_ || !context_) throw std::bad_alloc();
    size_t jit_size = 0;
    pcre2_pattern_info(code, PCRE2_INFO_JITSIZE, &jit_size);
    is_jit_compiled_ = jit_size > 0;
  }

  // Calls `on_segment(segment, is_match)` for each match in `valid_text` and each gap, in order.
  // A match may be empty, except directly after another match.
  template <class OnSegment>
  void visit_segments(std::string_view valid_text, const OnSegment& on_segment) {
    set_match_limit(valid_text);
    size_t offset = 0;
    uint32_t options = 0;
    for (; find_match(valid_text, offset, options); options = PCRE2_NOTEMPTY_ATSTART) {
      if (match_[0] > offset) on_segment(valid_text.substr(offset, match_[0] - offset), false);
      on_segment(valid_text.substr(match_[0], match_[1] - match_[0]), true);
      offset = match_[1];
      if (offset == valid_text.size()) break;
    }
    if (offset < valid_text.size()) on_segment(valid_text.substr(offset), false);
  }

  size_t get_leading_match_size(std::string_view valid_text) {
    set_match_limit(valid_text);
    return find_match(valid_text, 0, PCRE2_ANCHORED) ? match_[1] : 0;
  }

 private:
  // A well-behaved pattern backtracks over a run of characters only a few times.
  void set_match_limit(std::string_view text) {
    const uint64_t match_limit = 1'000'000 + uint64_t{64} * text.size();
    pcre2_set_match_limit(context_.get(), std::min<uint64_t>(match_limit, UINT32_MAX));
  }

  bool find_match(std::string_view valid_text, size_t offset, uint32_t options) {
    // pcre2_jit_match() omits the checks of its arguments, and has no anchored mode.
    const auto match =
        is_jit_compiled_ && (options & PCRE2_ANCHORED) == 0 ? pcre2_jit_match : pcre2_match;
    const int result =
        match(code_, reinterpret_cast<PCRE2_SPTR>(valid_text.data()), valid_text.size(), offset,
              PCRE2_NO_UTF_CHECK | options, data_.get(), context_.get());
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      fail(ErrorCode::limit_exceeded, "the tokenizer's pattern fails on this text: {}",
           get_error_message(result));
    }
    return result >= 0;
  }

  const pcre2_code* code_;
  bool is_jit_compiled_ = false;
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  const PCRE2_SIZE* match_ = data_ ? pcre2_get_ovector_pointer(data_.get()) : nullptr;
};

// Returns whether `behavior` joins a segment to the one before it.
bool joins_previous_segment(SplitBehavior behavior, bool is_previous_match, bool is_match) {
  switch (behavior) {
    case SplitBehavior::merged_with_previous: return is_match && !is_previous_match;
    case SplitBehavior::merged_with_next: return is_previous_match && !is_match;
    case SplitBehavior::contiguous: return is_match == is_previous_match;
    case SplitBehavior::removed:
    case SplitBehavior::isolated: break;
  }
  return false;
}

}  // namespace

Pattern::Pattern(const PatternSource& source) {
  const std::string text =
      source.is_regex ? RegexTranslator(source.text).translate_regex() : source.text;
  const uint32_t options =
      source.is_regex ? PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C : PCRE2_LITERAL;
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                            PCRE2_UTF | options, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) {
    fail(ErrorCode::invalid_model, "the tokenizer's Regex '{}' is malformed: {}",
         make_printable(source.text), get_error_message(error));
  }
  // Where executable memory is forbidden, this fails and PCRE2 interprets the pattern.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::vector<std::string_view> Pattern::split_words(std::span<const std::string_view> words,
                                                   SplitBehavior behavior, bool invert) const {
  Matcher matcher(code_.get());
  std::vector<std::string_view> parts;
  const auto split_valid_text = [&](std::string_view valid_text) {
    std::string_view part = valid_text.substr(0, 0);
    bool is_previous_match = false;
    matcher.visit_segments(valid_text, [&](std::string_view segment, bool is_match) {
      is_match = is_match != invert;
      if (joins_previous_segment(behavior, is_previous_match, is_match)) {
        part = {part.data(), part.size() + segment.size()};
      } else {
        if (!part.empty()) parts.push_back(part);
        part = is_match && behavior == SplitBehavior::removed ? "" : segment;
      }
      is_previous_match = is_match;
    });
    if (!part.empty()) parts.push_back(part);
  };
  for (const std::string_view word : words) {
    unicode::visit_valid_runs(word, split_valid_text,
                              [&](std::string_view byte) { parts.push_back(byte); });
  }
  return parts;
}

std::string Pattern::replace_matches(std::string_view text, std::string_view content,
                                     size_t max_size) const {
  Matcher matcher(code_.get());
  std::string result;
  const auto append_segment = [&](std::string_view segment, bool is_match) {
    result += is_match ? content : segment;
    if (result.size() > max_size) {
      fail(ErrorCode::limit_exceeded, "the tokenizer's Replace step produces more than {} bytes",
           max_size);
    }
  };
  unicode::visit_valid_runs(
      text,
      [&](std::string_view valid_text) { matcher.visit_segments(valid_text, append_segment); },
      [&](std::string_view byte) { result += byte; });
  return result;
}

size_t Pattern::get_leading_match_size(std::string_view text) const {
  return Matcher(code_.get())
      .get_leading_match_size(text.substr(0, unicode::get_valid_prefix_size(text)));
}

}  // namespace temper
