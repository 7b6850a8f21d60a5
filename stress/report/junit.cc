// JUnit XML. A new finding is a failed test case, a fixed one a pass, and any other is skipped.
// Each campaign is also a test case, which fails if it has a shortfall; so do each missing set of
// shards and each unreadable file.
#include <fmt/ranges.h>

#include "fuzz/campaign/formatting.h"
#include "fuzz/campaign/status.h"
#include "stress/report/markup.h"
#include "stress/report/report.h"

namespace temper::stress {
namespace {

using fuzz::BaselineStatus;

struct TestSuite {
  std::string_view name;
  uint64_t test_count = 0;
  uint64_t failure_count = 0;
  uint64_t skipped_count = 0;
  Seconds time{0};
  Markup cases;

  void add_test(std::string_view test, Seconds seconds, const Markup& body) {
    ++test_count;
    time += seconds;
    cases += format_markup(
        "    <testcase classname=\"temper.{}\" name=\"{}\" time=\"{:.3f}\">{}</testcase>\n", name,
        test, seconds.count(), body);
  }

  void add_failure(std::string_view test, Seconds seconds, std::string_view type,
                   std::string_view message, std::string_view details) {
    ++failure_count;
    add_test(
        test, seconds,
        format_markup(R"(<failure type="{}" message="{}">{}</failure>)", type, message, details));
  }

  void add_skip(std::string_view test, std::string_view message, std::string_view details = "") {
    ++skipped_count;
    add_test(
        test, {},
        format_markup(R"(<skipped message="{}"/><system-out>{}</system-out>)", message, details));
  }

  Markup render_element() const {
    return format_markup(
        "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\" "
        "time=\"{:.3f}\">\n{}  </testsuite>\n",
        name, test_count, failure_count, skipped_count, time.count(), cases);
  }
};

void add_seen_finding(const fuzz::ArchivedFinding& archived, BaselineStatus status,
                      TestSuite& suite) {
  const fuzz::Finding& finding = archived.finding;
  const fuzz::Result& result = finding.reduced.result;
  const std::string details = fmt::format(
      "{}\nSeen {}, on {} {}, at commit {}.\nReplay: {}\n{}{}", result.message,
      fuzz::format_count(archived.hit_count, "time"), finding.target_name, finding.target_version,
      finding.commit, archived.replay_command, read_case_text(archived), result.log);
  if (status == BaselineStatus::is_new) {
    suite.add_failure(finding.name, {}, get_name(result.verdict), result.message, details);
  } else {
    suite.add_skip(finding.name, "known: " + result.message, details);
  }
}

TestSuite make_findings_suite(const Report& report) {
  TestSuite suite{"findings"};
  for (const auto& [name, status] : sort_findings(report)) {
    if (was_seen(status)) {
      add_seen_finding(report.findings.at(name), status, suite);
    } else if (status == BaselineStatus::fixed) {
      suite.add_test(name, {}, format_markup("<system-out>fixed</system-out>"));
    } else {
      suite.add_skip(name, fmt::format("{}: {}", get_name(status), describe_status(status)));
    }
  }
  return suite;
}

TestSuite make_campaigns_suite(const Report& report) {
  TestSuite suite{"campaigns"};
  for (const fuzz::Record& record : report.records) {
    const std::string details = fmt::format("{} on {}, at commit {}\n{}", record.get_id(),
                                            record.host, record.commit, describe_work(record));
    if (const std::vector<std::string> shortfalls = list_shortfalls(record); !shortfalls.empty()) {
      suite.add_failure(record.settings, record.summary.elapsed, "incomplete",
                        fmt::to_string(fmt::join(shortfalls, " ")), details);
    } else {
      suite.add_test(record.settings, record.summary.elapsed,
                     format_markup("<system-out>{}</system-out>", details));
    }
    for (const std::string& name : list_suites_without_round(record)) {
      suite.add_skip(fmt::format("{}: suite {}", record.settings, name), "It completed no round.");
    }
  }
  for (const MissingShards& missing : report.missing_shards) {
    suite.add_failure(missing.settings + ": all shards", {}, "incomplete",
                      describe_missing_shards(missing), "");
  }
  for (size_t index = 0; index < report.errors.size(); ++index) {
    suite.add_failure(fmt::format("unreadable file {}", index + 1), {}, "incomplete",
                      report.errors[index], "");
  }
  return suite;
}

}  // namespace

std::string format_junit(const Report& report) {
  const TestSuite findings = make_findings_suite(report);
  const TestSuite campaigns = make_campaigns_suite(report);
  return format_markup(
             "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
             "<testsuites name=\"temper\" tests=\"{}\" failures=\"{}\" errors=\"0\" "
             "time=\"{:.3f}\">\n{}{}</testsuites>\n",
             findings.test_count + campaigns.test_count,
             findings.failure_count + campaigns.failure_count, campaigns.time.count(),
             findings.render_element(), campaigns.render_element())
      .get_source();
}

}  // namespace temper::stress
