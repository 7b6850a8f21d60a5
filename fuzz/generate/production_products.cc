// The rules for large ops that read a matrix: products, feed-forward layers and gathers.

#include "fuzz/generate/extents.h"
#include "fuzz/generate/production_graphs.h"
#include "fuzz/generate/rules.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

constexpr int64_t kMaxTokenCount = 1 << 17;

ElementType draw_matrix_type(GraphBuilder& builder, bool can_quantize) {
  Random& random = builder.get_random();
  if (!can_quantize || random.next_bool(0.25)) return builder.draw_float_type();
  // Most published files have these.
  const std::vector<ElementType> common =
      builder.get_features().filter_enabled(std::array{q4_k, q6_k, q8_0, q4_0});
  if (!common.empty() && random.next_bool(0.5)) return random.choose(common);
  return random.choose(builder.get_features().filter_enabled(get_weight_types()));
}

ElementType draw_linear_type(GraphBuilder& builder) {
  const Features& features = builder.get_features();
  return draw_matrix_type(builder, features.has(Op::cast) && features.has(q8_activation));
}

// Vectorized kernels need rows of a multiple of 8 values.
int64_t draw_row_step(Random& random, ElementType element) {
  return std::max(get_block_size(element), pick_one<int64_t>(random, {1, 8, 32}));
}

// Includes the pass of the checksum.
double estimate_matrix_cost(const UnitCosts& costs, ElementType element) {
  return 1 + costs.byte * (0.5 + static_cast<double>(get_traits(element).bits) / 8);
}

// Kernels compute entire tiles.
double estimate_linear_cost(const UnitCosts& costs, ElementType element, int64_t token_count,
                            int64_t row_count, int64_t width) {
  const double multiply_add = is_float(element) ? costs.multiply_add : costs.quantized_multiply_add;
  // A thread loads many quantized weights at once.
  const double load_cost = costs.value / (is_float(element) ? 3 : 24);
  return multiply_extents(row_count, width, estimate_matrix_cost(costs, element) + load_cost) +
         multiply_extents(token_count, width, 8 * costs.byte + costs.value) +
         multiply_extents(token_count, row_count, 4 * costs.byte + costs.value) +
         multiply_extents(token_count + 2, round_up<int64_t>(row_count, 16), width + 16,
                          multiply_add);
}

Value add_projection(GraphBuilder& builder, Value rows, ElementType element, int64_t row_count,
                     Fill fill) {
  if (!is_float(element) && rows.element != q8_activation)
    rows = add_cast(builder, rows, q8_activation);
  const Value matrix = builder.add_leaf(Op::weights, {element, {row_count, rows.shape[1]}}, fill);
  return builder.add_op(Op::linear, {rows, matrix}, {f32, {rows.shape[0], row_count}});
}

Value add_feed_forward_layer(GraphBuilder& builder, const Value& input, ElementType element,
                             int64_t intermediate_size) {
  const Value weight = builder.add_leaf(Op::input, {f32, {input.shape[1]}}, Fill::normal);
  Value rows = builder.add_op(Op::rms_norm, {input, weight}, input);
  builder.get_node(rows).epsilon = 1e-5F;
  if (!is_float(element)) rows = add_cast(builder, rows, q8_activation);
  const Value gate = add_projection(builder, rows, element, intermediate_size, Fill::signs);
  const Value activated = builder.add_op(Op::silu, {gate}, gate);
  const Value up = add_projection(builder, rows, element, intermediate_size, Fill::signs);
  const Value gated = builder.add_op(Op::mul, {activated, up}, gate);
  const Value down = add_projection(builder, gated, element, input.shape[1], Fill::signs);
  return builder.add_op(Op::add, {input, down}, input);
}

}  // namespace

