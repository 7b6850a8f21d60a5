#include "runtime/graph/strided_problems.h"

#include <algorithm>

namespace temper {

Extents get_reduced_extents(const Extents& shape, const Extents& axes) {
  Extents extents;
  while (extents.size() < shape.size()) extents.push_back(1);
  for (const int64_t entry : axes) {
    const size_t axis = resolve_axis(entry, shape.size());
    extents[axis] = shape[axis];
  }
  return extents;
}

bool keeps_innermost_axis(const Extents& shape, const Extents& reduced_extents) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > 1) return reduced_extents[axis] == 1;
  }
  return true;
}

Extents get_take_strides(Layout x, size_t axis, const Extents& shape) {
  x.shape[axis] = 1;
  x.strides[axis] = 0;
  return get_broadcast_strides(x, shape);
}

DenseAttentionProblem::DenseAttentionProblem(std::span<const Layout> inputs) {
  const Extents& queries = inputs[0].shape;
  const Extents& values = inputs[2].shape;
  const size_t rank = queries.size();
  extents = {.query_count = queries[rank - 2],
             .key_count = values[rank - 2],
             .head_dim = queries.back(),
             .value_dim = values.back(),
             .has_mask = inputs.size() > 3,
             .has_sinks = inputs.size() > get_sinks_position(Op::dense_attention)};
  if (extents.has_sinks) extents.sink_stride = inputs.back().strides[0];
  if (rank > 2) {
    extents.head_count = queries[rank - 3];
    extents.group_size = queries[rank - 3] / values[rank - 3];
    batch_shape = queries.first(rank - 3);
  }
  const std::array operands = {&extents.queries, &extents.keys, &extents.values, &extents.mask};
  for (size_t position = 0; position < std::min(inputs.size(), operands.size()); ++position) {
    // Only the rank of the target shape matters.
    const Extents strides = get_broadcast_strides(inputs[position], queries);
    *operands[position] = {inputs[position].element, rank > 2 ? strides[rank - 3] : 0,
                           strides[rank - 2], strides[rank - 1]};
    batch_strides[position] = strides.first(batch_shape.size());
  }
}

}  // namespace temper
