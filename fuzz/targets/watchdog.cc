#include "fuzz/targets/watchdog.h"

namespace temper::fuzz {
namespace {

// The shell must not keep this process's stdout or stderr open.
StandardStreams redirect_all_streams(const Descriptor& descriptor) {
  return {descriptor.get_number(), descriptor.get_number(), descriptor.get_number()};
}

}  // namespace

Watchdog::Watchdog(const std::string& command, const std::string& argument)
    : shell_({"/bin/sh", "-c", "read -r _; " + command, "temper-watchdog", argument},
             redirect_all_streams(sockets_.child_end)) {
  sockets_.child_end.close_now();
}

}  // namespace temper::fuzz
