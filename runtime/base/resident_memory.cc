#include "runtime/base/resident_memory.h"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>

namespace temper {

uint64_t get_resident_set_bytes(pid_t process) {
  uint64_t mapped_pages = 0;
  uint64_t resident_pages = 0;
  std::ifstream(fmt::format("/proc/{}/statm", process)) >> mapped_pages >> resident_pages;
  return resident_pages * static_cast<uint64_t>(getpagesize());
}

}  // namespace temper
