// The runner pool: loads and evicts models, and assigns queued requests to runners.
//
// All requests share one queue, ordered by rank: the arrival time minus an offset for the priority.
// Only finitely many requests can overtake a given one, so none starves. Models load one at a time,
// for the first request that has no runner. A runner that is being evicted drains: it accepts no
// request ranked after the one that caused the eviction.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "runtime/server/net/workers.h"
#include "runtime/server/runner/remote_runner.h"
#include "runtime/store/model_store.h"

namespace temper::server {

struct PoolOptions {
  std::function<std::unique_ptr<RunnerProcess>()> start_runner;
  uint64_t host_memory = UINT64_MAX;  // Limit for all runners together, in bytes.
  // Returns the host memory that is available now, beside what the runners already use.
  std::function<uint64_t()> get_available_memory = [] { return UINT64_MAX; };
  uint64_t max_runners = 8;
  uint64_t max_waiting = 512;
  Seconds priority_step{10};    // Subtracted from a request's arrival time for each priority level.
  Seconds runner_timeout{600};  // Maximum duration of a model load or of one engine step.
};

struct RunnerRequest {
  ModelSummary model;
  LoadSpec spec;  // A runner with the same weights and a longer context also matches.
  int64_t priority = 0;
  Seconds keep_alive{300};  // Idle time before the runner is unloaded. May be infinite.
  // The runner that this request starts keeps it alive, so that later requests can share it.
  std::shared_ptr<const void> retained_state;
};

struct RunnerStatus {
  ModelSummary model;  // From the runner's most recent request.
  Footprint footprint;
  int64_t context_length = 0;
  Clock::time_point expires;
};

struct PoolStatus {
  std::vector<RunnerStatus> loaded;
  uint64_t process_count = 0;  // Includes runners that are loading or exiting.
  uint64_t waiting_count = 0;
  uint64_t running_count = 0;
  Seconds longest_wait{};
  bool is_stalled = false;  // No request has progressed within the runner timeout.
  uint64_t load_count = 0;
  uint64_t eviction_count = 0;
  uint64_t failure_count = 0;  // Runners that failed to load, or died.
};

class QueueFullError : public Error {
 public:
  explicit QueueFullError(const std::string& message) : Error(ErrorCode::limit_exceeded, message) {}
};

// Thread-safe.
class Pool {
  struct Instance;

 public:
  // Reserves one sequence of one runner. The runner is not unloaded while a lease exists.
  class Lease {
   public:
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    RemoteRunner& get_runner() const;
    int64_t get_context_length() const;

   private:
    friend class Pool;
    Lease(Pool& pool, std::shared_ptr<Instance> instance)
        : pool_(pool), instance_(std::move(instance)) {}

    Pool& pool_;
    std::shared_ptr<Instance> instance_;
  };

  explicit Pool(PoolOptions options);
  // Stops all runners. No call may be in progress, and no lease may exist.
  ~Pool();

  // Blocks until a runner can serve `request`. Throws the model's load error, `cancelled`, or
  // QueueFullError.
  Lease acquire(const RunnerRequest& request, const std::stop_token& cancel);
  // Drains the runners of the file `weights`: they finish the requests received so far, and exit.
  void unload(std::string_view weights);
  PoolStatus get_status() const;

 private:
  struct Waiter;
  using Lock = std::unique_lock<std::mutex>;

  // The caller of these must hold `mutex_`.
  void schedule();
  std::shared_ptr<Instance> find_runner(const LoadSpec& spec, Clock::time_point rank) const;
  void start_loading(const RunnerRequest& request, Clock::time_point rank);
  std::shared_ptr<Instance> choose_victim(const Instance& new_instance, const Footprint& required,
                                          const HostBudget& budget) const;
  uint64_t count_reserved_host_bytes() const;
  void fail_waiters(const LoadSpec& spec, const Error& error);

  void supervise(const std::shared_ptr<Instance>& instance);
  void load_instance(Instance& instance);
  HostBudget compute_host_budget() const;
  bool reserve_or_evict(Instance& instance);
  void run_expiry_timer(const std::stop_token& stop);

  const PoolOptions options_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  uint64_t change_count_ = 0;
  std::multimap<Clock::time_point, Waiter*> queue_;  // Keyed by rank.
  std::list<std::shared_ptr<Instance>> instances_;
  PoolStatus totals_;
  Stopwatch since_progress_;
  Workers supervisors_{SIZE_MAX};
  std::jthread timer_;
};

}  // namespace temper::server
