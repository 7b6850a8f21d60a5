#include "stress/suites/graph_families.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "runtime/base/random.h"

namespace temper::stress {
namespace {

class FamilyBuilder {
 public:
  explicit FamilyBuilder(const FamilyOptions& options) : options_(options) {
    graph_.reserve(options.node_count + kMaxBlockNodeCount,
                   2 * (options.node_count + kMaxBlockNodeCount));
  }

  Graph build(Family family) && {
    switch (family) {
      case Family::chain: build_chain(); break;
      case Family::fan_in: build_fan_in(); break;
      case Family::wide: build_wide(); break;
      case Family::transformer: build_transformer(); break;
      case Family::random: build_random(); break;
    }
    return std::move(graph_);
  }

 private:
  static constexpr uint64_t kMaxBlockNodeCount = 64;

  bool is_full() const { return graph_.size() >= options_.node_count; }

  Pin get_current_pin() const {
    if (options_.gpu_count == 0) return Pin::none;
    return pin_to_gpu(
        static_cast<int32_t>(graph_.size() / options_.nodes_per_split % options_.gpu_count));
  }

  NodeId add_node(Op op, std::initializer_list<NodeId> inputs, const Attributes& attributes = {}) {
    return graph_.add(op, inputs, attributes, {.device = get_current_pin()});
  }

  NodeId add_input() {
    return graph_.add_leaf(Op::input, {ElementType::f32, {options_.row_count, options_.width}});
  }

  NodeId add_linear(NodeId input, int64_t input_size, int64_t output_size) {
    const NodeId matrix = graph_.add_leaf(
        Op::weights, {ElementType::f32, {output_size, input_size}}, get_current_pin());
    return graph_.add(Op::linear, {input, matrix});
  }

  void build_chain() {
    const NodeId term = add_input();
    for (NodeId sum = term; !is_full();) sum = add_node(Op::add, {sum, term});
  }

  void build_fan_in() {
    std::vector<NodeId> sums;
    const auto merge = [&] {
      const NodeId last = sums.back();
      sums.pop_back();
      sums.back() = add_node(Op::add, {sums.back(), last});
    };
    for (uint64_t term_count = 1; term_count <= options_.node_count / 2 + 1; ++term_count) {
      sums.push_back(add_input());
      for (int merges = std::countr_zero(term_count); merges > 0; --merges) merge();
    }
    while (sums.size() > 1) merge();
  }

  void build_wide() {
    while (graph_.size() <= options_.node_count / 2) add_input();
    // The nodes themselves are the queue of what is still to be summed.
    for (uint32_t next = 0; next + 1 < graph_.size(); next += 2) {
      add_node(Op::add, {NodeId{next}, NodeId{next + 1}});
    }
  }

  NodeId add_rms_norm(NodeId residual) {
    const NodeId norm_weight =
        graph_.add_leaf(Op::state, {ElementType::f32, {options_.width}}, get_current_pin());
    return add_node(Op::rms_norm, {residual, norm_weight}, {.epsilon = 1e-5F});
  }

  NodeId add_attention(NodeId rows) {
    constexpr int64_t kHeadCount = 4;
    const int64_t width = options_.width;
    const auto heads = [&](const Extents& axes) {
      const NodeId split =
          add_node(Op::reshape, {add_linear(rows, width, width)},
                   {.shape = {options_.row_count, kHeadCount, width / kHeadCount}});
      return add_node(Op::permute, {split}, {.axes = axes});
    };
    const NodeId queries = heads({1, 0, 2});
    const NodeId keys = heads({1, 2, 0});
    const NodeId values = heads({1, 0, 2});
    const NodeId weights = add_node(Op::softmax, {add_node(Op::dot, {queries, keys})});
    const NodeId mixed =
        add_node(Op::permute, {add_node(Op::dot, {weights, values})}, {.axes = {1, 0, 2}});
    return add_linear(add_node(Op::reshape, {mixed}, {.shape = {options_.row_count, width}}), width,
                      width);
  }

  NodeId add_feed_forward(NodeId rows) {
    const int64_t intermediate_size = options_.width * 7 / 2;
    const NodeId gate = add_node(Op::silu, {add_linear(rows, options_.width, intermediate_size)});
    return add_linear(
        add_node(Op::mul, {gate, add_linear(rows, options_.width, intermediate_size)}),
        intermediate_size, options_.width);
  }

  void build_transformer() {
    for (NodeId residual = add_input(); !is_full();) {
      residual = add_node(Op::add, {residual, add_attention(add_rms_norm(residual))});
      residual = add_node(Op::add, {residual, add_feed_forward(add_rms_norm(residual))});
    }
  }

  void build_random() {
    struct Value {
      NodeId node;
      int64_t width;
    };
    constexpr int64_t kMultiples[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32};
    const Attributes first_column{.start = {0, 0}, .stop = {options_.row_count, 1}};
    Random random(options_.seed);
    std::vector<Value> recent{{add_input(), options_.width}};
    for (uint64_t count = 1; !is_full(); ++count) {
      Value value = random.choose(recent);
      // A softmax bounds its result, and more than half the values pass through one.
      if (random.next_bool(0.55)) {
        const int64_t width = options_.width * random.choose(kMultiples);
        value = {add_node(Op::softmax, {add_linear(value.node, value.width, width)}), width};
      } else {
        const NodeId column = add_node(Op::slice, {random.choose(recent).node}, first_column);
        value.node = add_node(Op::add, {value.node, column});
      }
      (count < options_.input_window ? recent.emplace_back()
                                     : recent[count % options_.input_window]) = value;
    }
  }

  const FamilyOptions& options_;
  Graph graph_;
};

}  // namespace

std::string_view get_name(Family family) {
  switch (family) {
    case Family::chain: return "chain";
    case Family::fan_in: return "fan_in";
    case Family::wide: return "wide";
    case Family::transformer: return "transformer";
    case Family::random: break;
  }
  return "random";
}

Graph make_graph(Family family, const FamilyOptions& options) {
  return FamilyBuilder(options).build(family);
}

}  // namespace temper::stress