void add_large_linear(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = draw_linear_type(builder);
  int64_t token_count = 0;
  int64_t row_count = 0;
  int64_t width = 0;
  const ExtentRange tokens = draw_token_range(random, token_count, kMaxTokenCount);
  const int64_t width_step = draw_row_step(random, element);
  // Cache blocking needs all three extents to be large, which independent draws seldom are.
  const bool is_full_size = context.costs.multiply_add < 0.1 && random.next_bool(0.3);
  draw_extents(random,
               {tokens,
                {&row_count, &RealExtents::kOutputSizes, 270'000, 1, is_full_size ? 512 : 8},
                {&width, &RealExtents::kHiddenSizes, 70'000, width_step,
                 round_up<int64_t>(is_full_size ? 2048 : 64, width_step)}},
               context.budget, [&] {
                 return estimate_linear_cost(context.costs, element, token_count, row_count, width);
               });
  // The bound of a long sum is wide unless the sum is exact.
  const bool is_exact = random.next_bool(0.5);
  const TensorType type{is_float(element) && random.next_bool(0.2) ? element : f32,
                        {token_count, width}};
  const Fill exact_fill =
      is_float(element) ? pick_one(random, {Fill::probe, Fill::integers}) : Fill::signs;
  // Kernels that narrow the activations must cope with their range.
  const Fill inexact_fill =
      builder.draw_feature(Feature::extreme_values, 0.3) ? Fill::wide : builder.draw_fill();
  Value rows = builder.add_leaf(Op::input, type, is_exact ? exact_fill : inexact_fill);
  if (!is_float(element)) {
    rows = add_cast(builder, rows, q8_activation);
    // The normal run then exposes every node, so the case runs only once.
    builder.get_node(rows).output = builder.draw_feature(Feature::extra_outputs, 0.8);
  }
  add_projection(builder, rows, element, row_count, is_exact ? Fill::signs : builder.draw_fill());
}

void add_large_indexed_linear(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = draw_linear_type(builder);
  const auto id_count = pick_one<int64_t>(random, {1, 2, 4, 8, 10});
  int64_t token_count = 0;
  int64_t expert_count = 0;
  int64_t row_count = 0;
  int64_t width = 0;
  const ExtentRange tokens = draw_token_range(random, token_count, kMaxTokenCount);
  const auto row_step = pick_one<int64_t>(random, {1, 16, 32});
  const int64_t width_step = draw_row_step(random, element);
  draw_extents(random,
               {tokens,
                {&expert_count, &RealExtents::kSmallCounts, 400, 1, 2},
                {&row_count, &RealExtents::kHiddenSizes, 15'000, row_step},
                {&width, &RealExtents::kHiddenSizes, 15'000, width_step}},
               context.budget, [&] {
                 // No checksum covers this op, so its sample must be larger.
                 return 2 * estimate_linear_cost(context.costs, element, token_count * id_count,
                                                 row_count, width) +
                        multiply_extents(expert_count, row_count + 16, width,
                                         estimate_matrix_cost(context.costs, element)) +
                        multiply_extents(token_count, id_count, 200);
               });
  const Extents shape =
      random.next_bool(0.5) ? Extents{token_count, width} : Extents{token_count, id_count, width};
  Value rows = builder.add_leaf(Op::input, {f32, shape}, Fill::signs);
  if (!is_float(element)) rows = add_cast(builder, rows, q8_activation);
  const Value experts =
      builder.add_leaf(Op::weights, {element, {expert_count, row_count, width}}, Fill::signs);
  // A router may favour a few experts.
  const bool is_skewed = random.next_bool(0.5);
  std::vector<double> ids(static_cast<size_t>(token_count * id_count));
  for (double& id : ids) {
    id = static_cast<double>(expert_count - (is_skewed ? draw_log_uniform(random, 1, expert_count)
                                                       : random.next_in_range(1, expert_count)));
  }
  const Value indices = builder.add_index_input({token_count, id_count}, std::move(ids));
  builder.add_op(Op::indexed_linear, {rows, experts, indices},
                 {f32, {token_count, id_count, row_count}});
}

void add_large_dot(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = builder.draw_any_float_type();
  const bool has_batch = builder.get_features().max_rank > 2 && random.next_bool(0.4);
  const auto step = pick_one<int64_t>(random, {1, 1, 8});
  const double view_cost = builder.get_features().has(Feature::strided_operands) ? 15 : 0;
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  // Library kernels start at this extent on all three axes, which independent draws seldom reach.
  const int64_t floor = random.next_bool(0.15) ? 128 : 1;
  std::vector<ExtentRange> ranges = {
      {&m, &RealExtents::kTokenCounts, 140'000, 1, floor},
      {&n, &RealExtents::kOutputSizes, 270'000, step, std::max(step, floor)},
      {&k, &RealExtents::kHiddenSizes, 140'000, step, std::max(step, floor)}};
  if (has_batch) ranges.push_back({&batch, &RealExtents::kSmallCounts, 70'000, 1, 2});
  draw_extents(random, ranges, context.budget, [&] {
    // The reference has a fixed cost for each matrix.
    return static_cast<double>(batch) *
           (2000 + estimate_linear_cost(context.costs, element, m, n, k) +
            multiply_extents(m + n, k, view_cost));
  });

  const auto make_shape = [&](bool is_batched, int64_t row_count, int64_t column_count) {
    return is_batched ? Extents{batch, row_count, column_count} : Extents{row_count, column_count};
  };
  const bool is_right_shared = builder.draw_feature(Feature::broadcasts, 0.3);
  const Fill drawn_fill = builder.draw_fill();
  const auto [left_fill, right_fill] =
      pick_one<std::pair<Fill, Fill>>(random, {{Fill::probe, Fill::signs},
                                               {Fill::signs, Fill::probe_columns},
                                               {Fill::integers, Fill::integers},
                                               {drawn_fill, Fill::normal}});
  const Value left =
      builder.add_input_operand({element, make_shape(has_batch, m, k)}, OpKind::strided, left_fill);
  const Value right = builder.add_input_operand(
      {element, make_shape(has_batch && !is_right_shared, k, n)}, OpKind::strided, right_fill);
  const Value value = builder.add_op(Op::dot, {left, right}, {f32, make_shape(has_batch, m, n)});
  using enum Precision;
  builder.get_node(value).precision = pick_one(random, {ieee, ieee, tf32, tf32x3});
}

void add_large_feed_forward(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const ElementType element = draw_linear_type(builder);
  const int64_t step = draw_row_step(random, element);
  const int64_t layer_count = context.costs.multiply_add < 0.01 ? random.next_in_range(1, 4) : 1;
  int64_t token_count = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  const ExtentRange tokens = draw_token_range(random, token_count, kMaxTokenCount);
  draw_extents(random,
               {tokens,
                {&hidden_size, &RealExtents::kHiddenSizes, 17'000, step},
                {&intermediate_size, &RealExtents::kHiddenSizes, 33'000, step}},
               context.budget, [&] {
                 // A layer has three products, and runs twice.
                 return multiply_extents(6, layer_count,
                                         estimate_linear_cost(context.costs, element, token_count,
                                                              intermediate_size, hidden_size));
               });
  Value rows = builder.add_leaf(Op::input, {f32, {token_count, hidden_size}}, Fill::normal);
  for (int64_t layer = 0; layer < layer_count; ++layer) {
    rows = add_feed_forward_layer(builder, rows, element, intermediate_size);
  }
}

void add_large_gather(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const bool is_weights = builder.get_features().has(Op::weights) && random.next_bool(0.8);
  const ElementType element = draw_matrix_type(builder, is_weights);
  int64_t id_count = 0;
  int64_t row_count = 0;
  int64_t width = 0;
  const int64_t width_step = draw_row_step(random, element);
  draw_extents(
      random,
      {{&id_count, &RealExtents::kTokenCounts, 70'000},
       {&row_count, &RealExtents::kVocabularySizes, 270'000},
       {&width, &RealExtents::kHiddenSizes, 17'000, width_step}},
      context.budget, [&] {
        return multiply_extents(row_count, width, estimate_matrix_cost(context.costs, element)) +
               multiply_extents(id_count, width + 40, 4 * context.costs.byte + context.costs.value);
      });
  std::vector<double> ids(static_cast<size_t>(id_count));
  for (double& id : ids) id = static_cast<double>(random.next_in_range(0, row_count - 1));
  ids.front() = static_cast<double>(row_count - 1);
  const Value table = builder.add_leaf(is_weights ? Op::weights : Op::input,
                                       {element, {row_count, width}}, Fill::normal);
  const Value indices = builder.add_index_input({id_count}, std::move(ids));
  builder.add_op(Op::gather, {table, indices}, {f32, {id_count, width}});
}

}  // namespace temper::fuzz
