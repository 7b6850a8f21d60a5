// The server's side of the protocol with one runner process.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "runtime/server/runner/process.h"
#include "runtime/server/runner/protocol.h"

namespace temper::server {

using TextSink = std::function<void(const Text& text)>;

// Copies `error` for use on another thread. An ordinary copy shares the message through a reference
// count that ThreadSanitizer cannot see.
inline Error deep_copy_error(const Error& error) { return {error.code(), error.what()}; }

class RemoteRunner {
 public:
  // A runner that has pending work and sends nothing for `timeout` is treated as dead.
  RemoteRunner(std::unique_ptr<RunnerProcess> process, Seconds timeout)
      : process_(std::move(process)), timeout_(timeout) {}

  // One supervisor thread calls these four, in this order. The first three throw when the runner
  // fails or is interrupted; the third returns in no other way.
  Footprint estimate_memory(const LoadSpec& spec, const HostBudget& budget);
  Ready load();
  [[noreturn]] void relay_messages();
  // Terminates the process, and fails every current and future job with `cause`.
  void close(const Error& cause);

  // The remaining functions are thread-safe.

  void interrupt() const { process_->get_socket().shut_down(); }

  // These block until the runner finishes `job`, and throw if it failed or was cancelled.
  Ending generate(Generate job, const std::stop_token& cancel, const TextSink& on_text);
  std::vector<Embedding> embed(Embed job, const std::stop_token& cancel);

 private:
  struct Mailbox;

  void send(Message message);
  Message receive();
  bool is_step_timeout_exceeded();
  void deliver_message(Message message);
  Finished run_job(JobId id, Message job, const std::stop_token& cancel, const TextSink& on_text);

  const std::unique_ptr<RunnerProcess> process_;
  const Seconds timeout_;
  std::atomic<JobId> last_id_ = 0;
  std::mutex send_mutex_;
  std::mutex mutex_;
  std::map<JobId, std::shared_ptr<Mailbox>> jobs_;
  Stopwatch since_last_message_;
  std::optional<Error> close_cause_;
};

}  // namespace temper::server
