// Progress output on stderr.
#pragma once

#include <string_view>

#include "runtime/base/units.h"

namespace temper {

// On a terminal, one line that is redrawn in place and erased by the destructor. Otherwise,
// separate lines: the first after one second, then at doubling intervals of up to one minute.
class StatusLine {
 public:
  ~StatusLine();

  // Displays `line`, unless the previous update is too recent.
  void show(std::string_view line);
  // Prints `line` permanently.
  void finish(std::string_view line);

  // Returns the escape sequence that erases the line, to be written before other stderr output.
  // Empty if stderr is not a terminal.
  static std::string_view get_erase_sequence();

 private:
  Stopwatch clock_;
  Seconds next_update_time_{get_erase_sequence().empty() ? 1 : 0};
  bool is_drawn_ = false;
};

}  // namespace temper
