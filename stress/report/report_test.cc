#include "stress/report/report.h"

#include <gmock/gmock.h>

#include "fuzz/case/case_file.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"
#include "stress/report/graph_drawing.h"

namespace temper::stress {
namespace {

using fuzz::Coverage;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kHostile = "<zz a='1' b=\"2\">&amp; ]]> {} \x1b[2J \xff";

size_t count_occurrences(const std::string& text, std::string_view part) {
  size_t count = 0;
  for (size_t offset = text.find(part); offset != std::string::npos;
       offset = text.find(part, offset + 1))
    ++count;
  return count;
}

class ReportTest : public testing::Test {
 protected:
  // Writes a campaign in which every string that a case, a target or a user controls is `text`.
  void write_campaign(const std::string& text, fuzz::Shard shard = {}) const {
    fuzz::Finding finding{.path = text,
                          .target = text,
                          .target_name = text,
                          .target_version = text,
                          .name = "mismatch-0123abcd"};
    fuzz::Result& result = finding.reduced.result;
    result.verdict = fuzz::Verdict::mismatch;
    result.message = result.node = result.device = result.log = result.kernel = text;
    result.frames = {text};
    result.gpu_node_count = 1;
    result.checked_ops = {{Op::add, ElementType::f32, fuzz::SizeClass::small}};
    result.uses = {{text, "8.6", Precision::tf32, 0.5}, {text, "cpu"}, {"dot_fma", "6.1"}};
    fuzz::Case& test_case = finding.reduced.test_case;
    test_case = {.about = text, .rig = parse_rig("sim:8.6")};
    test_case.graphs[0].nodes = {fuzz::make_leaf_node("x", Op::input, {ElementType::f32, {2, 3}}),
                                 fuzz::make_op_node(text, Op::add, {"x", "x"})};
    const std::string campaign_directory = directory / fmt::format("{} {}", shard.index, text);
    fuzz::write_finding_directory(campaign_directory + "/finding", format_finding_files(finding));

    fuzz::Record record = fuzz::Record::create("stress " + text, shard.index);
    record.shard = shard;
    record.host = record.commit = text;
    record.state = fuzz::Record::State::finished;
    record.target = {text, text, text, {"add", text}, {"f32", text}};
    record.summary.skips_by_reason["unsupported"] = {1, text};
    record.quarantined_gpus = {text};
    record.queues[text].next_index = 1;
    record.baseline = {"leak-00000000"};
    record.summary.record_result(test_case, result);
    record.get_or_add_finding(finding).hit_count = 2;
    record.set_elapsed(Seconds{3});
    write_file_atomically(get_record_path(campaign_directory, record), format_record(record));
  }

  Report make_report(const std::optional<fuzz::Baseline>& baseline = {}) const {
    return merge_campaigns({&directory.get_path(), 1}, baseline);
  }

