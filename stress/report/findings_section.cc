#include <fmt/format.h>

#include <algorithm>

#include "fuzz/campaign/formatting.h"
#include "fuzz/case/case_file.h"
#include "stress/report/graph_drawing.h"
#include "stress/report/sections.h"

namespace temper::stress {
namespace {

using fuzz::ArchivedFinding;
using fuzz::BaselineStatus;
using fuzz::format_count;

// With more new findings than this, all are collapsed initially.
constexpr uint64_t kMaxExpandedFindings = 8;

// Returns empty markup for a model case, and for `text` that is truncated or cannot be parsed.
Markup draw_case(const std::string& text, std::string_view failing_node) {
  Markup drawings;
  try {
    for (const fuzz::CaseGraph& graph : fuzz::parse_case(text).graphs) {
      drawings += draw_graph(graph, failing_node);
    }
  } catch (const Error&) {
    return {};
  }
  return drawings;
}

Markup render_facts(const ArchivedFinding& archived) {
  Markup facts;
  const auto add_fact = [&](std::string_view name, const std::string& value) {
    if (!value.empty()) facts += format_markup("<dt>{}</dt><dd>{}</dd>", name, value);
  };
  const fuzz::Finding& finding = archived.finding;
  const fuzz::Result& result = finding.reduced.result;
  add_fact("Seen", fmt::format("{}{}, first after {}", format_count(archived.hit_count, "time"),
                               archived.campaign_count > 1
                                   ? " in " + format_count(archived.campaign_count, "campaign")
                                   : "",
                               fuzz::format_clock_time(finding.found_after)));
  if (finding.reduced.replay_count > 0) {
    add_fact("Reproduces",
             fmt::format(
                 "{} of {} times{}", finding.reduced.reproduced_count, finding.reduced.replay_count,
                 finding.reduced.reproduced_count < finding.reduced.replay_count ? ": it is flaky"
                                                                                 : ""));
  }
  if (archived.case_node_count < archived.original_case_node_count) {
    add_fact("Reduced",
             fmt::format("from {} to {}", format_count(archived.original_case_node_count, "node"),
                         archived.case_node_count));
  }
  if (!finding.target_name.empty())
    add_fact("Target", finding.target_name + ' ' + finding.target_version);
  add_fact("Rig", archived.rig);
  add_fact("Device", result.device);
  add_fact("Kernel", result.kernel);
  if (result.check != fuzz::Check::none) add_fact("Check", std::string(get_name(result.check)));
  if (result.error_size != fuzz::ErrorSize::none)
    add_fact("Error size", std::string(get_name(result.error_size)));
  add_fact("Signature", fmt::format("{}", fmt::join(result.frames, " ← ")));
  add_fact("Commit", finding.commit);
  return format_markup("<dl>{}</dl>", facts);
}

Markup render_collapsible(std::string_view title, const std::string& text, bool is_open = false) {
  if (text.empty()) return {};
  return format_markup("<details{}><summary>{}</summary><pre>{}</pre></details>",
                       is_open ? " open" : "", title, text);
}

Markup render_finding(const std::string& name, const ArchivedFinding& archived,
                      BaselineStatus status, bool is_open) {
  const fuzz::Result& result = archived.finding.reduced.result;
  const std::string text = read_case_text(archived);
  const Markup drawings = draw_case(text, result.node);
  return format_markup(
      R"(<details class="finding {0}" id="{1}"{2}><summary><span class="badge">{0}</span>)"
      R"(<code>{1}</code><span class="summary">{3}</span><span class="hits">×{4}</span></summary>)"
      R"(<div class="body"><div class="description"><p class="message">{3}</p>)"
      R"(<pre class="command" title="Click to select">{5}</pre>{6}</div><div class="drawings">{7}</div></div>{8}{9}</details>)"
      "\n",
      get_name(status), name, is_open ? " open" : "", result.message,
      fuzz::format_with_commas(archived.hit_count), archived.replay_command, render_facts(archived),
      drawings, render_collapsible("The case", text, drawings.empty()),
      render_collapsible("The worker's output", result.log));
}

}  // namespace

Markup render_findings_section(const Report& report) {
  if (report.statuses.empty()) return {};
  const bool should_expand =
      count_findings(BaselineStatus::is_new, report.statuses) <= kMaxExpandedFindings;
  Markup items;
  for (const auto& [name, status] : sort_findings(report)) {
    if (!was_seen(status)) {
      items += format_markup(
          R"(<div class="finding unseen {0}"><span class="badge">{0}</span><code>{1}</code>)"
          R"(<span class="summary">{2}</span></div>)",
          get_name(status), name, describe_status(status));
    } else {
      items += render_finding(name, report.findings.at(name), status,
                              should_expand && status == BaselineStatus::is_new);
    }
  }
  return items;
}

}  // namespace temper::stress
