#include "runtime/base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <vector>

#include "runtime/base/arithmetic.h"

namespace temper {
namespace {

// Returns the leading positive integers of the files at `paths`. "max" and -1 mean no limit, and
// yield none.
std::vector<uint64_t> read_numbers(std::initializer_list<std::string> paths) {
  std::vector<uint64_t> numbers;
  for (const std::string& path : paths) {
    std::ifstream file(path);
    for (int64_t number = 0; file >> number && number > 0;) numbers.push_back(number);
  }
  return numbers;
}

// Returns the number after `name`, the first word of a line in the file at `path`.
std::optional<uint64_t> read_field(const std::string& path, std::string_view name) {
  std::ifstream file(path);
  for (std::string word; file >> word; file.ignore(INT32_MAX, '\n')) {
    if (uint64_t value = 0; word == name && file >> value) return value;
  }
  return std::nullopt;
}

// Returns the bytes that the cgroup at `directory` uses, apart from its reclaimable page cache.
uint64_t read_cgroup_usage(const std::string& directory) {
  const auto usage =
      read_numbers({directory + "/memory.current", directory + "/memory.usage_in_bytes"});
  uint64_t bytes = usage.empty() ? 0 : usage[0];
  const std::string path = directory + "/memory.stat";
  for (const std::string name : {"active_file", "inactive_file"}) {
    // Version 1 includes descendant groups only in the fields with this prefix.
    const auto total = read_field(path, "total_" + name);
    bytes -= std::min(bytes, total ? *total : read_field(path, name).value_or(0));
  }
  return bytes;
}

void lower_limit(std::optional<uint64_t>& limit, uint64_t value) {
  limit = std::min(limit.value_or(value), value);
}

void apply_cgroup_limits(const std::string& directory, CgroupLimits& limits) {
  const auto quota = read_numbers(
      {directory + "/cpu.max", directory + "/cpu.cfs_quota_us", directory + "/cpu.cfs_period_us"});
  if (quota.size() == 2) lower_limit(limits.core_count, divide_rounding_up(quota[0], quota[1]));
  const auto memory_bytes =
      read_numbers({directory + "/memory.max", directory + "/memory.limit_in_bytes"});
  if (memory_bytes.empty()) return;
  const uint64_t limit = memory_bytes[0];
  lower_limit(limits.memory_bytes, limit);
  lower_limit(limits.available_memory_bytes, limit - std::min(limit, read_cgroup_usage(directory)));
}

CgroupLimits read_process_limits() {
  return read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

const CgroupLimits& get_process_limits() {
  static const CgroupLimits limits = read_process_limits();
  return limits;
}

uint64_t count_affinity_processors() {
  cpu_set_t mask;
  // The call fails on a machine with more processors than the mask has bits.
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return std::thread::hardware_concurrency();
  return CPU_COUNT(&mask);
}

}  // namespace

CgroupLimits read_cgroup_limits(const std::string& membership_path, const std::string& mount_path) {
  CgroupLimits limits;
  std::ifstream file(membership_path);
  // Each line is "id:controllers:path". Version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    std::string directory = mount_path + '/';
    directory += controllers;
    const size_t root_length = directory.size();
    for (directory += path; directory.size() > root_length;
         directory.resize(directory.rfind('/'))) {
      apply_cgroup_limits(directory, limits);
    }
    apply_cgroup_limits(directory, limits);
  }
  return limits;
}

size_t get_usable_core_count() {
  static const size_t core_count = std::max<uint64_t>(
      1, std::min(count_affinity_processors(), get_process_limits().core_count.value_or(SIZE_MAX)));
  return core_count;
}

uint64_t get_usable_memory_bytes() {
  static const uint64_t bytes =
      std::min<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                         get_process_limits().memory_bytes.value_or(UINT64_MAX));
  return bytes;
}

uint64_t read_available_memory_bytes() {
  const std::optional<uint64_t> kibibytes = read_field("/proc/meminfo", "MemAvailable:");
  return std::min(kibibytes ? *kibibytes * 1024 : get_usable_memory_bytes(),
                  read_process_limits().available_memory_bytes.value_or(UINT64_MAX));
}

}  // namespace temper
