// Parallel loops with a fork-join overhead well under a microsecond.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace temper {

// Thread-safe. Workers start with the first loop that needs them; between loops they spin briefly
// and then sleep. A loop never waits for a worker that has claimed no work, so CPU contention slows
// it only proportionally.
class ThreadPool {
 public:
  static constexpr size_t kMaxThreads = 1024;

  // `thread_count` includes the calling thread; 0 means get_usable_core_count(). Throws
  // `invalid_argument` if it exceeds kMaxThreads.
  explicit ThreadPool(size_t thread_count = 0);
  ~ThreadPool();

  size_t get_thread_count() const { return thread_count_; }

  // Calls body(begin, end) on disjoint ranges that cover [0, count), each starting at a multiple of
  // `grain`, which must be positive. A loop of one grain, or one that starts while the pool is busy
  // (a nested loop, for example), runs in the calling thread. If `body` throws, other ranges may or
  // may not run, and one exception is rethrown. Throws `out_of_memory` if a worker cannot be
  // started.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) {
    parallel_for_with_worker_index(count, grain,
                                   [&](int64_t begin, int64_t end, int64_t) { body(begin, end); });
  }

  // Like parallel_for(), but calls body(begin, end, worker_index). Each participating thread has a
  // distinct worker_index, which is less than both the thread count and the grain count.
  template <class Body>
  void parallel_for_with_worker_index(int64_t count, int64_t grain, const Body& body) {
    if (count <= 0) return;
    if (count <= grain || thread_count_ == 1) return body(int64_t{0}, count, int64_t{0});
    run({count, grain, &body,
         [](const void* erased, int64_t begin, int64_t end, int64_t worker_index) {
           (*static_cast<const Body*>(erased))(begin, end, worker_index);
         }});
  }

 private:
  struct Loop {
    int64_t count;
    int64_t grain;
    const void* body;
    void (*call)(const void* body, int64_t begin, int64_t end, int64_t worker_index);
  };

  class Workers;

  void run(const Loop& loop);

  size_t thread_count_;
  std::unique_ptr<Workers> workers_;  // Null if there is one thread.
};

}  // namespace temper
