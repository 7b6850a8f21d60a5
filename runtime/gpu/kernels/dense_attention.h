// `dense_attention`, for any strides and types, as an online softmax over one key at a time.
//
// A thread group takes one query. Its threads divide each dot product, and each keeps the sums of a
// few value columns in registers. Wider values take several groups, which each compute the scores.
#pragma once

#include "runtime/gpu/kernels/attention.h"
#include "runtime/gpu/kernels/scalars.h"
#include "runtime/gpu/kernels/thread_group.h"
#include "runtime/graph/strided_problems.h"

namespace temper::gpu::kernels {

struct DenseAttention {
  static constexpr int kMinSmVersion = 0;
  static constexpr int kColumnCount = 8;  // Per thread.

  DenseAttentionExtents extents;
  const std::byte* queries;
  const std::byte* keys;
  const std::byte* values;
  const std::byte* mask;
  const float* sinks;
  std::byte* output;
  float scale;
  float softcap;
  int64_t row_count;  // Of the output.
  StridedAxes query_and_mask_batches;
  StridedAxes key_and_value_batches;
  ThreadGroups groups;  // At most a warp.

  constexpr int64_t get_column_tile_count() const {
    return divide_rounding_up(extents.value_dim, int64_t{kColumnCount} * groups.size);
  }

  TEMPER_DEVICE void operator()(auto& thread) const {
    groups.for_each(thread, row_count * get_column_tile_count(),
                    [&](int64_t item, int thread_rank, bool is_active) {
                      const auto [row, tile] = split_index(item, get_column_tile_count());
                      attend(thread, row, tile * kColumnCount * groups.size, thread_rank,
                             is_active);
                    });
  }

  static TEMPER_DEVICE float load(auto& thread, const std::byte* data,
                                  const AttentionOperand& operand, int64_t start, int64_t column) {
    return load_scalar<float>(thread, {data, operand.type}, start + column * operand.column_stride);
  }

  TEMPER_DEVICE float load_mask(auto& thread, int64_t start, int64_t key) const {
    const float value = load(thread, mask, extents.mask, start, key);
    if (extents.mask.type != ElementType::boolean) return value;
    return value != 0 ? 0 : -kInfinity;
  }

  // Computes the tile from `first_column` of output `row`.
  TEMPER_DEVICE void attend(auto& thread, int64_t row, int64_t first_column, int thread_rank,
                            bool is_active) const {
    const auto [head_index, query] = split_index(row, extents.query_count);
    const auto [batch, head] = split_index(head_index, extents.head_count);
    const int64_t kv_head = head / extents.group_size;
    const StridedAxes::Offsets batch_start = query_and_mask_batches.get_offsets(batch);
    const StridedAxes::Offsets kv_start = key_and_value_batches.get_offsets(batch);
    const int64_t query_start = batch_start.first + extents.queries.get_row_offset(head, query);
    const int64_t mask_start = batch_start.second + extents.mask.get_row_offset(head, query);
    const auto for_each_column = [&](auto body) {
      TEMPER_UNROLL
      for (int i = 0; i < kColumnCount; ++i) {
        const int64_t column = first_column + (i * groups.size + thread_rank);
        if (is_active && column < extents.value_dim) body(i, column);
      }
    };

    float sums[kColumnCount] = {};
    float max_score = kLowestFloat;
    float exp_sum = 0;
    for (int64_t key = 0; key < extents.key_count; ++key) {
      const int64_t key_start = kv_start.first + extents.keys.get_row_offset(kv_head, key);
      float dot = 0;
      for (int64_t i = thread_rank; is_active && i < extents.head_dim; i += groups.size) {
        dot = fmaf(load(thread, queries, extents.queries, query_start, i),
                   load(thread, keys, extents.keys, key_start, i), dot);
      }
      float score = apply_softcap(groups.reduce_sum(thread, dot) * scale, softcap);
      if (is_active && extents.has_mask) score += load_mask(thread, mask_start, key);
      const float new_max_score = fmaxf(max_score, score);
      const float factor = expf(max_score - new_max_score);
      const float weight = expf(score - new_max_score);
      max_score = new_max_score;
      exp_sum = fmaf(exp_sum, factor, weight);
      const int64_t value_start = kv_start.second + extents.values.get_row_offset(kv_head, key);
      for_each_column([&](int i, int64_t column) {
        sums[i] = fmaf(weight, load(thread, values, extents.values, value_start, column),
                       sums[i] * factor);
      });
    }
    const float sink = is_active && extents.has_sinks
                           ? thread.load(sinks + head * extents.sink_stride)
                           : -kInfinity;
    for_each_column([&](int i, int64_t column) {
      store_scalar(thread, {output, extents.queries.type}, row * extents.value_dim + column,
                   exp_sum == 0 ? 0 : normalize_with_sink(sums[i], max_score, exp_sum, sink));
    });
  }
};

}  // namespace temper::gpu::kernels
