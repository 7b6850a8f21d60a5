#include "runtime/schedule/arena.h"

namespace temper {
namespace {

// A transformer has about six overlaps per buffer. Small graphs may have far more, and get several
// rounds within a few tens of milliseconds.
constexpr uint64_t kOverlapsPerBuffer = 12;
constexpr uint64_t kSmallWork = uint64_t{1} << 20;
constexpr uint64_t kMaxRounds = 24;

}  // namespace

OffsetAssignment assign_offsets(const LiveRanges& live_ranges) {
  const uint64_t linear_work = kOverlapsPerBuffer * live_ranges.get_sizes().size();
  if (live_ranges.get_overlap_count() > std::max(kSmallWork, linear_work))
    return assign_offsets_in_time_order(live_ranges);
  const uint64_t work = live_ranges.get_overlap_count() + linear_work + 1;
  // On a large graph, abandon the first attempt as soon as it exceeds the target size.
  OffsetAssignment best = work > kSmallWork ? assign_offsets_in_time_order(
                                                  live_ranges, get_target_arena_bytes(live_ranges))
                                            : assign_offsets_in_time_order(live_ranges);
  if (best.bytes <= get_target_arena_bytes(live_ranges)) return best;
  OffsetAssignment other = assign_offsets_largest_first(
      live_ranges, std::clamp<uint64_t>(kSmallWork / work, 1, kMaxRounds));
  if (other.bytes < best.bytes) return other;
  return best;
}

}  // namespace temper
