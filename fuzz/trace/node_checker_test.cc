#include "fuzz/trace/node_checker.h"

#include <gtest/gtest.h>

#include <cmath>

#include "reference/testing.h"

namespace temper::fuzz {
namespace {

using enum ElementType;
using reference::Floats;
using reference::make_tensor;
using reference::Tensor;

class TestGraph final : public TraceGraph {
 public:
  size_t add_leaf(Tensor value) {
    leaves_[nodes.size()] = std::move(value);
    return add_node(Op::input, {});
  }
  size_t add_node(Op op, std::initializer_list<size_t> inputs, const Attributes& attributes = {}) {
    nodes.push_back({op, inputs});
    attributes_.push_back(attributes);
    return nodes.size() - 1;
  }

  Attributes get_attributes(size_t node) const override { return attributes_[node]; }
  Precision get_precision(size_t /*node*/) const override { return Precision::ieee; }
  LeafValue load_leaf(size_t node) const override {
    return {leaves_.at(node).type, {leaves_.at(node).bytes}};
  }

  // Whether a trace of the nodes and values in `exposed` passes.
  bool accepts(const std::vector<std::pair<size_t, Tensor>>& exposed,
               const reference::Relaxations& relaxations = {}) const {
    NodeChecker checker(*this,
                        {.contract = {.relaxations = relaxations}, .allows_unexposed_nodes = true});
    const KernelInfo kernel;
    for (const auto& [node, value] : exposed) {
      if (checker.check_entry({node, 0, value, kernel}).violation) return false;
      checker.store_entry({node, 0, value, kernel});
    }
    return true;
  }

 private:
  std::map<size_t, Tensor> leaves_;
  std::vector<Attributes> attributes_;
};

Tensor make_scalar(float value, ElementType type = f32) { return make_tensor({}, {value}, type); }

TEST(NodeChecker, AnF32ProductMayBeUnroundedOnlyIfItIsUnexposed) {
  TestGraph graph;
  const size_t x = graph.add_leaf(make_scalar(4097));
  const size_t square = graph.add_node(Op::mul, {x, x});  // 16785409, which rounds to 16785408.
  const size_t sum = graph.add_node(Op::add, {square, graph.add_leaf(make_scalar(-16785408.0F))});
  EXPECT_TRUE(graph.accepts({{sum, make_scalar(0)}}));
  EXPECT_TRUE(graph.accepts({{sum, make_scalar(1)}}));
  EXPECT_FALSE(graph.accepts({{sum, make_scalar(2)}}));
  EXPECT_FALSE(graph.accepts({{sum, make_scalar(NAN)}}));
  EXPECT_FALSE(graph.accepts({{square, make_scalar(16785408.0F)}, {sum, make_scalar(1)}}));
}

TEST(NodeChecker, A16BitValueMayBeUnroundedOnlyWithExcessPrecision) {
  TestGraph graph;
  const size_t narrow =
      graph.add_node(Op::cast, {graph.add_leaf(make_scalar(2049))}, {.type = f16});
  const size_t wide = graph.add_node(Op::cast, {narrow}, {.type = f32});
  const Tensor unrounded = make_scalar(2049);
  const reference::Relaxations excess{.excess_precision = true};
  EXPECT_TRUE(graph.accepts({{wide, make_scalar(2048)}}));
  EXPECT_FALSE(graph.accepts({{wide, unrounded}}));
  EXPECT_TRUE(graph.accepts({{wide, unrounded}}, excess));
  EXPECT_TRUE(graph.accepts({{narrow, make_scalar(2048, f16)}, {wide, unrounded}}, excess));
  EXPECT_FALSE(graph.accepts({{wide, make_scalar(2050)}}, excess));
}

TEST(NodeChecker, AnUnexposedDotMayAccumulateIntoItsAddend) {
  TestGraph graph;
  const size_t dot = graph.add_node(Op::dot, {graph.add_leaf(make_tensor({16}, Floats(16, 0.5F))),
                                              graph.add_leaf(make_tensor({16}, Floats(16, 1)))});
  const size_t sum = graph.add_node(Op::add, {graph.add_leaf(make_scalar(0x1p24F)), dot});
  // Each product is lost when it is added to 2^24.
  EXPECT_TRUE(graph.accepts({{sum, make_scalar(0x1p24F)}}));
  EXPECT_FALSE(graph.accepts({{sum, make_scalar(0x1p24F - 16)}}));
  EXPECT_FALSE(graph.accepts({{dot, make_scalar(8)}, {sum, make_scalar(0x1p24F)}}));
}

TEST(NodeChecker, DeclaredErrorsOfUnexposedNodesArePropagated) {
  TestGraph graph;
  const size_t weights = graph.add_leaf(make_tensor({1, 1}, {1}, f16));
  const size_t linear =
      graph.add_node(Op::linear, {graph.add_leaf(make_tensor({1}, {2049})), weights});
  const size_t sum = graph.add_node(Op::add, {linear, linear});
  const Tensor rounded = make_tensor({1}, {4096});
  EXPECT_FALSE(graph.accepts({{sum, rounded}}));
  EXPECT_TRUE(graph.accepts({{sum, rounded}}, {.rounds_activations = true}));
  EXPECT_TRUE(graph.accepts({{sum, rounded}}, {.rounds_products = true}));
  EXPECT_FALSE(graph.accepts({{sum, make_tensor({1}, {4090})}}, {.rounds_activations = true}));
}

TEST(NodeChecker, PropagatesThroughALongChainWithoutRecursion) {
  TestGraph graph;
  const size_t one = graph.add_leaf(make_scalar(1));
  size_t sum = one;
  for (int index = 1; index < 100'000; ++index) sum = graph.add_node(Op::add, {sum, one});
  EXPECT_TRUE(graph.accepts({{sum, make_scalar(100'000)}}));
  EXPECT_FALSE(graph.accepts({{sum, make_scalar(100'001)}}));
}

}  // namespace
}  // namespace temper::fuzz
