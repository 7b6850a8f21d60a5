#include "fuzz/check/vacuity.h"

#include <gmock/gmock.h>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"

namespace temper::fuzz {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

Case make_case(std::string_view nodes) {
  return parse_case(fmt::format(R"({{"format": 1, "nodes": [{}]}})", nodes));
}

// The squares underflow, and epsilon is 0, so any result passes.
constexpr const char* kVacuousNorm = R"(
    {"id": "x", "op": "input", "shape": [4], "values": [1e-40, 1e-40, 1e-40, 1e-40]},
    {"id": "y", "op": "rms_norm", "in": ["x", "x"], "epsilon": 0})";

TEST(Vacuity, AVacuousNodeIsCheckedOnExactInputs) {
  const Result result = check_case(make_case(kVacuousNorm));
  EXPECT_EQ(result.verdict, Verdict::pass);
  EXPECT_EQ(result.checked_value_count, 8);
  EXPECT_EQ(result.vacuous_value_count, 4);
  EXPECT_THAT(result.vacuous_nodes, IsEmpty());
}

TEST(Vacuity, ACaseThatStaysVacuousIsUnchecked) {
  Result result{.checked_value_count = 4, .vacuous_value_count = 4, .vacuous_nodes = {"y"}};
  result.outcome = Outcome{};
  require_checked_values(make_case(kVacuousNorm), [result](const Case&) { return result; }, result);
  EXPECT_EQ(result.verdict, Verdict::unchecked);
  EXPECT_EQ(result.skip_reason, SkipReason::vacuous_bounds);
  EXPECT_FALSE(result.is_finding());
}

TEST(Vacuity, TheExactCaseKeepsViewsAndReplacesOtherProducers) {
  const Case test_case = make_case(R"(
      {"id": "x", "op": "input", "type": "f16", "shape": [3, 2]},
      {"id": "y", "op": "silu", "in": ["x"]},
      {"id": "t", "op": "permute", "in": ["y"], "axes": [1, 0]},
      {"id": "z", "op": "dot", "in": ["t", "y"]})");
  std::string exact_text;
  Result result{.vacuous_nodes = {"z"}};
  const auto fail_case = [&](const Case& exact_case) {
    exact_text = format_case(exact_case);
    Result failure;
    failure.set_failure(Check::node_value, "wrong");
    return failure;
  };
  require_checked_values(test_case, fail_case, result);
  EXPECT_EQ(result.message, "on exact inputs of the same shapes: wrong");
  EXPECT_THAT(exact_text, HasSubstr(R"({"id": "z/0", "op": "permute", "in": ["z/0/1"])"));
  EXPECT_THAT(
      exact_text,
      HasSubstr(R"("z/1", "op": "input", "type": "f16", "shape": [3, 2], "fill": "signs")"));
  EXPECT_THAT(exact_text, testing::Not(HasSubstr("silu")));
}

TEST(Vacuity, LongAttentionIsCheckedOnExactInputs) {
  const Result result = check_case(make_case(R"(
      {"id": "q", "op": "input", "shape": [1, 1, 4]},
      {"id": "k", "op": "state", "shape": [1, 1, 65536, 4]},
      {"id": "v", "op": "state", "shape": [1, 1, 65536, 4]},
      {"id": "tables", "op": "input", "type": "i32", "shape": [1, 1], "values": [0]},
      {"id": "ranges", "op": "input", "type": "i32", "shape": [1, 3], "values": [0, 0, 65536]},
      {"id": "y", "op": "attention", "in": ["q", "k", "v", "tables", "ranges"]})"));
  EXPECT_EQ(result.verdict, Verdict::pass);
  EXPECT_EQ(result.vacuous_value_count, 4);
  EXPECT_EQ(result.checked_value_count, 8);
}

TEST(Vacuity, ALongQuantizedLinearIsCheckedOrElseTheCaseIsUnchecked) {
  const auto check_linear = [](int64_t depth) {
    return check_case(make_case(fmt::format(R"(
        {{"id": "x", "op": "input", "shape": [1, {0}]}},
        {{"id": "q", "op": "cast", "in": ["x"], "type": "q8_activation"}},
        {{"id": "w", "op": "weights", "type": "q4_0", "shape": [5, {0}]}},
        {{"id": "y", "op": "linear", "in": ["q", "w"]}})",
                                            depth)));
  };
  const Result checked = check_linear(131072);
  EXPECT_EQ(checked.verdict, Verdict::pass);
  EXPECT_EQ(checked.message, "");
  const Result unchecked = check_linear(786432);
  EXPECT_EQ(unchecked.verdict, Verdict::unchecked);
  EXPECT_THAT(unchecked.message, HasSubstr("node 'y' are vacuous"));
}

TEST(Vacuity, ARunWhoseOutputsAreAllEmptyPasses) {
  const Result result = check_case(make_case(R"(
      {"id": "x", "op": "input", "shape": [0]}, {"id": "y", "op": "add", "in": ["x", "x"]})"));
  EXPECT_EQ(result.verdict, Verdict::pass);
  EXPECT_EQ(result.checked_value_count, 0);
}

}  // namespace
}  // namespace temper::fuzz
