#include "reference/views.h"

#include <algorithm>

namespace temper::reference {
namespace {

// Element `index` of the view is element `offset + dot(index, strides)` of its source.
struct View {
  Extents shape;
  Extents strides;
  int64_t offset = 0;
};

View make_contiguous_view(const Extents& shape) {
  View view{shape, shape};
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) view.strides[axis] = stride;
  return view;
}

View permute_view(const View& source, const Extents& axes) {
  View view;
  for (int64_t axis : axes) {
    if (axis < 0) axis += std::ssize(axes);
    view.shape.push_back(source.shape[axis]);
    view.strides.push_back(source.strides[axis]);
  }
  return view;
}

View slice_view(View view, const Extents& start, const Extents& stop) {
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t extent = view.shape[axis];
    const auto resolve = [extent](int64_t bound) {
      return std::clamp<int64_t>(bound < 0 ? bound + extent : bound, 0, extent);
    };
    view.offset += resolve(start[axis]) * view.strides[axis];
    view.shape[axis] = std::max<int64_t>(resolve(stop[axis]) - resolve(start[axis]), 0);
  }
  return view;
}

Extents resolve_reshape(const Extents& source, Extents shape) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != -1) continue;
    shape[axis] = 1;
    shape[axis] = source.get_product() / std::max<int64_t>(shape.get_product(), 1);
  }
  return shape;
}

std::vector<int64_t> get_source_indices(const View& view) {
  if (view.shape.get_product() == 0) return {};
  std::vector<int64_t> sources = {view.offset};
  sources.reserve(view.shape.get_product());
  // From the last axis outwards, each axis repeats the indices collected so far.
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    const size_t inner = sources.size();
    for (int64_t index = 1; index < view.shape[axis]; ++index) {
      for (size_t inner_index = 0; inner_index < inner; ++inner_index) {
        sources.push_back(sources[inner_index] + index * view.strides[axis]);
      }
    }
  }
  return sources;
}

View make_view(Op op, const Attributes& attributes, const Extents& shape) {
  const View source = make_contiguous_view(shape);
  return op == Op::permute ? permute_view(source, attributes.axes)
                           : slice_view(source, attributes.start, attributes.stop);
}

// Shapes are aligned at their last axes, and padded with ones in front.
Extents pad_shape(const Extents& shape, size_t rank) {
  Extents result;
  while (result.size() + shape.size() < rank) result.push_back(1);
  for (const int64_t extent : shape) result.push_back(extent);
  return result;
}

}  // namespace

Extents get_broadcast_shape(const Extents& left, const Extents& right) {
  Extents shape = pad_shape(left, right.size());
  const Extents other = pad_shape(right, left.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) shape[axis] = other[axis];
  }
  return shape;
}

std::vector<int64_t> get_broadcast_sources(const Extents& from, const Extents& to) {
  View view = make_contiguous_view(pad_shape(from, to.size()));
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = 0;
  }
  view.shape = to;
  return get_source_indices(view);
}

AxisSplit::AxisSplit(const Extents& shape, int64_t signed_axis)
    : axis(static_cast<size_t>(signed_axis + std::ssize(shape)) % shape.size()),
      extent(shape[axis]) {
  for (size_t other = 0; other < shape.size(); ++other) {
    if (other != axis) (other < axis ? outer_count : inner_count) *= shape[other];
  }
}

Extents unravel_index(int64_t position, const Extents& shape) {
  Extents index = shape;
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) {
    index[axis] = position % shape[axis];
  }
  return index;
}

std::vector<int64_t> get_view_sources(Op op, const Attributes& attributes, const Extents& shape) {
  return get_source_indices(make_view(op, attributes, shape));
}

Tensor copy_view(Op op, const Attributes& attributes, const TensorRef& input) {
  const ElementType element = input.type.element;
  if (op == Op::reshape) {
    return {{element, resolve_reshape(input.type.shape, attributes.shape)},
            {input.bytes.begin(), input.bytes.end()}};
  }
  const View view = make_view(op, attributes, input.type.shape);
  Tensor copy{{element, view.shape}};
  copy.bytes.resize(copy.type.get_size_bytes());
  const int64_t size = get_block_bytes(element);
  auto destination = copy.bytes.begin();
  for (const int64_t source_index : get_source_indices(view)) {
    destination = std::copy_n(input.bytes.begin() + source_index * size, size, destination);
  }
  return copy;
}

}  // namespace temper::reference
