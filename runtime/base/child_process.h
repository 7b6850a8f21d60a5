// Starts a program as a child process, and owns its lifetime.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/units.h"

namespace temper {

// The descriptors that become a child's stdin, stdout and stderr. The defaults are the parent's.
struct StandardStreams {
  int input = 0;
  int output = 1;
  int error = 2;
};

// The child leads a new process group, so that Ctrl-C reaches only the parent. It inherits no other
// descriptors, and no blocked or ignored signals. Not thread-safe.
class ChildProcess {
 public:
  // `command` is the program, which is searched in PATH, and its arguments. Throws as
  // throw_file_error() does if the program cannot be started.
  ChildProcess(const std::vector<std::string>& command, const StandardStreams& streams);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  // Kills the process group and reaps the child.
  ~ChildProcess();

  // Returns the process id, which is also the process group id.
  pid_t get_id() const { return id_; }

  // Sends `signal_number` to the child, unless it has been reaped.
  void send_signal(int signal_number) const;
  // Waits up to `timeout` for the child to exit, then kills its process group and reaps it. Returns
  // the waitpid() status; later calls return the same status.
  int wait_or_kill(Seconds timeout) noexcept;

 private:
  pid_t id_ = 0;
  std::optional<int> wait_status_;
};

}  // namespace temper
