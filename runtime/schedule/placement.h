// Assigns each node to a device, and emits the steps that compute it and transfer its inputs.
#pragma once

#include <vector>

#include "runtime/schedule/planning.h"

namespace temper {

struct PlacementPolicy {
  // By device: an unpinned node is placed on a GPU only if the live bytes there stay within this.
  std::vector<uint64_t> memory_limits;
  bool overlap_copies = true;
};

struct PlacedGraph {
  Plan plan;  // Without live ranges, offsets or footprints.
  // By device: the peak live bytes at the steps of unpinned nodes.
  std::vector<uint64_t> peak_unpinned_bytes;
};

// Places an unpinned node on the GPU of its most recent input that is on a GPU, or else on the GPU
// of the previous node. If that GPU is full it tries the following GPUs, and finally the host.
PlacedGraph place_and_split(const PlanRequest& request, const Analysis& analysis,
                            const PlacementPolicy& policy, NodeTable& table);

}  // namespace temper
