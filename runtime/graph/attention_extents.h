// The dimensions of the operands of `attention`, shared by all backends.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/base/arithmetic.h"
#include "runtime/graph/tensor.h"

namespace temper {

// A row of the `ranges` input.
struct TokenRange {
  int32_t sequence;
  int32_t first;
  int32_t end;
};

struct AttentionExtents {
  int64_t token_count;
  int64_t head_count;
  int64_t head_dim;
  int64_t page_count;
  int64_t kv_head_count;
  int64_t page_size;
  int64_t sequence_count;
  int64_t max_pages_per_sequence;  // Entries in one sequence's page table.

  // `inputs` must have passed the shape rule.
  static AttentionExtents from_inputs(std::span<const Layout> inputs) {
    const Extents& queries = inputs[0].shape;
    const Extents& cache = inputs[1].shape;
    const Extents& tables = inputs[3].shape;
    return {queries[0], queries[1], queries[2], cache[0], cache[1], cache[2], tables[0], tables[1]};
  }

  // Returns the number of query heads that share one KV head.
  constexpr int64_t get_group_size() const { return head_count / kv_head_count; }
  // Returns the number of positions that a full page table covers.
  int64_t get_position_capacity() const {
    return checked_multiply(max_pages_per_sequence, page_size).value_or(INT64_MAX);
  }

  // Returns whether `range` is non-empty and lies within the page tables.
  constexpr bool is_valid_range(TokenRange range) const {
    return range.first >= 0 && range.first < range.end && range.sequence >= 0 &&
           range.sequence < sequence_count && page_size > 0 &&
           (range.end - 1) / page_size < max_pages_per_sequence;
  }
};

}  // namespace temper
