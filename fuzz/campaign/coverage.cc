#include "fuzz/campaign/coverage.h"

#include <fmt/core.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "fuzz/generate/rigs.h"

namespace temper::fuzz {
namespace {

std::string get_device_name(const KernelUse& use, RigKind rig_kind) {
  if (use.capability == "cpu") return "cpu";
  // An external target reports only that a node ran on a GPU.
  const std::optional<gpu::Capability> capability = gpu::parse_capability(use.capability);
  if (!capability) return rig_kind == RigKind::simulated ? kFictionalDevice : "cuda:other";
  if (rig_kind != RigKind::simulated) return "cuda:" + use.capability;
  return std::ranges::count(get_real_capabilities(), *capability) > 0 ? "sim:" + use.capability
                                                                      : kFictionalDevice;
}

size_t get_error_bin(double error_ratio) {
  if (!(error_ratio > 0)) return 0;
  constexpr double kLastBin = Coverage::kErrorBinCount - 1;
  return static_cast<size_t>(
      std::clamp(kLastBin + std::ceil(std::log2(error_ratio)), 1.0, kLastBin));
}

void accumulate(Coverage::CellStats& sum, const Coverage::CellStats& other) {
  sum.case_count += other.case_count;
  sum.error_ratio = std::max(sum.error_ratio, other.error_ratio);
  sum.first_reached = std::min(sum.first_reached, other.first_reached);
}

}  // namespace

void Coverage::record_kernel_use(const KernelUse& use, RigKind rig_kind, Seconds now) {
  // Clamp the target's value, so that it is finite in the record's JSON.
  const double error_ratio = std::fmin(use.error_ratio, FLT_MAX);
  accumulate(cells[{use.kernel, get_device_name(use, rig_kind), use.precision, use.family}],
             {1, error_ratio, now});
  ++errors_by_kernel[use.kernel][get_error_bin(error_ratio)];
}

void Coverage::record_checked_op(const CheckedOp& checked_op) {
  ++op_case_counts[{std::string(get_name(checked_op.op)), std::string(get_name(checked_op.type)),
                    checked_op.size_class}];
}

void Coverage::merge(const Coverage& other) {
  for (const auto& [cell, case_count] : other.op_case_counts) op_case_counts[cell] += case_count;
  for (const auto& [cell, stats] : other.cells) accumulate(cells[cell], stats);
  for (const auto& [kernel, bins] : other.errors_by_kernel) {
    ErrorBins& sums = errors_by_kernel[kernel];
    std::ranges::transform(sums, bins, sums.begin(), std::plus());
  }
}

std::string get_kernel_label(const Coverage::Cell& cell) {
  return cell.family.empty() ? cell.kernel : fmt::format("{} ({})", cell.kernel, cell.family);
}

JsonObjectText to_json(const Coverage::Cell& cell) {
  JsonObjectText object{
      {"kernel", cell.kernel}, {"device", cell.device}, {"precision", get_name(cell.precision)}};
  if (!cell.family.empty()) object.add_member("family", cell.family);
  return object;
}

JsonObjectText to_json(const Coverage& coverage) {
  std::vector<JsonObjectText> cells;
  cells.reserve(coverage.cells.size());
  for (const auto& [cell, stats] : coverage.cells) {
    cells.push_back(
        to_json(cell)
            .add_member("cases", stats.case_count)
            .add_member("error_ratio", static_cast<float>(stats.error_ratio))
            .add_member("first_seconds", static_cast<float>(stats.first_reached.count())));
  }
  std::vector<JsonObjectText> errors;
  errors.reserve(coverage.errors_by_kernel.size());
  for (const auto& [kernel, bins] : coverage.errors_by_kernel) {
    errors.push_back({{"kernel", kernel}, {"cases", JsonText::make_array(bins)}});
  }
  std::vector<JsonObjectText> ops;
  ops.reserve(coverage.op_case_counts.size());
  for (const auto& [cell, case_count] : coverage.op_case_counts) {
    ops.push_back({{"op", cell.op},
                   {"type", cell.type},
                   {"size", get_name(cell.size_class)},
                   {"cases", case_count}});
  }
  return {{"ops", JsonText::make_array(ops)},
          {"cells", JsonText::make_array(cells)},
          {"errors", JsonText::make_array(errors)}};
}

Coverage read_coverage(const JsonValue& value) {
  JsonObject object(value);
  Coverage coverage;
  const std::optional<JsonValue> ops = object.find("ops");
  for (const JsonValue& item : ops ? ops->get_items() : std::vector<JsonValue>()) {
    JsonObject cell(item);
    coverage.op_case_counts[{cell.require("op").get_string(), cell.require("type").get_string(),
                             cell.require("size").get_enum(kLastSizeClass)}] =
        cell.require("cases").get_unsigned();
  }
  for (const JsonValue& item : object.require("cells").get_items()) {
    JsonObject cell(item);
    std::string family;
    cell.read("family", family, &JsonValue::get_string);
    coverage.cells[{cell.require("kernel").get_string(), cell.require("device").get_string(),
                    cell.require("precision").get_enum(Precision::tf32x3), family}] = {
        cell.require("cases").get_unsigned(), cell.require("error_ratio").get_number(),
        Seconds{cell.require("first_seconds").get_number()}};
  }
  for (const JsonValue& item : object.require("errors").get_items()) {
    JsonObject row(item);
    const JsonValue cases = row.require("cases");
    const std::vector<uint64_t> bins = cases.get_list(&JsonValue::get_unsigned);
    if (bins.size() != Coverage::kErrorBinCount) {
      cases.throw_expected(fmt::format("{} counts", Coverage::kErrorBinCount));
    }
    std::ranges::copy(bins, coverage.errors_by_kernel[row.require("kernel").get_string()].begin());
  }
  return coverage;
}

}  // namespace temper::fuzz
