// The checks of an external target's values, through the mock target.
#include <gmock/gmock.h>

#include "fuzz/case/case_file.h"
#include "fuzz/targets/external_target.h"
#include "fuzz/targets/mock_target_testing.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using testing::HasSubstr;

Case make_case(std::string_view nodes, std::string_view extra_keys = "") {
  return parse_case(fmt::format(R"({{"format": 1, {} "nodes": [{}]}})", extra_keys, nodes));
}

Result run_mock(const Case& test_case, const std::vector<std::string>& flags = {}) {
  return open_mock_target(flags)->run(test_case, {});
}

constexpr const char* kNormAndMul = R"(
    {"id": "x", "op": "input", "shape": [8, 8]},
    {"id": "w", "op": "input", "shape": [8]},
    {"id": "norm", "op": "rms_norm", "in": ["x", "w"], "epsilon": 1e-5},
    {"id": "y", "op": "mul", "in": ["norm", "w"]})";

TEST(ResponseCheck, ACorrectFusionPassesUnlessTheTargetDeclaresEqualBits) {
  const Result fused = run_mock(make_case(kNormAndMul));
  EXPECT_EQ(fused.verdict, Verdict::pass) << fused.message;
  EXPECT_EQ(fused.checked_value_count, 3 * 64);  // Two traced nodes, and the fused output.
  const Result declared =
      run_mock(make_case(kNormAndMul),
               {"--contract", R"({"reproducible": true})", "--defect", "fused:norm-mul-epsilon"});
  EXPECT_EQ(declared.check, Check::normal_run);
}

TEST(ResponseCheck, ADefectOfAFusedKernelIsFound) {
  const Result result = run_mock(make_case(kNormAndMul), {"--defect", "fused:norm-mul-epsilon"});
  EXPECT_EQ(result.verdict, Verdict::mismatch);
  EXPECT_EQ(result.check, Check::fused_value);
  EXPECT_EQ(result.node, "y");
}

TEST(ResponseCheck, ADefectOfOneOpIsAttributedToIt) {
  const Result result = run_mock(make_case(kNormAndMul), {"--defect", "rms_norm:zeros"});
  EXPECT_EQ(result.check, Check::node_value);
  EXPECT_EQ(result.op, "rms_norm");
  EXPECT_EQ(result.error_size, ErrorSize::large);
  EXPECT_EQ(result.wrong_value->wrong_count, 64);
}

// The long dot's bound hides the defect from the graph's own output.
TEST(ResponseCheck, APartialRunFindsWhatADeepBoundHides) {
  const auto target = open_mock_target({"--defect", "fused:norm-mul-epsilon"});
  int finding_count = 0;
  for (uint64_t seed = 0; seed < 16; ++seed) {
    Case test_case = make_case(std::string(kNormAndMul) + R"(,
        {"id": "ones", "op": "input", "shape": [8, 2048], "fill": "signs"},
        {"id": "wide", "op": "dot", "in": ["y", "ones"]},
        {"id": "column", "op": "input", "shape": [2048]},
        {"id": "z", "op": "dot", "in": ["wide", "column"]})");
    test_case.graphs[0].seed = seed;
    const Result result = target->run(test_case, {});
    EXPECT_NE(result.node, "z");
    finding_count += result.check == Check::fused_value ? 1 : 0;
  }
  EXPECT_GT(finding_count, 0);
}

TEST(ResponseCheck, OnlyACompilerForAnAbsentGpuMayOmitData) {
  const Case on_gpu = make_case(kNormAndMul, R"("rig": "sim:8.0",)");
  const auto compiler = open_mock_target({"--defect", "null-data", "--features", "cards"});
  const Result compiled = compiler->run(on_gpu, {});
  EXPECT_EQ(compiled.verdict, Verdict::pass);
  EXPECT_EQ(compiled.compiled_node_count, 1);  // The traced run would have no values either.
  EXPECT_THAT(compiled.message, HasSubstr("only compiled"));
  EXPECT_EQ(compiler->run(make_case(kNormAndMul), {}).check, Check::missing_data);
  EXPECT_EQ(run_mock(on_gpu, {"--defect", "null-data"}).check, Check::missing_data);
}

TEST(ResponseCheck, ADotWithAVacuousBoundIsCheckedOnExactInputs) {
  const Case long_dot = make_case(R"(
      {"id": "a", "op": "input", "shape": [2, 131072]},
      {"id": "b", "op": "input", "shape": [131072]},
      {"id": "c", "op": "dot", "in": ["a", "b"]})");
  const Result wrong = run_mock(long_dot, {"--defect", "dot:zeros"});
  EXPECT_EQ(wrong.check, Check::node_value);
  EXPECT_THAT(wrong.message, HasSubstr("on exact inputs"));
  EXPECT_EQ(run_mock(long_dot).verdict, Verdict::pass);
}

TEST(ResponseCheck, AFusedDotWithAVacuousBoundIsCheckedOnExactInputs) {
  const Case long_dot = make_case(R"(
      {"id": "a", "op": "input", "shape": [2, 131072]},
      {"id": "b", "op": "input", "shape": [131072]},
      {"id": "c", "op": "dot", "in": ["a", "b"]},
      {"id": "bias", "op": "input", "shape": [2]},
      {"id": "d", "op": "add", "in": ["c", "bias"]})");
  EXPECT_EQ(run_mock(long_dot, {"--defect", "fused:dot-add-split-k"}).check, Check::fused_value);
}

TEST(ResponseCheck, DumpsLeavesAndOutputsEvenIfTheyAreWrong) {
  const TemporaryDirectory directory;
  const auto target = open_external_target("mock", {TEMPER_MOCK_TARGET, "--defect", "mul:zeros"},
                                           {Seconds{60}, 4 * kGiB}, directory.get_path());
  EXPECT_EQ(target->run(make_case(kNormAndMul), {}).verdict, Verdict::mismatch);
  EXPECT_THAT(list_directory(directory.get_path()),
              testing::ElementsAre("w.npy", "x.npy", "y.npy"));
  EXPECT_THAT(read_file(directory / "y.npy"), HasSubstr("'shape': (8, 8, )"));
}

TEST(ResponseCheck, ACaseOfLeavesIsUnchecked) {
  const Result result = run_mock(make_case(R"({"id": "x", "op": "input", "shape": [2]})"));
  EXPECT_EQ(result.verdict, Verdict::unchecked);
  EXPECT_EQ(result.skip_reason, SkipReason::no_values);
}

}  // namespace
}  // namespace temper::fuzz
