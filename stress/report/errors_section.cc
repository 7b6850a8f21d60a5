#include <algorithm>
#include <cmath>

#include "fuzz/campaign/formatting.h"
#include "stress/report/sections.h"

namespace temper::stress {
namespace {

using fuzz::Coverage;

constexpr size_t kBinCount = Coverage::kErrorBinCount;
// This many kernels, those with the largest error ratios, are shown expanded.
constexpr size_t kExpandedKernelCount = 12;
constexpr double kBarStep = 13;
constexpr double kMaxBarHeight = 38;

// Returns the reciprocal of the largest error ratio in `bin`.
uint64_t get_bin_divisor(size_t bin) { return uint64_t{1} << (kBinCount - 1 - bin); }

// Bar heights are logarithmic, so that the rare cases near the bound are visible.
Markup render_histogram(const Coverage::ErrorBins& bins) {
  const double max_log_count = std::log1p(static_cast<double>(std::ranges::max(bins)));
  Markup bars;
  for (size_t bin = 0; bin < kBinCount; ++bin) {
    if (bins[bin] == 0) continue;
    const double height =
        kMaxBarHeight * std::log1p(static_cast<double>(bins[bin])) / max_log_count;
    const std::string range =
        bin == 0 ? "no error" : fmt::format("up to 1/{} of the bound", get_bin_divisor(bin));
    bars += format_markup(
        R"(<rect class="{}" x="{}" y="{:.1f}" width="{}" height="{:.1f}"><title>{}: {}</title></rect>)",
        bin == 0 ? "exact" : "bar", kBarStep * static_cast<double>(bin), kMaxBarHeight - height,
        kBarStep - 2, height, fuzz::format_count(bins[bin], "case"), range);
  }
  return format_markup(
      R"(<svg role="img" aria-label="Cases by error" viewBox="0 0 {0} 50">{3}<path class="axis" d="M0 {2}H{1}"/>)"
      R"(<path class="bound" d="M{1} 0V{2}"/><text x="3" y="48">0</text>)"
      R"(<text x="{4}" y="48" text-anchor="middle">1/{5}</text><text x="{0}" y="48" text-anchor="end">bound</text></svg>)",
      kBarStep * kBinCount + 1, kBarStep * kBinCount, kMaxBarHeight, bars, kBarStep * 7,
      get_bin_divisor(6));
}

}  // namespace

Markup render_errors_section(const Report& report) {
  const Coverage& coverage = report.total.coverage;
  std::map<std::string, double> max_ratios;
  for (const auto& [cell, stats] : coverage.cells) {
    max_ratios[cell.kernel] = std::max(max_ratios[cell.kernel], stats.error_ratio);
  }
  std::vector<std::pair<std::string, Coverage::ErrorBins>> kernels(
      coverage.errors_by_kernel.begin(), coverage.errors_by_kernel.end());
  if (kernels.empty()) return {};
  std::ranges::stable_sort(kernels, std::greater(),
                           [&](const auto& row) { return max_ratios[row.first]; });

  Markup nearest;
  Markup others;
  Markup exact;
  for (size_t rank = 0; rank < kernels.size(); ++rank) {
    const auto& [kernel, bins] = kernels[rank];
    if (max_ratios[kernel] == 0) {
      exact += format_markup(" <code>{}</code>", kernel);
    } else {
      (rank < kExpandedKernelCount ? nearest : others) += format_markup(
          "<figure><figcaption><code>{}</code><b>{:.2g}</b></figcaption>{}</figure>\n", kernel,
          max_ratios[kernel], render_histogram(bins));
    }
  }
  if (!others.empty()) {
    others = format_markup(
        R"(<details><summary>The kernels farther from their bounds</summary><div class="errors">{}</div></details>)",
        others);
  }
  if (!exact.empty())
    exact = format_markup(R"(<p class="note">No error beyond rounding:{}</p>)", exact);
  return format_markup(
      R"(<p class="note">Each kernel's passing cases, by their largest error as a share of its bound, )"
      R"(beyond the rounding of the result. Both scales are logarithmic, and the number is the worst )"
      R"(seen. Near 1 the bound is tight; far below it, a small defect could go undetected.</p>)"
      R"(<div class="errors">{}</div>{}{})",
      nearest, others, exact);
}

}  // namespace temper::stress
