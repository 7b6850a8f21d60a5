#include <boost/unordered/unordered_flat_map.hpp>
#include <functional>
#include <numeric>

#include "runtime/schedule/arena.h"
#include "runtime/schedule/planning.h"

namespace temper {
namespace {

// Returns buffer indices by decreasing size, then in allocation order. A counting sort, because
// sizes repeat.
std::vector<LiveRangeIndex> sort_largest_first(std::span<const uint64_t> sizes) {
  boost::unordered_flat_map<uint64_t, uint32_t> positions;
  for (const uint64_t size : sizes) ++positions[size];
  std::vector<uint64_t> distinct;
  distinct.reserve(positions.size());
  for (const auto& [size, count] : positions) distinct.push_back(size);
  std::ranges::sort(distinct, std::greater());
  uint32_t next = 0;
  for (const uint64_t size : distinct) next += std::exchange(positions[size], next);
  std::vector<LiveRangeIndex> order(sizes.size());
  for (LiveRangeIndex buffer = 0; buffer < sizes.size(); ++buffer) {
    order[positions[sizes[buffer]]++] = buffer;
  }
  return order;
}

// For each buffer, the buffers that precede it in `order` and whose live ranges overlap its own.
class InterferenceGraph {
 public:
  InterferenceGraph(const LiveRanges& live_ranges, std::span<const LiveRangeIndex> order)
      : ends_(order.size()), buffers_(live_ranges.get_overlap_count()) {
    std::vector<uint32_t> ranks(order.size());
    for (uint32_t rank = 0; rank < order.size(); ++rank) ranks[order[rank]] = rank;
    for_each_overlap(live_ranges, ranks,
                     [&](LiveRangeIndex later, LiveRangeIndex) { ++ends_[later]; });
    std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), uint64_t{0});
    for_each_overlap(live_ranges, ranks, [&](LiveRangeIndex later, LiveRangeIndex earlier) {
      buffers_[ends_[later]++] = earlier;
    });
  }

  std::span<const LiveRangeIndex> get_neighbors(LiveRangeIndex buffer) const {
    return {buffers_.data() + (buffer == 0 ? 0 : ends_[buffer - 1]),
            buffers_.data() + ends_[buffer]};
  }

 private:
  template <class Visit>
  static void for_each_overlap(const LiveRanges& live_ranges, std::span<const uint32_t> ranks,
                               Visit visit) {
    // Each entry is (rank << 32 | buffer), so the larger of two is the later in the order.
    std::vector<uint64_t> live;
    for (const LiveRanges::Event event : live_ranges.get_events()) {
      const uint64_t key = uint64_t{ranks[event.index]} << 32 | event.index;
      if (event.is_allocation == 0) {
        const uint64_t last = live.back();
        live.pop_back();
        for (uint64_t& other : live) other = other == key ? last : other;
        continue;
      }
      for (const uint64_t other : live) {
        visit(static_cast<LiveRangeIndex>(std::max(key, other)),
              static_cast<LiveRangeIndex>(std::min(key, other)));
      }
      live.push_back(key);
    }
  }

  std::vector<uint64_t> ends_;
  std::vector<LiveRangeIndex> buffers_;
};

struct OccupiedRange {
  uint64_t begin;
  uint64_t end;
};

// Returns the lowest offset at which `bytes` overlap no range of `occupied`. Skipping an
// overlapping range never skips a free offset, so the ranges may be in any order. Sorted ranges
// need one pass, but for few ranges several passes are cheaper than sorting.
uint64_t find_lowest_free_offset(std::span<OccupiedRange> occupied, uint64_t bytes) {
  constexpr size_t kMaxUnsortedCount = 24;
  if (occupied.size() > kMaxUnsortedCount) std::ranges::sort(occupied, {}, &OccupiedRange::begin);
  uint64_t offset = 0;
  for (uint64_t previous_offset = 1; previous_offset != offset;) {
    previous_offset = offset;
    for (const OccupiedRange& range : occupied) {
      offset = std::max(offset, range.end * uint64_t{range.begin < offset + bytes});
    }
  }
  return offset;
}

OffsetAssignment assign_offsets_in_order(const LiveRanges& live_ranges,
                                         std::span<const LiveRangeIndex> order) {
  const auto sizes = live_ranges.get_sizes();
  const InterferenceGraph interference(live_ranges, order);
  OffsetAssignment assignment{std::vector<uint64_t>(order.size())};
  std::vector<uint64_t>& offsets = assignment.offsets;
  std::vector<OccupiedRange> occupied;
  for (const LiveRangeIndex buffer : order) {
    const auto others = interference.get_neighbors(buffer);
    if (occupied.size() < others.size()) occupied.resize(others.size());
    std::ranges::transform(others, occupied.begin(), [&](LiveRangeIndex other) {
      return OccupiedRange{offsets[other], offsets[other] + sizes[other]};
    });
    offsets[buffer] = find_lowest_free_offset({occupied.data(), others.size()}, sizes[buffer]);
    assignment.bytes = std::max(assignment.bytes, offsets[buffer] + sizes[buffer]);
    // Stop before the next sum could overflow.
    if (assignment.bytes > UINT64_MAX / 2) return {std::move(offsets), UINT64_MAX};
  }
  return assignment;
}

}  // namespace

OffsetAssignment assign_offsets_largest_first(const LiveRanges& live_ranges, uint64_t round_count) {
  const auto sizes = live_ranges.get_sizes();
  OffsetAssignment best = assign_offsets_in_order(live_ranges, sort_largest_first(sizes));
  if (round_count == 1) return best;
  std::vector<uint64_t> priorities(sizes.begin(), sizes.end());
  OffsetAssignment latest = best;
  while (--round_count > 0 && best.bytes > get_target_arena_bytes(live_ranges)) {
    for (LiveRangeIndex buffer = 0; buffer < sizes.size(); ++buffer) {
      if (add_saturating(latest.offsets[buffer], sizes[buffer]) > live_ranges.get_peak_bytes()) {
        priorities[buffer] = add_saturating(priorities[buffer], priorities[buffer] / 2 + 1);
      }
    }
    latest = assign_offsets_in_order(live_ranges, sort_largest_first(priorities));
    if (latest.bytes < best.bytes) best = latest;
  }
  return best;
}

}  // namespace temper
