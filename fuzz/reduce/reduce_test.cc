#include "fuzz/reduce/reduce.h"

#include <gmock/gmock.h>

#include <thread>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/generate/generate.h"
#include "fuzz/reduce/faulty_target_testing.h"

namespace temper::fuzz {
namespace {

constexpr Seconds kReductionBudget{300};

class InProcessTarget final : public Target {
  Result run(const Case& test_case, const std::stop_token& /*stop*/) override {
    return check_case(test_case);
  }
};

Reduction reduce_failure(Target&& target, const Case& test_case) {
  const Result failure = target.run(test_case, {});
  EXPECT_TRUE(failure.is_finding());
  return reduce_case(target, test_case, failure, kReductionBudget);
}

Case find_first_case(const std::function<bool(const Case&)>& fails, std::string_view profile,
                     uint64_t seed = 0) {
  while (!fails(generate_case(seed, {find_profile(profile)}))) ++seed;
  return generate_case(seed, {find_profile(profile)});
}

TEST(Reduce, ShortensTheBytesOfALeafByWholeBlocks) {
  CaseNode leaf = make_leaf_node("w", Op::weights, {ElementType::q8_0, {4, 96}});
  leaf.data.emplace(size_t{12} * 34).at(size_t{4} * 34) = std::byte{7};  // In block 1 of row 1.
  Case test_case;
  test_case.graphs[0].nodes = {leaf};
  const auto has_marked_block = [](const Case& candidate) {
    return std::ranges::any_of(candidate.graphs[0].nodes, [](const CaseNode& node) {
      return node.data && node.shape->back() % 32 == 0 &&
             std::ranges::count(*node.data, std::byte{7}) > 0;
    });
  };
  const CaseNode reduced =
      reduce_failure(FaultyTarget(has_marked_block), test_case).test_case.graphs[0].nodes.at(0);
  EXPECT_EQ(reduced.shape, (std::vector<int64_t>{2, 64}));
  EXPECT_EQ(reduced.data->size(), 4 * 34);
  EXPECT_EQ(reduced.data->at(size_t{3} * 34), std::byte{7});
}

TEST(Reduce, ShrinksNodesShapesAndTheRig) {
  for (uint64_t seed = 0; seed < 1000; seed += 100) {
    const Reduction reduced = reduce_failure(
        FaultyTarget(has_batched_gpu_dot), find_first_case(has_batched_gpu_dot, "sequences", seed));
    const Case& test_case = reduced.test_case;
    SCOPED_TRACE(format_case(test_case));
    EXPECT_LE(test_case.get_node_count(), 3);
    EXPECT_EQ(test_case.rig.get_gpu_count(), 1);
    EXPECT_EQ(test_case.faults, Faults{});
    for (const CaseNode& node : test_case.graphs[0].nodes) {
      EXPECT_LE(resolve_attributes(node).shape.get_product(), 2);
    }
    EXPECT_EQ(reduced.reproduced_count, reduced.replay_count);
  }
}

TEST(Reduce, ShrinksGraphsThatMustStayIdentical) {
  const auto has_identical_graphs = [](const Case& test_case) {
    const std::vector<CaseNode>& nodes = test_case.graphs.front().nodes;
    return test_case.graphs.size() == 2 && nodes == test_case.graphs.back().nodes &&
           std::ranges::count(nodes, "dot", &CaseNode::op) > 0;
  };
  Case test_case = generate_case(1, {find_profile("dots")});
  test_case.graphs = {test_case.graphs.front(), test_case.graphs.front()};
  ASSERT_GT(count_case_nodes(test_case), 6);
  EXPECT_LE(
      count_case_nodes(reduce_failure(FaultyTarget(has_identical_graphs), test_case).test_case), 6);
}

TEST(Reduce, FindsTheExactCountThatOverflows) {
  const auto overflows = [](const Case& test_case) {
    return test_case.graphs[0].get_node_count() >
           std::max<uint64_t>(test_case.reserved_node_count, 8209);
  };
  const Case reduced =
      reduce_failure(FaultyTarget(overflows), find_first_case(overflows, "huge")).test_case;
  EXPECT_EQ(reduced.get_node_count(), 8210);
  EXPECT_EQ(count_case_nodes(reduced), 2);
}

TEST(Reduce, LowersTheFaultIndexAsNodesAreRemoved) {
  const auto fails_at_last_node = [](const Case& test_case) {
    return test_case.graphs[0].nodes.size() >= 2 &&
           test_case.faults.fail_launch == test_case.get_node_count();
  };
  Case test_case =
      find_first_case([](const Case& drawn) { return drawn.get_node_count() > 9; }, "dots");
  test_case.faults.fail_launch = test_case.get_node_count();
  EXPECT_EQ(
      reduce_failure(FaultyTarget(fails_at_last_node), test_case).test_case.faults.fail_launch, 2);
}

TEST(Reduce, MeasuresAndSurvivesFlakiness) {
  int run_count = 0;
  const auto fails_every_other_run = [&](const Case& test_case) {
    return has_batched_gpu_dot(test_case) && run_count++ % 2 == 0;
  };
  const Reduction reduced = reduce_failure(FaultyTarget(fails_every_other_run),
                                           find_first_case(has_batched_gpu_dot, "dots"));
  EXPECT_LE(reduced.test_case.get_node_count(), 3);
  EXPECT_THAT(reduced.reproduced_count,
              testing::AllOf(testing::Gt(0), testing::Lt(reduced.replay_count)));
}

TEST(Reduce, PreservesTheOriginalError) {
  const Reduction reduced =
      reduce_failure(InProcessTarget(), parse_case(R"({"format": 1, "rig": "sim:8.0", "nodes": [
      {"id": "a", "op": "input", "shape": [40, 30]},
      {"id": "b", "op": "silu", "in": ["a"], "repeat": 50},
      {"id": "c", "op": "dot", "in": ["b", "a"]},
      {"id": "d", "op": "softmax", "in": ["c"]}]})"));
  EXPECT_THAT(reduced.result.message, testing::HasSubstr("with the same K"));
  EXPECT_EQ(reduced.test_case.get_node_count(), 2);
}

TEST(Reduce, CancelsAHangingCandidate) {
  // The case itself fails, and every smaller one runs until it is stopped.
  struct HangingTarget final : Target {
    Result run(const Case& test_case, const std::stop_token& stop) override {
      Result result;
      result.verdict = Verdict::crash;
      if (test_case.reserved_node_count == 100) return result;
      while (!stop.stop_requested()) std::this_thread::yield();
      fail(ErrorCode::cancelled, "stopped");
    }
  } target;
  const Case test_case{.reserved_node_count = 100};
  const Reduction reduced =
      reduce_case(target, test_case, target.run(test_case, {}), Seconds{0.05});
  EXPECT_EQ(reduced.test_case.reserved_node_count, 100);
  EXPECT_EQ(reduced.reproduced_count, 5);
}

TEST(Reduce, AMissingErrorKeepsTheExpectedErrorNode) {
  const Reduction reduced = reduce_failure(InProcessTarget(), parse_case(R"({"format": 1, "nodes": [
      {"id": "a", "op": "input", "shape": [40]},
      {"id": "b", "op": "silu", "in": ["a"]},
      {"id": "unrelated", "op": "input", "shape": [2]}], "expect": "invalid_graph", "blames": "b"})"));
  EXPECT_EQ(reduced.test_case.get_node_count(), 2);
  EXPECT_THAT(*reduced.test_case.graphs[0].nodes[0].shape, testing::ElementsAre(40));
}

TEST(Reduce, AWrongErrorKeepsTheExpectedErrorNode) {
  const Reduction reduced =
      reduce_failure(InProcessTarget(), parse_case(R"({"format": 1, "rig": "sim:8.0@300", "nodes": [
      {"id": "a", "op": "input", "shape": [4]},
      {"id": "b", "op": "silu", "in": ["a"]},
      {"id": "large", "op": "input", "shape": [999]},
      {"id": "pinned", "op": "silu", "in": ["large"], "device": 0}],
      "expect": "invalid_graph", "blames": "b"})"));
  EXPECT_EQ(reduced.result.outcome, Outcome{ErrorCode::out_of_memory});
  EXPECT_THAT(reduced.test_case.graphs[0].nodes,
              testing::Contains(testing::Field(&CaseNode::id, "b")));
}

}  // namespace
}  // namespace temper::fuzz
