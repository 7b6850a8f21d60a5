#include "fuzz/generate/tile_graphs.h"

#include "fuzz/generate/production_graphs.h"
#include "fuzz/generate/rules.h"
#include "runtime/base/arithmetic.h"

namespace temper::fuzz {
namespace {

using enum ElementType;

// Kernels that narrow an operand must cope with its range, and with all bits of its values.
Fill draw_activation_fill(GraphBuilder& builder) {
  return pick_one(builder.get_random(), {Fill::normal, Fill::wide, builder.draw_fill()});
}

void add_linear_tiles(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const ElementType element =
      random.next_bool(0.5) ? builder.draw_float_type() : random.choose(get_weight_types());
  // Decoding kernels take up to 32 tokens, whatever the thresholds are.
  const int64_t token_count = random.next_bool(is_float(element) ? 0.75 : 0.25)
                                  ? random.next_in_range(33, 40)
                                  : draw_log_uniform(random, 2, 32);
  const int64_t row_count = draw_log_uniform(random, 8, 40);
  const int64_t width =
      round_up(random.next_in_range(64, 136), std::max<int64_t>(get_block_size(element), 8));
  const bool is_exact = random.next_bool(0.3);
  Value rows = builder.add_leaf(Op::input, {f32, {token_count, width}},
                                is_exact ? Fill::probe : draw_activation_fill(builder));
  if (!is_float(element)) rows = add_cast(builder, rows, q8_activation);
  const Value matrix = builder.add_leaf(Op::weights, {element, {row_count, width}},
                                        is_exact ? Fill::signs : Fill::normal);
  builder.add_op(Op::linear, {rows, matrix}, {f32, {token_count, row_count}});
}

void add_dot_tiles(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const ElementType element = random.next_bool(0.5) ? f32 : builder.draw_any_float_type();
  const int64_t batch = pick_one(random, {1, 1, 2, 3});
  const auto step = pick_one<int64_t>(random, {1, 8, 8});
  const auto draw_extent = [&] { return round_up(draw_log_uniform(random, 5, 40), step); };
  const int64_t m = draw_extent();
  const int64_t n = draw_extent();
  const int64_t k = draw_extent();
  const bool is_exact = random.next_bool(0.3);
  const Value left = builder.add_input_operand({element, {batch, m, k}}, OpKind::strided,
                                               is_exact ? Fill::probe : builder.draw_fill());
  const Value right = builder.add_input_operand({element, {batch, k, n}}, OpKind::strided,
                                                is_exact ? Fill::signs : Fill::normal);
  using enum Precision;
  builder.get_node(builder.add_op(Op::dot, {left, right}, {f32, {batch, m, n}})).precision =
      pick_one(random, {ieee, tf32, tf32x3});
}

}  // namespace

bool can_draw_tile_graph(const Features& features) {
  const Features all;
  return features.has(Feature::gpus) && features.list_ops() == all.list_ops() &&
         features.list_types() == all.list_types();
}

std::vector<CaseNode> draw_tile_graph(Random& random, const Features& features) {
  constexpr double kAttentionBudget = 900'000;
  Features graph_features = features;
  for (const Feature feature : {Feature::empty_extents, Feature::repeats, Feature::pins}) {
    graph_features.disable(feature);
  }
  if (random.next_bool(0.6)) graph_features.disable(Feature::strided_operands);
  GraphBuilder builder(random, graph_features, 256);
  const double sample = random.next_unit();
  if (sample < 0.48) {
    add_linear_tiles(builder);
  } else if (sample < 0.92) {
    add_dot_tiles(builder);
  } else {
    add_large_attention({builder, kSimulatedUnitCosts, kAttentionBudget});
  }
  return std::move(builder.get_nodes());
}

}  // namespace temper::fuzz
