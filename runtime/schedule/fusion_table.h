// Requests a kernel from a device once for each distinct match of the fusion pattern.
#pragma once

#include <boost/container_hash/hash.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <vector>

#include "runtime/schedule/fusion_matcher.h"
#include "runtime/schedule/launch_table.h"

namespace temper {

class FusionTable {
 public:
  FusionTable(const PlanRequest& request, const Analysis& analysis, const NodeTable& table,
              const LaunchTable& launches, Plan& plan)
      : request_(request), analysis_(analysis), table_(table), launches_(launches), plan_(plan) {}

  // Returns the index in Plan::fused_launches for the longest prefix of `match` that `device` has a
  // kernel for. No node of `match` may have been placed.
  std::optional<uint32_t> find_launch_index(const FusionMatch& match, DeviceIndex device);

 private:
  bool has_reader_outside(const MatchedNode& node) const;
  std::optional<uint32_t> create_launch(const FusionMatch& match, DeviceIndex device);

  const PlanRequest& request_;
  const Analysis& analysis_;
  const NodeTable& table_;
  const LaunchTable& launches_;
  Plan& plan_;
  std::vector<uint64_t> key_;  // The device, and all that describes each matched node.
  boost::unordered_flat_map<std::vector<uint64_t>, std::optional<uint32_t>> launch_indices_;
};

}  // namespace temper
