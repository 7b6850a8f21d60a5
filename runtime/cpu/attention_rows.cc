#include <algorithm>
#include <span>

#include "runtime/cpu/attention.h"

namespace temper::cpu {
namespace {

constexpr size_t kMaxQueryGroups = 8;

// Stores the row offsets of the block from `first`, padded with the last, and returns its row
// count.
int64_t locate_block(const AttentionHead& head, int64_t first, int64_t end, int64_t* offsets) {
  first = std::min(first, end - 1);
  const int64_t count = get_aligned_end(first, end, kPositionBlockSize) - first;
  head.get_row_offsets(first, count, offsets);
  std::fill(offsets + count, offsets + kPositionBlockSize, offsets[count - 1]);
  return count;
}

// Consecutive queries that share each load of one KV head's rows.
struct QueryGroup {
  int64_t cache_offset;
  int64_t first_query;
  int64_t query_count;
  const float* interleaved_queries;
  RowSoftmax softmax;
};

// Runs all `groups` on each block before the next block, so that each page is read sequentially.
void attend_groups(const AttentionHead& head, std::span<QueryGroup> groups,
                   const RowAttention& work, float* key_buffer) {
  const AttentionRoutines::AttendRows attend_rows = head.attention.get_row_routine(head.type);
  int64_t buffers[2][kPositionBlockSize];
  int64_t* offsets = buffers[0];
  int64_t* next_offsets = buffers[1];
  int64_t row_count = locate_block(head, work.first, work.range_end, offsets);
  const int64_t end = get_aligned_end(work.first, work.range_end, kSplitLength);
  for (int64_t position = work.first; position < end;) {
    position += row_count;
    // The last block prefetches the next split, which the same thread is likely to compute.
    const int64_t next_row_count = locate_block(head, position, work.range_end, next_offsets);
    for (size_t index = 0; index < groups.size(); ++index) {
      QueryGroup& group = groups[index];
      const bool is_last = index + 1 == groups.size();
      attend_rows(
          {.keys = head.keys + group.cache_offset,
           .values = head.values + group.cache_offset,
           .offsets = offsets,
           .row_count = row_count,
           .head_dim = head.head_dim,
           .queries = group.interleaved_queries,
           .query_count = group.query_count,
           .transform = head.transform,
           .next_head_offset = groups[is_last ? 0 : index + 1].cache_offset - group.cache_offset,
           .next_offsets = is_last ? next_offsets : offsets,
           .key_buffer = key_buffer},
          group.softmax, work.sums + group.first_query * head.head_dim);
    }
    std::swap(offsets, next_offsets);
    row_count = next_row_count;
  }
}

}  // namespace

// A tile of keys, then each group's interleaved queries.
int64_t get_row_scratch_size(int64_t head_dim) {
  return (kKeyTileRows + int64_t{kMaxQueryGroups} * kMaxRowQueries) * pad_head_dim(head_dim);
}

void attend_by_rows(const AttentionHead& head, const RowAttention& work, float* scratch) {
  const int64_t query_count = work.kv_head_count * head.group_size;
  std::fill_n(work.sums, query_count * head.head_dim, 0.0F);
  for (int64_t query = 0; query < query_count;) {
    QueryGroup groups[kMaxQueryGroups];
    size_t count = 0;
    float* interleaved = scratch + kKeyTileRows * pad_head_dim(head.head_dim);
    for (; count < kMaxQueryGroups && query < query_count; query += groups[count++].query_count) {
      QueryGroup& group = groups[count];
      group.cache_offset = query / head.group_size * head.page_size * head.row_bytes;
      group.first_query = query;
      group.query_count = std::min(kMaxRowQueries, head.group_size - query % head.group_size);
      group.interleaved_queries = interleaved;
      head.attention.interleave_queries(work.queries + query * head.head_dim, group.query_count,
                                        head.head_dim, interleaved);
      interleaved += kMaxRowQueries * pad_head_dim(head.head_dim);
    }
    attend_groups(head, {groups, count}, work, scratch);
    for (const QueryGroup& group : std::span(groups, count)) {
      for (int64_t slot = 0; slot < group.query_count; ++slot) {
        work.softmax[group.first_query + slot].maximum[0] = group.softmax.maximum[slot];
        work.softmax[group.first_query + slot].total[0] = group.softmax.total[slot];
      }
    }
  }
}

}  // namespace temper::cpu
