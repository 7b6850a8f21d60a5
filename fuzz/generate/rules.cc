#include "fuzz/generate/rules.h"

#include <algorithm>
#include <numeric>

#include "fuzz/generate/support.h"

namespace temper::fuzz {
namespace {

Value draw_scalar_operand(GraphBuilder& builder) {
  if (builder.get_features().has(ElementType::i32) && builder.get_random().next_bool(0.05)) {
    const Extents shape = builder.draw_shape(builder.draw_rank(), builder.get_max_value_count());
    return builder.add_input_operand({ElementType::i32, shape}, OpKind::strided,
                                     builder.draw_fill());
  }
  const ElementType byte_type = pick_one(
      builder.get_random(), {ElementType::boolean, ElementType::f8_e4m3, ElementType::f8_e5m2});
  if (builder.get_features().has(byte_type) && builder.get_random().next_bool(0.1)) {
    const Extents shape = builder.draw_shape(builder.draw_rank(), builder.get_max_value_count());
    return builder.add_input_operand({byte_type, shape}, OpKind::strided, builder.draw_fill());
  }
  const auto reused =
      builder.draw_reusable_value([](const Value& value) { return is_scalar(value.element); });
  return reused ? *reused : builder.draw_float_operand();
}

Value add_random_leaf(GraphBuilder& builder, Op op) {
  const ElementType element = builder.draw_float_type();
  const Extents shape = builder.draw_shape(builder.draw_rank(), builder.get_max_value_count());
  return builder.add_leaf(op, {element, shape}, builder.draw_fill());
}

Value add_random_permute(GraphBuilder& builder) {
  const Value input = draw_scalar_operand(builder);
  std::vector<int64_t> axes(input.get_rank());
  std::iota(axes.begin(), axes.end(), 0);
  shuffle(builder.get_random(), axes);
  return builder.add_permute(input, axes);
}

Value add_reshape(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const Value input = draw_scalar_operand(builder);
  const size_t rank = builder.draw_rank(input.get_element_count() == 1 ? 0 : 1);
  // Distributes the prime factors of each extent over the new axes.
  std::vector<int64_t> shape(rank, 1);
  for (int64_t extent : input.shape) {
    for (const int64_t prime : {2, 3, 5}) {
      for (; extent > 1 && extent % prime == 0; extent /= prime)
        shape[random.next_below(rank)] *= prime;
    }
    if (extent != 1) shape[random.next_below(rank)] *= extent;
  }
  const Value value = builder.add_op(Op::reshape, {input}, {input.element, Extents(shape)});
  if (rank > 0 && input.get_element_count() > 0 && random.next_bool(0.3))
    shape[random.next_below(rank)] = -1;
  builder.get_node(value).shape = shape;
  return value;
}

ElementType draw_cast_type(GraphBuilder& builder, const Value& input) {
  const Features& features = builder.get_features();
  const bool converts_integers = features.has(Feature::integer_operands);
  if (input.element == ElementType::i32 && !converts_integers) return ElementType::i32;
  const double choice = builder.get_random().next_unit();
  if (choice < 0.1 && converts_integers && features.has(ElementType::i32)) return ElementType::i32;
  if (choice > 0.92 && features.has(ElementType::boolean)) return ElementType::boolean;
  // A value beyond 448 becomes NaN in f8_e4m3.
  const bool may_overflow = input.has_wide_range && !features.has(Feature::extreme_values);
  return may_overflow ? builder.draw_float_type() : builder.draw_any_float_type();
}

Value add_random_cast(GraphBuilder& builder) {
  const Value input = draw_scalar_operand(builder);
  ElementType element = draw_cast_type(builder, input);
  const bool can_quantize = input.element == ElementType::f32 && input.get_rank() > 0 &&
                            input.shape.back() % get_block_size(ElementType::q8_activation) == 0;
  if (can_quantize && builder.get_features().has(ElementType::q8_activation) &&
      builder.get_random().next_bool(0.5)) {
    element = ElementType::q8_activation;
  }
  return add_cast(builder, input, element);
}

Value add_softmax(GraphBuilder& builder) {
  if (!builder.draw_feature(Feature::realistic_values, 0.25)) {
    const Value input = builder.draw_float_operand(1);
    return builder.add_op(Op::softmax, {input}, input);
  }
  // The rows are long enough for a mask to cover entire tiles.
  Extents shape = builder.draw_shape(builder.draw_rank(1) - 1, 4);
  shape.push_back(draw_log_uniform(builder.get_random(), 8, 511));
  const TensorType type{builder.draw_any_float_type(), shape};
  const Fill fill = builder.get_random().next_bool(0.3) ? Fill::large : builder.draw_mask_fill();
  return builder.add_op(Op::softmax, {builder.add_leaf(Op::input, type, fill)}, type);
}

// Dispatches to the rule of `op`. There is no default, so a new op fails to compile until it has a
// rule.
Value apply_rule(GraphBuilder& builder, Op op) {
  switch (op) {
    case Op::input:
    case Op::state: return add_random_leaf(builder, op);
    case Op::permute: return add_random_permute(builder);
    case Op::slice: return add_random_slice(builder, draw_scalar_operand(builder));
    case Op::reshape: return add_reshape(builder);
    case Op::cast: return add_random_cast(builder);
    case Op::add... Op::gelu_erf: return add_elementwise(builder, op);
    case Op::sum:
    case Op::mean:
    case Op::max: return add_reduction(builder, op);
    case Op::cumsum: return add_cumsum(builder);
    case Op::concat: return add_concat(builder);
    case Op::top_k: return add_top_k(builder);
    case Op::take_along_axis: return add_take_along_axis(builder);
    case Op::dense_attention: return add_dense_attention(builder);
    case Op::indexed_linear: return add_indexed_linear(builder);
    case Op::softmax: return add_softmax(builder);
    case Op::dot: return add_dot(builder);
    case Op::rms_norm:
    case Op::layer_norm: return add_norm(builder, op);
    case Op::rope: return add_rope(builder);
    case Op::gather: return add_gather(builder);
    case Op::weights:  // Weights are only generated with a consumer.
    case Op::linear: return add_linear(builder);
    case Op::cache_write: return add_cache_write(builder);
    case Op::attention: break;
  }
  return add_attention(builder);
}

// Returns the relative frequency of `op`, in proportion to the amount of code that it exercises.
size_t get_sampling_weight(Op op) {
  if (op == Op::dot || op == Op::linear) return 10;
  if (op == Op::attention) return 7;
  // These share their loops with `add` and `silu`.
  if (op == Op::sub || (op >= Op::maximum && op <= Op::sigmoid)) return 1;
  if (op >= Op::sum && op <= Op::take_along_axis) return 2;
  return get_definition(op).kind == OpKind::leaf ? 1 : 3;
}

}  // namespace

Value add_random_slice(GraphBuilder& builder, const Value& input) {
  Extents start;
  Extents shape;
  for (const int64_t extent : input.shape) {
    const bool is_full_extent = builder.get_random().next_bool(0.5);
    shape.push_back(is_full_extent ? extent : std::min(builder.draw_extent(extent), extent));
    start.push_back(builder.get_random().next_in_range(0, extent - shape.back()));
  }
  return builder.add_slice(input, start, shape);
}

Value add_cast(GraphBuilder& builder, const Value& input, ElementType element) {
  const Value value = builder.add_op(Op::cast, {input}, {element, input.shape});
  builder.get_node(value).type = get_name(element);
  return value;
}

void add_node(GraphBuilder& builder, Op op) {
  const Value value = apply_rule(builder, op);
  builder.make_reusable(value);
  // Nodes with equal signatures share a kernel, so every attribute must be part of the signature.
  if (builder.draw_feature(Feature::repeats, 0.06)) builder.add_near_duplicate(value);
}

void add_nodes(GraphBuilder& builder, size_t count) {
  std::vector<Op> ops;
  for (const Op op : builder.get_features().list_ops()) {
    if (op == Op::weights || !can_generate(builder.get_features(), op)) continue;
    ops.insert(ops.end(), get_sampling_weight(op), op);
  }
  while (builder.get_nodes().size() < count) add_node(builder, builder.get_random().choose(ops));
}

}  // namespace temper::fuzz
