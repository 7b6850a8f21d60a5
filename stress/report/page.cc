// The HTML report: one file without scripts, whose content security policy forbids other resources.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <set>

#include "fuzz/campaign/formatting.h"
#include "stress/report/sections.h"

namespace temper::stress {
namespace {

using fuzz::format_clock_time;
using fuzz::format_count;
using fuzz::format_with_commas;
using fuzz::Record;

std::string format_date(std::time_t time) {
  std::tm parts{};
  std::array<char, 64> text{};
  if (gmtime_r(&time, &parts) != nullptr)
    std::strftime(text.data(), text.size(), "%F %R UTC", &parts);
  return text.data();
}

std::string describe_origin(const Report& report) {
  if (report.records.empty()) return "From finding directories only.";
  std::set<std::string> hosts;
  std::set<std::string> commits;
  std::set<std::string> targets;
  for (const Record& record : report.records) {
    hosts.insert(record.host);
    commits.insert(record.commit);
    if (!record.target.name.empty()) targets.insert(describe_target(record.target));
  }
  return fmt::format(
      "{}{} on {}, from {}, at {}.", format_count(report.records.size(), "campaign"),
      targets.empty() ? "" : fmt::format(" of {}", fmt::join(targets, " and ")),
      format_count(hosts.size(), "machine"), format_date(report.records.front().start_time),
      commits.size() == 1 ? "commit " + *commits.begin() : format_count(commits.size(), "commit"));
}

std::string_view describe_gpu_kinds(const CoverageMap& coverage_map) {
  const auto is_simulated = [](const std::string& device) { return device.starts_with("sim:"); };
  if (std::ranges::all_of(coverage_map.devices, is_simulated)) return "simulated";
  return std::ranges::any_of(coverage_map.devices, is_simulated) ? "simulated and real" : "real";
}

Markup render_tiles(const Report& report) {
  if (report.records.empty()) return {};
  const fuzz::Summary& total = report.total;
  Markup tiles;
  const auto add_tile = [&](const std::string& figure, std::string_view name,
                            const std::string& detail) {
    tiles += format_markup("<div><b>{}</b>{}<small>{}</small></div>", figure, name, detail);
  };
  add_tile(
      format_with_commas(total.case_count), "cases",
      fmt::format(
          "{} checked, {} failed, {} rejected as expected, {} not checked",
          format_with_commas(total.checked_count), format_with_commas(total.failed_count),
          format_with_commas(total.rejected_count),
          format_with_commas(total.skipped_count + total.unchecked_count + total.compiled_count)));
  add_tile(format_with_commas(total.node_count), "nodes",
           fmt::format("{}; a median of {} a case", describe_gpu_nodes(total),
                       total.get_median_node_count()));
  add_tile(format_with_commas(total.checked_value_count), "values checked",
           fmt::format("{:.2f}% had a vacuous bound", 100 * total.get_vacuous_fraction()));
  if (const size_t cell_count = report.coverage_map.cells.size(); cell_count > 0) {
    const size_t gap_count = report.coverage_map.gaps.size();
    add_tile(
        fmt::format("{}%", 100 * (cell_count - gap_count) / cell_count),
        fmt::format("of the kernel map of {} GPUs", describe_gpu_kinds(report.coverage_map)),
        fmt::format("{} in {}", format_count(gap_count, "gap"), format_count(cell_count, "cell")));
  }
  add_tile(format_clock_time(total.elapsed), "of running", "summed over the campaigns");
  return format_markup(R"(<div class="tiles">{}</div>)", tiles);
}

Markup render_queue_table(const Report& report) {
  Markup rows;
  for (const auto& [name, queue] : report.queues) {
    rows += format_markup(
        "<tr><td>{}</td><td class=\"n\">{}</td><td class=\"n\">{}</td><td "
        "class=\"n\">{}</td></tr>\n",
        name, format_count(queue.get_done_count(), queue.check_count > 0 ? "round" : "case"),
        format_with_commas(queue.failure_count), format_clock_time(queue.time));
  }
  if (rows.empty()) return {};
  return format_markup(
      R"(<details><summary>Time by work queue</summary><table class="list"><tr><th>Work</th>)"
      R"(<th class="n">Done</th><th class="n">Failed</th><th class="n">Time of all jobs</th></tr>{}</table></details>)",
      rows);
}

Markup render_campaigns_section(const Report& report) {
  Markup rows;
  for (const Record& record : report.records) {
    rows += format_markup(
        R"(<tr><td><code>{} --seed {}</code></td><td>{} {}</td><td>{}</td><td>{}</td><td>{}{}</td>)"
        "<td class=\"n\">{}</td><td class=\"n\">{}</td><td class=\"n\">{}</td></tr>\n",
        record.settings, record.summary.seed, record.target.name, record.target.version,
        record.host, record.commit, get_name(record.state),
        record.resume_count == 0 ? "" : ", resumed " + format_count(record.resume_count, "time"),
        format_clock_time(record.summary.elapsed), format_with_commas(record.summary.case_count),
        record.summary.finding_count);
  }
  if (rows.empty()) return {};
  return format_markup(
      R"(<div class="wide"><table class="list"><tr><th>Command</th><th>Target</th><th>Machine</th><th>Commit</th><th>State</th>)"
      R"(<th class="n">Time</th><th class="n">Cases</th><th class="n">Findings</th></tr>{}</table></div>{})",
      rows, render_queue_table(report));
}

}  // namespace

std::string format_html(const Report& report) {
  Markup links;
  Markup sections;
  const auto add_section = [&](std::string_view id, std::string_view title, const Markup& body) {
    if (body.empty()) return;
    links += format_markup(R"(<a href="#{}">{}</a>)", id, title);
    sections += format_markup("<section id=\"{}\"><h2>{}</h2>\n{}</section>\n", id, title, body);
  };
  add_section("findings", "Findings", render_findings_section(report));
  add_section("coverage", "Coverage", render_coverage_section(report));
  add_section("errors", "Error against bound", render_errors_section(report));
  add_section("progress", "Progress", render_progress_section(report));
  add_section("campaigns", "Campaigns", render_campaigns_section(report));

  Markup warnings;
  for (const std::string& warning : report.warnings)
    warnings += format_markup("<li>{}</li>", warning);
  if (!warnings.empty()) warnings = format_markup(R"(<ul class="warnings">{}</ul>)", warnings);
  const char* headline_class = report.is_complete() ? "clean" : "incomplete";
  if (count_findings(fuzz::BaselineStatus::is_new, report.statuses) > 0) headline_class = "failed";
  const Markup head = format_markup(
      R"(<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">)"
      R"(<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">)"
      "\n<title>Temper: {}</title>",
      format_headline(report));
  const Markup body = format_markup(
      "<header><nav><b>Temper</b>{}</nav><h1 class=\"{}\">{}</h1><p "
      "class=\"note\">{}</p>{}{}</header>\n"
      "<main>{}</main>",
      links, headline_class, format_headline(report), describe_origin(report), warnings,
      render_tiles(report), sections);
  return fmt::format(
      "<!DOCTYPE html>\n<html "
      "lang=\"en\"><head>{}\n<style>\n{}</style></head>\n<body>{}</body></html>\n",
      head.get_source(), get_page_style(), body.get_source());
}

}  // namespace temper::stress
