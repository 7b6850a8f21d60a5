// Generator rules for the elementwise ops, the reductions, the selections and `dense_attention`.

#include <algorithm>

#include "fuzz/generate/rules.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

// Returns whether the target takes `type` as the data operand of `op`.
bool accepts_type(const GraphBuilder& builder, Op op, ElementType type) {
  const Features& features = builder.get_features();
  if (!features.has(type) || !is_scalar(type)) return false;
  if (is_any_float(type)) return true;
  if (op >= Op::silu && op <= Op::softmax) return false;
  // An integer divisor or argument is often outside the domain.
  if (op >= Op::div && op <= Op::rsqrt && !features.has(Feature::extreme_values)) return false;
  if (type == i32) return features.has(Feature::integer_operands);
  if (op == Op::sum || op == Op::cumsum) return features.has(i32);
  return op != Op::sub && op != Op::relu;
}

ElementType draw_operand_type(GraphBuilder& builder, Op op) {
  const ElementType integral = pick_one(builder.get_random(), {i32, i32, boolean});
  if (accepts_type(builder, op, integral) && builder.get_random().next_bool(0.2)) return integral;
  return builder.draw_any_float_type();
}

// Returns a fill whose values keep a result of `type` finite, unless the target accepts others.
Fill draw_operand_fill(GraphBuilder& builder, ElementType type) {
  if (type == i32) {
    return pick_one(builder.get_random(), {Fill::integers, Fill::large, Fill::special});
  }
  const Fill fill = builder.draw_fill();
  return is_float8(type) && !builder.get_features().has(Feature::extreme_values) ? Fill::normal
                                                                                 : fill;
}

Value add_new_operand(GraphBuilder& builder, Op op, const Extents& shape) {
  const ElementType type = draw_operand_type(builder, op);
  return builder.add_input_operand({type, shape}, OpKind::strided,
                                   draw_operand_fill(builder, type));
}

// Returns a reusable value that `op` accepts, of at least `min_rank`, or else a new input.
Value draw_data_operand(GraphBuilder& builder, Op op, size_t min_rank = 0) {
  const auto reused = builder.draw_reusable_value([&](const Value& value) {
    return accepts_type(builder, op, value.element) && value.get_rank() >= min_rank;
  });
  if (reused && builder.get_random().next_bool(0.8)) return *reused;
  return add_new_operand(
      builder, op, builder.draw_shape(builder.draw_rank(min_rank), builder.get_max_value_count()));
}

// Like draw_data_operand(), but sometimes with an axis long enough for thread groups and chunks.
Value draw_long_operand(GraphBuilder& builder, Op op, size_t min_rank) {
  if (!builder.draw_feature(Feature::long_extents, 0.25))
    return draw_data_operand(builder, op, min_rank);
  Extents shape = builder.draw_shape(builder.draw_rank(1) - 1, 4);
  shape.push_back(draw_log_uniform(builder.get_random(), 16, 2500));
  if (builder.get_random().next_bool(0.3)) shuffle(builder.get_random(), shape);
  return add_new_operand(builder, op, shape);
}

Value draw_same_type_operand(GraphBuilder& builder, const TensorType& type) {
  if (is_float(type.element)) return builder.draw_operand(type, OpKind::strided);
  return builder.add_input_operand(type, OpKind::strided, draw_operand_fill(builder, type.element));
}

// Returns a shape that broadcasts with `result`, and extends `result` by it. It omits some leading
// axes, has extent 1 on some, and may broadcast axes of `result` if `may_extend` is true.
Extents draw_broadcast_shape(GraphBuilder& builder, Extents& result, bool may_extend = true) {
  if (!builder.draw_feature(Feature::broadcasts, 0.4)) return result;
  Random& random = builder.get_random();
  may_extend &= result.get_product() > 0;
  int64_t budget = builder.get_max_value_count() / std::max<int64_t>(result.get_product(), 1);
  Extents shape;
  for (size_t axis = random.next_bool(0.5) ? random.next_below(result.size() + 1) : 0;
       axis < result.size(); ++axis) {
    const bool is_broadcast = result[axis] != 1 && random.next_bool(0.4);
    if (result[axis] == 1 && may_extend) result[axis] = builder.draw_extent_from_budget(budget);
    shape.push_back(is_broadcast ? 1 : result[axis]);
  }
  return shape;
}

