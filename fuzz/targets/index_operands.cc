#include "fuzz/targets/index_operands.h"

#include <algorithm>

namespace temper::fuzz {
namespace {

bool is_out_of_range(double index, int64_t count) {
  return index < 0 || index >= static_cast<double>(count);
}

bool has_index_outside(const reference::Tensor& indices, int64_t count) {
  return std::ranges::any_of(reference::decode(indices),
                             [&](double index) { return is_out_of_range(index, count); });
}

bool has_invalid_range(const reference::Tensor& ranges, const Extents& table_shape,
                       int64_t page_size) {
  const std::vector<double> values = reference::decode(ranges);
  for (size_t offset = 0; offset < values.size(); offset += 3) {
    const double first = values[offset + 1];
    const double end = values[offset + 2];
    if (is_out_of_range(values[offset], table_shape[0]) || first < 0 || first > end ||
        is_out_of_range(end, table_shape[1] * page_size + 1)) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool has_index_operands(Op op) {
  return op == Op::gather || op == Op::cache_write || op == Op::attention ||
         op == Op::take_along_axis || op == Op::indexed_linear;
}

bool has_integer_operands(Op op, ElementType operand, ElementType result) {
  if (op == Op::cast) return (operand == ElementType::i32) != (result == ElementType::i32);
  return operand == ElementType::i32 && get_definition(op).kind != OpKind::view;
}

bool has_out_of_range_indices(Op op, const Attributes& attributes,
                              std::span<const reference::Tensor> inputs) {
  if (op == Op::indexed_linear) return has_index_outside(inputs[2], inputs[1].type.shape[0]);
  if (op == Op::take_along_axis) {
    const Extents& shape = inputs[0].type.shape;
    return has_index_outside(inputs[1], shape[resolve_axis(attributes.axis, shape.size())]);
  }
  if (op == Op::gather) return has_index_outside(inputs[1], inputs[0].type.shape[0]);
  if (op == Op::cache_write) {
    const Extents& cache_shape = inputs[0].type.shape;
    return has_index_outside(inputs[2], cache_shape[0] * cache_shape[2]);
  }
  if (op != Op::attention) return false;
  const Extents& cache_shape = inputs[1].type.shape;
  return has_index_outside(inputs[3], cache_shape[0]) ||
         has_invalid_range(inputs[4], inputs[3].type.shape, cache_shape[2]);
}

}  // namespace temper::fuzz
