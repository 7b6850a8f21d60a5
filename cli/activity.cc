#include "cli/activity.h"

#include <fmt/core.h>

#include <cerrno>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <system_error>

#include "fuzz/campaign/formatting.h"
#include "runtime/base/status_line.h"

namespace temper::cli {
namespace {

void show_elapsed_time(const std::stop_token& stop, const std::string& label) {
  const Stopwatch stopwatch;
  StatusLine status_line;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any timer;
  while (!timer.wait_for(lock, stop, Seconds{1}, [&] { return stop.stop_requested(); })) {
    status_line.show(
        fmt::format("{}  {}", fuzz::format_clock_time(stopwatch.get_elapsed()), label));
  }
}

}  // namespace

Activity::Activity(std::string label) : ticker_thread_(show_elapsed_time, std::move(label)) {}

void flush_stdout() {
  errno = EIO;  // Reported if an earlier write has failed and there is nothing left to flush.
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to stdout");
  }
}

void print_result(std::string_view text) {
  fmt::print(stderr, "{}", StatusLine::get_erase_sequence());
  fmt::print("{}", text);
  flush_stdout();
}

}  // namespace temper::cli
