// Terminal output during long-running work.
#pragma once

#include <string>
#include <string_view>
#include <thread>

namespace temper::cli {

// Shows `label` and the elapsed time on the status line until it is destroyed, for work that
// reports no progress itself. Shows nothing during the first second. Construct it after any
// `Interrupt`, so that its thread inherits the signal mask.
class Activity {
 public:
  explicit Activity(std::string label);

 private:
  std::jthread ticker_thread_;
};

// Calls `work` and returns its result, while an `Activity` shows `label`.
template <class Work>
auto run_with_activity(std::string label, Work work) {
  const Activity activity(std::move(label));
  return work();
}

// Flushes stdout. Throws std::system_error if this or an earlier write to it has failed.
void flush_stdout();

// Erases the status line, then writes `text` to stdout and flushes it.
void print_result(std::string_view text);

}  // namespace temper::cli
