// Counts what a kernel's memory accesses would cost on a GPU: global sectors, load widths and
// shared-memory bank conflicts.
//
// The simulator runs lanes one at a time, so a warp's instruction is reconstructed afterwards: the
// nth access of each lane with the same width to the same allocation or shared array counts as one
// instruction. That is exact unless lanes of a warp skip different accesses of that kind.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "runtime/gpu/kernels/device_intrinsics.h"

namespace temper::gpu::sim {

struct LoadCounters {
  uint64_t requested_bytes = 0;  // Summed over lanes.
  uint64_t narrow_bytes = 0;     // Those requested by loads of less than 8 bytes.
  uint64_t sector_bytes = 0;     // 32 for each sector that each warp instruction accesses.
};

class AccessProfiler {
 public:
  // Records a load of `bytes` at the device `address` by `thread`. `width` is the size of each of
  // the instructions that it takes.
  void record_global_load(int thread, const void* address, size_t bytes, size_t width);
  // Records an access of `bytes` at `offset` of shared memory, in the array at `array_offset`.
  void record_shared_access(int thread, int array_offset, int offset, int bytes, bool is_write);
  // Adds the accesses since the last call, all of one block, to the counters.
  void finish_block();

  // Returns the counters of loads from the allocation that contains `address`.
  LoadCounters get_load_counters(const void* address) const;
  // Returns the number of extra passes that shared-memory instructions need for bank conflicts.
  uint64_t get_bank_conflict_count() const { return bank_conflict_count_; }

 private:
  enum class Kind : uint8_t { global_load, shared_load, shared_store };

  struct Key {
    Kind kind;
    int warp;
    uint64_t array;  // An allocation's slot, or a shared array's offset.
    uint64_t bytes;

    auto operator<=>(const Key&) const = default;
  };

  std::map<Key, std::array<std::vector<uint64_t>, kernels::kWarpSize>> addresses_by_lane_;
  std::map<uint64_t, LoadCounters> counters_by_slot_;
  uint64_t bank_conflict_count_ = 0;
};

}  // namespace temper::gpu::sim
