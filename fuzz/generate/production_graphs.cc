#include "fuzz/generate/production_graphs.h"

#include "fuzz/generate/extents.h"
#include "fuzz/generate/rules.h"
#include "fuzz/generate/support.h"

namespace temper::fuzz {
namespace {

// The tensors that the ordinary rules add beside a large operand stay this small.
constexpr int64_t kSmallOperandSize = 256;

bool is_on_real_gpus(const Case& test_case) {
  return test_case.rig.kind != RigKind::cpu && test_case.rig.kind != RigKind::simulated;
}

// Returns the ops whose ordinary rule accepts an operand of any size, at a cost linear in it.
std::vector<Op> list_tensor_ops(const Features& features) {
  std::vector<Op> ops;
  for (const Op op : list_computing_ops(features)) {
    const OpKind kind = get_definition(op).kind;
    if (kind == OpKind::view || kind == OpKind::elementwise || op == Op::cast) ops.push_back(op);
  }
  return ops;
}

// Applies the ordinary rules of a few ops to a large input.
void add_large_tensor_ops(const ProductionContext& context) {
  // The reference copies a view element by element.
  constexpr double kViewCost = 25;
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  const std::vector<Op> ops = list_tensor_ops(builder.get_features());
  std::vector<Op> chain(pick_one<size_t>(random, {1, 1, 2, 3}));
  double element_cost = estimate_element_cost(context.costs, 2 * std::ssize(chain));
  for (Op& op : chain) {
    // A cast has more kernels than any other of these ops.
    op = builder.get_features().has(Op::cast) && random.next_bool(0.25) ? Op::cast
                                                                        : random.choose(ops);
    if (get_definition(op).kind == OpKind::view) element_cost += kViewCost;
  }
  if (builder.get_features().has(Feature::strided_operands)) element_cost += kViewCost;
  const ElementType element = builder.draw_float_type();
  const Extents shape = draw_large_shape(context, 1, element_cost, pick_one(random, {1, 1, 32}));
  const bool has_any_fill = builder.get_features().has(Feature::extreme_values);
  builder.add_input_operand({element, shape}, OpKind::strided,
                            has_any_fill ? builder.draw_fill() : Fill::normal);
  for (const Op op : chain) add_node(builder, op);
}

void add_large_softmax(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  const ElementType element = builder.draw_float_type();
  // The reference checks at least one entire row.
  const TensorType type{element,
                        draw_large_shape(context, 2, estimate_element_cost(context.costs, 3) + 20)};
  const Fill fill = builder.draw_feature(Feature::realistic_values, 0.4) ? builder.draw_mask_fill()
                                                                         : builder.draw_fill();
  builder.add_op(Op::softmax, {builder.add_leaf(Op::input, type, fill)}, type);
}

void add_large_norm(const ProductionContext& context, Op op) {
  GraphBuilder& builder = context.builder;
  const int64_t width_step = pick_one(builder.get_random(), {1, 32});
  const TensorType type{
      ElementType::f32,
      draw_large_shape(context, 2, estimate_element_cost(context.costs, 2) + 5, width_step)};
  const Value rows = builder.add_leaf(Op::input, type, builder.draw_fill());
  const auto add_vector = [&] {
    return builder.add_leaf(Op::input, {type.element, {type.shape.back()}}, Fill::normal);
  };
  const Value weight = add_vector();
  const Value value = op == Op::rms_norm ? builder.add_op(op, {rows, weight}, type)
                                         : builder.add_op(op, {rows, weight, add_vector()}, type);
  builder.get_node(value).epsilon = pick_one(builder.get_random(), {1e-5F, 1e-6F, 0.5F});
}

void add_large_rope(const ProductionContext& context) {
  GraphBuilder& builder = context.builder;
  Random& random = builder.get_random();
  TensorType type{ElementType::f32, {1, 1, 1}};
  Extents& shape = type.shape;
  draw_extents(random,
               {{&shape[0], &RealExtents::kTokenCounts, 1 << 17},
                {&shape[1], &RealExtents::kSmallCounts, 160},
                {&shape[2], &RealExtents::kHeadDims, 640, 2}},
               context.budget, [&] {
                 return multiply_extents(shape[0], shape[1] + 1, shape[2],
                                         estimate_element_cost(context.costs, 1));
               });
  const int64_t pair_count =
      random.next_bool(0.7) ? shape[2] / 2 : random.next_in_range(1, shape[2] / 2);
  const Value heads = builder.add_leaf(Op::input, type, builder.draw_fill());
  const Value cos_sin =
      builder.add_leaf(Op::input, {type.element, {shape[0], pair_count, 2}}, Fill::normal);
  const Value value = builder.add_op(Op::rope, {heads, cos_sin}, type);
  builder.get_node(value).pairing = pick_one(random, {RopePairing::adjacent, RopePairing::halves});
}

// Adds ops on tensors of gigabytes, whose plan has offsets and sizes beyond 32 bits.
void add_huge_tensor_ops(GraphBuilder& builder) {
  Random& random = builder.get_random();
  const int64_t row_count = draw_log_uniform(random, 1, 1 << 18);
  const TensorType type{
      builder.draw_float_type(),
      {row_count, draw_log_uniform(random, 1 << 27, int64_t{3} << 30) / row_count}};
  std::vector<Value> values = {builder.add_leaf(Op::input, type, Fill::normal)};
  for (int64_t count = random.next_in_range(1, 6); count > 0; --count) {
    const Value left = random.choose(values);
    values.push_back(builder.add_op(Op::add, {left, random.choose(values)}, type));
  }
}

struct Rule {
  std::vector<Op> required_ops;
  size_t weight;  // In proportion to the amount of code that the rule exercises.
  void (*add_nodes)(const ProductionContext&);
};

std::vector<Rule> list_rules(const Case& test_case, const Features& features) {
  using enum Op;
  // A stack of layers does much arithmetic for each byte that is transferred.
  const size_t feed_forward_weight = is_on_real_gpus(test_case) ? 60 : 6;
  const bool has_transfers = test_case.rig.kind != RigKind::cpu && features.has(Feature::pins);
  std::vector<Rule> rules = {
      {{linear}, 28, add_large_linear},
      {{attention}, 32, add_large_attention},
      {{dot}, 14, add_large_dot},
      {{linear, rms_norm, silu, mul, add}, feed_forward_weight, add_large_feed_forward},
      {{indexed_linear}, 8, add_large_indexed_linear},
      {{dense_attention}, 6, add_large_dense_attention},
      {{sum}, 2, [](const auto& context) { add_large_reduction(context, sum); }},
      {{mean}, 1, [](const auto& context) { add_large_reduction(context, mean); }},
      {{max}, 1, [](const auto& context) { add_large_reduction(context, max); }},
      {{cumsum}, 2, [](const auto& context) { add_large_reduction(context, cumsum); }},
      {{top_k}, 3, add_large_top_k},
      {{concat}, 1, add_large_concat},
      {{cache_write}, 4, add_large_cache_write},
      {{gather}, 4, add_large_gather},
      {{state, slice, add}, has_transfers ? 10U : 0U, add_large_transfers},
      {{softmax}, 4, add_large_softmax},
      {{rope}, 3, add_large_rope},
      {{rms_norm}, 3, [](const auto& context) { add_large_norm(context, rms_norm); }},
      {{layer_norm}, 2, [](const auto& context) { add_large_norm(context, layer_norm); }},
      {{}, list_tensor_ops(features).empty() ? 0U : 14U, add_large_tensor_ops},
  };
  std::erase_if(rules, [&](const Rule& rule) {
    return !std::ranges::all_of(rule.required_ops,
                                [&](Op op) { return can_generate(features, op); });
  });
  return rules;
}

}  // namespace

ExtentRange draw_token_range(Random& random, int64_t& token_count, int64_t maximum) {
  const auto [low, high] = pick_one<std::pair<int64_t, int64_t>>(
      random, {{1, 1}, {1, 1}, {2, 8}, {2, 32}, {33, 128}, {33, 600}, {128, 600}, {1, maximum}});
  return {&token_count, &RealExtents::kTokenCounts, high, 1, low};
}

Extents draw_large_shape(const ProductionContext& context, size_t min_rank, double element_cost,
                         int64_t width_step) {
  Random& random = context.builder.get_random();
  const size_t rank = std::clamp<size_t>(random.next_below(3) + 1, min_rank,
                                         context.builder.get_features().max_rank);
  Extents shape = Extents{1, 1, 1}.first(rank);
  std::vector<ExtentRange> ranges = {
      {&shape.back(), &RealExtents::kOutputSizes, rank == 1 ? 1 << 25 : 1 << 19, width_step}};
  if (rank > 1) ranges.push_back({&shape[0], &RealExtents::kTokenCounts, 1 << 19});
  if (rank > 2) ranges.push_back({&shape[1], &RealExtents::kSmallCounts, 1 << 10});
  draw_extents(random, ranges, context.budget,
               [&] { return multiply_extents(shape.get_product(), element_cost); });
  return shape;
}

double estimate_element_cost(const UnitCosts& costs, int64_t op_count) {
  return 4 * costs.byte + static_cast<double>(op_count) * (4 * costs.byte + costs.value);
}

// Measured on one core of an AMD Zen 3. Those of real GPUs are low enough for the host to decide.
UnitCosts estimate_unit_costs(const Case& test_case) {
  if (is_on_real_gpus(test_case)) return {1.5, 0.1, 0.001, 0.001, 0.02};
  if (test_case.rig.kind == RigKind::simulated) return kSimulatedUnitCosts;
  if (test_case.max_instruction_set == InstructionSet::portable) return {1.5, 4, 0.4, 0.4, 10};
  return {1.5, 1, 0.03, 0.03, 1.5};
}

CaseGraph draw_production_graph(Random& random, const Features& features, const Case& test_case,
                                double budget) {
  // Transfers and host work then take a fifth of a real GPU's time.
  constexpr double kRerunTimeRatio = 4;
  Features graph_features = features;
  for (const Feature feature : {Feature::empty_extents, Feature::repeats, Feature::long_extents}) {
    graph_features.disable(feature);
  }
  if (random.next_bool(0.7)) graph_features.disable(Feature::strided_operands);
  if (random.next_bool(0.8)) graph_features.disable(Feature::pins);
  GraphBuilder builder(random, graph_features, kSmallOperandSize);
  CaseGraph graph{.seed = random.next_below(1'000'000)};

  if (features.has(Op::add) && builder.draw_feature(Feature::limits, 0.04)) {
    add_huge_tensor_ops(builder);
    graph.is_plan_only = true;
    graph.permit_outcome({ErrorCode::out_of_memory});
  } else {
    std::vector<void (*)(const ProductionContext&)> choices;
    for (const Rule& rule : list_rules(test_case, features)) {
      choices.insert(choices.end(), rule.weight, rule.add_nodes);
    }
    if (!choices.empty()) random.choose(choices)({builder, estimate_unit_costs(test_case), budget});
  }
  if (is_on_real_gpus(test_case)) {
    graph.rerun_milliseconds = static_cast<uint64_t>(kRerunTimeRatio * budget / 1e6);
    graph.permit_outcome({ErrorCode::out_of_memory});
  }
  graph.nodes = std::move(builder.get_nodes());
  return graph;
}

}  // namespace temper::fuzz
