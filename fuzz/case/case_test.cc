#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/case/case_file.h"
#include "fuzz/case/fill.h"
#include "runtime/base/error_testing.h"

namespace temper::fuzz {
namespace {

using enum ElementType;
using testing::ElementsAre;

constexpr std::string_view kEveryKey = R"({
  "format": 1,
  "about": "A \"quoted\" word\non two lines",
  "rig": "sim:2x6.1@1MiB,13.0",
  "threads": 3,
  "instructions": "avx2",
  "packed_rows": 32,
  "stream_order": 0,
  "image": "7.5",
  "faults": {"host_allocation": 1, "device_allocation": 2, "launch": 3, "copy": 4, "lost_card": 5, "corrupt_peer_copies": true, "properties": {"shared_memory": 4294967297, "multiprocessors": 0, "warp_size": -1, "threads_per_block": 7}},
  "reserve": 64,
  "limits": {"nodes": 100, "bytes": 4096},
  "f32": "tf32x3",
  "seed": 7,
  "nodes": [
    {"id": "a", "op": "input", "type": "f32", "shape": [5], "values": [0.1, -0.0, "nan", "inf", "-inf"]},
    {"id": "w", "op": "weights", "type": "f16", "shape": [1, 2], "data": "003c00c0"},
    {"id": "b", "op": "state", "type": "q8_0", "shape": [], "fill": "probe", "device": "cpu"},
    {"id": "c", "op": "?", "in": ["a", "b"], "axes": [1, 0], "start": [-9223372036854775808], "stop": [9223372036854775807], "epsilon": 1e-05, "scale": 0.3, "pairing": "halves", "precision": "tf32", "repeat": 9, "device": 2, "output": true, "expect": {"on": "gpu", "kernel": "mma", "precision": "ieee"}}
  ],
  "expect": ["ok", "invalid_graph"],
  "blames": "c",
  "then": [{
    "seed": 8,
    "nodes": [
    ],
    "expect": "out_of_memory"
  }]
}
)";

std::string make_case_with_node(std::string_view members) {
  return fmt::format(R"({{"format": 1, "nodes": [{{"id": "a", {}}}]}})", members);
}

std::vector<double> get_fill_values(const TensorType& type, Fill fill, const char* id = "a",
                                    uint64_t seed = 1) {
  return reference::decode(fill_leaf(make_leaf_node(id, Op::input, type, fill), seed));
}

TEST(CaseFile, RoundTripsEveryKey) {
  const Case test_case = parse_case(kEveryKey);
  EXPECT_EQ(format_case(test_case), kEveryKey);
  EXPECT_EQ(test_case.get_node_count(), 12);
  EXPECT_EQ(test_case.faults.fail_launch, 3);
  EXPECT_EQ(test_case.graphs[0].nodes[3].device, pin_to_gpu(2));
}

TEST(CaseFile, AppliesDefaultsAndAcceptsBomAndCrlf) {
  const Case test_case = parse_case(
      "\xef\xbb\xbf{\r\n\"nodes\": [], \"seed\": 1e3, \"format\": 1,\r\n"
      R"("limits": {"bytes": "2KiB"}, "then": [{"nodes": []}]})");
  EXPECT_EQ(test_case.rig.kind, RigKind::cpu);
  EXPECT_EQ(test_case.limits.bytes, 2048);
  EXPECT_EQ(test_case.graphs[1].seed, 1000);
  EXPECT_THAT(test_case.graphs[0].expect, ElementsAre(Outcome{}));
}

TEST(CaseFile, PassesOutOfRangeExtentsToTheRuntime) {
  const Case test_case =
      parse_case(make_case_with_node(R"("op": "input", "shape": [1e30, -4], "values": [])"));
  EXPECT_THAT(*test_case.graphs[0].nodes[0].shape, ElementsAre(INT64_MAX, -4));
}

