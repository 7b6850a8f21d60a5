// A child process that communicates over its stdin and stdout.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/targets/descriptor.h"
#include "fuzz/targets/watchdog.h"
#include "runtime/base/child_process.h"
#include "runtime/base/units.h"

namespace temper::fuzz {

// Totals over threads, of the time spent on a core and of the time spent waiting for one.
struct SchedulerTimes {
  Seconds running{};
  Seconds waiting{};
};

// Returns the part of `elapsed`, the wall-clock time between two readings, that counts toward a
// timeout. Waiting for a core does not count, so an overloaded machine causes no `hang`. Processor
// time always counts, since spinning threads may be waiting for each other's cores.
Seconds compute_charged_time(Seconds elapsed, const SchedulerTimes& before,
                             const SchedulerTimes& after);

// The child has its own process group, so that Ctrl-C reaches only the parent. That group is killed
// by the destructor, and also if the parent is killed.
class Process {
 public:
  // Searches PATH. Throws `not_found` if there is no such program.
  explicit Process(const std::vector<std::string>& command);

  // Sends a prefix of `input` and removes it, and appends available data to `output`, waiting at
  // most `timeout`. Returns false once the process has closed its stdout.
  bool transfer_data(std::string_view& input, std::string& output, Seconds timeout) const;

  // Returns the stderr written since the last call. The middle of a long text is omitted.
  std::string take_log();
  // Returns the ids of the process and its descendants.
  std::vector<pid_t> list_process_ids() const;
  // Includes the process's descendants, and its stderr, which is buffered in memory.
  uint64_t get_resident_bytes() const;
  // Covers the live threads of the process and its descendants.
  SchedulerTimes read_scheduler_times() const;

  void send_signal(int number) const { child_.send_signal(number); }
  // Waits up to `timeout` for the process to exit, then kills its group. Returns the waitpid()
  // status.
  int wait_or_kill(Seconds timeout);

 private:
  uint64_t get_log_size() const;

  SocketPair sockets_ = SocketPair::create();
  Descriptor log_;
  ChildProcess child_;
  std::optional<Watchdog> watchdog_;  // Unset once the child is reaped.
};

// Formats a waitpid() `status`: "exited with status 1", "died of SIGSEGV".
std::string describe_wait_status(int status);

// Slurm and systemd terminate a job by signalling all its processes in any order, which is not a
// crash. If `status` shows SIGTERM or SIGKILL, this waits briefly for `stop`, and throws
// `cancelled` if it fires.
void throw_if_job_terminated(int status, const std::stop_token& stop);

}  // namespace temper::fuzz
