#include "runtime/gpu/sim/global_shadow_memory.h"

#include <algorithm>
#include <bit>

#include "runtime/base/error.h"

namespace temper::gpu::sim {
namespace {

constexpr uint32_t kAllBytesMask = 0xf;

}  // namespace

void report_race(const AccessContext& accessor, const ShadowWord& word, const AccessEpoch& other,
                 uint64_t offset, Access access) {
  fail(ErrorCode::internal, "a race in global memory: a {} at offset {} conflicts with a {} by {}",
       access == Access::read ? "read" : "write", offset, &other == &word.read ? "read" : "write",
       accessor.describe_conflict(other));
}

bool PagedShadowMemory::Coverage::add(const AccessContext& accessor, uint64_t offset,
                                      size_t bytes) {
  if (operation.time != accessor.operation_start) {
    *this = {.operation = {accessor.operation_start, accessor.stream, 0, kAllBytesMask}};
  }
  if (byte_count == kPageBytes) return false;
  for_each_group<64>(offset, bytes, [&](uint64_t index, uint64_t mask) {
    byte_count += std::popcount(mask & ~bits[index]);
    bits[index] |= mask;
  });
  return byte_count == kPageBytes;
}

void PagedShadowMemory::record_access(const AccessContext& accessor, uint64_t offset, size_t bytes,
                                      Access access) {
  for (const uint64_t end = offset + bytes; offset < end;) {
    const uint64_t origin = offset - offset % kPageBytes;
    const uint64_t stop = std::min(end, origin + kPageBytes);
    record_page_access(accessor, origin, offset, stop - offset, access);
    offset = stop;
  }
}

void PagedShadowMemory::record_page_access(const AccessContext& accessor, uint64_t origin,
                                           uint64_t offset, size_t bytes, Access access) {
  if (origin != last_page_origin_) {
    last_page_ = &pages_[origin / kPageBytes];
    last_page_origin_ = origin;
  }
  Page& page = *last_page_;
  if (!page.expanded) {
    const bool is_repeated_read =
        access == Access::read && page.summary.read.time >= accessor.operation_start;
    if (bytes == kPageBytes || is_repeated_read) {
      return record_word_accesses(accessor, &page.summary, offset, offset, 4, access);
    }
    page.expanded = std::make_unique_for_overwrite<ExpandedPage>();
    page.expanded->words.fill(page.summary);
  }
  ExpandedPage& expanded = *page.expanded;
  expanded.is_changed = expanded.is_changed || access != Access::read;
  record_word_accesses(accessor, expanded.words.data(), origin, offset, bytes, access);
  if (access == Access::atomic) return;
  Coverage& coverage = access == Access::read ? expanded.reads : expanded.writes;
  if (coverage.add(accessor, offset - origin, bytes)) covered_pages_.push_back(&page);
}

void PagedShadowMemory::compact_pages() {
  for (Page* page : covered_pages_) {
    if (!page->expanded) continue;
    if (page->expanded->writes.byte_count == kPageBytes) {
      // Whatever races with an earlier read also races with these writes.
      page->summary = {.write = page->expanded->writes.operation};
    } else if (!page->expanded->is_changed) {
      page->summary.read = page->expanded->reads.operation;
    } else {
      continue;
    }
    page->expanded.reset();
  }
  covered_pages_.clear();
}

}  // namespace temper::gpu::sim
