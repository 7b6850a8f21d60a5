// The rules for large reductions, selections and `dense_attention`.

#include <cmath>

#include "fuzz/generate/extents.h"
#include "fuzz/generate/production_graphs.h"
#include "fuzz/generate/rules.h"

namespace temper::fuzz {

using enum ElementType;

void add_large_reduction(const ProductionContext& context, Op op) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const bool is_integer = op != Op::mean && builder.get_features().has(i32) &&
                          builder.draw_feature(Feature::integer_operands, 0.15);
  const ElementType element = is_integer ? i32 : builder.draw_float_type();
  // The reference checks at least one entire line, which may be the entire tensor.
  const TensorType type{element,
                        draw_large_shape(context, 1, estimate_element_cost(context.costs, 2) + 15)};
  // Long sums of small integers are exact.
  const Fill fill = is_integer || random.next_bool(0.6) ? Fill::integers : Fill::normal;
  const Value input =
      builder.add_input_operand(type, OpKind::strided, op == Op::max ? Fill::normal : fill);
  const size_t axis =
      random.next_bool(0.5) ? type.get_rank() - 1 : random.next_below(type.get_rank());
  TensorType result = type;
  if (op != Op::cumsum) result.shape[axis] = 1;
  CaseNode& node = builder.get_node(builder.add_op(op, {input}, result));
  if (op == Op::cumsum) {
    node.axis = static_cast<int64_t>(axis);
  } else {
    node.axes = std::vector{static_cast<int64_t>(axis)};
  }
}

void add_large_top_k(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = builder.draw_float_type();
  const bool is_sampling = random.next_bool(0.35) && builder.get_features().max_rank > 1;
  const int64_t max_k = is_sampling ? pick_one(random, {1, 20, 40, 50, 64, 100, 256})
                                    : draw_log_uniform(random, 1, 1024);
  // A GPU kernel may pass over a row once for each index.
  const double element_cost = estimate_element_cost(context.costs, 1) + 20 +
                              multiply_extents(max_k, context.costs.multiply_add);
  const TensorType type{element, is_sampling
                                     ? Extents{1, random.choose(RealExtents::kVocabularySizes)}
                                     : draw_large_shape(context, 1, element_cost)};
  const Value input = builder.add_leaf(
      Op::input, type, pick_one(random, {Fill::normal, Fill::normal, Fill::integers}));
  Extents shape = type.shape;
  shape.back() = std::min(max_k, shape.back());
  const Value indices = builder.add_op(Op::top_k, {input}, {i32, shape});
  builder.get_node(indices).k = shape.back();
  if (!builder.get_features().has(Op::take_along_axis)) return;
  builder.get_node(builder.add_op(Op::take_along_axis, {input, indices}, {element, shape})).axis =
      -1;
}

void add_large_concat(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = builder.draw_float_type();
  // The reference checks every element.
  TensorType part{element,
                  draw_large_shape(context, 1, 2 * estimate_element_cost(context.costs, 1) + 80)};
  const size_t axis = random.next_below(part.get_rank());
  TensorType result = part;
  const Value first = builder.add_input_operand(part, OpKind::strided, Fill::normal);
  part.shape[axis] = draw_log_uniform(random, 1, part.shape[axis]);
  result.shape[axis] += part.shape[axis];
  const Value second = builder.add_input_operand(part, OpKind::strided, Fill::normal);
  builder.get_node(builder.add_op(Op::concat, {first, second}, result)).axis =
      static_cast<int64_t>(axis);
}

void add_large_dense_attention(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = builder.draw_float_type();
  const bool has_mask = builder.draw_feature(Feature::realistic_values, 0.6);
  int64_t kv_head_count = 1;
  int64_t group_size = 1;
  int64_t query_count = 0;
  int64_t key_count = 0;
  int64_t head_dim = 0;
  const auto head_dim_step = pick_one<int64_t>(random, {1, 8, 64});
  std::vector<ExtentRange> ranges = {{&query_count, &RealExtents::kTokenCounts, 4200},
                                     {&key_count, &RealExtents::kContextLengths, 140'000, 1, 8},
                                     {&head_dim, &RealExtents::kHeadDims, 600, head_dim_step}};
  const bool has_heads = builder.get_features().max_rank > 2;
  if (has_heads) ranges.push_back({&kv_head_count, &RealExtents::kSmallCounts, 70});
  if (has_heads && random.next_bool(0.5))
    ranges.push_back({&group_size, &RealExtents::kSmallCounts, 32});
  const UnitCosts& costs = context.costs;
  draw_extents(random, ranges, context.budget, [&] {
    const double row_count = multiply_extents(kv_head_count, group_size, query_count);
    return multiply_extents(
               key_count,
               300 +
                   multiply_extents(head_dim,
                                    28 + 8 * costs.byte * static_cast<double>(kv_head_count)) +
                   multiply_extents(has_mask ? query_count : 0, 5 + 4 * costs.byte) +
                   row_count *
                       (2 * costs.score + multiply_extents(6, head_dim, costs.multiply_add))) +
           row_count * multiply_extents(head_dim, 8 * costs.byte + costs.value);
  });
  const auto add_heads = [&](int64_t head_count, int64_t row_count) {
    const Extents shape =
        has_heads ? Extents{head_count, row_count, head_dim} : Extents{row_count, head_dim};
    return builder.add_leaf(Op::input, {element, shape}, Fill::normal);
  };
  std::vector<Value> inputs = {add_heads(kv_head_count * group_size, query_count),
                               add_heads(kv_head_count, key_count),
                               add_heads(kv_head_count, key_count)};
  if (has_mask)
    inputs.push_back(
        builder.add_leaf(Op::input, {element, {query_count, key_count}}, builder.draw_mask_fill()));
  const Value value = builder.add_op(Op::dense_attention, inputs, inputs.front());
  builder.get_node(value).scale = draw_attention_scale(random, key_count, head_dim);
}

}  // namespace temper::fuzz
