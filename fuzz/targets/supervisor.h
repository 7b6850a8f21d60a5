// Runs a program that responds to each request line with one line, under time and memory limits.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/check/failure.h"
#include "fuzz/targets/process.h"
#include "fuzz/targets/target.h"

namespace temper::fuzz {

// The program starts at the first request, and restarts at the next request after it exits.
class Supervisor {
 public:
  explicit Supervisor(std::vector<std::string> command) : command_(std::move(command)) {}

  // Sends `line`, which has no line break, and returns the response. Throws Failure if the program
  // dies or exceeds `limits`, and `cancelled` if `stop` fires.
  std::string send_request(std::string line, const ResourceLimits& limits,
                           const std::stop_token& stop);
  // Stops the program, and returns a protocol failure that quotes `reason`.
  Failure reject_response(std::string_view reason);

  bool is_running() const { return process_.has_value(); }
  const std::vector<std::string>& get_command() const { return command_; }
  // Returns the ids of the running program and its descendants.
  std::vector<pid_t> list_process_ids() const { return process_->list_process_ids(); }
  // Returns the stderr written since the last call.
  std::string take_log() { return process_ ? process_->take_log() : ""; }
  void stop_program() { process_.reset(); }

 private:
  void check_memory_limit(const ResourceLimits& limits, uint64_t response_bytes);
  std::string stop_and_take_log();
  Failure stop_with_failure(Check check, const std::string& description);

  std::vector<std::string> command_;
  std::optional<Process> process_;
};

// Returns the crash failure for a waitpid() `status` and the stderr text `log`.
Failure make_crash_failure(int status, std::string log);

}  // namespace temper::fuzz
