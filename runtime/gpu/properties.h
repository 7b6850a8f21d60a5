// The device properties that a driver reports. They are untrusted until `detect_features` validates
// them.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/gpu/capability.h"

namespace temper::gpu {

struct Properties {
  std::string model;  // "NVIDIA GeForce GTX 1660"
  Capability capability;
  Capability compiled_capability;  // The PTX target that the loaded kernels were compiled for.
  uint64_t memory_bytes = 0;
  int64_t max_shared_bytes = 0;  // The opt-in limit per block.
  int64_t multiprocessor_count = 0;
  int64_t warp_size = 0;
  int64_t threads_per_block = 0;
};

}  // namespace temper::gpu
