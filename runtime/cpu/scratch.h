// Per-thread scratch memory in a kernel's workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "runtime/base/arithmetic.h"
#include "runtime/base/thread_pool.h"

namespace temper::cpu {

// It starts at the beginning of the workspace, and each thread's slot is cache-line aligned.
class ThreadScratch {
 public:
  // Reserves min(thread_count, grain_count) slots.
  ThreadScratch(int64_t bytes_per_thread, size_t thread_count, int64_t grain_count)
      : slot_count_(std::min(static_cast<int64_t>(thread_count), grain_count)),
        bytes_per_thread_(round_up<int64_t>(bytes_per_thread, 64) +
                          (slot_count_ > 1 && bytes_per_thread > 0 ? kPaddingBytes : 0)) {}

  size_t get_size_bytes() const { return bytes_per_thread_ * slot_count_; }

  // Calls body(index, scratch) in parallel for each index in [0, count), with the calling thread's
  // slot.
  template <class Body>
  void for_each(ThreadPool& pool, std::byte* workspace, int64_t count, int64_t grain,
                const Body& body) const {
    // If the pool is larger than the kernel was prepared for, limit the grain count to the slot
    // count.
    if (static_cast<int64_t>(pool.get_thread_count()) > slot_count_) {
      grain = std::max(grain, divide_rounding_up(count, slot_count_));
    }
    pool.parallel_for_with_worker_index(
        count, grain, [&](int64_t begin, int64_t end, int64_t worker_index) {
          for (int64_t index = begin; index < end; ++index)
            body(index, workspace + worker_index * bytes_per_thread_);
        });
  }

 private:
  // Keeps one core's hardware prefetcher off the cache lines that another core writes.
  static constexpr int64_t kPaddingBytes = 4096;

  int64_t slot_count_;
  int64_t bytes_per_thread_;
};

}  // namespace temper::cpu
