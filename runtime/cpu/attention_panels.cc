// With one query per lane, scores = keys x queries and sums = transposed values x weights are both
// panel matmuls, and the softmax needs no cross-lane sum. Each block of the cache is converted to
// f32 once for all panels of queries.
#include <cmath>
#include <span>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/attention.h"

namespace temper::cpu {
namespace {

// One panel of queries. A padding lane has an empty range.
struct QueryPanel {
  float* queries;      // [head_dim][lane]
  float* sums;         // [head_dim][lane], of the current split.
  float* merged_sums;  // [head_dim][lane], of the earlier splits.
  float* scores;       // [row][lane]
  PanelSoftmax softmax;
  PanelSoftmax merged_softmax;
  TokenRange ranges[kMaxPanelWidth];
  // The rows of the current block that some lane attends to. `mask` counts from `first_row`, and is
  // set only if some lane attends to fewer.
  int64_t first_row;
  int64_t row_count;
  bool is_masked;
  RowMask mask;
};

class PanelAttention {
 public:
  PanelAttention(const AttentionHead& head, int64_t query_count, float* scratch)
      : head_(head),
        routines_(head.floats.get_panel_routines(ElementType::f32)),
        lane_count_(head.floats.panel_width),
        panel_size_(head.head_dim * lane_count_),
        query_count_(query_count),
        block_(scratch),
        temporary_panel_(scratch + kPositionBlockSize * head.head_dim),
        panels_(storage_, divide_rounding_up(query_count, lane_count_)) {}

  void load_queries(const float* queries, const TokenRange* ranges) {
    float* memory = temporary_panel_ + panel_size_;
    for (QueryPanel& panel : panels_) {
      panel.queries = memory;
      panel.sums = memory + panel_size_;
      panel.merged_sums = memory + 2 * panel_size_;
      panel.scores = memory + 3 * panel_size_;
      memory = panel.scores + kPositionBlockSize * lane_count_;

      std::ranges::fill(panel.ranges, TokenRange{});
    }
    // Each panel's queries are gathered as rows, and then transposed into lanes.
    for (int64_t query = 0; query < query_count_; ++query) {
      QueryPanel& panel = panels_[query / lane_count_];
      const int64_t lane = query % lane_count_;
      const TokenRange& range = panel.ranges[lane] = ranges[query / head_.group_size];
      shared_first_ = std::max<int64_t>(shared_first_, range.first);
      shared_end_ = std::min<int64_t>(shared_end_, range.end);
      end_ = std::max<int64_t>(end_, range.end);
      float* row = temporary_panel_ + lane * head_.head_dim;
      std::copy_n(queries + get_query_offset(query), head_.head_dim, row);
      if (lane + 1 < lane_count_ && query + 1 < query_count_) continue;
      std::fill(row + head_.head_dim, temporary_panel_ + panel_size_, 0.0F);
      head_.layouts.transpose(temporary_panel_, head_.head_dim, lane_count_, head_.head_dim,
                              panel.queries, lane_count_);
    }
  }

  // Attends to the positions [first, end) of one split, and merges the result.
  void attend_split(int64_t first, int64_t end) {
    for (QueryPanel& panel : panels_) {
      panel.softmax = {};
      std::fill_n(panel.sums, panel_size_, 0.0F);
    }
    while (first < end) {
      const int64_t block_end = get_aligned_end(first, end, kPositionBlockSize);
      attend_block(first, block_end - first);
      first = block_end;
    }
    for (QueryPanel& panel : panels_) {
      if (is_first_split_) {  // Merging it with nothing would be exact.
        std::swap(panel.sums, panel.merged_sums);
        panel.merged_softmax = panel.softmax;
      } else {
        head_.attention.merge_panel(panel.softmax, panel.sums, head_.head_dim, panel.merged_softmax,
                                    panel.merged_sums);
      }
    }
    is_first_split_ = false;
  }

