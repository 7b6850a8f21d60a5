#include "runtime/model/kv_cache/page_pool.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/arithmetic.h"

namespace temper {
namespace {

constexpr int32_t kNoPage = -1;

// One page more than `window` is retained, so that the short rewinds of a chat need no
// recomputation.
int64_t count_retained_positions(int64_t window, int64_t page_size) { return window + page_size; }

}  // namespace

int64_t CacheLimits::get_entry_count() const {
  return divide_rounding_up(context_length, page_size);
}

int64_t CacheLimits::get_page_count(int64_t window) const {
  const int64_t full_count = sequence_count * get_entry_count();
  if (window == 0) return full_count;
  // Each sequence's range may begin and end within a page, and a batch extends the ranges before
  // any of them slides.
  const int64_t count_per_sequence =
      divide_rounding_up(count_retained_positions(window, page_size), page_size) + 2;
  return std::min(full_count,
                  sequence_count * count_per_sequence + divide_rounding_up(batch_size, page_size));
}

PagePool::PagePool(const CacheLimits& limits, int64_t window)
    : page_size_(limits.page_size),
      entry_count_(limits.get_entry_count()),
      window_(window),
      tables_(limits.sequence_count * entry_count_, kNoPage),
      ranges_(limits.sequence_count),
      reference_counts_(limits.get_page_count(window)),
      free_pages_(reference_counts_.size()) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

int32_t PagePool::get_slot(size_t sequence, int64_t position) const {
  const int32_t page = tables_[get_table_index(sequence, position / page_size_)];
  return static_cast<int32_t>(page * page_size_ + position % page_size_);
}

int64_t PagePool::get_first_attended(int64_t position) const {
  return window_ == 0 ? 0 : std::max<int64_t>(0, position + 1 - window_);
}

bool PagePool::can_continue_at(size_t sequence, int64_t position) const {
  return get_first_attended(position) / page_size_ >= ranges_[sequence].first;
}

bool PagePool::is_shared(size_t sequence, int64_t position) const {
  const int64_t entry = position / page_size_;
  const PageRange& range = ranges_[sequence];
  return range.first <= entry && entry < range.end &&
         reference_counts_[tables_[get_table_index(sequence, entry)]] > 1;
}

void PagePool::grow(size_t sequence, int64_t length) noexcept {
  for (PageRange& range = ranges_[sequence]; range.end * page_size_ < length; ++range.end) {
    tables_[get_table_index(sequence, range.end)] = free_pages_.back();
    reference_counts_[free_pages_.back()] = 1;
    free_pages_.pop_back();
  }
}

void PagePool::truncate(size_t sequence, int64_t length) noexcept {
  const int64_t end = divide_rounding_up(length, page_size_);
  PageRange& range = ranges_[sequence];
  while (range.end > std::max(end, range.first)) release(sequence, --range.end);
  if (end < range.first) range = {end, end};
}

void PagePool::slide(size_t sequence, int64_t length) noexcept {
  if (window_ == 0) return;
  const int64_t first = (length - count_retained_positions(window_, page_size_)) / page_size_;
  for (PageRange& range = ranges_[sequence]; range.first < first;) release(sequence, range.first++);
}

void PagePool::share(size_t to, size_t from, int64_t length) noexcept {
  truncate(to, 0);
  ranges_[to] = {get_first_attended(length) / page_size_, length / page_size_};
  for (int64_t entry = ranges_[to].first; entry < ranges_[to].end; ++entry) {
    const int32_t page = tables_[get_table_index(from, entry)];
    tables_[get_table_index(to, entry)] = page;
    ++reference_counts_[page];
  }
}

void PagePool::release(size_t sequence, int64_t entry) noexcept {
  int32_t& page = tables_[get_table_index(sequence, entry)];
  // Stays within the initial capacity.
  if (--reference_counts_[page] == 0) free_pages_.push_back(page);
  page = kNoPage;
}

}  // namespace temper
