// The server's address and API key, for `serve` and for its client commands.
#pragma once

#include <optional>
#include <string>

#include "cli/command.h"
#include "runtime/base/environment.h"
#include "runtime/server/net/socket.h"

namespace temper::cli {

class ServerAddress {
 public:
  // Declares --host on `command`, which keeps a pointer into this object.
  void add_to(Command& command) {
    command.add_option("--host", host_, "ADDRESS:PORT; by default TEMPER_HOST, or 127.0.0.1:11434");
  }

  server::Address get_address() const {
    return server::Address::parse(host_.value_or(get_environment_variable("TEMPER_HOST")));
  }
  // Read from the environment, because any user can read a process's arguments.
  static std::string get_api_key() { return get_environment_variable("TEMPER_API_KEY"); }

 private:
  std::optional<std::string> host_;
};

}  // namespace temper::cli