  void store_results(float* out) {
    for (int64_t query = 0; query < query_count_; ++query) {
      const QueryPanel& panel = panels_[query / lane_count_];
      const int64_t lane = query % lane_count_;
      if (lane == 0) {
        head_.layouts.transpose(panel.merged_sums, lane_count_, head_.head_dim, lane_count_,
                                temporary_panel_, head_.head_dim);
      }
      normalize_sums(head_.vectors, temporary_panel_ + lane * head_.head_dim, head_.head_dim,
                     panel.merged_softmax.maximum[lane], panel.merged_softmax.total[lane],
                     find_sink(head_.sinks, query % head_.group_size),
                     out + get_query_offset(query));
    }
  }

 private:
  int64_t get_query_offset(int64_t query) const {
    return query / head_.group_size * head_.token_stride +
           query % head_.group_size * head_.head_dim;
  }

  void attend_block(int64_t position, int64_t row_count) {
    int64_t offsets[kPositionBlockSize];
    head_.get_row_offsets(position, row_count, offsets);
    load_block(head_.keys, offsets, row_count);
    for (QueryPanel& panel : panels_) {
      select_rows(panel, position, row_count);
      prefetch_rows(head_.values, offsets, row_count, panel);
      if (panel.row_count > 0) compute_weights(panel);
    }
    load_block(head_.values, offsets, row_count);
    const int64_t next = position + row_count;
    const int64_t next_row_count = get_aligned_end(next, end_, kPositionBlockSize) - next;
    head_.get_row_offsets(next, next_row_count, offsets);
    for (QueryPanel& panel : panels_) {
      prefetch_rows(head_.keys, offsets, next_row_count, panel);
      if (panel.row_count == 0) continue;
      const float* values = block_ + panel.first_row * head_.head_dim;
      if (!panel.is_masked ||
          std::isfinite(head_.vectors.reduce_sum(values, panel.row_count * head_.head_dim))) {
        accumulate_values(panel, 0, panel.row_count, panel.sums);
      } else {
        accumulate_lane_by_lane(panel);
      }
    }
  }

  // Prefetches the share of `panel` of the rows of `cache` at `offsets`.
  void prefetch_rows(const std::byte* cache, const int64_t* offsets, int64_t row_count,
                     const QueryPanel& panel) const {
    const int64_t index = &panel - panels_.data();
    const int64_t share = divide_rounding_up(row_count, std::ssize(panels_));
    for (int64_t row = index * share; row < std::min(row_count, (index + 1) * share); ++row) {
      for (int64_t byte = 0; byte < head_.row_bytes; byte += 64)
        __builtin_prefetch(cache + offsets[row] + byte);
    }
  }

  // Converts the rows of `cache` at `offsets` to f32 in `block_`, one contiguous run at a time.
  void load_block(const std::byte* cache, const int64_t* offsets, int64_t row_count) {
    for (int64_t row = 0, end = 1; row < row_count; row = end++) {
      while (end < row_count && offsets[end] == offsets[end - 1] + head_.row_bytes) ++end;
      head_.vectors.convert_to_f32(head_.type, cache + offsets[row], (end - row) * head_.head_dim,
                                   block_ + row * head_.head_dim);
    }
  }

  // Sets the rows and the mask of `panel` for the block of `row_count` positions from `position`.
  void select_rows(QueryPanel& panel, int64_t position, int64_t row_count) const {
    panel.is_masked = false;
    if (shared_first_ <= position && position + row_count <= shared_end_) {
      panel.first_row = 0;
      panel.row_count = row_count;
      return;
    }
    const auto to_row = [&](int64_t bound) {
      return static_cast<int32_t>(std::clamp<int64_t>(bound - position, 0, row_count));
    };
    RowMask& mask = panel.mask;
    int32_t first = kPositionBlockSize;
    int32_t end = 0;
    for (int64_t lane = 0; lane < lane_count_; ++lane) {
      mask.first[lane] = to_row(panel.ranges[lane].first);
      mask.end[lane] = to_row(panel.ranges[lane].end);
      if (mask.first[lane] == mask.end[lane]) continue;
      first = std::min(first, mask.first[lane]);
      end = std::max(end, mask.end[lane]);
    }
    panel.first_row = first;
    panel.row_count = std::max(0, end - first);
    for (int64_t lane = 0; lane < lane_count_; ++lane) {
      mask.first[lane] -= first;
      mask.end[lane] -= first;
      const bool is_padding = panel.ranges[lane].end == 0;
      panel.is_masked |= !is_padding && mask.end[lane] - mask.first[lane] != panel.row_count;
    }
  }

