// The inner loops of attention. There is a set for rows, which has up to four queries, and a set
// for panels, in which each lane is a query. Both perform the same floating-point operations for a
// query in the same order, which attention.h specifies.
#pragma once

#include <algorithm>
#include <limits>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/simd/routines.h"

namespace temper::cpu {

// Positions per block: one page of a model. Larger blocks read several pages at once, which is 10%
// slower in decode.
inline constexpr int64_t kPositionBlockSize = 32;
// The number of queries that share each load of a cache row.
inline constexpr int64_t kMaxRowQueries = 4;

// The number of interleaved partial sums of a score: the lanes of a 128-bit block.
inline constexpr int64_t kScoreChainCount = 4;
// The number of keys that the row routines convert to f32 at a time.
inline constexpr int64_t kKeyTileRows = 8;

// Returns `head_dim` rounded up to whole vectors of any instruction set.
constexpr int64_t pad_head_dim(int64_t head_dim) { return round_up(head_dim, kMaxPanelWidth / 2); }

// The online softmax of kCount queries. A query's result is its sums divided by its total.
template <int64_t kCount>
struct OnlineSoftmax {
  // The maximum starts finite, so that a first block whose scores are all -inf has weights of 0.
  OnlineSoftmax() { std::ranges::fill(maximum, std::numeric_limits<float>::lowest()); }

  float maximum[kCount];
  float total[kCount] = {};  // The sum of exp(score - maximum).
};
using QuerySoftmax = OnlineSoftmax<1>;
using RowSoftmax = OnlineSoftmax<kMaxRowQueries>;
using PanelSoftmax = OnlineSoftmax<kMaxPanelWidth>;

// How a dot product becomes a score.
struct ScoreTransform {
  float scale = 1;
  float softcap = 0;  // 0 for none.
};

// One block of positions of one KV head, and up to kMaxRowQueries queries.
struct RowBlock {
  const std::byte* keys;
  const std::byte* values;
  // Byte offsets of the rows in `keys` and `values`, padded with valid ones to kPositionBlockSize.
  const int64_t* offsets;
  int64_t row_count;
  int64_t head_dim;
  const float* queries;  // From interleave_queries().
  int64_t query_count;
  ScoreTransform transform;
  // The rows of the next call are prefetched, at next_head_offset + next_offsets[row].
  int64_t next_head_offset;
  const int64_t* next_offsets;
  float* key_buffer;  // For kKeyTileRows rows of pad_head_dim() values. Aligned to 64 bytes.
};

// Each lane of a panel attends to the rows [first, end) of a block.
struct RowMask {
  int32_t first[kMaxPanelWidth];
  int32_t end[kMaxPanelWidth];
};

struct AttentionRoutines {
  // Converts queries[query][head_dim] to the layout of RowBlock::queries, which takes at most
  // kMaxRowQueries * pad_head_dim() values at `to`.
  void (*interleave_queries)(const float* queries, int64_t query_count, int64_t head_dim,
                             float* to);
  // Adds `block` to `softmax` and to sums[query][head_dim].
  using AttendRows = void (*)(const RowBlock& block, RowSoftmax& softmax, float* sums);
  AttendRows (*get_row_routine)(ElementType cache_type);
  // Merges one query's result for a split into its result for all earlier splits.
  void (*merge_query)(const QuerySoftmax& split, const float* split_sums, int64_t head_dim,
                      QuerySoftmax& merged, float* merged_sums);

  // scores[row][lane] = keys[row][head_dim] x queries[head_dim][lane]. `head_dim` is at least
  // kScoreChainCount.
  void (*compute_panel_scores)(const float* keys, int64_t row_count, int64_t head_dim,
                               const float* queries, float* scores);
  // Applies `transform` to `count` scores, which are a whole number of vectors.
  void (*transform_scores)(float* scores, int64_t count, ScoreTransform transform);
  // Converts `scores` to weights in place, adds them to `softmax`, and rescales
  // sums[head_dim][lane] to the new maximum. A null `mask` selects all rows.
  void (*update_panel_softmax)(float* scores, int64_t row_count, ScoreTransform transform,
                               const RowMask* mask, PanelSoftmax& softmax, float* sums,
                               int64_t head_dim);
  // merge_query() for each lane of a panel.
  void (*merge_panel)(const PanelSoftmax& split, const float* split_sums, int64_t head_dim,
                      PanelSoftmax& merged, float* merged_sums);
};

const AttentionRoutines& get_attention_routines(InstructionSet set);

}  // namespace temper::cpu
