// Each loop is divided into one partition per thread. A thread claims chunks of its own partition,
// whose cache line no other thread touches until it runs out of work and steals. So there is no
// counter that all threads update, and a slow, sleeping or preempted worker delays a loop only by
// the chunk that it has claimed.
#include "runtime/base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/machine.h"

namespace temper {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Longer than the serial steps between two kernels of a model, and a few times the cost of waking.
constexpr auto kSpinTime = 200us;
// A waiting thread yields this often, in case it shares a core with the thread that it waits for.
constexpr auto kYieldInterval = 20us;
// A worker stops stealing after this many consecutive empty partitions. The caller tries them all.
constexpr size_t kMaxFailedSteals = 8;

void pause_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins until `is_ready` returns true or kYieldInterval elapses, and returns whether it did.
template <class Condition>
bool spin_until(const Condition& is_ready) {
  for (const auto deadline = Clock::now() + kYieldInterval; Clock::now() < deadline;) {
    for (int attempt = 0; attempt < 32; ++attempt) {
      if (is_ready()) return true;
      pause_cpu();
    }
  }
  return false;
}

// The unclaimed grains [begin, end) of one thread. It includes the loop's partition count, so that
// one compare-and-swap also confirms that the claiming thread takes part in this loop.
struct Partition {
  static constexpr int64_t kMaxGrainCount = (1 << 26) - 1;

  uint64_t begin : 26;
  uint64_t end : 26;
  uint64_t partition_count : 12;

  bool has_work_for(size_t worker_index) const {
    return begin < end && worker_index < partition_count;
  }
};
static_assert(std::atomic<Partition>::is_always_lock_free && ThreadPool::kMaxThreads < 1 << 12);

// Decides when a worker that shares its core withdraws from loops. Such a worker would be preempted
// while it holds a chunk, and stall all other threads for a scheduler time slice.
class ContentionBackoff {
 public:
  bool is_yield_due() const { return Clock::now() - last_yield_ > kMaxYieldInterval; }

  // Yields the core. If another thread then kept it, returns for how long to withdraw.
  std::optional<Clock::duration> yield_core() {
    const auto start = Clock::now();
    std::this_thread::yield();
    last_yield_ = Clock::now();
    if (last_yield_ - start < kContendedYield) return std::nullopt;
    // The delay doubles while contention recurs, and restarts after an isolated event.
    const bool is_recurring = start - resume_time_ < kRecurrenceWindow;
    delay_ = is_recurring ? std::min<Clock::duration>(2 * delay_, kMaxDelay) : kMinDelay;
    resume_time_ = last_yield_ + delay_;
    return delay_;
  }

 private:
  static constexpr auto kMaxYieldInterval = 250us;  // Far less than a time slice.
  static constexpr auto kContendedYield = 250us;
  static constexpr auto kRecurrenceWindow = 10ms;
  static constexpr auto kMinDelay = 500us;
  static constexpr auto kMaxDelay = 128ms;

  Clock::time_point last_yield_;
  Clock::time_point resume_time_;
  Clock::duration delay_ = kMinDelay;
};

}  // namespace

class ThreadPool::Workers {
 public:
  explicit Workers(size_t thread_count) : slots_(thread_count) {}

