#include "fuzz/generate/malformed.h"

#include <algorithm>

#include "fuzz/generate/random_choices.h"

namespace temper::fuzz {
namespace {

using enum ElementType;
using Integers = std::vector<int64_t>;
using Nodes = std::vector<CaseNode>;

constexpr const char* kInvalidNodeId = "flawed";

CaseNode make_leaf(const char* id, Integers shape, ElementType element = f32, Op op = Op::input) {
  CaseNode node = make_leaf_node(id, op, {element});
  node.shape = std::move(shape);
  return node;
}

CaseNode make_invalid_node(Op op, std::vector<std::string> inputs) {
  return make_op_node(kInvalidNodeId, op, std::move(inputs));
}

template <class Field, class FieldValue>
CaseNode with_field(CaseNode node, Field field, FieldValue value) {
  node.*field = std::move(value);
  return node;
}

// `valid_id` is the id of any node of the graph.
std::vector<Nodes> make_connectivity_defects(Random& random, const std::string& valid_id) {
  const auto repeat_count = static_cast<uint64_t>(draw_log_uniform(random, 1, 5000));
  return {
      {make_invalid_node(Op::silu, {kInvalidNodeId})},
      {with_field(make_invalid_node(Op::add, {valid_id, kInvalidNodeId}), &CaseNode::repeat,
                  repeat_count)},
      {make_invalid_node(Op::silu, {"p"}),
       with_field(make_op_node("p", Op::add, {kInvalidNodeId, valid_id}), &CaseNode::repeat,
                  repeat_count)},
      {make_invalid_node(Op::add, {valid_id, pick_one(random, {"absent", "", "N0"})})},
      {make_leaf(kInvalidNodeId, {2}), make_leaf(kInvalidNodeId, {2})},
      {with_field(make_invalid_node(Op::add, {valid_id, valid_id}), &CaseNode::op,
                  pick_one(random, {"plus", "", "Add"}))},
      {make_invalid_node(Op::add,
                         std::vector(pick_one<size_t>(random, {0, 1, 3, 6, 300}), valid_id))},
      {with_field(make_leaf(kInvalidNodeId, {2}), &CaseNode::inputs, std::vector{valid_id})},
      {with_field(make_leaf(kInvalidNodeId, {2}), &CaseNode::repeat, 2)},
      {with_field(make_invalid_node(Op::silu, {valid_id}), &CaseNode::repeat, 0)},
  };
}

std::vector<Nodes> make_size_defects(Random& random) {
  const int64_t huge_extent = int64_t{1} << random.next_in_range(28, 50);
  return {
      {make_leaf(kInvalidNodeId, {2, pick_one<int64_t>(random, {-1, -2, INT64_MIN})})},
      {make_leaf(kInvalidNodeId,
                 {pick_one(random, {INT64_MAX, int64_t{1} << 62, int64_t{1} << 56})})},
      {make_leaf(kInvalidNodeId, {int64_t{1} << 32, int64_t{1} << 32})},  // Its product wraps to 0.
      {make_leaf(kInvalidNodeId, {huge_extent, 0, huge_extent, huge_extent})},
      {make_leaf(kInvalidNodeId, Integers(kMaxRank + 1 + random.next_below(60), 1))},
      {make_leaf("p", {huge_extent, 1}), make_leaf("q", {huge_extent}),
       make_invalid_node(Op::mul, {"p", "q"})},
      {make_leaf("p", {huge_extent, 0}), make_leaf("q", {0, huge_extent}),
       make_invalid_node(Op::dot, {"p", "q"})},
      {make_leaf("p", {0}), with_field(make_invalid_node(Op::reshape, {"p"}), &CaseNode::shape,
                                       Integers{int64_t{1} << 62, 4})},
  };
}

std::vector<Nodes> make_shape_defects(Random& random) {
  const int64_t n = random.next_in_range(2, 40);
  const CaseNode matrix = make_leaf("p", {n, n + 1});
  const auto make_view_defect = [&](Op op, auto field, Integers values) {
    return Nodes{matrix, with_field(make_invalid_node(op, {"p"}), field, std::move(values))};
  };
  return {
      {matrix, make_leaf("q", {n}), make_invalid_node(Op::add, {"p", "q"})},
      {matrix, make_invalid_node(Op::dot, {"p", "p"})},
      {matrix, make_leaf("q", {}), make_invalid_node(Op::dot, {"p", "q"})},
      {make_leaf("p", {2, n, n}), make_leaf("q", {3, n, n}),
       make_invalid_node(Op::dot, {"p", "q"})},
      {matrix, make_leaf("q", {n + 1, n}),
       with_field(make_invalid_node(Op::dot, {"p", "q"}), &CaseNode::repeat, 2)},
      {make_leaf("p", {}), make_invalid_node(Op::softmax, {"p"})},
      {matrix, make_leaf("q", {n}), make_invalid_node(Op::rms_norm, {"p", "q"})},
      {make_leaf("p", {1, 1, n}), make_leaf("q", {1, n / 2 + 1, 2}),
       make_invalid_node(Op::rope, {"p", "q"})},
      make_view_defect(
          Op::permute, &CaseNode::axes,
          pick_one<Integers>(random, {{0}, {0, 0}, {0, 2}, {0, 1, 2}, {INT64_MIN, 0}})),
      make_view_defect(Op::sum, &CaseNode::axes, pick_one<Integers>(random, {{2}, {-3}, {1, -1}})),
      {make_leaf("p", {n, 0}),
       with_field(make_invalid_node(Op::max, {"p"}), &CaseNode::axes, Integers{1})},
      {matrix, with_field(make_invalid_node(Op::cumsum, {"p"}), &CaseNode::axis,
                          pick_one<int64_t>(random, {2, -3, INT64_MIN, INT64_MAX}))},
      {matrix, make_leaf("q", {n, n}),
       with_field(make_invalid_node(Op::concat, {"p", "q"}), &CaseNode::axis, 0)},
      {matrix, with_field(make_invalid_node(Op::top_k, {"p"}), &CaseNode::k,
                          pick_one<int64_t>(random, {-1, n + 2}))},
      {matrix, make_leaf("q", {n}, i32),
       with_field(make_invalid_node(Op::take_along_axis, {"p", "q"}), &CaseNode::axis, 0)},
      {matrix, make_invalid_node(Op::dense_attention, {"p", "p", "p", "p"})},
      {matrix, with_field(make_invalid_node(Op::dense_attention, {"p", "p", "p"}),
                          &CaseNode::softcap, -1.0F)},
      make_view_defect(Op::reshape, &CaseNode::shape,
                       pick_one<Integers>(random, {{n, n}, {-1, -1}, {-1, 0}, {-n, -n - 1}})),
      {matrix,
       with_field(with_field(make_invalid_node(Op::slice, {"p"}), &CaseNode::start, Integers{0}),
                  &CaseNode::stop, Integers{1, 1})},
  };
}

std::vector<Nodes> make_type_defects(Random& random) {
  const CaseNode row = make_leaf("p", {32});
  const CaseNode matrix = make_leaf("w", {2, 32}, q4_0, Op::weights);
  const CaseNode cache = make_leaf("c", {1, 1, 1, 1}, f16, Op::state);
  return {
      {row, make_leaf("q", {32}, pick_one(random, {f16, bf16, i32})),
       make_invalid_node(pick_one(random, {Op::add, Op::dot}), {"p", "q"})},
      {with_field(make_leaf(kInvalidNodeId, {2}), &CaseNode::type,
                  pick_one(random, {"f64", "", "F32"}))},
      {make_leaf(kInvalidNodeId, {32}, q8_0)},
      {make_leaf(kInvalidNodeId, {2, 33}, q4_0, Op::weights)},
      {row, with_field(make_invalid_node(Op::cast, {"p"}), &CaseNode::type,
                       pick_one(random, {"q8_0", "q4_0"}))},
      {row,
       make_invalid_node(pick_one(random, {Op::cast, Op::permute, Op::slice, Op::reshape}), {"p"})},
      {row, with_field(make_invalid_node(Op::silu, {"p"}), &CaseNode::axes, Integers{0})},
      {row, with_field(make_invalid_node(Op::rms_norm, {"p", "p"}), &CaseNode::epsilon, -1.0F)},
      {row, make_invalid_node(Op::where, {"p", "p", "p"})},
      {make_leaf("p", {2}, boolean), make_invalid_node(Op::sub, {"p", "p"})},
      {make_leaf(kInvalidNodeId, {2, 2}, f8_e4m3, Op::weights)},
      {row, matrix, make_invalid_node(Op::linear, {"p", "w"})},
      {make_leaf("w", {2, 2}, f32, Op::weights), make_invalid_node(Op::silu, {"w"})},
      {cache, make_leaf("p", {1, 1, 1}), make_leaf("q", {1}, i32),
       make_invalid_node(Op::cache_write, {"c", "p", "q"}), make_op_node("r", Op::silu, {"c"})},
  };
}

void perturb_integers(Random& random, Integers& values) {
  const uint64_t change = values.empty() ? 0 : random.next_below(5);
  const auto position = values.begin() + static_cast<ptrdiff_t>(random.next_below(values.size()));
  if (change == 0) {
    values.insert(position, random.next_in_range(0, 2));
  } else if (change == 1) {
    values.erase(position);
  } else if (change == 2) {
    std::iter_swap(position, values.end() - 1);
  } else {
    *position =
        std::clamp<int64_t>(*position, INT64_MIN + 1, INT64_MAX - 1) + (change == 3 ? 1 : -1);
  }
}

}  // namespace

void add_graph_defect(Random& random, CaseGraph& graph) {
  graph.expect = {{ErrorCode::invalid_graph}};
  graph.expected_error_node = kInvalidNodeId;
  const uint64_t family = graph.nodes.empty() ? 1 + random.next_below(3) : random.next_below(4);
  const std::vector<Nodes> defects =
      family == 0
          ? make_connectivity_defects(random, graph.nodes[random.next_below(graph.nodes.size())].id)
      : family == 1 ? make_size_defects(random)
      : family == 2 ? make_shape_defects(random)
                    : make_type_defects(random);
  for (const CaseNode& node : defects[random.next_below(defects.size())]) {
    graph.nodes.insert(graph.nodes.begin() + random.next_in_range(0, std::ssize(graph.nodes)),
                       node);
  }
  // The error may name any node of a cycle.
  const auto closes_cycle = [](const CaseNode& node) {
    return node.id != kInvalidNodeId && std::ranges::count(node.inputs, kInvalidNodeId) > 0;
  };
  if (std::ranges::any_of(graph.nodes, closes_cycle)) graph.expected_error_node.reset();
}

void perturb_graph(Random& random, CaseGraph& graph) {
  CaseNode& node = graph.nodes[random.next_below(graph.nodes.size())];
  std::vector<Integers*> lists;
  for (auto* list : {&node.shape, &node.axes, &node.start, &node.stop}) {
    if (*list) lists.push_back(&**list);
  }
  const uint64_t change = random.next_below(8);
  if (change < 3 && !lists.empty()) {
    perturb_integers(random, *random.choose(lists));
    node.values.reset();
  } else if (change < 5 && node.type) {
    node.type = get_name(
        static_cast<ElementType>(random.next_in_range(0, static_cast<int64_t>(q8_activation))));
    node.values.reset();
  } else if (change < 6 && !node.inputs.empty()) {
    const std::string& other = graph.nodes[random.next_below(graph.nodes.size())].id;
    node.inputs[random.next_below(node.inputs.size())] = other;
  } else if (change < 7) {
    const auto op = static_cast<Op>(random.next_in_range(0, static_cast<int64_t>(kLastOp)));
    node.op = get_name(op);
    if (get_definition(op).kind != OpKind::leaf) node.fill = Fill::normal;
    node.values.reset();
  } else {
    node.output = !node.output;
  }
  for (const Outcome outcome : {Outcome{}, Outcome{ErrorCode::invalid_graph}})
    graph.permit_outcome(outcome);
  graph.expected_error_node.reset();
}

}  // namespace temper::fuzz