// Returns `axis` as it is, or counted from the end.
int64_t draw_axis_notation(GraphBuilder& builder, size_t axis, size_t rank) {
  return static_cast<int64_t>(axis) -
         (builder.get_random().next_bool(0.3) ? static_cast<int64_t>(rank) : 0);
}

// Adds an input in the domain of a logarithm, a root or a divisor.
Value add_positive_operand(GraphBuilder& builder, const TensorType& type) {
  return builder.add_input_operand(type, OpKind::strided, Fill::positive);
}

// Returns whether an operand may be outside the domain of its op, or overflow it.
bool draw_any_domain(GraphBuilder& builder) {
  return builder.draw_feature(Feature::extreme_values, 0.6);
}

Value draw_unary_operand(GraphBuilder& builder, Op op) {
  if (op < Op::exp || op > Op::rsqrt || draw_any_domain(builder))
    return draw_data_operand(builder, op);
  const ElementType element = builder.draw_any_float_type();
  const TensorType type{element,
                        builder.draw_shape(builder.draw_rank(), builder.get_max_value_count())};
  return op == Op::exp ? builder.add_input_operand(type, OpKind::strided, Fill::normal)
                       : add_positive_operand(builder, type);
}

ElementType get_elementwise_result(Op op, ElementType operand) {
  if (op == Op::less) return boolean;
  return op >= Op::div && is_integral(operand) ? f32 : operand;
}

ElementType get_reduction_result(Op op, ElementType operand) {
  if (op == Op::mean && is_integral(operand)) return f32;
  return op != Op::max && operand == boolean ? i32 : operand;
}

// Adds the mask of a `dense_attention` whose scores have `score_shape`.
Value add_attention_mask(GraphBuilder& builder, Extents score_shape, ElementType query_type) {
  Random& random = builder.get_random();
  const Extents shape = draw_broadcast_shape(builder, score_shape, false);
  if (builder.get_features().has(boolean) && builder.draw_feature(Feature::infinite_masks, 0.2)) {
    return builder.add_input_operand({boolean, shape}, OpKind::strided, Fill::normal);
  }
  const ElementType type = random.next_bool(0.7) ? query_type : builder.draw_float_type();
  const Fill fill = random.next_bool(0.7) ? builder.draw_mask_fill() : builder.draw_fill();
  // A mask is not reusable: other ops would turn its infinities into NaN.
  return fill == Fill::masked || fill == Fill::masked_finite
             ? builder.add_leaf(Op::input, {type, shape}, fill)
             : builder.add_input_operand({type, shape}, OpKind::strided, fill);
}

}  // namespace

Value add_elementwise(GraphBuilder& builder, Op op) {
  if (get_definition(op).arity == 1) {
    const Value input = draw_unary_operand(builder, op);
    return builder.add_op(op, {input}, {get_elementwise_result(op, input.element), input.shape});
  }
  const Value first = draw_data_operand(builder, op);
  TensorType result{get_elementwise_result(op, first.element), first.shape};
  const TensorType other{first.element, draw_broadcast_shape(builder, result.shape)};
  if (op == Op::div && !draw_any_domain(builder)) {
    return builder.add_op(op, {first, add_positive_operand(builder, other)}, result);
  }
  std::vector<Value> inputs = {first, draw_same_type_operand(builder, other)};
  if (builder.get_random().next_bool(0.5)) std::swap(inputs[0], inputs[1]);
  if (op == Op::where) {
    const TensorType condition{boolean, draw_broadcast_shape(builder, result.shape)};
    inputs.insert(inputs.begin(), builder.draw_operand(condition, OpKind::strided));
  }
  return builder.add_op(op, inputs, result);
}

