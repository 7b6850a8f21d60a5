// The shadow memory of one allocation, which detects data races and missing stream ordering.
//
// Per-word shadow state is four times as large as the memory that it describes. A large allocation
// therefore has one entry per page, and expands a page to per-word entries only while they differ.
// After an operation has written an entire page, or read an entire unmodified page, it no longer
// matters which finished block accessed which word, and the page is compacted again. Weights and
// large outputs thus need almost no shadow memory, and no race is missed.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/gpu/sim/shadow_memory.h"

namespace temper::gpu::sim {

// Calls body(index, mask) for each aligned group of kGroupBytes bytes that overlaps the range.
// `mask` has one bit per byte in the range.
template <uint64_t kGroupBytes, class Body>
void for_each_group(uint64_t offset, size_t bytes, Body body) {
  for (const uint64_t end = offset + bytes; offset < end;) {
    const uint64_t count = std::min(end - offset, kGroupBytes - offset % kGroupBytes);
    body(offset / kGroupBytes, UINT64_MAX >> (64 - count) << offset % kGroupBytes);
    offset += count;
  }
}

[[noreturn]] void report_race(const AccessContext& accessor, const ShadowWord& word,
                              const AccessEpoch& other, uint64_t offset, Access access);

// Records an access of `bytes` at `offset`. `words` starts at byte `origin` of the allocation.
// Throws `internal` on a data race.
inline void record_word_accesses(const AccessContext& accessor, ShadowWord* words, uint64_t origin,
                                 uint64_t offset, size_t bytes, Access access) {
  // Most accesses are of entire words that earlier accesses have treated alike.
  if ((offset | bytes) % 4 == 0) {
    ShadowWord* word = words + (offset - origin) / 4;
    for (const ShadowWord* end = word + bytes / 4; word != end;) {
      const ShadowWord before = *word;
      ShadowWord after = before;
      if (const AccessEpoch* other = accessor.record_access(after, 0xf, access)) {
        report_race(accessor, after, *other, origin + (word - words) * 4, access);
      }
      do {
        *word++ = after;
      } while (word != end && std::memcmp(word, &before, sizeof(before)) == 0);
    }
    return;
  }
  for_each_group<4>(offset - origin, bytes, [&](uint64_t index, uint64_t mask) {
    if (const AccessEpoch* other =
            accessor.record_access(words[index], static_cast<uint32_t>(mask), access)) {
      report_race(accessor, words[index], *other, origin + index * 4, access);
    }
  });
}

class PagedShadowMemory {
 public:
  // Records an access of `bytes` at `offset`. Throws `internal` on a data race.
  void record_access(const AccessContext& accessor, uint64_t offset, size_t bytes, Access access);

  // Compacts the pages that were fully accessed. The last block that accessed this allocation must
  // have finished.
  void compact_pages();

 private:
  static constexpr uint64_t kPageBytes = 4096;

  // The bytes of a page that one operation has read, or written.
  struct Coverage {
    AccessEpoch operation{};
    uint64_t byte_count = 0;
    std::array<uint64_t, kPageBytes / 64> bits{};

    // Adds an access. Returns true if it makes the page fully covered.
    bool add(const AccessContext& accessor, uint64_t offset, size_t bytes);
  };
  struct ExpandedPage {
    std::array<ShadowWord, kPageBytes / 4> words;
    Coverage reads;
    Coverage writes;
    bool is_changed = false;
  };
  struct Page {
    ShadowWord summary{};  // For an expanded page, the state before expansion.
    std::unique_ptr<ExpandedPage> expanded;
  };

  void record_page_access(const AccessContext& accessor, uint64_t origin, uint64_t offset,
                          size_t bytes, Access access);

  std::unordered_map<uint64_t, Page> pages_;  // By page index; accessed pages only.
  std::vector<Page*> covered_pages_;
  // Most accesses are to the same page as the previous one.
  uint64_t last_page_origin_ = UINT64_MAX;
  Page* last_page_ = nullptr;
};

}  // namespace temper::gpu::sim
