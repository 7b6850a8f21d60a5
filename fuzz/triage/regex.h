// Regular expressions over logs, which may contain any bytes.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace temper::fuzz {

struct RegexMatch {
  size_t position = 0;
  // The whole match, and then each capture group. An unset group is empty.
  std::vector<std::string_view> groups;
};

// A PCRE2 pattern in extended and multiline mode: its whitespace is ignored.
class Regex {
 public:
  explicit Regex(std::string_view pattern);

  // Returns the first match in `text` that starts at `offset` or later.
  std::optional<RegexMatch> find_first(std::string_view text, size_t offset = 0) const;
  // Returns the first `max_count` non-overlapping matches in `text`.
  std::vector<RegexMatch> find_all(std::string_view text, size_t max_count) const;
  std::string remove_matches(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace temper::fuzz
