// Merges campaigns into one report, and formats it.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fuzz/campaign/archive.h"
#include "fuzz/campaign/baseline.h"
#include "stress/report/coverage_map.h"

namespace temper::stress {

// The shards of one campaign that no record is present for.
struct MissingShards {
  std::string settings;  // Without `--shard`.
  uint64_t shard_count = 0;
  uint64_t missing_count = 0;
  std::string indices;  // Such as "2-4, 7".
};

struct Report : fuzz::Archive {
  // Returns false if a file is unreadable or a shard is missing.
  bool has_all_inputs() const { return errors.empty() && missing_shards.empty(); }
  // Returns whether it has all inputs, and no campaign has a shortfall.
  bool is_complete() const;
  // Its `elapsed` is the sum over the campaigns.
  fuzz::Summary total;
  std::map<std::string, fuzz::WorkQueue> queues;  // Summed by name, with none unfinished.
  fuzz::FindingStatuses statuses;
  fuzz::TargetRecord declared;  // Only its ops and types: those of all the targets.
  std::vector<MissingShards> missing_shards;
  CoverageMap coverage_map;
  // Unreadable files, missing shards, the shortfalls of campaigns, and quarantined GPUs.
  std::vector<std::string> warnings;
};

// Merges the campaigns under `directories`. Without `baseline`, the known findings are those of the
// campaigns' own baselines.
Report merge_campaigns(std::span<const std::string> directories,
                       const std::optional<fuzz::Baseline>& baseline = {});

// Returns a line such as "2 new findings, 1 known, 3 fixed".
std::string format_headline(const Report& report);

// Returns the findings in the order in which to read them: by status, then wrong results and
// crashes before hangs, leaks and rejections, then the most frequent first.
std::vector<std::pair<std::string, fuzz::BaselineStatus>> sort_findings(const Report& report);

// Explains a status of a finding that was not seen.
std::string_view describe_status(fuzz::BaselineStatus status);
std::string describe_missing_shards(const MissingShards& missing);

// Returns up to 32 KiB of the reduced case of `archived`, or an empty string if it has none.
std::string read_case_text(const fuzz::ArchivedFinding& archived);

std::string format_html(const Report& report);
std::string format_junit(const Report& report);
std::string format_json(const Report& report);
std::string format_baseline_list(const Report& report);

using Formatter = std::string (*)(const Report&);
// Returns the formatter for the extension of `path`: .html, .xml, .json or .txt. Throws
// `invalid_argument` for any other.
Formatter find_formatter(std::string_view path);

}  // namespace temper::stress
