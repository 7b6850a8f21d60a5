#include "runtime/schedule/planning.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/units.h"
#include "runtime/schedule/memory_plan.h"
#include "runtime/schedule/placement.h"

namespace temper {
namespace {

// Placement counts live bytes, but an arena also has fragmentation, and unpinned nodes may take
// memory that pinned ones need. So the limit of a GPU that overflows is reduced, by a fraction that
// doubles with each attempt, and the last attempt places only pinned nodes on GPUs.
constexpr int kLastAttempt = 7;

uint64_t reduce_memory_limit(uint64_t used, uint64_t excess, int attempt) {
  const uint64_t reduction = std::max(excess, used >> (kLastAttempt - 1 - attempt));
  return used - std::min(used, reduction);
}

uint64_t sum_arena_bytes(const Plan& plan) {
  uint64_t total = 0;
  for (const DeviceFootprint& footprint : plan.footprints) {
    total = add_saturating(total, footprint.arena_bytes);
  }
  return total;
}

[[noreturn]] void throw_out_of_memory(const PlanRequest& request, const Plan& plan,
                                      DeviceIndex device) {
  request.limits.check_bytes(sum_arena_bytes(plan));
  const Buffer& largest = *std::ranges::max_element(plan.buffers, {}, [&](const Buffer& buffer) {
    return buffer.device == device && buffer.is_in_arena() ? buffer.bytes : 0;
  });
  const uint64_t required = plan.footprints[device].arena_bytes;
  fail(ErrorCode::out_of_memory,
       "{} needs {} ({} bytes) for this graph and has {} ({} bytes); its largest tensor is the {} "
       "of {}. {}",
       request.devices[device]->get_name(), format_bytes(required), required,
       format_bytes(request.budgets[device]), request.budgets[device], format_bytes(largest.bytes),
       request.graph.describe(largest.node),
       device == kHost ? "Use smaller tensors, or devices with more memory"
                       : "Pin fewer nodes to this GPU, or use smaller tensors");
}

void log_plan(const PlanRequest& request, const Plan& plan, int attempt) {
  if (!is_log_enabled(LogLevel::debug)) return;
  log(LogLevel::debug, "plan attempt {}: {} nodes, {} steps, {} buffers, {} kernels, {} of tables",
      attempt + 1, plan.node_count, plan.steps.size(), plan.buffers.size(), plan.launches.size(),
      format_bytes(plan.get_host_bytes()));
  for (DeviceIndex device = 0; device < request.devices.size(); ++device) {
    const DeviceFootprint& footprint = plan.footprints[device];
    log(LogLevel::debug, "  {}: arena {}, at most {} live, {} available",
        request.devices[device]->get_name(), format_bytes(footprint.arena_bytes),
        format_bytes(footprint.peak_live_bytes), format_bytes(request.budgets[device]));
  }
}

}  // namespace

void NodeTable::reset(size_t node_count) {
  log(LogLevel::debug, "node table: {} entries needed, {} reserved{}", node_count,
      entries_.capacity(), node_count > entries_.capacity() ? "; growing" : "");
  entries_.assign(node_count, {});
}

Plan make_plan(const PlanRequest& request, NodeTable& table) {
  request.limits.check_node_count(request.graph.size());
  const Analysis analysis = analyze_graph(request.graph);
  PlacementPolicy policy{{request.budgets.begin(), request.budgets.end()}};
  for (int attempt = 0;; ++attempt) {
    auto [plan, used] = place_and_split(request, analysis, policy, table);
    plan_memory(plan, request.devices, request.budgets);
    log_plan(request, plan, attempt);

    bool fits = true;
    for (DeviceIndex device = 0; device < request.devices.size(); ++device) {
      const uint64_t required = plan.footprints[device].arena_bytes;
      if (required <= request.budgets[device]) continue;
      fits = false;
      const bool could_shrink = (device != kHost && used[device] > 0) ||
                                (policy.overlap_copies && request.devices.size() > 1);
      if (attempt == kLastAttempt || !could_shrink) throw_out_of_memory(request, plan, device);
      // An overlapped copy allocates its destination early, so overlapping is disabled first.
      if (!policy.overlap_copies) {
        policy.memory_limits[device] =
            reduce_memory_limit(used[device], required - request.budgets[device], attempt);
      }
    }
    if (fits) {
      request.limits.check_bytes(sum_arena_bytes(plan));
      plan.names = request.graph.get_names();
      return std::move(plan);
    }
    policy.overlap_copies = false;
    if (attempt + 1 == kLastAttempt) std::ranges::fill(policy.memory_limits, 0);
  }
}

}  // namespace temper
