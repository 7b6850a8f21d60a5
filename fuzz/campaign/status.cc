#include "fuzz/campaign/status.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "fuzz/campaign/formatting.h"
#include "runtime/formats/printable.h"

namespace temper::fuzz {
namespace {

WorkQueue sum_suite_queues(const Record& record) {
  WorkQueue sum;
  for (const auto& [name, queue] : record.queues) {
    if (!name.starts_with(kSuiteQueuePrefix)) continue;
    sum.next_index += queue.get_done_count();
    sum.check_count += queue.check_count;
    sum.failure_count += queue.failure_count;
  }
  return sum;
}

std::string describe_findings(const Record& record) {
  if (record.finding_records.empty()) return "no findings";
  const FindingStatuses statuses = classify_findings(record);
  const uint64_t known_count = count_findings(BaselineStatus::known, statuses);
  return format_count(count_findings(BaselineStatus::is_new, statuses), "new finding") +
         (known_count == 0 ? "" : fmt::format(", {} known", known_count));
}

std::string describe_statuses(const Record& record) {
  std::string text;
  const FindingStatuses statuses = classify_findings(record);
  for (const auto& [name, status] : statuses) {
    text += fmt::format("{:<8} {}", std::string(get_name(status)) + ':', name);
    if (was_seen(status)) {
      const uint64_t hit_count = record.finding_records.at(name).hit_count;
      text += ", " + format_count(std::max<uint64_t>(hit_count, 1), "time");
    }
    text += '\n';
  }
  if (count_findings(BaselineStatus::unchecked, statuses) == 0) return text;
  return text +
         "An unchecked finding did not recur, but the baseline has no case for it, or its case was "
         "skipped, does not reproduce or is for another target.\n";
}

std::string describe_conclusion(const Record& record) {
  if (record.state != Record::State::finished) {
    return fmt::format("Interrupted with {}.", describe_findings(record));
  }
  if (!record.finding_records.empty()) {
    return fmt::format("Finished with {}.", describe_findings(record));
  }
  return is_success(record) ? "No findings: no wrong value, wrong error, crash, hang or leak."
                            : "The target has not passed.";
}

}  // namespace

FindingStatuses classify_findings(const Record& record) {
  std::set<std::string> seen;
  for (const auto& [name, finding_record] : record.finding_records) seen.insert(name);
  return classify_findings(seen, record.baseline, {&record, 1});
}

std::vector<std::string> list_suites_without_round(const Record& record) {
  std::vector<std::string> names;
  // Without a time limit, a suite has no round only if that belongs to another shard.
  if (!record.time_limit && record.state == Record::State::finished) return names;
  for (const auto& [name, queue] : record.queues) {
    if (name.starts_with(kSuiteQueuePrefix) && queue.get_done_count() == 0) {
      names.push_back(name.substr(kSuiteQueuePrefix.size()));
    }
  }
  return names;
}

std::vector<std::string> list_shortfalls(const Record& record) {
  const Summary& summary = record.summary;
  std::vector<std::string> shortfalls;
  if (record.state != Record::State::finished) {
    shortfalls.push_back(fmt::format(
        "The campaign {} after {}{}.",
        record.state == Record::State::running ? "was killed, or is still running,"
                                               : "was interrupted",
        format_clock_time(summary.elapsed),
        record.case_limit ? fmt::format(" and {} of {}", format_with_commas(summary.case_count),
                                        format_count(*record.case_limit, "case"))
                          : ""));
  }
  const uint64_t checked_count = summary.checked_count + sum_suite_queues(record).check_count;
  // A mismatch shows that values were compared. A crash or a hang does not.
  const bool has_mismatch = std::ranges::any_of(record.finding_records, [](const auto& entry) {
    return entry.second.verdict == Verdict::mismatch && entry.second.hit_count > 0;
  });
  if (checked_count + summary.rejected_count + summary.compiled_count == 0 && !has_mismatch) {
    shortfalls.emplace_back("Nothing was checked.");
  } else if (checked_count < record.min_checked_count) {
    shortfalls.push_back(fmt::format("The checked count is {}, below --min-checked {}.",
                                     checked_count, record.min_checked_count));
  }
  for (const std::string& suite : list_suites_without_round(record)) {
    if (!record.required_suites.contains(suite)) continue;
    shortfalls.push_back(fmt::format("The suite '{}' completed no round.", suite));
  }
  return shortfalls;
}

bool is_success(const Record& record) {
  return count_findings(BaselineStatus::is_new, classify_findings(record)) == 0 &&
         list_shortfalls(record).empty();
}

UncheckedDeclarations find_unchecked_declarations(const TargetRecord& target,
                                                  const Summary& summary) {
  UncheckedDeclarations unchecked{target.ops, target.types};
  for (const auto& [cell, case_count] : summary.coverage.op_case_counts) {
    std::erase(unchecked.ops, cell.op);
    std::erase(unchecked.types, cell.type);
  }
  for (const std::string& op : summary.failed_ops) std::erase(unchecked.ops, op);
  return unchecked;
}

std::string describe_work(const Record& record) {
  std::string text;
  const auto add_list = [&](std::string_view label, const auto& names) {
    if (!names.empty()) text += fmt::format("{} {}\n", label, fmt::join(names, ", "));
  };
  if (record.summary.case_count > 0) {
    text = describe_counts(record.summary);
    const auto [ops, types] = find_unchecked_declarations(record.target, record.summary);
    add_list("Ops never checked:  ", ops);
    add_list("Types never checked:", types);
  }
  if (const WorkQueue suites = sum_suite_queues(record); suites.get_done_count() > 0) {
    text += fmt::format("Suites:  {} with {}, of which {} failed\n",
                        format_count(suites.get_done_count(), "round"),
                        format_count(suites.check_count, "check"), suites.failure_count);
  }
  if (text.empty()) text = "No case and no round of a suite was completed.\n";
  add_list("Suites without a complete round:", list_suites_without_round(record));
  add_list("Quarantined GPUs:", record.quarantined_gpus);
  if (record.target.name.empty()) return text;
  return text + fmt::format("Target:  {}\n", make_printable(describe_target(record.target)));
}

std::string format_progress_line(const Record& record) {
  const Summary& summary = record.summary;
  std::string line = format_clock_time(summary.elapsed);
  if (record.time_limit) line += " of " + format_clock_time(*record.time_limit);
  line += ": ";
  if (summary.case_count > 0) {
    const double rate =
        static_cast<double>(summary.case_count) / std::max(summary.elapsed.count(), 1e-3);
    line += fmt::format("{}, {} a second, ", format_count(summary.case_count, "case"),
                        format_with_commas(static_cast<uint64_t>(rate)));
  }
  if (const uint64_t round_count = sum_suite_queues(record).get_done_count(); round_count > 0) {
    line += format_count(round_count, "suite round") + ", ";
  }
  line += describe_findings(record);
  if (record.quarantined_gpus.empty()) return line;
  return line + fmt::format("; {} quarantined", fmt::join(record.quarantined_gpus, " and "));
}

std::string format_status_json(const Record& record) {
  const FindingStatuses statuses = classify_findings(record);
  const WorkQueue suites = sum_suite_queues(record);
  const auto [ops, types] = find_unchecked_declarations(record.target, record.summary);
  JsonObjectText object = to_json(record.summary);
  object.add_member("format", kRecordFormat)
      .add_member("state", get_name(record.state))
      .add_member("time", std::time(nullptr))
      .add_member("host", record.host)
      .add_member("pid", getpid())
      .add_member("campaign", record.get_id())
      .add_member("target", to_json(record.target))
      .add_member("resumes", record.resume_count)
      .add_member("suite_rounds", suites.get_done_count())
      .add_member("suite_checks", suites.check_count)
      .add_member("set_aside", JsonText::make_array(record.quarantined_gpus))
      .add_member("unchecked_ops", JsonText::make_array(ops))
      .add_member("unchecked_types", JsonText::make_array(types))
      .add_member("new", count_findings(BaselineStatus::is_new, statuses))
      .add_member("known", count_findings(BaselineStatus::known, statuses))
      .add_member("fixed", count_findings(BaselineStatus::fixed, statuses))
      .add_member("changed", count_findings(BaselineStatus::changed, statuses))
      .add_member("unchecked_findings", count_findings(BaselineStatus::unchecked, statuses));
  if (record.time_limit) object.add_member("time_limit", record.time_limit->count());
  if (record.state != Record::State::running) {
    object.add_member("shortfalls", JsonText::make_array(list_shortfalls(record)));
  }
  return object.get_text() + '\n';
}

std::string format_final_summary(const Record& record, const std::string& directory) {
  std::string text = describe_work(record) + describe_statuses(record);
  for (const std::string& shortfall : list_shortfalls(record)) {
    text += fmt::format("INCOMPLETE: {}\n", shortfall);
  }
  text += describe_conclusion(record);
  if (directory.empty()) return text + '\n';
  if (record.state != Record::State::finished) text += " The same command resumes it.";
  return text + fmt::format("\nFor a report: temper report {} -o report.html\n",
                            quote_for_shell(directory));
}

}  // namespace temper::fuzz
