#include "fuzz/campaign/identity.h"

#include <gmock/gmock.h>

namespace temper::fuzz {
namespace {

// Returns a completely reduced failure of `check` in an `op` of two tensors of `shape`.
Finding make_finding(const Extents& shape, Check check = Check::node_value, Op op = Op::add) {
  Finding finding{.target_name = "library"};
  finding.reduced.is_complete = true;
  finding.reduced.test_case.graphs[0].nodes = {
      make_leaf_node("x", Op::input, {ElementType::f32, shape}), make_op_node("y", op, {"x", "x"})};
  Result& result = finding.reduced.result;
  result.set_failure(check, "the message");
  if (check != Check::node_value) return finding;
  result.node = "y";
  result.op = get_name(op);
  result.error_size = ErrorSize::large;
  return finding;
}

Match match_findings(const Finding& known, const Finding& found) {
  return match_identity(Identity(known), Identity(found));
}

TEST(Identity, RankAndExtentsDistinguishFindings) {
  const auto match_shapes = [](const Extents& known, const Extents& found) {
    return match_findings(make_finding(known), make_finding(found));
  };
  EXPECT_EQ(match_shapes({}, {1}), Match::same);
  EXPECT_EQ(match_shapes({1, 1, 1, 1}, {1}), Match::different);
  EXPECT_EQ(match_shapes({1}, {1, 1, 1, 1}), Match::different);
  EXPECT_EQ(match_shapes({9}, {9, 1}), Match::different);
  EXPECT_EQ(match_shapes({3}, {7}), Match::same);
  EXPECT_EQ(match_shapes({7}, {3}), Match::smaller);
  EXPECT_EQ(match_shapes({33}, {5, 7}), Match::smaller);
  EXPECT_EQ(match_shapes({33}, {2, 2}), Match::different);
}

TEST(Identity, OperandsOfDifferentRanksCanGiveOneResultRank) {
  const auto make_dot_finding = [](const Extents& left, const Extents& right) {
    Finding finding = make_finding({1}, Check::node_value, Op::dot);
    finding.reduced.test_case.graphs[0].nodes = {
        make_leaf_node("a", Op::input, {ElementType::f32, left}),
        make_leaf_node("b", Op::input, {ElementType::f32, right}),
        make_op_node("y", Op::dot, {"a", "b"})};
    return finding;
  };
  EXPECT_EQ(
      match_findings(make_dot_finding({1, 1, 1}, {1, 1}), make_dot_finding({1, 1, 1, 1}, {1})),
      Match::same);
}

TEST(Identity, RoundingErrorDoesNotExcuseALargeOne) {
  Finding known = make_finding({1});
  known.reduced.result.error_size = ErrorSize::rounding;
  EXPECT_EQ(match_findings(known, make_finding({1})), Match::different);
  EXPECT_NE(compute_finding_name(known), compute_finding_name(make_finding({1})));
}

TEST(Identity, SmallErrorExcusesALargeOneOnlyIfItDependsOnTheData) {
  Finding small = make_finding({1});
  small.reduced.result.error_size = ErrorSize::small;
  small.reduced.result.wrong_value = WrongValue{.actual = 1.01, .expected = 1};
  small.probe = {small.reduced.test_case, small.reduced.result};
  EXPECT_EQ(match_findings(small, make_finding({1})), Match::different);
  EXPECT_EQ(match_findings(make_finding({1}), small), Match::same);
  small.probe->result.wrong_value->actual = 1.0001;
  EXPECT_EQ(match_findings(small, make_finding({1})), Match::same);
  EXPECT_EQ(match_findings(small, make_finding({3})), Match::different);
}

TEST(Identity, HangsInDifferentOpsAreDistinct) {
  const Finding in_add = make_finding({1}, Check::hang);
  const Finding in_mul = make_finding({1}, Check::hang, Op::mul);
  EXPECT_EQ(match_findings(in_add, in_mul), Match::different);
  EXPECT_NE(compute_finding_name(in_add), compute_finding_name(in_mul));
}

TEST(Identity, AssertionLocatesABugWhateverTheOp) {
  Finding in_add = make_finding({1}, Check::crash);
  Finding in_mul = make_finding({4}, Check::crash, Op::mul);
  EXPECT_EQ(match_findings(in_add, in_mul), Match::different);
  for (const char* frame : {"GGML_ASSERT(size >= count) failed", "table.h:373: fatal error"}) {
    in_add.reduced.result.frames = in_mul.reduced.result.frames = {frame};
    EXPECT_EQ(match_findings(in_add, in_mul), Match::same) << frame;
  }
}

TEST(Identity, NameDependsOnTheTargetAndNotOnTempersOwnWords) {
  Finding finding = make_finding({1}, Check::crash);
  const std::string external_name = compute_finding_name(finding);
  finding.target_name = kOwnTarget;
  const std::string own_name = compute_finding_name(finding);
  EXPECT_NE(own_name, external_name);
  finding.reduced.result.message = "another message";
  finding.reduced.result.frames = {"temper::renamed_function"};
  EXPECT_EQ(compute_finding_name(finding), own_name);
  EXPECT_NE(compute_finding_name(finding, /*salt=*/1), own_name);
}

// Users' lists contain these names.
TEST(Identity, NameIsStable) {
  EXPECT_EQ(compute_finding_name(make_finding({1, 9})), "mismatch-add-14ad2369");
}

TEST(Identity, WrongValueMayDriftButNotMove) {
  const WrongValue stored{.element_index = 1, .actual = 3, .expected = 2, .wrong_count = 1};
  EXPECT_TRUE(is_same_wrong_value(stored, {1, 3.001, 2, 1}));
  EXPECT_FALSE(is_same_wrong_value(stored, {1, 0, 2, 1}));
  EXPECT_FALSE(is_same_wrong_value(stored, {0, 3, 2, 1}));
  EXPECT_FALSE(is_same_wrong_value(stored, {1, 3, 2, 2}));
  EXPECT_FALSE(is_same_wrong_value(stored, {1, NAN, 2, 1}));
}

}  // namespace
}  // namespace temper::fuzz
