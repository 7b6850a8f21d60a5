// Tests the generator, the checks and the reducer together, against the mock target.

#include <gmock/gmock.h>

#include "fuzz/case/case_file.h"
#include "fuzz/generate/generate.h"
#include "fuzz/reduce/reduce.h"
#include "fuzz/targets/mock_target_testing.h"

namespace temper::fuzz {
namespace {

struct FirstFailure {
  Case test_case;
  Result result;
};

// Runs up to `case_count` cases of `profile` on `target`, until one fails.
std::optional<FirstFailure> find_first_failure(Target& target, std::string_view profile,
                                               uint64_t case_count) {
  GeneratorOptions options{find_profile(profile)};
  target.restrict_generator(options);
  for (uint64_t seed = 0; seed < case_count; ++seed) {
    Case test_case = generate_case(seed, options);
    Result result = target.run(test_case, {});
    EXPECT_NE(result.verdict, Verdict::skipped) << result.message;
    if (result.is_finding()) return FirstFailure{std::move(test_case), std::move(result)};
  }
  return std::nullopt;
}

TEST(MockTarget, PassesWithoutADefectUnderEachContract) {
  for (const char* contract :
       {"{}", R"({"reproducible": true})", R"({"excess_precision": true})"}) {
    const auto target = open_mock_target(
        {"--contract", contract, "--features", "sequences,empty_extents,extreme_values"});
    const auto failure = find_first_failure(*target, "mixed", 150);
    EXPECT_FALSE(failure) << contract << failure->result.message << format_case(failure->test_case);
  }
}

class FusedDefect : public testing::TestWithParam<const char*> {};

TEST_P(FusedDefect, IsFoundAndReduced) {
  const auto target = open_mock_target({"--defect", std::string("fused:") + GetParam()});
  const auto failure = find_first_failure(*target, "fusion", 3000);
  ASSERT_TRUE(failure);
  EXPECT_EQ(failure->result.check, Check::fused_value) << failure->result.message;
  const Reduction reduced = reduce_case(*target, failure->test_case, failure->result, Seconds{300});
  EXPECT_TRUE(reduced.is_complete);
  EXPECT_LE(count_case_nodes(reduced.test_case), 6) << format_case(reduced.test_case);
}

INSTANTIATE_TEST_SUITE_P(MockTarget, FusedDefect,
                         testing::Values("transpose-dot-square", "slice-dot-offset", "dot-add-tail",
                                         "dot-add-split-k", "dot-add-f16", "dot-gelu-tanh",
                                         "dot-dot-bf16", "linear-add-last-row", "norm-mul-epsilon",
                                         "add-norm-statistics", "silu-mul-swapped", "mul-add-bf16",
                                         "scale-softmax-sign", "mask-softmax-row",
                                         "softmax-dot-tile", "nan"));

TEST(MockTarget, DefectsThatNeedRealisticInputsAreFound) {
  const std::vector<std::string> configurations[] = {
      {"--defect", "softmax:no-max", "--ops", "softmax"},
      {"--defect", "softmax:masked-tile", "--ops", "softmax", "--features", "masks"},
      {"--defect", "attention:long-range", "--ops", "attention"}};
  for (const std::vector<std::string>& flags : configurations) {
    const auto failure = find_first_failure(*open_mock_target(flags), "mixed", 2000);
    ASSERT_TRUE(failure) << flags[1];
    EXPECT_EQ(failure->result.op, flags[3]);
  }
}

}  // namespace
}  // namespace temper::fuzz