Value add_reduction(GraphBuilder& builder, Op op) {
  Random& random = builder.get_random();
  const Value input = draw_long_operand(builder, op, 0);
  TensorType result{get_reduction_result(op, input.element), input.shape};
  const size_t rank = input.get_rank();
  // The maximum of no elements is an error, and their mean is NaN.
  const bool reduces_empty_axes =
      op == Op::sum || (op == Op::mean && builder.get_features().has(Feature::extreme_values));
  const size_t certain_axis = random.next_bool(0.5) ? rank - 1 : random.next_below(rank + 1);
  const double probability = pick_one(random, {0.0, 0.0, 0.5, 1.0});
  std::vector<int64_t> axes;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (input.shape[axis] == 0 && !reduces_empty_axes) continue;
    if (axis != certain_axis && !random.next_bool(probability)) continue;
    axes.push_back(draw_axis_notation(builder, axis, rank));
    result.shape[axis] = 1;
  }
  shuffle(random, axes);
  const Value value = builder.add_op(op, {input}, result);
  builder.get_node(value).axes = std::move(axes);
  return value;
}

Value add_cumsum(GraphBuilder& builder) {
  const Value input = draw_long_operand(builder, Op::cumsum, 1);
  const size_t rank = input.get_rank();
  const size_t axis =
      builder.get_random().next_bool(0.4) ? rank - 1 : builder.get_random().next_below(rank);
  const Value value = builder.add_op(
      Op::cumsum, {input}, {get_reduction_result(Op::cumsum, input.element), input.shape});
  builder.get_node(value).axis = draw_axis_notation(builder, axis, rank);
  return value;
}

Value add_concat(GraphBuilder& builder) {
  Random& random = builder.get_random();
  std::vector<Value> inputs = {draw_data_operand(builder, Op::concat, 1)};
  TensorType result = inputs[0];
  const size_t axis = random.next_below(result.get_rank());
  TensorType part = result;
  part.shape[axis] = 1;
  const auto count = pick_one<size_t>(random, {1, 2, 2, 2, 2, 3, 3, kMaxArity});
  const int64_t max_extent = builder.get_max_value_count() / static_cast<int64_t>(count) /
                             std::max<int64_t>(part.get_element_count(), 1);
  while (inputs.size() < count) {
    part.shape[axis] = builder.draw_extent(max_extent + 1);
    result.shape[axis] += part.shape[axis];
    inputs.push_back(draw_same_type_operand(builder, part));
  }
  shuffle(random, inputs);
  const Value value = builder.add_op(Op::concat, inputs, result);
  builder.get_node(value).axis = draw_axis_notation(builder, axis, result.get_rank());
  return value;
}

Value add_top_k(GraphBuilder& builder) {
  const Value input = draw_long_operand(builder, Op::top_k, 1);
  const int64_t width = input.shape.back();
  const int64_t limit = builder.get_random().next_bool(0.8) ? std::min<int64_t>(width, 40) : width;
  Extents shape = input.shape;
  shape.back() = std::min(builder.draw_extent(limit), width);
  const Value value = builder.add_op(Op::top_k, {input}, {i32, shape});
  builder.get_node(value).k = shape.back();
  if (!builder.get_features().has(Op::take_along_axis) || builder.get_random().next_bool(0.6))
    return value;
  // The largest values themselves, as a router or a sampler reads them.
  const Value largest = builder.add_op(Op::take_along_axis, {input, value}, {input.element, shape});
  builder.get_node(largest).axis = -1;
  return largest;
}

Value add_take_along_axis(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const bool allows_out_of_range = builder.get_features().has(Feature::out_of_range_indices);
  Value input = draw_data_operand(builder, Op::take_along_axis, 1);
  const size_t axis = random.next_below(input.get_rank());
  TensorType result = input;
  result.shape[axis] = 1;
  if (input.shape[axis] == 0 && !allows_out_of_range)
    input = draw_same_type_operand(builder, result);
  result.shape[axis] = builder.draw_extent(
      builder.get_max_value_count() / std::max<int64_t>(result.get_element_count(), 1) + 1);
  // The indices have the full rank, and the result has their extent along the axis.
  const Extents trailing_extents = draw_broadcast_shape(builder, result.shape);
  Extents shape;
  while (shape.size() + trailing_extents.size() < result.get_rank()) shape.push_back(1);
  for (const int64_t extent : trailing_extents) shape.push_back(extent);
  shape[axis] = result.shape[axis];

  const int64_t extent = input.shape[axis];
  std::vector<double> indices(static_cast<size_t>(shape.get_product()));
  for (double& index : indices) {
    index = draw_index(builder, extent);
    // Negative indices are valid down to -extent, but few libraries take them.
    if (index > INT32_MIN && index < 0x1p30 &&
        builder.draw_feature(Feature::out_of_range_indices, 0.2))
      index -= static_cast<double>(extent);
  }
  const Value value = builder.add_op(
      Op::take_along_axis, {input, builder.add_index_input(shape, std::move(indices))}, result);
  builder.get_node(value).axis = draw_axis_notation(builder, axis, result.get_rank());
  return value;
}

