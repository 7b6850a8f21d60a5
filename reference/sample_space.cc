#include "reference/sample_space.h"

#include <algorithm>

#include "reference/array.h"

namespace temper::reference {
namespace {

constexpr size_t kMaskInput = 3;   // Of `dense_attention`.
constexpr size_t kSinksInput = 5;  // Of `attention`.

// Adds the output axis `axis` to `space`. `pairs` lists the inputs that have it, and their axes. An
// input that is missing or is broadcast along the axis is left out.
void add_axis(SampleSpace& space, size_t axis,
              const std::vector<std::pair<size_t, size_t>>& pairs) {
  SampleAxis added{axis, std::vector<std::optional<size_t>>(space.input_shapes.size())};
  for (const auto& [input, input_axis] : pairs) {
    if (input < space.input_shapes.size() &&
        space.input_shapes[input][input_axis] == space.output_shape[axis]) {
      added.input_axes[input] = input_axis;
    }
  }
  space.axes.push_back(std::move(added));
}

// Adds the output axis `axis`, which every input has at the same distance from its last axis.
void add_broadcast_axis(SampleSpace& space, size_t axis) {
  const size_t distance = space.output_shape.size() - axis;
  std::vector<std::pair<size_t, size_t>> pairs;
  for (size_t input = 0; input < space.input_shapes.size(); ++input) {
    const size_t rank = space.input_shapes[input].size();
    if (rank >= distance) pairs.emplace_back(input, rank - distance);
  }
  add_axis(space, axis, pairs);
}

// Adds all output axes but the last `excluded_count`.
void add_broadcast_axes(SampleSpace& space, size_t excluded_count) {
  for (size_t axis = 0; axis + excluded_count < space.output_shape.size(); ++axis) {
    add_broadcast_axis(space, axis);
  }
}

void add_dot_axes(SampleSpace& space) {
  Extents& left = space.input_shapes[0];
  Extents& right = space.input_shapes[1];
  // A vector becomes a matrix of one row or one column.
  if (left.size() == 1) left = {1, left[0]};
  if (right.size() == 1) right = {right[0], 1};
  space.output_shape = space.output_shape.first(std::max(left.size(), right.size()) - 2);
  space.output_shape.push_back(left[left.size() - 2]);
  space.output_shape.push_back(right.back());
  add_broadcast_axes(space, 2);
  add_axis(space, space.output_shape.size() - 2, {{0, left.size() - 2}});
  add_axis(space, space.output_shape.size() - 1, {{1, right.size() - 1}});
}

// The head axis is split into KV heads and the query heads of each.
void add_attention_axes(const Operation& operation, SampleSpace& space) {
  const Extents queries = space.output_shape;
  const int64_t kv_head_count = space.input_shapes[1][1];
  const int64_t group_size = queries[1] / kv_head_count;
  space.output_shape = space.input_shapes[0] = {queries[0], kv_head_count, group_size, queries[2]};
  if (space.input_shapes.size() > kSinksInput) {
    space.input_shapes[kSinksInput] = {kv_head_count, group_size};
  }
  add_axis(space, 0, {{0, 0}, {4, 0}});
  add_axis(space, 1, {{0, 1}, {1, 1}, {2, 1}, {kSinksInput, 0}});
  add_axis(space, 2, {{0, 2}, {kSinksInput, 1}});

  const Array ranges = to_array(operation.inputs[4]);
  const auto capacity = static_cast<double>(space.input_shapes[3][1] * space.input_shapes[1][2]);
  const Array lengths = ranges.col(2) - ranges.col(1);
  space.position_count = static_cast<int64_t>(lengths.max(0.0).min(capacity).mean());
}

// Heads are sampled only if all share one KV head, or each has its own.
void add_dense_attention_axes(SampleSpace& space) {
  const size_t rank = space.output_shape.size();
  const Extents& keys = space.input_shapes[1];
  space.position_count = keys[rank - 2];
  const size_t mask_rank =
      space.input_shapes.size() > kMaskInput ? space.input_shapes[kMaskInput].size() : 0;
  const auto add_query_axis = [&](size_t axis, std::vector<std::pair<size_t, size_t>> pairs) {
    pairs.emplace_back(0, axis);
    if (mask_rank + axis >= rank) pairs.emplace_back(kMaskInput, mask_rank + axis - rank);
    add_axis(space, axis, pairs);
  };
  add_query_axis(rank - 2, {});
  for (size_t axis = 0; axis + 3 < rank; ++axis) add_query_axis(axis, {{1, axis}, {2, axis}});
  if (rank > 2 && (keys[rank - 3] == 1 || keys[rank - 3] == space.output_shape[rank - 3])) {
    add_query_axis(rank - 3, {{1, rank - 3}, {2, rank - 3}, {kMaskInput + 1, 0}});
  }
}

// Adds the axes along which the output has the extent of input 0, except `excluded_axis`.
void add_kept_axes(SampleSpace& space, std::optional<size_t> excluded_axis) {
  for (size_t axis = 0; axis < space.output_shape.size(); ++axis) {
    if (axis != excluded_axis && space.input_shapes[0][axis] == space.output_shape[axis]) {
      add_broadcast_axis(space, axis);
    }
  }
}

double count_values(const Extents& shape) { return static_cast<double>(shape.get_product()); }

}  // namespace

SampleSpace SampleSpace::with_extent(const SampleAxis& axis, int64_t extent) const {
  SampleSpace result = *this;
  result.output_shape[axis.output_axis] = extent;
  for (size_t input = 0; input < input_shapes.size(); ++input) {
    if (axis.input_axes[input]) result.input_shapes[input][*axis.input_axes[input]] = extent;
  }
  return result;
}

SampleSpace make_sample_space(const Operation& operation, const TensorType& output) {
  SampleSpace space{output.shape};
  for (const TensorRef& input : operation.inputs) space.input_shapes.push_back(input.type.shape);
  const Op op = operation.op;
  if (op == Op::cast || get_definition(op).kind == OpKind::elementwise) {
    add_broadcast_axes(space, is_scalar(output.element) ? 0 : 1);
  } else if (op == Op::softmax || op == Op::rms_norm || op == Op::layer_norm || op == Op::top_k) {
    add_broadcast_axes(space, 1);
  } else if (op == Op::sum || op == Op::mean || op == Op::max) {
    add_kept_axes(space, std::nullopt);
  } else if (op == Op::cumsum || op == Op::take_along_axis || op == Op::concat) {
    add_kept_axes(space, resolve_axis(operation.attributes.axis, output.get_rank()));
  } else if (op == Op::indexed_linear) {
    add_axis(space, 0, {{0, 0}, {2, 0}});
    add_axis(space, 2, {{1, 1}});
  } else if (op == Op::dense_attention) {
    add_dense_attention_axes(space);
  } else if (op == Op::rope) {
    add_axis(space, 0, {{0, 0}, {1, 0}});
    add_axis(space, 1, {{0, 1}});
  } else if (op == Op::gather) {
    add_axis(space, 0, {{1, 0}});
  } else if (op == Op::dot) {
    add_dot_axes(space);
  } else if (op == Op::linear) {
    for (size_t axis = 0; axis + 1 < output.get_rank(); ++axis) add_axis(space, axis, {{0, axis}});
    add_axis(space, output.get_rank() - 1, {{1, 0}});
  } else if (op == Op::attention) {
    add_attention_axes(operation, space);
  }
  return space;
}

Extents restore_shape(Op op, std::optional<size_t> input, const Extents& shape) {
  if (op != Op::attention) return shape;
  if (input == kSinksInput) return {shape.get_product()};
  return input.value_or(0) == 0 ? Extents{shape[0], shape[1] * shape[2], shape[3]} : shape;
}

// The constants were measured on one core of an AMD Zen 3. They decide only the size of a sample.
double estimate_check_cost(Op op, const SampleSpace& space) {
  const double output_count = count_values(space.output_shape);
  if (op == Op::attention) {
    const auto head_dim = static_cast<double>(space.output_shape[3]);
    const double head_count = count_values(space.output_shape.first(2));
    return static_cast<double>(space.position_count + 16) *
           (12 * head_count * head_dim + output_count * (2 + 150 / head_dim));
  }
  if (op == Op::gather) return 20 * output_count;
  double input_count = 0;
  for (const Extents& shape : space.input_shapes) input_count += count_values(shape);
  if (op == Op::dense_attention) {
    const auto value_dim = static_cast<double>(space.output_shape.back());
    return 5 * input_count +
           static_cast<double>(space.position_count) * output_count * (2 + 150 / value_dim);
  }
  if (op == Op::dot || op == Op::linear || op == Op::indexed_linear) {
    const auto depth = static_cast<double>(space.input_shapes[0].back());
    return 8 * input_count + output_count * (25 + depth / 8);
  }
  return (op == Op::top_k ? 40 : 8) * input_count + (op == Op::softmax ? 150 : 30) * output_count;
}

}  // namespace temper::reference
