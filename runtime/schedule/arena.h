// Assigns arena offsets to buffers with known live ranges.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace temper {

using LiveRangeIndex = uint32_t;

// The allocation and free events of an arena's buffers. Buffers are indexed in allocation order.
class LiveRanges {
 public:
  struct Event {
    LiveRangeIndex index : 31;
    uint32_t is_allocation : 1;
  };

  // `bytes` must not be 0.
  LiveRangeIndex record_allocation(uint64_t bytes) {
    const auto index = static_cast<LiveRangeIndex>(sizes_.size());
    sizes_.push_back(bytes);
    events_.push_back({index, 1});
    overlap_count_ += live_count_++;
    live_bytes_ += bytes;
    peak_bytes_ = live_bytes_ < bytes ? UINT64_MAX : std::max(peak_bytes_, live_bytes_);
    return index;
  }

  void record_free(LiveRangeIndex index) {
    events_.push_back({index, 0});
    --live_count_;
    live_bytes_ -= sizes_[index];
  }

  std::span<const uint64_t> get_sizes() const { return sizes_; }
  std::span<const Event> get_events() const { return events_; }
  // Returns the peak of the live bytes, a lower bound on the arena size; UINT64_MAX on overflow.
  uint64_t get_peak_bytes() const { return peak_bytes_; }
  // Returns the number of pairs of buffers whose live ranges overlap.
  uint64_t get_overlap_count() const { return overlap_count_; }

 private:
  std::vector<uint64_t> sizes_;
  std::vector<Event> events_;
  uint64_t live_count_ = 0;
  uint64_t overlap_count_ = 0;
  uint64_t live_bytes_ = 0;
  uint64_t peak_bytes_ = 0;
};

struct OffsetAssignment {
  std::vector<uint64_t> offsets;  // By buffer. Each is a sum of sizes, so it keeps their alignment.
  uint64_t bytes = 0;             // The arena size; UINT64_MAX on overflow.
};

// Returns the smaller result of the two algorithms below, within a work budget. Time and memory are
// linear in the buffer count.
OffsetAssignment assign_offsets(const LiveRanges& live_ranges);

// Simulates an allocator, in constant time per event. If the arena exceeds `max_bytes`, it stops
// and reports overflow.
OffsetAssignment assign_offsets_in_time_order(const LiveRanges& live_ranges,
                                              uint64_t max_bytes = UINT64_MAX - 1);

// Greedy by size: places each buffer at the lowest offset that is free for its entire live range.
// Each further round raises the priority of buffers that ended above the peak. A round's cost is
// proportional to the overlap count.
OffsetAssignment assign_offsets_largest_first(const LiveRanges& live_ranges, uint64_t round_count);

// Returns the arena size at which the search stops: within 1/256 of the peak.
inline uint64_t get_target_arena_bytes(const LiveRanges& live_ranges) {
  return live_ranges.get_peak_bytes() + live_ranges.get_peak_bytes() / 256;
}

}  // namespace temper
