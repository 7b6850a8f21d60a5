// The device memory of the simulated machine. Not thread-safe.
//
// A device address encodes an allocation slot and an offset, with the top bit set. Dereferencing
// one on the host therefore faults, and a kernel cannot overrun one allocation into the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/gpu/sim/global_shadow_memory.h"

namespace temper::gpu::sim {

// A zero-initialized buffer that uses host memory only where it is accessed. Throws
// `out_of_memory`.
class ZeroedBuffer {
 public:
  ZeroedBuffer() = default;
  explicit ZeroedBuffer(size_t bytes);

  template <class T>
  T* get_data() const {
    return static_cast<T*>(memory_.get());
  }
  explicit operator bool() const { return memory_ != nullptr; }

 private:
  struct Deleter {
    size_t bytes;
    void operator()(void* memory) const noexcept;
  };
  std::unique_ptr<void, Deleter> memory_;
};

class SimulatedMemory {
 public:
  static constexpr int kOffsetBits = 39;
  static constexpr uint64_t kMaxAllocationBytes = uint64_t{1} << (kOffsetBits - 1);

  std::byte* allocate(int ordinal, size_t bytes);
  void release(std::byte* address) noexcept;

  // Returns a host pointer to `bytes` at `address` on GPU `ordinal`, for one access. Throws
  // `internal` if the range is not within one allocation of that GPU, if a read includes unwritten
  // bytes, or on a data race.
  std::byte* access_bytes(const AccessContext& accessor, int ordinal, const void* address,
                          size_t bytes, Access access);
  // Throws `internal` unless `bytes` at `address` are within one allocation of GPU `ordinal`.
  void check_range(int ordinal, const void* address, size_t bytes) {
    find_allocation(ordinal, address, bytes);
  }
  // Copies to the host. Unwritten bytes are allowed and are returned as 0xff.
  void download(const AccessContext& accessor, int ordinal, std::byte* destination,
                const std::byte* source, size_t bytes);

 private:
  struct Allocation {
    uint64_t size = 0;  // 0 for a free slot.
    int ordinal = 0;
    uint32_t next_free = 0;
    ZeroedBuffer data;
    ZeroedBuffer written;       // One bit for each byte.
    ZeroedBuffer shadow_words;  // Used for small allocations.
    std::unique_ptr<PagedShadowMemory> paged_shadow;
  };

  Allocation& find_allocation(int ordinal, const void* address, size_t bytes);
  void record_access(const AccessContext& accessor, const Allocation& allocation,
                     const void* address, size_t bytes, Access access);
  void compact_finished_blocks(const AccessContext& accessor, uint64_t accessed_slot);

  std::vector<Allocation> slots_;
  // Free slots are quarantined and reused oldest first, so that a stale address stays invalid.
  uint32_t first_free_ = 0;
  uint32_t last_free_ = 0;
  uint32_t free_count_ = 0;
  // The paged slots that the current block has accessed, and the block's start time.
  std::vector<uint64_t> slots_to_compact_;
  uint64_t block_start_ = 0;
};

}  // namespace temper::gpu::sim
