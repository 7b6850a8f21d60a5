// Runs a finding's cases: to reduce them, and to decide whether a target still has that bug.
#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>

#include "fuzz/campaign/finding.h"

namespace temper::fuzz {

// Receives each candidate of a reduction that reproduces the failure. Returns true to end it.
using ReductionGoal = std::function<bool(const Case& candidate, const Result& result)>;

// Reduces `finding` on `target`, until no pass succeeds, the time budget ends, or `is_goal`, which
// may be null, returns true. `run_time` is the duration of one run of the failing case.
void reduce_finding(Finding& finding, Target& target, Seconds run_time,
                    const ReductionGoal& is_goal, const std::stop_token& stop);

// Adds to the reduced `finding` what replay_finding() compares: its probe case, and its wrong value
// only if that is the same in another run.
void record_symptoms(Finding& finding, Target& target, const std::stop_token& stop);

inline bool is_flaky(const Finding& finding) {
  return finding.reduced.reproduced_count < finding.reduced.replay_count;
}

enum class ReplayOutcome : uint8_t {
  reproduced,
  changed,    // A case of the finding fails in another way.
  passed,     // Its reduced case was checked, and is correct.
  unchecked,  // It was skipped or vacuous, or it passed but had never failed in a replay.
};

// Runs the cases of the stored `finding` on `target`. If they are `reproduced` or `changed`, its
// results are replaced by the new ones, whose messages and frames are those of this build.
ReplayOutcome replay_finding(Finding& finding, Target& target, const std::stop_token& stop);

// Returns whether the reducer now finds a case with other traits than those of `finding`.
bool can_reduce_further(const Finding& finding, Target& target, const std::stop_token& stop);

}  // namespace temper::fuzz
