#include "stress/report/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "fuzz/campaign/formatting.h"
#include "fuzz/campaign/status.h"
#include "runtime/base/file.h"
#include "runtime/base/letter_case.h"

namespace temper::stress {
namespace {

using fuzz::BaselineStatus;
using fuzz::Record;

constexpr size_t kMaxCaseTextBytes = 32 * kKiB;

// Returns the numbers from `first` to `last` that are not in `present`, as in "2-4, 7".
std::string format_absent_ranges(const std::set<uint64_t>& present, uint64_t first, uint64_t last) {
  std::vector<std::string> ranges;
  const auto add_range = [&](uint64_t end) {
    if (first + 1 == end) ranges.push_back(std::to_string(first));
    if (first + 1 < end) ranges.push_back(fmt::format("{}-{}", first, end - 1));
    first = end + 1;
  };
  std::ranges::for_each(present, add_range);
  add_range(last + 1);
  return fmt::to_string(fmt::join(ranges, ", "));
}

std::vector<MissingShards> find_missing_shards(const std::vector<Record>& records) {
  std::map<std::pair<std::string, uint64_t>, std::set<uint64_t>> indices_by_campaign;
  for (const Record& record : records) {
    const std::string settings = record.settings.substr(0, record.settings.rfind(" --shard "));
    indices_by_campaign[{settings, record.shard.count}].insert(record.shard.index);
  }
  std::vector<MissingShards> missing;
  for (auto& [campaign, indices] : indices_by_campaign) {
    const auto& [settings, count] = campaign;
    const uint64_t first = indices.contains(0) ? 0 : 1;
    if (first == 0) indices.erase(count);
    if (indices.size() >= count) continue;
    missing.push_back({settings, count, count - indices.size(),
                       format_absent_ranges(indices, first, first + count - 1)});
  }
  return missing;
}

// Lower values come first in a report.
int get_severity_rank(const fuzz::Result& result) {
  switch (result.verdict) {
    case fuzz::Verdict::mismatch: return result.error_size == fuzz::ErrorSize::rounding ? 2 : 0;
    case fuzz::Verdict::crash: return 1;
    case fuzz::Verdict::hang: return 3;
    case fuzz::Verdict::leak: return 4;
    default: return 5;
  }
}

void add_distinct(const std::vector<std::string>& names, std::vector<std::string>& all_names) {
  for (const std::string& name : names) {
    if (std::ranges::count(all_names, name) == 0) all_names.push_back(name);
  }
}

CoverageScope get_coverage_scope(const Record& record) {
  const auto has_flag = [&](const char* flag) {
    return record.settings.find(flag) != std::string::npos;
  };
  if (record.summary.case_count == 0 || has_flag(" --target ")) return CoverageScope::unknown;
  return has_flag(" --rig ") ? CoverageScope::given_gpus : CoverageScope::all_gpus;
}

void add_record(const Record& record, Report& report) {
  report.total.merge(record.summary);
  report.total.elapsed += record.summary.elapsed;
  for (const auto& [name, queue] : record.queues) {
    fuzz::WorkQueue& sum = report.queues[name];
    sum.next_index += queue.get_done_count();
    sum.check_count += queue.check_count;
    sum.failure_count += queue.failure_count;
    sum.time += queue.time;
  }
  add_distinct(record.target.ops, report.declared.ops);
  add_distinct(record.target.types, report.declared.types);
  for (const std::string& shortfall : list_shortfalls(record)) {
    report.warnings.push_back(fmt::format("{} on {}: {}", record.get_id(), record.host, shortfall));
  }
  for (const std::string& gpu : record.quarantined_gpus) {
    report.warnings.push_back(
        fmt::format("{} on {} failed repeatedly, and was quarantined.", gpu, record.host));
  }
}

}  // namespace

bool Report::is_complete() const {
  return has_all_inputs() && std::ranges::all_of(records, [](const Record& record) {
           return list_shortfalls(record).empty();
         });
}

Report merge_campaigns(std::span<const std::string> directories,
                       const std::optional<fuzz::Baseline>& baseline) {
  Report report{fuzz::read_archive(directories)};
  std::set<std::string> known;
  CoverageScope scope = CoverageScope::unknown;
  for (const std::string& error : report.errors) report.warnings.push_back("Unreadable: " + error);
  report.missing_shards = find_missing_shards(report.records);
  for (const MissingShards& missing : report.missing_shards) {
    report.warnings.push_back(describe_missing_shards(missing));
  }
  for (const Record& record : report.records) {
    add_record(record, report);
    known.insert(record.baseline.begin(), record.baseline.end());
    scope = std::max(scope, get_coverage_scope(record));
  }

  std::set<std::string> seen;
  for (const auto& [name, finding] : report.findings) seen.insert(name);
  report.total.finding_count = seen.size();
  report.statuses = fuzz::classify_findings(
      seen, baseline ? match_baseline(*baseline, report) : known, report.records);
  report.coverage_map = build_coverage_map(report.total.coverage, scope);
  return report;
}

std::string format_headline(const Report& report) {
  const uint64_t new_count = count_findings(BaselineStatus::is_new, report.statuses);
  std::string text = fuzz::format_count(new_count, "new finding");
  if (new_count == 0) {
    text = report.is_complete() ? "No " : "Incomplete, with no ";
    text += report.findings.empty() ? "findings" : "new findings";
  }
  for (const BaselineStatus status : fuzz::kBaselineStatuses) {
    const uint64_t count = count_findings(status, report.statuses);
    if (count > 0 && status != BaselineStatus::is_new)
      text += fmt::format(", {} {}", count, get_name(status));
  }
  return text;
}

std::vector<std::pair<std::string, BaselineStatus>> sort_findings(const Report& report) {
  std::vector<std::pair<std::string, BaselineStatus>> order(report.statuses.begin(),
                                                            report.statuses.end());
  std::ranges::stable_sort(order, {}, [&](const auto& entry) {
    const auto& [name, status] = entry;
    if (!was_seen(status)) return std::tuple(status, 0, uint64_t{0});
    const fuzz::ArchivedFinding& archived = report.findings.at(name);
    return std::tuple(status, get_severity_rank(archived.finding.reduced.result),
                      ~archived.hit_count);
  });
  return order;
}

std::string_view describe_status(BaselineStatus status) {
  if (status == BaselineStatus::fixed) return "Its case was checked, and passes.";
  if (status == BaselineStatus::changed) return "Its case now fails in another way.";
  return "It did not recur, but its case was not checked.";
}

std::string describe_missing_shards(const MissingShards& missing) {
  return fmt::format("Only {} of {} shards are here. Missing: {}.",
                     missing.shard_count - missing.missing_count, missing.shard_count,
                     missing.indices);
}

std::string read_case_text(const fuzz::ArchivedFinding& archived) {
  if (!archived.finding.has_case) return "";
  const SharedBytes file = map_file(archived.finding.path);
  const std::string_view text = file.as_text();
  if (text.size() <= kMaxCaseTextBytes) return std::string(text);
  return fmt::format("{}\n[{} left out]\n", text.substr(0, kMaxCaseTextBytes),
                     format_bytes(text.size() - kMaxCaseTextBytes));
}

std::string format_baseline_list(const Report& report) { return fuzz::format_baseline(report); }

Formatter find_formatter(std::string_view path) {
  constexpr std::pair<std::string_view, Formatter> kFormatters[] = {
      {".html", format_html}, {".htm", format_html},          {".xml", format_junit},
      {".json", format_json}, {".txt", format_baseline_list},
  };
  const std::string name = to_lower_case(path);
  for (const auto& [extension, formatter] : kFormatters) {
    if (name.ends_with(extension)) return formatter;
  }
  fail(ErrorCode::invalid_argument,
       "cannot tell what '{}' should contain; end it in .html, .xml (JUnit), .json or .txt (a "
       "baseline)",
       path);
}

}  // namespace temper::stress
