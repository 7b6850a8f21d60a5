#include "runtime/gpu/sim/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace temper::gpu::sim {
namespace {

constexpr uint64_t kDeviceBit = uint64_t{1} << 63;
constexpr uint64_t kOffsetMask = (uint64_t{1} << SimulatedMemory::kOffsetBits) - 1;
constexpr size_t kMinMappingBytes = 512 * kKiB;
constexpr uint32_t kQuarantinedSlotCount = 64;
constexpr uint64_t kMaxUnpagedBytes = 64 * kKiB;

uint64_t get_slot(const void* address) {
  return (std::bit_cast<uint64_t>(address) ^ kDeviceBit) >> SimulatedMemory::kOffsetBits;
}

uint64_t get_offset(const void* address) { return std::bit_cast<uint64_t>(address) & kOffsetMask; }

}  // namespace

ZeroedBuffer::ZeroedBuffer(size_t bytes) {
  void* memory = bytes < kMinMappingBytes
                     ? std::calloc(bytes, 1)
                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == nullptr || memory == MAP_FAILED) {
    fail(ErrorCode::out_of_memory, "the host cannot allocate {} of simulated memory",
         format_bytes(bytes));
  }
  memory_ = {memory, {bytes}};
}

void ZeroedBuffer::Deleter::operator()(void* memory) const noexcept {
  if (bytes < kMinMappingBytes) {
    std::free(memory);
  } else {
    munmap(memory, bytes);
  }
}

std::byte* SimulatedMemory::allocate(int ordinal, size_t bytes) {
  if (bytes > kMaxAllocationBytes) {
    fail(ErrorCode::out_of_memory, "a simulated allocation is limited to {}",
         format_bytes(kMaxAllocationBytes));
  }
  uint64_t slot = slots_.size();
  if (free_count_ > kQuarantinedSlotCount) {
    slot = first_free_;
    first_free_ = slots_[slot].next_free;
    --free_count_;
  } else if (slot < kDeviceBit >> kOffsetBits) {
    slots_.emplace_back();
  } else {
    fail(ErrorCode::out_of_memory, "the simulator supports at most {} allocations", slot);
  }
  slots_[slot] = {.size = bytes, .ordinal = ordinal};
  return std::bit_cast<std::byte*>(kDeviceBit | slot << kOffsetBits);
}

void SimulatedMemory::release(std::byte* address) noexcept {
  const auto slot = static_cast<uint32_t>(get_slot(address));
  slots_[slot] = {};
  (free_count_++ == 0 ? first_free_ : slots_[last_free_].next_free) = slot;
  last_free_ = slot;
}

SimulatedMemory::Allocation& SimulatedMemory::find_allocation(int ordinal, const void* address,
                                                              size_t bytes) {
  if (get_slot(address) >= slots_.size())
    fail(ErrorCode::internal, "{} is not a device address", address);
  Allocation& allocation = slots_[get_slot(address)];
  if (get_offset(address) + bytes > allocation.size) {
    if (allocation.size == 0)
      fail(ErrorCode::internal, "out of bounds: the memory has been released");
    fail(ErrorCode::internal, "out of bounds: {} bytes at offset {} of an allocation of {}", bytes,
         get_offset(address), allocation.size);
  }
  if (allocation.ordinal != ordinal) {
    fail(ErrorCode::internal, "the memory belongs to GPU {}, not to GPU {}", allocation.ordinal,
         ordinal);
  }
  if (!allocation.data) {
    allocation.written = ZeroedBuffer(divide_rounding_up(allocation.size, 64) * sizeof(uint64_t));
    if (allocation.size <= kMaxUnpagedBytes) {
      allocation.shadow_words =
          ZeroedBuffer(divide_rounding_up(allocation.size, 4) * sizeof(ShadowWord));
    } else {
      allocation.paged_shadow = std::make_unique<PagedShadowMemory>();
    }
    allocation.data = ZeroedBuffer(allocation.size);
  }
  return allocation;
}

inline void SimulatedMemory::record_access(const AccessContext& accessor,
                                           const Allocation& allocation, const void* address,
                                           size_t bytes, Access access) {
  if (!accessor.detects_races) return;
  if (allocation.shadow_words) {
    return record_word_accesses(accessor, allocation.shadow_words.get_data<ShadowWord>(), 0,
                                get_offset(address), bytes, access);
  }
  compact_finished_blocks(accessor, get_slot(address));
  allocation.paged_shadow->record_access(accessor, get_offset(address), bytes, access);
}

void SimulatedMemory::compact_finished_blocks(const AccessContext& accessor,
                                              uint64_t accessed_slot) {
  if (std::exchange(block_start_, accessor.block_start) != accessor.block_start) {
    for (const uint64_t slot : slots_to_compact_) {
      if (slots_[slot].paged_shadow) slots_[slot].paged_shadow->compact_pages();
    }
    slots_to_compact_.clear();
  }
  if (std::ranges::find(slots_to_compact_, accessed_slot) == slots_to_compact_.end())
    slots_to_compact_.push_back(accessed_slot);
}

[[gnu::flatten]] std::byte* SimulatedMemory::access_bytes(const AccessContext& accessor,
                                                          int ordinal, const void* address,
                                                          size_t bytes, Access access) {
  Allocation& allocation = find_allocation(ordinal, address, bytes);
  const uint64_t offset = get_offset(address);
  record_access(accessor, allocation, address, bytes, access);
  for_each_group<64>(offset, bytes, [&](uint64_t index, uint64_t mask) {
    uint64_t& written = allocation.written.get_data<uint64_t>()[index];
    if (access == Access::write) {
      written |= mask;
    } else if ((mask & ~written) != 0) {
      fail(ErrorCode::internal, "a read of unwritten memory, at offset {} of an allocation of {}",
           index * 64 + std::countr_zero(mask & ~written), allocation.size);
    }
  });
  return allocation.data.get_data<std::byte>() + offset;
}

void SimulatedMemory::download(const AccessContext& accessor, int ordinal, std::byte* destination,
                               const std::byte* source, size_t bytes) {
  Allocation& allocation = find_allocation(ordinal, source, bytes);
  const uint64_t offset = get_offset(source);
  record_access(accessor, allocation, source, bytes, Access::read);
  std::memcpy(destination, allocation.data.get_data<std::byte>() + offset, bytes);
  for_each_group<64>(offset, bytes, [&](uint64_t index, uint64_t mask) {
    for (mask &= ~allocation.written.get_data<uint64_t>()[index]; mask != 0; mask &= mask - 1) {
      destination[index * 64 + std::countr_zero(mask) - offset] = std::byte{0xff};
    }
  });
}

}  // namespace temper::gpu::sim
