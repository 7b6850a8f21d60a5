// Detects data races and missing stream ordering from the last read and write of each word.
//
// Time is a logical counter. Each thread gets a unique timestamp between two barriers, and each
// copy gets one. The simulator runs one operation at a time, so the timestamps of a barrier phase,
// block or operation form an interval, and the happens-before test is a few comparisons. There are
// no false positives, and the result does not depend on the thread order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace temper::gpu::sim {

// For each stream, the timestamp up to which its work is known to have finished.
using VectorClock = std::vector<uint64_t>;

enum class Access : uint8_t { read, write, atomic };

struct AccessEpoch {
  static constexpr uint32_t kMaxStreams = 1U << 15;

  uint64_t time : 44;  // 0 means never accessed.
  uint64_t stream : 15;
  uint64_t is_shared : 1;  // A read that another thread also made, or an atomic write.
  uint64_t byte_mask : 4;  // One bit per byte of the word.
};

struct ShadowWord {
  AccessEpoch write;
  AccessEpoch read;
};

// The timestamps from `start` up to, but not including, `end`.
struct TimeInterval {
  uint64_t start;
  uint64_t end;
};

// The thread or copy that is accessing memory, and what is ordered before it.
struct AccessContext {
  uint64_t time = 0;
  uint64_t phase_start = 0;
  uint64_t block_start = 0;
  uint64_t operation_start = 0;
  uint32_t stream = 0;
  const VectorClock* waited = nullptr;        // Ordering from the stream's event waits.
  const VectorClock* synchronized = nullptr;  // From host synchronization; one entry per stream.

  // Until a thread's dependency wait, only host synchronization orders earlier operations.
  bool is_before_dependency_wait = false;
  bool detects_races = true;

  // The work of other blocks that Thread::arrive_last() has ordered before this block's.
  std::span<const TimeInterval> acquired;

  bool happens_after(AccessEpoch earlier) const {
    if (earlier.time >= operation_start) {
      return earlier.time == time || (earlier.time >= block_start && earlier.time < phase_start) ||
             (!acquired.empty() && is_acquired(earlier.time));
    }
    if (is_before_dependency_wait) return earlier.time <= (*synchronized)[earlier.stream];
    return earlier.stream == stream || earlier.time <= (*synchronized)[earlier.stream] ||
           (earlier.stream < waited->size() && earlier.time <= (*waited)[earlier.stream]);
  }

  // Records an access to the bytes of `word` in `byte_mask`. Returns the conflicting earlier
  // access, or null.
  const AccessEpoch* record_access(ShadowWord& word, uint32_t byte_mask, Access access) const {
    const bool are_atomic =
        access == Access::atomic && word.write.is_shared != 0 && word.write.time >= operation_start;
    if ((word.write.byte_mask & byte_mask) != 0 && !are_atomic && !happens_after(word.write))
      return &word.write;
    const bool overlaps_read = (word.read.byte_mask & byte_mask) != 0;
    if (access == Access::read) {
      if (overlaps_read && !happens_after(word.read)) {
        word.read.is_shared |= word.read.time >= operation_start ? 1 : 0;
        word.read.byte_mask &= byte_mask;
      } else if (word.read.time != time || word.read.is_shared == 0) {
        update_epoch(word.read, byte_mask, false);
      }
      return nullptr;
    }
    const bool was_shared = word.read.time == time && word.read.is_shared != 0;
    if (overlaps_read && (was_shared || !happens_after(word.read))) return &word.read;
    update_epoch(word.write, byte_mask, access == Access::atomic);
    return nullptr;
  }

  std::string_view describe_conflict(AccessEpoch other) const {
    if (other.time < operation_start && is_before_dependency_wait) {
      return "earlier work, before the dependency wait";
    }
    if (other.time < operation_start) return "work on another stream, with no wait between";
    return other.time < block_start ? "another block" : "another thread, with no barrier between";
  }

 private:
  // A compacted page of shadow memory has the time `operation_start`, whichever blocks accessed it.
  bool is_acquired(uint64_t earlier_time) const {
    return earlier_time == operation_start ||
           std::ranges::any_of(acquired, [&](TimeInterval interval) {
             return earlier_time >= interval.start && earlier_time < interval.end;
           });
  }

  void update_epoch(AccessEpoch& epoch, uint32_t byte_mask, bool is_shared) const {
    if (epoch.time == time) byte_mask |= epoch.byte_mask;
    epoch = {time, stream, is_shared ? 1U : 0U, byte_mask};
  }
};

}  // namespace temper::gpu::sim
