// The campaign record: the state from which a campaign is reported and resumed. docs/campaigns.md
// describes the file format.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/campaign/finding.h"
#include "fuzz/campaign/summary.h"

namespace temper::fuzz {

inline constexpr uint64_t kRecordFormat = 1;
inline constexpr std::string_view kRecordExtension = ".campaign";

// The name of a suite's queue is this prefix and the name of the suite.
inline constexpr std::string_view kSuiteQueuePrefix = "suite ";

// The target that a campaign ran. All members are empty in a record of the first release.
struct TargetRecord {
  std::string name;
  std::string version;
  std::string content_hash;
  // The names of what it declares.
  std::vector<std::string> ops;
  std::vector<std::string> types;
};

TargetRecord make_target_record(const TargetInfo& info);
// Returns a text such as "ggml 9222 (content 3fa2c1d0)".
std::string describe_target(const TargetRecord& target);
JsonObjectText to_json(const TargetRecord& target);

// One distinct failure, with enough data to report it if its directory is missing.
struct FindingRecord {
  Verdict verdict = Verdict::crash;
  std::string message;
  std::string replay_command;
  Seconds first_seen{0};
  uint64_t hit_count = 0;
  bool is_reduced = false;  // Its directory is final: the reduction was not interrupted.
};

// The progress of a sequence of indexed work items. All indices below `next_index` are done, except
// those in `unfinished`.
struct WorkQueue {
  uint64_t next_index = 0;
  std::set<uint64_t> unfinished;
  uint64_t check_count = 0;
  uint64_t failure_count = 0;
  Seconds time{0};  // Summed over the jobs.

  uint64_t get_done_count() const { return next_index - unfinished.size(); }
};

// The shards of one seed are disjoint, and together run exactly the unsharded campaign's work.
struct Shard {
  // In [0, count]. `count` denotes the same shard as 0, because job arrays start at 0 or 1.
  uint64_t index = 0;
  uint64_t count = 1;
};

struct Record {
  // A killed campaign remains `running`.
  enum class State : uint8_t { running, interrupted, finished };

  struct TimelineSample {
    Seconds elapsed;
    uint64_t case_count = 0;
  };

  // Returns the record of a campaign that starts now on this host.
  static Record create(std::string settings, uint64_t seed);

  // Returns the id prefix of all campaigns with these settings, commit and target, such as
  // "stress-3fa2c1d0-".
  std::string get_id_prefix() const;
  std::string get_id() const { return get_id_prefix() + std::to_string(summary.seed); }

  // Sets the elapsed time and periodically appends to `timeline`: about 400 samples in eight hours.
  void set_elapsed(Seconds elapsed);
  // Returns the entry for `finding`, inserting one with no hits if it is absent.
  FindingRecord& get_or_add_finding(const Finding& finding);

  // A command line with everything that determines the campaign's work, except seed and limits.
  std::string settings;
  Shard shard;
  std::string commit;
  TargetRecord target;
  std::string host;
  int64_t start_time = 0;  // Unix time in seconds.
  State state = State::running;
  uint64_t resume_count = 0;
  // The limits at which the campaign finishes.
  std::optional<Seconds> time_limit;
  std::optional<uint64_t> case_limit;
  // What it must do to succeed.
  uint64_t min_checked_count = 0;
  std::set<std::string> required_suites;

  Summary summary;
  std::vector<TimelineSample> timeline;
  std::map<std::string, FindingRecord> finding_records;  // By the finding's name.
  std::set<std::string> baseline;                        // The names of the known findings.
  // The known findings whose case now passes, and those whose case fails in another way.
  std::set<std::string> fixed_findings;
  std::set<std::string> changed_findings;
  std::map<std::string, WorkQueue> queues;
  std::set<std::string> quarantined_gpus;  // Each in `--rig` syntax.
};

std::string_view get_name(Record::State state);

std::string get_record_path(const std::string& directory, const Record& record);
// Returns the timeline as a JSON list of [seconds, case count].
JsonText format_timeline(const Record& record);
std::string format_record(const Record& record);
// Throws `invalid_argument`, naming the file and the cause.
Record read_record(const std::string& path);

}  // namespace temper::fuzz