  void compute_weights(QueryPanel& panel) const {
    head_.attention.compute_panel_scores(block_ + panel.first_row * head_.head_dim, panel.row_count,
                                         head_.head_dim, panel.queries, panel.scores);
    head_.attention.update_panel_softmax(panel.scores, panel.row_count, head_.transform,
                                         panel.is_masked ? &panel.mask : nullptr, panel.softmax,
                                         panel.sums, head_.head_dim);
  }

  // Adds the weighted values of the panel's rows [first, end) to `sums`.
  void accumulate_values(const QueryPanel& panel, int64_t first, int64_t end, float* sums) const {
    routines_.multiply({.left = block_ + (panel.first_row + first) * head_.head_dim,
                        .row_stride = 1,
                        .depth_stride = head_.head_dim,
                        .row_count = head_.head_dim,
                        .depth = end - first,
                        .panel = panel.scores + first * lane_count_,
                        .panel_stride = lane_count_,
                        .out = sums,
                        .out_stride = lane_count_,
                        .accumulate = true});
  }

  // A weight of 0 masks a value only if the value is finite. So each lane gets a separate matmul
  // over its own rows, and the other lanes' results are discarded.
  void accumulate_lane_by_lane(const QueryPanel& panel) const {
    for (int64_t lane = 0; lane < lane_count_; ++lane) {
      if (panel.mask.first[lane] == panel.mask.end[lane]) continue;
      std::copy_n(panel.sums, panel_size_, temporary_panel_);
      accumulate_values(panel, panel.mask.first[lane], panel.mask.end[lane], temporary_panel_);
      for (int64_t index = lane; index < panel_size_; index += lane_count_) {
        panel.sums[index] = temporary_panel_[index];
      }
    }
  }

  const AttentionHead& head_;
  PanelRoutines routines_;
  int64_t lane_count_;
  int64_t panel_size_;
  int64_t query_count_;
  float* block_;
  float* temporary_panel_;
  QueryPanel storage_[kMaxPanelCount];
  std::span<QueryPanel> panels_;
  bool is_first_split_ = true;
  int64_t end_ = 0;  // Of the positions that some query attends to.
  // The positions that every query attends to.
  int64_t shared_first_ = 0;
  int64_t shared_end_ = INT64_MAX;
};

}  // namespace

// A block of the cache and a temporary panel, then each panel's queries, two sums and scores.
int64_t get_panel_scratch_size(int64_t query_count, int64_t head_dim) {
  return (kPositionBlockSize + kMaxPanelWidth) * head_dim +
         round_up(query_count, kMaxPanelWidth) * (3 * head_dim + kPositionBlockSize);
}

void attend_by_panels(const AttentionHead& head, const float* queries, const TokenRange* ranges,
                      int64_t token_count, float* scratch, float* out) {
  const std::span all_ranges(ranges, token_count);
  const int64_t end = std::ranges::max(all_ranges, {}, &TokenRange::end).end;
  PanelAttention attention(head, token_count * head.group_size, scratch);
  attention.load_queries(queries, ranges);
  for (int64_t first = std::ranges::min(all_ranges, {}, &TokenRange::first).first; first < end;) {
    const int64_t split_end = get_aligned_end(first, end, kSplitLength);
    attention.attend_split(first, split_end);
    first = split_end;
  }
  attention.store_results(out);
}

}  // namespace temper::cpu
