#include <gmock/gmock.h>

#include "runtime/base/error_testing.h"
#include "runtime/graph/analysis.h"
#include "runtime/graph/named_graph.h"

namespace temper {
namespace {

using testing::ElementsAre;
using Shape = std::vector<int64_t>;

NamedNode make_leaf(std::string id, Shape shape, std::string type = "f32",
                    std::string op = "input") {
  return {
      .id = std::move(id), .op = std::move(op), .type = std::move(type), .shape = std::move(shape)};
}

NamedNode make_node(std::string op, std::vector<std::string> inputs) {
  return {.id = "n", .op = std::move(op), .inputs = std::move(inputs)};
}

// Returns the type of the last of `nodes`, as text.
std::string infer_last_type(const std::vector<NamedNode>& nodes) {
  const NamedGraph named = resolve_names(nodes);
  return to_string(analyze_graph(named.graph).get_layout(named.ids.back()));
}

void expect_invalid(const std::vector<NamedNode>& nodes, const std::string& message) {
  EXPECT_THAT([&] { infer_last_type(nodes); }, FailsWith(ErrorCode::invalid_graph, message));
}

TEST(Validation, DotFollowsNumPyAtEveryRank) {
  const auto dot = [](Shape left, Shape right) {
    return infer_last_type({make_leaf("a", std::move(left), "f16"),
                            make_leaf("b", std::move(right), "f16"), make_node("dot", {"a", "b"})});
  };
  EXPECT_EQ(dot({3}, {3}), "f32[]");
  EXPECT_EQ(dot({3}, {5, 3, 4}), "f32[5, 4]");
  EXPECT_EQ(dot({5, 2, 3}, {3}), "f32[5, 2]");
  EXPECT_EQ(dot({7, 1, 2, 3}, {5, 3, 4}), "f32[7, 5, 2, 4]");
  EXPECT_EQ(dot({1, 2, 0}, {0, 0, 4}), "f32[0, 2, 4]");
}

TEST(Validation, ViewsFollowNumPy) {
  const NamedNode input = make_leaf("a", {2, 3, 4});
  EXPECT_EQ(infer_last_type(
                {input, {.id = "n", .op = "permute", .inputs = {"a"}, .axes = Shape{-1, 0, 1}}}),
            "f32[4, 2, 3]");
  EXPECT_EQ(infer_last_type(
                {input, {.id = "n", .op = "reshape", .inputs = {"a"}, .shape = Shape{-1, 8}}}),
            "f32[3, 8]");
  EXPECT_EQ(infer_last_type({input,
                             {.id = "n",
                              .op = "slice",
                              .inputs = {"a"},
                              .start = Shape{INT64_MIN, -2, 3},
                              .stop = Shape{INT64_MAX, 3, 1}}}),
            "f32[2, 2, 0]");
}

TEST(Validation, ViewAliasesInputUnlessOutputOrNotStridable) {
  Graph graph;
  const NodeId input = graph.add_leaf(Op::input, {ElementType::f32, {4, 6}});
  const NodeId part = graph.add(Op::slice, {input}, {.start = {1, 2}, .stop = {3, 6}});
  const NodeId flat = graph.add(Op::reshape, {part}, {.shape = {8}});
  const NodeId output = graph.add(Op::reshape, {flat}, {.shape = {2, 4}});
  const Analysis analysis = analyze_graph(graph);
  EXPECT_THAT(analysis.owner_by_node, ElementsAre(input, input, flat, output));
  EXPECT_EQ(analysis.get_layout(part).offset, 8);
  EXPECT_EQ(to_string(analysis.get_layout(part).strides), "[6, 1]");
}

TEST(Validation, AcceptsNodesInAnyOrder) {
  const NamedGraph named = resolve_names(
      std::vector<NamedNode>{{.id = "c", .op = "add", .inputs = {"b", "a"}, .repeat = 2},
                             {.id = "b", .op = "silu", .inputs = {"a"}},
                             make_leaf("a", {1})});
  EXPECT_THAT(analyze_graph(named.graph).order,
              ElementsAre(NodeId{3}, NodeId{2}, NodeId{0}, NodeId{1}));
  EXPECT_EQ(named.graph.describe(NodeId{0}), "node 'c' (repeat 1 of 2) (add)");
}

TEST(Validation, ErrorNamesNodeAndCause) {
  const NamedNode input = make_leaf("a", {2, 3});
  expect_invalid({input, make_node("add", {"a", "m"}), {.id = "m", .op = "silu", .inputs = {"n"}}},
                 "node 'n' (add): is part of a cycle: 'n' reads 'm' reads 'n'");
  expect_invalid({make_node("silu", {"x"})},
                 "node 'n' (silu): dangling input: no node has the id 'x'");
  expect_invalid({input, input}, "node 'a' (input): duplicate id");
  expect_invalid({make_node("conv", {})}, "node 'n' (conv): unknown op");
  expect_invalid({make_leaf("a", {1}, "f64")}, "node 'a' (input): unknown type 'f64'");
  expect_invalid({input, make_node("add", {"a"})}, "node 'n' (add): takes 2 inputs, but got 1");
  expect_invalid({input, make_node("dot", {"a", "a"})}, "same K, but got f32[2, 3] and f32[2, 3]");
  expect_invalid({input, make_leaf("b", {2}), make_node("mul", {"a", "b"})},
                 "shapes that broadcast");
  expect_invalid({input, make_leaf("b", {3}, "f16"), make_node("add", {"a", "b"})},
                 "never promoted");
  expect_invalid({input, make_node("cast", {"a"})}, "node 'n' (cast): needs 'type'");
  expect_invalid({make_leaf("a", {-1})}, "f32[-1] has a negative extent");
  expect_invalid({make_leaf("a", Shape(9, 1))}, "node 'a' (input): 9 axes");
  expect_invalid({make_leaf("w", {2, 48}, "q4_0", "weights")}, "not a multiple of its block of 32");
}

TEST(Validation, RejectsSizesThatOverflow) {
  constexpr int64_t kLarge = int64_t{1} << 32;
  expect_invalid({make_leaf("a", {kLarge, kLarge})}, "node 'a' (input): the size of");
  expect_invalid({make_leaf("a", {kLarge, 0, kLarge})}, "overflows");
  expect_invalid(
      {make_leaf("a", {kLarge, 1}), make_leaf("b", {kLarge}), make_node("add", {"a", "b"})},
      "node 'n' (add): the size of f32[4294967296, 4294967296] overflows");
  EXPECT_EQ(infer_last_type({make_leaf("a", {kMaxTensorBytes / 4})}), "f32[18014398509481984]");
  expect_invalid({make_leaf("a", {kMaxTensorBytes / 4 + 1})}, "overflows");
}

TEST(Validation, RejectsDanglingInput) {
  Graph graph;
  graph.add(Op::silu, {NodeId{7}});
  EXPECT_THAT([&] { analyze_graph(graph); },
              FailsWith(ErrorCode::invalid_graph, "node #0 (silu): dangling input: #7"));
}

TEST(Validation, RestrictsUseAndDeviceOfWeights) {
  const NamedNode rows = make_leaf("a", {2, 3});
  const NamedNode matrix = make_leaf("w", {4, 3}, "f32", "weights");
  EXPECT_EQ(infer_last_type({rows, matrix, make_node("linear", {"a", "w"})}), "f32[2, 4]");
  expect_invalid({rows, make_node("linear", {"a", "a"})}, "input 'a' is not `weights`");
  expect_invalid({matrix, make_node("silu", {"w"})}, "input 'w' is `weights`");
  expect_invalid(
      {rows, matrix, {.id = "n", .op = "linear", .inputs = {"a", "w"}, .device = Pin::host}},
      "must run on the device of node 'w' (weights)");
}

TEST(Validation, RejectsOtherReaderOfOverwrittenCache) {
  std::vector nodes{make_leaf("cache", {2, 1, 4, 8}, "f16", "state"), make_leaf("rows", {3, 1, 8}),
                    make_leaf("slots", {3}, "i32"),
                    make_node("cache_write", {"cache", "rows", "slots"})};
  EXPECT_EQ(infer_last_type(nodes), "f16[2, 1, 4, 8]");
  nodes.push_back({.id = "stale", .op = "silu", .inputs = {"cache"}});
  expect_invalid(nodes, "overwrites node 'cache' (state), which has another use");
}

TEST(Validation, RejectsRepeatsAboveLimitBeforeExpansion) {
  const auto repeat = [](uint64_t count, const Limits& limits) {
    const std::vector<NamedNode> nodes{make_leaf("a", {1}),
                                       {.id = "n", .op = "silu", .inputs = {"a"}, .repeat = count}};
    return resolve_names(nodes, limits).graph.size();
  };
  EXPECT_EQ(repeat(9, {.nodes = 10}), 10U);
  EXPECT_THAT([&] { repeat(10, {.nodes = 10}); },
              FailsWith(ErrorCode::limit_exceeded, "11 nodes, and the limit is 10; raise"));
  EXPECT_THAT([&] { repeat(UINT64_MAX, {.nodes = UINT64_MAX}); },
              FailsWith(ErrorCode::limit_exceeded, "no limit can be above"));
}

}  // namespace
}  // namespace temper
