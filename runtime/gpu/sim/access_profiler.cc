#include "runtime/gpu/sim/access_profiler.h"

#include <algorithm>
#include <bit>
#include <set>
#include <span>

#include "runtime/gpu/sim/memory.h"

namespace temper::gpu::sim {
namespace {

using kernels::kWarpSize;
using LaneAddresses = std::span<const std::vector<uint64_t>>;

constexpr uint64_t kSectorBytes = 32;
constexpr uint64_t kBankCount = 32;

uint64_t get_allocation_id(const void* address) {
  return std::bit_cast<uint64_t>(address) >> SimulatedMemory::kOffsetBits;
}

// Returns the indices of the aligned units of `unit_bytes` that access `index` of `lanes` covers.
std::set<uint64_t> get_units(LaneAddresses lanes, size_t index, uint64_t bytes,
                             uint64_t unit_bytes) {
  std::set<uint64_t> units;
  for (const std::vector<uint64_t>& addresses : lanes) {
    if (index >= addresses.size()) continue;
    const uint64_t last_unit = (addresses[index] + bytes - 1) / unit_bytes;
    for (uint64_t unit = addresses[index] / unit_bytes; unit <= last_unit; ++unit) {
      units.insert(unit);
    }
  }
  return units;
}

// A warp's access is served in phases of 128 bytes: all lanes, half warps or quarter warps. A phase
// takes one pass for each distinct word in its most used bank.
uint64_t count_bank_conflicts(LaneAddresses lanes, size_t index, uint64_t bytes) {
  const size_t lanes_per_phase = 4 * kBankCount / std::bit_ceil(std::min<uint64_t>(bytes, 16));
  uint64_t conflict_count = 0;
  for (size_t first = 0; first < lanes.size(); first += lanes_per_phase) {
    std::array<uint64_t, kBankCount> word_counts{};
    for (const uint64_t word : get_units(lanes.subspan(first, lanes_per_phase), index, bytes, 4)) {
      ++word_counts[word % kBankCount];
    }
    conflict_count += std::max<uint64_t>(std::ranges::max(word_counts), 1) - 1;
  }
  return conflict_count;
}

}  // namespace

void AccessProfiler::record_global_load(int thread, const void* address, size_t bytes,
                                        size_t width) {
  const uint64_t slot = get_allocation_id(address);
  LoadCounters& counters = counters_by_slot_[slot];
  counters.requested_bytes += bytes;
  if (width < 8) counters.narrow_bytes += bytes;
  addresses_by_lane_[{Kind::global_load, thread / kWarpSize, slot, bytes}][thread % kWarpSize]
      .push_back(std::bit_cast<uint64_t>(address));
}

void AccessProfiler::record_shared_access(int thread, int array_offset, int offset, int bytes,
                                          bool is_write) {
  const Key key{is_write ? Kind::shared_store : Kind::shared_load, thread / kWarpSize,
                static_cast<uint64_t>(array_offset), static_cast<uint64_t>(bytes)};
  addresses_by_lane_[key][thread % kWarpSize].push_back(offset);
}

void AccessProfiler::finish_block() {
  for (const auto& [key, lanes] : addresses_by_lane_) {
    size_t instruction_count = 0;
    for (const auto& lane : lanes) instruction_count = std::max(instruction_count, lane.size());
    for (size_t index = 0; index < instruction_count; ++index) {
      if (key.kind == Kind::global_load) {
        counters_by_slot_[key.array].sector_bytes +=
            kSectorBytes * get_units(lanes, index, key.bytes, kSectorBytes).size();
      } else {
        bank_conflict_count_ += count_bank_conflicts(lanes, index, key.bytes);
      }
    }
  }
  addresses_by_lane_.clear();
}

LoadCounters AccessProfiler::get_load_counters(const void* address) const {
  const auto found = counters_by_slot_.find(get_allocation_id(address));
  return found == counters_by_slot_.end() ? LoadCounters{} : found->second;
}

}  // namespace temper::gpu::sim
