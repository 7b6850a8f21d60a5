// Converts SIGINT and SIGTERM into a stop request.
#pragma once

#include <stop_token>
#include <thread>

namespace temper::cli {

// While it exists, SIGINT and SIGTERM request a stop on get_token() instead of terminating the
// process. Construct it before any other thread, so that those inherit its signal mask. A second
// SIGINT, a second or more after the first signal, terminates the process.
class Interrupt {
 public:
  Interrupt();
  ~Interrupt();

  std::stop_token get_token() const { return stop_source_.get_token(); }

  // Restores the default SIGINT handler and raises SIGINT.
  static void terminate_with_sigint();

 private:
  std::stop_source stop_source_;
  std::jthread signal_thread_;
};

}  // namespace temper::cli
