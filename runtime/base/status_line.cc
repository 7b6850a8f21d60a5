#include "runtime/base/status_line.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "runtime/base/environment.h"

namespace temper {

StatusLine::~StatusLine() {
  if (is_drawn_) std::fwrite(get_erase_sequence().data(), 1, get_erase_sequence().size(), stderr);
}

void StatusLine::show(std::string_view line) {
  const Seconds now = clock_.get_elapsed();
  if (now < next_update_time_) return;
  is_drawn_ = !get_erase_sequence().empty();
  if (is_drawn_) {
    // Disables line wrapping, because only the last row of a wrapped line could be erased.
    fmt::print(stderr, "{}\x1b[?7l{}\x1b[?7h", get_erase_sequence(), line);
    next_update_time_ = now + Seconds{0.1};
  } else {
    fmt::print(stderr, "{}\n", line);
    next_update_time_ = now + std::min(now, Seconds{60});
  }
}

void StatusLine::finish(std::string_view line) {
  fmt::print(stderr, "{}{}\n", get_erase_sequence(), line);
  is_drawn_ = false;
}

std::string_view StatusLine::get_erase_sequence() {
  return isatty(STDERR_FILENO) != 0 && get_environment_variable("TERM") != "dumb" ? "\r\x1b[K" : "";
}

}  // namespace temper
