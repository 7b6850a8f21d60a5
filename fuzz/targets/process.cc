#include "fuzz/targets/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/resident_memory.h"

namespace temper::fuzz {
namespace {

constexpr uint64_t kLogExcerptBytes = 16 * kKiB;

std::string read_range(int descriptor, uint64_t offset, uint64_t bytes) {
  std::string part(bytes, '\0');
  const ssize_t received_count = pread(descriptor, part.data(), bytes, static_cast<off_t>(offset));
  part.resize(received_count < 0 ? 0 : static_cast<size_t>(received_count));
  return part;
}

// Returns the descriptor of an in-memory file. Unlike a pipe, it never blocks its writer.
int create_log_file() {
  const int descriptor = memfd_create("stderr", MFD_CLOEXEC);
  if (descriptor < 0) throw_file_error("create", "a worker's log");
  fcntl(descriptor, F_SETFL, O_APPEND);
  return descriptor;
}

// Calls `visit` with the /proc directory of each thread of process `id`, which may exit meanwhile.
template <class Visit>
void for_each_thread(pid_t id, const Visit& visit) {
  std::error_code error;
  for (std::filesystem::directory_iterator thread(fmt::format("/proc/{}/task", id), error);
       thread != std::filesystem::directory_iterator(); thread.increment(error)) {
    visit(thread->path());
  }
}

}  // namespace

Seconds compute_charged_time(Seconds elapsed, const SchedulerTimes& before,
                             const SchedulerTimes& after) {
  return std::min(elapsed, std::max(elapsed - (after.waiting - before.waiting),
                                    after.running - before.running));
}

Process::Process(const std::vector<std::string>& command)
    : log_(create_log_file()),
      child_(command, {sockets_.child_end.get_number(), sockets_.child_end.get_number(),
                       log_.get_number()}) {
  sockets_.child_end.close_now();
  watchdog_.emplace(R"(kill -s KILL -- "-$1")", std::to_string(child_.get_id()));
}

bool Process::transfer_data(std::string_view& input, std::string& output, Seconds timeout) const {
  if (!input.empty()) {
    const ssize_t sent_count = send(sockets_.parent_end.get_number(), input.data(), input.size(),
                                    MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent_count > 0) input.remove_prefix(static_cast<size_t>(sent_count));
  }
  pollfd poll_entry{sockets_.parent_end.get_number(),
                    static_cast<int16_t>(input.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  poll(&poll_entry, 1, static_cast<int>(timeout.count() * 1000));
  std::array<char, 16 * kKiB> buffer;
  const ssize_t received_count =
      recv(sockets_.parent_end.get_number(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (received_count > 0) output.append(buffer.data(), static_cast<size_t>(received_count));
  return received_count > 0 || (received_count < 0 && (errno == EAGAIN || errno == EINTR));
}

std::string Process::take_log() {
  const uint64_t bytes = get_log_size();
  if (bytes == 0) return "";
  std::string log =
      read_range(log_.get_number(), 0, bytes <= 2 * kLogExcerptBytes ? bytes : kLogExcerptBytes);
  if (bytes > 2 * kLogExcerptBytes) {
    log += fmt::format("\n[{} omitted]\n", format_bytes(bytes - 2 * kLogExcerptBytes));
    log += read_range(log_.get_number(), bytes - kLogExcerptBytes, kLogExcerptBytes);
  }
  if (ftruncate(log_.get_number(), 0) != 0) throw_file_error("empty", "a worker's log");
  return log;
}

std::vector<pid_t> Process::list_process_ids() const {
  std::vector<pid_t> ids = {child_.get_id()};
  for (size_t index = 0; index < ids.size(); ++index) {
    for_each_thread(ids[index], [&](const std::filesystem::path& thread) {
      std::ifstream children(thread / "children");
      for (pid_t child = 0; children >> child;) ids.push_back(child);
    });
  }
  return ids;
}

uint64_t Process::get_resident_bytes() const {
  uint64_t bytes = get_log_size();
  for (const pid_t id : list_process_ids()) bytes += get_resident_set_bytes(id);
  return bytes;
}

SchedulerTimes Process::read_scheduler_times() const {
  SchedulerTimes total;
  for (const pid_t id : list_process_ids()) {
    for_each_thread(id, [&](const std::filesystem::path& thread) {
      int64_t running = 0;
      int64_t waiting = 0;
      std::ifstream(thread / "schedstat") >> running >> waiting;
      total.running += std::chrono::nanoseconds(running);
      total.waiting += std::chrono::nanoseconds(waiting);
    });
  }
  return total;
}

int Process::wait_or_kill(Seconds timeout) {
  const int status = child_.wait_or_kill(timeout);
  watchdog_.reset();
  return status;
}

uint64_t Process::get_log_size() const {
  struct stat status{};
  return fstat(log_.get_number(), &status) == 0 ? static_cast<uint64_t>(status.st_size) : 0;
}

std::string describe_wait_status(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  const char* name = sigabbrev_np(WTERMSIG(status));
  return name != nullptr ? fmt::format("died of SIG{}", name)
                         : fmt::format("died of signal {}", WTERMSIG(status));
}

void throw_if_job_terminated(int status, const std::stop_token& stop) {
  constexpr Seconds kGracePeriod{0.5};
  if (!WIFSIGNALED(status) || (WTERMSIG(status) != SIGTERM && WTERMSIG(status) != SIGKILL)) return;
  for (const Stopwatch stopwatch; stopwatch.get_elapsed() < kGracePeriod;) {
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "the job was terminated");
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace temper::fuzz