Value add_dense_attention(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const size_t rank = random.next_bool(0.6) ? std::min<size_t>(builder.get_features().max_rank, 4)
                                            : builder.draw_rank(2);
  Extents query_shape = builder.draw_shape(std::max<size_t>(rank, 3) - 3, 3);
  Extents key_shape = query_shape;
  // NOLINTNEXTLINE(modernize-loop-convert): the iterators of Extents are read-only.
  for (size_t axis = 0; axis < key_shape.size(); ++axis) {
    if (builder.draw_feature(Feature::broadcasts, 0.15)) key_shape[axis] = 1;
  }
  if (rank > 2) {
    key_shape.push_back(random.next_in_range(1, 2));
    query_shape.push_back(key_shape.back() * builder.draw_extent(4));
  }
  const int64_t head_dim = random.next_bool(0.3) ? pick_one<int64_t>(random, {16, 32, 64, 80, 128})
                                                 : builder.draw_extent(20);
  const int64_t value_dim = random.next_bool(0.75) ? head_dim : builder.draw_extent(300);
  // An attention score costs several times as much as a multiply-add.
  const int64_t work =
      std::max(builder.draw_long_matmul_work().value_or(0) / 8, 4 * builder.get_max_matmul_work());
  const int64_t budget = std::max<int64_t>(
      work / std::max<int64_t>(query_shape.get_product() * (head_dim + value_dim), 16), 6);
  const int64_t key_count = builder.draw_extent(std::min<int64_t>(budget, 2048));
  query_shape.push_back(
      builder.draw_extent(std::clamp<int64_t>(budget / std::max<int64_t>(key_count, 1), 2, 140)));
  key_shape.push_back(key_count);

  const auto append = [](Extents shape, int64_t extent) {
    shape.push_back(extent);
    return shape;
  };
  const ElementType query_type = builder.draw_any_float_type();
  const ElementType key_type = random.next_bool(0.8) ? query_type : builder.draw_any_float_type();
  std::vector<Value> inputs = {
      draw_same_type_operand(builder, {query_type, append(query_shape, head_dim)}),
      draw_same_type_operand(builder, {key_type, append(key_shape, head_dim)}),
      draw_same_type_operand(builder, {key_type, append(key_shape, value_dim)})};
  if (random.next_bool(0.75)) {
    inputs.push_back(add_attention_mask(builder, append(query_shape, key_count), query_type));
    draw_sinks(builder, rank > 2 ? query_shape[rank - 3] : 1, OpKind::strided, inputs);
  }
  const Value value =
      builder.add_op(Op::dense_attention, inputs, {query_type, append(query_shape, value_dim)});
  if (random.next_bool(0.9))
    builder.get_node(value).scale = pick_one(random, {0.125F, 0.125F, 0.3F, 8.0F, 0.0F, -1.0F});
  draw_softcap(builder, value);
  return value;
}

void draw_softcap(GraphBuilder& builder, const Value& value) {
  if (!builder.draw_feature(Feature::softcap, 0.25)) return;
  builder.get_node(value).softcap = pick_one(builder.get_random(), {0.5F, 2.0F, 30.0F, 50.0F});
}

void draw_sinks(GraphBuilder& builder, int64_t head_count, OpKind kind,
                std::vector<Value>& inputs) {
  if (!builder.draw_feature(Feature::sinks, 0.25)) return;
  inputs.push_back(builder.draw_operand({f32, {head_count}}, kind));
}

}  // namespace temper::fuzz
