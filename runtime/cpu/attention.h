// The two attention algorithms between which attention.cc chooses: by rows for decode, and by
// panels for prefill.
//
// A query's result has the same bits in both, so it depends only on the query and on the keys and
// values in its range. Both follow this order:
//
// 1. Positions are divided into splits at multiples of kSplitLength, and splits into blocks at
//    multiples of kPositionBlockSize. Each split has its own online softmax.
// 2. A score has four partial sums, over the elements of the head with each index modulo 4. They
//    are added as (0 + 2) + (1 + 3).
// 3. Each block updates the maximum and rescales once. Weights and weighted values are then added
//    in order of position. A position outside the range adds an exact zero.
// 4. Splits are merged in order of position, and normalize_sums() gives the result.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/cpu/simd/attention_routines.h"
#include "runtime/graph/attention_extents.h"

namespace temper::cpu {

inline constexpr int64_t kSplitLength = 8 * kPositionBlockSize;

// Returns the end of the part of [position, end) that precedes the next multiple of `length`.
constexpr int64_t get_aligned_end(int64_t position, int64_t end, int64_t length) {
  return std::min(end, (position / length + 1) * length);
}

// Stores `count` sums divided by `total` at `to`. The total is relative to the score `maximum`, and
// `sink`, if not null, is one more score. It adds +0 first, because masked positions can change the
// sign of a zero sum.
void normalize_sums(const VectorRoutines& vectors, const float* sums, int64_t count, float maximum,
                    float total, const float* sink, float* to);

// Returns the entry of `head` in `sinks`, or null if `sinks` is.
constexpr const float* find_sink(const float* sinks, int64_t head) {
  return sinks == nullptr ? nullptr : sinks + head;
}

// One KV head, and the query heads that share it.
struct AttentionHead {
  const AttentionRoutines& attention;
  const VectorRoutines& vectors;
  const FloatRoutines& floats;
  const LayoutRoutines& layouts;
  ElementType type;
  ScoreTransform transform;
  const float* sinks;  // Of the query heads, or null.
  int64_t head_dim;
  int64_t group_size;    // Query heads per KV head.
  int64_t token_stride;  // Of queries and outputs, in values.
  int64_t page_size;
  int64_t row_bytes;
  int64_t page_bytes;
  // These point to the head's rows in page 0.
  const std::byte* keys;
  const std::byte* values;
  const int32_t* pages;  // The sequence's page table.

  // Stores in `offsets` the byte offsets, in keys and values, of `count` positions from `first`.
  void get_row_offsets(int64_t first, int64_t count, int64_t* offsets) const;
};

// One split of one token, for consecutive KV heads.
struct RowAttention {
  int64_t kv_head_count;
  int64_t first;
  int64_t range_end;  // Of the token's range, of which the split from `first` is computed.
  const float* queries;
  float* sums;            // [query][head_dim]
  QuerySoftmax* softmax;  // [query]
};

// Returns the number of floats of `scratch` that attend_by_rows() needs.
int64_t get_row_scratch_size(int64_t head_dim);

// The memory-bound path, which reads cache rows in place. `head` is the first KV head of `work`.
void attend_by_rows(const AttentionHead& head, const RowAttention& work, float* scratch);

inline constexpr int64_t kMaxPanelCount = 8;  // For one call of attend_by_panels().

// Returns the number of floats of `scratch` that attend_by_panels() needs.
int64_t get_panel_scratch_size(int64_t query_count, int64_t head_dim);

// The compute-bound path: two matmuls in which each lane is a query. It stores the results of all
// queries of `token_count` tokens of one sequence, whose `ranges` have no gap between them.
void attend_by_panels(const AttentionHead& head, const float* queries, const TokenRange* ranges,
                      int64_t token_count, float* scratch, float* out);

}  // namespace temper::cpu
