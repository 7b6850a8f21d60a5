// Plans graphs for a set of devices, and runs the plans.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/graph/device.h"
#include "runtime/graph/graph.h"
#include "runtime/graph/limits.h"
#include "runtime/schedule/plan.h"
#include "runtime/schedule/run.h"

namespace temper {

struct SchedulerOptions {
  // The node count for which tables are preallocated. It is not a limit.
  uint64_t reserve_nodes = 0;
  Limits limits;
  // The precision of dots that specify none. If unset, each plan reads TEMPER_F32_DEFAULT, which
  // defaults to IEEE.
  std::optional<Precision> f32_default;
  uint64_t plan_cache_bytes = uint64_t{64} << 20;
};

// Thread-safe. After any error except `device_lost`, it remains fully usable.
class Scheduler {
 public:
  // `devices` lists the host and then the GPUs. They must outlive the scheduler.
  explicit Scheduler(std::span<Device* const> devices, const SchedulerOptions& options = {});
  ~Scheduler();

  // Validates, places and splits `graph` and plans its memory, within the devices' free memory, so
  // create persistent tensors first. Throws `invalid_graph`, `limit_exceeded` or `out_of_memory`.
  std::shared_ptr<const Plan> plan(const Graph& graph);

  // Plans `graph` against `budgets` (bytes per device) without allocating device memory, and
  // returns each device's footprint. Throws as plan() does.
  std::vector<DeviceFootprint> dry_run(const Graph& graph, std::span<const uint64_t> budgets);

  // Allocates the plan's memory now, so that runs of it and of smaller plans need none.
  void reserve(const Plan& plan);

  // Returns when all work has ended. The plan may be another scheduler's, if their devices differ
  // only in memory.
  void run(const Plan& plan, const Bindings& bindings, const RunOptions& options = {});

  // Frees the device memory and streams that are cached between runs.
  void release_idle_memory();

  // Returns the device on which a `weights` or `state` node with `pin` must be stored. Pin::none
  // selects the first GPU.
  Device& get_owning_device(Pin pin) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace temper
