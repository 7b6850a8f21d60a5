#include "fuzz/check/check.h"

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "fuzz/case/case_file.h"
#include "fuzz/case/fill.h"
#include "fuzz/check/graph_check.h"
#include "fuzz/check/traced_run.h"
#include "fuzz/generate/generate.h"
#include "reference/check_output.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Case make_dot_case(std::string_view rig, std::string_view dot_members = "",
                   std::string_view members = "") {
  return parse_case(fmt::format(R"({{"format": 1, "rig": "{}" {}, "nodes": [
      {{"id": "a", "op": "input", "shape": [2, 8, 8], "fill": "probe"}},
      {{"id": "b", "op": "input", "shape": [8, 8], "fill": "signs"}},
      {{"id": "c", "op": "dot", "in": ["a", "b"] {}}}]}})",
                                rig, members, dot_members));
}

TEST(CheckCase, ReportsKernelAndPrecisionUsed) {
  const Result old_gpu = check_case(make_dot_case("sim:6.1", R"(, "precision": "tf32")"));
  EXPECT_EQ(old_gpu.verdict, Verdict::pass);
  EXPECT_THAT(old_gpu.dots, ElementsAre(DotUse{"dot_fma", Precision::ieee}));
  EXPECT_EQ(old_gpu.node_count, 3);
  EXPECT_EQ(old_gpu.gpu_node_count, 1);
  EXPECT_EQ(old_gpu.checked_value_count, 128);
  EXPECT_THAT(check_case(make_dot_case("sim:8.0", "", R"(, "f32": "tf32")")).dots,
              ElementsAre(DotUse{"dot_mma_tf32", Precision::tf32}));
  EXPECT_EQ(to_json(parse_result(to_json(old_gpu).get_text())).get_text(),
            to_json(old_gpu).get_text());
}

TEST(CheckCase, ReportsCapabilityAndErrorRatioPerKernel) {
  const auto get_only_use = [](const Case& test_case) {
    const Result result = parse_result(to_json(check_case(test_case)).get_text());
    EXPECT_EQ(result.uses.size(), 1);
    return result.uses.at(0);
  };
  Case test_case = make_dot_case("sim:gtx1080ti");
  EXPECT_THAT(get_only_use(test_case),
              testing::FieldsAre("dot_fma", "6.1", Precision::ieee, 0, testing::_));
  test_case = make_dot_case("cpu");
  test_case.graphs[0].nodes[0].fill = Fill::normal;
  EXPECT_THAT(get_only_use(test_case),
              testing::FieldsAre(testing::StartsWith("cpu_dot"), "cpu", Precision::ieee,
                                 testing::AllOf(testing::Gt(0), testing::Le(1)), testing::_));
}

TEST(CheckCase, ThresholdDivisorSelectsTheKernelsOfLargerSizes) {
  const Case test_case = make_dot_case("sim:8.0", "", R"(, "threshold_divisor": 8)");
  EXPECT_EQ(parse_case(format_case(test_case)).threshold_divisor, 8);
  const Result result = check_case(test_case);
  EXPECT_EQ(result.verdict, Verdict::pass) << result.message;
  EXPECT_NE(result.dots, check_case(make_dot_case("sim:8.0")).dots);
  EXPECT_THROW(make_dot_case("sim:8.0", "", R"(, "threshold_divisor": 0)"), Error);
}

TEST(CheckCase, TileCasesReachThePromptAndLibraryKernels) {
  std::set<std::string> kernels;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    const Result result = check_case(generate_case(seed, {find_profile("tiles")}));
    ASSERT_FALSE(result.is_finding()) << "seed " << seed << ": " << result.message;
    for (const KernelUse& use : result.uses) kernels.insert(use.kernel);
  }
  EXPECT_THAT(kernels, testing::IsSupersetOf(
                           {"linear_scaled_f16", "linear_bf16_pair", "quantized_cublaslt_f16",
                            "dot_cublaslt_ieee", "dot_cublaslt_wgmma", "dot_cublaslt_tcgen05",
                            "dot_cublaslt_tf32x3", "dot_small_batched", "attention_mma"}));
}

TEST(CheckCase, NodeExpectationsRejectFallbacks) {
  for (const char* expect : {R"("on": "gpu")", R"("kernel": "mma")", R"("precision": "tf32")"}) {
    const std::string members = fmt::format(R"(, "precision": "tf32", "expect": {{{}}})", expect);
    EXPECT_EQ(check_case(make_dot_case("sim:8.0", members)).verdict, Verdict::pass) << expect;
    const Result spilled = check_case(make_dot_case("sim:8.0@256", members));
    EXPECT_EQ(spilled.verdict, Verdict::mismatch) << expect;
    EXPECT_EQ(spilled.node, "c");
  }
}

