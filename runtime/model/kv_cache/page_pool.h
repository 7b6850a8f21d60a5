// Maps each sequence's positions to KV cache pages. All layers with the same window share one pool.
// It accesses no device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace temper {

struct CacheLimits {
  int64_t sequence_count = 1;
  int64_t context_length = 0;  // Maximum positions in a sequence.
  int64_t batch_size = 0;      // Tokens in one forward pass, over all sequences.
  int64_t page_size = 0;

  // Returns the length of one sequence's page table.
  int64_t get_entry_count() const;
  // Returns a page count that suffices for any interleaving within the limits. A `window` of 0 is
  // unlimited.
  int64_t get_page_count(int64_t window) const;
};

// A sequence owns one contiguous range of page table entries. Sequences share only full pages, and
// never write to a shared one.
class PagePool {
 public:
  PagePool(const CacheLimits& limits, int64_t window);

  // Returns the page tables as `attention` reads them: [sequence count, entry count], with -1 for
  // no page.
  std::span<const int32_t> get_tables() const { return tables_; }
  // Returns the `cache_write` slot of `position`, for which grow() has reserved a page.
  int32_t get_slot(size_t sequence, int64_t position) const;
  int64_t get_first_attended(int64_t position) const;

  // Returns whether `sequence` still has every earlier position that a token at `position` attends
  // to.
  bool can_continue_at(size_t sequence, int64_t position) const;
  bool is_shared(size_t sequence, int64_t position) const;
  size_t get_free_page_count() const { return free_pages_.size(); }

  void grow(size_t sequence, int64_t length) noexcept;
  void truncate(size_t sequence, int64_t length) noexcept;
  // Frees the pages that have left the window.
  void slide(size_t sequence, int64_t length) noexcept;
  // Replaces the pages of `to` with those that `from` needs to continue at `length`, a multiple of
  // the page size.
  void share(size_t to, size_t from, int64_t length) noexcept;

 private:
  struct PageRange {
    int64_t first = 0;  // Page table indices.
    int64_t end = 0;
  };

  size_t get_table_index(size_t sequence, int64_t entry) const {
    return sequence * entry_count_ + entry;
  }
  void release(size_t sequence, int64_t entry) noexcept;

  int64_t page_size_;
  int64_t entry_count_;
  int64_t window_;
  std::vector<int32_t> tables_;
  std::vector<PageRange> ranges_;           // By sequence.
  std::vector<uint32_t> reference_counts_;  // By page.
  std::vector<int32_t> free_pages_;         // A stack, so that committed memory is reused first.
};

}  // namespace temper
