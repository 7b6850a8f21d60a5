// The operands of the reductions, `take_along_axis` and `dense_attention`, in the form that all
// backends iterate over. The layouts must have passed the op's shape rule.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/graph/op.h"

namespace temper {

// Returns `shape` with extent 1 on every axis that is not among `axes`.
Extents get_reduced_extents(const Extents& shape, const Extents& axes);

// Returns whether the last axis of `shape` with an extent above 1 has extent 1 in
// `reduced_extents`. Consecutive outputs of the reduction then read consecutive inputs.
bool keeps_innermost_axis(const Extents& shape, const Extents& reduced_extents);

// Returns the strides of `x` for the output of `take_along_axis`, which has `shape`: 0 on `axis`.
Extents get_take_strides(Layout x, size_t axis, const Extents& shape);

// Returns the element that `take_along_axis` yields for an index out of range, in the low bits.
// With all bits set, it is a NaN in every float type.
constexpr uint32_t get_out_of_range_bits(ElementType type) {
  return is_integral(type) ? 0 : UINT32_MAX;
}

// The matrices of one operand of `dense_attention`. Strides are in values.
struct AttentionOperand {
  ElementType type = ElementType::f32;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  constexpr int64_t get_row_offset(int64_t head, int64_t row) const {
    return head * head_stride + row * row_stride;
  }
};

struct DenseAttentionExtents {
  int64_t head_count = 1;
  int64_t group_size = 1;  // Query heads per KV head.
  int64_t query_count = 0;
  int64_t key_count = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  AttentionOperand queries;
  AttentionOperand keys;
  AttentionOperand values;
  AttentionOperand mask;
  int64_t sink_stride = 0;
  bool has_mask = false;
  bool has_sinks = false;
};

struct DenseAttentionProblem {
  explicit DenseAttentionProblem(std::span<const Layout> inputs);

  DenseAttentionExtents extents;
  Extents batch_shape;
  std::array<Extents, 4> batch_strides;  // Of the queries, keys, values and mask.
};

}  // namespace temper
