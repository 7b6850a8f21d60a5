// The terminal of an interactive chat: line editing with history, and Ctrl-C to cancel a response.
#pragma once

#include <optional>
#include <string>

namespace temper::cli {

// Blocks SIGINT while it exists. Construct it before any thread starts, so that all threads inherit
// the signal mask.
class Terminal {
 public:
  Terminal();
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  // Reads one message: a line, or several lines enclosed in """. Returns nullopt at the end of
  // input. Ctrl-C during the read terminates the program.
  std::optional<std::string> read_message() const;

  // Returns whether Ctrl-C was pressed since the last call.
  bool was_interrupted() const;
};

}  // namespace temper::cli
