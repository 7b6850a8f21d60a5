#include "fuzz/campaign/summary.h"

#include <algorithm>
#include <bit>
#include <set>

#include "fuzz/campaign/formatting.h"
#include "runtime/formats/printable.h"

namespace temper::fuzz {
namespace {

constexpr size_t kMaxExampleLength = 200;

constexpr std::pair<std::string_view, uint64_t Summary::*> kCounts[] = {
    {"cases", &Summary::case_count},
    {"checked", &Summary::checked_count},
    {"compiled", &Summary::compiled_count},
    {"refused", &Summary::rejected_count},
    {"skipped", &Summary::skipped_count},
    {"unchecked", &Summary::unchecked_count},
    {"failed", &Summary::failed_count},
    {"nodes", &Summary::node_count},
    {"gpu_nodes", &Summary::gpu_node_count},
    {"simulated_gpu_nodes", &Summary::simulated_gpu_node_count},
    {"checked_values", &Summary::checked_value_count},
    {"vacuous_values", &Summary::vacuous_value_count},
    {"unsampled_values", &Summary::unsampled_value_count},
    {"checksummed_values", &Summary::checksummed_value_count},
    {"faulted_cases", &Summary::faulted_case_count},
};

uint64_t round_node_count(uint64_t node_count) {
  return node_count <= 256 ? node_count : node_count & ~(std::bit_floor(node_count) / 8 - 1);
}

// Returns `counts` as a JSON list of [key, count].
template <class Key, class Count>
JsonText format_pairs(const std::map<Key, Count>& counts) {
  std::vector<JsonText> pairs;
  pairs.reserve(counts.size());
  for (const auto& [key, count] : counts) pairs.push_back(JsonText::make_array({key, count}));
  return JsonText::make_array(pairs);
}

template <class Key, class Count = uint64_t>
std::map<Key, Count> read_pairs(const JsonValue& value, Key (JsonValue::*read_key)() const,
                                Count (JsonValue::*read_count)() const = &JsonValue::get_unsigned) {
  std::map<Key, Count> counts;
  for (const JsonValue& item : value.get_items()) {
    const std::vector<JsonValue> pair = item.get_items();
    if (pair.size() != 2) item.throw_expected("a key and a count");
    counts[(pair[0].*read_key)()] = (pair[1].*read_count)();
  }
  return counts;
}

void add_skips(SkipCount& sum, uint64_t case_count, const std::string& example) {
  // The smallest message is the same however the cases are divided among jobs and shards.
  if (sum.case_count == 0 || example < sum.example) sum.example = example;
  sum.case_count += case_count;
}

JsonText format_skips(const Summary& summary) {
  JsonObjectText skips;
  for (const auto& [reason, skip] : summary.skips_by_reason) {
    skips.add_member(reason, JsonObjectText{{"cases", skip.case_count}, {"example", skip.example}});
  }
  return skips;
}

std::map<std::string, SkipCount> read_skips(const JsonValue& value) {
  JsonObject object(value);
  std::map<std::string, SkipCount> skips;
  for (uint8_t index = 0; index <= static_cast<uint8_t>(kLastSkipReason); ++index) {
    const std::string_view reason = get_name(SkipReason{index});
    if (const std::optional<JsonValue> entry = object.find(reason)) {
      JsonObject skip(*entry);
      skips[std::string(reason)] = {skip.require("cases").get_unsigned(),
                                    skip.require("example").get_string()};
    }
  }
  return skips;
}

size_t count_devices(const Coverage& coverage, std::string_view prefix) {
  std::set<std::string_view> devices;
  for (const auto& [cell, stats] : coverage.cells) {
    if (cell.device.starts_with(prefix)) devices.insert(cell.device);
  }
  return devices.size();
}

std::string describe_kernels(const Summary& summary) {
  std::set<Precision> used;
  for (const auto& [cell, stats] : summary.coverage.cells) used.insert(cell.precision);
  std::string precisions;
  for (const Precision precision : used) {
    precisions.append(precisions.empty() ? ", computing in " : ", ").append(get_name(precision));
  }
  return fmt::format("{} different ones{}", summary.case_counts_by_kernel.size(), precisions);
}

// The runs of several jobs may overlap.
double compute_utilization(const Summary& summary, double gpu_seconds) {
  return std::min(gpu_seconds / std::max(summary.elapsed.count(), 1e-3), 1.0);
}

std::string describe_devices(const Summary& summary) {
  std::string text;
  for (const auto& [gpu, seconds] : summary.seconds_by_gpu) {
    text += fmt::format("GPU:     {} ran graphs for {:.0f}% of the time\n", make_printable(gpu),
                        100 * compute_utilization(summary, seconds));
  }
  for (const auto& [device, count] : summary.mismatch_counts_by_device) {
    text += fmt::format("Wrong:   {} on {}\n", format_count(count, "case"), make_printable(device));
  }
  return text;
}

}  // namespace

void Summary::record_result(const Case& test_case, const Result& result) {
  ++case_count;
  if (result.is_inconclusive()) {
    ++(result.verdict == Verdict::skipped ? skipped_count : unchecked_count);
    add_skips(skips_by_reason[std::string(get_name(result.skip_reason))], 1,
              result.message.substr(0, kMaxExampleLength));
    if (result.verdict == Verdict::skipped) return;
  } else if (result.is_finding()) {
    ++failed_count;
    if (!result.op.empty()) failed_ops.insert(result.op);
    if (result.verdict == Verdict::mismatch && !result.device.empty()) {
      ++mismatch_counts_by_device[result.device];
    }
  } else if (result.outcome != Outcome{}) {
    ++rejected_count;
  } else if (result.compiled_node_count > 0) {
    ++compiled_count;
  } else {
    ++checked_count;
    ++checked_counts_by_size[round_node_count(result.node_count)];
  }
  node_count += result.node_count;
  gpu_node_count += result.gpu_node_count;
  if (test_case.rig.kind == RigKind::simulated) simulated_gpu_node_count += result.gpu_node_count;
  checked_value_count += result.checked_value_count;
  vacuous_value_count += result.vacuous_value_count;
  unsampled_value_count += result.unsampled_value_count;
  checksummed_value_count += result.checksummed_value_count;
  for (const auto& [gpu, seconds] : result.gpu_seconds) seconds_by_gpu[gpu] += seconds;
  faulted_case_count += result.fired_fault_count > 0 ? 1 : 0;
  for (const std::string& kernel : result.kernels) ++case_counts_by_kernel[kernel];
  for (const CheckedOp& checked_op : result.checked_ops) coverage.record_checked_op(checked_op);
  for (const KernelUse& use : result.uses)
    coverage.record_kernel_use(use, test_case.rig.kind, elapsed);
}

void Summary::merge(const Summary& other) {
  for (const auto& [key, count] : kCounts) this->*count += other.*count;
  for (const auto& [size, count] : other.checked_counts_by_size)
    checked_counts_by_size[size] += count;
  for (const auto& [kernel, count] : other.case_counts_by_kernel)
    case_counts_by_kernel[kernel] += count;
  for (const auto& [reason, skip] : other.skips_by_reason) {
    add_skips(skips_by_reason[reason], skip.case_count, skip.example);
  }
  for (const auto& [gpu, seconds] : other.seconds_by_gpu) seconds_by_gpu[gpu] += seconds;
  for (const auto& [device, count] : other.mismatch_counts_by_device) {
    mismatch_counts_by_device[device] += count;
  }
  failed_ops.insert(other.failed_ops.begin(), other.failed_ops.end());
  coverage.merge(other.coverage);
}

double Summary::get_vacuous_fraction() const {
  return static_cast<double>(vacuous_value_count) /
         static_cast<double>(std::max<uint64_t>(checked_value_count, 1));
}

uint64_t Summary::get_median_node_count() const {
  uint64_t cumulative_count = 0;
  for (const auto& [size, count] : checked_counts_by_size) {
    cumulative_count += count;
    if (2 * cumulative_count >= checked_count) return size;
  }
  return 0;
}

JsonObjectText format_counts(const Summary& summary) {
  JsonObjectText object;
  for (const auto& [key, count] : kCounts) object.add_member(key, summary.*count);
  return object.add_member("sizes", format_pairs(summary.checked_counts_by_size))
      .add_member("kernels", format_pairs(summary.case_counts_by_kernel))
      .add_member("skip_reasons", format_skips(summary))
      .add_member("gpu_seconds", format_pairs(summary.seconds_by_gpu))
      .add_member("mismatch_devices", format_pairs(summary.mismatch_counts_by_device))
      .add_member("failed_ops", JsonText::make_array(summary.failed_ops))
      .add_member("coverage", to_json(summary.coverage));
}

Summary read_counts(const JsonValue& value) {
  JsonObject object(value);
  Summary summary;
  for (const auto& [key, count] : kCounts)
    object.read(key, summary.*count, &JsonValue::get_unsigned);
  summary.checked_counts_by_size = read_pairs(object.require("sizes"), &JsonValue::get_unsigned);
  summary.case_counts_by_kernel = read_pairs(object.require("kernels"), &JsonValue::get_string);
  summary.coverage = read_coverage(object.require("coverage"));
  object.read("skip_reasons", summary.skips_by_reason, read_skips);
  if (const std::optional<JsonValue> gpus = object.find("gpu_seconds")) {
    summary.seconds_by_gpu = read_pairs(*gpus, &JsonValue::get_string, &JsonValue::get_number);
  }
  if (const std::optional<JsonValue> devices = object.find("mismatch_devices")) {
    summary.mismatch_counts_by_device = read_pairs(*devices, &JsonValue::get_string);
  }
  if (const std::optional<JsonValue> ops = object.find("failed_ops")) {
    for (std::string& op : ops->get_strings()) summary.failed_ops.insert(std::move(op));
  }
  // The first release did not count the nodes of simulated GPUs separately.
  if (!object.find("simulated_gpu_nodes") && count_devices(summary.coverage, "cuda:") == 0) {
    summary.simulated_gpu_node_count = summary.gpu_node_count;
  }
  return summary;
}

JsonObjectText to_json(const Summary& summary) {
  JsonObjectText kernels;
  for (const auto& [kernel, cases] : summary.case_counts_by_kernel)
    kernels.add_member(kernel, cases);
  JsonObjectText utilizations;
  for (const auto& [gpu, seconds] : summary.seconds_by_gpu) {
    utilizations.add_member(gpu, compute_utilization(summary, seconds));
  }
  JsonObjectText mismatch_counts;
  for (const auto& [device, count] : summary.mismatch_counts_by_device) {
    mismatch_counts.add_member(device, count);
  }
  JsonObjectText object;
  for (const auto& [key, count] : kCounts) object.add_member(key, summary.*count);
  return object.add_member("findings", summary.finding_count)
      .add_member("seconds", summary.elapsed.count())
      .add_member("seed", summary.seed)
      .add_member("median_nodes", summary.get_median_node_count())
      .add_member("vacuous_share", summary.get_vacuous_fraction())
      .add_member("kernels", kernels)
      .add_member("gpu_utilization", utilizations)
      .add_member("mismatch_devices", mismatch_counts)
      .add_member("skip_reasons", format_skips(summary))
      .add_member("interrupted", summary.was_interrupted);
}

std::string describe_gpu_nodes(const Summary& summary) {
  std::string text;
  const auto add_part = [&](uint64_t node_count, std::string_view prefix, std::string_view kind) {
    if (node_count == 0) return;
    const size_t device_count = count_devices(summary.coverage, prefix);
    text += fmt::format("{}{} on {} GPUs{}", text.empty() ? "" : " and ",
                        format_with_commas(node_count), kind,
                        device_count == 0 ? "" : " of " + format_count(device_count, "kind"));
  };
  add_part(summary.gpu_node_count - summary.simulated_gpu_node_count, "cuda:", "real");
  add_part(summary.simulated_gpu_node_count, "sim:", "simulated");
  return text.empty() ? "none on a GPU" : text;
}

std::string describe_counts(const Summary& summary) {
  std::string text = fmt::format(
      "{} {} in {:.1f} s (seed {}).\n", summary.was_interrupted ? "Interrupted after" : "Ran",
      format_count(summary.case_count, "random case"), summary.elapsed.count(), summary.seed);
  const auto add_line = [&](uint64_t count, std::string_view description) {
    if (count > 0) text += fmt::format("  {:>9}  {}\n", format_with_commas(count), description);
  };
  add_line(summary.checked_count, "ran, and every node agreed with the independent reference");
  add_line(summary.compiled_count,
           "were only planned or compiled, because they are too large to run or the GPU is absent");
  add_line(summary.rejected_count,
           "were malformed, too large or had a fault injected, and gave the expected error");
  add_line(summary.skipped_count, "could not run on this machine or target");
  add_line(summary.unchecked_count, "ran, but returned nothing that could be checked");
  add_line(summary.failed_count, "FAILED");
  for (const auto& [reason, skip] : summary.skips_by_reason) {
    text += fmt::format("Skipped: {} {}, for example: {}\n", format_with_commas(skip.case_count),
                        reason, make_printable(skip.example));
  }
  text += fmt::format("Nodes:   {}, {}\n", format_with_commas(summary.node_count),
                      describe_gpu_nodes(summary));
  text += fmt::format(
      "Values:  {} checked; for {:.2f}% the error bound was vacuous (as large as the value)\n",
      format_with_commas(summary.checked_value_count), 100 * summary.get_vacuous_fraction());
  if (summary.unsampled_value_count > 0) {
    text += fmt::format(
        "         {} more were outside the samples of large nodes; checksums covered {} of them\n",
        format_with_commas(summary.unsampled_value_count),
        format_with_commas(summary.checksummed_value_count));
  }
  text += describe_devices(summary);
  if (!summary.case_counts_by_kernel.empty())
    text += fmt::format("Kernels: {}\n", describe_kernels(summary));
  if (summary.faulted_case_count == 0) return text;
  text += fmt::format("Faults:  {} had an injected allocation, launch, copy or GPU failure\n",
                      format_count(summary.faulted_case_count, "case"));
  return text;
}

}  // namespace temper::fuzz
