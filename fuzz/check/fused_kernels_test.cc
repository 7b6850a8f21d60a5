// The fused kernels, on generated layer patterns and their near misses.
#include <gmock/gmock.h>

#include <set>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/generate/generate.h"
#include "fuzz/generate/layer_patterns.h"
#include "runtime/gpu/dispatch/fused_dispatch.h"

namespace temper::fuzz {
namespace {

// Expects `case_count` patterns to pass on `rig`, and returns the kernels that they used.
std::set<std::string> check_patterns(std::string_view rig, uint64_t case_count) {
  std::set<std::string> kernels;
  for (uint64_t seed = 0; seed < case_count; ++seed) {
    Random random(seed, rig);
    Case test_case;
    test_case.rig = parse_rig(rig);
    test_case.thread_count = rig == "cpu" ? 1 + seed % 3 : 1;
    test_case.graphs = {CaseGraph{.seed = seed}};
    test_case.graphs[0].nodes = draw_layer_pattern(random, Features{});
    if (test_case.graphs[0].nodes.empty()) continue;
    const Result result = check_case(test_case);
    EXPECT_FALSE(result.is_finding()) << "seed " << seed << ": " << to_json(result).get_text();
    for (const KernelUse& use : result.uses) kernels.insert(use.kernel);
  }
  return kernels;
}

TEST(FusedKernels, PassOnTheCpu) {
  EXPECT_THAT(check_patterns("cpu", 80),
              testing::IsSupersetOf({"cpu_fused_rows", "cpu_fused_linear"}));
}

TEST(FusedKernels, AllAreReachedAndPassOnHopper) {
  const std::set<std::string> used = check_patterns("sim:h100", 80);
  for (const std::string_view name : gpu::get_fused_kernel_names()) {
    EXPECT_THAT(used, testing::Contains(name));
  }
}

TEST(FusedKernels, PassOnOlderGpus) {
  EXPECT_THAT(check_patterns("sim:6.0", 30), testing::Contains("fused_rows"));
  EXPECT_THAT(check_patterns("sim:6.1", 30), testing::Contains("fused_matvec"));
}

}  // namespace
}  // namespace temper::fuzz
