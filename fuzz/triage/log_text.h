// Removes what terminals, journals and mail clients add to a pasted log.
#pragma once

#include <string>
#include <string_view>

namespace temper::fuzz {

struct LogText {
  explicit LogText(std::string_view log);

  // Returns the line that contains byte `position` of `compact`, shortened to a printable length.
  std::string get_line(size_t position) const;

  // The log without colour codes, per-line timestamps and quotation marks.
  std::string lines;
  // `lines` without whitespace, so that a phrase is found wherever its line was wrapped.
  std::string compact;
};

}  // namespace temper::fuzz
