// Ops that select elements: concat, top_k and take_along_axis.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/expectation.h"
#include "reference/rounding.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

Expectation make_exact_expectation(const TensorType& type) {
  Expectation expected(Array(get_row_count(type), get_column_count(type)));
  expected.has_signed_zeros = true;
  return expected;
}

// Returns the indices of `values`, from the largest to the smallest.
std::vector<Index> sort_descending(const Array& values) {
  std::vector<Index> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](Index left, Index right) {
    return !std::isnan(values(right)) && !(values(left) <= values(right));
  });
  return order;
}

// Returns, for each entry of `order`, whether a target must have the same index there: its interval
// must be apart from every other, unless both values are exact.
std::vector<bool> find_certain_ranks(const std::vector<Index>& order, const Array& values,
                                     const Array& radius) {
  std::vector<bool> is_certain(order.size(), !radius.hasNaN());
  for (const double sign : {1.0, -1.0}) {
    // The nearest ends of the intervals that were visited, and of those that are not exact.
    double nearest = kInfinity;
    double nearest_uncertain = kInfinity;
    for (size_t step = 0; step < order.size(); ++step) {
      const size_t rank = sign > 0 ? step : order.size() - 1 - step;
      const double value = sign * values(order[rank]);
      const double distance = radius(order[rank]);
      if (!std::isfinite(value)) continue;
      if (value + distance >= (distance == 0 ? nearest_uncertain : nearest))
        is_certain[rank] = false;
      nearest = std::min(nearest, value - distance);
      if (distance != 0) nearest_uncertain = std::min(nearest_uncertain, value - distance);
    }
  }
  return is_certain;
}

}  // namespace

TensorType get_concat_type(const Operation& operation) {
  TensorType type = operation.inputs[0].type;
  const size_t axis = AxisSplit(type.shape, operation.attributes.axis).axis;
  for (const TensorRef& input : operation.inputs.subspan(1))
    type.shape[axis] += input.type.shape[axis];
  return type;
}

TensorType get_top_k_type(const Operation& operation) {
  Extents shape = operation.inputs[0].type.shape;
  shape.back() = operation.attributes.k;
  return {ElementType::i32, shape};
}

TensorType get_take_along_axis_type(const Operation& operation) {
  TensorType type = operation.inputs[0].type;
  type.shape[AxisSplit(type.shape, operation.attributes.axis).axis] = 1;
  return {type.element, get_broadcast_shape(type.shape, operation.inputs[1].type.shape)};
}

Expectation expect_concat(const Operation& operation) {
  const TensorType type = get_concat_type(operation);
  const AxisSplit output(type.shape, operation.attributes.axis);
  Expectation expected = make_exact_expectation(type);
  int64_t first = 0;
  for (size_t input = 0; input < operation.inputs.size(); ++input) {
    const Array x = to_array(operation.inputs[input]);
    const Array radius = get_radius(operation, input);
    const int64_t extent = operation.inputs[input].type.shape[output.axis];
    const int64_t run_size = extent * output.inner_count;
    for (Index index = 0; index < x.size(); ++index) {
      const Index position = output.get_position(index / run_size, first, index % run_size);
      expected.value(position) = x(index);
      expected.bound(position) = radius(index);
    }
    first += extent;
  }
  return expected;
}

Expectation expect_top_k(const Operation& operation) {
  const Array x = to_array(operation.inputs[0]);
  const Array radius = get_radius(operation, 0);
  Expectation expected = make_exact_expectation(get_top_k_type(operation));
  for (Index row = 0; row < x.rows(); ++row) {
    const Array values = x.row(row);
    const std::vector<Index> order = sort_descending(values);
    const std::vector<bool> is_certain = find_certain_ranks(order, values, radius.row(row));
    for (Index rank = 0; rank < expected.value.cols(); ++rank) {
      expected.value(row, rank) = static_cast<double>(order[rank]);
      if (!is_certain[rank]) expected.bound(row, rank) = kNan;
    }
  }
  return expected;
}

Expectation expect_take_along_axis(const Operation& operation) {
  const TensorType type = get_take_along_axis_type(operation);
  const Array x = to_array(operation.inputs[0]);
  const Array radius = get_radius(operation, 0);
  const Array indices = to_array(operation.inputs[1]);
  const Array index_radius = get_radius(operation, 1);
  Extents line_shape = operation.inputs[0].type.shape;
  const AxisSplit split(line_shape, operation.attributes.axis);
  line_shape[split.axis] = 1;
  const std::vector<int64_t> lines = get_broadcast_sources(line_shape, type.shape);
  const std::vector<int64_t> index_sources =
      get_broadcast_sources(operation.inputs[1].type.shape, type.shape);

  Expectation expected = make_exact_expectation(type);
  for (Index position = 0; position < expected.value.size(); ++position) {
    const auto index = static_cast<int64_t>(indices(index_sources[position]));
    expected.value(position) = is_integral(type.element) ? 0 : kNan;
    if (index_radius(index_sources[position]) != 0) {
      expected.bound(position) = kNan;
    } else if (-split.extent <= index && index < split.extent) {
      const Index source = split.get_position(lines[position] / split.inner_count,
                                              (index + split.extent) % split.extent,
                                              lines[position] % split.inner_count);
      expected.value(position) = x(source);
      expected.bound(position) = radius(source);
    }
  }
  return expected;
}

}  // namespace temper::reference
