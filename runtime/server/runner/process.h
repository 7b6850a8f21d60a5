// The server's handle to a runner process.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/server/net/socket.h"

namespace temper::server {

// The pool's only interface to the operating system, so that tests can substitute a fake runner.
class RunnerProcess {
 public:
  virtual ~RunnerProcess() = default;

  virtual const Socket& get_socket() const = 0;
  // Kills the process if it is running, and waits for it to exit. Returns a description of its exit
  // status.
  virtual std::string terminate() = 0;
};

// Starts `command`, a path followed by arguments. The child has its socket as standard input, and
// its own process group so that Ctrl-C reaches only the server.
std::unique_ptr<RunnerProcess> spawn_runner(const std::vector<std::string>& command);

}  // namespace temper::server
