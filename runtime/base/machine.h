// The CPU and memory limits of this process. The get_ functions read their value once and cache it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace temper {

// Returns the number of processors in the affinity mask, capped by the cgroup's CPU quota. At least
// 1.
size_t get_usable_core_count();

// Returns the physical memory size, capped by the cgroup's memory limit.
uint64_t get_usable_memory_bytes();

// Returns how much more memory the process can use now without swapping: MemAvailable, capped by
// what its cgroups have left.
uint64_t read_available_memory_bytes();

struct CgroupLimits {
  std::optional<uint64_t> core_count;  // Rounded up.
  std::optional<uint64_t> memory_bytes;
  std::optional<uint64_t> available_memory_bytes;  // Counts the page cache as available.
};

// Returns the lowest cgroup v1 or v2 limits of the groups listed in the file `membership_path` and
// of their ancestors, in the hierarchy mounted at `mount_path`.
CgroupLimits read_cgroup_limits(const std::string& membership_path, const std::string& mount_path);

}  // namespace temper
