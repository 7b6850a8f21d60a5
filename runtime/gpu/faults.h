// The faults that can be injected into real or simulated GPUs.
#pragma once

#include <cstdint>
#include <optional>

namespace temper::gpu {

// Incorrect results for the device property query. The GPU keeps its true limits, and the backend
// must still compute correct results.
struct PropertyOverrides {
  std::optional<int64_t> shared_memory;  // The opt-in limit per block, in bytes.
  std::optional<int64_t> multiprocessor_count;
  std::optional<int64_t> warp_size;
  std::optional<int64_t> threads_per_block;

  bool operator==(const PropertyOverrides&) const = default;
};

// Calls are indexed from 0, across all GPUs of the device set.
struct Faults {
  // The call with this index throws `out_of_memory` and has no effect. A fault during the probe of
  // a peer link only disables that link.
  std::optional<uint64_t> fail_allocation;
  std::optional<uint64_t> fail_launch;
  std::optional<uint64_t> fail_copy;  // Uploads, downloads, peer copies and fills.
  // An index among calls of all three kinds. That call and all later calls on its GPU throw
  // `device_lost`.
  std::optional<uint64_t> lose_device;
  // Peer access is reported as available, but every peer copy writes incorrect bytes.
  bool corrupt_peer_copies = false;
  PropertyOverrides properties;

  bool operator==(const Faults&) const = default;
};

struct DriverCounts {
  // The fault injection points reached so far. A sweep fails each index below these counts in turn.
  uint64_t allocation_count = 0;
  uint64_t launch_count = 0;
  uint64_t copy_count = 0;
  uint64_t fired_fault_count = 0;

  // Device memory, pinned memory and streams not yet released. The backend retains none itself, so
  // these are 0 once every scheduler, stream and persistent tensor is destroyed.
  uint64_t live_allocation_count = 0;
  uint64_t live_bytes = 0;
  uint64_t live_stream_count = 0;

  uint64_t get_call_count() const { return allocation_count + launch_count + copy_count; }
};

}  // namespace temper::gpu
