#include "fuzz/campaign/status.h"
#include "stress/report/report.h"

namespace temper::stress {
namespace {

constexpr uint64_t kFormat = 1;

JsonText format_findings(const Report& report) {
  std::vector<JsonObjectText> objects;
  objects.reserve(report.findings.size());
  for (const auto& [name, status] : sort_findings(report)) {
    if (!was_seen(status)) continue;
    const fuzz::ArchivedFinding& archived = report.findings.at(name);
    const fuzz::Finding& finding = archived.finding;
    JsonObjectText& object = objects.emplace_back(to_json(finding.reduced.result));
    object.add_member("name", name)
        .add_member("standing", get_name(status))
        .add_member("hits", archived.hit_count)
        .add_member("campaigns", archived.campaign_count)
        .add_member("found_after_seconds", finding.found_after.count())
        .add_member("commit", finding.commit)
        .add_member("target_name", finding.target_name)
        .add_member("target_version", finding.target_version)
        .add_member("replay", archived.replay_command);
    if (!finding.has_case) continue;
    object.add_member("case", finding.path)
        .add_member("case_text", read_case_text(archived))
        .add_member("rig", archived.rig)
        .add_member("original_listed_nodes", archived.original_case_node_count)
        .add_member("listed_nodes", archived.case_node_count)
        .add_member("replays", finding.reduced.replay_count)
        .add_member("failed_replays", finding.reduced.reproduced_count);
  }
  return JsonText::make_array(objects);
}

JsonText format_names(const Report& report, fuzz::BaselineStatus selected_status) {
  std::vector<std::string> names;
  for (const auto& [name, status] : report.statuses) {
    if (status == selected_status) names.push_back(name);
  }
  return JsonText::make_array(names);
}

JsonText format_campaigns(const Report& report) {
  std::vector<JsonObjectText> objects;
  objects.reserve(report.records.size());
  for (const fuzz::Record& record : report.records) {
    objects.push_back({{"id", record.get_id()},
                       {"settings", record.settings},
                       {"commit", record.commit},
                       {"target", to_json(record.target)},
                       {"shortfalls", JsonText::make_array(list_shortfalls(record))},
                       {"host", record.host},
                       {"started", record.start_time},
                       {"state", get_name(record.state)},
                       {"resumes", record.resume_count},
                       {"seconds", record.summary.elapsed.count()},
                       {"cases", record.summary.case_count},
                       {"findings", record.summary.finding_count},
                       {"set_aside", JsonText::make_array(record.quarantined_gpus)},
                       {"timeline", format_timeline(record)}});
  }
  return JsonText::make_array(objects);
}

JsonText format_queues(const Report& report) {
  std::vector<JsonObjectText> objects;
  objects.reserve(report.queues.size());
  for (const auto& [name, queue] : report.queues) {
    objects.push_back({{"name", name},
                       {"done", queue.get_done_count()},
                       {"checks", queue.check_count},
                       {"failed", queue.failure_count},
                       {"seconds", queue.time.count()}});
  }
  return JsonText::make_array(objects);
}

}  // namespace

std::string format_json(const Report& report) {
  std::vector<JsonObjectText> gaps;
  gaps.reserve(report.coverage_map.gaps.size());
  for (const fuzz::Coverage::Cell& cell : report.coverage_map.gaps) gaps.push_back(to_json(cell));

  const auto [ops, types] = find_unchecked_declarations(report.declared, report.total);
  JsonObjectText object = format_counts(report.total);
  object.add_member("format", kFormat)
      .add_member("seconds", report.total.elapsed.count())
      .add_member("new", count_findings(fuzz::BaselineStatus::is_new, report.statuses))
      .add_member("known", count_findings(fuzz::BaselineStatus::known, report.statuses))
      .add_member("fixed", format_names(report, fuzz::BaselineStatus::fixed))
      .add_member("changed", format_names(report, fuzz::BaselineStatus::changed))
      .add_member("unchecked_findings", format_names(report, fuzz::BaselineStatus::unchecked))
      .add_member("unchecked_ops", JsonText::make_array(ops))
      .add_member("unchecked_types", JsonText::make_array(types))
      .add_member("complete", report.is_complete())
      .add_member("findings", format_findings(report))
      .add_member("holes", JsonText::make_array(gaps))
      .add_member("campaigns", format_campaigns(report))
      .add_member("streams", format_queues(report))
      .add_member("warnings", JsonText::make_array(report.warnings));
  return object.get_text() + '\n';
}

}  // namespace temper::stress
