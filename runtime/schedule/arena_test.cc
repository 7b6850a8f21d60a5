#include "runtime/schedule/arena.h"

#include <gtest/gtest.h>

#include <map>

#include "runtime/base/random.h"

namespace temper {
namespace {

LiveRanges make_random_live_ranges(uint64_t seed, size_t buffer_count, size_t max_live_count) {
  Random random(seed);
  LiveRanges live_ranges;
  std::vector<LiveRangeIndex> live;
  while (live_ranges.get_sizes().size() < buffer_count || !live.empty()) {
    if (live_ranges.get_sizes().size() < buffer_count &&
        random.next_below(max_live_count) >= live.size()) {
      live.push_back(live_ranges.record_allocation(
          64 * (1 + random.next_below(uint64_t{1} << random.next_below(12)))));
    } else {
      std::swap(live[random.next_below(live.size())], live.back());
      live_ranges.record_free(live.back());
      live.pop_back();
    }
  }
  return live_ranges;
}

void expect_disjoint(const LiveRanges& live_ranges, const OffsetAssignment& assignment) {
  std::map<uint64_t, uint64_t> occupied{{assignment.bytes, assignment.bytes}};
  for (const LiveRanges::Event event : live_ranges.get_events()) {
    const uint64_t begin = assignment.offsets[event.index];
    if (event.is_allocation == 0) {
      occupied.erase(begin);
      continue;
    }
    const uint64_t end = begin + live_ranges.get_sizes()[event.index];
    const auto above = occupied.lower_bound(begin);
    ASSERT_EQ(begin % 64, 0U);
    ASSERT_TRUE(above != occupied.end() && end <= above->first);
    ASSERT_TRUE(above == occupied.begin() || std::prev(above)->second <= begin);
    occupied.emplace(begin, end);
  }
}

TEST(Arena, OverlappingLiveRangesGetDisjointMemory) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const LiveRanges live_ranges = make_random_live_ranges(seed, 400, size_t{2} << seed % 8);
    expect_disjoint(live_ranges, assign_offsets_in_time_order(live_ranges));
    expect_disjoint(live_ranges, assign_offsets_largest_first(live_ranges, 1 + seed % 3));
  }
}

TEST(Arena, SizeIsCloseToPeakLiveBytes) {
  std::vector<double> ratios;
  for (uint64_t seed = 0; seed < 21; ++seed) {
    const LiveRanges live_ranges = make_random_live_ranges(seed, 500, size_t{8} << seed % 5);
    ratios.push_back(static_cast<double>(assign_offsets(live_ranges).bytes) /
                     static_cast<double>(live_ranges.get_peak_bytes()));
  }
  std::ranges::sort(ratios);
  EXPECT_GE(ratios.front(), 1.0);
  EXPECT_LE(ratios[ratios.size() / 2], 1.08);
}

TEST(Arena, ReusesAnyNumberOfFreeRanges) {
  constexpr LiveRangeIndex kBufferCount = 100'000;
  LiveRanges live_ranges;
  for (LiveRangeIndex buffer = 0; buffer < kBufferCount; ++buffer)
    live_ranges.record_allocation(64);
  for (LiveRangeIndex buffer = 0; buffer < kBufferCount; buffer += 2)
    live_ranges.record_free(buffer);
  for (LiveRangeIndex buffer = 0; buffer < kBufferCount; buffer += 2)
    live_ranges.record_free(live_ranges.record_allocation(64));
  for (LiveRangeIndex buffer = 1; buffer < kBufferCount; buffer += 2)
    live_ranges.record_free(buffer);
  const OffsetAssignment assignment = assign_offsets(live_ranges);
  EXPECT_EQ(assignment.bytes, uint64_t{64} * kBufferCount);
  expect_disjoint(live_ranges, assignment);
}

TEST(Arena, PeakSaturatesOnOverflow) {
  LiveRanges live_ranges;
  for (int count = 0; count < 300; ++count) live_ranges.record_allocation(uint64_t{1} << 56);
  EXPECT_EQ(live_ranges.get_peak_bytes(), UINT64_MAX);
}

}  // namespace
}  // namespace temper
