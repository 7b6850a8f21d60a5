#include "fuzz/targets/supervisor.h"

#include <csignal>

#include "fuzz/targets/crash_log.h"

namespace temper::fuzz {
namespace {

// Interval between checks of the limits and the stop token.
constexpr Seconds kPollInterval{0.02};
// Time that a dying program gets to print its stack trace.
constexpr Seconds kStackTraceGracePeriod{2};

}  // namespace

std::string Supervisor::send_request(std::string line, const ResourceLimits& limits,
                                     const std::stop_token& stop) {
  const bool is_first_request = !process_;
  if (is_first_request) process_.emplace(command_);
  line += '\n';
  std::string_view unsent = line;
  std::string response;
  const Stopwatch stopwatch;
  Seconds last_limit_check{0};
  std::optional<SchedulerTimes> initial_times;
  while (process_->transfer_data(unsent, response, kPollInterval)) {
    if (stop.stop_requested()) {
      stop_program();
      fail(ErrorCode::cancelled, "the case was interrupted");
    }
    if (response.ends_with('\n')) {
      // A limit below the program's idle size must fail however fast the response is.
      if (is_first_request) check_memory_limit(limits, response.size());
      return response;
    }
    // Reading the memory use costs more than transferring a chunk of data.
    if (stopwatch.get_elapsed() - last_limit_check < kPollInterval / 2) continue;
    last_limit_check = stopwatch.get_elapsed();
    if (!initial_times) initial_times = process_->read_scheduler_times();
    if (last_limit_check > limits.timeout &&
        compute_charged_time(last_limit_check, *initial_times, process_->read_scheduler_times()) >
            limits.timeout) {
      process_->send_signal(SIGQUIT);
      process_->wait_or_kill(kStackTraceGracePeriod);
      throw stop_with_failure(Check::hang,
                              fmt::format("did not respond within {}s", limits.timeout.count()));
    }
    check_memory_limit(limits, response.size());
  }
  const int status = process_->wait_or_kill(kStackTraceGracePeriod);
  std::string log = stop_and_take_log();
  throw_if_job_terminated(status, stop);
  throw make_crash_failure(status, std::move(log));
}

Failure Supervisor::reject_response(std::string_view reason) {
  return stop_with_failure(Check::protocol, fmt::format("sent an invalid response: {}", reason));
}

void Supervisor::check_memory_limit(const ResourceLimits& limits, uint64_t response_bytes) {
  if (process_->get_resident_bytes() + response_bytes <= limits.memory_limit) return;
  throw stop_with_failure(Check::memory_limit, fmt::format("exceeded the memory limit of {}",
                                                           format_bytes(limits.memory_limit)));
}

std::string Supervisor::stop_and_take_log() {
  process_->wait_or_kill(Seconds{0});
  std::string log = symbolize(take_log(), command_.front());
  stop_program();
  return log;
}

// A hang has no `check` and no frames, because the point at which it is stopped is arbitrary.
Failure Supervisor::stop_with_failure(Check check, const std::string& description) {
  Failure failure(check, "the worker " + description);

  failure.result.log = stop_and_take_log();
  return failure;
}

Failure make_crash_failure(int status, std::string log) {
  const std::string status_text = describe_wait_status(status);
  Failure failure(Check::crash, status_text, "the worker " + status_text);
  Result& found = failure.result;
  if (std::vector<std::string> frames = extract_top_frames(log); !frames.empty()) {
    found.message += " in " + frames.front();
    found.frames = std::move(frames);
  }
  if (const std::string fatal_line = extract_fatal_line(log); !fatal_line.empty())
    found.message += ": " + fatal_line;
  found.log = std::move(log);
  return failure;
}

}  // namespace temper::fuzz
