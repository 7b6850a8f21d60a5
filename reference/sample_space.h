// The axes along which an op's results are independent, and the cost of checking a part of them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "reference/operation.h"

namespace temper::reference {

// An axis of the output. Selecting indices along it, and the same indices along `input_axes`, gives
// a smaller operation with the same results.
struct SampleAxis {
  size_t output_axis;
  std::vector<std::optional<size_t>> input_axes;  // By input. Empty where all of it is needed.
};

// The shapes have the same elements as the tensors, and may split or merge their axes.
struct SampleSpace {
  Extents output_shape;
  std::vector<Extents> input_shapes;
  std::vector<SampleAxis> axes;
  int64_t position_count = 0;  // For the attentions, the mean length of a range.

  // Returns this space with the extent of `axis` changed to `extent` in every shape.
  SampleSpace with_extent(const SampleAxis& axis, int64_t extent) const;
};

// The result has no axes if `operation` cannot be sampled.
SampleSpace make_sample_space(const Operation& operation, const TensorType& output);

// Returns the shape that `op` takes for the `shape` that its SampleSpace has for input `input`, or
// without `input` for the output.
Extents restore_shape(Op op, std::optional<size_t> input, const Extents& shape);

// Returns the approximate time, in nanoseconds, that check_output() takes for all of `space`.
double estimate_check_cost(Op op, const SampleSpace& space);

}  // namespace temper::reference
