#include "fuzz/generate/generate.h"

#include <gmock/gmock.h>

#include <set>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/generate/mutate.h"
#include "runtime/gpu/dispatch/dispatch.h"
#include "runtime/rig/rig.h"
#include "runtime/schedule/scheduler.h"

namespace temper::fuzz {
namespace {

void expect_pass(const Case& test_case) {
  const std::string text = format_case(test_case);
  const Case parsed = parse_case(text);
  ASSERT_EQ(format_case(parsed), text);
  const Result result = check_case(parsed);
  ASSERT_FALSE(result.is_finding()) << result.message << '\n' << text;
}

TEST(Generate, EveryProfileGeneratesPassingCases) {
  for (Profile profile : get_profiles()) {
    profile.max_huge_node_count = 2000;
    profile.min_production_seconds = profile.max_production_seconds = 0.002;
    for (uint64_t seed = 0; seed < (profile.huge_graph_probability + profile.model_probability +
                                                profile.request_probability ==
                                            1
                                        ? 20
                                        : 100);
         ++seed) {
      ASSERT_NO_FATAL_FAILURE(expect_pass(generate_case(seed, {profile}))) << profile.name;
    }
  }
}

TEST(Generate, MutatedCasesPass) {
  Random random(1);
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Case test_case = generate_case(seed);
    for (int step = 0; step < 10; ++step) {
      mutate_case(random, test_case);
      if (is_affordable(test_case)) {
        ASSERT_NO_FATAL_FAILURE(expect_pass(test_case));
      }
    }
  }
}

TEST(Generate, ReachesEveryOpTypeAndFill) {
  std::set<std::string> seen;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    const CaseGraph graph = generate_case(seed).graphs.front();
    if (graph.is_permitted({ErrorCode::invalid_graph})) continue;
    for (const CaseNode& node : graph.nodes) {
      seen.insert({node.op, node.type.value_or(""), std::string(get_name(node.fill))});
    }
  }
  const auto expect_all = [&]<class Enum>(Enum last) {
    for (uint8_t value = 0; value <= static_cast<uint8_t>(last); ++value) {
      EXPECT_THAT(seen, testing::Contains(std::string(get_name(static_cast<Enum>(value)))));
    }
  };
  expect_all(kLastOp);
  expect_all(ElementType::q8_activation);
  expect_all(kLastFill);
}

// Without this test, a new kernel that no generated shape selects would go untested.
TEST(Generate, ReachesEveryGpuKernel) {
  std::vector<std::string_view> missing = gpu::get_kernel_names();
  GeneratorOptions options;
  for (const Feature feature :
       {Feature::tight_memory, Feature::pins, Feature::limits, Feature::models})
    options.supported.disable(feature);
  for (uint64_t seed = 0; seed < 60'000 && !missing.empty(); ++seed) {
    options.profile = find_profile(seed % 2 == 0 ? "capabilities" : "production");
    const Case test_case = generate_case(seed, options);
    const Rig rig = open_rig(test_case.rig, {.thread_count = 1});
    const std::vector<NamedNode> nodes(test_case.graphs[0].nodes.begin(),
                                       test_case.graphs[0].nodes.end());
    const auto plan = Scheduler(rig.devices()).plan(resolve_names(nodes).graph);
    for (const Launch& launch : plan->launches) {
      if (launch.kernel) std::erase(missing, launch.kernel->get_info().name);
    }
  }
  EXPECT_THAT(missing, testing::IsEmpty());
}

TEST(Generate, GeneratesOnlySupportedFeatures) {
  GeneratorOptions options;
  for (const Op op : {Op::permute, Op::weights, Op::state}) options.supported.disable(op);
  options.supported.disable(ElementType::bf16);
  for (const Feature feature :
       {Feature::malformed_graphs, Feature::gpus, Feature::pins, Feature::models}) {
    options.supported.disable(feature);
  }
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const std::string text = format_case(generate_case(seed, options));
    for (const char* word :
         {"permute", "weights", "state", "bf16", "invalid_graph", "sim:", "device\""}) {
      ASSERT_THAT(text, testing::Not(testing::HasSubstr(word)));
    }
  }
}

TEST(Generate, RespectsRankNodeCountAndCapabilityLimits) {
  GeneratorOptions options{find_profile("dots")};
  options.supported.max_rank = 4;
  options.node_count_limit = 3;
  options.supported.min_capability = {8, 0};
  size_t node_count = 0;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const Case test_case = generate_case(seed, options);
    ASSERT_THAT(to_string(test_case.rig), testing::Not(testing::ContainsRegex("[:,x][3-7]\\.")));
    const CaseGraph& graph = test_case.graphs.front();
    node_count += graph.nodes.size();
    for (const CaseNode& node : graph.nodes) ASSERT_LE(node.shape ? node.shape->size() : 0, 4);
  }
  EXPECT_LT(node_count, 500 * 6);
}

}  // namespace
}  // namespace temper::fuzz
