#include "runtime/graph/tensor.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace temper {
namespace {

size_t get_byte_count(ElementType type, int64_t values) {
  return static_cast<size_t>(values / get_block_size(type) * get_block_bytes(type));
}

void check_rank(size_t rank) {
  if (rank > kMaxRank) {
    fail(ErrorCode::invalid_graph, "{} axes are more than the {} that a tensor may have", rank,
         kMaxRank);
  }
}

}  // namespace

Extents::Extents(std::span<const int64_t> values) : size_(values.size()) {
  check_rank(size_);
  std::ranges::copy(values, values_.begin());
}

void Extents::push_back(int64_t value) {
  check_rank(size_ + 1);
  values_[size_++] = value;
}

int64_t Extents::get_product() const {
  int64_t product = 1;
  for (const int64_t value : *this) product *= value;
  return product;
}

size_t TensorType::get_size_bytes() const { return get_byte_count(element, get_element_count()); }

TensorType flatten_to_matrix(const TensorType& type) {
  return {type.element, {type.shape.first(type.get_rank() - 1).get_product(), type.shape.back()}};
}

void validate_type(const TensorType& type) {
  // Every block type takes less than two bytes per value.
  std::optional<int64_t> bytes = is_scalar(type.element) ? get_block_bytes(type.element) : 2;
  for (const int64_t extent : type.shape) {
    if (extent < 0) fail(ErrorCode::invalid_graph, "{} has a negative extent", to_string(type));
    if (bytes) bytes = checked_multiply(*bytes, std::max<int64_t>(extent, 1));
  }
  if (!bytes || *bytes > kMaxTensorBytes) {
    fail(ErrorCode::invalid_graph, "the size of {} overflows: a tensor may have at most {}",
         to_string(type), format_bytes(kMaxTensorBytes));
  }
  const int64_t block_size = get_block_size(type.element);
  if ((type.shape.empty() ? 1 : type.shape.back()) % block_size != 0) {
    fail(ErrorCode::invalid_graph, "the last axis of {} is not a multiple of its block of {}",
         to_string(type), block_size);
  }
}

Layout Layout::make_contiguous(const TensorType& type) {
  Layout layout{type, type.shape};
  int64_t stride = 1;
  for (size_t axis = type.get_rank(); axis-- > 0;) {
    layout.strides[axis] = stride;
    stride *= std::max<int64_t>(type.shape[axis], 1);
  }
  return layout;
}

bool Layout::is_contiguous() const {
  if (get_element_count() == 0) return true;
  int64_t stride = 1;
  for (size_t axis = get_rank(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != stride) return false;
    stride *= shape[axis];
  }
  return true;
}

size_t Layout::get_offset_bytes() const { return get_byte_count(element, offset); }

Extents get_broadcast_strides(const Layout& layout, const Extents& shape) {
  Extents strides = shape;
  const size_t missing_axis_count = shape.size() - layout.get_rank();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool is_broadcast =
        axis < missing_axis_count || layout.shape[axis - missing_axis_count] == 1;
    strides[axis] = is_broadcast ? 0 : layout.strides[axis - missing_axis_count];
  }
  return strides;
}

std::string to_string(const Extents& extents) {
  return fmt::format("[{}]", fmt::join(extents, ", "));
}

std::string to_string(const TensorType& type) {
  return fmt::format("{}{}", get_name(type.element), to_string(type.shape));
}

}  // namespace temper
