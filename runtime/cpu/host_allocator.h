// The CPU device's memory: aligned, in huge pages where possible, and limited to what is usable.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

#include "runtime/base/machine.h"
#include "runtime/base/thread_pool.h"

namespace temper::cpu {

// Thread-safe.
class HostAllocator {
 public:
  static constexpr size_t kAlignment = 64;

  uint64_t get_available_bytes() const;
  // Throws `out_of_memory`.
  std::byte* allocate(size_t bytes);
  void release(std::byte* memory, size_t bytes) noexcept;

  // Faults in the huge pages of `bytes` bytes at `start`, and a few more of the same allocation,
  // each in one thread of `pool`. Threads that fault on the same huge page would each clear one,
  // and all but one would be discarded.
  void populate(const std::byte* start, size_t bytes, ThreadPool& pool) const;

 private:
  mutable std::mutex mutex_;
  uint64_t available_bytes_ = get_usable_memory_bytes();
  std::map<std::byte*, size_t, std::less<>> huge_page_counts_;  // By allocation, if it has any.
};

}  // namespace temper::cpu
