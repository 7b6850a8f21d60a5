// The output directory of a running campaign: its locks, record, heartbeat and quota.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/campaign/campaign.h"
#include "runtime/base/file.h"

namespace temper::fuzz {

inline constexpr std::string_view kHeartbeatFile = "heartbeat.jsonl";

// Every file is replaced atomically, and only files that a campaign wrote are removed. Not
// thread-safe.
class CampaignDirectory {
 public:
  // Calls create() if `campaign` always writes its record. Throws `invalid_argument` if the quota
  // is below the minimum.
  explicit CampaignDirectory(const Campaign& campaign);

  // Creates the directory. A `stress` campaign locks it, since it has the only heartbeat and quota:
  // throws `invalid_argument` if another one is running there.
  void create();
  bool is_created() const { return is_created_; }

  // Locks the campaign id of `record` until destruction, and removes the temporary files that a
  // killed process left for it. Returns false if another process has the lock.
  bool try_lock_record(const Record& record);
  // Returns the stored record with the id of `prototype`.
  std::optional<Record> find_record(const Record& prototype) const;
  // Returns the unfinished records that differ from `prototype` only in their seed, latest first.
  std::vector<Record> list_unfinished_records(const Record& prototype) const;
  // Renames the file of `record`, so that reports still read it but no campaign resumes it.
  void archive_record(const Record& record) const;
  // Throws `limit_exceeded` if writing `record` would exceed the quota.
  void write_record(const Record& record);
  void write_heartbeat(std::string_view text) const;

  bool has_finding(const std::string& name) const;
  // Writes `files` to the subdirectory `name`. Near the quota it writes only the reduced case and
  // the reports, and then nothing. Returns whether the subdirectory exists.
  bool write_finding(const std::string& name, FileContents files);
  // Removes the files of the unreduced finding `name`, and its subdirectory if that is then empty.
  void remove_finding(const std::string& name);

 private:
  std::string get_path(std::string_view name) const { return fmt::format("{}/{}", path_, name); }
  bool try_lock_byte(uint64_t offset);
  void remove_temporary_files(const std::string& final_name) const;

  std::string path_;
  std::optional<uint64_t> quota_;
  bool is_exclusive_;
  bool is_created_ = false;
  std::optional<File> lock_file_;
  uint64_t used_bytes_ = 0;
};

}  // namespace temper::fuzz
