#include <gmock/gmock.h>

#include <map>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/generate/extents.h"
#include "fuzz/generate/generate.h"
#include "fuzz/generate/near_duplicates.h"

namespace temper::fuzz {
namespace {

TEST(Production, ExtentsStayWithinTheBudgetAndReachItsCorners) {
  Random random(1);
  int64_t max_extent = 0;
  int64_t max_smaller_extent = 0;
  for (int draw = 0; draw < 500; ++draw) {
    int64_t rows = 0;
    int64_t width = 0;
    draw_extents(random,
                 {{&rows, &RealExtents::kOutputSizes, 1 << 20},
                  {&width, &RealExtents::kHiddenSizes, 1 << 20, 32}},
                 1e7, [&] { return multiply_extents(rows, width); });
    ASSERT_LE(rows * width, 10'000'000);
    ASSERT_EQ(width % 32, 0);
    max_extent = std::max(max_extent, rows);
    max_smaller_extent = std::max(max_smaller_extent, std::min(rows, width));
  }
  EXPECT_GE(max_extent, 262'144);
  EXPECT_GE(max_smaller_extent, 2048);
}

// The largest value of each quantity over some cases.
class Maxima {
 public:
  void add_case(const Case& test_case) {
    raise("threads", test_case.thread_count);
    if (test_case.sampler) raise("sampler vocabulary", test_case.sampler->vocabulary_size);
    if (test_case.tokenizer) raise("tokenizer vocabulary", test_case.tokenizer->filler_count);
    if (const auto& model = test_case.model) {
      raise("sequences", model->sequence_count);
      raise("layers", model->layer_count);
      raise("model context", model->context_length);
      raise("model vocabulary", model->vocabulary_size);
    }
    const std::vector<CaseNode>& nodes = test_case.graphs.front().nodes;
    const AdjacencyList edges(nodes);
    const auto types = infer_types(nodes, edges);
    for (size_t node = 0; node < nodes.size(); ++node) {
      ASSERT_TRUE(types[node]) << nodes[node].op;
      if (nodes[node].op == "weights") raise("weights", types[node]->get_element_count());
      if (nodes[node].op != "attention") continue;
      raise("heads", types[node]->shape[1]);
      raise("positions", static_cast<int64_t>(nodes[edges.inputs[node][4]].values->back()));
    }
  }

  std::map<std::string, int64_t> values;

 private:
  void raise(const std::string& name, auto value) {
    values[name] = std::max(values[name], static_cast<int64_t>(value));
  }
};

TEST(Production, ReachesTheSizesOfRealModels) {
  GeneratorOptions options{find_profile("production")};
  options.profile.min_production_seconds = 0.25;
  Maxima maxima;
  for (uint64_t seed = 0; seed < 600; ++seed) maxima.add_case(generate_case(seed, options));
  const std::pair<std::string, int64_t> minimums[] = {{"threads", 64},
                                                      {"sequences", 64},
                                                      {"layers", 80},
                                                      {"heads", 128},
                                                      {"positions", 131'072},
                                                      {"weights", 4096 * 14336},
                                                      {"model context", 32'768},
                                                      {"model vocabulary", 128'256},
                                                      {"sampler vocabulary", 262'144},
                                                      {"tokenizer vocabulary", 128'256}};
  for (const auto& [name, minimum] : minimums) EXPECT_GE(maxima.values[name], minimum) << name;
}

TEST(Production, KeepsRealGpusBusy) {
  const GeneratorOptions options{.profile = find_profile("production"), .rig = parse_rig("cuda:0")};
  int rerun_count = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    rerun_count += generate_case(seed, options).graphs.front().rerun_milliseconds > 0 ? 1 : 0;
  }
  EXPECT_GT(rerun_count, 20);
}

TEST(NearDuplicates, ChangeAnExtentAStrideOrAnOffset) {
  CaseGraph graph{.nodes = {make_leaf_node("x", Op::input, {ElementType::f32, {3, 9}}),
                            make_op_node("part", Op::slice, {"x"}),
                            make_op_node("y", Op::silu, {"part"})}};
  graph.nodes[1].start = {{0, 0}};
  graph.nodes[1].stop = {{INT64_MAX, 5}};
  std::vector<std::vector<int64_t>> layouts;
  Random random(1);
  for (int draw = 0; draw < 200; ++draw) {
    CaseGraph changed = graph;
    change_one_detail(random, Features(), changed);
    layouts.push_back(*changed.nodes[0].shape);
    layouts.back().push_back(changed.nodes[1].start->back());
  }
  using Layout = std::vector<int64_t>;
  EXPECT_THAT(layouts, testing::Contains(Layout{4, 9, 0}));
  EXPECT_THAT(layouts, testing::Contains(Layout{3, 13, 0}));
  EXPECT_THAT(layouts, testing::Contains(Layout{3, 9, 1}));
}

// With a longer middle axis, the slice would no longer be contiguous, as the norm requires.
TEST(NearDuplicates, KeepInputsContiguous) {
  CaseGraph graph{.nodes = {make_leaf_node("x", Op::input, {ElementType::f32, {3, 4, 1}}),
                            make_op_node("part", Op::slice, {"x"}),
                            make_leaf_node("weight", Op::input, {ElementType::f32, {1}}),
                            make_op_node("y", Op::rms_norm, {"part", "weight"})}};
  graph.nodes[1].start = {{0, 0, 0}};
  graph.nodes[1].stop = {{3, 4, 1}};
  Random random(1);
  for (int draw = 0; draw < 200; ++draw) {
    CaseGraph changed = graph;
    change_one_detail(random, Features(), changed);
    ASSERT_EQ((*changed.nodes[0].shape)[1], 4);
  }
}

}  // namespace
}  // namespace temper::fuzz