TEST(CheckCase, OnlyPermittedOutcomesPass) {
  const Result unexpected = check_case(make_dot_case("sim:8.0@256", R"(, "device": 0)"));
  EXPECT_EQ(unexpected.verdict, Verdict::wrong_error);
  EXPECT_EQ(unexpected.outcome, Outcome{ErrorCode::out_of_memory});
  const char* expect = R"(, "expect": "out_of_memory")";
  EXPECT_EQ(check_case(make_dot_case("sim:8.0@256", R"(, "device": 0)", expect)).verdict,
            Verdict::pass);
  EXPECT_EQ(check_case(make_dot_case("sim:8.0", R"(, "device": 0)", expect)).verdict,
            Verdict::wrong_error);

  Case malformed =
      make_dot_case("cpu", R"(, "repeat": 0)", R"(, "expect": "invalid_graph", "blames": "c")");
  EXPECT_EQ(check_case(malformed).verdict, Verdict::pass);
  malformed.graphs[0].expected_error_node = "a";
  EXPECT_THAT(check_case(malformed).message, HasSubstr("does not name node 'a'"));
}

TEST(CheckCase, EveryInjectedFaultGivesItsErrorOrACorrectResult) {
  for (const NumberedFault& fault : kNumberedFaults) {
    if (fault.name == "host_allocation" && !is_operator_new_replaced()) continue;
    Case test_case = make_dot_case("sim:8.0");
    uint64_t error_count = 0;
    for (uint64_t call_index = 0;; ++call_index) {
      test_case.faults.*fault.call_index = call_index;
      const Result result = check_case(test_case, {.detect_host_leaks = true});
      ASSERT_EQ(result.verdict, Verdict::pass)
          << fault.name << ' ' << call_index << ": " << result.message;
      if (result.fired_fault_count == 0) break;
      error_count += result.outcome->is_ok() ? 0 : 1;
    }
    EXPECT_GT(error_count, 0) << fault.name;
  }
}

TEST(CheckCase, SkipsACaseWhoseDevicesAreAbsent) {
  const Result result = check_case(make_dot_case("cuda:4000"));
  EXPECT_EQ(result.verdict, Verdict::skipped);
  EXPECT_EQ(result.outcome, std::nullopt);
}

TEST(CheckCase, DumpsLeavesAndOutputsInsideTheDirectory) {
  const TemporaryDirectory directory;
  Case test_case = make_dot_case("cpu");
  test_case.graphs[0].nodes[2].id = "../c";
  check_case(test_case, {.dump_directory = directory.get_path()});
  EXPECT_THAT(list_directory(directory.get_path()), ElementsAre("..%2Fc.npy", "a.npy", "b.npy"));
  const std::string file = read_file(directory / "b.npy");
  EXPECT_THAT(file, HasSubstr("{'descr': '<f4', 'fortran_order': False, 'shape': (8, 8, )}"));
  EXPECT_EQ(file.size(), 128 + 8 * 8 * 4);
}

// Baselines and findings store these names.
TEST(CheckId, NamesAreDistinctAndSurviveJson) {
  std::set<std::string_view> names;
  for (uint8_t index = 1; index <= static_cast<uint8_t>(kLastCheck); ++index) {
    Result result;
    result.set_failure(Check{index}, "");
    result.error_size = ErrorSize::small;
    result.wrong_value = {7, -HUGE_VAL, 0.1, 2};
    const Result parsed = parse_result(to_json(result).get_text());
    EXPECT_TRUE(parsed.is_finding());
    EXPECT_EQ(parsed.get_signature(), result.get_signature());
    EXPECT_THAT(parsed.wrong_value, testing::Optional(testing::FieldsAre(7, -INFINITY, 0.1, 2)));
    EXPECT_TRUE(names.insert(get_name(result.check)).second) << get_name(result.check);
  }
}

TEST(SameFailure, AFiniteErrorMayGrowButNotShrink) {
  const auto is_same = [](ErrorSize original, ErrorSize candidate) {
    return is_same_failure({.error_size = original}, {.error_size = candidate});
  };
  EXPECT_TRUE(is_same(ErrorSize::rounding, ErrorSize::large));
  EXPECT_FALSE(is_same(ErrorSize::large, ErrorSize::small));
  EXPECT_FALSE(is_same(ErrorSize::large, ErrorSize::non_finite));
  EXPECT_FALSE(is_same(ErrorSize::non_finite, ErrorSize::large));
}

