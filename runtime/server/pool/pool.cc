#include "runtime/server/pool/pool.h"

#include <algorithm>
#include <tuple>

#include "runtime/base/log.h"

namespace temper::server {

// One runner process. Events refer to an instance and not to a model name, so a late event cannot
// affect a later runner of the same model.
struct Pool::Instance {
  enum class State : uint8_t { loading, ready, closing, exited };

  Instance(const RunnerRequest& request, Clock::time_point first_rank, const PoolOptions& options)
      : spec(request.spec),
        rank(first_rank),
        retained_state(request.retained_state),
        runner(options.start_runner(), options.runner_timeout),
        status{request.model},
        keep_alive(request.keep_alive) {}

  bool can_serve(const LoadSpec& requested) const {
    const bool has_maximum_context =
        state == State::ready && status.context_length < spec.context_length;
    return requested.weights_path == spec.weights_path && requested.gpu_layers == spec.gpu_layers &&
           (requested.context_length <= spec.context_length || has_maximum_context);
  }
  bool is_draining() const { return max_accepted_rank != kNever; }
  bool is_idle() const { return state == State::ready && lease_count == 0; }

  // Stops accepting requests ranked after `until_rank`.
  void drain(Clock::time_point until_rank) {
    max_accepted_rank = std::min(max_accepted_rank, until_rank);
  }
  void close() {
    state = State::closing;
    runner.interrupt();
  }

  const LoadSpec spec;
  const Clock::time_point rank;  // Rank of the request that started this runner.
  const std::shared_ptr<const void> retained_state;
  RemoteRunner runner;

  // Guarded by the pool's mutex.
  State state = State::loading;
  RunnerStatus status;
  Seconds keep_alive;
  int64_t sequence_count = 0;  // As loaded.
  int64_t lease_count = 0;
  Clock::time_point loaded_at;
  Clock::time_point used_at;
  Clock::time_point max_accepted_rank = kNever;  // kNever unless it is draining.
};

struct Pool::Waiter {
  bool is_resolved() const { return granted || error; }

