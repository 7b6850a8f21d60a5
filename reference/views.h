// NumPy's rules for views and broadcasting, as lists of source element indices.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/tensor.h"
#include "runtime/graph/op.h"

namespace temper::reference {

Extents get_broadcast_shape(const Extents& left, const Extents& right);
// Returns, for each element of shape `to` in row-major order, the index of its source in shape
// `from`.
std::vector<int64_t> get_broadcast_sources(const Extents& from, const Extents& to);

// A tensor seen as [outer_count, extent, inner_count] around one axis, which may be negative.
struct AxisSplit {
  AxisSplit(const Extents& shape, int64_t signed_axis);

  int64_t get_position(int64_t outer, int64_t index, int64_t inner) const {
    return (outer * extent + index) * inner_count + inner;
  }

  size_t axis;
  int64_t outer_count = 1;
  int64_t extent;
  int64_t inner_count = 1;
};

// Returns the index along each axis of the element at row-major `position`.
Extents unravel_index(int64_t position, const Extents& shape);

// Returns, for each element of a permute or slice of a tensor of `shape`, the index of its source.
std::vector<int64_t> get_view_sources(Op op, const Attributes& attributes, const Extents& shape);

// Returns a row-major copy of the view of `input`. `op` must be permute, slice or reshape.
Tensor copy_view(Op op, const Attributes& attributes, const TensorRef& input);

}  // namespace temper::reference