  ~Workers() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopping_ = true;
    }
    loop_started_.notify_all();
    stop_requested_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void run(const Loop& loop) {
    if (is_busy_.exchange(true)) return loop.call(loop.body, 0, loop.count, 0);
    struct BusyGuard {
      std::atomic<bool>& is_busy;
      ~BusyGuard() { is_busy.store(false, std::memory_order_release); }
    } const guard{is_busy_};

    start_threads();
    publish_loop(loop);
    run_partitions(0, slots_.size());
    while (!spin_until([&] { return is_loop_finished(); })) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  // 128 bytes, because processors prefetch cache lines in pairs.
  struct alignas(128) Slot {
    std::atomic<Partition> partition{};
    std::atomic<uint64_t> finished_grain_count = 0;  // By this thread, over all loops.
  };

  void start_threads() {
    try {
      while (threads_.size() + 1 < slots_.size()) {
        threads_.emplace_back(&Workers::run_worker, this, threads_.size() + 1);
      }
    } catch (const std::system_error& error) {
      fail(ErrorCode::out_of_memory, "cannot start thread {} of {}: {}; use fewer threads",
           threads_.size() + 2, slots_.size(), error.what());
    } catch (const std::bad_alloc&) {
      throw Error(get_host_out_of_memory_error());
    }
  }

  void publish_loop(const Loop& loop) {
    loop_ = loop;
    loop_.grain *=
        divide_rounding_up(divide_rounding_up(loop.count, loop.grain), Partition::kMaxGrainCount);
    const auto grain_count = static_cast<uint64_t>(divide_rounding_up(loop.count, loop_.grain));
    published_grain_count_ += grain_count;
    const uint64_t count = std::min(grain_count, uint64_t{slots_.size()});
    for (uint64_t index = 0; index < count; ++index) {
      // Rounded up, so that the caller, which starts first, gets a larger partition.
      slots_[index].partition.store({divide_rounding_up(grain_count * index, count),
                                     divide_rounding_up(grain_count * (index + 1), count), count},
                                    std::memory_order_release);
    }
    // A read-modify-write, so that a worker that is going to sleep is either counted here or sees
    // its partition.
    if (sleeper_count_.fetch_add(0) > 0) {
      const std::scoped_lock lock(mutex_);
      loop_started_.notify_all();
    }
  }

  bool is_loop_finished() const {
    uint64_t count = 0;
    for (const Slot& slot : slots_) count += slot.finished_grain_count;
    return count == published_grain_count_;
  }

  // Runs the partition of `worker_index`, and then steals from the following ones.
  void run_partitions(size_t worker_index, size_t max_failed_steals) {
    Slot& own_slot = slots_[worker_index];
    const size_t partition_count = own_slot.partition.load().partition_count;
    uint64_t grain_count = 0;
    for (size_t step = 0, failed_steals = 0;
         step < partition_count && failed_steals < max_failed_steals; ++step) {
      const uint64_t count =
          run_chunks(slots_[(worker_index + step) % partition_count], worker_index);
      failed_steals = count > 0 ? 0 : failed_steals + 1;
      grain_count += count;
    }
    if (grain_count > 0) own_slot.finished_grain_count += grain_count;
  }

  // Claims and runs chunks of `slot` until it is empty, and returns their grain count. Each chunk
  // is a quarter of the rest, so that threads of unequal speed finish together.
  uint64_t run_chunks(Slot& slot, size_t worker_index) {
    uint64_t grain_count = 0;
    for (Partition rest = slot.partition; rest.has_work_for(worker_index);) {
      const auto first = static_cast<int64_t>(rest.begin);
      const int64_t end =
          first + std::max<int64_t>(1, (static_cast<int64_t>(rest.end) - first) / 4);
      Partition remainder = rest;
      remainder.begin = end;
      if (!slot.partition.compare_exchange_weak(rest, remainder)) continue;
      try {
        loop_.call(loop_.body, first * loop_.grain, std::min(loop_.count, end * loop_.grain),
                   static_cast<int64_t>(worker_index));
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        failure_ = std::current_exception();
      }
      grain_count += end - first;
      rest = slot.partition;
    }
    return grain_count;
  }

  void run_worker(size_t worker_index) {
    const auto has_work = [&] {
      return slots_[worker_index].partition.load().has_work_for(worker_index);
    };
    ContentionBackoff backoff;
    for (auto sleep_time = Clock::now() + kSpinTime; !is_stopping_;) {
      if (spin_until(has_work)) {
        run_partitions(worker_index, kMaxFailedSteals);
        sleep_time = Clock::now() + kSpinTime;
        if (!backoff.is_yield_due()) continue;
      }
      if (const auto delay = backoff.yield_core()) {
        std::unique_lock lock(mutex_);
        stop_requested_.wait_for(lock, *delay, [&] { return is_stopping_.load(); });
      } else if (Clock::now() > sleep_time) {
        std::unique_lock lock(mutex_);
        ++sleeper_count_;
        // Any wake-up resumes spinning: the loop that caused it may have ended, but more will
        // follow.
        if (!is_stopping_ && !has_work()) loop_started_.wait(lock);
        --sleeper_count_;
        sleep_time = Clock::now() + kSpinTime;
      }
    }
  }

  std::vector<Slot> slots_;  // By worker index. The caller has index 0.
  std::atomic<bool> is_stopping_ = false;

  // A worker may read `loop_` only between claiming grains and reporting them as finished.
  alignas(128) Loop loop_{};

  // Between sleeps, only the caller touches these.
  alignas(128) std::atomic<bool> is_busy_ = false;
  std::atomic<size_t> sleeper_count_ = 0;
  uint64_t published_grain_count_ = 0;  // Over all loops.
  std::vector<std::thread> threads_;

  std::mutex mutex_;  // Guards `failure_`, and changes of `is_stopping_`.
  std::condition_variable loop_started_;
  std::condition_variable stop_requested_;
  std::exception_ptr failure_;
};

ThreadPool::ThreadPool(size_t thread_count)
    : thread_count_(thread_count == 0 ? std::min(get_usable_core_count(), kMaxThreads)
                                      : thread_count) {
  if (thread_count_ > kMaxThreads) {
    fail(ErrorCode::invalid_argument, "thread count {} exceeds the limit of {}", thread_count,
         kMaxThreads);
  }
  if (thread_count_ == 1) return;
  workers_ = translate_bad_alloc([&] { return std::make_unique<Workers>(thread_count_); });
}

ThreadPool::~ThreadPool() = default;

void ThreadPool::run(const Loop& loop) { workers_->run(loop); }

}  // namespace temper