TEST(CheckCase, SaysThatAFaultNeverFired) {
  const Result unfired = check_case(make_dot_case("sim:8.0", "", R"(, "faults": {"launch": 99})"));
  EXPECT_EQ(unfired.unfired_fault_count, 1);
  EXPECT_THAT(unfired.message, HasSubstr("(launch 99) never fired"));
  const Result fired = check_case(make_dot_case("sim:8.0", "", R"(, "faults": {"launch": 0})"));
  EXPECT_EQ(fired.unfired_fault_count, 0);
  EXPECT_THAT(fired.message, testing::Not(HasSubstr("never fired")));
}

TEST(CheckCase, ListsTheOpsThatWereChecked) {
  EXPECT_THAT(parse_result(to_json(check_case(make_dot_case("cpu"))).get_text()).checked_ops,
              ElementsAre(CheckedOp{Op::input, ElementType::f32, SizeClass::tiny},
                          CheckedOp{Op::input, ElementType::f32, SizeClass::small},
                          CheckedOp{Op::dot, ElementType::f32, SizeClass::small}));
}

TEST(NormalizeMessage, OmitsNamesShapesAndNumbers) {
  EXPECT_EQ(normalize_message("node 'n 1' (repeat 2 of 3): needs 12 more, but got f32[2, 3]"),
            "node needs more but got");
}

// Feeds the node checker a trace with each kind of error.
class TracedRun : public testing::Test {
 protected:
  TracedRun() {
    const std::vector<reference::TensorRef> inputs = {leaves_[0], leaves_[1]};
    expected_ = reference::evaluate(Op::dot, {}, inputs);
  }

  void trace_dot(const reference::Tensor& value, const KernelInfo& kernel = {}) {
    launch_ = Launch{{.op = Op::dot,
                      .inputs = {Layout::make_contiguous(leaves_[0].type)},
                      .output = Layout::make_contiguous(value.type)},
                     std::make_unique<Kernel>(kernel),
                     kHost};
    checker_.check_node({NodeId{2}, launch_, value.bytes});
  }

  static auto Fails(const std::string& part) {
    return testing::ThrowsMessage<Failure>(HasSubstr(part));
  }

  reference::Tensor make_wrong_output() const {
    std::vector<double> values = reference::decode(expected_);
    values[100] += 1;
    return reference::encode(expected_.type, values);
  }

  const CaseGraph graph_ = make_dot_case("cpu").graphs[0];
  const std::vector<NodeId> ids_ = {NodeId{0}, NodeId{1}, NodeId{2}};
  const std::vector<reference::Tensor> leaves_ = {
      fill_leaf(graph_.nodes[0], 0), fill_leaf(graph_.nodes[1], 0), {}};
  const Rig rig_ = open_rig({}, {.thread_count = 1});
  Result result_;
  const CaseTraceGraph trace_graph_{graph_, leaves_, Precision::ieee};
  TracedRunChecker checker_{trace_graph_, ids_, rig_.devices(), {}, result_};
  reference::Tensor expected_;
  Launch launch_;  // The checker refers to it.
};

TEST_F(TracedRun, RejectsOneWrongElement) {
  EXPECT_THAT([&] { trace_dot(make_wrong_output()); }, Fails("node 'c' (dot) on cpu"));
}

TEST_F(TracedRun, RejectsAnUnpermittedPrecision) {
  EXPECT_THAT([&] { trace_dot(expected_, {.precision = Precision::tf32}); }, Fails("only ieee"));
  EXPECT_THAT([&] { trace_dot(expected_, {.uses_tensor_cores = true}); }, Fails("tensor cores"));
}

TEST_F(TracedRun, RejectsAMissingOrRepeatedNode) {
  EXPECT_THAT([&] { checker_.finish(); }, Fails("not computed"));
  trace_dot(expected_);
  EXPECT_THAT([&] { trace_dot(expected_); }, Fails("twice"));
}

TEST_F(TracedRun, RejectsADifferingNormalRun) {
  trace_dot(expected_);
  checker_.compare_output(2, expected_);
  EXPECT_THAT([&] { checker_.compare_output(2, make_wrong_output()); }, Fails("element [1, 4, 4]"));
}

}  // namespace
}  // namespace temper::fuzz