  TemporaryDirectory directory;
};

TEST(Markup, EscapesValuesAndNestsOtherMarkup) {
  EXPECT_EQ(
      format_markup("<p>{} {:.1f} {}</p>", "a<b", 0.25 + 1, format_markup("<i>{}</i>", "\"é\""))
          .get_source(),
      "<p>a&#60;b 1.2 <i>&#34;é&#34;</i></p>");
  EXPECT_EQ(Markup(std::string_view("\0\r\n\xc3", 4)).get_source(), "\\x00\\x0d\n\\xc3");
}

TEST_F(ReportTest, EscapesTextInEveryFormat) {
  write_campaign(kHostile);
  for (const Formatter format : {format_html, format_junit}) {
    EXPECT_THAT(format(make_report()),
                AllOf(HasSubstr("&#60;zz a=&#39;1&#39;"), Not(HasSubstr("<zz")),
                      Not(HasSubstr("]]>")), Not(HasSubstr("\x1b")), Not(HasSubstr("\xff"))));
  }
  const JsonDocument json(format_json(make_report()), "the report");
  EXPECT_THAT((*json.get_root()["findings"].begin())["log"].get_string(),
              HasSubstr("b=\"2\">&amp; ]]> {} \x1b[2J"));
}

TEST_F(ReportTest, PageIsSelfContained) {
  write_campaign("plain");
  EXPECT_THAT(format_html(make_report()),
              AllOf(HasSubstr("<h1 class=\"failed\">1 new finding, 1 unchecked</h1>"),
                    HasSubstr("class=\"node failing\""), HasSubstr("temper replay"),
                    Not(HasSubstr("<script")), Not(HasSubstr("src=")), Not(HasSubstr("url(")),
                    Not(HasSubstr("http:")), Not(HasSubstr("nan "))));
}

TEST_F(ReportTest, SumsShardsAndReportsMissingOnes) {
  write_campaign("plain", {1, 3});
  write_campaign("plain", {2, 3});
  EXPECT_THAT(make_report().warnings, Contains("Only 2 of 3 shards are here. Missing: 3."));
  write_campaign("plain", {3, 3});
  const Report complete = make_report();
  EXPECT_THAT(complete.warnings, Not(Contains(HasSubstr("shards"))));
  EXPECT_EQ(complete.total.case_count, 3);
  ASSERT_EQ(complete.findings.size(), 1);
  EXPECT_EQ(complete.findings.begin()->second.hit_count, 6);
}

TEST_F(ReportTest, MissingShardsAreRangesAndFailTheJUnitReport) {
  write_campaign("plain", {0, 16});
  write_campaign("plain", {5, 16});
  const Report report = make_report();
  EXPECT_FALSE(report.has_all_inputs());
  EXPECT_THAT(
      format_junit(report),
      HasSubstr(
          R"(type="incomplete" message="Only 2 of 16 shards are here. Missing: 1-4, 6-15.")"));
}

TEST_F(ReportTest, PageShowsTargetOpCoverageAndSimulatedGpus) {
  write_campaign("v7");
  EXPECT_THAT(
      format_html(make_report()),
      AllOf(HasSubstr("campaign of v7 v7 (content v7)"), HasSubstr("add with f32, small: 1 case"),
            HasSubstr(R"(<th scope="row" class="gap">v7</th>)"), HasSubstr("1 on simulated GPUs"),
            HasSubstr("kernel map of simulated GPUs")));
}

TEST(Report, ListsWrongResultsAndCrashesBeforeMoreFrequentRejections) {
  Report report;
  for (const fuzz::Verdict verdict :
       {fuzz::Verdict::mismatch, fuzz::Verdict::crash, fuzz::Verdict::wrong_error}) {
    const std::string name(get_name(verdict));
    report.findings[name].finding.reduced.result.verdict = verdict;
    report.findings[name].hit_count = 10 * report.findings.size();
    report.statuses[name] = fuzz::BaselineStatus::is_new;
  }
  EXPECT_THAT(sort_findings(report),
              testing::ElementsAre(testing::Key("mismatch"), testing::Key("crash"),
                                   testing::Key("wrong_error")));
}

TEST_F(ReportTest, OnlyNewFindingsAreJUnitFailures) {
  write_campaign("two\nlines");
  EXPECT_EQ(count_occurrences(format_junit(make_report()), "<failure "), 1);
  write_file_atomically(directory / "known.txt", format_baseline_list(make_report()));
  const Report known = make_report(fuzz::read_baseline(directory / "known.txt"));
  EXPECT_EQ(format_headline(known), "No new findings, 1 known");
  EXPECT_THAT(format_junit(known),
              AllOf(Not(HasSubstr("<failure ")), HasSubstr("<skipped message=\"known")));
}

TEST(CoverageMap, GapIsADispatchableKernelThatNeverRan) {
  Coverage coverage;
  coverage.record_kernel_use({"dot_mma_tf32", "8.6", Precision::tf32}, RigKind::simulated, {});
  coverage.record_kernel_use({"portable", "8.9", Precision::ieee, 0, "rope"}, RigKind::cuda, {});
  const CoverageMap map = build_coverage_map(coverage, CoverageScope::all_gpus);
  const auto is_gap = [&](const char* device) {
    return map.gaps.contains({"dot_mma_tf32", device, Precision::tf32});
  };
  EXPECT_FALSE(is_gap("sim:8.6"));
  EXPECT_FALSE(is_gap("sim:6.1"));
  EXPECT_TRUE(is_gap("sim:8.0"));
  EXPECT_TRUE(is_gap("cuda:8.9"));
  EXPECT_TRUE(is_gap(fuzz::kFictionalDevice));
  EXPECT_TRUE(map.gaps.contains({"attention_flash", "sim:6.1"}));
  EXPECT_FALSE(map.gaps.contains({"portable", "cuda:8.9", Precision::ieee, "rope"}));
  EXPECT_TRUE(map.gaps.contains({"portable", "cuda:8.9", Precision::ieee, "gather"}));
  EXPECT_THAT(build_coverage_map(coverage, CoverageScope::given_gpus).devices,
              testing::ElementsAre("sim:8.6", "cuda:8.9"));
  EXPECT_THAT(build_coverage_map(coverage, CoverageScope::unknown).gaps, testing::IsEmpty());
}

TEST(GraphDrawing, DrawsEveryNodeAndEdgeOfAMalformedGraphToo) {
  const fuzz::Case test_case = fuzz::parse_case(R"({"format": 1, "nodes": [
      {"id": "x", "op": "input", "shape": [-4]}, {"id": "a", "op": "add", "in": ["x", "b"]},
      {"id": "b", "op": "add", "in": ["a", "b"], "repeat": 1000}, {"id": "c", "op": "what", "in": ["ghost"]}]})");
  const std::string drawing = draw_graph(test_case.graphs[0], "").get_source();
  EXPECT_EQ(count_occurrences(drawing, "<rect"), 4);
  EXPECT_EQ(count_occurrences(drawing, "class=\"edge\""), 4);
  EXPECT_THAT(drawing, AllOf(HasSubstr("[-4]"), HasSubstr("×1,000"), HasSubstr("input missing")));
  EXPECT_TRUE(draw_graph({}, "").empty());
}

TEST(Formatter, IsSelectedByExtension) {
  EXPECT_EQ(find_formatter("a.b/Report.HTML"), &format_html);
  EXPECT_THAT([] { find_formatter("report.pdf"); }, FailsWith(ErrorCode::invalid_argument, ".xml"));
}

}  // namespace
}  // namespace temper::stress
