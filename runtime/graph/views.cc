#include "runtime/graph/views.h"

#include <algorithm>
#include <bitset>

#include "runtime/base/error.h"

namespace temper {
namespace {

int64_t clamp_bound(int64_t bound, int64_t extent) {
  return std::clamp<int64_t>(bound < 0 ? bound + extent : bound, 0, extent);
}

}  // namespace

Layout permute_layout(const Layout& input, const Extents& axes) {
  const auto rank = static_cast<int64_t>(input.get_rank());
  Layout view = input;
  std::bitset<kMaxRank> seen;
  for (size_t position = 0; position < axes.size(); ++position) {
    if (axes[position] < -rank || axes[position] >= rank) break;
    const auto axis = static_cast<size_t>((axes[position] + rank) % rank);
    seen.set(axis);
    view.shape[position] = input.shape[axis];
    view.strides[position] = input.strides[axis];
  }
  if (axes.size() != input.get_rank() || seen.count() != input.get_rank()) {
    fail(ErrorCode::invalid_graph, "axes {} are not a permutation of the axes of {}",
         to_string(axes), to_string(input));
  }
  return view;
}

Layout slice_layout(const Layout& input, const Extents& start, const Extents& stop) {
  if (start.size() != input.get_rank() || stop.size() != input.get_rank()) {
    fail(ErrorCode::invalid_graph, "start {} and stop {} need one entry for each axis of {}",
         to_string(start), to_string(stop), to_string(input));
  }
  Layout view = input;
  for (size_t axis = 0; axis < input.get_rank(); ++axis) {
    const int64_t first = clamp_bound(start[axis], input.shape[axis]);
    view.shape[axis] = std::max<int64_t>(clamp_bound(stop[axis], input.shape[axis]) - first, 0);
    view.offset += first * input.strides[axis];
  }
  // An empty view could otherwise start past the end of its allocation.
  if (view.get_element_count() == 0) view.offset = 0;
  return view;
}

Extents resolve_reshape(const TensorType& input, Extents shape) {
  const Extents requested = shape;
  const auto inferred_axis =
      static_cast<size_t>(std::ranges::find(requested, -1) - requested.begin());
  if (inferred_axis < shape.size()) shape[inferred_axis] = 1;
  validate_type({input.element, shape});
  const int64_t known_element_count = shape.get_product();
  if (inferred_axis < shape.size() && known_element_count != 0)
    shape[inferred_axis] = input.get_element_count() / known_element_count;
  if (shape.get_product() != input.get_element_count() ||
      (inferred_axis < shape.size() && known_element_count == 0)) {
    fail(ErrorCode::invalid_graph, "the {} values of {} do not make the shape {}",
         input.get_element_count(), to_string(input), to_string(requested));
  }
  return shape;
}

Layout get_view_layout(Op op, const Layout& input, const Attributes& attributes) {
  if (op == Op::permute) return permute_layout(input, attributes.axes);
  if (op == Op::slice) return slice_layout(input, attributes.start, attributes.stop);
  if (!input.is_contiguous()) return input;
  Layout view = Layout::make_contiguous({input.element, resolve_reshape(input, attributes.shape)});
  view.offset = input.offset;
  return view;
}

}  // namespace temper
