#include <algorithm>
#include <cmath>

#include "fuzz/campaign/formatting.h"
#include "fuzz/campaign/status.h"
#include "stress/report/sections.h"

namespace temper::stress {
namespace {

using fuzz::Coverage;

constexpr int kShadeCount = 5;

// Returns one shade for each power of ten of `case_count`.
int get_shade(uint64_t case_count) {
  return std::min(static_cast<int>(std::to_string(case_count).size()), kShadeCount);
}

Markup render_shade_legend() {
  Markup legend;
  uint64_t min_case_count = 1;
  for (int shade = 1; shade <= kShadeCount; ++shade, min_case_count *= 10) {
    legend += format_markup(R"(<span><i class="shade{}"></i>{}+</span>)", shade,
                            fuzz::format_with_commas(min_case_count));
  }
  return legend;
}

// Returns one bar for each size class of `op` with `type`.
Markup render_op_cell(const Coverage& coverage, const std::string& op, const std::string& type) {
  Markup bars;
  bool has_cases = false;
  for (uint8_t index = 0; index <= static_cast<uint8_t>(fuzz::kLastSizeClass); ++index) {
    const fuzz::SizeClass size_class{index};
    const auto found = coverage.op_case_counts.find({op, type, size_class});
    const uint64_t case_count = found == coverage.op_case_counts.end() ? 0 : found->second;
    has_cases |= case_count > 0;
    bars += format_markup(R"(<i class="shade{}" title="{} with {}, {}: {}"></i>)",
                          case_count == 0 ? 0 : get_shade(case_count), op, type,
                          get_name(size_class), fuzz::format_count(case_count, "case"));
  }
  return format_markup("<td>{}</td>", has_cases ? bars : Markup());
}

Markup render_op_map(const Report& report) {
  if (report.declared.ops.empty() || report.total.case_count == 0) return {};
  const auto [unchecked_ops, unchecked_types] =
      find_unchecked_declarations(report.declared, report.total);
  const auto get_class = [](const std::vector<std::string>& unchecked, const std::string& name) {
    return std::ranges::count(unchecked, name) > 0 ? "gap" : "";
  };
  Markup heading;
  for (const std::string& type : report.declared.types) {
    heading += format_markup(R"(<th scope="col" class="{}">{}</th>)",
                             get_class(unchecked_types, type), type);
  }
  Markup rows;
  for (const std::string& op : report.declared.ops) {
    rows += format_markup(R"(<tr><th scope="row" class="{}">{}</th>)", get_class(unchecked_ops, op),
                          op);
    for (const std::string& type : report.declared.types)
      rows += render_op_cell(report.total.coverage, op, type);
    rows += format_markup("</tr>\n");
  }
  return format_markup(
      R"(<h3>Ops, by type and size class</h3><p class="note">The four bars are for tensors of up to )"
      R"(64, 4,096 and 262,144 values, and larger ones.</p><p class="key">Checked cases: {})"
      R"(<span><i class="gap"></i>declared, and never checked</span></p><div class="wide">)"
      R"(<table class="map ops"><thead><tr><th>Op</th>{}</tr></thead><tbody>{}</tbody></table></div>)",
      render_shade_legend(), heading, rows);
}

Markup render_skips(const fuzz::Summary& total) {
  Markup rows;
  for (const auto& [reason, skip] : total.skips_by_reason) {
    rows += format_markup(R"(<tr><td><code>{}</code></td><td class="n">{}</td><td>{}</td></tr>)",
                          reason, fuzz::format_with_commas(skip.case_count), skip.example);
  }
  if (rows.empty()) return {};
  return format_markup(
      R"(<h3>Cases that were not checked</h3><table class="list"><tr><th>Reason</th>)"
      R"(<th class="n">Cases</th><th>Example</th></tr>{}</table>)",
      rows);
}

Markup render_heading(const std::vector<std::string>& devices) {
  Markup names;
  size_t real_count = 0;
  for (const std::string& device : devices) {
    names += format_markup(R"(<th scope="col">{}</th>)", device.substr(device.find(':') + 1));
    real_count += device.starts_with("sim:") ? 0 : 1;
  }
  const auto render_group = [](size_t column_count, std::string_view name) {
    return column_count == 0
               ? Markup()
               : format_markup(R"(<th class="group" colspan="{}">{}</th>)", column_count, name);
  };
  return format_markup(
      R"(<thead><tr><td colspan="2"></td>{}{}</tr><tr><th>Kernel</th><th>Precision</th>{}</tr></thead>)",
      render_group(devices.size() - real_count, "Simulated capability"),
      render_group(real_count, "Real"), names);
}

Markup render_cell(const Report& report, const Coverage::Cell& cell) {
  if (report.coverage_map.gaps.contains(cell)) {
    return format_markup(R"(<td class="gap" title="{} on {}: never ran">✕</td>)",
                         get_kernel_label(cell), cell.device);
  }
  const auto found = report.total.coverage.cells.find(cell);
  if (found == report.total.coverage.cells.end()) return format_markup("<td></td>");
  const Coverage::CellStats& stats = found->second;
  return format_markup(
      R"(<td class="shade{}" title="{} on {}: {}; error up to {:.2g} of the bound"></td>)",
      get_shade(stats.case_count), get_kernel_label(cell), cell.device,
      fuzz::format_count(stats.case_count, "case"), stats.error_ratio);
}

Markup render_gpu_map(const Report& report) {
  std::set<Coverage::Cell> kernels;  // Without devices.
  for (const Coverage::Cell& cell : report.coverage_map.cells)
    kernels.insert({cell.kernel, "", cell.precision, cell.family});
  if (kernels.empty()) return {};
  Markup rows;
  for (Coverage::Cell cell : kernels) {
    Markup row_cells;
    for (const std::string& device : report.coverage_map.devices) {
      cell.device = device;
      row_cells += render_cell(report, cell);
    }
    rows += format_markup("<tr><th scope=\"row\">{}</th><th>{}</th>{}</tr>\n",
                          get_kernel_label(cell), get_name(cell.precision), row_cells);
  }
  return format_markup(
      R"(<h3>GPU kernels</h3><p class="key">Cases: {}<span><i class="gap">✕</i>a gap: dispatch would select it, and no case ran it</span>)"
      R"(<span><i></i>not chosen there</span></p><div class="wide"><table class="map">{}<tbody>{}</tbody></table></div>)",
      render_shade_legend(), render_heading(report.coverage_map.devices), rows);
}

Markup render_cpu_kernels(const Coverage& coverage) {
  Markup items;
  for (const auto& [cell, stats] : coverage.cells) {
    if (cell.device != "cpu") continue;
    items += format_markup(R"(<li><i class="shade{}"></i><code>{}</code><span>{}</span></li>)",
                           get_shade(stats.case_count), cell.kernel,
                           fuzz::format_with_commas(stats.case_count));
  }
  if (items.empty()) return {};
  return format_markup(R"(<h3>Kernels that ran on the CPU</h3><ul class="kernels">{}</ul>)", items);
}

}  // namespace

Markup render_coverage_section(const Report& report) {
  return format_markup("{}{}{}{}", render_skips(report.total), render_op_map(report),
                       render_gpu_map(report), render_cpu_kernels(report.total.coverage));
}

}  // namespace temper::stress
