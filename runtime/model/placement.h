// Assigns tensors to devices. Sizes are exact: each device reports its size for the graph's leaves,
// and a dry run of the planner gives the working memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/model/setup.h"

namespace temper {

struct MemoryRequirement {
  uint64_t weight_bytes = 0;
  uint64_t cache_bytes = 0;
  uint64_t working_bytes = 0;

  uint64_t get_total_bytes() const { return weight_bytes + cache_bytes + working_bytes; }
};

// Returns the memory that `placement` requires on each device. Like choose_placement(), it reads no
// weights and allocates no device memory.
std::vector<MemoryRequirement> compute_memory_requirements(ModelSetup& setup,
                                                           const Placement& placement);
// Returns the size of `leaf` on `device` in bytes, rounded up to the device's alignment.
uint64_t get_allocation_size(const Device& device, const Leaf& leaf);

// Counts of trailing layers.
struct OffloadCounts {
  int64_t layer_count = 0;
  int64_t expert_layer_count = 0;  // Layers with all of their experts on a GPU.

  bool operator==(const OffloadCounts&) const = default;
};

// Places as many trailing layers on GPUs as fit, up to `limits`, and the output too if all layers
// fit. Each GPU gets one contiguous range, and all are filled to about the same fraction of their
// free memory, regardless of their order. Expert matrices, of which a token reads only a few rows,
// get the memory that all other tensors leave. Throws `out_of_memory` if the rest does not fit on
// the host.
Placement choose_placement(ModelSetup& setup, const OffloadCounts& limits);

int64_t count_gpu_layers(const Placement& placement);
OffloadCounts count_offloaded_layers(const ModelConfig& config, const Placement& placement);
// Returns what the options of `setup` allow on GPUs.
OffloadCounts get_offload_limits(const ModelSetup& setup);

struct MemoryPlan {
  Placement placement;
  std::vector<MemoryRequirement> requirements;  // By device.
  int64_t layer_count = 0;
  int64_t gpu_layer_count = 0;
  bool is_offload_complete = true;  // Whether the GPUs hold all that the options allow.
};

// Returns the placement and memory requirements that a Model with these arguments would have now.
MemoryPlan plan_memory(const ModelFile& file, std::span<Device* const> devices,
                       const ModelOptions& options);

// Returns whether the model fits entirely on the GPUs or, without GPUs, on the host.
bool fits_without_spilling(const ModelFile& file, std::span<Device* const> devices,
                           const ModelOptions& options);

}  // namespace temper
