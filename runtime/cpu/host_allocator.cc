#include "runtime/cpu/host_allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace temper::cpu {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kMaxPopulatedGroupPages = 16;

std::align_val_t get_alignment(size_t bytes) {
  return std::align_val_t{bytes >= kHugePage ? kHugePage : HostAllocator::kAlignment};
}

}  // namespace

uint64_t HostAllocator::get_available_bytes() const {
  const std::scoped_lock lock(mutex_);
  return available_bytes_;
}

std::byte* HostAllocator::allocate(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > available_bytes_) {
    fail(ErrorCode::out_of_memory, "the cpu needs {}, but has {} of its {} left",
         format_bytes(bytes), format_bytes(available_bytes_),
         format_bytes(get_usable_memory_bytes()));
  }
  std::byte* memory = nullptr;
  try {
    memory = static_cast<std::byte*>(::operator new(bytes, get_alignment(bytes), std::nothrow));
    if (memory == nullptr) throw std::bad_alloc();
    if (bytes >= kHugePage) huge_page_counts_.emplace(memory, bytes / kHugePage);
  } catch (const std::bad_alloc&) {
    ::operator delete(memory, get_alignment(bytes));
    throw Error(get_host_out_of_memory_error());
  }
  // Advisory: without huge pages the memory is only slower to fault in and to stream.
  if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  available_bytes_ -= bytes;
  return memory;
}

void HostAllocator::release(std::byte* memory, size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  huge_page_counts_.erase(memory);
  ::operator delete(memory, get_alignment(bytes));
  available_bytes_ += bytes;
}

void HostAllocator::populate(const std::byte* start, size_t bytes, ThreadPool& pool) const {
  std::unique_lock lock(mutex_);
  const auto next = huge_page_counts_.upper_bound(start);
  if (next == huge_page_counts_.begin()) return;
  const auto [base, page_count] = *std::prev(next);
  lock.unlock();
  const size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(base);
  if (offset >= page_count * kHugePage) return;
  // Whole groups keep all threads busy even for a small matrix. A page that is present costs
  // little.
  const size_t group_pages = std::min(2 * pool.get_thread_count(), kMaxPopulatedGroupPages);
  const size_t first = offset / kHugePage / group_pages * group_pages;
  const size_t end =
      std::min(page_count, round_up(divide_rounding_up(offset + bytes, kHugePage), group_pages));
  pool.parallel_for(static_cast<int64_t>(end - first), 1,
                    [pages = base + first * kHugePage](int64_t begin, int64_t stop) {
                      // Advisory, like MADV_HUGEPAGE. It changes no contents.
                      for (int64_t page = begin; page < stop; ++page)
                        madvise(pages + page * kHugePage, kHugePage, MADV_POPULATE_WRITE);
                    });
}

}  // namespace temper::cpu
