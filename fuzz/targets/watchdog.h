// Cleanup that runs even if this process is killed with SIGKILL.
#pragma once

#include <string>

#include "fuzz/targets/descriptor.h"
#include "runtime/base/child_process.h"
#include "runtime/base/file.h"

namespace temper::fuzz {

// A shell that waits for this process to die, and then runs a command. Destroying the watchdog
// cancels the command. Unlike PR_SET_PDEATHSIG, it can reach a target's own children.
class Watchdog {
 public:
  // `command` is shell code, in which `argument` is "$1".
  Watchdog(const std::string& command, const std::string& argument);

 private:
  SocketPair sockets_ = SocketPair::create();  // The shell sees end-of-file when we die.
  ChildProcess shell_;
};

// A temporary directory that is also removed if this process is killed.
class ScratchDirectory : public TemporaryDirectory {
 private:
  // The delay lets another watchdog first kill the process that writes to the directory.
  Watchdog watchdog_{R"(sleep 0.1; rm -rf -- "$1")", get_path()};
};

}  // namespace temper::fuzz
