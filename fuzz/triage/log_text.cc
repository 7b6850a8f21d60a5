#include "fuzz/triage/log_text.h"

#include <algorithm>

#include "fuzz/triage/regex.h"

namespace temper::fuzz {
namespace {

// Matches the literal escape character, and its spellings by rsyslog and `cat -v`.
constexpr std::string_view kColourCode = R"((?:\x1b|\#033|\^\[) \[ [\d;?]{0,64} [A-Za-z])";

constexpr std::string_view kLinePrefix = R"((*ANYCRLF)
  ^ [>\x20]{0,16}+                                  # A quotation.
    (?: [\w.-]{1,64}+ \x20++ \| \x20 )?             # A service of docker compose.
    (?: \[ \x20*+ \d++ \. \d++ \]                   # The kernel's uptime.
      | \[? (?: [A-Z][a-z]{2} \x20 ){0,2} [\d/.\x20-]{0,12}? T? \d\d?:\d\d:\d\d [\d.,:+Z-]*+ \]?
        (?: \x20 \S++ \x20 [\w.-]++ \[ \d++ \]: )?  # A journal's host and process.
    )?
)";

constexpr std::string_view kNoBreakSpace = "\xc2\xa0";

bool is_whitespace(char character) {
  return character == ' ' || character == '\t' || character == '\r' || character == '\n';
}

std::string replace_no_break_spaces(std::string_view text) {
  std::string result;
  for (size_t position = 0; (position = text.find(kNoBreakSpace)) != std::string_view::npos;) {
    result.append(text.substr(0, position)) += ' ';
    text.remove_prefix(position + kNoBreakSpace.size());
  }
  return result.append(text);
}

}  // namespace

LogText::LogText(std::string_view log)
    : lines(Regex(kLinePrefix)
                .remove_matches(replace_no_break_spaces(Regex(kColourCode).remove_matches(log)))),
      compact(lines) {
  std::erase_if(compact, is_whitespace);
}

std::string LogText::get_line(size_t position) const {
  constexpr size_t kMaxContextLength = 200;
  size_t index = 0;
  for (; index < lines.size() && (position > 0 || is_whitespace(lines[index])); ++index) {
    if (!is_whitespace(lines[index])) --position;
  }
  // Without an earlier line break, npos + 1 is 0.
  const size_t start =
      std::max(lines.find_last_of("\r\n", index) + 1, index - std::min(index, kMaxContextLength));
  const size_t end = std::min(lines.find_first_of("\r\n", index), index + kMaxContextLength);
  std::string line = lines.substr(start, end - start);
  // Only printable ASCII reaches a terminal or JSON.
  std::ranges::replace_if(line, [](char byte) { return byte < ' ' || byte > '~'; }, ' ');
  line.erase(line.find_last_not_of(' ') + 1);
  return line.erase(0, line.find_first_not_of(' '));
}

}  // namespace temper::fuzz
