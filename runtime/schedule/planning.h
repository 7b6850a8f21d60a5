// Declarations shared by the planning stages.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/graph/analysis.h"
#include "runtime/graph/limits.h"
#include "runtime/schedule/plan.h"

namespace temper {

// All inputs of planning.
struct PlanRequest {
  const Graph& graph;
  std::span<Device* const> devices;
  std::span<const uint64_t> budgets;  // By device.
  Precision f32_default;
  Limits limits;
};

inline constexpr BufferIndex kNoBuffer = UINT32_MAX;

// The planner's per-node state. It is reused across plans only to avoid reallocation: its size
// always comes from the current graph, never from an estimate.
class NodeTable {
 public:
  struct Entry {
    BufferIndex buffer = kNoBuffer;  // The first buffer with the node's value.
    uint32_t remaining_read_count = 0;
  };

  void reserve(uint64_t node_count) { entries_.reserve(node_count); }
  void reset(size_t node_count);

  Entry& operator[](NodeId node) { return entries_[to_index(node)]; }
  const Entry& operator[](NodeId node) const { return entries_[to_index(node)]; }

 private:
  std::vector<Entry> entries_;
};

// Returns the device of a pinned node or of a persistent tensor.
constexpr DeviceIndex resolve_pin(Pin pin, size_t device_count) {
  if (pin == Pin::host || device_count == 1) return kHost;
  return pin == Pin::none
             ? 1
             : 1 + static_cast<DeviceIndex>(static_cast<size_t>(pin) % (device_count - 1));
}

// Saturates at UINT64_MAX, which exceeds the memory of any device.
constexpr uint64_t add_saturating(uint64_t left, uint64_t right) {
  return left > UINT64_MAX - right ? UINT64_MAX : left + right;
}

constexpr uint64_t align_up(uint64_t bytes, uint64_t alignment) {
  return (bytes + alignment - 1) & ~(alignment - 1);
}

// validate -> place -> split -> plan memory -> check capacity.
Plan make_plan(const PlanRequest& request, NodeTable& table);

}  // namespace temper
