#include "fuzz/triage/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "runtime/base/error.h"

namespace temper::fuzz {
namespace {

PCRE2_SPTR to_pcre2_string(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(to_pcre2_string(pattern), pattern.size(),
                            PCRE2_EXTENDED | PCRE2_MULTILINE, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail(ErrorCode::internal, "PCRE2 error {} at byte {} of {}", error, offset, pattern);
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::optional<RegexMatch> Regex::find_first(std::string_view text, size_t offset) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create_from_pattern(code_.get(), nullptr), pcre2_match_data_free);
  const int status = pcre2_match(code_.get(), to_pcre2_string(text), text.size(), offset,
                                 PCRE2_NOTEMPTY, data.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) fail(ErrorCode::internal, "PCRE2 gave error {} on the log", status);
  const PCRE2_SIZE* const offsets = pcre2_get_ovector_pointer(data.get());
  RegexMatch match{offsets[0]};
  for (size_t group = 0; group < pcre2_get_ovector_count(data.get()); ++group) {
    const size_t start = offsets[2 * group];
    match.groups.push_back(
        start == PCRE2_UNSET ? "" : text.substr(start, offsets[2 * group + 1] - start));
  }
  return match;
}

std::vector<RegexMatch> Regex::find_all(std::string_view text, size_t max_count) const {
  std::vector<RegexMatch> matches;
  for (size_t offset = 0; matches.size() < max_count;) {
    std::optional<RegexMatch> match = find_first(text, offset);
    if (!match) break;
    offset = match->position + match->groups[0].size();
    matches.push_back(std::move(*match));
  }
  return matches;
}

std::string Regex::remove_matches(std::string_view text) const {
  std::string rest(text.size() + 1, '\0');
  PCRE2_SIZE size = rest.size();
  const int status = pcre2_substitute(
      code_.get(), to_pcre2_string(text), text.size(), 0, PCRE2_SUBSTITUTE_GLOBAL | PCRE2_NOTEMPTY,
      nullptr, nullptr, to_pcre2_string(""), 0, reinterpret_cast<PCRE2_UCHAR*>(rest.data()), &size);
  if (status < 0) fail(ErrorCode::internal, "PCRE2 gave error {} on the log", status);
  rest.resize(size);
  return rest;
}

}  // namespace temper::fuzz
