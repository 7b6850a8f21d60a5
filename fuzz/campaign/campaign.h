// The settings of a campaign, and the cases that they generate.
#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "fuzz/campaign/baseline.h"
#include "fuzz/campaign/finding.h"
#include "fuzz/campaign/record.h"
#include "fuzz/campaign/suite.h"
#include "fuzz/generate/generate.h"
#include "fuzz/targets/target.h"

namespace temper::fuzz {

// The name that selects generated cases among the suites of `stress`.
inline constexpr std::string_view kFuzzSuite = "fuzz";

enum class CampaignKind : uint8_t {
  // One profile, on the rig as given. Case n has the seed (campaign seed, n).
  fuzz,
  // For unattended runs: adds the canary, the heartbeat, and a device group for each GPU.
  stress,
};

struct Campaign {
  TargetFactory open_target;
  ResourceLimits limits{};          // Of each case.
  std::string target = kOwnTarget;  // The value of `--target`.
  Overrides overrides;

  CampaignKind kind = CampaignKind::fuzz;
  // If empty, no cases are generated. A `fuzz` campaign has exactly one.
  std::vector<Profile> profiles;
  // Otherwise a profile that the target cannot run is left out, instead of being an error.
  bool are_profiles_required = true;
  std::vector<CampaignSuite> suites;
  bool quick = false;  // Run the short form of each suite.
  // By default that of the unfinished campaign in `output_directory`, or a random one.
  std::optional<uint64_t> seed;
  Shard shard;
  uint64_t job_count = 1;  // A `stress` campaign raises it to give each real GPU a job.

  // Receives the findings and the record. Unless `always_writes_record` is set, it is created at
  // the first finding.
  std::string output_directory;
  bool always_writes_record = true;
  std::optional<uint64_t> quota;  // The maximum disk usage of `output_directory`, in bytes.
  Baseline baseline;

  // The campaign ends at the first of these limits, after running cases and reductions finish.
  std::optional<uint64_t> case_limit;
  std::optional<Seconds> time_limit;
  std::optional<uint64_t> finding_limit;  // Of new findings.
  // The campaign fails with fewer checked cases and suite checks than this.
  uint64_t min_checked_count = 0;
};

// Parses "I/N", such as "3/16". Throws `invalid_argument`.
Shard parse_shard(std::string_view text);

// Reads the baseline at `path` into `campaign`. Throws `invalid_argument` if `path` contains the
// output directory, because the campaign's new findings would then be known after a resume.
void load_baseline(const std::string& path, Campaign& campaign);

// Returns the arguments that determine the work of `campaign`, except its seed and limits. Only the
// same arguments resume a campaign.
std::string format_command(const Campaign& campaign);

// Returns the command-line flags for `target` and `overrides`, each after a space.
std::string format_flags(const std::string& target, const Overrides& overrides);

// Applies `overrides` to `test_case` and runs it on `target`. Throws `not_found` if the rig in
// `overrides` is not on this machine.
Result run_with_overrides(Target& target, Case& test_case, const Overrides& overrides,
                          const std::stop_token& stop = {});

// Returns the finding for `failure` of `test_case`, before it is reduced and named.
Finding make_unreduced_finding(const Campaign& campaign, const Case& test_case,
                               const Result& failure, Seconds found_after);

// An indexed sequence of cases: the one that `temper fuzz` runs with these settings.
struct CaseSequence {
  GeneratorOptions generator;
  Overrides overrides;
  uint64_t seed = 0;

  // Returns case `case_index`, with the overrides applied.
  Case generate_case_at(uint64_t case_index) const;
  // Returns a command that runs the cases up to `case_index` on `target`.
  std::string format_command(const std::string& target, uint64_t case_index) const;
};

}  // namespace temper::fuzz