  const RunnerRequest& request;
  Stopwatch wait;
  std::condition_variable_any resolved;
  std::shared_ptr<Instance> granted;
  std::optional<Error> error;
};

Pool::Lease::~Lease() {
  const Lock lock(pool_.mutex_);
  --instance_->lease_count;
  instance_->used_at = Clock::now();
  instance_->status.expires = make_deadline(instance_->keep_alive);
  pool_.since_progress_ = {};
  pool_.schedule();
}

RemoteRunner& Pool::Lease::get_runner() const { return instance_->runner; }
int64_t Pool::Lease::get_context_length() const { return instance_->status.context_length; }

Pool::Pool(PoolOptions options)
    : options_(std::move(options)),
      timer_([this](const std::stop_token& stop) { run_expiry_timer(stop); }) {}

Pool::~Pool() {
  const Lock lock(mutex_);
  for (const auto& instance : instances_) instance->close();
  changed_.notify_all();
}

Pool::Lease Pool::acquire(const RunnerRequest& request, const std::stop_token& cancel) {
  const Clock::time_point rank =
      make_deadline(-options_.priority_step * static_cast<double>(request.priority));
  Waiter waiter{request};
  Lock lock(mutex_);
  if (queue_.size() >= options_.max_waiting && !find_runner(request.spec, rank)) {
    throw QueueFullError(fmt::format("the server is busy: {} requests are waiting", queue_.size()));
  }
  const auto queue_position = queue_.emplace(rank, &waiter);
  schedule();
  if (!waiter.resolved.wait(lock, cancel, [&] { return waiter.is_resolved(); })) {
    queue_.erase(queue_position);
    schedule();
    fail(ErrorCode::cancelled, "the request was cancelled while it waited");
  }
  if (waiter.error) throw Error(*waiter.error);
  return {*this, std::move(waiter.granted)};
}

void Pool::unload(std::string_view weights) {
  const Lock lock(mutex_);
  for (const auto& instance : instances_) {
    if (instance->spec.weights_path == weights) instance->drain(Clock::now());
  }
  schedule();
}

PoolStatus Pool::get_status() const {
  const Lock lock(mutex_);
  PoolStatus status = totals_;
  status.process_count = instances_.size();
  status.waiting_count = queue_.size();
  for (const auto& instance : instances_) {
    status.running_count += instance->lease_count;
    if (instance->state != Instance::State::ready) continue;
    RunnerStatus& loaded = status.loaded.emplace_back(instance->status);
    if (instance->lease_count > 0) loaded.expires = make_deadline(instance->keep_alive);
  }
  for (const auto& [rank, waiter] : queue_) {
    status.longest_wait = std::max(status.longest_wait, waiter->wait.get_elapsed());
  }
  status.is_stalled =
      std::min(status.longest_wait, since_progress_.get_elapsed()) > options_.runner_timeout;
  return status;
}

// Returns a ready runner that matches `spec`, accepts `rank` and has a free sequence, or null.
std::shared_ptr<Pool::Instance> Pool::find_runner(const LoadSpec& spec,
                                                  Clock::time_point rank) const {
  const auto found = std::ranges::find_if(instances_, [&](const auto& instance) {
    return instance->state == Instance::State::ready && instance->can_serve(spec) &&
           rank <= instance->max_accepted_rank && instance->lease_count < instance->sequence_count;
  });
  return found == instances_.end() ? nullptr : *found;
}

// Grants runners to queued requests, closes expired runners and starts the next load. Called after
// every state change; never blocks.
void Pool::schedule() {
  std::erase_if(queue_, [&](const auto& entry) {
    Waiter& waiter = *entry.second;
    waiter.granted = find_runner(waiter.request.spec, entry.first);
    if (!waiter.granted) return false;
    ++waiter.granted->lease_count;
    waiter.granted->keep_alive = waiter.request.keep_alive;
    waiter.granted->status.model = waiter.request.model;
    waiter.resolved.notify_one();
    since_progress_ = {};
    return true;
  });

  const auto is_served_by = [](const Instance& instance, const auto& entry) {
    return instance.state <= Instance::State::ready && entry.first <= instance.max_accepted_rank &&
           instance.can_serve(entry.second->request.spec);
  };
  bool is_loading = false;
  for (const auto& instance : instances_) {
    if (instance->state == Instance::State::loading) {
      const auto is_waiting_for_it = [&](const auto& entry) {
        return is_served_by(*instance, entry);
      };
      is_loading = std::ranges::any_of(queue_, is_waiting_for_it);
      if (!is_loading) instance->close();
    } else if (instance->is_idle()) {
      if (instance->is_draining() || instance->status.expires <= Clock::now()) instance->close();
    }
  }

  const auto has_no_runner = [&](const auto& entry) {
    return std::ranges::none_of(
        instances_, [&](const auto& candidate) { return is_served_by(*candidate, entry); });
  };
  while (!is_loading) {
    const auto first = std::ranges::find_if(queue_, has_no_runner);
    if (first == queue_.end()) break;
    try {
      translate_bad_alloc([&] { start_loading(first->second->request, first->first); });
      is_loading = true;
    } catch (const Error& error) {
      fail_waiters(first->second->request.spec, error);
    }
  }
  ++change_count_;
  changed_.notify_all();
}

void Pool::start_loading(const RunnerRequest& request, Clock::time_point rank) {
  const auto instance =
      instances_.emplace_back(std::make_shared<Instance>(request, rank, options_));
  if (!supervisors_.try_start([this, instance] { supervise(instance); })) {
    instances_.pop_back();
    fail(ErrorCode::out_of_memory, "the system has no thread left for another runner");
  }
}

// Fails the queued requests whose spec equals `spec`. A load with another context length may still
// succeed.
void Pool::fail_waiters(const LoadSpec& spec, const Error& error) {
  std::erase_if(queue_, [&](const auto& entry) {
    Waiter& waiter = *entry.second;
    if (waiter.request.spec != spec) return false;
    waiter.error = deep_copy_error(error);
    waiter.resolved.notify_one();
    return true;
  });
}

// Runs on the instance's own thread: loads the model, relays its messages until it exits, and
// removes it from the pool.
void Pool::supervise(const std::shared_ptr<Instance>& instance) {
  std::optional<Error> cause;
  try {
    load_instance(*instance);
    instance->runner.relay_messages();
  } catch (const Error& error) {
    cause = error;
  } catch (const std::exception& error) {
    cause.emplace(ErrorCode::internal, error.what());
  }
  Lock lock(mutex_);
  if (instance->state != Instance::State::closing) {
    log(LogLevel::warning, "{}: {}", instance->spec.name, cause->what());
    ++totals_.failure_count;
    if (instance->state == Instance::State::loading) fail_waiters(instance->spec, *cause);
    // Close it before its requests fail, so that a retry is not assigned to this runner.
    instance->close();
  }
  lock.unlock();
  instance->runner.close(*cause);
  lock.lock();
  instance->state = Instance::State::exited;
  instances_.remove(instance);
  schedule();
}

void Pool::load_instance(Instance& instance) {
  const Stopwatch stopwatch;
  // Estimate again after each eviction, because the free memory changes.
  while (!reserve_or_evict(instance)) {
  }
  const Ready ready = instance.runner.load();
  const Lock lock(mutex_);
  if (instance.state != Instance::State::loading) return;
  log(LogLevel::info, "loaded {} in {:.2f} s, with {} sequences of {} tokens", instance.spec.name,
      stopwatch.get_elapsed().count(), ready.sequence_count, ready.context_length);
  instance.state = Instance::State::ready;
  instance.status.context_length = ready.context_length;
  instance.sequence_count = ready.sequence_count;
  instance.status.expires = make_deadline(instance.keep_alive);
  instance.loaded_at = instance.used_at = Clock::now();
  ++totals_.load_count;
  for (const auto& other : instances_) {
    if (other.get() != &instance && instance.can_serve(other->spec)) {
      other->drain(Clock::time_point::min());
    }
  }
  schedule();
}

uint64_t Pool::count_reserved_host_bytes() const {
  uint64_t reserved_bytes = 0;
  for (const auto& instance : instances_) reserved_bytes += instance->status.footprint.host_bytes;
  return reserved_bytes;
}

HostBudget Pool::compute_host_budget() const {
  const uint64_t available_bytes = std::min(options_.get_available_memory(), options_.host_memory);
  const Lock lock(mutex_);
  const uint64_t reserved_bytes = count_reserved_host_bytes();
  const uint64_t free_bytes = std::min(available_bytes, options_.host_memory - reserved_bytes);
  return {.max_bytes = free_bytes + reserved_bytes, .free_bytes = free_bytes};
}

// Estimates the memory of `instance`, reserves it and returns true if it fits. Otherwise drains one
// runner, waits for it to exit, and returns false.
bool Pool::reserve_or_evict(Instance& instance) {
  const HostBudget budget = compute_host_budget();
  const Footprint required = instance.runner.estimate_memory(instance.spec, budget);
  if (required.host_bytes > budget.max_bytes) {
    fail(ErrorCode::out_of_memory, "the model needs {} of host memory, and models may use {}",
         format_bytes(required.host_bytes), format_bytes(budget.max_bytes));
  }
  Lock lock(mutex_);
  if (instance.state != Instance::State::loading)
    fail(ErrorCode::cancelled, "no request is waiting for the model");
  const std::shared_ptr<Instance> victim = choose_victim(instance, required, budget);
  if (!victim) {
    instance.status.footprint = required;
    return true;
  }
  if (victim->state == Instance::State::ready && !victim->is_draining()) ++totals_.eviction_count;
  // The victim first serves every request that waited for its load. Otherwise two models could
  // alternate loading for one request each.
  victim->drain(std::max(instance.rank, victim->loaded_at));
  schedule();
  changed_.wait(lock, [&] {
    return victim->state == Instance::State::exited || instance.state != Instance::State::loading;
  });
  return false;
}

// Returns the runner to evict so that `new_instance` fits, or null if no eviction is necessary.
std::shared_ptr<Pool::Instance> Pool::choose_victim(const Instance& new_instance,
                                                    const Footprint& required,
                                                    const HostBudget& budget) const {
  const bool any_eviction_helps =
      count_reserved_host_bytes() + required.host_bytes > budget.max_bytes ||
      instances_.size() > options_.max_runners;
  // Prefer a runner that is already exiting, then one that the new instance replaces, then an idle
  // one.
  const auto get_eviction_order = [&](const Instance& candidate) {
    return std::tuple(candidate.state == Instance::State::ready, !candidate.is_draining(),
                      !new_instance.can_serve(candidate.spec), candidate.lease_count > 0,
                      candidate.used_at);
  };
  std::shared_ptr<Instance> victim;
  for (const auto& other : instances_) {
    const bool eviction_helps = any_eviction_helps || (required.needs_more_gpu_memory &&
                                                       other->status.footprint.gpu_bytes > 0);
    if (other.get() == &new_instance || !eviction_helps) continue;
    if (!victim || get_eviction_order(*other) < get_eviction_order(*victim)) victim = other;
  }
  return victim;
}

void Pool::run_expiry_timer(const std::stop_token& stop) {
  Lock lock(mutex_);
  while (!stop.stop_requested()) {
    Clock::time_point next = make_deadline(std::chrono::hours(24));
    for (const auto& instance : instances_) {
      if (instance->is_idle()) next = std::min(next, instance->status.expires);
    }
    const uint64_t seen_change_count = change_count_;
    if (!changed_.wait_until(lock, stop, next, [&] { return change_count_ != seen_change_count; }))
      schedule();
  }
}

}  // namespace temper::server
