// The generator rule for `dot`, over all ranks, types and precisions.

#include <algorithm>

#include "fuzz/generate/rules.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

// Multiply-adds allowed per value of the builder's tensor size budget.
constexpr int64_t kWorkPerValue = 32;

struct OperandFills {
  Fill left;
  Fill right;
};

// A rounding error bound cannot detect TF32, or one dropped term, once K is in the hundreds. With
// the first three pairs of fills, the expected result is exact for every K.
OperandFills draw_fills(GraphBuilder& builder) {
  const Fill left = builder.draw_fill();
  const Fill right = builder.draw_fill();
  return pick_one<OperandFills>(builder.get_random(), {{Fill::probe, Fill::signs},
                                                       {Fill::signs, Fill::probe_columns},
                                                       {Fill::integers, Fill::integers},
                                                       {left, right},
                                                       {left, right}});
}

// The left operand, and the column count that the right operand should have, if any.
struct LeftOperand {
  Value value;
  std::optional<int64_t> column_count;
};

LeftOperand add_left_operand(GraphBuilder& builder, Fill fill) {
  Random& random = builder.get_random();
  // Each GPU generation has its own f16 kernel.
  const bool is_f16 = builder.get_features().has(ElementType::f16) && random.next_bool(0.25);
  const ElementType element = is_f16 ? ElementType::f16 : builder.draw_any_float_type();
  const size_t rank = builder.draw_rank(1);
  Extents shape;
  std::optional<int64_t> column_count;
  if (rank > 1 && random.next_bool(0.65)) {
    const auto [m, n, k] = builder.draw_matmul_extents();
    shape = builder.draw_shape(rank - 2, 3);
    shape.push_back(m);
    shape.push_back(k);
    column_count = n;
  } else if (random.next_bool(0.3)) {
    shape = builder.draw_shape(rank, builder.get_max_value_count());
  } else {
    // K is drawn first, and may be far longer than other extents are.
    int64_t budget = builder.get_max_value_count() * (random.next_bool(0.1) ? 16 : 2);
    // Vector loads require K to be a multiple of the vector width.
    const auto multiple = pick_one<int64_t>(random, {1, 1, 4});
    const int64_t k_extent = round_up(builder.draw_extent_from_budget(budget), multiple);
    shape = builder.draw_shape(rank - 1, std::min(budget, builder.get_max_value_count()));
    shape.push_back(k_extent);
  }
  return {builder.add_input_operand({element, shape}, OpKind::strided, fill), column_count};
}

struct DotShapes {
  Extents right;
  Extents result;
};

DotShapes draw_shapes(GraphBuilder& builder, const Extents& left,
                      std::optional<int64_t> preferred_column_count) {
  Random& random = builder.get_random();
  const size_t left_batch_rank = std::max<size_t>(left.size(), 2) - 2;
  const int64_t k_extent = left.back();
  int64_t row_count = 1;
  for (size_t axis = 0; axis + 1 < left.size(); ++axis)
    row_count *= std::max<int64_t>(left[axis], 1);
  if (!preferred_column_count && random.next_bool(0.1))
    return {{k_extent}, left.first(left.size() - 1)};

  const int64_t work = row_count * std::max<int64_t>(k_extent, 1);
  int64_t budget =
      std::min(builder.get_max_value_count() * kWorkPerValue / std::max(work, k_extent * 8),
               2 * builder.get_max_value_count() / row_count);
  if (preferred_column_count) budget = 2;
  const bool has_broadcast = builder.draw_feature(Feature::broadcasts, 0.4);
  const size_t max_batch_rank = std::min(left_batch_rank + 2, builder.get_features().max_rank - 2);
  const size_t right_batch_rank =
      has_broadcast ? random.next_below(max_batch_rank + 1) : left_batch_rank;
  DotShapes shapes;
  for (size_t axis_from_end = std::max(left_batch_rank, right_batch_rank); axis_from_end > 0;
       --axis_from_end) {
    int64_t extent = axis_from_end <= left_batch_rank ? left[left_batch_rank - axis_from_end] : 1;
    const bool is_broadcast = has_broadcast && extent == 1 && axis_from_end <= right_batch_rank;
    if (is_broadcast) extent = builder.draw_extent(std::min<int64_t>(budget, 4));
    if (is_broadcast) budget /= std::max<int64_t>(extent, 1);
    shapes.result.push_back(extent);
    if (axis_from_end > right_batch_rank) continue;
    shapes.right.push_back(has_broadcast && !is_broadcast && random.next_bool(0.4) ? 1 : extent);
  }
  const int64_t column_count =
      preferred_column_count ? *preferred_column_count : builder.draw_extent(budget);
  shapes.right.push_back(k_extent);
  shapes.right.push_back(column_count);
  if (left.size() > 1) shapes.result.push_back(left[left.size() - 2]);
  shapes.result.push_back(column_count);
  return shapes;
}

}  // namespace

Value add_dot(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const OperandFills fills = draw_fills(builder);
  const bool has_new_operands = random.next_bool(0.6);
  const auto [left, column_count] = has_new_operands ? add_left_operand(builder, fills.left)
                                                     : LeftOperand{builder.draw_float_operand(1)};
  const DotShapes shapes = draw_shapes(builder, left.shape, column_count);
  const TensorType type{left.element, shapes.right};
  const Value right = has_new_operands
                          ? builder.add_input_operand(type, OpKind::strided, fills.right)
                          : builder.draw_operand(type, OpKind::strided);
  const Value value = builder.add_op(Op::dot, {left, right}, {ElementType::f32, shapes.result});
  if (random.next_bool(0.8)) {
    using enum Precision;
    builder.get_node(value).precision = pick_one(random, {ieee, ieee, tf32, tf32x3});
  }
  return value;
}

}  // namespace temper::fuzz
