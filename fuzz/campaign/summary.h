// The counts and coverage of a campaign.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "fuzz/campaign/coverage.h"
#include "fuzz/check/result.h"
#include "runtime/base/units.h"

namespace temper::fuzz {

// The cases that were skipped or unchecked for one reason.
struct SkipCount {
  uint64_t case_count = 0;
  std::string example;  // The message of one of them.
};

struct Summary {
  // Counts `result` of `test_case`. Coverage is timestamped with the current `elapsed`.
  void record_result(const Case& test_case, const Result& result);
  // Adds the counts and coverage of `other`.
  void merge(const Summary& other);
  // Returns the median node count of the checked cases.
  uint64_t get_median_node_count() const;
  double get_vacuous_fraction() const;

  uint64_t seed = 0;
  Seconds elapsed{0};
  bool was_interrupted = false;

  uint64_t case_count = 0;
  uint64_t checked_count = 0;    // Ran without an error, and every node matched the reference.
  uint64_t compiled_count = 0;   // Compiled by an external target, but not run.
  uint64_t rejected_count = 0;   // Gave the expected error.
  uint64_t skipped_count = 0;    // Did not run.
  uint64_t unchecked_count = 0;  // Ran, but returned nothing that could be checked.
  uint64_t failed_count = 0;
  uint64_t finding_count = 0;  // Distinct failures.

  uint64_t node_count = 0;
  uint64_t gpu_node_count = 0;
  uint64_t simulated_gpu_node_count = 0;  // Those of `gpu_node_count` that ran on simulated GPUs.
  uint64_t checked_value_count = 0;
  uint64_t vacuous_value_count = 0;
  uint64_t unsampled_value_count = 0;
  uint64_t checksummed_value_count = 0;
  uint64_t faulted_case_count = 0;
  std::map<std::string, double> seconds_by_gpu;  // The sums of Result::gpu_seconds.
  std::map<std::string, uint64_t> mismatch_counts_by_device;
  // Keyed by node count. Node counts above 256 are rounded down, by at most an eighth.
  std::map<uint64_t, uint64_t> checked_counts_by_size;
  std::map<std::string, uint64_t> case_counts_by_kernel;
  std::map<std::string, SkipCount> skips_by_reason;  // By the name of the SkipReason.
  std::set<std::string> failed_ops;                  // The ops that had a wrong result.
  Coverage coverage;
};

// Returns the counts and coverage of `summary`, as the campaign record stores them.
JsonObjectText format_counts(const Summary& summary);
Summary read_counts(const JsonValue& value);

JsonObjectText to_json(const Summary& summary);
// Returns a text such as "1,024 on simulated GPUs".
std::string describe_gpu_nodes(const Summary& summary);
// Describes the counts and coverage of `summary`, without the findings.
std::string describe_counts(const Summary& summary);

}  // namespace temper::fuzz
