// Reads and merges the campaign records and findings that are stored on disk.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "fuzz/campaign/record.h"

namespace temper::fuzz {

// One distinct failure, merged over all campaigns that recorded it.
struct ArchivedFinding {
  // Without its cases: see load_cases(). `path` is where the reduced case is now, and `found_after`
  // the minimum. If it has no directory, only the verdict, the message and the commit are known.
  Finding finding;
  std::string replay_command;
  std::string rig;
  uint64_t original_case_node_count = 0;
  uint64_t case_node_count = 0;

  uint64_t hit_count = 0;
  uint64_t campaign_count = 0;
};

struct Archive {
  std::vector<Record> records;
  std::map<std::string, ArchivedFinding> findings;  // By name.
  std::vector<std::string> errors;                  // One for each unreadable file, naming it.
};

// Reads all records and findings under `directories`, recursively. Of several copies of a campaign
// it returns the latest; of several copies of a finding, the smallest. Throws `not_found` for a
// directory that contains neither.
Archive read_archive(std::span<const std::string> directories);

}  // namespace temper::fuzz
