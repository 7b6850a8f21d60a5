// Runs a campaign: generated cases and suites, on parallel jobs. `fuzz` and `stress` both use it.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "fuzz/campaign/campaign.h"

namespace temper::fuzz {

struct SuiteRound {
  std::string suite;
  SuiteOptions options;
  uint64_t check_count = 0;
  Seconds time{0};
  std::vector<std::string> notes;
  std::vector<std::string> failures;
};

// The callbacks are serialized, and each is optional.
struct CampaignObserver {
  // Called before the first case, after the canary of a `stress` campaign has passed.
  std::function<void(const Record&, size_t job_count, const std::vector<std::string>& group_names)>
      on_start;
  std::function<void(const Record&)> on_progress;  // About once a second.
  std::function<void(const Finding&)> on_finding;
  std::function<void(const SuiteRound&)> on_round;
};

// Runs or resumes `campaign`, and returns its record. A request on `stop` ends it immediately.
// After a stop, an error or a kill, a call with the same settings and an unchanged target resumes
// it. Throws `not_found` if the rig of the overrides is absent, and `unsupported` if the target
// cannot run a required profile.
Record run_campaign(Campaign campaign, const CampaignObserver& observer = {},
                    const std::stop_token& stop = {});

}  // namespace temper::fuzz