TEST(CaseFile, ErrorsNameThePathAndTheCause) {
  const std::pair<std::string, std::string> texts[] = {
      {"", "not valid UTF-8 JSON"},
      {std::string(100'000, '['), "nested more than"},
      {"[]", "expected an object"},
      {R"({"nodes": []})", "\"format\" is missing"},
      {R"({"format": 2, "nodes": []})", "format: expected 1"},
      {R"({"format": 1, "nodes": [], "sede": 1})", "unknown key \"sede\""},
      {R"({"format": 1, "nodes": [], "seed": 1, "seed": 2})", "\"seed\" is given twice"},
      {R"({"format": 1, "nodes": [], "seed": -1})", "seed: expected a number from 0"},
      {R"({"format": 1, "nodes": [], "rig": "sim:"})", "rig: "},
      {R"({"format": 1, "nodes": [], "expect": "fine"})", "expect: expected \"ok\""},
      {make_case_with_node(R"("op": "input", "shape": [2.5])"),
       "nodes[0].shape[0]: expected an integer"},
      {make_case_with_node(R"("op": "input", "shape": [2], "values": [1])"), "expected 2 values"},
      {make_case_with_node(R"("op": "input", "shape": [2], "data": "00")"), "expected 8 bytes"},
      {make_case_with_node(R"("op": "input", "shape": [0], "data": "0x")"), "hexadecimal"},
      {make_case_with_node(R"("op": "input", "type": "i32", "values": [0.5])"), "32-bit integer"},
      {make_case_with_node(R"("op": "input", "fill": "noise")"), "one of normal, integers"},
      {make_case_with_node(R"("op": "add", "fill": "zeros")"), "nodes have data"},
      {make_case_with_node(R"("op": "add", "device": -1)"), "the index of a GPU"},
  };
  for (const auto& text : texts) {
    EXPECT_THAT([&] { parse_case(text.first); },
                FailsWith(ErrorCode::invalid_argument, text.second));
  }
}

TEST(Overrides, DifferentDeviceSetClearsNodeExpectations) {
  Case test_case = parse_case(kEveryKey);
  Overrides{.rig = test_case.rig}.apply_to(test_case);
  EXPECT_EQ(test_case.graphs[0].nodes[3].expect.kernel, "mma");
  Overrides{.rig = RigSpec{}}.apply_to(test_case);
  EXPECT_EQ(test_case.graphs[0].nodes[3].expect, NodeExpectation{});
}

// Regression cases depend on these exact values.
TEST(Fill, DependsOnlyOnTheSeedAndTheId) {
  const TensorType type{f32, {6}};
  EXPECT_THAT(get_fill_values(type, Fill::integers), ElementsAre(0, -3, -2, 2, 2, 0));
  EXPECT_NEAR(get_fill_values(type, Fill::normal)[0], -0.943584, 1e-6);
  EXPECT_NE(get_fill_values(type, Fill::normal), get_fill_values(type, Fill::normal, "b"));
  EXPECT_NE(get_fill_values(type, Fill::normal), get_fill_values(type, Fill::normal, "a", 2));
}

TEST(Fill, ProbesHaveOneLargeValuePerReductionAxis) {
  const std::vector<double> rows = get_fill_values({f32, {2, 3, 5}}, Fill::probe);
  const std::vector<double> columns = get_fill_values({f32, {2, 3, 5}}, Fill::probe_columns);
  std::vector<double> row_sums(6);
  std::vector<double> column_sums(10);
  for (size_t index = 0; index < 30; ++index) {
    row_sums[index / 5] += std::abs(rows[index]);
    column_sums[index / 15 * 5 + index % 5] += std::abs(columns[index]);
  }
  EXPECT_THAT(row_sums, testing::Each(4097 + 4));
  EXPECT_THAT(column_sums, testing::Each(4097 + 2));
}

TEST(Fill, OnlySpecialHasNaNInAnyType) {
  const auto is_nan = [](double value) { return std::isnan(value); };
  for (const ElementType element : get_weight_types()) {
    const TensorType type{element, {1024, get_block_size(element) * (is_float(element) ? 4 : 1)}};
    // mxfp4 has no NaN.
    EXPECT_EQ(std::ranges::any_of(get_fill_values(type, Fill::special), is_nan), element != mxfp4)
        << get_name(element);
    EXPECT_TRUE(std::ranges::none_of(get_fill_values({element, {4, 256}}, Fill::normal), is_nan));
  }
}

TEST(AdjacencyList, TypeInferenceStopsAtInvalidNodesAndCycles) {
  const std::vector<CaseNode> nodes = {
      make_op_node("sum", Op::add, {"x", "x"}),     make_leaf_node("x", Op::input, {f16, {2, 3}}),
      make_op_node("wrong", Op::dot, {"x", "x"}),   make_op_node("after", Op::silu, {"wrong"}),
      make_op_node("loop", Op::add, {"loop", "x"}), make_op_node("dangling", Op::add, {"x", "y"})};
  const TensorType type{f16, {2, 3}};
  const std::optional<TensorType> none;
  const AdjacencyList adjacency(nodes);
  EXPECT_THAT(infer_types(nodes, adjacency), ElementsAre(type, type, none, none, none, none));
  EXPECT_THAT(adjacency.mark_ancestors({3}), ElementsAre(false, true, true, true, false, false));
}

}  // namespace
}  // namespace temper::fuzz
