#pragma once

#include <sys/types.h>

#include <cstdint>

namespace temper {

// Returns the resident set size of `process`, or 0 if it has exited.
uint64_t get_resident_set_bytes(pid_t process);

}  // namespace temper
