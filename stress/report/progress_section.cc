#include <algorithm>
#include <cmath>
#include <functional>

#include "fuzz/campaign/formatting.h"
#include "stress/report/sections.h"

namespace temper::stress {
namespace {

using fuzz::Record;

// One sample for each unit of the plot's width.
constexpr int kSampleCount = 320;
constexpr double kPlotHeight = 120;

double interpolate_case_count(const Record& record, Seconds time) {
  if (time >= record.summary.elapsed) return static_cast<double>(record.summary.case_count);
  const auto next =
      std::ranges::upper_bound(record.timeline, time, {}, &Record::TimelineSample::elapsed);
  const Record::TimelineSample before =
      next == record.timeline.begin() ? Record::TimelineSample{} : *(next - 1);
  const Record::TimelineSample after =
      next == record.timeline.end()
          ? Record::TimelineSample{record.summary.elapsed, record.summary.case_count}
          : *next;
  return std::lerp(static_cast<double>(before.case_count), static_cast<double>(after.case_count),
                   (time - before.elapsed) / (after.elapsed - before.elapsed));
}

// `get_total` must be non-decreasing in time.
Markup render_chart(std::string_view title, Seconds span,
                    const std::function<double(Seconds)>& get_total) {
  const double last = get_total(Seconds::max());
  Markup line;
  for (int sample = 0; sample <= kSampleCount; ++sample) {
    const double total = sample == kSampleCount ? last : get_total(span * sample / kSampleCount);
    line += format_markup("L{} {:.1f}", sample, kPlotHeight * (1 - total / std::max(last, 1.0)));
  }
  return format_markup(
      R"(<figure><figcaption>{0}<b>{1}</b></figcaption><svg role="img" aria-label="{0} over time" viewBox="-2 -4 {2} {3}">)"
      R"(<path class="area" d="M0 {5}{6}V{5}z"/><path class="axis" d="M0 {5}H{4}"/><path class="line" d="M0 {5}{6}"/>)"
      R"(<text y="{7}">0</text><text x="{8}" y="{7}" text-anchor="middle">{9}</text>)"
      R"(<text x="{4}" y="{7}" text-anchor="end">{10}</text></svg></figure>)",
      title, fuzz::format_with_commas(static_cast<uint64_t>(std::min(last, 1e19))),
      kSampleCount + 4, kPlotHeight + 22, kSampleCount, kPlotHeight, line, kPlotHeight + 14,
      kSampleCount / 2, fuzz::format_clock_time(span / 2), fuzz::format_clock_time(span));
}

Markup render_cumulative_chart(std::string_view title, Seconds span,
                               std::vector<Seconds> event_times) {
  std::ranges::sort(event_times);
  return render_chart(title, span, [&](Seconds time) {
    return static_cast<double>(std::ranges::upper_bound(event_times, time) - event_times.begin());
  });
}

}  // namespace

Markup render_progress_section(const Report& report) {
  Seconds span{0};
  for (const Record& record : report.records) span = std::max(span, record.summary.elapsed);
  if (span == Seconds{0}) return {};
  std::vector<Seconds> cells;
  cells.reserve(report.total.coverage.cells.size());
  for (const auto& [cell, stats] : report.total.coverage.cells)
    cells.push_back(stats.first_reached);
  std::vector<Seconds> findings;
  findings.reserve(report.findings.size());
  for (const auto& [name, archived] : report.findings)
    findings.push_back(archived.finding.found_after);
  const auto sum_case_counts = [&](Seconds time) {
    double case_count = 0;
    for (const Record& record : report.records) case_count += interpolate_case_count(record, time);
    return case_count;
  };
  return format_markup(
      R"(<p class="note">By running time, with all campaigns side by side. If kernels or findings )"
      R"(still rise at the end, a longer campaign would reach more.</p><div class="charts">{}{}{}</div>)",
      render_chart("Cases", span, sum_case_counts),
      render_cumulative_chart("Kernels, by device and precision", span, std::move(cells)),
      render_cumulative_chart("Distinct findings", span, std::move(findings)));
}

}  // namespace temper::stress
