#include "runtime/base/child_process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <thread>

#include "runtime/base/file.h"

namespace temper {

ChildProcess::ChildProcess(const std::vector<std::string>& command,
                           const StandardStreams& streams) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t index = 0; index < command.size(); ++index) {
    arguments[index] = const_cast<char*>(command[index].c_str());
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const auto redirect_stream = [&](int source, int destination) {
    if (source != destination) posix_spawn_file_actions_adddup2(&actions, source, destination);
  };
  redirect_stream(streams.input, STDIN_FILENO);
  redirect_stream(streams.output, STDOUT_FILENO);
  redirect_stream(streams.error, STDERR_FILENO);
  // A library's socket or a file lock must not stay open in the child.
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

  sigset_t no_signals;
  sigemptyset(&no_signals);
  sigset_t all_signals;
  sigfillset(&all_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &no_signals);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const int error =
      posix_spawnp(&id_, arguments.front(), &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) throw_file_error("start", command.front());
}

ChildProcess::~ChildProcess() { wait_or_kill(Seconds{0}); }

void ChildProcess::send_signal(int signal_number) const {
  if (!wait_status_) kill(id_, signal_number);
}

int ChildProcess::wait_or_kill(Seconds timeout) noexcept {
  if (wait_status_) return *wait_status_;
  // The child is reaped last, because until then its id cannot be reused.
  siginfo_t exit_info{};
  for (const Stopwatch stopwatch; exit_info.si_pid == 0 && stopwatch.get_elapsed() < timeout;) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    waitid(P_PID, static_cast<id_t>(id_), &exit_info, WEXITED | WNOHANG | WNOWAIT);
  }
  kill(-id_, SIGKILL);
  kill(id_, SIGKILL);  // It may have moved to another group.
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(id_, &status, 0));
  wait_status_ = status;
  return status;
}

}  // namespace temper
