#include "runtime/server/runner/process.h"

#include <sys/wait.h>

#include <optional>

#include "runtime/base/child_process.h"
#include "runtime/base/error.h"

namespace temper::server {
namespace {

class SpawnedRunner final : public RunnerProcess {
 public:
  explicit SpawnedRunner(const std::vector<std::string>& command) {
    auto [parent_socket, child_socket] = Socket::make_connected_pair();
    socket_ = std::move(parent_socket);
    try {
      child_.emplace(command, StandardStreams{.input = child_socket.get_descriptor()});
    } catch (const Error& error) {
      fail(ErrorCode::internal, "cannot start the runner: {}", error.what());
    }
  }

  const Socket& get_socket() const override { return socket_; }

  std::string terminate() override {
    const int status = child_->wait_or_kill(Seconds{0});
    return WIFSIGNALED(status) ? fmt::format("signal {}", WTERMSIG(status))
                               : fmt::format("exit status {}", WEXITSTATUS(status));
  }

 private:
  Socket socket_;
  std::optional<ChildProcess> child_;
};

}  // namespace

std::unique_ptr<RunnerProcess> spawn_runner(const std::vector<std::string>& command) {
  return std::make_unique<SpawnedRunner>(command);
}

}  // namespace temper::server
