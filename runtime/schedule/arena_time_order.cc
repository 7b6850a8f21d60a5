// A segregated-fit allocator: free ranges are binned by size, and a bitmap finds the first bin that
// is large enough. Adjacent free ranges are coalesced. The number of free ranges is unlimited.
#include <array>
#include <bit>

#include "runtime/schedule/arena.h"
#include "runtime/schedule/planning.h"

namespace temper {
namespace {

class Allocator {
 public:
  using RangeIndex = uint32_t;

  Allocator() { bins_.fill(kNone); }

  RangeIndex allocate(uint64_t bytes) {
    RangeIndex index = find_free(bytes);
    if (index == kNone) return grow(bytes);
    remove_from_bin(index);
    if (ranges_[index].bytes > bytes) {
      const RangeIndex rest =
          insert_after(index, ranges_[index].offset + bytes, ranges_[index].bytes - bytes);
      ranges_[index].bytes = bytes;
      add_to_bin(rest);
    }
    return index;
  }

  void free(RangeIndex index) {
    if (const RangeIndex above = ranges_[index].above; is_free(above)) {
      remove_from_bin(above);
      merge_with_above(index);
    }
    if (const RangeIndex below = ranges_[index].below; is_free(below)) {
      remove_from_bin(below);
      merge_with_above(below);
      index = below;
    }
    add_to_bin(index);
  }

  uint64_t get_offset(RangeIndex index) const { return ranges_[index].offset; }
  uint64_t get_arena_bytes() const { return bytes_; }

 private:
  static constexpr RangeIndex kNone = UINT32_MAX;
  static constexpr uint32_t kInUse = UINT32_MAX;
  static constexpr int kBinBits = 4;  // Sixteen bins for each power of two.
  static constexpr uint32_t kBinCount = 64 << kBinBits;

  struct Range {
    uint64_t offset;
    uint64_t bytes;
    RangeIndex below;
    RangeIndex above;
    RangeIndex previous_in_bin = kNone;
    RangeIndex next_in_bin = kNone;
    uint32_t bin = kInUse;
  };

  static uint32_t get_bin(uint64_t bytes) {
    const int zeros = std::countl_zero(bytes);
    const auto fraction = static_cast<uint32_t>(bytes << zeros << 1 >> (64 - kBinBits));
    return static_cast<uint32_t>(63 - zeros) << kBinBits | fraction;
  }

  bool is_free(RangeIndex index) const { return index != kNone && ranges_[index].bin != kInUse; }

  RangeIndex find_free(uint64_t bytes) const {
    const uint32_t exact_bin = get_bin(bytes);
    if (bins_[exact_bin] != kNone && ranges_[bins_[exact_bin]].bytes >= bytes)
      return bins_[exact_bin];
    uint64_t mask = ~uint64_t{1} << exact_bin % 64;
    for (uint32_t word = exact_bin / 64; word < nonempty_bins_.size(); ++word, mask = UINT64_MAX) {
      if (const uint64_t nonempty = nonempty_bins_[word] & mask; nonempty != 0) {
        return bins_[word * 64 + static_cast<uint32_t>(std::countr_zero(nonempty))];
      }
    }
    return kNone;
  }

  RangeIndex grow(uint64_t bytes) {
    if (is_free(top_) && ranges_[top_].bytes <= bytes) {
      remove_from_bin(top_);
      ranges_[top_].bytes = bytes;
    } else {
      insert_after(top_, bytes_, bytes);
    }
    bytes_ = add_saturating(ranges_[top_].offset, bytes);
    return top_;
  }

  RangeIndex insert_after(RangeIndex below, uint64_t offset, uint64_t bytes) {
    if (unused_indices_.empty()) {
      unused_indices_.push_back(static_cast<RangeIndex>(ranges_.size()));
      ranges_.emplace_back();
    }
    const RangeIndex index = unused_indices_.back();
    unused_indices_.pop_back();
    const RangeIndex above = below == kNone ? kNone : ranges_[below].above;
    ranges_[index] = {offset, bytes, below, above};
    if (below != kNone) ranges_[below].above = index;
    (above == kNone ? top_ : ranges_[above].below) = index;
    return index;
  }

  void merge_with_above(RangeIndex index) {
    Range& range = ranges_[index];
    unused_indices_.push_back(range.above);
    range.bytes += ranges_[range.above].bytes;
    range.above = ranges_[range.above].above;
    (range.above == kNone ? top_ : ranges_[range.above].below) = index;
  }

  void add_to_bin(RangeIndex index) {
    Range& range = ranges_[index];
    range.bin = get_bin(range.bytes);
    range.previous_in_bin = kNone;
    range.next_in_bin = bins_[range.bin];
    if (range.next_in_bin != kNone) ranges_[range.next_in_bin].previous_in_bin = index;
    bins_[range.bin] = index;
    nonempty_bins_[range.bin / 64] |= uint64_t{1} << range.bin % 64;
  }

  void remove_from_bin(RangeIndex index) {
    Range& range = ranges_[index];
    const RangeIndex previous = range.previous_in_bin;
    (previous == kNone ? bins_[range.bin] : ranges_[previous].next_in_bin) = range.next_in_bin;
    if (range.next_in_bin != kNone) ranges_[range.next_in_bin].previous_in_bin = previous;
    if (bins_[range.bin] == kNone)
      nonempty_bins_[range.bin / 64] &= ~(uint64_t{1} << range.bin % 64);
    range.bin = kInUse;
  }

  std::vector<Range> ranges_;
  std::vector<RangeIndex> unused_indices_;
  std::array<RangeIndex, kBinCount> bins_{};
  std::array<uint64_t, kBinCount / 64> nonempty_bins_{};
  RangeIndex top_ = kNone;
  uint64_t bytes_ = 0;
};

}  // namespace

OffsetAssignment assign_offsets_in_time_order(const LiveRanges& live_ranges, uint64_t max_bytes) {
  if (live_ranges.get_sizes().empty()) return {};
  Allocator allocator;
  // While a buffer is live, its entry stores its range index.
  std::vector<uint64_t> offsets(live_ranges.get_sizes().size());
  for (const LiveRanges::Event event : live_ranges.get_events()) {
    uint64_t& entry = offsets[event.index];
    if (event.is_allocation != 0) {
      entry = allocator.allocate(live_ranges.get_sizes()[event.index]);
      if (allocator.get_arena_bytes() > max_bytes) return {{}, UINT64_MAX};
    } else {
      const auto range = static_cast<Allocator::RangeIndex>(entry);
      entry = allocator.get_offset(range);
      allocator.free(range);
    }
  }
  return {std::move(offsets), allocator.get_arena_bytes()};
}

}  // namespace temper
