// Selects a kernel once per node signature and device.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <vector>

#include "runtime/schedule/planning.h"

namespace temper {

class LaunchTable {
 public:
  LaunchTable(const PlanRequest& request, const Analysis& analysis, Plan& plan);

  // Returns the index in Plan::launches for `node` on `device`, creating the entry if necessary.
  uint32_t get_launch_index(NodeId node, DeviceIndex device) {
    CachedLookup& cached = last_lookups_[analysis_.signature_index_by_node[to_index(node)]];
    if (cached.device != device) cached = {device, find_or_create(node, device)};
    return cached.launch;
  }

  KernelRequest make_kernel_request(NodeId node) const;

  // Removes the launches that placement queried but did not use.
  void remove_unused();

 private:
  struct CachedLookup {
    DeviceIndex device = UINT32_MAX;
    uint32_t launch = 0;
  };

  uint32_t find_or_create(NodeId node, DeviceIndex device);

  const PlanRequest& request_;
  const Analysis& analysis_;
  Plan& plan_;
  std::vector<CachedLookup> last_lookups_;  // By signature.
  boost::unordered_flat_map<std::pair<uint32_t, DeviceIndex>, uint32_t> by_signature_and_device_;
};

}  // namespace temper
