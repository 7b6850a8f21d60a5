#include "runtime/schedule/scheduler.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "runtime/base/error.h"
#include "runtime/schedule/executor.h"
#include "runtime/schedule/plan_cache.h"
#include "runtime/schedule/planning.h"

namespace temper {
namespace {

Precision read_f32_default_from_environment() {
  const char* text = std::getenv("TEMPER_F32_DEFAULT");
  if (text == nullptr || *text == '\0') return Precision::ieee;
  const auto precision = parse_precision(text);
  if (!precision) {
    fail(ErrorCode::invalid_argument,
         "TEMPER_F32_DEFAULT is '{}', but must be ieee, tf32 or tf32x3", text);
  }
  return *precision;
}

}  // namespace

struct Scheduler::State {
  State(std::span<Device* const> all_devices, const SchedulerOptions& scheduler_options)
      : devices(all_devices.begin(), all_devices.end()), options(scheduler_options) {
    if (devices.empty()) fail(ErrorCode::invalid_argument, "a scheduler needs the host device");
    table.reserve(std::min({options.reserve_nodes, options.limits.nodes, Limits::kMaxNodeLimit}));
  }

  Precision get_f32_default() const {
    return options.f32_default ? *options.f32_default : read_f32_default_from_environment();
  }

  Plan create_plan(const Graph& graph, Precision precision, std::vector<uint64_t> budgets) {
    // UINT64_MAX represents an overflowed size, so it must exceed every budget.
    for (uint64_t& budget : budgets) budget = std::min(budget, UINT64_MAX / 2);
    const PlanRequest request{graph, devices, budgets, precision, options.limits};
    // If another thread is using the shared table, use a local one instead of waiting.
    const std::unique_lock lock(table_mutex, std::try_to_lock);
    NodeTable local_table;
    return make_plan(request, lock.owns_lock() ? table : local_table);
  }

  void check_device_count(size_t count, std::string_view what) const {
    if (count != devices.size()) {
      fail(ErrorCode::invalid_argument, "{} for {} devices, but the scheduler has {}", what, count,
           devices.size());
    }
  }

  const std::vector<Device*> devices;
  const SchedulerOptions options;
  PlanCache cache{options.plan_cache_bytes};
  RunPool pool{devices};
  std::mutex table_mutex;
  NodeTable table;
};

Scheduler::Scheduler(std::span<Device* const> devices, const SchedulerOptions& options)
    : state_(translate_bad_alloc([&] { return std::make_unique<State>(devices, options); })) {}

Scheduler::~Scheduler() = default;

std::shared_ptr<const Plan> Scheduler::plan(const Graph& graph) {
  return translate_bad_alloc([&] {
    state_->options.limits.check_node_count(graph.size());
    const PlanCache::Key key{graph.compute_fingerprint(), state_->get_f32_default(),
                             state_->pool.get_memory_budgets()};
    std::shared_ptr<const Plan> plan = state_->cache.find(key);
    if (!plan) {
      const auto& [fingerprint, precision, budgets] = key;
      plan = std::make_shared<const Plan>(state_->create_plan(graph, precision, budgets));
      state_->cache.insert(key, plan);
    }
    return plan;
  });
}

std::vector<DeviceFootprint> Scheduler::dry_run(const Graph& graph,
                                                std::span<const uint64_t> budgets) {
  return translate_bad_alloc([&] {
    state_->check_device_count(budgets.size(), "there are budgets");
    return state_->create_plan(graph, state_->get_f32_default(), {budgets.begin(), budgets.end()})
        .footprints;
  });
}

void Scheduler::reserve(const Plan& plan) {
  translate_bad_alloc([&] {
    state_->check_device_count(plan.footprints.size(), "the plan is");
    state_->pool.acquire(plan.footprints, {});
  });
}

void Scheduler::run(const Plan& plan, const Bindings& bindings, const RunOptions& options) {
  translate_bad_alloc([&] {
    state_->check_device_count(plan.footprints.size(), "the plan is");
    const ResolvedBindings resolved_bindings(plan, bindings, state_->devices);
    const auto arenas = options.trace ? std::span<const DeviceFootprint>() : plan.footprints;
    const RunPool::Lease lease = state_->pool.acquire(arenas, options.stop);
    execute_plan(plan, resolved_bindings, lease.get_resources(), options);
  });
}

void Scheduler::release_idle_memory() { state_->pool.release_idle(); }

Device& Scheduler::get_owning_device(Pin pin) const {
  return *state_->devices[resolve_pin(pin, state_->devices.size())];
}

}  // namespace temper
