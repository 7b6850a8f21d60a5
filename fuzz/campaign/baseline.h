// Baselines: the known findings, which do not fail a run.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "fuzz/campaign/archive.h"

namespace temper::fuzz {

struct Baseline {
  std::string path;  // Empty if there is no baseline.
  std::set<std::string> names;
  // Those that have a case, by name. The others are matched by their name alone.
  std::map<std::string, Finding> findings;
};

// `path` is the output directory of earlier campaigns, or a text file in which each line starts
// with a finding's name. Text after the name is a comment. So is a line that starts with '#',
// except for the "#case" lines of format_baseline(). Throws `invalid_argument` if a finding is
// unreadable.
Baseline read_baseline(const std::string& path);

// Returns the text file for the findings of `archive`: their names, followed by their cases.
std::string format_baseline(const Archive& archive);

enum class BaselineStatus : uint8_t {
  is_new,     // Seen, and not in the baseline.
  known,      // Seen, and in the baseline.
  changed,    // In the baseline; its case now fails in another way.
  unchecked,  // In the baseline and not seen, but its case was not checked.
  fixed,      // In the baseline; its case was checked, and passes.
};
inline constexpr BaselineStatus kBaselineStatuses[] = {
    BaselineStatus::is_new, BaselineStatus::known, BaselineStatus::changed,
    BaselineStatus::unchecked, BaselineStatus::fixed};

std::string_view get_name(BaselineStatus status);
inline bool was_seen(BaselineStatus status) { return status <= BaselineStatus::known; }

using FindingStatuses = std::map<std::string, BaselineStatus>;  // By finding name.

// Returns the status of every name in `seen` or `known`. `records` say which of `known` are fixed
// or changed.
FindingStatuses classify_findings(const std::set<std::string>& seen,
                                  const std::set<std::string>& known,
                                  std::span<const Record> records);
uint64_t count_findings(BaselineStatus status, const FindingStatuses& statuses);

// Returns the names of `baseline`, in which each finding that matches one of `archive` is listed
// under its name in `archive`. It runs no case, and so compares identities and stored probes only.
std::set<std::string> match_baseline(const Baseline& baseline, const Archive& archive);

}  // namespace temper::fuzz
